"""What timing needs of no framework: the wall clock, and how often to repeat."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

FLUSH_BYTES = 256 << 20  # five times an H100's L2
LEAST_ROUNDS, _MOST_ROUNDS = 7, 200
_SECONDS_PER_CASE = 0.5


class Timer:
    """Runs one contender on the CPU, by the wall clock."""

    peak_bytes: int | None = None

    def __init__(self, contender: Callable[[], Any]) -> None:
        self._contender = contender
        self.outputs = contender()

    def seconds(self) -> float:
        start = time.perf_counter()
        self.outputs = self._contender()
        return time.perf_counter() - start


def rounds_for(seconds_per_round: float) -> int:
    return min(
        max(int(_SECONDS_PER_CASE / max(seconds_per_round, 1e-9)), LEAST_ROUNDS), _MOST_ROUNDS
    )


def sample_seconds(
    timers: Mapping[str, Timer],
    rounds: int | None = None,
    restore: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Interleaves the timers, so that all meet the same clocks and temperature."""

    def seconds(timer: Timer) -> float:
        restore()
        return timer.seconds()

    one_round = sum(seconds(timer) for timer in timers.values())
    samples = [
        {name: seconds(timer) for name, timer in timers.items()}
        for _ in range(rounds or rounds_for(one_round))
    ]
    return {name: [sample[name] for sample in samples] for name in timers}


def spread(samples: list[float]) -> float:
    """The distance between the quartiles, which a few interrupted rounds do not move."""
    if len(samples) < 2:
        return 0.0
    lower, _, upper = statistics.quantiles(samples, method="inclusive")
    return upper - lower
