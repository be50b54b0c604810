"""Find the tokens that a tokenizer adds around a prompt, and the token that ends a chat turn."""

import re
from collections.abc import Sequence
from typing import Any

from worker.tokenization import model_code

QUESTION, ANSWER = "Which river is longest", "Perhaps the Nile"
_MARKER = re.compile(r"<[^<>\s]{2,40}>")


def render(loaded: Any, template: str | None, texts: Sequence[str], *, prompt: bool) -> str:
    """Render `texts` as alternating user and assistant messages. Raises what the template raises.

    The content is passed as a string first, then as a list of parts. Returns "" if the template
    leaves the first text out either way. `prompt` adds the generation prompt.
    """
    problem = None
    for as_parts in (False, True):
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in zip(("user", "assistant", "user"), texts, strict=False)
        ]
        try:
            text = loaded.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:
            model_code.reraise_worker_bug(loaded, error)
            problem = problem or error
            continue
        if texts[0] in text:
            return str(text)
    if problem:
        raise problem
    return ""


def try_render(loaded: Any, template: str | None, *texts: str, prompt: bool = True) -> str:
    """Like `render`, but return "" if the template fails."""
    try:
        return render(loaded, template, texts, prompt=prompt)
    except Exception as error:  # A template can raise any type.
        model_code.reraise_worker_bug(loaded, error)
        return ""


def turn_end(loaded: Any, template: str | None) -> int | str | None:
    """Return the id of the token that follows an assistant's answer in the template.

    Returns the marker's text if the vocabulary has no such token, and None if there is no marker.
    The last turn is examined, because some templates close earlier turns with a token that also
    occurs within answers. If nothing closes the last turn, the token that opens the next one is
    used.
    """
    special = zip(loaded.all_special_tokens, loaded.all_special_ids, strict=False)
    added = loaded.get_added_vocab() | dict(special)
    for texts in ((QUESTION, ANSWER), (QUESTION, ANSWER, QUESTION)):
        _, found, rest = try_render(loaded, template, *texts, prompt=False).rpartition(ANSWER)
        if found and (rest := rest.lstrip()):
            if tokens := [token for token in added if token.strip() and rest.startswith(token)]:
                return int(added[max(tokens, key=len)])
            return marker[0] if (marker := _MARKER.match(rest)) else None
    return None


def added_around(loaded: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer puts before a text, and those that it puts after."""
    full, bare = (list(loaded.encode(QUESTION, add_special_tokens=add)) for add in (True, False))
    for start in range(len(full) - len(bare) + 1):
        if full[start : start + len(bare)] == bare:
            return full[:start], full[start + len(bare) :]
    return [], []


def ends_prompts(loaded: Any) -> bool:
    """Whether the tokenizer appends an end token to every text, as it may for training.

    The model then starts a new text instead of continuing the prompt.
    """
    after = added_around(loaded)[1]
    return bool(after) and after[-1] in (loaded.eos_token_id, loaded.sep_token_id)


def without_end(post_processor: Any) -> Any:
    """Remove from tokenizer.json's `post_processor` the tokens that it adds after the text."""
    for step in (post_processor or {}).get("processors", [post_processor or {}]):
        while step.get("single") and "SpecialToken" in step["single"][-1]:
            step["single"].pop()
    return post_processor
