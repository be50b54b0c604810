"""The choice of hardware by price, on sparse copies of well-known models."""

import json

import pytest

from tests.harness import checkpoints
from worker.settings import Settings
from worker.sizing import cards, prices, ranking, rentals


@pytest.fixture
def best(tmp_path):
    def ranked(model, platform="runpod", env=None, **wanted):
        folder = tmp_path / model
        if not folder.exists():
            checkpoints.write(folder, model)
        settings = Settings(environ={"MODEL_NAME": str(folder), **(env or {})})
        return ranking.ranked(rentals.options(settings, platform=platform, **wanted))

    return ranked


@pytest.mark.parametrize(
    ("model", "platform", "label", "dollars"),
    [
        ("llama-3.1-8b", "runpod", "1 x L4 (AMPERE_24)", 0.69),
        ("qwen3-32b", "runpod", "1 x A100 (AMPERE_80)", 2.72),
        ("llama-3.3-70b", "runpod", "2 x A100 (AMPERE_80)", 5.44),
        ("llama-3.2-3b", "sagemaker", "1 x L4 (ml.g6.xlarge)", 1.127),
        ("llama-3.3-70b", "sagemaker", "2 x RTX PRO 6000 (ml.g7e.12xlarge)", 10.358),
    ],
)
def test_the_choice_is_cheap_has_room_and_few_gpus(best, model, platform, label, dollars):
    choice = best(model, platform)[0]
    assert (choice.label, choice.usd_per_hour) == (label, dollars)
    assert choice.price_date == prices.DATES[platform]
    assert choice.kv_cache_tokens >= 16 * 2048


def test_more_traffic_gets_more_room(best):
    # Llama 3.1 8B keeps 128 KiB for each token, so 64 requests of 2,048 tokens need 16 GiB.
    assert best("llama-3.1-8b", concurrency=64)[0].pool == "AMPERE_48"
    assert best("llama-3.1-8b", concurrency=1)[0].pool == "AMPERE_16"
    assert best("llama-3.1-8b", env={"MAX_NUM_SEQS": "1"})[0].pool == "AMPERE_16"
    long = best("llama-3.1-8b", concurrency=12, context=32768)[0]
    assert (long.label, long.request_tokens) == ("1 x A100 (AMPERE_80)", 32768)
    many = best("llama-3.1-8b", concurrency=300)[0]
    assert many.requests_at_once >= 300 and many.kv_cache_tokens >= 300 * 2048
    assert many.variables.get("MAX_NUM_SEQS") == "300" or many.gpu_memory_bytes > 80 * 2**30


def test_traffic_that_no_worker_holds_gets_the_most_room_for_a_dollar(best):
    found = best("llama-3.3-70b", concurrency=1000, context=100_000)
    assert found and not any(option.has_room for option in found)
    assert found[0].requests_at_once > 1


def test_live_prices_replace_the_table_of_their_platform_only(best):
    found = best("llama-3.1-8b", None, prices={"AMPERE_24": 3.0, "HOPPER_141": 0.5})
    assert (found[0].pool, found[0].usd_per_hour, found[0].price_date) == (
        "HOPPER_141",
        0.5,
        "live",
    )
    by_name = {option.rented_as: option for option in found}
    assert by_name["AMPERE_48"].usd_per_hour is None
    assert by_name["ml.g6.xlarge"].usd_per_hour == 1.127


@pytest.mark.parametrize("platform", ["runpod", "sagemaker"])
@pytest.mark.parametrize("model", ["llama-3.2-3b", "llama-3.1-8b", "llama-3.3-70b"])
def test_fallbacks_run_the_same_worker_at_a_bounded_price(best, model, platform):
    choice, *fallbacks = ranking.with_fallbacks(best(model, platform))
    assert len({option.rented_as for option in (choice, *fallbacks)}) <= 5
    assert fallbacks or (platform, model) == ("sagemaker", "llama-3.3-70b")
    for option in fallbacks:
        assert (option.count, option.variables) == (choice.count, choice.variables)
        assert option.has_room and option.gpu != "T4"
        assert option.usd_per_hour <= 2 * choice.usd_per_hour


def test_a_gpu_without_bfloat16_is_chosen_only_for_another_dtype(best):
    assert best("llama-3.2-3b", "sagemaker", {"DTYPE": "half"})[0].gpu == "T4"


def test_a_merge_gets_a_host_with_the_memory_for_it(best, tmp_path):
    base = checkpoints.write(tmp_path / "base", "llama-3.1-8b")
    config = {"peft_type": "LORA", "use_dora": True, "base_model_name_or_path": str(base)}
    (folder := tmp_path / "dora").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    assert best("dora", "sagemaker", gpu="L4", count=1)[0].instance_type == "ml.g6.2xlarge"
    assert best("dora", "sagemaker", gpu="ml.g6.xlarge")[0].instance_type == "ml.g6.xlarge"


def test_slices_of_a_card_are_rented_singly(best):
    assert {option.count for option in best("llama-3.2-3b") if "MIG" in option.gpu} == {1}


def test_every_price_is_of_known_hardware():
    assert prices.TABLE.keys() <= {*cards.INSTANCES, *(card.pool for card in cards.CARDS)}
