"""The rows of verify's report, and the criteria by which a comparison passes or fails."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from worker.errors import RequestError
from worker.verify.deliberate import Deliberate

# By dtype, the largest allowed difference in log-probabilities and, below, the largest allowed
# distance between unit vectors. docs/verify.md has the measurements behind them.
_TOLERANCES = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.3}
VECTOR_TOLERANCES = {"float32": 0.001, "float16": 0.01, "bfloat16": 0.05}


@dataclass
class Finding:
    """The result of one probe, which is one row of the report.

    A finding that is `ok` and has a `first_difference` is a warning.
    """

    probe: str
    ok: bool = True
    difference: float | None = None
    first_difference: str = ""
    cause: str = ""

    def fail(self, first_difference: str, cause: str) -> "Finding":
        """Mark the probe as failed, with what differed and the likely cause. Returns `self`."""
        if self.ok:  # Keep the first failure, since later ones usually follow from it.
            self.ok, self.first_difference, self.cause = False, first_difference, cause
        return self

    def warn(self, first_difference: str, cause: str) -> "Finding":
        """Note a difference that does not fail the probe. Returns `self`."""
        if not self.first_difference:
            self.first_difference, self.cause = first_difference, cause
        return self

    def differs(self, first_difference: str, cause: str, accepted: str) -> "Finding":
        """Fail the probe, or only warn if `accepted` names settings that explain the difference."""
        if accepted:
            return self.warn(first_difference, f"{accepted} is set")
        return self.fail(first_difference, cause)

    def __str__(self) -> str:
        return f"{self.probe}: {self.first_difference} ({self.cause})"


@contextlib.contextmanager
def recording(findings: list[Finding], probe: str) -> Iterator[Finding]:
    """Add a finding for this probe, and mark it as failed if the worker answers with an error."""
    findings.append(finding := Finding(probe))
    try:
        yield finding
    except RequestError as error:
        finding.fail(f"the worker answers {error.status}", error.message)


@dataclass(frozen=True)
class Criteria:
    """The worker's settings that decide how large a difference may be, and what to blame it on."""

    dtype: str
    quantized: bool
    engine_causes: str  # Names the user's settings that change the model's numbers, or is "".
    prompt_causes: str  # Names the user's settings that change the prompt, or is "".
    accepted: Deliberate = Deliberate()  # noqa: RUF009 (frozen)

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.dtype]

    def is_too_far(self, difference: float, tolerance: float) -> bool:
        """Whether a difference fails. For a quantized model, only NaN or infinity does."""
        return not math.isfinite(difference) or (difference > tolerance and not self.quantized)

    def compare_ids(
        self,
        finding: Finding,
        served: list[int],
        right: list[int],
        tokenizer: Any,
        chat: bool = False,
    ) -> None:
        """Fail the finding if the worker's prompt ids (`served`) differ from `right`."""
        if served == right:
            return
        at = first_difference(served, right)
        got, want = (show(tokenizer, ids[at]) if ids[at:] else "nothing" for ids in (served, right))
        if served[1:] == right or served == right[1:]:
            cause = "a start token too many or too few"
        elif served[:-1] == right:
            cause = "the tokenizer closes the prompt with an end token"
        else:
            cause = self.prompt_causes or "the chat template or the tokenizer is read differently"
        accepted = self.accepted.chats if chat else self.accepted.texts
        finding.differs(f"prompt token {at + 1} is {got}, not {want}", cause, accepted)


def first_difference(first: list[int], second: list[int]) -> int:
    """Return the first place at which two lists of ids differ, or at which one of them ends."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def show(tokenizer: Any, token: int) -> str:
    """Format a token for the report, as its text and its id."""
    return f"{tokenizer.decode([token])!r} ({token})"
