"""Find the SentencePiece or tiktoken object in a model's own tokenizer, and name its tokens."""

import contextlib
import functools
from typing import Any


class Vocabulary:
    def __init__(self, original: Any) -> None:
        import sentencepiece
        import tiktoken

        self.sentencepiece = _attribute_of_type(original, sentencepiece.SentencePieceProcessor)
        self.tiktoken = _attribute_of_type(original, tiktoken.Encoding)
        self.added = dict(original._added_tokens_decoder)
        self._original = original
        # Every token gets a unique name that is a string. An unused id gets no name.
        self.ids = {token.content: number for number, token in self.added.items()}
        for number in range(len(original)):
            if number not in self.added:
                with contextlib.suppress(LookupError):
                    name = self._name(number)
                    self.ids[f"<id {number}>" if not name or name in self.ids else name] = number
        self.names: dict[int, str] = {number: name for name, number in self.ids.items()}

    def _name(self, number: int) -> str:
        if self.tiktoken:
            token = self.tiktoken.decode_single_token_bytes(number)
            return token.decode() if self.tiktoken.is_special_token(number) else spelled(token)
        token = self._original.convert_ids_to_tokens(number)
        # ChatGLM's tokenizer returns an empty name for a control token, so ask SentencePiece for
        # the name.
        if not token and number < len(self.sentencepiece or ()):
            token = self.sentencepiece.id_to_piece(number)
        return spelled(token) if isinstance(token, bytes) else str(token or "")

    def roles(self) -> dict[str, str]:
        """Return the names of the start, end, padding and similar tokens, by their config key."""
        roles = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")
        ids = {role: getattr(self._original, f"{role}_id") for role in roles}
        return {role: self.names[number] for role, number in ids.items() if number in self.names}

    def special(self) -> list[str]:
        """Return the names of the special tokens, which are left out of an answer's text."""
        ids = {*self._original.all_special_ids, *(n for n, t in self.added.items() if t.special)}
        for number in self.tiktoken._special_tokens.values() if self.tiktoken else ():
            if not self._original.decode([number], skip_special_tokens=True):
                ids.add(number)
        return sorted({*self.roles().values(), *(self.names[n] for n in ids if n in self.names)})

    def decode(self, ids: list[int]) -> str:
        """Decode ids that are not added tokens. An incomplete character becomes U+FFFD."""
        return str((self.tiktoken or self._original).decode(ids))


def spelled(token: bytes) -> str:
    """Return bytes as text in the alphabet of byte-level BPE, which has a letter for each byte."""
    return token.decode("latin-1").translate(_letters())


@functools.cache
def _letters() -> Any:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return bytes_to_unicode()


def _attribute_of_type(owner: Any, kind: type) -> Any:
    """Return an attribute of this type that `owner` or one of its attributes has, or None."""
    own = list(vars(owner).values())
    inner = [value for one in own for value in getattr(one, "__dict__", {}).values()]
    return next((value for value in own + inner if isinstance(value, kind)), None)
