"""A PyTorch function, as `merganser.benchmark` sees it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.profiler import profile
from torch.utils._pytree import tree_leaves

from merganser.bench import timing
from merganser.bench.rounds import FLUSH_BYTES, Timer
from merganser.bench.subject import Activity, timed

_MARKER = "spin_kernel"  # what torch.cuda._sleep launches


def _devices_in(tree: Any) -> set[torch.device]:
    leaves = tree_leaves(tree)
    leaves += [x for leaf in leaves if isinstance(leaf, torch.nn.Module) for x in leaf.parameters()]
    return {x.device for x in leaves if isinstance(x, torch.Tensor)}


class Call:
    def __init__(self, function: Callable[[], Any], arguments: Any) -> None:
        self._function = function
        self._devices = _devices_in(arguments)
        self._wait()
        # A function that closes over its tensors shows its device only in its results.
        results, self.first_call_seconds = timed(self.call)
        self._devices |= _devices_in(results)
        self._gpus = [device for device in self._devices if device.type == "cuda"]
        self.gpus = len(self._gpus)
        self.device = ", ".join(sorted(map(str, self._gpus or self._devices)))

    def _wait(self) -> None:
        if torch.cuda.is_initialized():
            for gpu in {None, *(device for device in self._devices if device.type == "cuda")}:
                torch.cuda.synchronize(gpu)

    def restore(self) -> None:
        """PyTorch uses no argument up."""

    def call(self) -> object:
        results = self._function()
        self._wait()
        return results

    def peak_bytes(self) -> int | None:
        before = sum(map(torch.cuda.memory_allocated, self._gpus))
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        if not self._gpus:
            return None
        self.call()
        return sum(map(torch.cuda.max_memory_allocated, self._gpus)) - before

    def graph_timer(self) -> Timer:
        return _OnDevice(self._function, self._gpus[0])

    def trace(self, rounds: int) -> Iterable[Activity]:
        with torch.cuda.device(self._gpus[0]):
            flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
            # torch.profiler's wrapper of this would first import the compiler, which takes seconds.
            with profile(use_device="cuda", use_cpu=False, use_kineto=True) as profiler:
                for _ in range(rounds):
                    flush.sum()
                    torch.cuda._sleep(1)
                    self._wait()  # The function may use other streams.
                    self.call()
                    torch.cuda._sleep(1)
                self._wait()
            return [
                Activity(x.time_range.start / 1e6, x.time_range.end / 1e6, _MARKER in x.name)
                for x in profiler.function_events
                if x.device_type.name == "CUDA" and not x.is_user_annotation
            ]


class _OnDevice(timing.GraphTimer):
    """For a GPU that need not be the current one."""

    def __init__(self, function: Callable[[], Any], gpu: torch.device) -> None:
        self._gpu = gpu
        with torch.cuda.device(gpu):
            super().__init__(function)

    def seconds(self) -> float:
        with torch.cuda.device(self._gpu):
            return super().seconds()
