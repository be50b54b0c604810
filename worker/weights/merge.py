"""Merge an adapter into its base with peft, once, into the cache.

This imports torch, so it runs only in the preparing child process.
"""

import filecmp
import hashlib
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from worker import terminal
from worker.errors import HostError, ModelError, StartupError, is_transient
from worker.host import disks, trust
from worker.log import logger
from worker.settings import Settings
from worker.storage import cache, files
from worker.storage.source import Source
from worker.weights import check_result, model_json, weight_files

_STEPS = 4  # Load the base, load the adapter, merge, save.
_INDEX = ".index.json"
_DTYPES = {"half": "float16", "float": "float32"}
_TOKENIZER_CONFIG = re.compile(
    r"tokenizer_config\.json|added_tokens\.json|special_tokens_map\.json"
)
_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "FEATURE_EXTRACTION": "AutoModel",
}


def merged(settings: Settings, adapter: Source, base: Source, dtype: str) -> Path:
    """The merged model's folder. The base's weights are fetched only if it has to be made."""
    dtype = _DTYPES.get(dtype, dtype)
    base_weights = files.weights(base.folder, base.listing, "hf")
    inputs = _local_files(adapter, files.adapter_weights(adapter.listing))
    inputs += _local_files(base, base_weights)
    versions = _versions(inputs)
    content = _content(adapter, files.adapter_weights(adapter.listing))
    key = cache.digest(_base_identity(base, base_weights), content, dtype)
    if not base.revision:  # A folder's small files can change, and they are copied.
        earlier = cache.find(settings, f"merged/{key}")  # The first release's key lacks them.
        if earlier and _has_present_small_files(adapter, base, earlier):
            logger.info("Serving the merged model in %s.", earlier)
            return earlier
        key = cache.digest(key, _content(base, []))

    def require_unchanged() -> None:
        if _versions(inputs) != versions:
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
        disks.require_space(folder, size, f"merging {adapter.name}")
        logger.info("Merging %s into %s; later starts reuse the result.", adapter.name, base.name)
        started = time.monotonic()
        cache.write_files(folder, _small_files(adapter, base))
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
    if base.repair_key or base.revision:
        return base.repair_key or base.revision
    # A local folder has no revision, and hashing its weights would take too long.
    stats = {name: (base.folder / name).stat() for name in ["config.json", *weights]}
    sizes = {name: (stat.st_size, int(stat.st_mtime)) for name, stat in stats.items()}
    return base.folder.resolve(), sizes


def _content(source: Source, weights: list[str]) -> dict[str, str]:
    hashes = {}
    for name in [*files.small(source.listing), *weights]:
        with (source.folder / name).open("rb") as file:
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _local_files(source: Source, weights: list[str]) -> list[Path]:
    """The files of a folder that its owner may write to at any time."""
    paths = [source.folder / name for name in (*files.small(source.listing), *weights)]
    return [] if source.revision else list(filter(Path.is_file, paths))


def _versions(paths: list[Path]) -> list[object]:
    stats = (path.stat() for path in paths if path.exists())
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _has_present_small_files(adapter: Source, base: Source, folder: Path) -> bool:
    paths = _small_files(adapter, base)
    copies = {name for name in files.small(files.listing(folder)) if not name.endswith(_INDEX)}
    if "generation_config.json" not in paths and _is_derived(folder / "generation_config.json"):
        copies.discard("generation_config.json")
    written_anew = {"config.json"}
    return copies - written_anew == paths.keys() - written_anew and all(
        filecmp.cmp(paths[name], folder / name, shallow=False) for name in copies - written_anew
    )


def _is_derived(generation_config: Path) -> bool:
    return bool(files.read_json(generation_config).get("_from_model_config"))


def _small_files(adapter: Source, base: Source) -> dict[str, Path]:
    """Processor configs and code come from the base; the adapter's own files replace its."""
    paths = {name: base.folder / name for name in files.small(base.listing)}
    if files.has_tokenizer(adapter.listing):
        paths = {
            name: path
            for name, path in paths.items()
            if not files.VOCABULARY.fullmatch(name) and not _TOKENIZER_CONFIG.fullmatch(name)
        }
    paths |= {name: adapter.folder / name for name in files.small(adapter.listing)}
    return {
        name: path
        for name, path in paths.items()
        if name not in ("adapter_config.json", "params.json") and not name.endswith(_INDEX)
    }


def _merge(
    settings: Settings,
    adapter: Source,
    base: Source,
    dtype: str,
    folder: Path,
    advance: Callable[[int], None],
) -> None:
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()  # Its bars would be drawn into ours, and in logs.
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
    # peft only warns when tensors do not match, and would give back the base model.
    loaded = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    unmatched = sum(".lora_" in name for name in shapes) - sum(".lora_" in name for name in loaded)
    if unmatched > 0 or any("missing adapter keys" in str(w.message) for w in caught):
        raise ValueError("the adapter's tensors do not match the model's layers.")
    del loaded
    advance(1)

    tied = getattr(model.config, "tie_word_embeddings", False)
    _untie(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no longer tied")  # Decided below.
        model = adapted.merge_and_unload(safe_merge=True)
    if (head := model.get_output_embeddings()) is not None:
        embedding = model.get_input_embeddings()
        if tied := tied and torch.equal(head.weight, embedding.weight):
            head.weight = embedding.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    advance(1)
    generation_config = folder / "generation_config.json"
    kept = generation_config.read_bytes() if generation_config.is_file() else None
    if model.can_generate():  # transformers refuses to save many that it loads without complaint.
        model.generation_config = type(model.generation_config).from_model_config(model.config)
    model.save_pretrained(folder, max_shard_size="500MB")
    if kept:
        generation_config.write_bytes(kept)
    advance(1)


def auto_class(adapter_config: dict[str, Any]) -> str | None:
    """The class of transformers that an adapter's task calls for, if not the base's own."""
    return _AUTO_CLASSES.get(adapter_config.get("task_type") or "")


def _load_base(
    settings: Settings, adapter: Source, base: Source, dtype: str, shapes: dict[str, Any]
) -> Any:
    import transformers

    task = adapter.json("adapter_config.json").get("task_type")
    architecture = (base.json("config.json").get("architectures") or [""])[0]
    if task in _AUTO_CLASSES:
        loader = getattr(transformers, _AUTO_CLASSES[task])
    else:
        loader = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    options |= head_options(shapes) if task in _AUTO_CLASSES else {}
    options["use_kernels"] = False  # Newer releases would fetch them from the Hub and run them.
    model, info = loader.from_pretrained(base.folder, output_loading_info=True, **options)
    # Only here can a model with its own code show that a parameter would stay random.
    parameters = dict(model.named_parameters()).keys() & info["missing_keys"]
    lacking = sorted(
        name
        for name in parameters
        if f"base_model.model.{name}" not in shapes and (task == "SEQ_CLS" or "pooler." not in name)
    )
    if lacking:
        check_result.refuse(
            settings,
            f"{base.name} lacks {check_result.list_a_few(lacking)}.",
            "Save or copy it again.",
        )
    return model


def head_options(shapes: dict[str, Any]) -> dict[str, int]:
    """What transformers must know to build the classifier that an adapter has saved."""
    head = re.compile(r"\.(score|classifier(\.out_proj)?)\.weight$")
    labels = [shape[0] for name, shape in shapes.items() if head.search(name)]
    return {"num_labels": labels[-1]} if labels else {}


def resize_embeddings(model: Any, shapes: dict[str, Any]) -> None:
    """Give the base as many rows as the adapter was trained with."""
    embedding = model.get_input_embeddings()
    layers = (embedding, model.get_output_embeddings())
    paths = "|".join(re.escape(name) for name, module in model.named_modules() if module in layers)
    whole = re.compile(rf".*\.({paths})(\.token_adapter)?(\.base_layer)?\.weight")
    rows = {shape[0] for name, shape in shapes.items() if whole.fullmatch(name)}
    if rows and max(rows) != embedding.weight.shape[0]:
        model.resize_token_embeddings(max(rows), mean_resizing=False)


def _untie(model: Any) -> None:
    """Give the head its own matrix, so that merging into one does not change the other."""
    import torch

    if (head := model.get_output_embeddings()) is None:
        return
    shared = {weight.data_ptr() for weight in model.get_input_embeddings().parameters()}
    for module in head.modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.data_ptr() in shared:
            module.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
