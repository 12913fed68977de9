"""Every operator in plain XLA, for platforms that the library does not run on.

A lowering takes an operator's checked arguments by name, and returns its results by name in any
dtype. It may return more than a call wants, and gives None for what only the library's own backward
pass would read.
"""

import importlib
import pkgutil

from merganser.jax._xla._pieces import Lowering

# A module of this package adds operators by having a table of this name.
LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
    for name, lowering in importlib.import_module(f"{__name__}.{module.name}").LOWERINGS.items()
}
