"""Merge an adapter into its base model with peft, and keep the result in the cache.

Merging imports torch, so a start does it only in the child process that prepares the model.
"""

import contextlib
import filecmp
import hashlib
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from worker import terminal
from worker.errors import HostError, ModelError, StartupError, is_transient
from worker.host import disks, trust
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files, room
from worker.storage.source import Source
from worker.weights import check_result, model_json, sentence_modules, weight_files

Advance = Callable[[int], None]  # Reports that this many more steps are done.

_STEPS = 4  # Load the base, load the adapter, merge, save.
_INDEX, _GENERATION = ".index.json", "generation_config.json"
_DTYPES = {"half": "float16", "float": "float32"}
_TOKENIZER = re.compile(
    rf"{files.VOCABULARY.pattern}|(tokenizer_config|added_tokens|special_tokens_map)\.json"
)
_NOT_COPIED = re.compile(r"(adapter_config|params|training_record|.*\.index)\.json")
_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "FEATURE_EXTRACTION": "AutoModel",
}


def merged(settings: Settings, adapter: Source, base: Source, dtype: str) -> Path:
    """Return the folder of the merged model, merging first if the cache does not have it.

    The base model's weights are downloaded only for a merge.
    """
    dtype = _DTYPES.get(dtype, dtype)
    base_weights = files.weights(base.folder, base.listing, "hf")
    adapter_weights = files.adapter_weights(adapter.listing)
    inputs = _local_files(adapter, adapter_weights) + _local_files(base, base_weights)
    stamps = _file_stamps(inputs)
    adapter.fetch(modules := sentence_modules.weight_files(adapter.listing))
    content = _file_hashes(adapter, adapter_weights + modules)
    key = cache.digest(_base_identity(base, base_weights), content, dtype)
    # A local base model has no revision, and its configs, tokenizer and code can change. Those
    # files are copied into the merged model, so their hashes are added to the cache key.
    if not base.revision:
        # The worker's first release stored merged models under the key without those hashes. Reuse
        # such a model if its copies of the files are still up to date.
        earlier = cache.find(settings, f"merged/{key}")
        if earlier and _has_current_small_files(adapter, base, earlier):
            logger.info("Serving the merged model in %s.", earlier)
            return earlier
        key = cache.digest(key, _file_hashes(base, []))

    def require_unchanged() -> None:
        if _file_stamps(inputs) != stamps:
            raise HostError(
                f"{adapter.name} or its base was saved again during the merge.",
                "Start again once it is saved.",
            )

    def build(folder: Path) -> None:
        base.fetch(base_weights)
        for name in base_weights:
            weight_files.weight_file(base.folder / name)
        stored = {name: base.listing[name] for name in base_weights}
        size = model_json.weight_bytes(stored, base.json("config.json"), dtype)
        room.require(settings, folder, size, f"merging {adapter.name}")
        logger.info("Merging %s into %s; later starts reuse the result.", adapter.name, base.name)
        started = time.monotonic()
        cache.write_files(folder, small_files(adapter, base) | _module_weights(adapter, base))
        try:
            progress = terminal.progress(f"Merging {adapter.name}", _STEPS, "steps")
            with disks.disk_errors(folder), progress as advance:
                _merge(settings, adapter, base, dtype, folder, advance)
        except StartupError:
            raise
        except Exception as error:
            require_unchanged()
            logger.exception("The merge failed.")
            raise (HostError if is_transient(error) else ModelError)(
                f"peft could not merge {adapter.name} into {base.name}: {str(error)[:500]}",
                "If it was trained on another model, set BASE_MODEL.",
            ) from None
        require_unchanged()
        logger.info("Merged in %.1f s.", time.monotonic() - started)

    folder = cache.build_once(settings, f"merged/{key}", build)
    logger.info("Serving the merged model in %s.", folder)
    return folder


def _base_identity(base: Source, weights: list[str]) -> object:
    if base.identity:
        return base.identity
    # A local folder has no revision, and hashing its weights would take too long.
    stats = {name: (base.folder / name).stat() for name in ["config.json", *weights]}
    sizes = {name: (stat.st_size, int(stat.st_mtime)) for name, stat in stats.items()}
    return base.folder.resolve(), sizes


def _file_hashes(source: Source, weights: list[str]) -> dict[str, str]:
    hashes = {}
    for name in [*files.small(source.listing), *weights]:
        with (source.folder / name).open("rb") as file:
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _local_files(source: Source, weights: list[str]) -> list[Path]:
    """Return the source's files that could change during a merge. Only a local folder has any."""
    paths = [source.folder / name for name in (*files.small(source.listing), *weights)]
    return [] if source.revision else list(filter(Path.is_file, paths))


def _file_stamps(paths: list[Path]) -> list[object]:
    stats = (path.stat() for path in paths if path.exists())
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _has_current_small_files(adapter: Source, base: Source, folder: Path) -> bool:
    """Whether the merged model in `folder` has the configs, tokenizer and code of its inputs."""
    paths = small_files(adapter, base)
    copies = {name for name in files.small(files.listing(folder)) if not name.endswith(_INDEX)}
    # Do not compare the files that `save_pretrained` generates: config.json always, and
    # generation_config.json if the inputs have none.
    generated = {"config.json"}
    if _GENERATION not in paths and files.read_json(folder / _GENERATION).get("_from_model_config"):
        generated.add(_GENERATION)
    return copies - generated == paths.keys() - generated and all(
        filecmp.cmp(paths[name], folder / name, shallow=False) for name in copies - generated
    )


def small_files(adapter: Source, base: Source) -> dict[str, Path]:
    """Return the configs, tokenizer files and code to copy into the merged model, by name.

    The adapter's files take precedence over the base model's files of the same name. An adapter
    with a tokenizer replaces all of the base model's tokenizer files.
    """
    paths = {name: base.folder / name for name in files.small(base.listing)}
    if files.has_tokenizer(adapter.listing):
        paths = {name: path for name, path in paths.items() if not _TOKENIZER.fullmatch(name)}
    paths |= {name: adapter.folder / name for name in files.small(adapter.listing)}
    return {name: path for name, path in paths.items() if not _NOT_COPIED.fullmatch(name)}


def _module_weights(adapter: Source, base: Source) -> dict[str, Path]:
    """Fetch the weights of sentence-transformers' further modules, and return them by name."""
    source = adapter if "modules.json" in adapter.listing else base
    source.fetch(names := sentence_modules.weight_files(source.listing))
    return {name: source.folder / name for name in names}


@contextlib.contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """Yield the model in `folder` without any adapter beside it, which transformers would apply."""
    if not (folder / "adapter_config.json").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in (one for one in folder.iterdir() if not one.name.startswith("adapter_")):
            Path(links, path.name).symlink_to(path.absolute())
        yield Path(links)


def _merge(
    settings: Settings, adapter: Source, base: Source, dtype: str, folder: Path, advance: Advance
) -> None:
    """Merge the adapter with peft and save the model in `folder`. `advance` reports each step."""
    import peft
    import torch
    import transformers

    # Turn off transformers' progress bars, which would be drawn over the worker's bar and into
    # logs.
    transformers.logging.disable_progress_bar()
    trust.forbid_prompts(settings.trust_remote_code)
    saved = peft.load_peft_weights(str(adapter.folder), device="cpu")
    shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
    del saved
    model = _load_base(settings, adapter, base, dtype, shapes)
    resize_embeddings(model, shapes)
    advance(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapted = peft.PeftModel.from_pretrained(model, str(adapter.folder), torch_device="cpu")
    # When tensors do not match, peft only warns, and the merge would yield the base model.
    loaded = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    unmatched = sum(".lora_" in name for name in shapes) - sum(".lora_" in name for name in loaded)
    if unmatched > 0 or any("missing adapter keys" in str(w.message) for w in caught):
        raise ValueError("the adapter's tensors do not match the model's layers.")
    del loaded
    advance(1)

    tied = getattr(model.config, "tie_word_embeddings", False)
    _untie(model)
    with warnings.catch_warnings():
        # Hide peft's warning about untied weights, because the code below ties them again if they
        # are still equal.
        warnings.filterwarnings("ignore", ".*no longer tied")
        model = adapted.merge_and_unload(safe_merge=True)
    if (head := model.get_output_embeddings()) is not None:
        embedding = model.get_input_embeddings()
        if tied := tied and torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    advance(1)
    generation_config = folder / _GENERATION
    original_config = generation_config.read_bytes() if generation_config.is_file() else None
    # transformers refuses to save many generation configs that it loads without complaint. So a
    # default one is saved, and then overwritten with the original file.
    if model.can_generate():
        model.generation_config = type(model.generation_config).from_model_config(model.config)
    model.save_pretrained(folder, max_shard_size="500MB")
    if original_config:
        generation_config.write_bytes(original_config)
    advance(1)


def auto_class(adapter_config: dict[str, Any]) -> str | None:
    """Return the name of transformers' auto class for the adapter's task, such as classification.

    Returns None if the base model's own class is to be used.
    """
    return _AUTO_CLASSES.get(adapter_config.get("task_type") or "")


def _load_base(
    settings: Settings, adapter: Source, base: Source, dtype: str, shapes: dict[str, Any]
) -> Any:
    """Load the base model with the head that the adapter's task needs.

    `shapes` has the shape of each of the adapter's tensors, by name.
    """
    import transformers

    task = adapter.json("adapter_config.json").get("task_type")
    architecture = (base.json("config.json").get("architectures") or [""])[0]
    # Without `use_kernels=False`, newer releases of transformers would fetch kernels from the Hub
    # and run them.
    options: dict[str, Any] = {"use_kernels": False}
    options |= {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if task in _AUTO_CLASSES:
        loader = getattr(transformers, _AUTO_CLASSES[task])
        options |= head_options(shapes)
    else:
        loader = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    with without_adapter(base.folder) as folder:
        model, info = loader.from_pretrained(folder, output_loading_info=True, **options)
    # Refuse a base model whose files lack a parameter, which would keep its random initial value.
    # `model_check` finds this earlier for most models, but cannot build a model that has its own
    # code.
    parameters = dict(model.named_parameters()).keys() & info["missing_keys"]
    needed = (name for name in parameters if task == "SEQ_CLS" or "pooler." not in name)
    if lacking := sorted(name for name in needed if f"base_model.model.{name}" not in shapes):
        cause = f"{base.name} lacks {check_result.list_a_few(lacking)}."
        check_result.refuse(settings, cause, "Save or copy it again.")
    return model


def head_options(shapes: dict[str, Any]) -> dict[str, int]:
    """Return `num_labels` for the classifier among an adapter's tensor shapes, if it has one."""
    head = re.compile(r"\.(score|classifier(\.out_proj)?)\.weight$")
    labels = [shape[0] for name, shape in shapes.items() if head.search(name)]
    return {"num_labels": labels[-1]} if labels else {}


def resize_embeddings(model: Any, shapes: dict[str, Any]) -> None:
    """Resize the model's vocabulary to that of the embeddings or head saved in an adapter.

    `shapes` has the shape of each of the adapter's tensors, by name.
    """
    embedding = model.get_input_embeddings()
    layers = (embedding, model.get_output_embeddings())
    paths = "|".join(re.escape(name) for name, module in model.named_modules() if module in layers)
    full_matrix = re.compile(rf".*\.({paths})(\.token_adapter)?(\.base_layer)?\.weight")
    rows = {shape[0] for name, shape in shapes.items() if full_matrix.fullmatch(name)}
    if rows and max(rows) != embedding.weight.shape[0]:
        model.resize_token_embeddings(max(rows), mean_resizing=False)


def _untie(model: Any) -> None:
    """Give a tied head its own copy of the embeddings, so that each can be merged separately."""
    import torch

    if (head := model.get_output_embeddings()) is None:
        return
    shared = {weight.data_ptr() for weight in model.get_input_embeddings().parameters()}
    for module in head.modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.data_ptr() in shared:
            module.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
