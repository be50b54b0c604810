"""Like XGen's and CodeGen2.5's: it downloads its vocabulary, passes an option that is now refused,
has ids for tokens, and fails on a token that holds part of a character."""

import tiktoken
from tiktoken.load import load_tiktoken_bpe
from tiktoken_ext.openai_public import r50k_pat_str
from transformers.tokenization_utils import AddedToken, PreTrainedTokenizer


def encoding(address):
    ranks = load_tiktoken_bpe(address)
    special = {"<|endoftext|>": len(ranks)}
    runs = [b" " * n for n in range(31, 1, -1)] + [b"\t" * n for n in range(9, 1, -1)]
    ranks |= {run: number for number, run in enumerate(runs, len(ranks) + 1)}
    special["<fim_prefix>"] = len(ranks) + 1
    return tiktoken.Encoding(
        "xgen", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special
    )


class XgenTokenizer(PreTrainedTokenizer):
    def __init__(self, address, eos_token, add_special_tokens=True, **options):
        end = AddedToken(str(eos_token), lstrip=False, rstrip=False)
        super().__init__(eos_token=end, add_special_tokens=add_special_tokens, **options)
        self.encoder = encoding(address)

    @property
    def vocab_size(self):
        return self.encoder.n_vocab

    def get_vocab(self):
        return {self.encoder.decode_single_token_bytes(n): n for n in range(self.vocab_size)}

    def _tokenize(self, text):
        return self.encoder.encode(text, allowed_special="all")

    def _convert_token_to_id(self, token):
        return self.encoder.encode_single_token(token) if isinstance(token, str) else token

    def _convert_id_to_token(self, index):
        return self.encoder.decode_single_token_bytes(index).decode()

    def _decode(self, token_ids, skip_special_tokens=False, **_):
        skipped = self.all_special_ids if skip_special_tokens else ()
        return self.encoder.decode([n for n in token_ids if n not in skipped])
