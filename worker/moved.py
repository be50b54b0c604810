"""Forward the module paths and names of earlier releases to where they are now.

moved.txt lists each old path or name with its new one. Importing an old module path gives the same
module object as importing the new path. Code that only old callers need is in `worker.legacy`,
which is imported when one of them asks for it.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
_ROWS = [[f"worker.{path}" for path in line.split()] for line in _LINES if line[:1].isalpha()]
MODULES = {old: new for old, new in _ROWS if ":" not in old}
NAMES = {old: new for old, new in _ROWS if ":" in old}
_WITH_OLD_NAMES = {old.partition(":")[0] for old in NAMES}


class Finder:
    """An import hook for modules that have moved, and for modules from which a name has moved."""

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name not in MODULES and name not in _WITH_OLD_NAMES:
            return None
        # "-" in moved.txt marks a package that no longer exists. Python must import a package
        # before its modules, so supply an empty one.
        if MODULES.get(name) == "worker.-":
            return ModuleSpec(name, _Loader(name, ""), is_package=True)
        spec = find_spec(MODULES[name]) if name in MODULES else PathFinder.find_spec(name, path)
        assert spec and spec.origin
        forwarded = ModuleSpec(name, _Loader(name, spec.origin), origin=spec.origin)
        forwarded.has_location = True
        return forwarded


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.path and self.name in MODULES:
            sys.modules[self.name] = importlib.import_module(MODULES[self.name])
            return
        if self.path:
            super().exec_module(module)
        vars(module)["__getattr__"] = self._old_name
        for old, new in NAMES.items():
            place, _, name = old.partition(":")
            if place == self.name and "." in name:  # A method that was renamed within its class.
                owner = vars(module)[name.partition(".")[0]]
                setattr(owner, name.partition(".")[2], vars(owner)[new.rpartition(".")[2]])

    def _old_name(self, name: str) -> Any:
        if not (new := NAMES.get(f"{self.name}:{name}")):
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
        return pkgutil.resolve_name(new)
