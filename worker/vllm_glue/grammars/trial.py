"""Compile a constraint as the engine will, to see whether that works and what it costs.

Everything here runs in the processes of `host.bounded`, never in the worker's own.
"""

import copy
import dataclasses
import functools
import inspect
import pkgutil
import random
import time
from typing import Any

from worker.errors import excerpt
from worker.host import bounded

BACKENDS = {
    "xgrammar": "backend_xgrammar:XgrammarBackend",
    "guidance": "backend_guidance:GuidanceBackend",
    "outlines": "backend_outlines:OutlinesBackend",
    "lm-format-enforcer": "backend_lm_format_enforcer:LMFormatEnforcerBackend",
}
_STEPS = 8
_GRAMMAR_STEPS = 200  # In an ambiguous grammar, each token takes longer than the one before.


@dataclasses.dataclass(frozen=True)
class Outcome:
    backend: str
    refusal: str = ""  # Why the back end cannot enforce the constraint, if it cannot.
    too_costly: bool = False
    seconds: float = 0  # The CPU time that compiling took.
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)  # To the constraint's fields.


def prepare(name: str, config: Any) -> bounded.Work:
    """Build a back end, and return the function that tries a constraint on it."""
    from vllm.tokenizers import cached_tokenizer_from_config
    from vllm.v1.structured_output import backend_xgrammar

    # Undo GRAMMAR_PARSING, which this process has inherited if it belongs to a second engine.
    validate = inspect.unwrap(backend_xgrammar.validate_xgrammar_grammar)
    backend_xgrammar.validate_xgrammar_grammar = validate
    size = config.model_config.get_vocab_size()
    try:
        kind = pkgutil.resolve_name(f"vllm.v1.structured_output.{BACKENDS[name]}")
        tokenizer = cached_tokenizer_from_config(model_config=config.model_config)
        backend = kind(config, tokenizer=tokenizer, vocab_size=size)
    except Exception as error:  # Each library refuses a tokenizer with an error of its own.
        refused = Outcome(name, f"it cannot use this tokenizer ({excerpt(str(error), 200)})")
        return lambda _: refused
    # The first trial imports modules, which every process that is forked from here then has.
    _try(name, backend, config, ({"json": {"type": "boolean"}}, 1))
    return functools.partial(_try, name, backend, config)


def _try(name: str, backend: Any, config: Any, asked: tuple[dict[str, Any], float]) -> Outcome:
    """`asked` has the constraint's fields, and the most CPU seconds that one token may take."""
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.structured_output.request import get_structured_output_key

    fields, most_per_token = asked
    options = copy.copy(config.structured_outputs_config)
    options.backend = name
    try:
        constraint = StructuredOutputsParams(**fields)
        params = SamplingParams(structured_outputs=constraint)
        params._validate_structured_outputs(config.model_config, options, backend.tokenizer)
        began = time.process_time()
        grammar = backend.compile_grammar(*get_structured_output_key(constraint))
        seconds = time.process_time() - began
        steps = _GRAMMAR_STEPS if fields.get("grammar") else _STEPS
        if _slowest_token(grammar, _bitmask(backend, config), steps) > most_per_token:
            return Outcome(name, "each token would take too long", too_costly=True)
    except BaseException as error:  # A panic in Rust is not an Exception.
        causes = dict.fromkeys(str(one) for one in (error, error.__cause__) if one)
        return Outcome(name, " ".join(causes).partition("<state>")[0].strip()[:500] or repr(error))
    finally:
        if name == "xgrammar":
            backend.compiler.clear_cache()
    # vLLM's validation rewrites some constraints, such as a choice into a grammar.
    after = {key: getattr(constraint, key) for key in fields}
    return Outcome(name, "", False, seconds, {k: v for k, v in after.items() if v != fields[k]})


def _bitmask(backend: Any, config: Any) -> Any:
    """Return one row of the mask that all of the engine's back ends share."""
    import xgrammar

    pinned = config.structured_outputs_config.backend != "auto"
    if pinned and hasattr(backend, "allocate_token_bitmask"):
        return backend.allocate_token_bitmask(1)
    # A back end that needs a wider mask than this fails the trial, and not the engine.
    size = len(backend.tokenizer.vocab) if hasattr(backend.tokenizer, "is_tekken") else 0
    return xgrammar.allocate_token_bitmask(1, size or config.model_config.get_vocab_size())


def _slowest_token(grammar: Any, bitmask: Any, steps: int) -> float:
    """Follow the grammar with random tokens, and return the CPU seconds of the slowest."""
    chance, slowest = random.Random(0), 0.0
    for step in range(steps):
        began = time.process_time()
        grammar.fill_bitmask(bitmask, 0)
        words = bitmask.numpy()[0]
        allowed = words.nonzero()[0]
        if hasattr(grammar, "ll_matcher") and (error := grammar.ll_matcher.get_error()):
            raise ValueError("no text fits it" if error.startswith("NoExtension") else error)
        if not len(allowed):
            if step == 0:
                raise ValueError("no text fits it")
            break
        word = int(chance.choice(allowed))
        token = word * 32 + (int(words[word]) & 0xFFFFFFFF).bit_length() - 1
        goes_on = grammar.accept_tokens("trial", [token]) and not grammar.is_terminated()
        slowest = max(slowest, time.process_time() - began)
        if not goes_on:
            break
    return slowest
