"""Request bodies for property-based tests: valid ones of each dialect, then damaged."""

import base64
import copy
import json
from concurrent.futures import ThreadPoolExecutor

from hypothesis import strategies as st

from tests.harness.properties import examples, json_values
from worker.api import audio

_TEXT = {"type": "text", "text": "Hi"}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_USER = {"role": "user", "content": "Hi"}
_PARTS = {"role": "user", "content": [_TEXT]}
_CALLED = [{"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "1"}]
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "none"}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}
_ONE = {"max_tokens": 1}
_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
_ANTHROPIC = {
    "system": [_TEXT],
    "messages": [
        _PARTS,
        {"role": "assistant", "content": [_USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "1"}]},
    ],
}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "1"},
]
_CHAT = {"messages": [_PARTS, *_CALLED], **_TOOLS, **_ONE}
_COMPLETION = {"prompt": ["a", "b"], "logit_bias": {"5": 1}, "stop": ["."], "logprobs": 1, **_ONE}
_PARAMETERS = {"max_new_tokens": 1, "details": True, "stop": ["."], "truncate": 5, "seed": 1}
_INPUTS = {"inputs": "Hi", "parameters": _PARAMETERS}
_GRAMMAR = {"max_new_tokens": 1, "grammar": {"type": "json", "value": _SCHEMA}}

OPENAI = [
    ("/v1/chat/completions", _CHAT),
    ("/v1/chat/completions", {"messages": [_USER], "response_format": _FORMAT, **_ONE}),
    ("/v1/chat/completions/batch", {"messages": [[_USER], [_PARTS]], **_ONE}),
    ("/v1/completions", _COMPLETION),
    ("/v1/completions", {"prompt": [5, 6], "structured_outputs": {"choice": ["a"]}, **_ONE}),
    ("/v1/responses", {"input": _ITEMS, "max_output_tokens": 1}),
    ("/v1/messages", _ANTHROPIC | _ONE),
    ("/v1/messages/count_tokens", _ANTHROPIC),
    ("/tokenize", {"messages": [_USER], "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6]}),
    ("/v1/chat/completions", {"messages": [_USER], "functions": [_FUNCTION], **_ONE}),
    ("/v1/completions", {"prompt": "a", "extra_body": {"guided_json": _SCHEMA}, **_ONE}),
]
INPUTS = [
    *((path, _INPUTS) for path in ("/", "/generate", "/generate_stream", "/tokenize")),
    ("/invocations", _INPUTS | {"stream": True}),
    ("/invocations", {"inputs": "Hi", "parameters": _GRAMMAR}),
    ("/invocations", _CHAT),
    ("/adapters", {"name": "new", "src": "/absent"}),
]
POOLING = [
    ("/v1/embeddings", {"input": ["a", "b"], "encoding_format": "base64"}),
    ("/v1/embeddings", {"input": [[5, 6]]}),
    ("/v2/embed", {"texts": ["a"], "embedding_types": ["float"]}),
    ("/pooling", {"input": "a"}),
    ("/score", {"queries": "a", "documents": ["b", {"content": [_TEXT]}]}),
    ("/rerank", {"query": "a", "documents": ["b", "c"], "top_n": 1}),
    ("/rerank", {"query": "a", "texts": ["b", "c"]}),
    ("/embed", {"inputs": ["a", "b"]}),
    ("/invocations", {"inputs": ["a", "b"], "truncate": True, "truncation_direction": "Left"}),
    ("/similarity", {"inputs": {"source_sentence": "a", "sentences": ["b"]}, "parameters": {}}),
    ("/predict", {"inputs": [["a", "b"]], "parameters": {"top_k": 1}}),
]
_WAV = base64.b64encode(audio.silence()).decode()
_HEARD = {"file": _WAV, "language": "en", "max_completion_tokens": 2}
SPEECH = [
    ("/v1/audio/transcriptions", _HEARD | {"response_format": "verbose_json"}),
    ("/v1/audio/translations", _HEARD | {"stream": True}),
    ("/invocations", {"inputs": _WAV, "parameters": {"generate_kwargs": {"max_new_tokens": 2}}}),
]
POOLING_JOBS = [{"input": ["a", "b"]}, {"query": "a", "docs": ["b"], "return_docs": True}]
JOBS = [
    *({"openai_route": path, "openai_input": body} for path, body in OPENAI[:7:2]),
    {"route": "/v1/completions", "body": _COMPLETION | {"stream": True}, "method": "POST"},
    {"prompt": "Hi", "apply_chat_template": True, "sampling_params": _ONE, "stream": True},
    {"prompt": ["a", "b"], "sampling_params": _ONE | {"n": 2}, "stream": True},
    {"messages": [_USER], "sampling_params": _ONE},
]

_KEYS = """model n best_of stream stream_options temperature top_p top_k min_p seed stop echo suffix
    stop_token_ids stop_sequences min_tokens logprobs top_logprobs prompt_logprobs logit_bias
    logprob_token_ids allowed_token_ids bad_words repetition_penalty frequency_penalty priority
    truncate_prompt_tokens truncation_side truncation add_special_tokens use_beam_search tools
    tool_choice response_format structured_outputs chat_template chat_template_kwargs documents
    continue_final_message vllm_xargs kv_transfer_params cache_salt request_id prompt_embeds
    mm_processor_kwargs reasoning reasoning_effort thinking previous_response_id background text
    instructions include parameters adapters adapter_id do_sample
    typical_p top_n_tokens decoder_input_details return_full_text grammar dimensions normalize
    type role content name value max_batch_size extra_body functions function_call guided_json regex
    json_schema enable_thinking output_config strict pattern $ref timestamp_granularities""".split()
_EDGES = [None, True, 0, -1, 2, 0.5, 2**31, 2**63, -(2**70), 1e308, 1e-300, float("nan"), "", "2"]
_EDGES += ["a\0", "\ud800", "{", "auto", [], [[]], [None], [""], [-1], [2**40], [{}], {}, {"": {}}]
_EDGES += [{"type": "json"}, {"json": "{"}, {"regex": "("}, {"-1": 1}, {"1": 1e308}]
_LENGTHS = ("max_tokens", "max_output_tokens", "max_new_tokens", "max_completion_tokens")


def _places(value):
    """Each list and object in a value."""
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from _places(child)


@st.composite
def damaged(draw, valid):
    """The body with up to three values replaced, removed or added. Its answer stays short."""
    body = json.loads(json.dumps(valid))
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.sampled_from([body, body, *_places(body)]))
        keys = list(place) if isinstance(place, dict) else list(range(len(place)))
        keys = [key for key in keys if not _holds_length(key, place[key])]
        value = copy.deepcopy(draw(st.one_of(*[st.sampled_from(_EDGES)] * 3, json_values)))
        change = draw(st.sampled_from(["add", "add", "replace", "replace", "remove"]))
        if (change == "add" or not keys) and isinstance(place, dict):
            place.setdefault(draw(st.sampled_from(_KEYS)), value)
        elif change == "add" or not keys:
            place.append(value)
        elif change == "replace":
            place[draw(st.sampled_from(keys))] = value
        else:
            del place[draw(st.sampled_from(keys))]
    return body


def _holds_length(key, value):
    return key in _LENGTHS or (isinstance(value, dict) and not value.keys().isdisjoint(_LENGTHS))


def requests(valid):
    return st.one_of(st.tuples(st.just(path), damaged(body)) for path, body in valid)


def jobs(valid):
    return st.one_of(map(damaged, valid))


def is_servers_fault(answer):
    """A 5xx, or what stands for one in a stream or in TGI's and LMI's errors."""
    signs = ("Internal error", "InternalServerError", '"error_type":"generation"', '"code":5')
    return answer.status_code >= 500 or any(sign in answer.text for sign in signs)


def servers_faults(http, valid, count):
    """Send damaged bodies to a real server, a few at a time."""

    def send(request):
        answer = http.post(request[0], content=json.dumps(request[1]))
        return answer.status_code, is_servers_fault(answer) and (*request, answer.text[-300:])

    with ThreadPoolExecutor(8) as pool:
        statuses, faults = zip(*pool.map(send, examples(requests(valid), count)), strict=True)
    assert 200 in statuses
    return [fault for fault in faults if fault]
