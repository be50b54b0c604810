"""Make a training record from the reference, for a model that was saved without one."""

from typing import Any

from worker import record as recorder
from worker.verify import vectors
from worker.verify.probes import Example
from worker.verify.reference import Reference


def describe(reference: Reference, task: str, examples: list[Example]) -> dict[str, Any]:
    """Return the content of a record. It shows what transformers makes of the saved files."""
    tokenizer = reference.tokenizer
    tokenizer.chat_template = reference.template
    if task == "generate":
        model = reference.load()
    elif task == "classify":
        model = reference.load("AutoModelForSequenceClassification")
    else:
        model = _Encoder(reference)
    content = recorder.describe(model, tokenizer, map(_as_row, examples))
    # The record must not claim that this transformers tokenized the training data.
    return content | {"libraries": {}}


def _as_row(example: Example) -> Any:
    if isinstance(example.prompt, str):
        return example.prompt + example.answer
    answer = [{"role": "assistant", "content": example.answer}] if example.answer else []
    return example.prompt + answer


class _Encoder:
    """The reference's encoder with its pooling, in the shape of a `SentenceTransformer`."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._model = reference, reference.load("AutoModel")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def encode(self, text: str, **_: object) -> Any:
        inputs = self._reference.tokenizer(text, return_tensors="pt").to(self._model.device)
        return vectors.pooled(self._reference, self._model, self._model(**inputs))
