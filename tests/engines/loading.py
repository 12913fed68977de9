"""Imports the named modules of an engine as they are, and stand-ins for all its others."""

import importlib.metadata
import importlib.util
import os
import sys
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from merganser.integrations._plugins import SETTING, TESTED, say

FOLDERS = [path for path in [os.environ.get("MERGANSER_ENGINES")] if path]


def why_absent(distribution):
    if importlib.util.find_spec("triton") is None:
        return "needs triton"
    found = importlib.metadata.distributions(name=distribution, path=[*FOLDERS, *sys.path])
    release = next((x.version for x in found), None)
    if release is None:
        return f"needs {distribution}, installed or unpacked in $MERGANSER_ENGINES"
    return None if release.partition("+")[0] in TESTED[distribution] else f"it is {release}"


class _Absent(type):
    """Of a class that stands for any name. It can be extended, and a call of it decorates or gives
    something false, so that a probe for a feature finds none."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return absent(name)

    def __call__(cls, *given, **named):
        if "is_stand_in" not in vars(cls):
            return super().__call__(*given, **named)
        if cls.__name__.startswith(("is_", "are_", "has_", "use_")):
            return False
        return given[0] if len(given) == 1 and callable(given[0]) else absent(cls.__name__)

    def __bool__(cls):
        return "is_stand_in" not in vars(cls)

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())


def absent(name):
    def accept_options(cls, **_):
        pass

    return _Absent(name, (), {"is_stand_in": True, "__init_subclass__": accept_options})


class _StandIn(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        module = f"{self.__name__}.{name}"
        if module in _Finder.active.stand_ins or _Finder.active.is_real(module):
            return importlib.import_module(module)
        setattr(self, name, absent(name))
        return getattr(self, name)


class _Finder(MetaPathFinder, Loader):
    active = None

    def __init__(self, packages, real, stand_ins):
        self.packages, self.real, self.stand_ins = packages, real, stand_ins

    def is_real(self, name):
        if not any(fnmatch(name, pattern) for pattern in self.real):
            return False
        return PathFinder.find_spec(name, sys.modules[name.rpartition(".")[0]].__path__) is not None

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in self.packages:
            return None
        if any(fnmatch(name, pattern) for pattern in self.real):
            return PathFinder.find_spec(name, path)
        spec = ModuleSpec(name, self, is_package=True)
        folders = (Path(x, name.rpartition(".")[2]) for x in (sys.path if path is None else path))
        spec.submodule_search_locations = [str(x) for x in folders if x.is_dir()][:1]
        return spec

    def create_module(self, spec):
        return _StandIn(spec.name)

    def exec_module(self, module):
        vars(module).update(self.stand_ins.get(module.__name__, {}))


@contextmanager
def loading(packages, real, stand_ins, plugin, parts="delta"):
    """Modules of `packages` that match no pattern in `real` are stand-ins, which hold what
    `stand_ins` has for them. Nothing of the engine or the plug-in is left behind."""

    import triton

    def is_ours(module):
        return module.partition(".")[0] in packages or module.startswith(plugin)

    finder = _Finder(packages, real, stand_ins)
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if is_ours(name)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(_Finder, "active", finder))
        stack.enter_context(mock.patch.object(sys, "path", [*FOLDERS, *sys.path]))
        stack.enter_context(mock.patch.object(sys, "meta_path", [finder, *sys.meta_path]))
        stack.enter_context(mock.patch.dict(os.environ, {SETTING: parts}))
        stack.enter_context(torch.no_grad())
        if not torch.cuda.is_available():  # Engines ask what card they have.
            driver = mock.Mock(**{"get_current_target.return_value.backend": "cuda"})
            stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
            card = {
                "get_device_name": lambda *_: "NVIDIA",
                "get_device_capability": lambda *_: (9, 0),
            }
            card["device"] = lambda _: ExitStack()
            stack.enter_context(mock.patch.multiple(torch.cuda, **card))
        try:
            yield
        finally:
            say.cache_clear()
            for name in filter(is_ours, list(sys.modules)):
                del sys.modules[name]
            sys.modules.update(hidden)
