"""Failures of the Hub and of S3: transient ones are retried, and permanent ones explained."""

import email.utils
import hashlib
import re
import threading
import time

import pytest
from aiohttp import web

from tests.harness.hub import Hub
from tests.harness.proxy import Fault, Proxy
from tests.harness.stores import KINDS, contents, leftovers, weights
from worker.errors import HostError, ModelError, SettingsError

TRANSIENT = [408, 429, 500, 502, 503, 504, "close", "reset"]
S3 = ("s3", "archive")
BAD_TOKEN = {"x-error-message": "Invalid credentials in Authorization header"}
PERMANENT = [
    (["hub"], Fault(403, {"x-error-message": "Not this repo"}), "Not this repo.*permissions"),
    (["hub"], Fault(401, BAD_TOKEN), "HF_TOKEN is invalid or expired.*Replace.*or unset"),
    (["hub"], Fault(401), "not found on the Hub, or it is private"),
    (["hub"], Fault(403, {"x-error-code": "GatedRepo"}), "is gated.*Accept its terms"),
    (["hub"], Fault(429, {"x-error-code": "EgressLimitReached"}), "download allowance"),
    (["hub"], Fault(451, {"x-error-message": "timeout, try again"}), "refused.*HTTP 451"),
    (S3, Fault(403, s3_code="AccessDenied"), "AccessDenied.*s3:GetObject"),
    (S3, Fault(403, s3_code="AllAccessDisabled"), "AllAccessDisabled"),
    (S3, Fault(403, s3_code="InvalidObjectState"), "Restore the objects"),
    (S3, Fault(400, s3_code="ExpiredToken"), "ExpiredToken.*Renew AWS_SESSION_TOKEN"),
    (S3, Fault(400, s3_code="InvalidToken"), "InvalidToken.*Renew AWS_SESSION_TOKEN"),
]


@pytest.fixture(autouse=True)
def _nothing_stays_behind(tmp_path):
    yield
    names = [thread.name for thread in threading.enumerate()]
    assert [name for name in names if re.match("download|heartbeat|ThreadPool", name)] == []
    assert leftovers(tmp_path) == []


@pytest.mark.parametrize("how", TRANSIENT)
@pytest.mark.parametrize("kind", KINDS)
def test_a_transient_fault_is_retried_at_each_step(store, kind, how):
    store = store(kind)
    for step in (store.listing, store.weights, "HEAD .*safetensors", "GET .*jinja"):
        store.proxy.fail(step, Fault(how), times=1)
    model = store.plan(DOWNLOAD_RETRY_WINDOW=60).fetch()
    assert contents(model.folder) == contents(store.folder)
    assert len(store.proxy.seen(store.weights)) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_download_resumes_for_as_long_as_it_gets_further(store, kind):
    store = store(kind)
    store.proxy.fail(store.weights, Fault("close"), times=4)
    model = store.plan(DOWNLOAD_RETRY_WINDOW=0.1).fetch()
    assert contents(model.folder) == contents(store.folder)
    starts = [int(re.search(r"=(\d+)-", line)[1]) for line in store.proxy.seen(store.weights)[1:]]
    assert len(starts) == 4
    assert 100_000 < starts[0] < starts[1] < starts[2] < starts[3]


@pytest.mark.parametrize("step", ["listing", "weights"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_outage_that_lasts_is_the_moments_fault_and_blocks_no_later_start(store, kind, step):
    store = store(kind)
    store.proxy.fail(getattr(store, step), Fault(502))
    with pytest.raises(HostError, match=r"did not deliver.*502"):
        store.plan(DOWNLOAD_RETRY_WINDOW=0.3).fetch()
    assert 2 <= len(store.proxy.seen(getattr(store, step))) <= 4
    store.proxy.heal()
    assert contents(store.plan().fetch().folder) == contents(store.folder)


@pytest.mark.parametrize(
    ("kind", "step", "fault", "message"),
    [
        (kind, step, fault, message)
        for kinds, fault, message in PERMANENT
        for kind in kinds
        for step in ("listing", "weights", "HEAD .*safetensors")[: 3 if kind == "hub" else 2]
    ],
)
def test_a_permanent_fault_fails_at_once_with_its_remedy(store, kind, step, fault, message):
    store = store(kind)
    store.proxy.fail(pattern := getattr(store, step, step), fault)
    with pytest.raises(ModelError, match=message):
        store.plan(DOWNLOAD_RETRY_WINDOW=60, HF_TOKEN="hf_revoked").fetch()
    asked = store.proxy.seen(pattern)
    assert len(asked) == len(set(asked))


@pytest.mark.parametrize(
    ("kind", "headers"),
    [
        ("hub", lambda: {"retry-after": "1"}),
        ("hub", lambda: {"retry-after": email.utils.formatdate(time.time() + 2, usegmt=True)}),
        ("hub", lambda: {"ratelimit": '"api";r=0;t=1'}),
        ("s3", lambda: {"retry-after": "1"}),
        ("s3", lambda: {"retry-after": email.utils.formatdate(time.time() + 2, usegmt=True)}),
    ],
)
def test_the_wait_that_a_server_asks_for_is_kept(store, kind, headers):
    store, began = store(kind), time.monotonic()
    store.proxy.fail(store.listing, Fault(429, headers()), times=1)
    store.plan(DOWNLOAD_RETRY_WINDOW=60)
    assert time.monotonic() - began >= 1


def test_a_wait_of_an_hour_is_left_to_the_platform(store):
    store = store("hub")
    store.proxy.fail(store.listing, Fault(429, {"retry-after": "3600"}))
    with pytest.raises(HostError, match="HTTP 429"):
        store.plan(DOWNLOAD_RETRY_WINDOW=60)


@pytest.mark.parametrize("fault", [Fault(503), Fault(400, s3_code="ExpiredToken")])
@pytest.mark.parametrize("kind", S3)
def test_a_whole_copy_serves_without_a_long_wait(store, kind, fault):
    store = store(kind)
    folder = store.plan().fetch().folder
    store.proxy.requests.clear()
    store.proxy.fail("", fault)
    assert store.plan(DOWNLOAD_RETRY_WINDOW=60).fetch().folder == folder
    assert len(store.proxy.requests) <= 5


@pytest.mark.parametrize("kind", S3)
def test_one_fault_does_not_bring_an_outdated_copy_back(store, kind):
    store = store(kind)
    store.plan().fetch()
    (store.folder / "model.safetensors").write_bytes(weights(1))
    store.publish()
    store.proxy.fail(store.listing, Fault(503), times=1)
    assert contents(store.plan(DOWNLOAD_RETRY_WINDOW=60).fetch().folder) == contents(store.folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_connection_that_falls_silent_is_replaced(store, kind, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 1)
    monkeypatch.setattr("worker.storage.s3_client._SILENCE_SECONDS", 1)
    store = store(kind)
    store.proxy.fail(store.weights, Fault("stall"), times=1)
    assert contents(store.plan(DOWNLOAD_RETRY_WINDOW=60).fetch().folder) == contents(store.folder)


def test_one_files_refusal_ends_the_retries_of_the_others(store):
    store = store("hub")
    store.proxy.fail("tokenizer.json", Fault(503))
    store.proxy.fail("GET .*jinja", Fault(403))
    with pytest.raises(ModelError, match="HTTP 403"):
        store.plan(DOWNLOAD_RETRY_WINDOW=600)


@pytest.mark.parametrize(("kind", "parts"), [("hub", True), ("hub", False), ("s3", True)])
def test_a_large_file_comes_in_parts_where_the_server_has_them(store, kind, parts):
    store = store(kind)
    (store.folder / "model.safetensors").write_bytes(weights(1, 20 * 2**20))
    store.publish()
    if not parts:
        store.hub.serves_parts = False
    store.proxy.fail(r"GET .*safetensors($| bytes=8388608-)", Fault("close"), times=1)
    model = store.plan(DOWNLOAD_RETRY_WINDOW=60).fetch()
    assert contents(model.folder) == contents(store.folder)
    assert bool(store.proxy.seen("bytes=16777216-")) == parts


def test_the_token_stays_with_the_hub_and_an_expired_address_is_signed_again(store):
    store = store("hub")
    with Proxy(store.hub.url) as cdn:
        store.hub.gated["org/model"] = "hf_secret"  # So the CDN answers 401 without the token.
        address = f"{cdn.url}/org/model/resolve/main/model.safetensors"
        moved = Fault(302, {"location": address, "x-linked-etag": "abc"})
        store.proxy.fail("HEAD .*safetensors", moved)
        with pytest.raises(ModelError, match="gated"):
            store.plan(HF_TOKEN="hf_secret").fetch()
        cdn.fail("", Fault(403))
        assert contents(store.plan(HF_TOKEN="hf_secret").fetch().folder) == contents(store.folder)
        assert len(cdn.requests) == 2


@pytest.mark.parametrize("works", [True, False])
def test_xet_is_used_where_the_hub_offers_it_and_http_where_it_fails(store, monkeypatch, works):
    """Xet's servers cannot be stood in for, so the library's one call to them is."""
    store = store("hub")
    data = (store.folder / "model.safetensors").read_bytes()

    def xet_get(*, incomplete_path, **_):
        if not works:
            raise RuntimeError("CAS service error")
        incomplete_path.write_bytes(data)

    monkeypatch.setattr("huggingface_hub.file_download.xet_get", xet_get)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    headers = {"x-xet-hash": "a" * 64, "x-xet-refresh-route": f"{store.proxy.url}/xet"}
    headers |= {"x-linked-etag": "abc", "x-linked-size": str(len(data))}
    store.proxy.fail(
        "HEAD .*safetensors", Fault(200, headers | {"x-repo-commit": store.hub.commit})
    )
    assert contents(store.plan().fetch().folder) == contents(store.folder)
    assert len(store.proxy.seen(store.weights)) == (0 if works else 1)


def test_a_bug_in_the_worker_is_not_blamed_on_the_hub(store, monkeypatch):
    store = store("hub")
    monkeypatch.setattr("worker.storage.hub_client.urlsplit", None)
    with pytest.raises(TypeError):
        store.plan()


def test_a_listing_without_a_commit_is_blamed_on_the_hub(store):
    store = store("hub")
    store.hub.commit = "../.."
    with pytest.raises(HostError, match=r"makes no sense: ValueError\('no commit'\)"):
        store.plan()


def test_settings_that_no_retry_can_mend(store, monkeypatch):
    store = store("s3")
    with pytest.raises(SettingsError, match="HF_TOKEN has characters"):
        store.plan(MODEL_NAME="org/model", HF_TOKEN="hf_\u2026", DOWNLOAD_RETRY_WINDOW=60)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    with pytest.raises(SettingsError, match="AWS_SECRET_ACCESS_KEY"):
        store.plan(DOWNLOAD_RETRY_WINDOW=60)


@pytest.mark.parametrize(("asked", "window"), [(300, 30), (900, 1000)])
def test_the_hubs_rate_limit_is_waited_out(store, monkeypatch, caplog, asked, window):
    store, waits, wait = store("hub"), [], threading.Event.wait

    def skip_long_waits(event, seconds=None):
        return waits.append(seconds) if seconds == asked else wait(event, seconds)

    monkeypatch.setattr(threading.Event, "wait", skip_long_waits)
    store.proxy.fail(store.listing, Fault(429, {"ratelimit": f'"api";r=0;t={asked}'}), times=1)
    store.proxy.fail(store.weights, Fault(429, {"retry-after": str(asked)}), times=1)
    model = store.plan(DOWNLOAD_RETRY_WINDOW=window).fetch()
    assert (contents(model.folder), waits) == (contents(store.folder), [asked, asked])
    assert "Set HF_TOKEN" in caplog.text


class _RedirectingHub(Hub):
    """Sends requests for weights to a CDN. As the Hub does, it gives no address to a HEAD that asks
    for Xet's file info."""

    cdn, is_mirror = "", False

    async def handle(self, request):
        if not request.path.endswith(".safetensors"):
            return await super().handle(request)
        self.requests.append(request.path)
        data = (self.repos["org/model"] / "model.safetensors").read_bytes()
        headers = {"x-linked-etag": hashlib.sha256(data).hexdigest()}
        headers |= {"x-linked-size": str(len(data)), "x-repo-commit": self.commit}
        wants_info = "xet-fileinfo" in request.headers.get("accept", "")
        if request.method == "HEAD" and (wants_info or self.is_mirror):
            return web.Response(headers=headers)
        return web.Response(status=302, headers=headers | {"location": self.cdn + request.path})


@pytest.mark.parametrize("is_mirror", [False, True])
def test_the_parts_of_a_file_do_not_count_against_the_rate_limit(
    store, plan, monkeypatch, is_mirror
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    store = store("hub")
    (store.folder / "model.safetensors").write_bytes(weights(1, 9 * 2**20))
    with _RedirectingHub({"org/model": store.folder}) as hub:
        hub.cdn, hub.is_mirror = store.proxy.url, is_mirror
        assert contents(plan(hub, MODEL_NAME="org/model").fetch().folder) == contents(store.folder)
    assert len(store.proxy.seen(store.weights)) >= 10
    assert sum(path.endswith(".safetensors") for path in hub.requests) == 1 + is_mirror
