"""Check that a loaded tokenizer fits its files, its chat template and the model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from worker.config import table
from worker.storage import files
from worker.tokenization import chat_template, model_code, streaming_checks, tokenizer_files, turns

_PROBE = "the quick brown fox jumps over 12 lazy dogs"
# How many added tokens may lack an embedding row with only a warning. Real models declare a few
# padding or image tokens that have no row.
_SPARE_TOKENS = 8


@dataclass
class Report:
    name: str
    size: int
    template: str = "none"
    faults: list[str] = field(default_factory=list)  # Problems that give wrong answers.
    doubts: list[str] = field(default_factory=list)  # Warnings, which never stop a start.
    # Whether the ids differ from those that transformers 5 would give with the same files.
    restored: bool = False


def class_name(loaded: Any) -> str:
    return type(loaded).__name__.removeprefix("Cached")


def special_ids(loaded: Any) -> frozenset[int]:
    added = getattr(loaded, "added_tokens_decoder", {})
    return frozenset(loaded.all_special_ids) | {n for n, token in added.items() if token.special}


def is_mislabelled(loaded: Any, folder: Path) -> bool:
    """Whether the tokenizer's config names a class of transformers that garbles text.

    The class counts as wrong only if tokenizer.json, loaded by itself, preserves the same text.
    """
    if not _is_built_in(loaded) or _round_trips(loaded) or not (own := from_file(folder)):
        return False
    return _words(own.decode(own.encode(_PROBE, add_special_tokens=False).ids)) == _words(_PROBE)


def run(
    loaded: Any, folder: Path, template: str | None, rows: int | None, *, generates: bool
) -> Report:
    """Run every check except streaming. `rows` is the size of the embedding matrix, if known."""
    report = Report(class_name(loaded), len(loaded))
    # There is nothing to check for Mistral's tokenizer, which is a single file and has its chat
    # template in code.
    if not is_transformers(loaded):
        report.template = "built into the tokenizer"
        return report
    _check_class(loaded, folder, report)
    _check_files(loaded, folder, report)
    if generates and not _round_trips(loaded):
        # Only warn if the sample text has unknown tokens, because a vocabulary may have no English
        # at all, as in a protein model.
        unknown = loaded.unk_token_id in _encode(loaded, _PROBE) and len(loaded) > 16
        decoded = loaded.decode(_encode(loaded, _PROBE))
        remarks = report.doubts if unknown else report.faults
        remarks.append(f"it turns {_PROBE!r} into {decoded!r}")
    rendered = _check_template(loaded, folder, template, report) if generates else ""
    if rows:
        _check_ids(loaded, rows, {*loaded.encode(_PROBE), *_encode(loaded, rendered)}, report)
    return report


def check_streaming(
    loaded: Any, rows: int, stream: streaming_checks.Stream, report: Report
) -> None:
    """Add to `report` any problem that the tokenizer has in vLLM's incremental detokenizer."""
    if is_transformers(loaded) and (problem := streaming_checks.problem(loaded, rows, stream)):
        # With a built-in or fast tokenizer, streamed text differs only in its spacing.
        is_known = _is_built_in(loaded) or loaded.is_fast
        (report.doubts if is_known and not problem.is_fatal else report.faults).append(problem.text)


def _check_class(loaded: Any, folder: Path, report: Report) -> None:
    declared = files.read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    if reference := tokenizer_files.custom_tokenizer(folder):
        declared = reference.rpartition(".")[2]
    elif not declared or declared.removesuffix("Fast") in table.load().tokenizer_classes:
        return  # transformers picks among its own classes, and corrects known bad labels.
    if declared not in (ancestor.__name__ for ancestor in type(loaded).__mro__):
        report.doubts.append(f"it declares the class {declared}, but {report.name} is used")


def _check_files(loaded: Any, folder: Path, report: Report) -> None:
    if not _is_built_in(loaded):
        return  # Custom code decides for itself which files count.
    vocabulary = loaded.get_vocab()
    declared = tokenizer_files.declared_tokens(folder)
    if wrong := [token for token, number in declared.items() if vocabulary.get(token) != number]:
        report.faults.append(
            f"{len(wrong)} of its {len(declared)} added tokens do not get the id that its config "
            f"gives them, such as {wrong[0]!r}"
        )


def _check_ids(loaded: Any, rows: int, always_used: set[int], report: Report) -> None:
    """Report token ids without an embedding row. A few unused added tokens are only a warning."""
    if beyond := {number for number in loaded.get_vocab().values() if number >= rows}:
        spare = beyond <= loaded.added_tokens_decoder.keys() and len(beyond) <= _SPARE_TOKENS
        (report.doubts if spare and not beyond & always_used else report.faults).append(
            f"{len(beyond)} token ids, up to {max(beyond)}, lie beyond the {rows} rows of the "
            "embedding matrix"
        )


def _check_template(loaded: Any, folder: Path, given: str | None, report: Report) -> str:
    """Check the chat template, and return its prompt for one user message ("" if none)."""
    import jinja2

    found = chat_template.find(folder, given)
    if not found and (given or not loaded.chat_template):
        report.template = given or "none"
        return ""
    report.template = "from the settings" if given else "the tokenizer's own"
    template = found.text if found and (given or not loaded.chat_template) else None
    try:
        rendered = turns.render(loaded, template, [turns.QUESTION], prompt=True)
    except Exception as problem:
        model_code.reraise_worker_bug(loaded, problem)
        if type(problem) in (jinja2.TemplateError, jinja2.UndefinedError, ValueError):
            report.doubts.append(f"the chat template rejects a single user message ({problem})")
        else:
            report.faults.append(f"the chat template fails ({type(problem).__name__}: {problem})")
        return ""
    # An odd template is an error only if a setting gave it. A model may have been trained with its
    # own template, however odd that is.
    remarks = report.faults if given else report.doubts
    if not rendered:
        remarks.append("the chat template leaves the user's message out")
    elif sign := chat_template.sign_of_escaping(rendered):
        remarks.append(f"the chat template puts the characters {sign} into every prompt")
    return rendered


def is_transformers(loaded: Any) -> bool:
    return any(base.__name__ == "PreTrainedTokenizerBase" for base in type(loaded).__mro__)


def _is_built_in(loaded: Any) -> bool:
    return is_transformers(loaded) and not model_code.is_used_by(loaded)


def _encode(loaded: Any, text: str) -> list[int]:
    return list(loaded.encode(text, add_special_tokens=False))


def _words(text: str) -> list[str]:
    return text.casefold().split()


def _round_trips(loaded: Any) -> bool:
    """Whether encoding and decoding keeps every word. Case and spacing may change by design."""
    return _words(loaded.decode(_encode(loaded, _PROBE))) == _words(_PROBE)


def from_file(folder: Path) -> Any:
    """Load tokenizer.json with the tokenizers library alone. Return None if there is none."""
    from tokenizers import Tokenizer

    if not (path := folder / "tokenizer.json").is_file():
        return None
    own = Tokenizer.from_file(str(path))
    own.no_padding()
    own.no_truncation()
    return own
