"""Let a constraint reach the engine only after a trial has shown that it compiles in bounded time.

The engine compiles grammars on a few threads that all callers share, and cannot cancel that work.
Every constraint passes through `AsyncLLM.generate`, also those that vLLM derives from tools.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from worker import ignored
from worker.host import bounded
from worker.vllm_glue import patches
from worker.vllm_glue.grammars import schemas, trial
from worker.vllm_glue.grammars.trial import Outcome

_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_QUICK_SECONDS = 0.5
_MOST_SECONDS_PER_TOKEN = 0.25
_NEGLIGIBLE_SECONDS = 0.05
_REMEMBERED, _REMEMBERED_CHARS = 512, 100_000
_GUIDANCE_GAVE_UP = re.compile(r"fuel|too (big|large|many|complex)", re.IGNORECASE)
_DEAD_END = (
    "No token can continue the answer. The constraint leads nowhere, or it conflicts with "
    "allowed_token_ids, bad_words, logit_bias or min_tokens."
)


class Gate:
    """Tries the constraints of one engine's requests. Make it while no other thread is busy.

    `most_seconds` is the CPU time that one constraint may take to compile.
    """

    def __init__(self, client: Any, most_seconds: float) -> None:
        config = client.vllm_config
        kinds = {name: functools.partial(trial.prepare, name, config) for name in trial.BACKENDS}
        server = bounded.ForkServer({**kinds, "misfit": lambda: lambda two: schemas.misfit(*two)})
        self.process = server.child.process
        self._quick = bounded.Lane(server, 2, min(_QUICK_SECONDS, most_seconds))
        self._slow = bounded.Lane(server, 1, most_seconds)
        self._judging = bounded.Lane(server, 2, 2 * _QUICK_SECONDS)
        self._pinned = config.structured_outputs_config.backend
        self._is_mistral = hasattr(client.renderer.tokenizer, "is_tekken")
        self._outcomes: dict[bytes, Outcome] = {}
        self._trying = weakref.WeakValueDictionary[bytes, asyncio.Lock]()
        self._turn, self._next_turn = asyncio.Lock(), 0.0
        patches.apply(patches.GRAMMAR_VALIDATION, _unless_tried)
        patches.apply(patches.GRAMMAR_PARSING, _without_parsing)
        guard = functools.partial(self._generate, client.generate)
        patches.apply(patches.GRAMMAR_TRIAL, lambda *_: guard, client)

    async def misfit(self, schema: str, answer: str) -> str | None:
        """Like `schemas.misfit`, in bounded time. A pattern can take for ever to match."""
        try:
            problem: str | None = await self._judging.run("misfit", (schema, answer))
        except bounded.TooCostlyError:
            problem = schemas.UNJUDGED
        if problem != schemas.UNJUDGED:
            return problem
        ignored.report(
            "schema", "may not hold: the finished answer could not be checked against it."
        )
        return None

    def _generate(
        self, generate: Any, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def start(params: Any) -> Any:
            return generate(prompt, params, *args, **kwargs)

        if sampling_params.structured_outputs is None:
            return start(sampling_params)
        return self._constrained(sampling_params, start)

    async def _constrained(self, params: Any, start: Callable[[Any], Any]) -> AsyncIterator[Any]:
        from vllm.exceptions import VLLMValidationError

        constraint = params.structured_outputs
        fields = {kind: getattr(constraint, kind) for kind in _KINDS}
        outcome = await self._outcome(fields)
        if outcome.refusal:
            raise VLLMValidationError(outcome.refusal)
        # xgrammar keeps what it has compiled. The others compile again for every completion.
        seconds = outcome.seconds * (params.n if outcome.backend != "xgrammar" else 0)
        if seconds > _NEGLIGIBLE_SECONDS:
            if seconds > self._slow.seconds:
                raise VLLMValidationError(self._too_costly(f" for n={params.n}"))
            await self._wait_for_turn(seconds)
        params = params.clone()  # The prompts of one request share their parameters.
        params.structured_outputs = tried = dataclasses.replace(constraint, **outcome.changes)
        if isinstance(tried.json, dict):
            # vLLM's messages to its engine cannot hold an integer past 64 bits, but text can.
            tried.json = json.dumps(tried.json)
        tried._backend, tried._backend_was_auto = outcome.backend, True
        async with contextlib.aclosing(start(params)) as stream:
            async for output in stream:
                # The engine ends a request in this way when its grammar rejects the sampled token.
                if any(one.finish_reason == "error" for one in output.outputs):
                    raise VLLMValidationError(_DEAD_END)
                yield output

    async def _wait_for_turn(self, seconds: float) -> None:
        """Space out costly grammars, so that they take half of one compiling thread at most."""
        async with self._turn:
            await asyncio.sleep(self._next_turn - time.monotonic())
            self._next_turn = time.monotonic() + 2 * seconds

    async def _outcome(self, fields: dict[str, Any]) -> Outcome:
        key = hashlib.sha256(json.dumps(fields).encode()).digest()
        async with self._trying.setdefault(key, asyncio.Lock()):
            outcome = self._outcomes.pop(key, None) or await self._choose(fields)
            if len(str(outcome.changes)) <= _REMEMBERED_CHARS:
                self._outcomes[key] = outcome
            if len(self._outcomes) > _REMEMBERED:
                del self._outcomes[next(iter(self._outcomes))]
        return outcome

    async def _choose(self, fields: dict[str, Any]) -> Outcome:
        """Return the first candidate that is quick, else the first that stays within the limit."""
        failures, costly = [], []
        for candidate in self._candidates(fields):
            if not (outcome := await self._try(self._quick, fields, *candidate)).refusal:
                return outcome
            failures.append(outcome)
            costly += [candidate] if outcome.too_costly else []
        if costly:
            # guidance compiles lazily. What is too much even for it, the others seldom finish.
            refusals = " ".join(one.refusal for one in failures if one.backend == "guidance")
            share = 1 / 5 if _GUIDANCE_GAVE_UP.search(refusals) else 1
            outcome = await self._try(self._slow, fields, *costly[0], share)
            return Outcome("", self._too_costly()) if outcome.too_costly else outcome
        causes = dict.fromkeys(f"{one.backend}: {one.refusal}" for one in failures)
        return Outcome("", f"The schema or grammar cannot be enforced. {'; '.join(causes)}")

    async def _try(
        self,
        lane: bounded.Lane,
        fields: dict[str, Any],
        backend: str,
        changes: dict[str, Any],
        share: float = 1,
    ) -> Outcome:
        per_token = min(lane.seconds / 5, _MOST_SECONDS_PER_TOKEN)
        try:
            outcome: Outcome = await lane.run(backend, (fields | changes, per_token), share)
        except bounded.TooCostlyError:
            return Outcome(backend, "it takes too long", too_costly=True)
        return dataclasses.replace(outcome, changes=changes | outcome.changes)

    def _candidates(self, fields: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the back ends to try, best first, each with its changes to the constraint."""
        from vllm.v1.structured_output.backend_guidance import process_for_additional_properties
        from vllm.v1.structured_output.utils import grammar_is_likely_lark

        if self._pinned != "auto":
            yield self._pinned, {}
            return
        schema = _parsed(fields["json"])
        loose = schemas.loose_keywords(schema)
        # As in vLLM: for Mistral's tokenizers, only guidance keeps special tokens out of a regex.
        lark = self._is_mistral and grammar_is_likely_lark(fields["grammar"] or "")
        if not (loose or lark):
            yield "xgrammar", {}
        if isinstance(schema, dict) and loose <= schemas.LENGTHS:
            # xgrammar allows only the properties that a schema names, and so should its stand-in.
            yield "guidance", {"json": process_for_additional_properties(schema)}
        yield "guidance", {}
        if loose or lark:
            yield "xgrammar", {}
        if self._is_mistral or "patternProperties" in str(schema):
            yield "outlines", {}

    def _too_costly(self, detail: str = "") -> str:
        return (
            f"The schema, pattern or grammar is too costly to compile{detail}. Simplify it, or "
            f"raise MAX_GRAMMAR_SECONDS, which is {self._slow.seconds:g}."
        )


def _parsed(schema: object) -> Any:
    with contextlib.suppress(ValueError, RecursionError):  # The trial reports what is wrong.
        return json.loads(schema) if isinstance(schema, str) else schema
    return None


def _unless_tried(_: str, original: Any) -> Any:
    def validate(params: Any, *args: Any, **kwargs: Any) -> None:
        if not (params.structured_outputs and params.structured_outputs._backend_was_auto):
            original(params, *args, **kwargs)

    return validate


def _without_parsing(_: str, original: Any) -> Any:
    from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

    @functools.wraps(original)
    def validate(params: Any) -> None:
        if has_xgrammar_unsupported_json_features(_parsed(params.structured_outputs.json)):
            raise ValueError("xgrammar does not support this schema.")

    return validate
