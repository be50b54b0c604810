"""Compare a worker's answers with a training record. Needs no torch.

docs/record.md has the measurements behind the limits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, NamedTuple

from worker import record as recorder
from worker.errors import RequestError
from worker.model.records import Probe, Record
from worker.settings import Settings
from worker.verify import adapter_effect, replay
from worker.verify.deliberate import Deliberate
from worker.verify.findings import Finding, first_difference
from worker.verify.replay import Answer, Target
from worker.weights import model_json


class Limits(NamedTuple):
    """A difference above `marginal` is a warning, and one above `gross` is a failure."""

    marginal: float
    gross: float


# Each has the limits for float32, float16 and bfloat16. The less precise side decides.
_TEXT = (Limits(0.01, 0.05), Limits(0.15, 0.5), Limits(0.5, 1.2))
_LONG = (Limits(0.02, 0.1), Limits(0.15, 0.5), Limits(0.6, 0.85))
# For the median over the texts and chats. It varies less than one probe, so its limits are closer.
_ALL_TEXTS = (Limits(0.005, 0.02), Limits(0.05, 0.1), Limits(0.2, 0.3))
_VECTOR = (Limits(0.002, 0.02), Limits(0.01, 0.08), Limits(0.05, 0.2))
_LOGITS = (Limits(0.005, 0.05), Limits(0.03, 0.15), Limits(0.15, 0.5))
_ROUNDING = (0.001, 0.01, 0.06)  # The usual mean difference in log-probability of a right worker.
ALL_TEXTS = "all texts and chats"
OTHER_MODEL = "other weights, another base or another config"


@dataclass(frozen=True)
class Serving:
    """What is known about how the model is served. The defaults suit an unknown endpoint."""

    dtype: str = "bfloat16"
    quantized: bool = False
    excused: Deliberate = field(default_factory=Deliberate)  # These turn failures into warnings.
    template_changed: bool = False  # Whether the chat template is another than in training.
    engine_formats_chats: bool = False
    # Whether a failure takes the model out of service. The long probe and the median then get
    # wider limits. A start still catches a changed `rope_theta` or `lora_alpha`, by reading the
    # configs.
    refuses: bool = False

    @classmethod
    def of(cls, settings: Settings, config: dict[str, Any]) -> "Serving":
        """Describe a worker that has these settings, serves this config and is held to a record."""
        return cls(
            quantized=bool(model_json.quantization_of(config)),
            excused=Deliberate.of(settings),
            engine_formats_chats=config.get("model_type") == "gpt_oss",
            refuses=True,
        )


def run(target: Target, record: Record, serving: Serving) -> list[Finding]:
    """Replay the record on the worker, one probe at a time, and return a finding for each."""
    answers = [replay.ask(target, record.task, probe) for probe in record.probes]
    comparison = Comparison(record, serving, target.decode)
    findings = comparison.findings(answers)
    prompt = record.probes[0].scored
    if record.task == "generate" and prompt and answers[0].values:
        findings.append(finding := Finding("decoding"))
        try:
            comparison.compare_decoding(finding, *replay.decoded_and_scored(target, prompt))
        except RequestError as error:
            _report_error(finding, error)
    return findings


class Comparison:
    """Judges a worker's answers to the probes of `record`. `decode` gives a token's text."""

    def __init__(self, record: Record, serving: Serving, decode: Callable[[int], str]) -> None:
        self._record, self._serving, self._decode = record, serving, decode
        self._precision = max(map(recorder.DTYPES.index, (record.dtype, serving.dtype)))
        # What explains other numbers than in training, if anything does.
        self._excuse = serving.excused.numbers and f"{serving.excused.numbers} is set"
        if serving.quantized:
            self._excuse = self._excuse or "the served model is quantized"
        elif record.quantized:
            self._excuse = self._excuse or "the model was trained on a quantized base"

    def findings(self, answers: Sequence[Answer]) -> list[Finding]:
        findings, pairs = [], list(zip(self._record.probes, answers, strict=True))
        for probe, answer in pairs:
            findings.append(finding := Finding(probe.name))
            if answer.ids is not None:
                self.compare_ids(finding, probe, answer.ids)
            if answer.error:
                _report_error(finding, answer.error)
            elif answer.values:
                self._compare_numbers(finding, probe, answer.values)
        rows = zip(self._record.probes, findings, strict=True)
        texts = [one.difference for probe, one in rows if probe.logprobs and not probe.repeats_from]
        if len(differences := [one for one in texts if one is not None]) > 2:
            findings.append(finding := Finding(ALL_TEXTS, difference=median(differences)))
            what = f"log-probabilities differ from training by {finding.difference:.2g} on average"
            self._grade(finding, median(differences), _ALL_TEXTS, what, OTHER_MODEL)
        if adapted := [(p, a) for p, a in pairs if p.base_logprobs and a.values and not a.error]:
            findings.append(self._adapter_effect(adapted))
        return findings

    def compare_ids(self, finding: Finding, probe: Probe, served: list[int]) -> None:
        trained = probe.ids or []
        if probe.fixed_ends:
            start, end = probe.fixed_ends
            served, trained = (one[:start] + one[len(one) - end :] for one in (served, trained))
        elif not probe.add_generation_prompt:  # A training row may be cut short or closed.
            served, trained = served[: len(trained)], trained[: len(served)]
        if served == trained:
            return
        at = first_difference(served, trained)
        got, wanted = (self._show(ids[at]) if ids[at:] else "nothing" for ids in (served, trained))
        what = f"prompt token {at + 1} is {got}, and was {wanted} in training"
        cause, excused = self._cause_of_other_ids(probe, served, trained), self._serving.excused
        if probe.messages and self._serving.engine_formats_chats:
            finding.warn(what, "vLLM formats this model's chats itself, without its template")
        else:
            finding.differs(what, cause, excused.chats if probe.messages else excused.texts)

    def _cause_of_other_ids(self, probe: Probe, served: list[int], trained: list[int]) -> str:
        if served[1:] == trained or served == trained[1:]:
            return "a start token too many or too few"
        if not probe.messages:
            return "another tokenizer than in training"
        if self._serving.template_changed:
            return "the chat template has changed since training"
        if not probe.add_generation_prompt:
            return "the trainer used another chat template than the tokenizer has"
        return "another chat template or tokenizer than in training"

    def _compare_numbers(self, finding: Finding, probe: Probe, served: list[float]) -> None:
        trained = probe.logprobs[: len(served)] or probe.vector or probe.logits
        if len(served) != len(trained):
            finding.fail(f"it has {len(served)} values, not {len(trained)}", OTHER_MODEL)
            return
        differences = [abs(a - b) for a, b in zip(served, trained, strict=True)]
        start, cause = 0, OTHER_MODEL
        if probe.vector:
            difference, limits = math.hypot(*differences), _VECTOR
            cause = "other weights or another pooling"
        elif probe.logits:
            difference, limits = fmean(differences) / max(1, *map(abs, trained)), _LOGITS
        elif probe.repeats_from is not None and probe.repeats_from < len(served):
            start, cause = probe.repeats_from, f"other RoPE parameters, or {OTHER_MODEL}"
            difference, limits = fmean(differences[start:]), _LONG
        else:
            # A mean over few tokens varies more, so it is scaled down to that of 32 tokens.
            difference, limits = fmean(differences) * min(len(served) / 32, 1) ** 0.5, _TEXT
        marginal = limits[self._precision].marginal
        finding.difference = difference if math.isfinite(difference) else None
        if difference <= marginal:
            return
        if probe.logprobs:
            at = next(at for at in range(start, len(served)) if not differences[at] <= marginal)
            what = f"the log-probability of token {at + 2}, {self._show(probe.scored[at + 1])},"
        else:
            at = max(range(len(served)), key=differences.__getitem__)
            what = f"value {at + 1}"
        what += f" is {served[at]:.3g}, and was {trained[at]:.3g} in training"
        self._grade(finding, difference, limits, what, cause)

    def _grade(
        self, finding: Finding, difference: float, limits: Sequence[Limits], what: str, cause: str
    ) -> None:
        """Make the finding a warning or a failure, if the difference is large enough for that."""
        marginal, gross = limits[self._precision]
        if self._serving.refuses:
            gross *= 2 if limits is _LONG else 1.5 if limits is _ALL_TEXTS else 1
        if difference <= marginal:
            return
        if difference <= gross:
            finding.warn(what, self._excuse or f"rounding, or {cause}")
        elif self._excuse and math.isfinite(difference):
            finding.warn(what, self._excuse)
        else:
            finding.fail(what, cause)

    def compare_decoding(self, finding: Finding, decoded: list[float], scored: list[float]) -> None:
        finding.difference = fmean(abs(a - b) for a, b in zip(decoded, scored, strict=True))
        marginal, gross = _TEXT[recorder.DTYPES.index(self._serving.dtype)]
        what = "generated tokens get other log-probabilities than the same tokens in a prompt"
        if finding.difference > gross and not self._excuse:
            finding.fail(what, "a fault in the engine's kernels; try ENFORCE_EAGER=1")
        elif finding.difference > marginal:
            finding.warn(what, self._excuse or "rounding")

    def _adapter_effect(self, pairs: list[tuple[Probe, Answer]]) -> Finding:
        trained: list[float] = []
        served: list[float] = []
        # The long probe is left out if there are others, because its tokens are the noisiest.
        for probe, answer in [one for one in pairs if one[0].repeats_from is None] or pairs:
            base = answer.base_values or probe.base_logprobs
            for at, value in enumerate(answer.values):
                trained.append(probe.logprobs[at] - probe.base_logprobs[at])
                served.append(value - base[at])
        noise, exact = _ROUNDING[self._precision], bool(pairs[0][1].base_values)
        return adapter_effect.judge(trained, served, noise, exact=exact, excuse=self._excuse)

    def _show(self, token: int) -> str:
        return f"{self._decode(token)!r} ({token})"


def _report_error(finding: Finding, error: RequestError) -> None:
    """Fail the probe, unless the worker only declined the request, as its settings may make it."""
    is_declined = error.status == 400 and "not JSON compliant" not in error.message
    report = finding.warn if is_declined else finding.fail
    report(f"the worker answers {error.status}", error.message)
