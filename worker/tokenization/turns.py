"""The tokens with which a loaded tokenizer starts a prompt, and its template ends a turn."""

import re
from collections.abc import Sequence
from typing import Any

from worker.tokenization import model_code

QUESTION, ANSWER = "Which river is longest", "Perhaps the Nile"
_MARKER = re.compile(r"<[^<>\s]{2,40}>")


def render(loaded: Any, template: str | None, texts: Sequence[str], *, prompt: bool) -> str:
    """Turns of the user and the assistant. Raises what the template raises."""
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
    try:
        return render(loaded, template, texts, prompt=prompt)
    except Exception as error:  # A template can raise any type.
        model_code.reraise_worker_bug(loaded, error)
        return ""


def turn_end(loaded: Any, template: str | None) -> int | str | None:
    """The token after an assistant's answer, or its text if the vocabulary has no such token.

    The last turn counts, because some templates close earlier turns with a token that also stands
    in mid-answer. Where nothing closes it, the token that opens the next turn does.
    """
    added = loaded.get_added_vocab() | dict(
        zip(loaded.all_special_tokens, loaded.all_special_ids, strict=False)
    )
    for texts in ((QUESTION, ANSWER), (QUESTION, ANSWER, QUESTION)):
        _, found, rest = try_render(loaded, template, *texts, prompt=False).rpartition(ANSWER)
        if found and (rest := rest.lstrip()):
            if tokens := [token for token in added if token.strip() and rest.startswith(token)]:
                return int(added[max(tokens, key=len)])
            return marker[0] if (marker := _MARKER.match(rest)) else None
    return None


def added_around(loaded: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    whole, bare = (list(loaded.encode(QUESTION, add_special_tokens=add)) for add in (True, False))
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return whole[:start], whole[start + len(bare) :]
    return [], []


def ends_prompts(loaded: Any) -> bool:
    """Whether it closes every text, as set up for training, so that the model starts a new one."""
    after = added_around(loaded)[1]
    return bool(after) and after[-1] in (loaded.eos_token_id, loaded.sep_token_id)


def without_end(post_processor: Any) -> Any:
    """tokenizer.json's `post_processor`, less the tokens that it adds after the text."""
    for step in (post_processor or {}).get("processors", [post_processor or {}]):
        while step.get("single") and "SpecialToken" in step["single"][-1]:
            step["single"].pop()
    return post_processor
