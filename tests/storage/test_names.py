"""Names of models as people write them, and remedies that work when they are followed."""

import json
import re
import shutil

import boto3
import pytest

from tests.harness.hub import COMMIT, Hub
from tests.harness.proxy import Fault
from tests.harness.stores import contents, packed, weights, write_model
from worker.deploy import pins
from worker.errors import ModelError
from worker.vllm_glue import engine_options


@pytest.fixture
def hub():
    with Hub({}) as hub:
        yield hub


def write_adapter(folder, **config):
    folder.mkdir(parents=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    tensors = weights(3, name="q_proj.lora_A.weight")
    (folder / "adapter_model.safetensors").write_bytes(tensors)
    return folder


def suggestion(call):
    with pytest.raises(ModelError) as caught:
        call()
    return re.search(r"Did you mean (\S+)\?", caught.value.remedy)[1]


PLACES = [
    "{run}",
    "{run}.tar.gz",
    "s3://models/run",
    "s3://models/run.tar.gz",
    "org/run",
    "org/run@v1",
    "https://huggingface.co/org/run/tree/refs%2Fpr%2F1?library=vllm",
    "",  # SageMaker has unpacked it into the model folder.
]


@pytest.mark.parametrize("layout", ["", "wrapper/", "logs-beside/"])
@pytest.mark.parametrize("place", PLACES)
def test_the_checkpoint_that_is_suggested_is_served(plan, hub, aws, tmp_path, place, layout):
    (parent := (run := tmp_path / "run") / layout).mkdir(parents=True)
    for step in (500, 1000, 1500):
        checkpoint = write_model(parent / f"checkpoint-{step}")
        (checkpoint / "model.safetensors").write_bytes(weights(step, 100))
    (checkpoint / "model.safetensors").unlink()  # Training was stopped while it saved.
    if layout == "logs-beside/":
        (run / "train.log").write_text("loss")
    (tmp_path / "run.tar.gz").write_bytes(packed(run))
    hub.repos["org/run"] = run
    if place.startswith("s3://"):
        (s3 := boto3.client("s3")).create_bucket(Bucket="models")
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            s3.put_object(
                Bucket="models", Key=str(path.relative_to(tmp_path)), Body=path.read_bytes()
            )

    env = {"MODEL_DIR": tmp_path / "absent" if place else run}
    name = suggestion(lambda: plan(hub, MODEL_NAME=place.format(run=run), **env))
    model = plan(hub, MODEL_NAME=name, **env).fetch()
    assert contents(model.folder) == contents(parent / "checkpoint-1000")
    hub.outage = 503
    assert plan(hub, MODEL_NAME=name, **env).fetch().folder == model.folder


def test_the_archive_in_a_training_jobs_output_is_suggested(store):
    store = store("archive")
    name = suggestion(lambda: store.plan(MODEL_NAME="s3://models"))
    assert contents(store.plan(MODEL_NAME=name).fetch().folder) == contents(store.folder)


def test_an_adapters_checkpoint_is_suggested_too(plan, tmp_path):
    for step in (9, 10):
        write_adapter(tmp_path / "run" / f"checkpoint-{step}")
    (tmp_path / "run.tgz").write_bytes(packed(tmp_path / "run"))
    env = {"MODEL_NAME": write_model(tmp_path / "base")}
    name = suggestion(lambda: plan(LORA_MODULES=f"a={tmp_path}/run.tgz", **env))
    assert plan(LORA_MODULES=f"a={name}", **env).model.adapters[0].folder.name == "checkpoint-10"


@pytest.mark.parametrize("root", ["{run}.tar.gz", "hf://org/run"])
def test_two_folders_of_one_source_are_told_apart(plan, hub, tmp_path, root):
    (run := tmp_path / "run").mkdir()
    for name in "ab":
        write_model(run / name)
    (tmp_path / "run.tar.gz").write_bytes(packed(run))
    hub.repos["org/run"], root = run, root.format(run=run)
    assert len({plan(hub, MODEL_NAME=f"{root}/{name}").base.identity for name in "ab"}) == 2
    for wrong in ("c", "a/config.json", "../..", "a/../../.."):
        with pytest.raises(ModelError, match="has no folder"):
            plan(hub, MODEL_NAME=f"{root}/{wrong}")


def test_a_prefix_that_is_named_like_an_archive_stays_a_prefix(store):
    store = store("s3")
    for path in store.folder.iterdir():
        store.s3.put_object(Bucket="models", Key=f"x.tgz/m/{path.name}", Body=path.read_bytes())
    model = store.plan(MODEL_NAME="s3://models/x.tgz/m").fetch()
    assert contents(model.folder) == contents(store.folder)


@pytest.mark.parametrize(
    "name",
    [
        "hf.co/someone/model-GGUF:Q4_K_M",
        "https://huggingface.co/someone/model-GGUF:latest",
        "someone/model-GGUF:UD-IQ2_XXS",
        "someone/model-GGUF/model.Q4_K_M.gguf",
        "https://huggingface.co/someone/model-GGUF/blob/main/model.Q4_K_M.gguf?download=true",
        "someone/model-GGUF",
    ],
)
def test_a_gguf_name_leads_to_the_model_that_it_was_made_from(plan, hub, tmp_path, name):
    (converted := tmp_path / "gguf").mkdir()
    (converted / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    hub.repos |= {"someone/model-GGUF": converted, "org/model": write_model(tmp_path / "model")}
    hub.cards["someone/model-GGUF"] = {"base_model": ["org/model"]}
    with pytest.raises(ModelError, match="GGUF, which is not served") as caught:
        plan(hub, MODEL_NAME=name)
    assert plan(hub, MODEL_NAME=re.search(r"Name (\S+) instead", str(caught.value))[1]).weights


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("llama3.1:8b", "Name meta-llama/Llama-3.1-8B-Instruct instead"),
        ("ollama://qwen2.5:0.5b-instruct-q4_K_M", "Name Qwen/Qwen2.5-0.5B-Instruct instead"),
        ("https://ollama.com/library/gemma3:27b", "Name google/gemma-3-27b-it instead"),
        ("llama3.1", "Name meta-llama/Llama-3.1-8B-Instruct instead"),
        ("llama3.1:8b-text-q4_0", r"huggingface.co/models\?search=llama3.1"),
        ("novel:7b", r"huggingface.co/models\?search=novel"),
        ("hf.co/org/unreachable:Q8_0", "that it was converted from"),
        ("/models/model.GGUF", "that it was converted from"),
        ("org/model:v2", "write org/model@v2"),
    ],
)
def test_other_gguf_names_are_refused_without_the_hub(plan, name, remedy):
    with pytest.raises(ModelError, match=f"GGUF, which is not served.*{remedy}"):
        plan(MODEL_NAME=name, DOWNLOAD_RETRY_WINDOW=600)


@pytest.mark.parametrize("variable", ["MODEL_NAME", "TOKENIZER", "BASE_MODEL", "LORA_MODULES"])
@pytest.mark.parametrize("form", ["{}@" + COMMIT, "{}@refs/pr/1", "hf.co/{}@v1"])
def test_a_revision_after_an_at_sign(plan, hub, tmp_path, variable, form):
    base = write_model(tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(base))
    is_adapter = variable == "LORA_MODULES"
    hub.repos["org/it"] = adapter if is_adapter else base
    name = ("a=" if is_adapter else "") + form.format("org/it")
    plan(hub, **{"MODEL_NAME": adapter if variable == "BASE_MODEL" else base, variable: name})
    assert hub.requests[0] == f"/api/models/org/it/revision/{form.partition('@')[2]}"


def test_vllm_gets_a_draft_models_revision_apart_from_its_name(plan, tmp_path):
    env = {"SPECULATIVE_MODEL": f"org/draft@{COMMIT}", "NUM_SPECULATIVE_TOKENS": 2}
    found = plan(MODEL_NAME=write_model(tmp_path / "base"), **env)
    draft = engine_options.options(found.settings, found.model)["speculative_config"]
    assert (draft["model"], draft["revision"]) == ("org/draft", COMMIT)


def test_a_folder_with_an_at_sign_is_a_folder(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.move(write_model(tmp_path / "model"), tmp_path / "model@v1")
    assert plan(MODEL_NAME="model@v1").model.folder == folder


def test_the_revision_that_unsloth_writes_is_no_revision(store, tmp_path, caplog):
    store = store("hub")
    adapter = write_adapter(tmp_path / "a", base_model_name_or_path="org/model", revision="unsloth")
    assert store.plan(MODEL_NAME=adapter).base.revision == COMMIT
    assert "Ignoring the revision 'unsloth'" in caplog.text
    with pytest.raises(ModelError, match=r"'unsloth'.*adapter_config\.json"):
        store.plan(MODEL_NAME=adapter, REPAIR_MODEL=0)


@pytest.mark.parametrize("mirror", [False, True])
def test_a_revision_that_an_adapter_names_is_named_in_the_error(store, tmp_path, mirror):
    store = store("hub")
    if mirror:  # It leaves out the Hub's error code.
        store.proxy.fail("revision/gone", Fault(404))
    adapter = write_adapter(tmp_path / "a", base_model_name_or_path="org/model", revision="gone")
    with pytest.raises(ModelError, match=r"'gone'.*adapter_config\.json.*BASE_MODEL_REVISION=main"):
        store.plan(MODEL_NAME=adapter)
    assert store.plan(MODEL_NAME=adapter, BASE_MODEL_REVISION="main").weights
    with pytest.raises(ModelError, match="revision 'gone'"):
        store.plan(MODEL_REVISION="gone")


def test_deploy_pins_a_folder_of_a_repository_or_of_an_archive(store):
    store = store("archive")
    whole, folder = (pins.s3_version([f"s3://models/m.tar.gz{inner}"]) for inner in ("", "/a"))
    assert whole == folder is not None
    settings = store.plan(MODEL_NAME=store.folder).settings
    name, commit = pins._commit(settings, f"hf://org/run@{COMMIT}/model", None, "model")
    assert (name, commit) == ("hf://org/run/model", COMMIT)
    assert pins._with_revision(name, commit) == f"hf://org/run@{COMMIT}/model"
