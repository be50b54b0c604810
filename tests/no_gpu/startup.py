"""Turn the stand-in on. This runs at the start of every Python process, so it imports little."""

import importlib
import importlib.machinery
import os
import sys

# A library's module, and the function of this package that patches it once it has been imported.
PATCHES = {
    "triton.knobs": "interpreter.turn_on",
    "triton.runtime.interpreter": "interpreter.speed_up",
    "vllm.platforms.cpu": "cpu_platform.adapt",
    "vllm.triton_utils.importing": "cpu_platform.keep_triton",
    "vllm.utils.system_utils": "cpu_platform.keep_forking",
    "vllm.v1.sample.ops.topk_topp_sampler": "sampler.sort_for_top_k_and_top_p",
    "vllm.v1.worker.gpu.sample.gumbel": "sampler.widen_blocks",
    "vllm.v1.worker.gpu.sample.logprob": "sampler.widen_blocks",
    "vllm.v1.worker.gpu.sample.min_p": "sampler.widen_blocks",
}


def install():
    if os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu") != "cpu":
        return
    if _PatchingFinder not in sys.meta_path:  # Python can read a .pth file more than once.
        sys.meta_path.insert(0, _PatchingFinder)


class _PatchingFinder:
    """Finds the modules in `PATCHES` as Python would, and has their loader patch them."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        file, function = PATCHES[self.name].split(".")
        getattr(importlib.import_module(f".{file}", __package__), function)(module)
