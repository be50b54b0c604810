"""Load a model's own tokenizer class so that it behaves as under transformers 4.33.

This runs the model's code.
"""

from pathlib import Path
from typing import Any

from worker.storage import files
from worker.tokenization.tokenizer_files import declared_tokens

_NOT_FOR_THE_CLASS = """tokenizer_class auto_map added_tokens_decoder init_inputs tokenizer_file
    special_tokens_map_file""".split()


# The placeholder base of classes that are combined with transformers' `PythonBackend` at run time,
# so that importing this module does not import transformers.
Mixin: Any = object


class _OldBase(Mixin):  # type: ignore[misc]
    """Makes transformers' tokenizer base class behave as it did in version 4.33.

    `load` inserts this class between the model's tokenizer class and `PythonBackend`.
    """

    _starting = False

    def __init__(self, **options: Any) -> None:
        # transformers 5 refuses an option that is named like a method. It also reads the vocabulary
        # in `__init__`, but old classes load theirs only afterwards.
        accepted = {k: v for k, v in options.items() if not callable(getattr(type(self), k, None))}
        self._starting = True
        super().__init__(**accepted)
        self._starting = False

    def __getattr__(self, name: str) -> Any:
        # Python calls this when the model's own `all_special_tokens` property fails because the
        # vocabulary is not loaded yet.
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
        # Drop the two options that old versions of transformers did not pass on to `tokenize`.
        for name in ("return_offsets_mapping", "split_special_tokens"):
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
                self.keep_unsplit(_old_style_token(token, special_tokens), known)
        return len(self) - size

    def keep_unsplit(self, token: Any, number: int | None) -> None:
        """Register an added token, which is never split. With no `number` it gets the next id."""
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


def _old_style_token(token: Any, special: bool) -> Any:
    """Return an `AddedToken` that behaves as the token did in transformers 4.33.

    There a token absorbed the spaces around it, unless it was special and had its own `lstrip` and
    `rstrip` flags. `single_word` had no effect.
    """
    from transformers import AddedToken

    has_own_flags = special and isinstance(token, AddedToken)
    left, right = (token.lstrip, token.rstrip) if has_own_flags else (True, True)
    return AddedToken(str(token), lstrip=left, rstrip=right, normalized=False, special=special)


def find_class(folder: Path, reference: str) -> type:
    """Import the model's tokenizer class, which `reference` gives as `module.Class`."""
    from transformers import PythonBackend
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    found: type = get_class_from_dynamic_module(reference, str(folder))
    if not issubclass(found, PythonBackend):
        raise TypeError(f"{found.__name__} is not a PreTrainedTokenizer")
    return found


def load(own_class: Any, folder: Path) -> Any:
    """Return an instance of the model's tokenizer class, made from the files in `folder`.

    `from_pretrained` is not used, because it now drops some options and reads special tokens
    differently.
    """
    from transformers import PythonBackend

    config = files.read_json(folder / "tokenizer_config.json")
    options = {k: _with_token_objects(v) for k, v in config.items() if k not in _NOT_FOR_THE_CLASS}
    for option, name in own_class.vocab_files_names.items():
        options[option] = str(folder / name) if (folder / name).is_file() else None
    base = type("OldBase", (_OldBase, PythonBackend), {})
    # Use transformers' `_pad`, because an old class's own `_pad` lacks an argument that
    # transformers now passes. The worker never pads.
    adapted = type(own_class.__name__, (own_class, base), {"_pad": PythonBackend._pad})
    loaded = adapted(**options | {"name_or_path": str(folder)})
    # Turn off the removal of spaces before punctuation, because a space cannot be taken back once
    # it has been streamed.
    loaded.clean_up_tokenization_spaces = False

    for role, value in files.read_json(folder / "special_tokens_map.json").items():
        setattr(loaded, role, _with_token_objects(value))
    for text, number in declared_tokens(folder).items():
        loaded.keep_unsplit(_old_style_token(text, special=False), number)
    special = [*filter(None, loaded._special_tokens_map.values()), *loaded._extra_special_tokens]
    loaded._add_tokens(special, special_tokens=True)
    # Later versions of transformers saved each token's flags in the config and obeyed them.
    for number, token in config.get("added_tokens_decoder", {}).items():
        loaded.keep_unsplit(_with_token_objects(token), int(number))
    return loaded


def renders_chats(loaded: Any) -> bool:
    """Whether the tokenizer overrides `apply_chat_template` with its own code."""
    from transformers import PythonBackend

    return type(loaded).apply_chat_template is not PythonBackend.apply_chat_template


def _with_token_objects(value: Any) -> Any:
    """Return a value from a config file, with each token in it as an `AddedToken`."""
    from transformers import AddedToken

    if isinstance(value, list):
        return [_with_token_objects(item) for item in value]
    if isinstance(value, dict) and "content" in value:
        return AddedToken(**{key: item for key, item in value.items() if key != "__type"})
    return value
