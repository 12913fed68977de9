"""Makes `import quack.rmsnorm` give `merganser.compat.quack.rmsnorm`, and so on."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_ADAPTERS = "merganser.compat"


def _library_of(module: str) -> str:
    return module.partition(".")[0]


class _Aliases(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.libraries: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if _library_of(name) not in self.libraries:
            return None
        adapter = importlib.util.find_spec(f"{_ADAPTERS}.{name}")
        if adapter is None:
            return None
        is_package = adapter.submodule_search_locations is not None
        return ModuleSpec(name, self, origin=adapter.origin, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        # An import gives what it finds here afterwards, so both names lead to one module.
        sys.modules[module.__name__] = importlib.import_module(f"{_ADAPTERS}.{module.__name__}")


_ALIASES = _Aliases()


def _check_names(function: str, libraries: Sequence[str]) -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    known = [module.name for module in modules if not module.name.startswith("_")]
    for name in libraries or [""]:
        if name not in known:
            got = repr(name) if libraries else "none"
            raise ValueError(f"[{function}] expected names among {', '.join(known)}, got {got}")


def install(*libraries: str) -> None:
    """From now on, importing one of these libraries gives its adapter, even if it is installed.

    Call it before the code that imports them. An adapter is loaded only when it is imported, and
    what it lacks of a library is then missing too.

    Args:
        libraries: import names, such as "quack", "fla", "tokamax" or "tokenspeed_cutedsl_kda".
    """
    _check_names("install", libraries)
    for name in libraries:
        if name not in _ALIASES.libraries and sys.modules.get(name) is not None:
            raise RuntimeError(
                f"[install] {name}: it is already imported, and whatever holds its functions would "
                "keep them; call install before the first import"
            )
    _ALIASES.libraries.update(libraries)
    if _ALIASES in sys.meta_path:
        sys.meta_path.remove(_ALIASES)
    sys.meta_path.insert(0, _ALIASES)


def uninstall(*libraries: str) -> None:
    """Undoes `install` for later imports. Code that has imported an adapter keeps it."""
    _check_names("uninstall", libraries)
    removed = _ALIASES.libraries.intersection(libraries)
    _ALIASES.libraries -= removed
    for module in [module for module in sys.modules if _library_of(module) in removed]:
        del sys.modules[module]
    if not _ALIASES.libraries and _ALIASES in sys.meta_path:
        sys.meta_path.remove(_ALIASES)
