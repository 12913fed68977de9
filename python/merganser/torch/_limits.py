"""Refuses a call before much memory is allocated for it.

The library checks every call, but only once its copies and outputs exist. An expanded input takes
no memory, so a call past a limit could run out of it first. So a large call gets a check of its
own, when its plan is made.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

LARGE = 1 << 26
"""In elements, or for a workspace in bytes."""


@dataclass(frozen=True)
class Deferred:
    """A contiguous copy of a tensor, to be made once the call that needs it has been checked."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    make: Callable[[], torch.Tensor]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Any) -> "Deferred":
        shape = torch.empty(self.shape, device="meta")[index].shape
        return Deferred(tuple(shape), self.dtype, self.device, lambda: self.make()[index])


def is_costly_to_copy(array: Any) -> bool:
    """Whether a copy would be large, though the array itself is not."""
    if is_dynamo_compiling() or type(array) not in PLAIN_TENSORS:
        return isinstance(array, Deferred)
    return bool(array.numel() > LARGE and 0 in array.stride())


def axes_merge(tensor: torch.Tensor, end: int) -> bool:
    """Whether those before `end` have a view as one."""
    axes = [axis for axis in zip(tensor.shape[:end], tensor.stride(), strict=False) if axis[0] != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


def reshaped(array: torch.Tensor | Deferred, shape: tuple[int, ...]) -> torch.Tensor | Deferred:
    """A view if there is one."""
    if isinstance(array, Deferred):
        return Deferred(shape, array.dtype, array.device, lambda: array.make().reshape(shape))
    try:
        return array.view(shape)
    except RuntimeError:
        return Deferred(shape, array.dtype, array.device, lambda: array.reshape(shape))


def cast(array: torch.Tensor | Deferred, dtype: torch.dtype) -> Deferred:
    return Deferred(tuple(array.shape), dtype, array.device, lambda: made(array).to(dtype))


def made(value: Any) -> Any:
    return value.make() if isinstance(value, Deferred) else value
