"""Keep padding off the end of a text that a decoder classifies.

transformers scores the last token that is not padding, and vLLM the very last. They differ for a
reward model whose pad token is also its end token (huggingface/transformers#35352). No token
attends to those after it, so leaving the padding out gives the score of training.
"""

import json
from typing import Any, NamedTuple

from worker.tokenization import turns


class Padding(NamedTuple):
    id: int
    text: str


def of(loaded: Any, model_config: Any, *, is_adapter: bool) -> Padding | None:
    """Return the pad token if the model is a decoder that classifies. Takes vLLM's config."""
    names = getattr(getattr(model_config, "hf_config", None), "architectures", None) or ()
    if not any(name.endswith("ForSequenceClassification") for name in names):
        return None
    number = getattr(model_config.hf_text_config, "pad_token_id", None)
    if (
        is_adapter and number is None
    ):  # Trainers set it from the tokenizer, and peft saves no config.
        number = loaded.pad_token_id
    if model_config.attn_type != "decoder" or number not in range(len(loaded)):
        return None
    return Padding(int(number or 0), str(loaded.decode([number], skip_special_tokens=False)))


def stop_appending(loaded: Any, padding: Padding) -> None:
    """Make the tokenizer, in place, no longer put the pad token after each text or pair."""
    if turns.added_around(loaded)[1] != [padding.id] or not hasattr(loaded, "_tokenizer"):
        return
    steps = loaded._tokenizer.post_processor
    state = json.loads(steps.__getstate__())
    for step in state.get("processors", [state]):
        for template in filter(None, (step.get("single"), step.get("pair"))):
            if "SpecialToken" in template[-1]:
                template.pop()
    steps.__setstate__(json.dumps(state).encode())
    loaded._tokenizer.post_processor = steps


def template_without(loaded: Any, template: str, padding: Padding) -> str | None:
    """Return a template that leaves out the pad token at its end, or None if it puts none there."""
    chat = turns.try_render(loaded, template, turns.QUESTION, turns.ANSWER, prompt=False)
    if not chat.endswith(padding.text):
        return None
    pad = json.dumps(padding.text, ensure_ascii=False)
    whole = "{% set whole_chat %}" + template.removesuffix("\n") + "{% endset %}"
    return f"{whole}{{{{ whole_chat.removesuffix({pad}) }}}}"
