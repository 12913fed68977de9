"""Times PyTorch contenders against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache

import torch

from merganser.bench.case import Contender
from merganser.bench.rounds import FLUSH_BYTES, LEAST_ROUNDS, Timer, sample_seconds

_CLEARED_BYTES_PER_SECOND = 100e9  # on the low side


def release_cached_memory() -> None:
    """A capture would do this anyway. The card then clears that memory in the background, which
    takes a sixth of its bandwidth from whatever is timed too soon."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / _CLEARED_BYTES_PER_SECOND)


class GraphTimer(Timer):
    """Replays one contender as a CUDA graph, from a cold L2, between two events."""

    def __init__(self, contender: Contender) -> None:
        super().__init__(contender)  # Peers compile and tune here, outside the capture.
        release_cached_memory()
        self._graph = torch.cuda.CUDAGraph()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(self._graph):
            self.outputs = contender()
        self.peak_bytes = torch.cuda.max_memory_allocated() - before
        self._flush = torch.ones(FLUSH_BYTES // 4, device="cuda")

    def seconds(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # A read, which leaves no dirty lines for the contender to write back.
        self._flush.sum()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def make_timer(contender: Contender, device: torch.device) -> Timer:
    return GraphTimer(contender) if device.type == "cuda" else Timer(contender)


def median_seconds(
    timers: Mapping[str, Timer],
    rounds: int | None = None,
    restore: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    samples = sample_seconds(timers, rounds, restore)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second at which the device reads its memory."""
    data = torch.ones((2 << 30 if device.type == "cuda" else FLUSH_BYTES) // 4, device=device)
    timer = make_timer(lambda: (data.sum(),), device)
    return data.nbytes / median_seconds({"read": timer}, LEAST_ROUNDS)["read"]


@cache
def product_rate(device: torch.device) -> float:
    """FLOP/s of PyTorch's own product, at a size that is over before the card must slow down."""
    size, dtype = (4096, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    a = torch.randn(size, size, device=device, dtype=dtype)
    timer = make_timer(lambda: (a @ a.T,), device)
    return 2 * size**3 / median_seconds({"product": timer}, LEAST_ROUNDS)["product"]
