from transformers import PythonBackend
from worker.model.old_tokenizers.wrapper import Wrapper


class ChatGLMTokenizer(Wrapper, PythonBackend):
    own_class = 'tokenization_chatglm.ChatGLMTokenizer'
