"""The settings by which a user makes the worker differ from the model on purpose."""

from collections.abc import Iterable
from dataclasses import dataclass

from worker.config import sources
from worker.errors import SettingsError, did_you_mean
from worker.settings import Settings

_CHATS = """chat_template default_chat_template_kwargs chat_template_content_format
    exclude_tools_when_tool_choice_none""".split()
_TEXTS = "tokenizer tokenizer_revision tokenizer_mode tokenize_as".split()
_NUMBERS = """hf_overrides rope_scaling rope_factor hf_config_path pooler_config convert
    logits_processors logprobs_mode disable_sliding_window default_prompt default_prompt_name
    quantization kv_cache_dtype""".split()
_SAMPLING = ["override_generation_config", "generation_config"]
# Values with which one of these settings changes nothing.
_NEUTRAL: tuple[object, ...] = ("auto", "bfloat16", "float16", "raw_logprobs", False, None, "", {})


@dataclass(frozen=True)
class Deliberate:
    """For each kind of difference, the names of the settings that explain it, or ""."""

    texts: str = ""  # The ids of any prompt.
    chats: str = ""  # The ids of a chat, and where its answer ends.
    numbers: str = ""
    sampling: str = ""

    @classmethod
    def of(cls, settings: Settings, only: Iterable[str] | None = None) -> "Deliberate":
        """Return the settings that are set, or with `only` those of them that it names."""
        given = _given(settings)
        names = (
            given.keys() if only is None else {_setting(one, given) for one in only} & given.keys()
        )
        values = {name: getattr(settings, name, settings.engine.get(name)) for name in names}
        return cls._from({name: given[name] for name in names if values[name] not in _NEUTRAL})

    @classmethod
    def named(cls, variables: Iterable[str]) -> "Deliberate":
        """Return these variables, for an endpoint whose settings are not known."""
        return cls._from({_setting(one, {}): one.upper() for one in variables})

    @classmethod
    def _from(cls, variables: dict[str, str]) -> "Deliberate":
        groups = (_TEXTS, _TEXTS + _CHATS, _NUMBERS, _SAMPLING)
        return cls(*(", ".join(variables[n] for n in group if n in variables) for group in groups))


def _given(settings: Settings) -> dict[str, str]:
    """Map each setting that is set to the variable or flag that set it."""
    return {path.partition(".")[0]: origin for path, origin in settings.origins.items()}


def _setting(variable: str, given: dict[str, str]) -> str:
    """Return the setting that a variable of `--accept` names, which may be an alias."""
    wanted, known = sources.variable_name(variable), [*_TEXTS, *_CHATS, *_NUMBERS, *_SAMPLING]
    name = next((name for name, origin in given.items() if origin == wanted), wanted.lower())
    if name not in known:
        names = [one.upper() for one in known]
        raise SettingsError(
            f"--accept {variable}: that is no setting which changes prompts or answers.",
            did_you_mean(wanted, names).strip() or f"Give one of {', '.join(names)}.",
        )
    return name
