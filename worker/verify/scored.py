"""The parts of a local `verify` that score given tokens: a long probe, an adapter, and examples."""

import math
from statistics import fmean
from typing import Any

from worker import record as recorder
from worker.errors import RequestError
from worker.model.records import Probe, Record
from worker.verify import adapter_effect, replay
from worker.verify.against_record import Comparison, Serving
from worker.verify.findings import Criteria, Finding
from worker.verify.probes import Example
from worker.verify.reference import Reference
from worker.verify.replay import Answer, Target

_ANSWER_TOKENS = 48
_EXAMPLE_TOKENS = 1024  # A longer example is cut, since vLLM needs about 1 MB to score a token.


class Scored:
    """Call `ask` while the engine runs, and `compare` after it has stopped."""

    def __init__(self, target: Target, reference: Reference, criteria: Criteria) -> None:
        self._target, self._reference, self._criteria = target, reference, criteria
        self._probes: list[dict[str, Any]] = []
        self._answers: list[Answer] = []
        self.examples: list[dict[str, Any]] = []  # The report's rows for the training examples.

    def ask(self, examples: list[Example]) -> None:
        """Have the worker score the probes, and answer and score each training example."""
        reference, limit = self._reference, self._target.context - 1
        made = recorder.generation_probes(reference.tokenizer, reference.template, limit)
        for probe in made if reference.adapters else made[-1:]:
            self._add(
                {key: probe[key] for key in ("name", "scored", "repeats_from") if key in probe}
            )
        for number, example in enumerate(examples, 1):
            prompt = reference.prompt_ids(example.prompt) if example.answer else []
            if 0 < len(prompt) < min(limit, _EXAMPLE_TOKENS) - _ANSWER_TOKENS:
                ids = prompt + reference.tokenizer.encode(example.answer, add_special_tokens=False)
                answer = self._add({"name": f"prompt {number}", "scored": ids[:_EXAMPLE_TOKENS]})
                self.examples.append(self._row(number, example, answer, len(prompt) - 1))

    def compare(self, model: Any, served_config: dict[str, Any]) -> list[Finding]:
        """Score the same tokens with `model`, the reference, and return the report's rows.

        `served_config` is the model's config as the engine has it.
        """
        import torch

        criteria = self._criteria
        with torch.no_grad():
            recorder.score(model, self._probes)
        content = {"format": 1, "task": "generate", "dtype": criteria.dtype, "probes": self._probes}
        serving = Serving(criteria.dtype, criteria.quantized, criteria.accepted)
        decode = lambda token: str(self._reference.tokenizer.decode([token]))  # noqa: E731
        findings = Comparison(Record.model_validate(content), serving, decode).findings(
            self._answers
        )
        kept = [one for one in findings if one.probe in ("long", adapter_effect.NAME)]
        configs = served_config, model.config.to_dict()
        served, own = (recorder.facts(one, {}).get("rope_theta") for one in configs)
        differs = served and own and not math.isclose(served, own)
        for finding in kept:
            # In 16 bits, rounding can hide another `rope_theta`, so the configs are compared too.
            if finding.probe == "long" and finding.ok and differs:
                what = f"rope_theta is {served:g}, and {own:g} in transformers"
                finding.differs(what, "other RoPE parameters", criteria.accepted.numbers)
            if finding.probe == "long" and not finding.ok:
                finding.cause = criteria.engine_causes or finding.cause
            finding.ok &= finding.cause != adapter_effect.UNTRAINED
        return kept

    def note(self) -> str:
        """Return a remark if the examples' loss suggests that this is not the trained model."""
        losses = [one["loss"] for one in self.examples if one["loss"] is not None]
        # A model that knows nothing has a loss of the logarithm of its vocabulary's size.
        if losses and fmean(losses) > 0.7 * math.log(len(self._reference.tokenizer)):
            return (
                f"The loss on the examples, {fmean(losses):.2f}, is near that of a random guess. "
                "If the model was trained on them, its base or weights are not those of training."
            )
        return ""

    def _add(self, probe: dict[str, Any]) -> Answer:
        self._probes.append(probe)
        self._answers.append(replay.ask(self._target, "generate", Probe(**probe)))
        return self._answers[-1]

    def _row(self, number: int, example: Example, scored: Answer, start: int) -> dict[str, Any]:
        def loss(logprobs: list[float]) -> float | None:
            return -fmean(logprobs[start:]) if logprobs[start:] else None

        try:
            text = replay.greedy_text(self._target, example.prompt, _ANSWER_TOKENS)
        except RequestError as error:
            text = f"(the worker answers {error.status}: {error.message})"
        losses = {"loss": loss(scored.values), "base_loss": loss(scored.base_values)}
        return {"probe": f"prompt {number}", **losses, "answer": text, "expected": example.answer}
