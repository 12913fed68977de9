"""What the serving engines' plug-ins share. It imports neither an engine nor PyTorch."""

import logging
import os
from collections.abc import Collection
from functools import cache
from importlib.metadata import PackageNotFoundError, version

SETTING = "MERGANSER_PLUGINS"
PARTS = ("delta", "norms", "experts", "attention")
# The plug-ins override methods that are no stable interface, so each release is tested by itself.
TESTED = {"vllm": ("0.36.0",), "sglang": ("1.0.1",), "tokenspeed-kernel": ("0.1.4",)}

_LOGGER = logging.getLogger("merganser")


@cache
def say(message: str) -> None:
    """Once in a process. It is a warning, since engines show no lower level of others' loggers."""
    _LOGGER.warning("[merganser] %s", message)


def decline(engine: str, reason: str, part: str = "kernels") -> None:
    say(f"{engine} keeps its own {part}: {reason}")


def selected_parts(distribution: str, offered: Collection[str] = PARTS) -> list[str]:
    """Those that the user asks for, if the installed engine is one that the plug-in knows."""
    asked = {part.strip() for part in os.environ.get(SETTING, "").split(",")} - {""}
    if not asked:
        return []
    if unknown := sorted(asked - {*PARTS}):
        decline(distribution, f"{SETTING}: expected any of {', '.join(PARTS)}, got {unknown[0]!r}")
        return []
    try:
        release = version(distribution).partition("+")[0]
    except PackageNotFoundError:
        release = "an unknown release"
    if release not in TESTED[distribution]:
        tested = " and ".join(TESTED[distribution])
        decline(distribution, f"the plug-in is tested with {tested}, and this is {release}")
        return []
    for part in sorted(asked - {*offered}):
        decline(distribution, "its plug-in has no such part", part)
    return [part for part in offered if part in asked]
