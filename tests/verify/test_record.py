"""The recorder, the file that it writes, and the judging of answers, without an engine."""

import datetime
import json
import random

import pytest

from tests.harness import architectures, damage, models
from worker import record
from worker.errors import ModelError
from worker.model import records
from worker.verify import adapter_effect, against_files
from worker.verify.against_record import Comparison, Serving
from worker.verify.findings import Finding
from worker.verify.replay import Answer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATED = (
    "Today is {{ strftime_now('%A, %d %B %Y') }}. Be brief.{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    model, tokenizer = models.load(architectures.build(tmp_path_factory.mktemp("model")))
    tokenizer.chat_template = DATED
    return model, tokenizer


@pytest.fixture(scope="module")
def path(loaded, tmp_path_factory):
    return record.record(*loaded, tmp_path_factory.mktemp("record"), ["A text of training."])


def test_the_log_probabilities_give_the_loss_of_training(loaded, path):
    import torch

    (probe,) = (one for one in records.read(path).probes if one.name == "example 1")
    ids = torch.tensor([loaded[1].encode("A text of training.")])
    loss = loaded[0](ids, labels=ids).loss.item()
    assert -sum(probe.logprobs) / len(probe.logprobs) == pytest.approx(loss, abs=1e-4)


def test_autocast_counts_as_the_dtype(loaded, path):
    import torch

    assert records.read(path).dtype == "float32"
    with torch.autocast("cpu", torch.bfloat16):
        assert record.describe(*loaded)["dtype"] == "bfloat16"


def test_a_template_with_the_date_passes_on_any_other_day(loaded, path):
    content = records.read(path)
    comparison = Comparison(content, Serving(), str)

    def passes(probe, template, day):
        options = {"strftime_now": day.strftime, "tools": probe.tools, "chat_template": template}
        ids = loaded[1].apply_chat_template(probe.messages, return_dict=False, **options)
        comparison.compare_ids(finding := Finding(probe.name), probe, ids)
        return finding.ok

    chats = [one for one in content.probes if one.messages]
    assert [one.name for one in chats] == ["chat", "several turns", "tools"]
    days = [datetime.date(2027, 1, 1) + datetime.timedelta(count) for count in range(0, 1500, 37)]
    assert all(passes(probe, DATED, day) for probe in chats for day in days)
    assert not passes(chats[0], DATED.replace("brief", "kind"), days[0])


def test_a_failure_to_record_does_not_end_the_training(loaded, tmp_path):
    from types import SimpleNamespace

    with pytest.warns(UserWarning, match="was not written.*needs the model's tokenizer"):
        record.RecordCallback().on_train_end(
            SimpleNamespace(output_dir=tmp_path), 0, 0, model=loaded[0]
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_an_editor_saved_again(path, tmp_path, encoding):
    text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
    (tmp_path / "copy.json").write_text(text, encoding=encoding, newline="\r\n")
    assert records.read(tmp_path / "copy.json") == records.read(path)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: text[:500], "not a training record.*Invalid JSON"),
        (lambda text: text.replace('"format":1', '"format":2'), "format 2.*newer worker"),
        (lambda text: text.replace('"logprobs":[', '"logprobs":[0,'), "probes.0.*differ"),
        (lambda text: text + " " * 2**22, "larger than 4 MiB"),
    ],
)
def test_a_damaged_record_is_named(path, tmp_path, spoil, said):
    (tmp_path / "copy.json").write_text(spoil(path.read_text()))
    with pytest.raises(ModelError, match=said):
        records.read(tmp_path / "copy.json")


@pytest.mark.parametrize(
    ("shift", "quantized", "result"),
    [(0.1, False, "ok"), (0.25, False, "warning"), (0.7, False, "fails"), (0.7, True, "warning")],
)
def test_marginal_and_explained_differences_only_warn(path, shift, quantized, result):
    content = records.read(path).model_copy(update={"quantized": quantized})
    answers = [Answer(values=[one + shift for one in probe.logprobs]) for probe in content.probes]
    *_, whole = Comparison(content, Serving("bfloat16"), str).findings(answers)
    assert ("fails" if not whole.ok else "warning" if whole.first_difference else "ok") == result


@pytest.mark.parametrize("refuses", [False, True])
def test_a_start_allows_a_larger_median_than_verify(path, refuses):
    content = records.read(path)
    answers = [Answer(values=[one + 0.39 for one in probe.logprobs]) for probe in content.probes]
    *_, whole = Comparison(content, Serving("bfloat16", refuses=refuses), str).findings(answers)
    assert whole.ok is refuses


@pytest.mark.parametrize(
    ("effect", "strength", "said"),
    [
        (0.6, 1, ""),
        (0.6, 0.68, "0.6"),
        (0.6, 1.32, "1.3"),
        (0.6, 0, "as the base does"),
        (0.05, 0.5, ""),  # bfloat16 rounds a part of a light adapter away.
        (0.05, 0, "as the base does"),
        (0.002, 1, "lost in rounding"),
    ],
)
def test_an_adapters_effect_in_noise(effect, strength, said):
    chosen = random.Random(0)
    trained = [chosen.gauss(0, effect) for _ in range(400)]
    served = [strength and strength * one + chosen.gauss(0, 0.07) for one in trained]
    finding = adapter_effect.judge(trained, served, 0.06, exact=True, excuse="")
    assert said in finding.first_difference
    assert bool(said) == bool(finding.first_difference)
    assert finding.ok == (said in ("", "lost in rounding"))


def test_an_example_with_content_parts_gives_a_readable_record(loaded, tmp_path):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    path = record.record(*loaded, tmp_path, [{"messages": messages, "input_ids": [5, 6, 7]}])
    assert records.read(path).probes[-2].scored == [5, 6, 7]


def test_the_weights_of_a_vision_models_text_part_are_compared(tmp_path):
    from types import SimpleNamespace

    model, _ = models.load(models.tiny_llava(tmp_path))
    model.requires_grad_(False).model.language_model.requires_grad_(True)
    content = SimpleNamespace(
        weights=[records.WeightSample(**one) for one in record._sampled_weights(model)]
    )
    served = SimpleNamespace(folder=tmp_path, own_folder=tmp_path, weights=["model.safetensors"])
    vars(served).update(base_name=None, merged_for=(), config={})
    assert [one.ok for one in against_files.weights(served, content, tmp_path)] == [True]
    damage.edit_tensors(tmp_path, lambda old: {k: v + ("language" in k) for k, v in old.items()})
    assert [one.ok for one in against_files.weights(served, content, tmp_path)] == [False]
