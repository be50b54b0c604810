"""Finding a model: the Hub and its caches, folders, S3 and archives."""

import io
import json
import os
import shutil
import struct
import tarfile
from types import SimpleNamespace

import boto3
import pytest

from tests.harness import stores
from tests.harness.hub import COMMIT, Hub
from tests.harness.models import edit_json
from tests.harness.server import free_port
from worker.errors import HostError, ModelError, SettingsError
from worker.storage import files, locations

NAME = "Org/Model"
_HEADER = json.dumps({"w": {"dtype": "U8", "shape": [2000], "data_offsets": [0, 2000]}}).encode()
WEIGHTS = struct.pack("<Q", len(_HEADER)) + _HEADER + bytes(2000)
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    (folder / "onnx").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text("{}")
    for number, name in enumerate(("model.safetensors", "pytorch_model.bin", "onnx/model.onnx")):
        (folder / name).write_bytes(WEIGHTS + bytes(number))
    return folder


@pytest.fixture
def hub(folder):
    with Hub({NAME: folder}) as hub:
        yield hub


def cached_by_another_tool(root, folder, repo="models--org--model"):
    shutil.copytree(folder, root / repo / "snapshots" / COMMIT)
    (root / repo / "refs").mkdir()
    (root / repo / "refs" / "main").write_text(COMMIT)
    return root / repo / "snapshots" / COMMIT


def test_what_a_killed_download_left_is_removed(plan, hub, tmp_path):
    blobs = tmp_path / "hub" / "models--Org--Model" / "blobs"
    blobs.mkdir(parents=True)
    old, being_written = blobs / "a.1.incomplete", blobs / "a.2.incomplete"
    old.touch()
    being_written.touch()
    os.utime(old, (0, 0))
    plan(hub, MODEL_NAME=NAME, HF_HUB_CACHE=tmp_path / "hub").fetch()
    assert list(blobs.glob("*.incomplete")) == [being_written]


def test_a_start_completes_what_plan_fetched(plan, hub, tmp_path):
    env = {"MODEL_NAME": NAME, "HF_HUB_CACHE": tmp_path / "hub"}
    settings = plan(hub, **env | {"HF_HUB_CACHE": tmp_path / "other"}).settings
    settings = settings.model_copy(update={"hf_hub_cache": tmp_path / "hub"})
    source = locations.locate(settings, NAME, None, "MODEL_NAME", config_only=True)
    assert not (source.folder / "tokenizer.json").exists()
    assert (plan(hub, **env).fetch().tokenizer / "tokenizer.json").exists()


def test_small_files_come_first_and_then_one_weight_format(plan, hub, caplog):
    caplog.set_level("INFO")
    planned = plan(hub, MODEL_NAME=NAME, MODEL_REVISION="v1")
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]
    model = planned.fetch()
    assert hub.downloads[2:] == ["model.safetensors"]
    assert (model.name, model.revision) == (NAME, COMMIT)
    assert (model.folder / "model.safetensors").read_bytes() == WEIGHTS
    assert f"Downloading 1 files of {NAME}" in caplog.text


@pytest.mark.parametrize("outage", [504, 401, "hang"])
def test_a_full_cache_asks_the_hub_nothing(plan, hub, outage):
    first = plan(hub, MODEL_NAME=NAME).fetch()
    hub.outage, hub.requests = outage, []
    assert plan(hub, MODEL_NAME=NAME.lower()).fetch().folder == first.folder
    assert hub.requests == []


@pytest.mark.parametrize("below", ["huggingface-cache/hub", "huggingface-cache/hub/hub"])
def test_runpods_and_worker_vllms_caches_are_found_in_any_case(plan, hub, folder, tmp_path, below):
    snapshot = cached_by_another_tool(tmp_path / "volume" / below, folder)
    model = plan(hub, MODEL_NAME=NAME, BASE_PATH=tmp_path / "volume").fetch()
    assert (model.folder, model.name, hub.requests) == (snapshot, NAME, [])


def test_an_interrupted_download_is_completed(plan, hub, folder, tmp_path):
    snapshot = cached_by_another_tool(tmp_path / "cache", folder, "models--Org--Model")
    (snapshot / "model.safetensors").unlink()
    (snapshot / "pytorch_model.bin").unlink()
    assert plan(hub, MODEL_NAME=NAME, HF_HUB_CACHE=tmp_path / "cache").fetch().folder == snapshot
    assert hub.downloads == ["model.safetensors"]


def test_a_pooling_config_that_another_tool_left_out_is_fetched(plan, hub, folder, tmp_path):
    edit_json(folder / "config.json", architectures=["LlamaModel"])
    cached_by_another_tool(tmp_path / "cache", folder, "models--Org--Model")
    (folder / "modules.json").write_text("[]")
    hub.outage = "hang"
    assert plan(hub, MODEL_NAME=NAME, HF_HUB_CACHE=tmp_path / "cache").fetch().weights
    hub.outage = None
    plan(hub, MODEL_NAME=NAME, HF_HUB_CACHE=tmp_path / "cache").fetch()
    assert hub.downloads == ["modules.json"]


def test_an_unwritable_cache_falls_back_and_says_so(plan, hub, tmp_path, caplog):
    model = plan(hub, MODEL_NAME=NAME, HF_HUB_CACHE="/proc/read-only").fetch()
    assert model.folder.is_relative_to(tmp_path / "home")
    assert "/proc/read-only is not writable" in caplog.text


def test_each_refusal_of_the_hub_has_its_own_remedy(plan, hub):
    with pytest.raises(ModelError, match=r"org/typo \(MODEL_NAME\) was not found.*spelling"):
        plan(hub, MODEL_NAME="org/typo")
    with pytest.raises(ModelError, match=r"no revision 'v9'.*MODEL_REVISION"):
        plan(hub, MODEL_NAME=NAME, MODEL_REVISION="v9")
    hub.gated[NAME] = "hf_the_right_one"
    with pytest.raises(ModelError, match=r"is gated, and HF_TOKEN is not set.*Accept its terms"):
        plan(hub, MODEL_NAME=NAME)
    hub.outage = 504
    with pytest.raises(HostError, match="HTTP 504"):
        plan(hub, MODEL_NAME=NAME)
    hub.outage = None
    assert plan(hub, MODEL_NAME=NAME, HUGGING_FACE_HUB_TOKEN="hf_the_right_one").fetch().weights


@pytest.mark.parametrize(("total", "kind"), [(10**9, HostError), (100, ModelError)])
def test_too_little_disk(plan, hub, monkeypatch, total, kind):
    planned = plan(hub, MODEL_NAME=NAME)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=100))
    with pytest.raises(kind, match=r"Too little disk.*more disk"):
        planned.fetch()


def _only_gguf(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "model.Q4.gguf").touch()


def _index(folder):
    index = {"weight_map": {"a": "model.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _needs_package(folder):
    (folder / "tok.py").write_text("import absent_bpe\ntry:\n import optional\nexcept: pass")
    code = {"auto_map": {"AutoTokenizer": ["tok.Xgen", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda f: (f / "config.json").unlink(), "neither config.json nor adapter_config.json"),
        (lambda f: (f / "config.json").write_text("{,}"), "config.json is not valid JSON"),
        (lambda f: (f / "model.safetensors").write_bytes(LFS_POINTER), "LFS pointer.*git lfs pull"),
        (lambda f: (f / "model.safetensors").write_bytes(WEIGHTS[:-1]), "cut short"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer files.*TOKENIZER"),
        (_index, "lacks 1 of the shards.*model-2.safetensors"),
        (_only_gguf, "GGUF.*safetensors"),
        (_needs_package, "needs the package absent_bpe, which"),
        (
            lambda f: edit_json(f / "config.json", model_type="new", architectures=["NewLM"]),
            r"NewLM, which vLLM \d.*VLLM_VERSION",
        ),
    ],
)
def test_each_fault_of_a_folder_has_its_own_message(plan, folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=message):
        plan(MODEL_NAME=folder, TRUST_REMOTE_CODE=1)


def test_a_folder_is_used_in_place_and_never_written_to(plan, folder):
    (folder / "model.safetensors").unlink()
    before = files.listing(folder)
    model = plan(MODEL_DIR=folder).fetch()
    assert (model.folder, list(model.weights)) == (folder, ["pytorch_model.bin"])
    assert files.listing(folder) == before
    for env in ({}, {"OPTION_MODEL_ID": folder.name}):
        assert plan(MODEL_DIR=folder.parent, **env).model.folder == folder


@pytest.mark.parametrize(
    ("names", "load_format", "chosen"),
    [
        ("consolidated.safetensors model.safetensors", "auto", "consolidated.safetensors"),
        ("consolidated.safetensors model.safetensors", "hf", "model.safetensors"),
        ("pytorch_model.bin training_args.bin original/a.pth", "auto", "pytorch_model.bin"),
        ("model.safetensors", "dummy", ""),
        (
            "model.safetensors 2_Dense/config.json 2_Dense/model.safetensors checkpoint-5/a.bin",
            "auto",
            "2_Dense/model.safetensors model.safetensors",
        ),
    ],
)
def test_choice_of_weights(tmp_path, names, load_format, chosen):
    assert files.weights(tmp_path, dict.fromkeys(names.split(), 1), load_format) == chosen.split()


@pytest.fixture
def s3(aws):
    client = boto3.client("s3")
    client.create_bucket(Bucket="models")
    return client


def test_an_s3_prefix_with_a_paged_listing(plan, s3, folder, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    for name in files.listing(folder):
        s3.upload_file(str(folder / name), "models", f"llama/{name}")
    for key in ("llama/", "llama-2/config.json"):
        s3.put_object(Bucket="models", Key=key)
    assert s3.list_objects_v2(Bucket="models", Prefix="llama/")["IsTruncated"]
    model = plan(MODEL_NAME="s3://models/llama").fetch()
    assert sorted(files.listing(model.folder)) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]

    s3.put_object(Bucket="models", Key="llama/model.safetensors", Body=WEIGHTS + b"new")
    newer = plan(MODEL_NAME="s3://models/llama/").fetch()
    assert (newer.folder / "model.safetensors").read_bytes().endswith(b"new")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    assert plan(MODEL_NAME="s3://models/llama").fetch().folder == newer.folder


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("s3://absent/llama", "does not exist"),
        ("s3://models/absent", "is empty"),
        ("s3://models/absent.tar.gz", "does not exist"),
        ("s3://models/climbs", "outside its folder"),
    ],
)
def test_s3_refusals(plan, s3, name, message):
    s3.put_object(Bucket="models", Key="climbs/../../config.json", Body=b"{}")
    with pytest.raises(ModelError, match=message):
        plan(MODEL_NAME=name)


@pytest.mark.parametrize("inner", [".", "wrapped"])
def test_an_archive_on_s3_or_on_disk(plan, s3, folder, tmp_path, inner):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(folder, inner)
    s3.upload_file(str(tmp_path / "model.tar.gz"), "models", "model.tar.gz")
    for name in ("s3://models/model.tar.gz", tmp_path / "model.tar.gz"):
        assert (plan(MODEL_NAME=name).fetch().folder / "model.safetensors").read_bytes() == WEIGHTS


@pytest.mark.parametrize("kind", ["parent", "absolute", "link"])
def test_nothing_unpacks_outside_its_folder(plan, tmp_path, kind):
    names = {"parent": "../../../escaped", "absolute": f"{tmp_path}/escaped", "link": "escaped"}
    member = tarfile.TarInfo(names[kind])
    if kind == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(ModelError, match="cannot be unpacked"):
        plan(MODEL_NAME=tmp_path / "model.tar.gz")
    assert list(tmp_path.rglob("escaped")) == []


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        (f"https://huggingface.co/{NAME}/", "main"),
        (f"https://huggingface.co/{NAME}/tree/v1", "v1"),
        (f"https://www.huggingface.co/{NAME}/tree/refs%2Fpr%2F1/?library=vllm", "refs/pr/1"),
        (f"huggingface.co/{NAME}/commit/{COMMIT}", COMMIT),
        (f"hf.co/{NAME}", "main"),
        (f"https://hf.co/{NAME}.git", "main"),
        (f"hf://{NAME}", "main"),
        (f"hf://models/{NAME}@refs/pr/1", "refs/pr/1"),
    ],
)
def test_a_hub_address_is_served_at_its_revision(plan, hub, address, revision):
    assert plan(hub, MODEL_NAME=address).fetch().name == address
    assert hub.requests[0] == f"/api/models/{NAME}/revision/{revision}"


def test_a_hub_address_that_is_ambiguous_is_refused(plan):
    with pytest.raises(SettingsError, match=r"revision v1, and its revision is set to v2"):
        plan(MODEL_NAME=f"hf.co/{NAME}/tree/v1", MODEL_REVISION="v2")
    with pytest.raises(SettingsError, match=r"names the file config\.json inside a repository"):
        plan(MODEL_NAME=f"hf.co/{NAME}/blob/main/config.json")


@pytest.mark.parametrize("below", ["", "run/"])
def test_the_hint_names_the_newest_checkpoint(plan, s3, below):
    for step in (1, 10, 2):
        s3.put_object(Bucket="models", Key=f"m/{below}checkpoint-{step}/config.json", Body=b"{}")
    with pytest.raises(ModelError, match=rf"Did you mean s3://models/m/{below}checkpoint-10\?"):
        plan(MODEL_NAME="s3://models/m")


def test_a_relative_model_id_is_found_inside_a_lone_folder(plan, folder, tmp_path):
    (lone := tmp_path / "data" / "lone").mkdir(parents=True)
    (lone / "serving.properties").write_text("option.model_id=weights")
    inside = folder.rename(lone / "weights")
    assert plan(MODEL_DIR=lone.parent).model.folder == inside


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("adapter_config.json", "r", None),
        ("adapter_config.json", "rank_pattern", {"q_proj": "8"}),
        ("adapter_config.json", "base_model_name_or_path", 7),
        ("config.json", "architectures", "LlamaForCausalLM"),
        ("config.json", "quantization_config", "awq"),
        ("tokenizer_config.json", "auto_map", 1),
    ],
)
def test_a_key_of_the_wrong_type_is_named_with_its_file(plan, folder, file, key, value):
    (folder / file).write_text(json.dumps(CONFIG | {key: value}))
    (folder / "adapter_model.safetensors").write_bytes(WEIGHTS)
    with pytest.raises(ModelError, match=f'"{key}" in .*/{file} (is|holds) '):
        plan(MODEL_NAME=folder, BASE_MODEL=folder)


def test_a_mirror_that_lists_sizes_only_by_branch(plan, tmp_path):
    folder = stores.write_model(tmp_path / "model")
    with Hub({"org/model": folder}) as hub:
        hub.lists_sizes = False
        model = plan(hub, MODEL_NAME="org/model").fetch()
    assert stores.contents(model.folder) == stores.contents(folder)
