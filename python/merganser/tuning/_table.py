"""A table of choices. The library reads its file and applies it: see src/core/tuning.h."""

import json
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from merganser._files import replace_text

ANY_SHAPE = "any"


@dataclass(frozen=True)
class Entry:
    """How calls of one operator and shape class run on one model of card."""

    card: str
    operator: str
    shape: str
    """A shape class, or "any"."""
    choice: Mapping[str, str]
    """The `implementation`, and options such as `tiling`. If empty, the heuristics choose."""
    microseconds: float | None = None
    """None if nothing was timed, as when a call can run in only one way."""
    untuned_microseconds: float | None = None

    @property
    def speedup(self) -> float:
        if not (self.microseconds and self.untuned_microseconds):
            return 1.0
        return self.untuned_microseconds / self.microseconds


class Tuning:
    """Entries that are in force, for the whole process, inside a `with` block.

    `first | second` has the entries of both, and those of `second` where the two overlap.

    Example:
        >>> from merganser.tuning import Entry
        >>> entry = Entry("NVIDIA H100 80GB HBM3", "gemm", "any", {"implementation": "sm80"})
        >>> len(merganser.Tuning([entry]) | merganser.Tuning([entry]))
        1

    See docs/tuning.md.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        if isinstance(entries, str | os.PathLike):
            raise TypeError("[Tuning] expected entries, got a path: use Tuning.load")
        # The terms of a shape class may come in any order.
        self._entries = {(x.card, x.operator, *sorted(x.shape.split())): x for x in entries}
        for choice in (entry.choice for entry in self._entries.values()):
            if not all(isinstance(text, str) for pair in choice.items() for text in pair):
                raise TypeError(f"[Tuning] choice: expected strings, got {dict(choice)}")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises ValueError, naming the cause, unless the file is a tuning file that this release
        reads. Entries that cannot apply here get one warning, and are kept for `save`."""
        from merganser import _native

        Path(path).stat()  # A missing file raises what Python's callers expect.
        records, notes = _native.read_tuning(os.fspath(path))
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return cls(Entry(**record) for record in records)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file in one step, so that no reader ever sees a part of it."""
        replace_text(path, self._text())

    def __iter__(self) -> Iterator[Entry]:
        return (self._entries[key] for key in sorted(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: "Tuning") -> "Tuning":
        return Tuning([*self, *other]) if isinstance(other, Tuning) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return self._entries == other._entries if isinstance(other, Tuning) else NotImplemented

    def __repr__(self) -> str:
        return f"Tuning({list(self)})"

    def __enter__(self) -> Self:
        with _lock:
            text = _apply([*(block.tuning for block in _blocks), self])
            undo = ExitStack()
            undo.enter_context(_own_executables(text))
            _blocks.append(_Block(self, threading.get_ident(), undo))
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            # The blocks of several threads may end in any order.
            thread = threading.get_ident()
            mine = [block for block in _blocks if block.tuning is self]
            block = next((each for each in mine[::-1] if each.thread == thread), mine[-1])
            _blocks.remove(block)
            block.undo.close()
            _apply(block.tuning for block in _blocks)

    def _text(self) -> str:
        """One entry to a line, so that versions of a file compare well."""
        lines = ",".join(f"\n    {json.dumps(_record(entry), allow_nan=False)}" for entry in self)
        header = '  "format": "merganser-tuning",\n  "version": 1'
        return f'{{\n{header},\n  "entries": [{lines}\n  ]\n}}\n'


@dataclass(frozen=True, eq=False)
class _Block:
    """A `with` block that has not ended."""

    tuning: Tuning
    thread: int
    undo: ExitStack


_lock = threading.Lock()
_blocks: list[_Block] = []


def _record(entry: Entry) -> dict[str, Any]:
    return {key: value for key, value in asdict(entry).items() if value is not None}


def _apply(tunings: Iterable[Tuning]) -> str:
    from merganser import _native

    text = Tuning(entry for tuning in tunings for entry in tuning)._text()
    _native.apply_tuning(text)
    return text


@cache
def _jit_key() -> Any:
    return sys.modules["jax"].make_user_context()


def _own_executables(text: str) -> AbstractContextManager[Any]:
    """XLA keeps CUDA graphs inside its executables, and a graph keeps the choices it was made with.
    So a jitted function gets an executable for each set of entries."""
    return _jit_key()(hash(text)) if "merganser.jax" in sys.modules else nullcontext()
