"""Like ChatGLM2's: a helper holds the vocabulary, marks of its own start a text, `</s>` in a text
is plain text, and `_pad` has its old arguments."""

from sentencepiece import SentencePieceProcessor
from transformers import PreTrainedTokenizer

MARKS = ["[gMASK]", "sop"]


class Pieces:
    def __init__(self, path):
        self.sp_model = SentencePieceProcessor(model_file=path)
        self.names = [*map(self.sp_model.id_to_piece, range(len(self.sp_model))), *MARKS]
        self.ids = {name: number for number, name in enumerate(self.names)}


class ChatGLMTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}
    eos_token = property(lambda self: "</s>")
    eos_token_id = property(lambda self: 2)

    def __init__(self, vocab_file, **options):
        super().__init__(padding_side="left", **options)
        self.tokenizer = Pieces(vocab_file)

    @property
    def vocab_size(self):
        return len(self.tokenizer.names)

    def get_vocab(self):
        return self.tokenizer.ids

    def _tokenize(self, text):
        return self.tokenizer.sp_model.encode_as_pieces(text)

    def _convert_token_to_id(self, token):
        return self.tokenizer.ids.get(token, 0)

    def _convert_id_to_token(self, index):
        name = self.tokenizer.names[index]
        return "" if index < 3 or name in MARKS else name

    def convert_tokens_to_string(self, tokens):
        return self.tokenizer.sp_model.decode_pieces(tokens) if tokens else ""

    def build_inputs_with_special_tokens(self, first, second=None):
        return self.convert_tokens_to_ids(MARKS) + first + (second or [])

    def _pad(
        self,
        encoded_inputs,
        max_length=None,
        padding_strategy=None,
        pad_to_multiple_of=None,
        return_attention_mask=None,
    ):
        return encoded_inputs
