"""`torch.compiler.disable`, with types."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(reason: str) -> Callable[[_Function], _Function]:
    """The reason is what `torch.compile(fullgraph=True)` reports."""
    return cast(Callable[[_Function], _Function], torch.compiler.disable(reason=reason))
