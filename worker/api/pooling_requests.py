"""Add a prompt and truncation to a pooling request, if the caller or the settings ask for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.errors import RequestError, excerpt

EMBEDDINGS, CLASSIFY, RERANK = "/v1/embeddings", "/classify", "/v1/rerank"
TOO_LONG_REMEDY = 'To cut long texts, send "truncate_prompt_tokens": -1 or set AUTO_TRUNCATE=true.'
_PAIRED = ("/score", "/v1/score", "/rerank", RERANK, "/v2/rerank")
# The fields whose text comes last in what the model reads.
_LAST_TEXTS = ("input", "documents", "text_2", "data_2", "items")
# /v2/embed, Cohere's route, is left out because it truncates by itself.
_CAN_TRUNCATE = (EMBEDDINGS, CLASSIFY, "/pooling", *_PAIRED)


@dataclass(frozen=True)
class Pooling:
    """How to use a pooling model, according to its files and the settings."""

    longest: int = 512  # The longest input, in tokens.
    labels: Sequence[str] = ()
    problem_type: str | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""  # Set only if the settings ask for a default prompt.
    # Whether the prompt's tokens are part of the pooling (`include_prompt` in
    # sentence-transformers).
    pools_prompt: bool = True
    lower_case: bool = False
    # True for a decoder that reranks. Its score comes from the last token of its template, so
    # truncation must not remove the end.
    needs_its_end: bool = False
    # The id and the text of the pad token, if training scored the last token that is not padding.
    padding: tuple[int, str] | None = None

    def prompt(self, name: object) -> str:
        """Return the text of the prompt with this name, or the default prompt for None."""
        if name is None:
            return self.default_prompt
        if not isinstance(name, str) or name not in self.prompts:
            known = ", ".join(self.prompts) or "none"
            message = f"The model has no prompt named {excerpt(name)}. Its prompts: {known}."
            raise RequestError(message, param="prompt_name")
        if self.prompts[name] and not self.pools_prompt:
            raise RequestError(
                "This model leaves its prompt out of the pooling (include_prompt), which vLLM "
                "cannot do. Send no prompt_name.",
                param="prompt_name",
            )
        return self.prompts[name]

    def truncating(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the body with truncation to `longest` tokens turned on.

        A body that already has `truncate_prompt_tokens` is returned unchanged.

        `truncation_side` stays unset on purpose: vLLM then lets the tokenizer truncate, which keeps
        the special tokens.
        """
        if "truncate_prompt_tokens" in body:
            return body
        # Leave an eighth of the length for the query and the template.
        if self.needs_its_end and "documents" in body:
            return {"max_tokens_per_doc": self.longest * 7 // 8} | body
        return body | {"truncate_prompt_tokens": self.longest}

    def completed(self, path: str, body: dict[str, Any], truncate: bool | None) -> dict[str, Any]:
        """Return the body with the model's prompt put before each text to embed.

        If `truncate` is true, truncation is turned on too.

        `path` is one of vLLM's routes. Malformed fields are left for vLLM to refuse.
        """
        if path in (EMBEDDINGS, "/pooling"):
            body = self._with_prompt(body, "input")
        # When `input_type` is given, vLLM adds a prompt itself.
        elif path == "/v2/embed" and not body.get("input_type"):
            body = self._with_prompt(body, "texts")
        if self.padding and path in (CLASSIFY, *_PAIRED):
            body = body | {key: self._unpadded(body[key]) for key in _LAST_TEXTS if key in body}
        return self.truncating(body) if truncate and path in _CAN_TRUNCATE else body

    def _unpadded(self, given: Any) -> Any:
        """Remove the pad tokens from the end of a text or of its ids, or of each in a list."""
        assert self.padding
        number, text = self.padding
        if isinstance(given, list) and not all(isinstance(one, int) for one in given):
            return list(map(self._unpadded, given))
        end = len(given) if isinstance(given, str | list) else 0
        if isinstance(given, str):
            while end > len(text) > 0 and given.endswith(text, 0, end):
                end -= len(text)
        else:
            while end > 1 and given[end - 1] == number:
                end -= 1
        return given[:end] if end else given

    def _with_prompt(self, body: dict[str, Any], key: str) -> dict[str, Any]:
        body = dict(body)
        name, given = body.pop("prompt_name", None), body.get(key)
        prompt = self.prompt(name)
        if isinstance(given, str):
            return body | {key: prompt + given}
        if isinstance(given, list) and all(isinstance(text, str) for text in given):
            return body | {key: [prompt + text for text in given]}
        if name is not None:
            raise RequestError(f"prompt_name needs {key} as text.", param="prompt_name")
        return body


def route_for_input(tasks: Sequence[str]) -> str:
    """Return the route that serves a plain `input` for a model with these tasks."""
    return EMBEDDINGS if "embed" in tasks else CLASSIFY if "classify" in tasks else "/pooling"
