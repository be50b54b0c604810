"""Find and read a model's training record, which `worker/record.py` wrote."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from worker import record
from worker.config.sources import read_text
from worker.errors import ModelError
from worker.model.resolve import Model
from worker.settings import Settings

_MAX_BYTES = 2**22
_Ids = Annotated[list[NonNegativeInt], Field(max_length=2**17)]


class Probe(BaseModel):
    """An input, and what the model in training made of it."""

    name: str
    prompt: str | None = None
    pair: tuple[str, str] | None = None
    messages: list[dict[str, str]] | None = None
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    ids: _Ids | None = None  # What `prompt` or `messages` became.
    # How many ids at the start and at the end do not depend on the date. None means all.
    fixed_ends: tuple[NonNegativeInt, NonNegativeInt] | None = None
    scored: _Ids = []
    repeats_from: NonNegativeInt | None = None  # Where the long probe's second run begins.
    logprobs: list[FiniteFloat] = []  # One for each id of `scored` but the first.
    base_logprobs: list[FiniteFloat] = []  # The same with the adapter turned off.
    vector: list[FiniteFloat] = []
    logits: list[FiniteFloat] = []

    @pydantic.model_validator(mode="after")
    def _has_a_value_for_each_id(self) -> Self:
        if {len(self.logprobs), len(self.base_logprobs)} - {0, len(self.scored) - 1}:
            raise ValueError("the numbers of ids and of log-probabilities differ")
        return self


class WeightSample(BaseModel):
    """A few values of one tensor. `at` has their places in the flattened tensor."""

    name: str
    shape: list[int]
    at: list[NonNegativeInt]
    values: list[float]


class Record(BaseModel):
    format: Literal[1]
    task: Literal["generate", "embed", "classify"]
    libraries: dict[str, str] = {}
    dtype: Literal["float32", "float16", "bfloat16"]
    quantized: bool = False
    template: str | None = None  # A digest of the chat template.
    facts: dict[str, float] = {}
    weights: list[WeightSample] = []
    probes: Annotated[list[Probe], Field(min_length=1, max_length=64)]


def found(settings: Settings, model: Model) -> dict[str, Path]:
    """Return the record of the served model and of each adapter that has one, by served name."""
    if settings.record_checks == "off":
        return {}
    paths = {one.name: one.folder / record.FILE for one in model.adapters}
    paths = {name: path for name, path in paths.items() if path.is_file()}
    name = settings.served_names[0]
    return {name: model.record_path} | paths if model.record_path else paths


def read(path: Path) -> Record:
    """Read a record, or raise `ModelError` if the file is not one that this release knows."""
    remedy = "Record the model again, or remove the file."
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise ModelError(f"{path} is larger than {_MAX_BYTES // 2**20} MiB.", remedy)
    try:
        return Record.model_validate_json(read_text(path, "The training record"))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    if problem["loc"] == ("format",) and isinstance(problem["input"], int):
        cause = f"{path} has format {problem['input']}, and this worker reads {record.FORMAT}."
        raise ModelError(cause, "Use a newer worker, or set RECORD_CHECKS=off.")
    where = ".".join(map(str, problem["loc"])) or "its content"
    raise ModelError(f"{path} is not a training record ({where}: {problem['msg']}).", remedy)
