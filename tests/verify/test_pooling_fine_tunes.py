"""A reward model and an embedder's adapter are served as trained, and pass their records."""

import json

import pytest

from tests.harness import models, references
from worker import record

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore::UserWarning")]

TEXTS = ["The ferry leaves at nine.", "Bread is baked before dawn."]
CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At nine."}]


@pytest.mark.parametrize("appends", [pytest.param(False, marks=pytest.mark.contract), True])
def test_a_reward_model_whose_pad_token_is_its_end_token(workers, tmp_path, appends):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(models.snapshot())
    tokenizer.add_eos_token = appends
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}\n"
    torch.manual_seed(0)
    config = models._tiny_text_config(num_labels=1, pad_token_id=2, initializer_range=0.15)
    model = transformers.LlamaForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    record.record(model, tokenizer, tmp_path)
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    ids = tokenizer.encode(text)
    with torch.no_grad():
        plain, ended = (
            model(torch.tensor([one])).logits.item() for one in (tokenizer.encode(TEXTS[0]), ids)
        )

    with workers.http({"MODEL_NAME": tmp_path}) as server:

        def scores(**body):
            answer = server.http.post("/classify", json=body | {"use_activation": False}).json()
            return [one["probs"][0] for one in answer["data"]]

        assert "agrees with its training record" in server.log
        assert scores(input=[TEXTS[0], text]) == pytest.approx([plain, ended], abs=1e-3)
        for body in ({"messages": CHAT}, {"input": ids}, {"input": text + tokenizer.eos_token}):
            assert scores(**body) == pytest.approx([ended], abs=1e-3)
        (tei,) = server.http.post("/predict", json={"inputs": text, "raw_scores": True}).json()
        assert tei["score"] == pytest.approx(ended, abs=1e-3)


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", None])
def test_an_adapter_that_sentence_transformers_saved(workers, tmp_path, task):
    import peft
    import torch

    library = references.sentence_transformers()
    base, folder = models.copy_of(tmp_path / "base", models.EMBEDDING_MODEL), tmp_path / "adapter"
    for name in ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"):
        (base / name).unlink()
    torch.manual_seed(0)
    model = library.SentenceTransformer(str(base), device="cpu")  # It adds mean pooling.
    model.add_adapter(peft.LoraConfig(task_type=task, init_lora_weights=False))
    if not task:
        model.append(library.sentence_transformer.modules.Dense(384, 64))
    model.save(str(folder), create_model_card=False)
    record.record(model, None, folder)
    wanted = model.encode(TEXTS, normalize_embeddings=True)

    env = {"MODEL_NAME": folder}
    checked = json.loads(workers.run(env, "check", "--json")[1])
    assert (checked["ok"], checked["pooling"], checked["warnings"]) == (True, "mean", [])
    with workers.http(env) as server:
        assert "agrees with its training record" in server.log
        found = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    served = torch.nn.functional.normalize(torch.tensor([one["embedding"] for one in found]))
    assert torch.allclose(served, torch.tensor(wanted), atol=1e-4)
    if task:
        status, stdout, _ = workers.run(env, "verify")
        assert status == 0, stdout


def test_a_reward_adapter_whose_base_has_no_pad_token(workers, tmp_path):
    """Trainers set the pad token in memory, and peft saves no config that would hold it."""
    import peft
    import torch
    import transformers

    base, folder = (
        models.tiny_llama(tmp_path / "base", initializer_range=0.15),
        tmp_path / "adapter",
    )
    model = transformers.LlamaForSequenceClassification.from_pretrained(base, num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model.config.pad_token_id = tokenizer.pad_token_id
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    text = TEXTS[0] + tokenizer.pad_token
    with workers.http({"MODEL_NAME": folder}) as server:
        answer = server.http.post("/classify", json={"input": text, "use_activation": False}).json()
    wanted = model(torch.tensor([tokenizer.encode(text)])).logits.item()
    assert answer["data"][0]["probs"] == pytest.approx([wanted], abs=1e-3)
