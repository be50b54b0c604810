"""Compare the worker's text generation with that of transformers, the reference.

The comparison covers the prompt's token ids, the log-probabilities, and where answers end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from worker.api import routes
from worker.verify import probes
from worker.verify.findings import Criteria, Finding, recording, show
from worker.verify.probes import Messages, Probe
from worker.verify.reference import Reference

Post = Callable[[str, dict[str, Any]], Any]

_TOKENS = 16
_ALTERNATIVES = 5
_NOT_EOS = "no config that the engine reads lists it as eos_token_id"
# The sampling parameters that leave the model's distribution unchanged.
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass
class Answer:
    """The worker's answer to one probe."""

    prompt_ids: list[int]
    ids: list[int]
    # At each position, the log-probabilities of the chosen token and the likeliest others, by id.
    logprobs: list[dict[int, float]]
    stopped: bool  # False if the answer ran into `max_tokens`.


class Generation:
    """Compares the worker's text generation with the reference's.

    Call `ask` while the engine runs, and `compare` after it has stopped. `judge` holds the criteria
    for a pass.
    """

    def __init__(self, post: Post, reference: Reference, judge: Criteria) -> None:
        self._post, self._reference, self._criteria = post, reference, judge
        self._answers: list[tuple[Finding, Probe, Answer]] = []
        self._findings: list[Finding] = []

    def ask(self, prompts: list[str | Messages]) -> None:
        """Send the user's prompts, or the built-in probes, to the worker and keep its answers."""
        reference = self._reference
        chats = bool(reference.template)
        asked = probes.from_prompts(prompts, chats=chats)
        if not asked:
            asked = probes.built_in(reference.added_tokens(), reference.start_text, chats=chats)
        for probe in asked:
            with recording(self._findings, probe.name) as finding:
                self._answers.append((finding, probe, self._answer(probe.prompt, logprobs=True)))
        usual = probes.QUESTION if chats else probes.PLAIN
        with recording(self._findings, "end of the answer") as finding:
            self._check_end_tokens(finding, usual)
        if any(key in reference.generation_config for key in _NEUTRAL):
            with recording(self._findings, "sampling defaults") as finding:
                self._check_sampling_defaults(finding, usual)

    def compare(self, model: Any = None) -> list[Finding]:
        """Compare the answers that `ask` collected with transformers, and return the report's rows.

        This computes the reference's log-probabilities for the tokens that the worker generated.
        `model` is the result of `Reference.load`, which is called here if it is not given.
        """
        reference, model = self._reference, model or self._reference.load()
        for finding, probe, answer in self._answers:
            expected = reference.prompt_ids(probe.prompt)
            chat, tokenizer = not isinstance(probe.prompt, str), reference.tokenizer
            self._criteria.compare_ids(finding, answer.prompt_ids, expected, tokenizer, chat)
            self._compare_numbers(finding, answer, _logprobs(model, answer))
            self._compare_end(finding, answer, reference.ends(chat=chat))
        return self._findings

    def _answer(self, prompt: str | Messages, *, logprobs: bool = False, **fields: Any) -> Answer:
        """Get one answer from the worker. Decoding is greedy unless `fields` has a seed."""
        body: dict[str, Any] = {"max_tokens": _TOKENS, "return_token_ids": True}
        body["return_tokens_as_token_ids"] = True
        body |= fields if "seed" in fields else _NEUTRAL | {"temperature": 0} | fields
        if isinstance(prompt, str):
            wanted = {"logprobs": _ALTERNATIVES} if logprobs else {}
            result = self._post(routes.COMPLETIONS, body | wanted | {"prompt": prompt})
            (choice,) = result["choices"]
            steps = choice["logprobs"]["top_logprobs"] if logprobs else []
        else:
            wanted = {"logprobs": True, "top_logprobs": _ALTERNATIVES} if logprobs else {}
            result = self._post(routes.CHAT, body | wanted | {"messages": prompt})
            (choice,) = result["choices"]
            steps = [
                {one["token"]: one["logprob"] for one in (step, *step["top_logprobs"])}
                for step in (choice["logprobs"]["content"] if logprobs else ())
            ]
        return Answer(
            choice.get("prompt_token_ids") or result["prompt_token_ids"],
            choice["token_ids"],
            [{int(key.removeprefix("token_id:")): step[key] for key in step} for step in steps],
            choice["finish_reason"] != "length",
        )

    def _check_end_tokens(self, finding: Finding, prompt: str | Messages) -> None:
        """Force the model to emit each token that should end an answer, and check that it stops."""
        reference, tokenizer = self._reference, self._reference.tokenizer
        ends = reference.ends(chat=not isinstance(prompt, str))
        cases: list[tuple[int, dict[str, Any], str]] = [(end, {}, _NOT_EOS) for end in sorted(ends)]
        for text in reference.added_tokens()["special tokens"]:
            if (token := tokenizer.convert_tokens_to_ids(text)) not in ends:
                cases.append((token, {"stop": [text]}, "a special token in `stop` is not heeded"))
        for token, fields, cause in cases:
            answer = self._answer(prompt, max_tokens=2, logit_bias={str(token): 100}, **fields)
            if answer.ids[:1] == [token] and len(answer.ids) > 1:
                what = f"it goes on after {show(tokenizer, token)}"
                finding.differs(what, cause, self._criteria.accepted.chats)

    def _check_sampling_defaults(self, finding: Finding, prompt: str | Messages) -> None:
        """Check that the worker's sampling defaults are those in generation_config.json.

        With the same seed, a request without parameters must give the same tokens as one that
        states the model's values.
        """
        own = self._reference.generation_config
        values: Any = _NEUTRAL | {key: own[key] for key in _NEUTRAL if own.get(key) is not None}
        for seed in range(3):
            # A separate cache salt keeps each request out of the prefix cache, because a cache hit
            # changes the rounding.
            given = self._answer(prompt, seed=seed, cache_salt=f"given {seed}", **values)
            default = self._answer(prompt, seed=seed, cache_salt=f"default {seed}")
            pairs = enumerate(zip(default.ids, given.ids, strict=False), 1)
            if at := next((at for at, (ours, theirs) in pairs if ours != theirs), None):
                what = f"token {at} differs from that drawn with the model's own values"
                cause = "generation_config.json is not applied, or a setting overrides it"
                finding.differs(what, cause, self._criteria.accepted.sampling)

    def _compare_numbers(self, finding: Finding, answer: Answer, table: Any) -> None:
        criteria, differences = self._criteria, _differences(answer, table)
        finding.difference = fmean(differences)
        if criteria.is_too_far(finding.difference, criteria.tolerance):
            at = next(at for at, one in enumerate(differences) if not one <= criteria.tolerance)
            token, best = answer.ids[at], int(table[at].argmax())
            tokenizer = self._reference.tokenizer
            what = f"is {show(tokenizer, token)}, not {show(tokenizer, best)}"
            if token == best:
                what = f"{show(tokenizer, token)} has odds that are off by {differences[at]:.3g}"
            cause = "vLLM reads the weights or the config differently"
            if self._reference.adapters:
                cause = "the adapter is not applied as peft applies it"
            cause = criteria.engine_causes or cause
            finding.differs(f"token {at + 1} {what}", cause, criteria.accepted.numbers)

    def _compare_end(self, finding: Finding, answer: Answer, ends: set[int]) -> None:
        """Fail the finding if the answer runs past an end token or stops without one."""
        tokenizer, accepted = self._reference.tokenizer, self._criteria.accepted
        for at, token in enumerate(answer.ids[:-1], 1):
            if token in ends:
                what = f"it goes on after token {at}, {show(tokenizer, token)}"
                finding.differs(what, _NOT_EOS, accepted.chats)
        # A turn may also end with a marker of several tokens, or with the base model's end token.
        # Both usually end in ">".
        last = answer.ids[-1]
        marked = tokenizer.decode(answer.ids).rstrip().endswith(">")
        if answer.stopped and last not in ends and not marked:
            what = f"it ends early, at {show(tokenizer, last)}"
            finding.differs(what, "a further end token is set", accepted.chats or accepted.sampling)


def _logprobs(model: Any, answer: Answer) -> Any:
    """Return the reference's log-probabilities at each position of the worker's answer."""
    import torch

    ids = torch.tensor([answer.prompt_ids + answer.ids[:-1]], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    return logits[0, -len(answer.ids) :].float().log_softmax(-1).cpu()


def _differences(answer: Answer, table: Any) -> list[float]:
    """Return each position's mean difference in log-probability, over the worker's top tokens."""
    return [
        fmean(abs(value - float(row[token])) for token, value in step.items() if value > -9999)
        for step, row in zip(answer.logprobs, table, strict=True)
    ]
