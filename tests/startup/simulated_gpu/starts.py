"""The official CUDA build of vLLM on simulated GPUs, from the variables to the engine's fork.

`make contract` runs this file. It shows which options a GPU gets, and that CUDA is untouched at the
fork. It cannot show kernels, memory use, NCCL or speed.
"""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import checkpoints, models
from tests.harness.processes import HANDLER, ROOT, Process
from worker.settings import Settings
from worker.sizing import cards, fit, rentals

HERE = Path(__file__).parent
MODELS = ["bf16", "awq", "gptq", "fp8", "bitsandbytes", "lora", "vision"]
# The driver's name, the count, MiB and the capability.
MACHINES = {
    "1 x L4": ("NVIDIA L4", 1, 23034, 89),
    "2 x H100": ("NVIDIA H100 80GB HBM3", 2, 81559, 90),
    "8 x A100": ("NVIDIA A100-SXM4-80GB", 8, 81920, 80),
    "1 x T4": ("Tesla T4", 1, 15360, 75),
    "MIG": ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 1, 0, 120),
}
EVERY_MODEL = list(MACHINES)[:3]
UNTOUCHED = {
    "driver_calls": [],
    "torch_has_cuda": False,
    "process": "ForkProcess",
    "triton": True,
    "device": "cuda",
    "startup_plan": None,
    "second_import": False,
}


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """Gives the variables under which a process sees one of `MACHINES`."""
    folder = tmp_path_factory.mktemp("driver")
    for source, library in ("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1"):
        options = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library}"]
        subprocess.run(["cc", *options, HERE / source, "-o", folder / library], check=True)
    (folder / "calls").touch()

    def variables(machine):
        names = ("SIMULATED_NAME", "SIMULATED_GPUS", "SIMULATED_MIB", "SIMULATED_CAPABILITY")
        return dict(zip(names, MACHINES[machine], strict=True)) | {
            "SIMULATED_CUDA": 13000,
            "SIMULATED_LOG": folder / "calls",
            "LD_LIBRARY_PATH": folder,
            "CUDA_VISIBLE_DEVICES": None,
            "VLLM_TARGET_DEVICE": "cuda",  # Turns off the stand-in for the kernels.
            "CACHE_DIR": folder / "cache",
            "VLLM_CACHE_ROOT": folder / "vllm",
            "PYTHONPATH": ROOT,
        }

    return variables


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in MODELS[:5]:
        checkpoints.write(root / name, "small", None if name == "bf16" else name)
        for file in models.snapshot().glob("*token*"):
            shutil.copyfile(file, root / name / file.name)
    (root / "lora").mkdir()
    config = {"peft_type": "LORA", "r": 24, "lora_alpha": 24, "target_modules": ["q_proj"]}
    config["base_model_name_or_path"] = str(root / "bf16")
    (root / "lora/adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
    shapes = {"A": [24, 1024], "B": [1024, 24]}
    tensors = {name.format(n, half): ("BF16", shapes[half]) for n in (0, 1) for half in shapes}
    checkpoints.write_tensors(root / "lora/adapter_model.safetensors", tensors)
    models.tiny_llava(root / "vision")
    return root


@pytest.fixture(scope="module")
def at_the_fork(simulate, folders):
    """Gives the state at the fork by machine and case."""

    @functools.cache
    def run(machine):
        names = MODELS if machine in EVERY_MODEL else MODELS[:1]
        cases = {name: {"MODEL_NAME": str(folders / name)} for name in names}
        if machine == "8 x A100":
            uuids = ",".join(f"GPU-0000000{n}-0000-0000-0000-000000000000" for n in (5, 2))
            cases["uuids"] = cases["bf16"] | {"CUDA_VISIBLE_DEVICES": uuids}
            cases["quick"] = cases["bf16"] | {"OPTIMIZATION_LEVEL": "0"}
        command = [sys.executable, "-m", f"{__package__}.to_the_fork", json.dumps(cases)]
        with Process(command, simulate(machine)) as process:
            assert process.wait(380) == 0
            print(process.log)
            found = map(json.loads, process.stdout.splitlines())
            return {name: state for one in found for name, state in one.items()}

    def state(machine, case):
        found = run(machine)[case]
        assert "error" not in found, found["error"]
        assert {name: found[name] for name in UNTOUCHED} == UNTOUCHED
        return found

    return state


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("machine", EVERY_MODEL)
def test_the_options_and_an_untouched_cuda(at_the_fork, machine, model):
    found = at_the_fork(machine, model)
    name, count, _, _ = MACHINES[machine]
    split = {"bitsandbytes": 1, "vision": min(count, 2)}.get(model, count)  # It has two heads.
    assert (found["gpus"], found["executor"]) == ([split, 1], "mp" if split > 1 else "uni")
    assert found["dtype"] == "bfloat16"
    assert (model in (found["quantization"] or "")) == (model in MODELS[1:5])
    assert found["lora_rank"] == (32 if model == "lora" else None)
    assert found["multimodal"] == (model == "vision")
    assert (found["compiles"], found["largest_graph"]) == (True, 512)
    assert tuple(found["batch"]) == fit.batch_defaults(cards.named(name)[0])  # As `plan` assumes.


def test_a_gpu_without_bfloat16(at_the_fork):
    assert at_the_fork("1 x T4", "bf16")["dtype"] == "float16"


def test_a_mig_slice_that_may_not_ask_for_its_size(at_the_fork):
    assert at_the_fork("MIG", "bf16")["gpus"] == [1, 1]


def test_gpus_named_by_uuid(at_the_fork):
    assert at_the_fork("8 x A100", "uuids")["gpus"] == [2, 1]


def test_the_quickest_start_compiles_and_warms_up_nothing(at_the_fork):
    usual, quick = at_the_fork("8 x A100", "bf16"), at_the_fork("8 x A100", "quick")
    assert (usual["warm_ups"], quick["warm_ups"]) == ([True, True], [False, False])
    assert (quick["compiles"], quick["largest_graph"]) == (False, 0)


def several(simulate, machine, main, *entries):
    env = {"MODEL_NAME": main, "SERVED_MODEL_NAME": "chat", "EXTRA_MODELS": json.dumps(entries)}
    command = [sys.executable, "-m", f"{__package__}.several_models"]
    with Process(command, simulate(machine) | env) as process:
        process.wait(380)
        print(process.log)
        return env, list(map(json.loads, process.stdout.splitlines())), process.log


@pytest.mark.parametrize("machine", ["1 x L4", "2 x H100"])
def test_several_models_split_the_gpu_as_plan_does(simulate, folders, machine):
    embedder = {
        "MODEL_NAME": str(models.snapshot(models.EMBEDDING_MODEL)),
        "SERVED_MODEL_NAME": "e",
    }
    guard = {"MODEL_NAME": str(folders / "awq"), "SERVED_MODEL_NAME": "guard"}
    env, (*extras, main), _ = several(simulate, machine, folders / "bf16", embedder, guard)
    name, count, _, _ = MACHINES[machine]
    for found in (*extras, main):
        assert all(found.get(key, value) == value for key, value in UNTOUCHED.items()), found
    by_name = {one["name"]: one for one in extras}
    assert (main["name"], main["gpus"], by_name.keys()) == ("chat", [count, 1], {"e", "guard"})
    assert [(one["gpus"], one["compiles"]) for one in extras] == [([1, 1], False)] * 2
    # The guard has 2 layers with 8 key-value heads of 64 values, and a context of 8,192 tokens.
    assert 1 < by_name["guard"]["kv_cache_bytes"] / (8192 * 2 * 2 * 8 * 64 * 2) < 1.2
    assert sum(one["utilization"] for one in (*extras, main)) < 0.92

    settings = Settings(environ={key: str(value) for key, value in env.items()})
    planned = rentals.options(settings, gpu=name, count=count)[0]
    left = 1 - planned.extra_models_bytes / planned.gpu_memory_bytes
    assert main["utilization"] == pytest.approx(0.92 * left, abs=0.003)


def test_several_models_that_cannot_fit_are_refused(simulate, folders):
    def beside(machine, **variables):
        entry = {"MODEL_NAME": str(folders / "awq")} | variables
        return several(simulate, machine, folders / "bf16", entry)[2].splitlines()[-1]

    assert "EXTRA_MODELS need" in beside("1 x L4", KV_CACHE_MEMORY_BYTES="22G")
    assert "Set GPU_MEMORY_UTILIZATION" in beside("MIG")


def test_an_old_driver_is_refused_before_the_imports(simulate, folders):
    env = simulate("1 x L4") | {"SIMULATED_CUDA": 12040, "MODEL_NAME": folders / "bf16"}
    with Process([*HANDLER, "--test_input", '{"input": {"prompt": "a"}}'], env) as process:
        assert process.wait() == 1
        assert "supports CUDA 12, and the engine needs CUDA 13" in process.lines[-1]


def test_the_stand_in_notices_a_touch_of_cuda(simulate):
    env = simulate("1 x L4")
    script = "import os, torch; torch.cuda.is_available(); print(os.getpid())"
    with Process([sys.executable, "-c", script], env) as process:
        assert process.wait() == 0
        assert f"{process.stdout.strip()} cu" in env["SIMULATED_LOG"].read_text()
