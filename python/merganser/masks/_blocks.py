"""From a mask's description to the three arrays of src/attention/common/block_mask.h."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from merganser.masks._booleans import Booleans
from merganser.masks._runs import Integers, Runs, ranges
from merganser.masks._shapes import (
    BLOCK,
    EMPTY,
    FULL,
    Band,
    Chunks,
    Combination,
    Grid,
    Patterns,
    Shape,
)
from merganser.masks._table import Table

CACHED_MASKS = 64
"""How many pairs of a mask and its lengths stay compiled."""

_MOST = 1 << 29
"""Of queries, of keys, of lists and of entries, as in the library."""

# These bound what is held beside the result.
_ROWS_AT_ONCE = 256
_BLOCKS_AT_ONCE = 1 << 16


class CompiledMask(NamedTuple):
    """What `Mask.compile` gives. See docs/masks.md#the-compiled-form."""

    lists: NDArray[np.int32]
    entries: NDArray[np.int32]
    bitmaps: NDArray[np.int32]


class _Kept(NamedTuple):
    """Some blocks that are not empty, row by row, as runs of one pattern."""

    rows: NDArray[np.int32]
    begins: NDArray[np.int32]
    counts: NDArray[np.int32]
    patterns: NDArray[np.int32]


@lru_cache(CACHED_MASKS)
def compiled(description: str, queries: int, keys: int) -> CompiledMask:
    _check_size("queries", queries)
    _check_size("keys", keys)
    tree, grid, known = json.loads(description), Grid(queries, keys), Patterns()
    batches, heads = _planes(tree, grid)
    _check_size("lists", batches * heads * (grid.query_blocks + grid.key_blocks))
    # Equal planes share their entries.
    planes: dict[Shape, list[tuple[int, int]]] = {}
    for batch, head in product(range(batches), range(heads)):
        planes.setdefault(_shape(tree, grid, batch, head), []).append((batch, head))
    most = 0
    for runs in (runs for shape in planes for runs in _candidates(shape, grid)):
        most += runs.size()
        _check_size("blocks that are not empty", most, _MOST // 2)

    kept = {shape: list(_kept_blocks(shape, grid, known)) for shape in planes}
    every = [part for parts in kept.values() for part in parts]
    used = np.unique(np.concatenate([[FULL], *(part.patterns for part in every)]))
    lists = np.empty((batches, heads, grid.query_blocks + grid.key_blocks, 3), np.int32)
    entries = np.empty((2 * sum(int(part.counts.sum()) for part in every), 2), np.int32)
    start = 0
    for shape, parts in kept.items():
        counts = _list_sizes(parts, grid)
        starts = start + np.cumsum(counts) - counts
        for plane in planes[shape]:
            lists[plane][:, 0], lists[plane][:, 1] = starts, counts
        _write_entries(entries, start, starts[grid.query_blocks :], parts, used)
        start += int(counts.sum())
    for side in np.split(lists, [grid.query_blocks], axis=2):
        side[..., 2] = np.argsort(-side[..., 1].ravel(), kind="stable").reshape(side.shape[:3])

    result = CompiledMask(lists, entries, _bitmaps(known, used[1:]))
    for array in result:
        array.flags.writeable = False
    return result


def _check_size(what: str, size: int, most: int = _MOST) -> None:
    if size > most:
        raise ValueError(f"[attention] mask: expected at most {most} {what}, got {size} or more")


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


def _shape(tree: list[Any], grid: Grid, batch: int, head: int) -> Shape:
    kind, *parts = tree
    if kind == "local":
        return Band(grid, *parts)
    if kind == "chunked":
        return Chunks(grid, *parts)
    if kind == "heads":
        return _shape(parts[head % len(parts)], grid, batch, head)
    if kind == "dense":
        booleans = Booleans.named(parts[0])
        return Table(booleans, batch % booleans.shape[0], head % booleans.shape[1], parts[1], grid)
    return Combination(kind == "and", tuple(_shape(part, grid, batch, head) for part in parts))


def _candidates(shape: Shape, grid: Grid) -> Iterator[Runs]:
    """The blocks that may not be empty, a few rows at a time."""
    for first in range(0, grid.query_blocks if grid.keys else 0, _ROWS_AT_ONCE):
        rows = np.arange(first, min(first + _ROWS_AT_ONCE, grid.query_blocks))
        yield shape.narrowed(Runs(rows, np.zeros_like(rows), np.full_like(rows, grid.key_blocks)))


def _kept_blocks(shape: Shape, grid: Grid, known: Patterns) -> Iterator[_Kept]:
    for runs in _candidates(shape, grid):
        for rows, columns in runs.blocks(_BLOCKS_AT_ONCE):
            patterns = shape.patterns(rows, columns, known)
            is_first = np.ones(len(rows), bool)
            is_first[1:] = (np.diff(rows) != 0) | (np.diff(columns) != 1) | (np.diff(patterns) != 0)
            at = np.flatnonzero(is_first)
            fields = [rows[at], columns[at], np.diff(at, append=len(rows)), patterns[at]]
            yield _Kept(*np.stack(fields).astype(np.int32)[:, patterns[at] != EMPTY])


def _list_sizes(parts: list[_Kept], grid: Grid) -> Integers:
    """Of each block of queries, and then of keys."""
    of_queries, steps = (
        np.zeros(grid.query_blocks, np.int64),
        np.zeros(grid.key_blocks + 1, np.int64),
    )
    for rows, begins, counts, _ in parts:
        np.add.at(of_queries, rows, counts)
        np.add.at(steps, begins, 1)
        np.add.at(steps, begins + counts, -1)
    return np.concatenate([of_queries, np.cumsum(steps[:-1])])


def _write_entries(
    entries: NDArray[np.int32], start: int, key_starts: Integers, parts: list[_Kept], used: Integers
) -> None:
    """The queries' from `start` on, and each key block's from its own."""
    free = key_starts.copy()
    for part in parts:
        counts = part.counts.astype(np.int64)
        rows, columns = np.repeat(part.rows, counts), ranges(part.begins.astype(np.int64), counts)
        bitmaps = np.repeat(np.searchsorted(used, part.patterns) - 1, counts)
        entries[start : start + len(rows)].T[:] = columns, bitmaps
        start += len(rows)
        order = np.argsort(columns, kind="stable")
        firsts = np.flatnonzero(np.diff(columns[order], prepend=-1))
        blocks, sizes = columns[order[firsts]], np.diff(firsts, append=len(order))
        places = ranges(free[blocks], sizes)
        entries[places, 0], entries[places, 1] = rows[order], bitmaps[order]
        free[blocks] += sizes


def _bitmaps(known: Patterns, numbers: Integers) -> NDArray[np.int32]:
    both = np.empty((len(numbers), 2, BLOCK, BLOCK // 8), np.uint8)
    for number, (of_queries, of_keys) in zip(numbers, both, strict=True):
        of_queries[:] = known[number]
        transposed = np.unpackbits(of_queries, axis=-1, bitorder="little").T
        of_keys[:] = np.packbits(np.ascontiguousarray(transposed), axis=-1, bitorder="little")
    return both.view(np.int32)
