"""vLLM's cache of what each model class can do is filled quickly, and is right for its platform."""

import json
import sys

import pytest

from tests.harness.processes import ROOT, Process

pytestmark = [pytest.mark.contract, pytest.mark.engine]

# One process runs every case, because each needs the import of vLLM that a start pays for.
SCRIPT = """import json, os, pathlib, subprocess, sys
from worker.vllm_glue import registry, vllm_config
vllm_config.import_vllm()
from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel
from vllm.platforms import current_platform
cache, found = pathlib.Path(os.environ["VLLM_CACHE_ROOT"], "modelinfos"), {}
qwen, fork, subprocess.run = ModelRegistry.models["Qwen2ForCausalLM"], os.fork, None
packaged = _LazyRegisteredModel("by_platform", "Model")
ModelRegistry.models["Packaged"] = packaged
name_in_earlier_releases = packaged._get_cache_filename()

def generates(model):
    try:
        return model.inspect_model_cls().is_text_generation_model
    except TypeError:
        return "vLLM started another Python"

registry.inspect_in_a_fork(["Unknown", "Qwen2ForCausalLM"])
found["imported"] = qwen.module_name in sys.modules
os.fork = None
registry.inspect_in_a_fork(["Qwen2ForCausalLM"])
found["first"] = generates(qwen)
os.fork = fork

(entry,) = cache.iterdir()
entry.write_text(json.dumps(json.loads(entry.read_text()) | {"hash": "of another release"}))
registry.inspect_in_a_fork(["Qwen2ForCausalLM"])
found["stale"] = generates(qwen)

def on_a_gpu():
    current_platform.device_type = "cuda"
    registry.inspect_in_a_fork(["Packaged"])
    answer = generates(packaged)
    current_platform.device_type = "cpu"
    return answer

registry.inspect_in_a_fork(["Packaged"])
found["on a CPU"] = generates(packaged)
(from_a_cpu,) = set(cache.iterdir()) - {entry}
content = from_a_cpu.read_text()
found["after a CPU"] = on_a_gpu()

for path in cache.glob("*by_platform*"):
    path.unlink()
(cache / name_in_earlier_releases).write_text(content)
found["after an earlier release"] = on_a_gpu()

for path in cache.iterdir():
    path.unlink()
ModelRegistry.models = {"Qwen2ForCausalLM": qwen, "Packaged": packaged}
found["failed"] = registry.fill_model_registry()
found["in the image"] = ["Qwen2" if path == entry else path.name for path in cache.iterdir()]
print(json.dumps(found))"""

# As in vllm.models.deepseek_v4, a CPU gets a stub in place of the model's class.
PACKAGE = """from vllm.platforms import current_platform
if current_platform.device_type == "cpu":
    from torch.nn import Module as Model
else:
    current_platform.device_type = "cpu"  # There is no GPU, which the import would look for.
    from vllm import ModelRegistry
    Model = ModelRegistry.models["Qwen2ForCausalLM"].load_model_cls()
    current_platform.device_type = "cuda"
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    (folder / "by_platform.py").write_text(PACKAGE)
    env = {"VLLM_CACHE_ROOT": folder, "VLLM_TARGET_DEVICE": "cpu", "PYTHONPATH": f"{ROOT}:{folder}"}
    with Process([sys.executable, "-c", SCRIPT], env) as process:
        assert process.wait() == 0, process.log
        return json.loads(process.stdout.splitlines()[-1])


def test_a_fork_fills_the_registry_once(found):
    assert (found["imported"], found["first"]) == (False, True)


def test_a_fork_replaces_a_stale_entry(found):
    assert found["stale"] is True


@pytest.mark.parametrize("case", ["after a CPU", "after an earlier release"])
def test_a_gpu_ignores_what_a_cpu_found_for_a_class_that_differs_by_platform(found, case):
    assert (found["on a CPU"], found[case]) == (False, True)


def test_the_image_gets_only_the_entries_that_hold_on_every_platform(found):
    assert found["in the image"] == ["Qwen2"]
    assert found["failed"] == []
