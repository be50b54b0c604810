"""Record what a model does in memory, so that a worker can prove that it serves the same model.

    record(model, tokenizer, folder)             # after training, into the folder that you save to
    Trainer(..., callbacks=[RecordCallback()])   # or for every checkpoint and the final model

Copy this file alone into a training job. It imports only torch, and none of llm-worker.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import os
import random
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

FILE = "training_record.json"
FORMAT = 1
MAX_EXAMPLES = 16
VECTOR_VALUES = 256  # How many of a vector's first values are kept.
DTYPES = ("float32", "float16", "bfloat16")  # From the most precise to the least.

# vLLM needs about 1 MB for each token that it scores, so a probe is cut to this length.
_MAX_TOKENS = 384
_WEIGHT_TENSORS, _WEIGHT_VALUES = 16, 4
_WORD = re.compile("[Ġ▁][a-z]{4,}")  # Vocabularies write a leading space as one of these signs.
TEXTS = {
    "prose": "The ferry left the harbour at nine, and by noon the coast had sunk behind the waves. "
    "Most passengers slept. One of them, a retired teacher, wrote a long letter to her brother, in "
    "which she explained why she had sold the house, what she meant to do with the money, and when "
    "he could expect her back. She never posted it.",
    "digits and white space": "Steps:\n\n1. Heat the oven to 220 °C.\n2.  Bake for 3.5 hours."
    "\n\n\tdef area(r):\r\n    return 3.14159 * r ** 2   # since 2024\n\n 10 + 25 = 35",
    "other scripts": "你好世界。 Привет, мир! こんにちは、世界。 مرحبا नमस्ते Cafe\u0301 ﬁne x² 🙂",
}
_QUESTION = {"role": "user", "content": "When does the ferry leave, and what should I bring?"}
_ANSWER = "It leaves at nine. Bring a warm coat, your ticket and something to read."
_TURNS = [
    {"role": "system", "content": "You answer questions about travel."},
    {"role": "user", "content": "My name is Ada, and I want to visit the island."},
    {"role": "assistant", "content": "Hello Ada. The island is two hours away by ferry."},
    _QUESTION,
]
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
_FUNCTION = {"name": "timetable", "description": "List the ferries.", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
# A template is rendered with both dates to find where it writes the date. Each of their fields
# differs in its first and in its last character.
_DATES = (datetime.datetime(1999, 1, 1, 1, 1, 1), datetime.datetime(2088, 12, 28, 22, 28, 28))

Probe = dict[str, Any]


def record(
    model: Any, tokenizer: Any, folder: str | os.PathLike[str], examples: Iterable[Any] = ()
) -> Path:
    """Run some probes through `model`, write the results into `folder`, and return the file's path.

    `tokenizer` may be a processor, or None for a sentence-transformers model. `examples` are up to
    16 texts, lists of messages, or rows of a dataset; they can be read from the file. In
    distributed training, call this on every rank. Only the first one writes.
    """
    import torch

    content, path = describe(model, tokenizer, examples), Path(folder, FILE)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, separators=(",", ":")), encoding="utf-8")
    return path


class RecordCallback:
    """A callback for transformers' `Trainer`. Records each checkpoint, and the final model.

    The final record goes into `folder`, by default the trainer's `output_dir`. `examples` is how
    many of the first training rows to include. `tokenizer` is needed if the trainer has none.
    """

    def __init__(self, folder: str | None = None, examples: int = 0, tokenizer: Any = None) -> None:
        self._folder, self._examples, self._tokenizer = folder, examples, tokenizer

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._record(Path(args.output_dir, f"checkpoint-{state.global_step}"), given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._record(Path(self._folder or args.output_dir), given)

    def __getattr__(self, name: str) -> Any:
        """Ignore the trainer's other events, as a `TrainerCallback` does."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *arguments, **given: None

    def _record(self, folder: Path, given: dict[str, Any]) -> None:
        tokenizer = self._tokenizer or given.get("processing_class") or given.get("tokenizer")
        try:
            rows = given["train_dataloader"].dataset if self._examples else ()
            examples = [rows[index] for index in range(min(self._examples, len(rows)))]
            record(given["model"], tokenizer, folder, examples)
        except Exception as error:  # An error here would end the run before its model is saved.
            warnings.warn(f"{FILE} was not written to {folder}: {error!r}", stacklevel=2)


def describe(model: Any, tokenizer: Any, examples: Iterable[Any] = ()) -> dict[str, Any]:
    """Return the content of the record."""
    given = tokenizer or getattr(model, "tokenizer", None)
    if given is None:
        raise ValueError("A record needs the model's tokenizer.")
    # A multimodal processor holds the tokenizer, and may have the chat template itself.
    tokenizer, template = getattr(given, "tokenizer", given), getattr(given, "chat_template", None)
    if not hasattr(model, "modules"):  # A CrossEncoder before sentence-transformers 4.
        model = model.model
    core = next(one for one in model.modules() if hasattr(type(one), "config_class"))
    task, config = _task(model, core), core.config.to_dict()
    text = config.get("text_config") or config
    if sys.modules["transformers"].__version__.startswith("4."):
        text.pop(
            "rope_parameters", None
        )  # transformers 4 keeps this key of 5, but does not read it.
    limit = min(text.get("max_position_embeddings") or _MAX_TOKENS, _MAX_TOKENS)
    if task == "generate":
        probes = generation_probes(tokenizer, template, limit, examples)
    else:
        limit = min(getattr(model, "max_seq_length", None) or limit, limit - 2)
        scores_pairs = task == "classify" and core.config.num_labels == 1 and tokenizer.sep_token
        probes = _pooling_probes(tokenizer, template if task == "classify" else None, examples)
        if scores_pairs:
            probes.append({"name": "a pair", "pair": [_QUESTION["content"], _ANSWER]})
    with _undisturbed(model) as dtypes:
        if task == "generate":
            score(model, probes)
        elif task == "embed":
            probes = _embedded(model, [one for one in probes if len(one["ids"]) <= limit])
        else:
            probes = _classified(core, tokenizer, probes, limit)
    adapters = getattr(core, "peft_config", None) or {}
    adapter = next(iter(adapters.values())).to_dict() if len(adapters) == 1 else {}
    libraries = ("torch", "transformers", "peft", "trl", "sentence_transformers")
    return {
        "format": FORMAT,
        "task": task,
        "libraries": {one: sys.modules[one].__version__ for one in libraries if one in sys.modules},
        "dtype": max(dtypes.intersection(DTYPES), key=DTYPES.index, default=DTYPES[-1]),
        "quantized": bool(config.get("quantization_config")),
        "template": template_digest(template),
        "facts": facts(config, adapter),
        "weights": _sampled_weights(core),
        "probes": probes,
    }


def facts(config: Mapping[str, Any], adapter: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers of a model's and an adapter's config that change its answers the most."""
    text = config.get("text_config") or config
    new = text.get("rope_parameters") or {}
    rope = {**text, **(text.get("rope_scaling") or {}), **(new.get("full_attention") or new)}
    found = {"rope_theta": rope.get("rope_theta"), "the RoPE factor": rope.get("factor")}
    found["rms_norm_eps"] = text.get("rms_norm_eps")
    if rank := adapter.get("r"):
        divisor = rank**0.5 if adapter.get("use_rslora") else rank
        found["the adapter's scale (lora_alpha / r)"] = adapter.get("lora_alpha", 0) / divisor
    return {name: value for name, value in found.items() if isinstance(value, (int, float))}


def template_digest(template: Any) -> str | None:
    return hashlib.sha256(template.encode()).hexdigest()[:16] if isinstance(template, str) else None


def _task(model: Any, core: Any) -> str:
    if type(core).__name__.endswith("ForSequenceClassification"):
        return "classify"
    if hasattr(model, "encode"):
        return "embed"
    if core.can_generate() and not core.config.is_encoder_decoder and not hasattr(model, "predict"):
        return "generate"
    raise ValueError(
        f"A {type(core).__name__} cannot be recorded. Give a causal language model, a sequence "
        "classifier or a SentenceTransformer."
    )


# The probes


def generation_probes(
    tokenizer: Any, template: Any, limit: int, examples: Iterable[Any] = ()
) -> list[Probe]:
    """Return the probes for a model that generates text, without their results.

    `ids` is what the probe's `prompt` or `messages` must become, and `scored` the ids to score.
    """
    special = f"At nine.{tokenizer.eos_token or ''} The ferry{tokenizer.eos_token or ''}\nleft."
    texts = {**TEXTS, "special tokens": special}
    probes = [_text_probe(tokenizer, name, text) for name, text in texts.items()]
    chat = _chat_probe(tokenizer, template, "chat", [_QUESTION])
    turns = (_chat_probe(tokenizer, template, "several turns", _TURNS[at:]) for at in (0, 1))
    tools = _chat_probe(tokenizer, template, "tools", [_QUESTION], _TOOLS)
    shows_tools = tools and chat and tools["ids"] != chat["ids"]
    for probe in filter(None, [chat, next(filter(None, turns), None), shows_tools and tools]):
        probes.append(probe | {"scored": probe["ids"] + _plain_ids(tokenizer, _ANSWER)})
    for name, example in _numbered(examples):
        probes.append(_example_probe(tokenizer, template, name, example))
    limit = min(limit, _MAX_TOKENS)
    probes.append(_long_probe(tokenizer, limit))
    return [probe | {"scored": probe["scored"][:limit]} for probe in probes]


def _long_probe(tokenizer: Any, limit: int) -> Probe:
    """Return a run of random rare words, twice.

    How well a model predicts the second run depends closely on how it counts positions.
    """
    size, added = len(tokenizer), set(tokenizer.get_added_vocab().values())
    rare = [one for one in range(size // 5, size * 4 // 5) if one not in added]
    spelled = tokenizer.convert_ids_to_tokens(rare)
    words = [one for at, one in enumerate(rare) if _WORD.fullmatch(str(spelled[at]))]
    start = _text_probe(tokenizer, "", "")["ids"]
    run = random.Random(0).choices(
        words if len(words) > limit else rare, k=(limit - len(start)) // 2
    )
    return {"name": "long", "scored": start + run * 2, "repeats_from": len(start) + len(run)}


def chat_ids(
    tokenizer: Any, template: Any, messages: Sequence[Any], **options: Any
) -> list[int] | None:
    """Return the ids of a chat, or None if there is no template or it rejects these messages."""
    parts = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in messages]
    options |= {"tokenize": False, "chat_template": template if isinstance(template, str) else None}
    # A vision model's template wants each message as a list of parts, and leaves a plain text out.
    for form in (messages, parts) if template else ():
        with contextlib.suppress(Exception):  # A template can raise any type.
            text = tokenizer.apply_chat_template(list(form), **options)
            if any(one["content"].strip() in text for one in messages if one["role"] == "user"):
                return _plain_ids(tokenizer, text)
    return None


def _plain_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _text_probe(tokenizer: Any, name: str, text: str) -> Probe:
    ids, bare = list(tokenizer.encode(text)), _plain_ids(tokenizer, text)
    # An end token belongs after a training text, but a worker adds none after a prompt.
    if tokenizer.encode("a")[-1] == tokenizer.eos_token_id and len(ids) > len(bare):
        ids.pop()
    return {"name": name, "prompt": text, "ids": ids, "scored": ids}


def _chat_probe(
    tokenizer: Any, template: Any, name: str, messages: Sequence[Any], tools: Any = None
) -> Probe | None:
    options = {"add_generation_prompt": True, "tools": tools}
    if not (ids := chat_ids(tokenizer, template, messages, **options)):
        return None
    probe = {"name": name, "messages": messages, "ids": ids} | ({"tools": tools} if tools else {})
    # Some templates write today's date. Only the ids before and after it can be compared later.
    if "strftime_now" in str(template):
        dated = [
            chat_ids(tokenizer, template, messages, strftime_now=date.strftime, **options) or []
            for date in _DATES
        ]
        if dated[0] != dated[1]:
            versions = [ids, *dated]
            probe["fixed_ends"] = [_shared(versions), _shared([one[::-1] for one in versions])]
    return probe


def _shared(versions: list[list[int]]) -> int:
    """Count the ids with which all versions begin, but for the last, which a date could change."""
    shortest = min(map(len, versions))
    differing = (at for at in range(shortest) if len({one[at] for one in versions}) > 1)
    return max(next(differing, shortest) - 1, 0)


def _numbered(examples: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each example's name, and a row with its `text`, `messages` or `input_ids`."""
    for number, example in enumerate(examples, 1):
        if number > MAX_EXAMPLES:
            raise ValueError(f"A record holds at most {MAX_EXAMPLES} examples.")
        row = dict(example) if isinstance(example, Mapping) else {"prompt": example}
        if "prompt" in row:
            whole = row["prompt"] + row["completion"] if "completion" in row else row["prompt"]
            row["text" if isinstance(whole, str) else "messages"] = whole
        yield f"example {number}", row


def _example_probe(tokenizer: Any, template: Any, name: str, row: dict[str, Any]) -> Probe:
    trained = [int(one) for one in row.get("input_ids", ())]
    messages = row.get("messages") or []
    is_plain = all(set(one) == {"role", "content"} for one in messages)
    is_plain &= all(isinstance(one.get("content"), str) for one in messages)
    is_plain &= not (row.get("tools") or row.get("chat_template_kwargs"))
    if messages and is_plain and (ids := trained or chat_ids(tokenizer, template, messages)):
        # The trainer's own ids show whether it used the tokenizer's template. It may have cut them
        # short, or added an end token.
        probe = {"name": name, "messages": messages, "ids": ids, "scored": ids}
        return probe | {"add_generation_prompt": False}
    if trained:
        return {"name": name, "scored": trained}
    if isinstance(row.get("text"), str):
        return _text_probe(tokenizer, name, row["text"])
    raise ValueError(f"{name} has no text, no input_ids and no messages that the template takes.")


def _pooling_probes(tokenizer: Any, template: Any, examples: Iterable[Any]) -> list[Probe]:
    texts, probes = dict(TEXTS), []
    for name, row in _numbered(examples):
        if not isinstance(row.get("text"), str):
            raise ValueError(f"{name} has no text.")
        texts[name] = row["text"]
    for name, text in texts.items():
        probes.append({"name": name, "prompt": text.strip(), "ids": tokenizer.encode(text.strip())})
    messages = [_QUESTION, {"role": "assistant", "content": _ANSWER}]
    if "strftime_now" not in str(template) and (ids := chat_ids(tokenizer, template, messages)):
        probes.append({"name": "chat", "messages": messages, "scored": ids})
    return probes


# Running the model


@contextlib.contextmanager
def _undisturbed(model: Any) -> Iterator[set[str]]:
    """Run the block in evaluation mode, and then put the model's and the random state back.

    Yields a set that collects the dtypes in which the layers compute, which autocast may lower.
    """
    import torch

    modes = [(module, module.training) for module in model.modules()]
    trainable = [(weight, weight.requires_grad) for weight in model.parameters()]
    dtypes: set[str] = set()

    def note_dtype(module: Any, inputs: Any, output: Any) -> None:
        if not torch.is_tensor(output):  # Some routers of experts are linear layers too.
            return
        dtypes.add(str(output.dtype).removeprefix("torch."))
        if output.is_cuda and torch.get_float32_matmul_precision() != "highest":
            dtypes.add("float16")  # TF32 has the precision of float16.

    layers = (module for module, _ in modes if isinstance(module, torch.nn.Linear))
    hooks = [layer.register_forward_hook(note_dtype) for layer in layers]
    gpus = {weight.device.index for weight, _ in trainable if weight.is_cuda}
    try:
        with torch.random.fork_rng(sorted(gpus)), torch.no_grad():
            model.eval()
            yield dtypes
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes:
            module.training = mode
        for weight, flag in trainable:  # peft sets these when it turns an adapter back on.
            weight.requires_grad = flag


def score(model: Any, probes: list[Probe]) -> None:
    """Add to each probe the log-probabilities of its `scored` ids, with and without the adapter."""
    for probe in probes:
        probe["logprobs"] = _logprobs(model, probe["scored"])
    adapters = getattr(model, "peft_config", None) or {}
    moved = any(takes_from_base(getattr(one, "init_lora_weights", "")) for one in adapters.values())
    if hasattr(model, "disable_adapter") and not moved:
        with model.disable_adapter():
            for probe in probes:
                probe["base_logprobs"] = _logprobs(model, probe["scored"])


def takes_from_base(init_lora_weights: object) -> bool:
    """Whether this method moves a part of the base's weights into the adapter, as PiSSA does."""
    return str(init_lora_weights).lower().startswith(("pissa", "olora", "corda", "loftq"))


def _logprobs(model: Any, ids: list[int]) -> list[float]:
    import torch

    given = torch.tensor([ids], device=next(model.parameters()).device)
    output = model(input_ids=given, attention_mask=torch.ones_like(given), use_cache=False)
    if output.logits.shape[-1] <= max(ids):
        raise ValueError("The model returns hidden states and not logits, as in unsloth's GRPO.")
    values = []
    for logits, wanted in zip(output.logits[0], ids[1:]):  # noqa: B905 (Python 3.9 has no `strict`)
        values.append(logits.float().log_softmax(-1)[wanted])
    return _rounded(torch.stack(values))


def _embedded(model: Any, probes: list[Probe]) -> list[Probe]:
    for probe in probes:
        # `prompt=""` leaves out the model's default prompt, which a worker does not add either.
        vector = model.encode(probe["prompt"], prompt="", convert_to_tensor=True)
        vector = vector.float()[:VECTOR_VALUES]
        probe["vector"] = _rounded(vector / vector.norm(), 6)
    return probes


def _classified(core: Any, tokenizer: Any, probes: list[Probe], limit: int) -> list[Probe]:
    import torch

    for probe in probes:
        texts = probe.get("pair") or [probe.get("prompt")]
        inputs = {"input_ids": probe.pop("scored")} if "scored" in probe else tokenizer(*texts)
        if len(inputs["input_ids"]) <= limit:
            given = {key: torch.tensor([one], device=core.device) for key, one in inputs.items()}
            probe["logits"] = _rounded(core(**given).logits[0])
        # A decoder is scored at its last token that is not padding, so a worker leaves that out.
        if probe.get("ids", [])[-1:] == [core.config.pad_token_id]:
            probe["ids"] = probe["ids"][:-1]
    return [probe for probe in probes if "logits" in probe]


def _rounded(values: Any, digits: int = 5) -> list[float]:
    if not values.isfinite().all():
        raise ValueError("The model gives NaN or infinity, so its training has diverged.")
    return [round(value, digits) for value in values.float().tolist()]


def _sampled_weights(core: Any) -> list[dict[str, Any]]:
    """Return a few values of some trained tensors and of some frozen ones, under their saved names.

    Left out are the layers that an adapter wraps, since a merge changes them, and tensors that are
    quantized or split over several GPUs.
    """
    import torch

    groups: dict[bool, list[tuple[str, Any]]] = {True: [], False: []}
    for name, weight in core.named_parameters():
        is_whole = type(weight) is torch.nn.Parameter and weight.numel() and not weight.is_meta
        is_wrapped = ".base_layer." in name or ".original_module." in name
        if is_whole and not is_wrapped and str(weight.dtype).removeprefix("torch.") in DTYPES:
            for adapter in getattr(core, "peft_config", None) or ():
                name = name.replace(f".modules_to_save.{adapter}.", ".")
                name = name.replace(f".{adapter}.", ".")
            groups[weight.requires_grad or ".lora_" in name].append((name, weight))
    chosen, samples = random.Random(0), []
    for group in groups.values():
        for name, weight in chosen.sample(group, min(len(group), _WEIGHT_TENSORS)):
            places = [chosen.randrange(weight.numel()) for _ in range(_WEIGHT_VALUES)]
            values = weight.detach().reshape(-1)[places].tolist()
            samples.append({"name": name, "shape": [*weight.shape], "at": places, "values": values})
    return samples
