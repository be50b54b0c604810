"""A bug in the worker is raised, and a failure of a model's own tokenizer code is reported."""

import pytest

from worker.tokenization import streaming_checks, turns


class Broken:
    """Each call fails in the caller's frame, as a call with the wrong arguments does."""

    apply_chat_template = encode = None


class ModelsOwn(Broken):
    __module__ = "transformers_modules.model.tokenization"


def test_a_bug_in_the_worker_is_not_blamed_on_the_tokenizer():
    with pytest.raises(TypeError):
        turns.try_render(Broken(), None, turns.QUESTION)
    with pytest.raises(TypeError):
        streaming_checks.problem(Broken(), 1, str)


def test_a_failure_of_the_models_own_code_is_reported():
    assert turns.try_render(ModelsOwn(), None, turns.QUESTION) == ""
    assert "would kill the engine (TypeError" in streaming_checks.problem(ModelsOwn(), 1, str).text
