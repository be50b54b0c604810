"""Read how an embedding or classification model pools, and check that vLLM can do the same."""

import re
from pathlib import Path
from typing import Any

from worker.errors import ModelError, SettingsError, did_you_mean
from worker.log import logger
from worker.model.resolve import Model
from worker.settings import Settings
from worker.storage import files
from worker.weights import sentence_modules

_PROMPTS_FILE = "config_sentence_transformers.json"
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert")
_MODES = ("cls", "mean", "lasttoken")
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout")
_OTHER_POOLING = (
    "To serve it with other vectors all the same, set POOLING to cls, mean or last-token."
)


def options(model: Model) -> dict[str, Any]:
    """Return a `max_model_len` for a RoBERTa-like model whose limit vLLM would get wrong.

    RoBERTa's positions start after the padding token's id, so fewer are usable than the config
    says, and a longer text crashes the engine. vLLM allows for this only if the config has
    `position_embedding_type`, which transformers 5 no longer saves.
    """
    config = model.config
    if config.get("model_type") not in _OFFSET_POSITIONS or "position_embedding_type" in config:
        return {}
    if files.read_json(model.folder / "sentence_bert_config.json").get("max_seq_length"):
        return {}
    unused = (config.get("pad_token_id") or 0) + 1
    return {"max_model_len": config.get("max_position_embeddings", 512) - unused}


def check(settings: Settings, model: Model, model_config: Any) -> None:
    """Raise or warn if vLLM would silently give other vectors than sentence-transformers does.

    `model_config` is vLLM's `ModelConfig`.
    """
    if model_config.runner_type != "pooling":
        return
    modules = sentence_modules.listed(model.folder)
    asked = settings.engine.get("pooler_config") or {}
    has_head = _has_head(model.config.get("architectures"))
    if not {"pooling_type", "seq_pooling_type", "task"} & set(asked):
        if "Pooling" in dict(modules):
            _require_supported(model, modules)
        elif not modules and model.config.get("architectures") == [sentence_modules.MASKED_BERT]:
            logger.warning(
                "%s is a masked language model, so only /pooling answers, with each token's "
                "logits. To embed texts with it, set POOLING=mean.",
                model.name,
            )
        elif not modules and model_config.attn_type == "encoder_only" and not has_head:
            logger.warning(
                "%s does not say how it pools (modules.json), so vLLM's default applies. "
                "sentence-transformers would take the mean; for that set POOLING=mean.",
                model.name,
            )
    saved = files.read_json(model.folder / _PROMPTS_FILE)
    name = saved.get("default_prompt_name")
    if not _default_prompt(settings, model) and (saved.get("prompts") or {}).get(name):
        logger.warning(
            "sentence-transformers puts the prompt %r before each text for %s. Here it is added "
            "only with DEFAULT_PROMPT_NAME=%s, or prompt_name in a request.",
            name,
            model.name,
            name,
        )
    if size := saved.get("truncate_dim"):
        logger.warning(
            "sentence-transformers cuts the vectors of %s to %s numbers (truncate_dim). Here they "
            "are cut only with dimensions in a request.",
            model.name,
            size,
        )


def describe(settings: Settings, model: Model, model_config: Any) -> dict[str, Any]:
    """Describe an embedding or classification model for the API: its limit, labels and prompts.

    The keys are the fields of `api.pooling_requests.Pooling`. `model_config` is vLLM's
    `ModelConfig`.
    """
    config, encoder = model_config.hf_config, model_config.encoder_config or {}
    stated = files.read_json(model.tokenizer / "tokenizer_config.json").get("model_max_length")
    longest = encoder.get("max_seq_length") or stated
    classifies = _has_head(config.architectures) or model_config.convert_type == "classify"
    labels = getattr(config, "id2label", None) or {}
    return {
        "longest": int(min(longest or model_config.max_model_len, model_config.max_model_len)),
        "labels": [labels.get(n, f"LABEL_{n}") for n in range(getattr(config, "num_labels", 0))],
        "problem_type": getattr(config, "problem_type", None),
        "prompts": _prompts(model),
        "default_prompt": _default_prompt(settings, model),
        "pools_prompt": _pools_prompt(model),
        "needs_its_end": classifies and model_config.attn_type == "decoder",
        "lower_case": bool(encoder.get("do_lower_case")),
    }


def _pooling_config(model: Model) -> dict[str, Any]:
    folder = dict(sentence_modules.listed(model.folder)).get("Pooling")
    return files.read_json(folder / "config.json") if folder else {}


def _require_supported(model: Model, modules: list[tuple[str, Path]]) -> None:
    """Raise if vLLM lacks the model's pooling mode or one of its modules, or files are missing."""
    modes = sentence_modules.pooling_modes(dict(modules)["Pooling"])
    if not modes:
        raise ModelError(
            f"{model.name} lists a Pooling module, but not the config.json that gives its mode.",
            "Add that folder, or set POOLING to cls, mean or last-token.",
        )
    if len(modes) > 1 or modes[0] not in _MODES:
        cause = f"{model.name} pools by {' and '.join(modes)}, which vLLM cannot do."
        raise ModelError(cause, _OTHER_POOLING)
    for kind, folder in modules:
        if kind not in _MODULES:
            cause = f"{model.name} has a {kind} module, which vLLM would leave out."
            raise ModelError(cause, _OTHER_POOLING)
        if kind == "Dense" and model.has_weights:
            weights = (folder / name for name in ("model.safetensors", "pytorch_model.bin"))
            if not ((folder / "config.json").is_file() and any(map(Path.is_file, weights))):
                raise ModelError(
                    f"{model.name} lacks the files of its Dense module, {folder.name}.",
                    "Copy or upload the model again, with all its folders.",
                )


def _has_head(architectures: list[str] | None) -> bool:
    return any(name.endswith("Classification") for name in architectures or ())


def _prompts(model: Model) -> dict[str, str]:
    prompts = files.read_json(model.folder / _PROMPTS_FILE).get("prompts") or {}
    return {name: text or "" for name, text in prompts.items()}


def _pools_prompt(model: Model) -> bool:
    """Whether the model allows the prompt's tokens to be pooled with the text's, as vLLM does."""
    config = _pooling_config(model)
    last = config.get("pooling_mode") == "lasttoken" or config.get("pooling_mode_lasttoken")
    return bool(config.get("include_prompt", True) or last)


def _default_prompt(settings: Settings, model: Model) -> str:
    """Return the text to put before each input, from DEFAULT_PROMPT or DEFAULT_PROMPT_NAME."""
    name, prompts = settings.default_prompt_name, _prompts(model)
    if name and settings.default_prompt:
        raise SettingsError("DEFAULT_PROMPT and DEFAULT_PROMPT_NAME are both set.", "Unset one.")
    if name and name not in prompts:
        raise SettingsError(
            f"DEFAULT_PROMPT_NAME is {name}, and {model.name} has no such prompt.",
            f"Its prompts: {', '.join(prompts) or 'none'}.{did_you_mean(name, prompts)}",
        )
    prompt = prompts[name] if name else _as_typed(settings)
    if prompt and not _pools_prompt(model):
        raise SettingsError(
            f"{model.name} leaves its prompt out of the pooling (include_prompt), which vLLM "
            "cannot do.",
            f"Unset {'DEFAULT_PROMPT_NAME' if name else 'DEFAULT_PROMPT'}.",
        )
    return prompt


def _as_typed(settings: Settings) -> str:
    """Return DEFAULT_PROMPT with the trailing spaces that the user typed.

    Settings are stripped of surrounding spaces, but the space after "query:" is part of the prompt.
    """
    prompt, typed = settings.default_prompt or "", settings.environ.get("DEFAULT_PROMPT", "")
    found = re.search(f"{re.escape(prompt)} *", typed)
    return found[0] if prompt and found else prompt
