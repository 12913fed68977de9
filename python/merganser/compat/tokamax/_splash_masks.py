"""The masks of Tokamax's splash attention. Unlike Merganser's, they have a shape, and their first
query lies at key `offset`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from merganser import masks


class Mask:
    def __and__(self, other: "Mask") -> "Mask":
        return LogicalAnd(self, other)

    def __or__(self, other: "Mask") -> "Mask":
        return LogicalOr(self, other)


@dataclass(frozen=True)
class LogicalAnd(Mask):
    left: Mask
    right: Mask


@dataclass(frozen=True)
class LogicalOr(Mask):
    left: Mask
    right: Mask


@dataclass(frozen=True)
class CausalMask(Mask):
    shape: tuple[int, int]
    offset: int = 0
    shard_count: int = 1


@dataclass(frozen=True)
class LocalMask(Mask):
    shape: tuple[int, int]
    window_size: tuple[int | None, int | None]
    offset: int
    shard_count: int = 1


@dataclass(frozen=True)
class ChunkedCausalMask(Mask):
    shape: tuple[int, int]
    chunk_size: int
    shard_count: int = 1


@dataclass(frozen=True)
class FullMask(Mask):
    _shape: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape


@dataclass(frozen=True, eq=False)
class NumpyMask(Mask):
    array: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


def translated(mask: Any, queries: int, keys: int) -> masks.Mask:
    """It goes by the class's name, so that Tokamax's own objects serve without importing it."""
    kind = type(mask).__name__
    if kind in ("LogicalAnd", "LogicalOr"):
        left, right = (translated(part, queries, keys) for part in (mask.left, mask.right))
        return left & right if kind == "LogicalAnd" else left | right
    if not hasattr(mask, "shape"):
        raise TypeError(f"mask: expected booleans or a splash mask, got {kind}")
    if tuple(mask.shape) != (queries, keys):
        raise ValueError(f"mask: expected shape {[queries, keys]}, got {list(mask.shape)}")

    offset = getattr(mask, "offset", 0) + queries - keys
    # Tokamax's computed masks may have their queries reordered.
    in_order = np.array_equal(getattr(mask, "q_sequence", range(queries)), range(queries))
    match kind:
        case "FullMask":
            return masks.Local(None, None)
        case "CausalMask" if in_order:
            return masks.Causal(offset=offset)
        case "LocalMask" if in_order:
            return masks.Local(*mask.window_size, offset=offset)
        case "ChunkedCausalMask" if in_order:
            return masks.Causal(offset=offset) & masks.Chunked(mask.chunk_size, offset=offset)
    return masks.Dense(mask.array if kind == "NumpyMask" else mask[:, :])
