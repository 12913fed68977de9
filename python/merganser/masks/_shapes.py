"""One head's mask, as a tree that can say what any block of 128 queries by 128 keys holds.

Nothing here looks at single elements outside partial blocks, but for a mask given by elements.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from merganser.masks._runs import Integers, Runs

BLOCK = 128
EMPTY, FULL = 0, 1
_MOST_PATTERNS = 1 << 21

Bits = NDArray[np.uint8]

# Row n has its first n bits set.
_PREFIXES = np.packbits(np.tri(BLOCK + 1, BLOCK, -1, dtype=bool), axis=-1, bitorder="little")


class Patterns:
    """Numbers the distinct blocks. Each is [128, 16] bytes, with a row of bits for each query."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._blocks: list[bytes] = []
        self.number(np.repeat(_PREFIXES[[0, BLOCK], np.newaxis], BLOCK, axis=1))

    def __len__(self) -> int:
        return len(self._blocks)

    def __getitem__(self, number: int) -> Bits:
        return np.frombuffer(self._blocks[number], np.uint8).reshape(BLOCK, BLOCK // 8)

    def number(self, blocks: Iterable[Bits]) -> Integers:
        return np.array([self._number(x.tobytes()) for x in blocks], np.int64)

    def _number(self, block: bytes) -> int:
        if block not in self._numbers:
            if len(self) == _MOST_PATTERNS:
                raise ValueError(
                    f"[attention] mask: expected at most {_MOST_PATTERNS} distinct partial blocks"
                )
            self._numbers[block] = len(self)
            self._blocks.append(block)
        return self._numbers[block]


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

    def positions(self, blocks: Integers, within: Integers | int) -> Integers:
        """The own keys of queries of these blocks. The last query goes on past the edge."""
        queries: Integers = np.minimum(blocks * BLOCK + within, self.queries - 1)
        return queries + self.keys - self.queries


class Shape(Protocol):
    @property
    def runs_per_row(self) -> float:
        """About into how many `narrowed` cuts a whole row."""

    def narrowed(self, runs: Runs) -> Runs:
        """Those of the blocks that may not be empty."""

    def patterns(self, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        """The number of each block's pattern. `rows` are in rising order."""


@dataclass(frozen=True)
class _Interval:
    """Each query sees one run of keys, whose ends do not fall from one query to the next."""

    grid: Grid

    @property
    def runs_per_row(self) -> float:
        return 1

    def seen_from(self, positions: Integers) -> tuple[Integers, Integers]:
        raise NotImplementedError

    def _seen(self, blocks: Integers, within: Integers | int) -> tuple[Integers, Integers]:
        return self.seen_from(self.grid.positions(blocks, within))

    def narrowed(self, runs: Runs) -> Runs:
        (begin, _), (_, end) = self._seen(runs.rows, 0), self._seen(runs.rows, BLOCK - 1)
        return runs.clipped(begin // BLOCK, -(-end // BLOCK))

    def patterns(self, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        (begin, early_end), (late_begin, end) = self._seen(rows, 0), self._seen(rows, BLOCK - 1)
        first = columns * BLOCK
        last = np.minimum(first + BLOCK, self.grid.keys)
        full = (late_begin <= first) & (last <= early_end)
        partial = ~full & (begin < last) & (first < end)
        low, high = (
            np.clip(x - first[partial, np.newaxis], 0, BLOCK)
            for x in self._seen(rows[partial, np.newaxis], np.arange(BLOCK))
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
class Combination:
    in_all: bool
    """Whether a query must see a key in all of the parts, and not in any."""
    parts: tuple[Shape, ...]

    @property
    def runs_per_row(self) -> float:
        counts = [part.runs_per_row for part in self.parts]
        return min(counts) if self.in_all else sum(counts)

    def narrowed(self, runs: Runs) -> Runs:
        if not self.in_all:
            return Runs.covering([part.narrowed(runs) for part in self.parts])
        # The scattered parts go last, and so look only at what the others have left.
        for part in sorted(self.parts, key=lambda part: part.runs_per_row):
            runs = part.narrowed(runs)
        return runs

    def patterns(self, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        neutral, decisive = (FULL, EMPTY) if self.in_all else (EMPTY, FULL)
        combine = np.bitwise_and if self.in_all else np.bitwise_or
        numbers = np.full_like(rows, neutral)
        for part in self.parts:
            undecided = numbers != decisive
            first = numbers[undecided]
            second = part.patterns(rows[undecided], columns[undecided], known)
            joined = np.where((first == neutral) | (second == decisive), second, first)
            mixed, count = (first > FULL) & (second > FULL), len(known)
            pairs, places = np.unique(first[mixed] * count + second[mixed], return_inverse=True)
            blocks = (combine(known[pair // count], known[pair % count]) for pair in pairs)
            joined[mixed] = known.number(blocks)[places]
            numbers[undecided] = joined
        return numbers
