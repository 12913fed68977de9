"""Sets of blocks, as runs along the rows, so that their cost does not follow their area."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

ROW = 1 << 32
"""row * ROW + column orders blocks, and leaves a gap between two rows."""


def ranges(begins: Integers, counts: Integers) -> Integers:
    """All of range(begin, begin + count), one after another."""
    offsets: Integers = np.repeat(begins - (np.cumsum(counts) - counts), counts)
    return offsets + np.arange(len(offsets))


class Runs(NamedTuple):
    """Columns [begin, end) of a row. They are in order, and neither empty nor overlapping."""

    rows: Integers
    begins: Integers
    ends: Integers

    @staticmethod
    def covering(parts: Sequence["Runs"]) -> "Runs":
        """The union of runs that may overlap."""
        rows, begins, ends = (np.concatenate(x) for x in zip(*parts, strict=True))
        begins, ends = np.sort(rows * ROW + begins), np.sort(rows * ROW + ends)
        breaks = np.ones(len(begins) + 1, bool)
        breaks[1:-1] = begins[1:] > ends[:-1]
        begins, ends = begins[breaks[:-1]], ends[breaks[1:]]
        return Runs(begins // ROW, begins % ROW, ends % ROW)

    def size(self) -> int:
        return int((self.ends - self.begins).sum())

    def clipped(self, begins: Integers, ends: Integers) -> "Runs":
        """Each run, within its own pair of limits."""
        begins, ends = np.maximum(self.begins, begins), np.minimum(self.ends, ends)
        kept = begins < ends
        return Runs(self.rows[kept], begins[kept], ends[kept])

    def blocks(self, at_once: int) -> Iterator[tuple[Integers, Integers]]:
        """Their rows and columns, about so many at a time."""
        counts = self.ends - self.begins
        cuts = np.flatnonzero(np.diff(np.cumsum(counts) // at_once)) + 1
        for part in np.split(np.arange(len(counts)), cuts):
            yield np.repeat(self.rows[part], counts[part]), ranges(self.begins[part], counts[part])
