"""`merganser.benchmark`: the cost of any PyTorch or JAX function. It imports neither by itself."""

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

from merganser.bench.rounds import Timer, rounds_for, sample_seconds, spread
from merganser.bench.subject import Activity, Subject, timed

Method = Literal["cupti", "graph", "wall"]


@dataclass(frozen=True)
class Benchmark:
    """What one call of a function costs."""

    device: str
    method: Method
    first_call_seconds: float
    """By the wall clock, with whatever the call had to compile or load."""
    peak_bytes: int | None
    """Allocated beyond the arguments, results included. None for PyTorch on the CPU."""
    seconds: list[float] = field(repr=False)
    """Of each round."""

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread_seconds(self) -> float:
        """The distance between the quartiles."""
        return spread(self.seconds)

    def __str__(self) -> str:
        peak = "" if self.peak_bytes is None else f", peak memory {self.peak_bytes / 1e6:.1f} MB"
        return (
            f"{self.median_seconds * 1e6:.1f} us (spread {self.spread_seconds * 1e6:.1f}) on "
            f"{self.device}, by {self.method} over {len(self.seconds)} rounds; "
            f"first call {self.first_call_seconds * 1e3:.1f} ms{peak}"
        )


def busy_seconds(activities: Iterable[Activity], rounds: int) -> list[float]:
    """For each pair of markers, how long anything ran between them. An overlap counts once."""
    busy: list[float] = []
    markers, counted_to = 0, 0.0
    for start, end, is_marker in sorted(activities):
        if is_marker:
            markers += 1
            busy += [0.0] * (markers % 2)
            counted_to = start
        elif markers % 2 and end > counted_to:
            busy[-1] += end - max(start, counted_to)
            counted_to = end
    if markers != 2 * rounds:
        raise RuntimeError(
            f"[benchmark] CUPTI saw {markers // 2} of {rounds} rounds. It serves one profiler in a "
            "process, so another tool or the other framework may hold it: choose another method"
        )
    return busy


def _subject(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
) -> Subject:
    if sys.modules.get("jax"):
        from merganser.bench import _jax

        if _jax.arrays_in((arguments, keywords)):
            return _jax.Call(function, arguments, keywords)
    if sys.modules.get("torch"):
        from merganser.bench import _torch

        subject = _torch.Call(partial(function, *arguments, **keywords), (arguments, keywords))
        if subject.device:
            return subject
    raise ValueError(
        "[benchmark] cannot tell where the function runs: it must take or return a PyTorch tensor, "
        "or take a JAX array (XLA would fold one that it closes over into a constant)"
    )


def _method(wanted: Method | None, subject: Subject) -> Method:
    if wanted == "wall" or (wanted is None and subject.gpus == 0):
        return "wall"
    if subject.gpus != 1:
        raise NotImplementedError(
            f"[benchmark] method: {wanted or 'cupti'} needs one NVIDIA GPU, got {subject.device}; "
            "choose 'wall'"
        )
    return wanted or "cupti"


def benchmark(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    method: Method | None = None,
    rounds: int | None = None,
    **keywords: Any,
) -> Benchmark:
    """Times `function(*arguments, **keywords)`, which is called many times over.

    A JAX function is compiled with `jax.jit` unless it has been. Its arrays must be arguments.

    Args:
        method: "cupti", the default on a GPU, is the time for which the GPU is busy. "graph", for
            PyTorch, replays a CUDA graph between two events, as `merganser bench` does. Both start
            from a cold L2. "wall", the default elsewhere, includes the host's time.
        rounds: by default 7 to 200, to fill half a second.

    Example:
        >>> result = merganser.benchmark(mg.softmax, torch.randn(4, 8), rounds=3)
        >>> result.method, len(result.seconds)
        ('wall', 3)

    See docs/measuring.md.
    """
    if not callable(function):
        raise TypeError(f"[benchmark] function: expected a callable, got {type(function).__name__}")
    if method not in (None, *get_args(Method)):
        expected = ", ".join(get_args(Method))
        raise ValueError(f"[benchmark] method: expected one of {expected}, got {method!r}")
    if rounds is not None and (type(rounds) is not int or rounds < 1):
        raise ValueError(f"[benchmark] rounds: expected a positive whole number, got {rounds!r}")

    subject = _subject(function, arguments, keywords)
    method = _method(method, subject)
    peak_bytes = subject.peak_bytes()
    subject.restore()
    if method == "cupti":
        rounds = rounds or rounds_for(timed(subject.call)[1])
        seconds = busy_seconds(subject.trace(rounds), rounds)
    else:
        timer = subject.graph_timer() if method == "graph" else Timer(subject.call)
        [seconds] = sample_seconds({method: timer}, rounds, subject.restore).values()
    return Benchmark(subject.device, method, subject.first_call_seconds, peak_bytes, seconds)
