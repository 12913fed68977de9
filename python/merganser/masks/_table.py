"""One plane of a `Dense` mask. A *cell* is one of its booleans."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from merganser.masks._booleans import Booleans
from merganser.masks._runs import ROW, Integers, Runs, ranges
from merganser.masks._shapes import BLOCK, Grid, Patterns


class _Axis:
    """Blocks that lie within one cell are alike, as all are along a broadcast axis. They share a
    *kind*, and work is done once for each."""

    def __init__(self, length: int, cells: int, cell_size: int) -> None:
        self._last_position = length - 1
        self._cell_size = max(length, 1) if cells == 1 else min(cell_size, max(length, 1))
        starts = np.arange(0, length, BLOCK)
        first, last = self._cell(starts), self._cell(starts + BLOCK - 1)
        is_new = np.ones(len(starts), bool)
        is_new[1:] = first[:-1] != last[1:]
        self.kinds: Integers = np.cumsum(is_new) - 1
        """Of each block."""
        self.bounds: Integers = np.append(np.flatnonzero(is_new), len(starts))
        """The first block of each kind, and the end of the last."""
        self.first_cells, self.last_cells = first[is_new], last[is_new]

    def _cell(self, positions: Integers) -> Integers:
        cells: Integers = np.minimum(positions, self._last_position) // self._cell_size
        return cells

    def cells(self, kinds: Integers) -> Integers:
        """[..., 128]"""
        return self._cell(self.bounds[kinds, np.newaxis] * BLOCK + np.arange(BLOCK))


@dataclass(frozen=True)
class Table:
    booleans: Booleans
    batch: int
    head: int
    block: int
    grid: Grid

    @cached_property
    def _queries(self) -> _Axis:
        return _Axis(self.grid.queries, self.booleans.shape[2], self.block)

    @cached_property
    def _keys(self) -> _Axis:
        return _Axis(self.grid.keys, self.booleans.shape[3], self.block)

    def _read(self, kind: int) -> NDArray[np.bool_]:
        """The rows of cells that a kind of query block covers."""
        cells = slice(self._queries.first_cells[kind], self._queries.last_cells[kind] + 1)
        return self.booleans.rows(self.batch, self.head, cells)

    @cached_property
    def _edges(self) -> tuple[Integers, Integers]:
        """The begins and ends of the runs that are not empty, as kind * ROW + key block."""
        keys, edges = self._keys, [np.empty(0, np.int64)]
        for kind in range(len(self._queries.first_cells)):
            before = np.concatenate([[0], np.cumsum(self._read(kind).any(0))])
            kept = before[keys.last_cells + 1] > before[keys.first_cells]
            edges.append(kind * ROW + keys.bounds[np.diff(kept, prepend=False, append=False)])
        both = np.concatenate(edges)
        return both[::2].copy(), both[1::2].copy()

    @property
    def runs_per_row(self) -> float:
        return len(self._edges[0]) / max(len(self._queries.first_cells), 1)

    def narrowed(self, runs: Runs) -> Runs:
        begins, ends = self._edges
        origins = self._queries.kinds[runs.rows] * ROW
        first = np.searchsorted(ends, origins + runs.begins, side="right")
        counts = np.searchsorted(begins, origins + runs.ends) - first
        met = ranges(first, counts)
        repeated = Runs(*(np.repeat(x, counts) for x in runs))
        return repeated.clipped(begins[met] % ROW, ends[met] % ROW)

    @cached_property
    def _of_shared_row(self) -> Integers:
        """Where all queries are alike: the pattern of each kind of key block, or -1 until it is
        needed."""
        return np.full(len(self._keys.first_cells), -1, np.int64)

    def patterns(self, rows: Integers, columns: Integers, known: Patterns) -> Integers:
        rows, columns = self._queries.kinds[rows], self._keys.kinds[columns]
        if len(self._queries.first_cells) == 1:
            shared = self._of_shared_row
            if len(new := np.unique(columns[shared[columns] < 0])):
                shared[new] = self._patterns_in_row(0, new, known)
            return shared[columns]
        numbers: Integers = np.empty_like(rows)
        kinds, starts = np.unique(rows, return_index=True)
        for kind, start, end in zip(kinds, starts, [*starts[1:], len(rows)], strict=False):
            distinct, places = np.unique(columns[start:end], return_inverse=True)
            numbers[start:end] = self._patterns_in_row(kind, distinct, known)[places]
        return numbers

    def _patterns_in_row(self, row: int, columns: Integers, known: Patterns) -> Integers:
        cells, first = self._read(row), self._keys.first_cells[columns]
        numbers: Integers = cells[0, first].astype(np.int64)  # EMPTY or FULL, within one cell
        mixed = (first != self._keys.last_cells[columns]) | (len(cells) > 1)
        booleans = cells.take(self._keys.cells(columns[mixed]), axis=1)
        bits = np.packbits(booleans, axis=-1, bitorder="little").swapaxes(0, 1)
        of_queries = self._queries.cells(np.array(row)) - self._queries.first_cells[row]
        numbers[mixed] = known.number(block[of_queries] for block in bits)
        return numbers
