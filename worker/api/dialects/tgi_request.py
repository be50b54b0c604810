"""TGI's request: its parameters, their defaults and limits, and their translation for vLLM."""

import functools
import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

import pydantic
from pydantic import BaseModel, Field

from worker import ignored
from worker.api import limits, validation
from worker.api.dialects.openai import structured_outputs
from worker.errors import RequestError, excerpt
from worker.settings import Settings

_Body = TypeVar("_Body", bound="Strict")
Text = Annotated[str, Field(min_length=1)]
# LangChain sends this `typical_p` by default. vLLM has no such parameter, and ignoring a value this
# high changes little.
_MILD_TYPICAL_P = 0.95


class Strict(BaseModel):
    """A request model that, like TGI, converts no types and reads null as the default."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    # The undeclared keys that something else reads. None stands for all of them.
    read_elsewhere: ClassVar[tuple[str, ...] | None] = ()

    def report_unknown(self) -> None:
        """Warn about undeclared keys. They are not refused, because TGI's clients rely on that."""
        for _, value in self:
            if isinstance(value, Strict):
                value.report_unknown()
        if self.read_elsewhere is not None:
            for key in self.model_extra or ():
                if key not in self.read_elsewhere:
                    ignored.report(key)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class Grammar(Strict):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: str | dict[str, Any]

    @pydantic.field_validator("value")
    @classmethod
    def _fits_type(cls, value: str | dict[str, Any], info: Any) -> object:
        if isinstance(value, str) and len(value) > limits.MAX_TOKENIZE_CHARS:
            raise ValueError(f"must have at most {limits.MAX_TOKENIZE_CHARS} characters")
        is_regex = info.data.get("type") == "regex"
        parsed = json.loads(value) if isinstance(value, str) and not is_regex else value
        if not isinstance(parsed, str if is_regex else dict):
            raise ValueError("must be a pattern" if is_regex else "must be a JSON schema")
        return parsed


class Parameters(Strict):
    do_sample: bool = False
    temperature: float = Field(default=1.0, gt=0)
    top_p: float | None = Field(default=None, gt=0, lt=1)
    top_k: int | None = Field(default=None, gt=0, lt=2**31)
    typical_p: float | None = Field(default=None, gt=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)
    frequency_penalty: float = 0
    max_new_tokens: int | None = Field(default=None, gt=0)
    stop: list[Text] = []
    truncate: int | None = Field(default=None, gt=0)
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    best_of: int = Field(default=1, gt=0)
    top_n_tokens: int = Field(default=0, ge=0)
    grammar: Grammar | None = None
    adapter_id: str | None = None
    watermark: bool = False

    @property
    def samples(self) -> bool:
        """Whether TGI would sample. Some parameters turn sampling on despite `do_sample: false`."""
        narrows = self.top_k or self.top_p or self.typical_p
        return self.do_sample or self.temperature != 1 or bool(narrows)

    def for_vllm(self, seed: int | None) -> dict[str, Any]:
        """Return the sampling fields for vLLM's /v1/completions.

        Every field is set, because vLLM would take a missing one from the model's generation
        config.
        """
        request: dict[str, Any] = {
            "temperature": self.temperature if self.samples else 0,
            "top_p": self.top_p or 1.0,
            "top_k": self.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": self.repetition_penalty,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
        }
        if seed is not None:  # TGI's seeds are unsigned. vLLM's are signed, and -1 means no seed.
            request["seed"] = seed % 2**63
        if self.grammar:
            request["structured_outputs"] = structured_outputs(self.grammar.model_dump())
        return request


class Request(Strict):
    read_elsewhere = ("model",)
    inputs: Text
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool = False


@functools.cache
def _validator(shape: type[BaseModel]) -> Any:
    return validation.quick_validator(pydantic.TypeAdapter(shape))


def validated(shape: type[_Body], body: object) -> _Body:
    """Return the body as the model `shape`, or raise `RequestError` for its first invalid field."""
    try:
        request = cast(_Body, _validator(shape).validate_python(body))
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(str(part) for part in problem["loc"] if part != "parameters")[:100]
        given = "" if problem["type"] == "missing" else f". Given: {excerpt(problem['input'])}"
        message = f"`{name or 'parameters'}`: {problem['msg']}{given}"
        raise RequestError(message, param=name) from None
    request.report_unknown()
    return request


def require_supported(given: Parameters, stream: bool, settings: Settings, limit: int) -> None:
    """Raise `RequestError` for parameters that TGI would refuse or that vLLM cannot apply.

    `limit` is the most tokens that a prompt may have.
    """
    if message := next(_unsupported(given, stream, settings, limit), None):
        raise RequestError(message, param=message.split("`")[1])


def _unsupported(given: Parameters, stream: bool, settings: Settings, limit: int) -> Iterator[str]:
    """Yield an error message for each broken rule, starting with the parameter in backticks."""
    if (given.typical_p or 1) < _MILD_TYPICAL_P:
        yield f"`typical_p` below {_MILD_TYPICAL_P} is not supported by vLLM; use `top_p`"
    if given.watermark:
        yield "`watermark` is not supported by vLLM"
    if given.frequency_penalty != 0:
        yield (
            "`frequency_penalty` is not supported here, because the same number is far stronger "
            "in vLLM; use `repetition_penalty`, or /v1/completions for vLLM's own"
        )
    if len(given.stop) > (most := settings.max_stop_sequences):
        yield f"`stop` takes up to {most} sequences (MAX_STOP_SEQUENCES). Given: {len(given.stop)}"
    if given.top_n_tokens > settings.max_top_n_tokens:
        yield f"`top_n_tokens` must be at most {settings.max_top_n_tokens} (MAX_TOP_N_TOKENS)"
    if given.best_of > settings.max_best_of:
        yield f"`best_of` must be at most {settings.max_best_of} (MAX_BEST_OF)"
    if given.best_of > 1 and not given.samples:
        yield "`best_of` above 1 needs sampling"
    if given.best_of > 1 and given.seed is not None:
        yield "`best_of` above 1 cannot have a `seed`"
    if given.best_of > 1 and stream:
        yield "`best_of` above 1 cannot be streamed"
    if given.decoder_input_details and stream:
        yield "`decoder_input_details` cannot be streamed"
    if (given.truncate or 0) > limit:
        yield f"`truncate` must be at most {limit}"
