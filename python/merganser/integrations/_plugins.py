"""What the serving engines' plug-ins share. It imports neither an engine nor PyTorch."""

import logging
import os
from functools import cache
from importlib.metadata import PackageNotFoundError, version

SETTING = "MERGANSER_PLUGINS"
PARTS = ("delta",)
# The plug-ins override methods that are no stable interface, so each release is tested by itself.
TESTED = {"vllm": ("0.36.0",), "sglang": ("1.0.1",), "tokenspeed-kernel": ("0.1.4",)}

_LOGGER = logging.getLogger("merganser")


@cache
def say(message: str) -> None:
    """Once in a process. It is a warning, since engines show no lower level of others' loggers."""
    _LOGGER.warning("[merganser] %s", message)


def decline(engine: str, reason: str) -> None:
    say(f"{engine} keeps its own kernels: {reason}")


def is_selected(distribution: str) -> bool:
    """Whether the user asks for the plug-in, and the installed engine is one that it knows."""
    asked = {part.strip() for part in os.environ.get(SETTING, "").split(",")} - {""}
    if not asked:
        return False
    if unknown := sorted(asked - {*PARTS}):
        decline(distribution, f"{SETTING}: expected {' or '.join(PARTS)}, got {unknown[0]!r}")
        return False
    try:
        release = version(distribution).partition("+")[0]
    except PackageNotFoundError:
        release = "an unknown release"
    if release not in TESTED[distribution]:
        tested = " and ".join(TESTED[distribution])
        decline(distribution, f"the plug-in is tested with {tested}, and this is {release}")
        return False
    return True
