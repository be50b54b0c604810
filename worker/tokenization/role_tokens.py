"""Make a chat template for a model that has none but names its role tokens, as Baichuan does.

The role tokens are `user_token_id` and `assistant_token_id` in generation_config.json. Such a model
was trained on the system text followed by the messages, each preceded by the token of its role.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from worker.storage import files
from worker.tokenization import turns

_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}{{ user }}"
    "{% elif message.role == 'assistant' %}{{ assistant }}"
    "{% elif message.role != 'system' or not loop.first %}"
    "{{ raise_exception('This model takes one system message, then only user and assistant.') }}"
    "{% endif %}{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}{{ assistant }}{% endif %}"
)


def find(model: Path, loaded: Any) -> list[int]:
    """Return the ids of the user's and the assistant's token, or [] if the model names none."""
    config = files.read_json(model / "generation_config.json")
    ids: list[Any] = [config.get("user_token_id"), config.get("assistant_token_id")]
    return ids if all(type(n) is int and 0 <= n < len(loaded) for n in ids) else []


def template(loaded: Any, ids: list[int]) -> str:
    user, assistant = (json.dumps(name) for name in loaded.convert_ids_to_tokens(ids))
    return f"{{% set user = {user} %}}{{% set assistant = {assistant} %}}{_TEMPLATE}"


def prompt_ids(loaded: Any, ids: list[int], messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Return a chat's token ids as in training, where each message was encoded by itself."""
    prompt: list[int] = []
    for message in messages:
        prompt += {"user": ids[:1], "assistant": ids[1:]}.get(message["role"], [])
        prompt += loaded.encode(message["content"], add_special_tokens=False)
    return [*prompt, ids[1]]


def survive_as_text(loaded: Any, ids: list[int]) -> bool:
    """Whether encoding the rendered template gives the ids that the model was trained on."""
    prompt = turns.render(loaded, template(loaded, ids), [turns.QUESTION], prompt=True)
    expected = prompt_ids(loaded, ids, [{"role": "user", "content": turns.QUESTION}])
    return bool(loaded.encode(prompt, add_special_tokens=False) == expected)


def as_special_tokens(loaded: Any, ids: list[int]) -> list[Any]:
    """Return a value for `extra_special_tokens` that keeps the role tokens from being split."""
    names = [*loaded.extra_special_tokens, *loaded.convert_ids_to_tokens(ids)]
    return [{"__type": "AddedToken", "content": name, "special": True} for name in names]
