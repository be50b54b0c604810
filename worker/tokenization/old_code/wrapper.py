"""A tokenizer that leaves encoding to the model's own code, and is safe to stream from.

Code in users' caches imports `Wrapper` from `worker.model.old_tokenizers.wrapper`, so that path has
to keep working.
"""

import itertools
from pathlib import Path
from typing import Any

from worker.tokenization.old_code import original
from worker.tokenization.old_code.vocabulary import Vocabulary


class Wrapper(original.Mixin):  # type: ignore[misc]
    own_class: str  # The model's class, as `module.Class`. The subclass in the cache sets it.

    def __init__(self, name_or_path: str, **options: Any) -> None:
        folder = Path(name_or_path)
        self._original = original.load(original.find_class(folder, self.own_class), folder)
        self._original.chat_template = options.get("chat_template") or self._original.chat_template
        self._vocabulary = vocabulary = Vocabulary(self._original)
        self._size = len(self._original)
        # vLLM's structured outputs detect the kind of vocabulary from these two attributes.
        self.sp_model, self.tokenizer = vocabulary.sentencepiece, vocabulary.tiktoken
        super().__init__(
            name_or_path=name_or_path,
            chat_template=self._original.chat_template,
            truncation_side=options.get("truncation_side", "right"),
            model_max_length=self._original.model_max_length,
            added_tokens_decoder=vocabulary.added,
            extra_special_tokens=vocabulary.special(),
            **vocabulary.roles(),
        )

    def __len__(self) -> int:
        return self._size

    @property
    def vocab_size(self) -> int:
        return self._size

    def get_vocab(self) -> dict[str, int]:
        return self._vocabulary.ids

    def get_added_vocab(self) -> dict[str, int]:
        return {}  # Report no added tokens, because vLLM would stream them with spaces around them.

    def _add_tokens(self, new_tokens: list[Any], special_tokens: bool = False) -> int:
        return 0  # The vocabulary already holds every token.

    def tokenize(self, text: str, **options: Any) -> list[str]:
        ids = self._original(text, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._vocabulary.names[number] for number in ids]

    def build_inputs_with_special_tokens(self, first: list[int], second: Any = None) -> Any:
        return self._original.build_inputs_with_special_tokens(first, second)

    def create_token_type_ids_from_sequences(self, first: list[int], second: Any = None) -> Any:
        return self._original.create_token_type_ids_from_sequences(first, second)

    def apply_chat_template(self, *arguments: Any, **options: Any) -> Any:
        if original.renders_chats(self._original):
            return self._original.apply_chat_template(*arguments, **options)
        return super().apply_chat_template(*arguments, **options)

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._vocabulary.ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._vocabulary.names.get(index, "")

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        vocabulary = self._vocabulary
        ids = [vocabulary.ids[token] for token in tokens if token in vocabulary.ids]
        return "".join(
            "".join(vocabulary.names[n] for n in run) if added else vocabulary.decode(list(run))
            for added, run in itertools.groupby(ids, vocabulary.added.__contains__)
        )
