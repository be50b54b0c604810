"""Build a cached copy of an old tokenizer that any loader can use in place of the original.

The copy holds a tokenizer.json if one gives the same ids as the model's code. Otherwise it holds
that code behind a `Wrapper`.
"""

import contextlib
import functools
import inspect
import json
from pathlib import Path
from typing import Any

from worker.errors import HostError, ModelError, StartupError, excerpt, is_transient
from worker.host import environment
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files
from worker.tokenization import tokenizer_files
from worker.tokenization.old_code import comparison, conversion, original
from worker.tokenization.old_code.vocabulary import Vocabulary

_FORMAT = 1
_CONFIG = "tokenizer_config.json"
_MODEL_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_WRAPPER_MODULE = "llm_worker_wrapper"
# The cached code imports `Wrapper` by its released path, which workers of every release can import.
_WRAPPER_CODE = """from transformers import PythonBackend
from worker.model.old_tokenizers.wrapper import Wrapper


class {name}(Wrapper, PythonBackend):
    own_class = {reference!r}
"""


class Replacement:
    """The cached replacement for the tokenizer in `folder`.

    Only the tokenizer of a model that `generates` text is converted. Others are always wrapped.
    """

    def __init__(self, settings: Settings, folder: Path, *, generates: bool) -> None:
        self._settings, self._folder, self._generates = settings, folder, generates
        self._key = functools.cache(self._hash_files)  # The files are hashed once, on first use.

    def _files(self) -> dict[str, Path]:
        """Return the paths of the tokenizer's files by relative name."""
        small = files.small(files.listing(self._folder))
        names = [n for n in small if n not in _MODEL_CONFIGS and not n.endswith(".index.json")]
        return {name: self._folder / name for name in names}

    def _hash_files(self) -> str:
        return cache.content_key({name: path.read_bytes() for name, path in self._files().items()})

    def _entry(self) -> str:
        return f"tokenizers/{cache.digest(self._key(), self._generates, _FORMAT)}"

    def keep_downloads(self) -> None:
        """Make tiktoken keep its downloads in the worker's cache, unless the user chose a folder.

        Files that the worker's other caches already hold are linked into the folder. Each tokenizer
        has its own folder, because tiktoken also caches local files by their path.
        """
        if {"TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR"} & self._settings.environ.keys():
            return
        entry = f"tiktoken/{self._key()}"
        folder = cache.writable_place(self._settings, entry)
        for place in cache.places(self._settings, entry):
            for path in place.glob("*"):
                folder.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    (folder / path.name).symlink_to(path)
        environment.use_tiktoken_cache(folder)

    def find(self) -> Path | None:
        """Return the replacement's folder if it has been built, else None."""
        return cache.find(self._settings, self._entry())

    def files_are_old(self) -> bool:
        """Whether the tokenizer's files were saved before transformers 4.34.

        That version changed how text is split around added tokens, and began to list them in the
        config.
        """
        if "added_tokens_decoder" in files.read_json(self._folder / _CONFIG):
            return False
        version = files.read_json(self._folder / "config.json").get("transformers_version") or "0"
        return [int(part) for part in str(version).split(".")[:2] if part.isdigit()] < [4, 34]

    def build(self) -> Path:
        """Return the replacement's folder, building it if needed.

        Building runs the model's code, and raises whatever that code raises.
        """
        return cache.build_once(self._settings, self._entry(), self._write)

    def _write(self, target: Path) -> None:
        from transformers import AutoTokenizer

        reference = tokenizer_files.class_references(self._folder)[0]
        own_class = original.find_class(self._folder, reference)
        loaded = original.load(own_class, self._folder)
        vocabulary = Vocabulary(loaded)
        name = own_class.__name__
        # Write a placeholder config.json. Without one, vLLM logs an error and waits two seconds.
        # Without a version in that config, transformers mistakes a large vocabulary for Mistral's
        # faulty one.
        neutral = {"model_type": "llama", "transformers_version": "5.0.0"}
        cache.write_files(target, {"config.json": json.dumps(neutral).encode()})

        def difference() -> str | None:
            written = AutoTokenizer.from_pretrained(target, trust_remote_code=True)
            return comparison.difference(loaded, written, vocabulary)

        try:
            if self._generates and self._write_converted(target, loaded, vocabulary):
                if (text := difference()) is None:
                    logger.info("Converted %s to a tokenizer.json that gives the same ids.", name)
                    return
                logger.info("A tokenizer.json would differ from %s on %s.", name, excerpt(text, 60))
        except Exception as error:
            if is_transient(error):  # The slower wrapper must not be cached for a passing fault.
                raise
            # The tokenizers library rejects a vocabulary with a plain `Exception`. Any other type
            # may be the model's fault or our bug, so its traceback is logged. The wrapper below
            # gives the right ids in either case.
            message = "%s cannot be converted to a tokenizer.json: %r"
            logger.info(message, name, error, exc_info=type(error) is not Exception)
        (target / "tokenizer.json").unlink(missing_ok=True)
        self._write_wrapped(target, own_class, reference)
        if (text := difference()) is not None:
            raise ValueError(f"adapted, it gives another result for {excerpt(text, 60)}")
        logger.info("Adapted %s, which was written for an older transformers.", name)

    def _write_converted(self, target: Path, loaded: Any, vocabulary: Vocabulary) -> bool:
        """Write the tokenizer as a tokenizer.json. Return False if it cannot be converted."""
        converted = not original.renders_chats(loaded) and conversion.convert(loaded, vocabulary)
        if not converted:
            return False
        converted.save(str(target / "tokenizer.json"), pretty=False)
        templates = {name: path for name, path in self._files().items() if "chat_template" in name}
        own = files.read_json(self._folder / _CONFIG)
        config = vocabulary.roles() | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "extra_special_tokens": vocabulary.special(),
            "model_max_length": loaded.model_max_length,
            "chat_template": own.get("chat_template") or loaded.chat_template,
        }
        cache.write_files(target, {**templates, _CONFIG: json.dumps(config).encode()})
        return True

    def _write_wrapped(self, target: Path, own_class: type, reference: str) -> None:
        copied, name = self._files(), own_class.__name__
        repository, _, reference = reference.rpartition("--")
        # The class is in another repository. Copy its code, so that a start need not fetch it.
        if repository:
            copied |= {p.name: p for p in Path(inspect.getfile(own_class)).parent.glob("*.py")}
        code = _WRAPPER_CODE.format(name=name, reference=reference)
        config = files.read_json(self._folder / _CONFIG)
        config["auto_map"] = {"AutoTokenizer": [f"{_WRAPPER_MODULE}.{name}", None]}
        written = {f"{_WRAPPER_MODULE}.py": code.encode(), _CONFIG: json.dumps(config).encode()}
        cache.write_files(target, {**copied, **written})


def code_failure(name: str, error: Exception) -> StartupError:
    """Return the error to report when the tokenizer code of the model `name` raised `error`."""
    cause = f"The tokenizer code of {name} fails: {type(error).__name__}: {error}"
    if type(error).__module__.startswith("requests."):  # tiktoken downloads with requests.
        return HostError(
            cause,
            "It downloads its vocabulary: run `llm-worker prepare` with the same CACHE_DIR where "
            "that is reachable, or set TIKTOKEN_CACHE_DIR to a copy.",
        )
    if isinstance(error, ImportError) and "cannot import name" not in cause:
        return ModelError(cause, "Add that package to the image.")
    return ModelError(cause, "Set TOKENIZER to a working one for this model.")


def own_code(settings: Settings, folder: Path) -> Path | None:
    """Return a folder in which the model's own code does the encoding, behind a `Wrapper`.

    Returns None unless a start has replaced the tokenizer in `folder`.
    """
    if not (settings.trust_remote_code and tokenizer_files.custom_tokenizer(folder)):
        return None
    # With `generates=False`, the model's code is always wrapped and never converted.
    wrapped = Replacement(settings, folder, generates=False)
    if not (wrapped.find() or Replacement(settings, folder, generates=True).find()):
        return None
    wrapped.keep_downloads()
    return wrapped.build()
