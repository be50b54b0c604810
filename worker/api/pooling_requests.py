"""Give a pooling request the prompt and the truncation that were asked for, and no others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from worker.errors import RequestError, excerpt

EMBEDDINGS, CLASSIFY, RERANK = "/v1/embeddings", "/classify", "/v1/rerank"
TOO_LONG_REMEDY = 'To cut long texts, send "truncate_prompt_tokens": -1 or set AUTO_TRUNCATE=true.'
_PAIRED = ("/score", "/v1/score", "/rerank", RERANK, "/v2/rerank")
_CAN_TRUNCATE = (EMBEDDINGS, CLASSIFY, "/pooling", *_PAIRED)  # Cohere's route cuts by itself.


@dataclass(frozen=True)
class Pooling:
    """What a pooling model's files say about its use."""

    longest: int = 512  # In tokens.
    labels: Sequence[str] = ()
    problem_type: str | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""  # From the settings, never from the model alone.
    pools_prompt: bool = True
    lower_case: bool = False
    needs_its_end: bool = False  # A decoder that reranks answers at the end of its template.

    def prompt(self, name: object) -> str:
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
        """Without `truncation_side` the tokenizer cuts, and so keeps its special tokens."""
        if "truncate_prompt_tokens" in body:
            return body
        if self.needs_its_end and "documents" in body:  # The rest is for the query and template.
            return {"max_tokens_per_doc": self.longest * 7 // 8} | body
        return body | {"truncate_prompt_tokens": self.longest}

    def completed(self, path: str, body: dict[str, Any], truncate: bool | None) -> dict[str, Any]:
        """A request to one of vLLM's routes. What is malformed is left for vLLM."""
        if path in (EMBEDDINGS, "/pooling"):
            body = self._with_prompt(body, "input")
        elif path == "/v2/embed" and not body.get("input_type"):  # That picks a prompt in vLLM.
            body = self._with_prompt(body, "texts")
        return self.truncating(body) if truncate and path in _CAN_TRUNCATE else body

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
    return EMBEDDINGS if "embed" in tasks else CLASSIFY if "classify" in tasks else "/pooling"
