"""Make a loaded tokenizer give the ids that the release of transformers which saved it gave.

transformers 5 takes only the vocabulary from tokenizer.json, and builds the other steps from the
tokenizer's class. It also ignores `add_bos_token` and `add_eos_token`. transformers 4 ran the file,
and changed it only as some keys of tokenizer_config.json said. A file that transformers 5 saved
holds exactly the steps that ran.
"""

from pathlib import Path
from typing import Any

from worker.storage import files
from worker.tokenization import model_code, tokenizer_checks

# The classes to which transformers 4 applied `add_bos_token`, with its default for each.
_ADD_START = {"Llama": True, "CodeLlama": True, "Gemma": True, "Cohere": True, "GPTNeoX": False}
_SPACE = "▁"  # How sentencepiece writes a space.


def declared_class(loaded: Any, folder: Path) -> str:
    """Return the class that transformers 4 used, without its suffix: "Llama", "GPT2" and so on."""
    if model_code.is_used_by(loaded):
        names = [base.__name__ for base in type(loaded).__mro__]
        name = next((one for one in names if one.removesuffix("Tokenizer") in _ADD_START), "")
    else:
        name = _config(folder).get("tokenizer_class") or tokenizer_checks.class_name(loaded)
    return name.removesuffix("Fast").removesuffix("Tokenizer")


def saved_by(folder: Path) -> int:
    """Return 4 or 5: the major release of transformers that saved the tokenizer in `folder`."""
    return 5 if "backend" in _config(folder) else 4


def restore(loaded: Any, folder: Path, kind: str) -> None:
    """Give `loaded`, in place, the steps that ran when its files in `folder` were saved.

    `kind` comes from `declared_class`. Nothing changes for a tokenizer that is written in Python.
    """
    from tokenizers import Tokenizer

    if not isinstance(backend := getattr(loaded, "_tokenizer", None), Tokenizer):
        return
    config, is_old = _config(folder), saved_by(folder) == 4
    if is_old and kind in _ADD_START:
        _add_start_and_end(loaded, config, _ADD_START[kind])
    if model_code.is_used_by(loaded):
        return  # Tokenizer code that comes with the model sets up its own normalizer and the rest.
    if saved := tokenizer_checks.from_file(folder):
        for step in ("model", "normalizer", "pre_tokenizer", "decoder"):
            setattr(backend, step, getattr(saved, step))
    if is_old:
        # transformers 4 read tokenizer.model in place of tokenizer.json if the config has this key.
        converts = not saved or (config.get("add_prefix_space") is not None and kind == "Llama")
        if converts and kind in ("Llama", "CodeLlama") and (folder / "tokenizer.model").is_file():
            _mark_spaces_as_llama(backend, config)
            if not saved and "added_tokens_decoder" not in config:
                _match_added_words_anywhere(backend, files.read_json(folder / "added_tokens.json"))
        elif saved:
            _apply_flags(backend, config, kind)


def _config(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / "tokenizer_config.json")


def _add_start_and_end(loaded: Any, config: dict[str, Any], starts_by_default: bool) -> None:
    from tokenizers.processors import TemplateProcessing

    start = [loaded.bos_token] if config.get("add_bos_token", starts_by_default) else []
    end = [loaded.eos_token] if config.get("add_eos_token") else []
    ids = {token: loaded.convert_tokens_to_ids(token) for token in start + end if token}
    # The template names each token by its id, because a token's text may hold a space or a colon.
    before, after = ([f"id{ids[token]}" for token in side if token] for side in (start, end))
    first, second = [*before, "$A", *after], [f"{one}:1" for one in (*before, "$B", *after)]
    special = [{"id": f"id{id_}", "ids": [id_], "tokens": [token]} for token, id_ in ids.items()]
    loaded._tokenizer.post_processor = TemplateProcessing(first, first + second, special)


def _mark_spaces_as_llama(backend: Any, config: dict[str, Any]) -> None:
    """Set the steps that transformers 4 made from a Llama's tokenizer.model.

    With `legacy`, the text after every special token gets a leading space. Without it, only the
    start of the prompt does.
    """
    from tokenizers import decoders, normalizers, pre_tokenizers

    adds_space = bool(config.get("add_prefix_space", True))
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joining + [decoders.Strip(" ", left=1)] * adds_space)
    if config.get("legacy") is False:
        scheme = "first" if adds_space else "never"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    else:
        steps = [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = None


def _match_added_words_anywhere(backend: Any, words: dict[str, int]) -> None:
    """Find added words within other words too, and drop the spaces around them.

    The Python tokenizers before transformers 4.34 did so. They saved neither tokenizer.json nor
    `added_tokens_decoder`.
    """
    from tokenizers import AddedToken

    known = backend.get_added_tokens_decoder().values()
    plain = [token.content for token in known if token.content in words and not token.special]
    backend.add_tokens(
        [AddedToken(one, lstrip=True, rstrip=True, normalized=False) for one in plain]
    )


def _apply_flags(backend: Any, config: dict[str, Any], kind: str) -> None:
    """Apply the keys of tokenizer_config.json that overrode tokenizer.json in transformers 4."""
    from tokenizers import normalizers, pre_tokenizers

    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = bool(config.get("add_prefix_space"))
    normalizer = backend.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer) and kind != "PreTrained":
        normalizer.lowercase = bool(config.get("do_lower_case", True))
        normalizer.strip_accents = config.get("strip_accents")
        normalizer.handle_chinese_chars = bool(config.get("tokenize_chinese_chars", True))
