"""Like Baichuan's, InternLM's and Yi's: it starts its base class before it has a vocabulary."""

import sentencepiece
from transformers.tokenization_utils import PreTrainedTokenizer


class BaichuanTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, add_bos_token=True, add_eos_token=False, **options):
        super().__init__(add_bos_token=add_bos_token, add_eos_token=add_eos_token, **options)
        self.add_bos_token, self.add_eos_token = add_bos_token, add_eos_token
        self.sp_model = sentencepiece.SentencePieceProcessor(model_file=vocab_file)

    @property
    def vocab_size(self):
        return len(self.sp_model)

    def get_vocab(self):
        ids = range(self.vocab_size)
        return {self.convert_ids_to_tokens(n): n for n in ids} | self.added_tokens_encoder

    def _tokenize(self, text):
        return self.sp_model.encode_as_pieces(text)

    def _convert_token_to_id(self, token):
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.id_to_piece(index)

    def convert_tokens_to_string(self, tokens):
        return self.sp_model.decode_pieces(tokens) if tokens else ""

    def build_inputs_with_special_tokens(self, first, second=None):
        start = [self.bos_token_id] * self.add_bos_token
        return start + first + (second or []) + [self.eos_token_id] * self.add_eos_token
