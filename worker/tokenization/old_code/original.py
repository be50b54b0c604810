"""Load a model's own tokenizer class so that it behaves as under transformers 4.33.

This runs the model's code.
"""

from pathlib import Path
from typing import Any

from worker.storage import files
from worker.tokenization.tokenizer_files import declared_tokens

_NOT_FOR_THE_CLASS = """tokenizer_class auto_map added_tokens_decoder init_inputs tokenizer_file
    special_tokens_map_file""".split()


# A class with this base is mixed into transformers' PythonBackend, which is imported late.
Mixin: Any = object


class _OldBase(Mixin):  # type: ignore[misc]
    """Goes between the model's class and transformers' own."""

    _starting = False

    def __init__(self, **options: Any) -> None:
        # transformers now refuses an option that is named like a method, and reads the vocabulary
        # here, which old classes load only afterwards.
        accepted = {k: v for k, v in options.items() if not callable(getattr(type(self), k, None))}
        self._starting = True
        super().__init__(**accepted)
        self._starting = False

    def __getattr__(self, name: str) -> Any:
        # Reached when the model's own property of this name needs the vocabulary.
        return [] if self._starting and name == "all_special_tokens" else super().__getattr__(name)

    def __len__(self) -> int:
        return int(max(self.vocab_size, max(self._added_tokens_decoder, default=-1) + 1))

    @property
    def additional_special_tokens(self) -> list[str]:
        return list(self.extra_special_tokens)

    @additional_special_tokens.setter
    def additional_special_tokens(self, tokens: list[Any]) -> None:
        self.extra_special_tokens = tokens

    def _encode_plus(self, *texts: Any, **options: Any) -> Any:
        for name in ("return_offsets_mapping", "split_special_tokens"):  # `tokenize` got neither.
            options.pop(name, None)
        return super()._encode_plus(*texts, **options)

    def tokenize(self, text: str, **options: Any) -> Any:
        if getattr(self, "do_lower_case", False):
            parts, kept = self.tokens_trie.split(text), self._added_tokens_encoder
            text = "".join(part if part in kept else part.lower() for part in parts)
        return super().tokenize(text, **options)

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        if self._starting:
            return 0
        size = len(self)
        for token in new_tokens:
            known = self._id_of(str(token))
            if known is None or special_tokens:
                self.keep_whole(_as_then(token, special_tokens), known)
        return len(self) - size

    def keep_whole(self, token: Any, number: int | None) -> None:
        """Never split this token. Without a number, it gets the next free one."""
        number = len(self) if number is None else number
        self._added_tokens_decoder[number] = token
        self._added_tokens_encoder[token.content] = number
        self.tokens_trie.add(token.content)

    def _id_of(self, token: str) -> int | None:
        try:
            number: int | None = self.convert_tokens_to_ids(token)
        except KeyError:
            return None
        return number if token == self.unk_token or number != self.unk_token_id else None


def _as_then(token: Any, special: bool) -> Any:
    """A token swallowed the spaces around it, unless it was special and said otherwise.
    `single_word` had no effect."""
    from transformers import AddedToken

    says = special and isinstance(token, AddedToken)
    left, right = (token.lstrip, token.rstrip) if says else (True, True)
    return AddedToken(str(token), lstrip=left, rstrip=right, normalized=False, special=special)


def find_class(folder: Path, reference: str) -> type:
    from transformers import PythonBackend
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    found: type = get_class_from_dynamic_module(reference, str(folder))
    if not issubclass(found, PythonBackend):
        raise TypeError(f"{found.__name__} is not a PreTrainedTokenizer")
    return found


def load(own_class: Any, folder: Path) -> Any:
    """Not `from_pretrained`, which now drops some options and reads special tokens differently."""
    from transformers import PythonBackend

    config = files.read_json(folder / "tokenizer_config.json")
    options = {key: _tokens(value) for key, value in config.items()}
    options = {key: value for key, value in options.items() if key not in _NOT_FOR_THE_CLASS}
    for option, name in own_class.vocab_files_names.items():
        options[option] = str(folder / name) if (folder / name).is_file() else None
    base = type("OldBase", (_OldBase, PythonBackend), {})
    # An old `_pad` lacks an argument that it is now given. Nothing is padded here.
    adapted = type(own_class.__name__, (own_class, base), {"_pad": PythonBackend._pad})
    loaded = adapted(**options | {"name_or_path": str(folder)})
    loaded.clean_up_tokenization_spaces = False  # A stream cannot take a space back.

    for role, value in files.read_json(folder / "special_tokens_map.json").items():
        setattr(loaded, role, _tokens(value))
    for text, number in declared_tokens(folder).items():
        loaded.keep_whole(_as_then(text, special=False), number)
    special = [*filter(None, loaded._special_tokens_map.values()), *loaded._extra_special_tokens]
    loaded._add_tokens(special, special_tokens=True)
    # Later versions of transformers wrote down how each token behaves, and kept to that.
    for number, token in config.get("added_tokens_decoder", {}).items():
        loaded.keep_whole(_tokens(token), int(number))
    return loaded


def renders_chats(loaded: Any) -> bool:
    """Whether its own code makes a prompt of messages."""
    from transformers import PythonBackend

    return type(loaded).apply_chat_template is not PythonBackend.apply_chat_template


def _tokens(value: Any) -> Any:
    """A value from a config file, with the tokens in it as objects."""
    from transformers import AddedToken

    if isinstance(value, list):
        return [_tokens(item) for item in value]
    if isinstance(value, dict) and "content" in value:
        return AddedToken(**{key: item for key, item in value.items() if key != "__type"})
    return value
