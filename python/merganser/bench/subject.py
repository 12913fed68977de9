"""What `merganser.benchmark` asks of a framework. `_torch` and `_jax` answer it."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from merganser.bench.rounds import Timer


class Activity(NamedTuple):
    """A kernel, copy or fill on the GPU, from a profiler."""

    start: float
    end: float
    is_marker: bool


class Subject(Protocol):
    """A function with its arguments, which has been called once."""

    device: str
    gpus: int
    first_call_seconds: float

    def restore(self) -> None:
        """Replaces the arguments that a call has used up."""

    def call(self) -> object:
        """Returns once the device has finished."""

    def peak_bytes(self) -> int | None: ...

    def graph_timer(self) -> Timer: ...

    def trace(self, rounds: int) -> Iterable[Activity]:
        """Of so many calls, each from a cold L2 and between two markers."""


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start
