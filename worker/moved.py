"""Forward the module paths and names of earlier releases to where they are now."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def _into(package: str, old_package: str, names: str) -> dict[str, str]:
    return {f"{old_package}.{name}": f"{package}.{name}" for name in names.split()}


MODULES = {
    "worker.ahead": "worker.cli.check",
    "worker.boot": "worker.startup.steps",
    "worker.diagnosis": "worker.startup.diagnosis",
    "worker.flags": "worker.model.engine_options",
    "worker.model.background": "worker.startup.preparation",
    "worker.model.engine_cache": "worker.startup.engine_cache",
    "worker.platforms.doorman": "worker.platforms.loading_server",
    "worker.prefault": "worker.startup.touch_memory",
    "worker.survey": "worker.cli.option_table",
    "worker.tokenizer_checks": "worker.model.tokenizer_checks",
    **_into("worker.host", "worker", "environment hardware media process trust"),
    **_into("worker.model.sources", "worker.model", "archive hub s3 source"),
    **_into("worker.api.dialects", "worker.api", "generation invocations job job_input"),
    **_into("worker.api.dialects", "worker.api", "lmi openai tgi tgi_request"),
}
# Single names, under the module that they have left.
NAMES = {
    "worker.cli.check.prepare": "worker.cli.prepare.prepare",
    "worker.model.sources.hub.cache_roots": "worker.host.disks.hub_caches",
    "worker.platforms.loading_server.Doorman": "worker.platforms.loading_server.LoadingServer",
    **_into("worker.api.routing", "worker.api.dialects.invocations", "dispatch invoke"),
    **_into("worker.host.disks", "worker.model.cache", "is_writable require_space"),
    **_into("worker.host.hardware", "worker.model.engine_options", "asks_to_compile is_multi_host"),
    **_into("worker.model.vllm_config", "worker.engine", "import_vllm inspect_models_here"),
    **_into("worker.model.vllm_config", "worker.engine", "fill_model_registry registered_names"),
    **_into("worker.model.vllm_config", "worker.engine", "serve_parser"),
}


class Finder:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name in MODULES:
            spec = find_spec(MODULES[name])
        elif any(old.rpartition(".")[0] == name for old in NAMES):
            spec = PathFinder.find_spec(name, path)
        else:
            return None
        assert spec and spec.origin
        forwarded = ModuleSpec(name, _Loader(name, spec.origin), origin=spec.origin)
        forwarded.has_location = True
        return forwarded


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name in MODULES:  # The old path gives the very same module object.
            sys.modules[self.name] = importlib.import_module(MODULES[self.name])
        else:
            super().exec_module(module)
            vars(module)["__getattr__"] = self._moved_name

    def _moved_name(self, name: str) -> Any:
        if not (new := NAMES.get(f"{self.name}.{name}")):
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
        module, _, name = new.rpartition(".")
        return getattr(importlib.import_module(module), name)
