"""One row of the report, and how far the numbers may differ."""

import math
from dataclasses import dataclass
from typing import Any

# In log-probabilities. docs/verify.md has the measurements behind them.
_TOLERANCES = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.3}
VECTOR_TOLERANCES = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.05}


@dataclass
class Finding:
    probe: str
    ok: bool = True
    difference: float | None = None
    first_difference: str = ""
    cause: str = ""

    def fail(self, first_difference: str, cause: str) -> "Finding":
        if self.ok:  # What follows from the first difference says nothing new.
            self.ok, self.first_difference, self.cause = False, first_difference, cause
        return self


@dataclass(frozen=True)
class Criteria:
    """What a comparison needs to know of how the worker is set up."""

    dtype: str
    quantized: bool
    engine_causes: str  # The settings that change the numbers, if any are set.
    prompt_causes: str

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    def is_too_far(self, difference: float, tolerance: float) -> bool:
        return not math.isfinite(difference) or (difference > tolerance and not self.quantized)

    def compare_ids(
        self, finding: Finding, served: list[int], right: list[int], tokenizer: Any
    ) -> None:
        if served == right:
            return
        pairs = enumerate(zip(served, right, strict=False))
        at = next((at for at, (a, b) in pairs if a != b), min(len(served), len(right)))
        ours, theirs = (
            show(tokenizer, ids[at]) if ids[at:] else "nothing" for ids in (served, right)
        )
        if served[1:] == right or served == right[1:]:
            cause = "a start token too many or too few"
        elif served[:-1] == right:
            cause = "the tokenizer closes the prompt with an end token"
        else:
            cause = self.prompt_causes or "the chat template or the tokenizer is read differently"
        finding.fail(f"prompt token {at + 1} is {ours}, not {theirs}", cause)


def show(tokenizer: Any, token: int) -> str:
    return f"{tokenizer.decode([token])!r} ({token})"
