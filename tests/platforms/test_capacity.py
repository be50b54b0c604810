import urllib.parse
import uuid

from worker.platforms.capacity import Capacity, worth_changing


def test_it_follows_the_length_of_recent_requests():
    capacity = Capacity(max_sequences=256, kv_cache_tokens=40_000)
    assert capacity.jobs == 320
    capacity.observe(requests=2, tokens=60_000)  # Too few to go by.
    assert capacity.jobs == 320
    capacity.observe(requests=40, tokens=80_000)
    assert capacity.jobs == 25
    capacity.observe(requests=80, tokens=100_000)
    assert capacity.jobs == 100


def test_a_model_without_a_kv_cache_is_bound_by_its_sequences():
    assert Capacity(max_sequences=64, kv_cache_tokens=None).jobs == 80


def test_the_heartbeat_of_a_full_worker_stays_below_16_kb():
    jobs = Capacity(max_sequences=1024, kv_cache_tokens=10**6).jobs
    ids = ",".join(f"sync-{uuid.uuid4()}-e1" for _ in range(jobs))
    query = urllib.parse.urlencode({"job_id": ids, "runpod_version": "1.12.0"})
    assert jobs >= 256
    assert (
        len(f"https://api.runpod.ai/v2/{'e' * 14}/ping/{'w' * 14}?gpu={'g' * 60}&{query}") < 16_000
    )


def test_a_busy_worker_changes_only_for_a_large_difference():
    assert worth_changing(100, 90, idle=True)
    assert not worth_changing(100, 90, idle=False)
    assert worth_changing(100, 25, idle=False)
