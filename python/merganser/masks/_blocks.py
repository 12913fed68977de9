"""From a mask's description to the three arrays of src/attention/block_mask.h."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from merganser.masks._booleans import Booleans
from merganser.masks._shapes import (
    EMPTY,
    FULL,
    Band,
    Bits,
    Chunks,
    Combination,
    Grid,
    Integers,
    Patterns,
    Shape,
    Table,
)

CACHED_MASKS = 64
"""How many pairs of a mask and its lengths stay compiled."""

_BLOCKS_AT_ONCE = 1 << 22


class CompiledMask(NamedTuple):
    lists: NDArray[np.int32]
    entries: NDArray[np.int32]
    bitmaps: NDArray[np.int32]


class _Kept(NamedTuple):
    """The blocks of one plane that are not empty, row by row."""

    rows: Integers
    columns: Integers
    patterns: Integers


@lru_cache(CACHED_MASKS)
def compiled(description: str, queries: int, keys: int) -> CompiledMask:
    tree, grid, known = json.loads(description), Grid(queries, keys), Patterns()
    batches, heads = _planes(tree, grid)
    planes = [_shape(tree, *plane) for plane in product(range(batches), range(heads))]
    kept = {shape: _kept_blocks(shape, grid, known) for shape in dict.fromkeys(planes)}
    used = np.unique(np.concatenate([[FULL], *(x.patterns for x in kept.values())]))

    # Equal planes share their entries.
    lists = {shape: np.empty((grid.query_blocks + grid.key_blocks, 3), np.int32) for shape in kept}
    sides = (slice(0, grid.query_blocks), slice(grid.query_blocks, None))
    entries, start = [np.empty((0, 2), np.int32)], 0
    for shape, (rows, columns, patterns) in kept.items():
        bitmaps = np.searchsorted(used, patterns) - 1
        for side, own, theirs in zip(sides, (rows, columns), (columns, rows), strict=True):
            counts = np.bincount(own, minlength=len(lists[shape][side]))
            lists[shape][side, 0] = start + np.cumsum(counts) - counts
            lists[shape][side, 1] = counts
            order = np.argsort(own, kind="stable")
            entries.append(np.stack([theirs[order], bitmaps[order]], axis=1, dtype=np.int32))
            start += len(order)

    all_lists = np.empty((batches, heads, grid.query_blocks + grid.key_blocks, 3), np.int32)
    for plane, shape in zip(np.ndindex(batches, heads), planes, strict=True):
        all_lists[plane] = lists[shape]
    for side in sides:
        sizes = all_lists[:, :, side, 1]
        all_lists[:, :, side, 2] = np.argsort(-sizes.ravel(), kind="stable").reshape(sizes.shape)

    result = CompiledMask(all_lists, np.concatenate(entries), _bitmaps(known.blocks()[used[1:]]))
    for array in result:
        array.flags.writeable = False
    return result


def _planes(tree: list[Any], grid: Grid) -> tuple[int, ...]:
    """The batches and heads that the mask tells apart."""
    kind, *parts = tree
    sizes: list[tuple[int, ...]] = [(1, len(parts) if kind == "heads" else 1)]
    if kind in ("and", "or", "heads"):
        sizes += [_planes(part, grid) for part in parts]
    elif kind == "dense":
        *planes, rows, columns = Booleans.named(parts[0]).shape
        wanted = [-(-length // parts[1]) for length in (grid.queries, grid.keys)]
        if rows not in (1, wanted[0]) or columns not in (1, wanted[1]):
            raise ValueError(
                f"[attention] mask: expected booleans that broadcast to {wanted}, got "
                f"{[rows, columns]}"
            )
        sizes.append(tuple(planes))
    try:
        return np.broadcast_shapes(*sizes)
    except ValueError:
        raise ValueError(
            f"[attention] mask: expected parts with the same batches and heads, got {sizes}"
        ) from None


def _shape(tree: list[Any], batch: int, head: int) -> Shape:
    kind, *parts = tree
    if kind == "local":
        return Band(*parts)
    if kind == "chunked":
        return Chunks(*parts)
    if kind == "heads":
        return _shape(parts[head % len(parts)], batch, head)
    if kind == "dense":
        booleans = Booleans.named(parts[0])
        return Table(booleans, batch % booleans.shape[0], head % booleans.shape[1], parts[1])
    return Combination(kind == "and", *(_shape(part, batch, head) for part in parts))


def _candidates(shape: Shape, grid: Grid) -> Iterator[tuple[Integers, Integers]]:
    """The rows and columns of the blocks within reach, a few million at a time."""
    begin, end = (np.clip(x, 0, grid.key_blocks) for x in shape.reach(grid))
    counts = np.maximum(end - begin, 0)
    for rows in np.array_split(np.arange(grid.query_blocks), 1 + counts.sum() // _BLOCKS_AT_ONCE):
        sizes = counts[rows]
        offsets = np.repeat(begin[rows] - (np.cumsum(sizes) - sizes), sizes)
        yield np.repeat(rows, sizes), offsets + np.arange(len(offsets))


def _kept_blocks(shape: Shape, grid: Grid, known: Patterns) -> _Kept:
    parts = []
    for rows, columns in _candidates(shape, grid):
        patterns = shape.patterns(grid, rows, columns, known)
        parts.append(np.stack([rows, columns, patterns])[:, patterns != EMPTY])
    return _Kept(*np.concatenate(parts, axis=1))


def _bitmaps(blocks: Bits) -> NDArray[np.int32]:
    both = np.stack([blocks, blocks], axis=1)
    for of_queries, of_keys in both:
        transposed = np.unpackbits(of_queries, axis=-1, bitorder="little").T
        of_keys[:] = np.packbits(np.ascontiguousarray(transposed), axis=-1, bitorder="little")
    return both.view(np.int32)
