"""One head's mask, as a tree that can say what any block of 128 queries by 128 keys holds.

Nothing here looks at single elements outside partial blocks, but for a mask given by elements.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from merganser.masks._booleans import Booleans

BLOCK = 128
EMPTY, FULL = 0, 1

Integers = NDArray[np.int64]
Bits = NDArray[np.uint8]

# Row n has its first n bits set.
_PREFIXES = np.packbits(np.tri(BLOCK + 1, BLOCK, -1, dtype=bool), axis=-1, bitorder="little")


class Patterns:
    """Numbers the distinct blocks. Each is [128, 16] bytes, with a row of bits for each query."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self.number(np.repeat(_PREFIXES[[0, BLOCK], np.newaxis], BLOCK, axis=1))

    def number(self, blocks: Iterable[Bits]) -> Integers:
        numbers = self._numbers
        return np.array([numbers.setdefault(x.tobytes(), len(numbers)) for x in blocks], np.int64)

    def blocks(self) -> Bits:
        return np.frombuffer(b"".join(self._numbers), np.uint8).reshape(-1, BLOCK, BLOCK // 8)


@dataclass(frozen=True)
class Grid:
    queries: int
    keys: int

    @property
    def query_blocks(self) -> int:
        return -(-self.queries // BLOCK)

    @property
    def key_blocks(self) -> int:
        return -(-self.keys // BLOCK)

    def rows(self, blocks: Integers) -> Integers:
        """[blocks, 128] queries. The last goes on past the edge."""
        rows: Integers = blocks[:, np.newaxis] * BLOCK + np.arange(BLOCK)
        return rows.clip(max=self.queries - 1)


class Shape(Protocol):
    def reach(self, grid: Grid) -> tuple[Integers, Integers]:
        """For each block of queries, a range of key blocks outside which all is empty."""

    def patterns(self, grid: Grid, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        """The number of each block's pattern. `rows` are in rising order."""


class _Interval:
    """Each query sees one run of keys, whose ends do not fall from one query to the next."""

    def seen_from(self, positions: Integers) -> tuple[Integers, Integers]:
        raise NotImplementedError

    def _seen(self, grid: Grid, blocks: Integers) -> tuple[Integers, Integers]:
        return self.seen_from(grid.rows(blocks) + grid.keys - grid.queries)

    def reach(self, grid: Grid) -> tuple[Integers, Integers]:
        begin, end = self._seen(grid, np.arange(grid.query_blocks))
        return begin[:, 0] // BLOCK, -(-end[:, -1] // BLOCK)

    def patterns(self, grid: Grid, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        begin, end = self._seen(grid, np.arange(grid.query_blocks))
        first = columns * BLOCK
        last = np.minimum(first + BLOCK, grid.keys)
        full = (begin[rows, -1] <= first) & (last <= end[rows, 0])
        partial = ~full & (begin[rows, 0] < last) & (first < end[rows, -1])
        low, high = (
            np.clip(x[rows[partial]] - first[partial, np.newaxis], 0, BLOCK) for x in (begin, end)
        )
        numbers = np.where(full, FULL, EMPTY)
        numbers[partial] = known.number(_PREFIXES[high] & ~_PREFIXES[low])
        return numbers


_FAR = 1 << 40


@dataclass(frozen=True)
class Band(_Interval):
    left: int | None
    right: int | None

    def seen_from(self, positions: Integers) -> tuple[Integers, Integers]:
        left, right = (_FAR if x is None else min(x, _FAR) for x in (self.left, self.right))
        return positions - left, positions + right + 1


@dataclass(frozen=True)
class Chunks(_Interval):
    size: int
    offset: int

    def seen_from(self, positions: Integers) -> tuple[Integers, Integers]:
        size = min(self.size, _FAR)
        begin = (positions + self.offset) // size * size
        return begin, begin + size


@dataclass(frozen=True)
class Table:
    """One plane of a Dense mask."""

    booleans: Booleans
    batch: int
    head: int
    block: int

    def _read(self, queries: Integers) -> NDArray[np.bool_]:
        rows = np.minimum(queries // self.block, self.booleans.shape[2] - 1)
        return self.booleans.rows(self.batch, self.head, rows)

    def _columns(self, keys: Integers) -> Integers:
        columns: Integers = np.minimum(keys // self.block, self.booleans.shape[3] - 1)
        return columns

    def reach(self, grid: Grid) -> tuple[Integers, Integers]:
        return np.zeros(grid.query_blocks, np.int64), np.full(grid.query_blocks, grid.key_blocks)

    def patterns(self, grid: Grid, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        numbers = np.empty_like(rows)
        starts = np.searchsorted(rows, np.arange(grid.query_blocks + 1))
        for row in np.flatnonzero(np.diff(starts)):
            part = slice(starts[row], starts[row + 1])
            queries, first = grid.rows(np.array([row]))[0], columns[part] * BLOCK
            if self.block % BLOCK == 0:
                numbers[part] = np.where(self._read(queries[0])[self._columns(first)], FULL, EMPTY)
                continue
            keys = self._columns(first[:, np.newaxis] + np.arange(BLOCK))
            bits = np.packbits(self._read(queries).take(keys, axis=1), axis=-1, bitorder="little")
            numbers[part] = known.number(bits.swapaxes(0, 1))
        return numbers


@dataclass(frozen=True)
class Combination:
    both: bool
    """Whether a query must see a key in both, and not in either."""
    first: Shape
    second: Shape

    def reach(self, grid: Grid) -> tuple[Integers, Integers]:
        begins, ends = zip(self.first.reach(grid), self.second.reach(grid), strict=True)
        if self.both:
            return np.maximum(*begins), np.minimum(*ends)
        return np.minimum(*begins), np.maximum(*ends)

    def patterns(self, grid: Grid, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        neutral, decisive = (FULL, EMPTY) if self.both else (EMPTY, FULL)
        first = self.first.patterns(grid, rows, columns, known)
        second = np.full_like(first, neutral)
        undecided = first != decisive
        second[undecided] = self.second.patterns(grid, rows[undecided], columns[undecided], known)
        numbers = np.where((first == neutral) | (second == decisive), second, first)

        mixed = (first > FULL) & (second > FULL)
        blocks = known.blocks()
        pairs, places = np.unique(first[mixed] * len(blocks) + second[mixed], return_inverse=True)
        combine: Callable[..., Any] = np.bitwise_and if self.both else np.bitwise_or
        combined = combine(blocks[pairs // len(blocks)], blocks[pairs % len(blocks)])
        numbers[mixed] = known.number(combined)[places]
        return numbers
