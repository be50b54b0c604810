"""A failure of transformers or torch makes a check inconclusive. A bug of ours is raised."""

import pytest

from worker.weights import meta_model
from worker.weights.headers import Header

pytestmark = pytest.mark.engine

CONFIG = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("changes", "header"),
    [
        ({"hidden_act": "unknown"}, Header((2,), "float32")),
        ({"architectures": ["PreTrainedModel"]}, Header((2,), "float32")),
        ({}, Header((-1,), "float32")),
        ({}, Header((2**70,), "float32")),
    ],
)
def test_what_the_libraries_refuse_is_inconclusive(changes, header):
    with pytest.raises(meta_model.CannotTellError):
        meta_model.compare(CONFIG | changes, {"a.weight": header}, quantized=False)


def test_a_bug_in_our_code_is_not_taken_for_a_limit_of_transformers(monkeypatch):
    monkeypatch.delattr(meta_model, "copy")
    with pytest.raises(NameError):
        meta_model.build(CONFIG)
    with pytest.raises(NameError):
        meta_model.compare(CONFIG, {}, quantized=False)
