"""Like the first Qwen's: its tokens are bytes, and its special tokens are known only to itself."""

import unicodedata

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

PATTERN = r"[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s*[\r\n]|\s+"


def encoding(path):
    ranks = load_tiktoken_bpe(path)
    # Some ids between the two kinds stand for nothing.
    special = {"<|endoftext|>": len(ranks) + 3, "<|im_end|>": len(ranks) + 5}
    return tiktoken.Encoding("qwen", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


class QWenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "qwen.tiktoken"}

    def __init__(self, vocab_file, **options):
        super().__init__(**options)
        self.tokenizer = encoding(vocab_file)

    @property
    def vocab_size(self):
        return self.tokenizer.n_vocab

    def get_vocab(self):
        return self.tokenizer._mergeable_ranks

    def tokenize(self, text, allowed_special="all"):
        text = unicodedata.normalize("NFC", text)
        ids = self.tokenizer.encode(text, allowed_special=allowed_special)
        return self.tokenizer.decode_tokens_bytes(ids)

    def _convert_token_to_id(self, token):
        return self.tokenizer.encode_single_token(token)

    def _convert_id_to_token(self, index):
        return self.tokenizer.decode_single_token_bytes(index)

    def _decode(self, token_ids, skip_special_tokens=False, **_):
        end = self.tokenizer.eot_token if skip_special_tokens else self.vocab_size
        return self.tokenizer.decode([n for n in token_ids if n < end])
