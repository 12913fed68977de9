"""Checks the CPU tier against float64, and the GPU's variants against the CPU tier."""

import importlib
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from merganser import install_prefix

_PATIENCE_SECONDS = 30


@cache
def suite(module: str = "") -> Any:
    """A module of tests/cases, which the wheel holds a copy of."""
    folder = str(install_prefix() / "share" / "selftest")
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(f"cases.{module}".rstrip("."))
    finally:
        sys.path.remove(folder)


@dataclass
class Tally:
    """Of one variant of one operator."""

    planned: int
    passed: int = 0
    refused: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """By the sample's name."""

    @property
    def finished(self) -> bool:
        return self.passed + self.refused + len(self.failures) == self.planned


class DeviceLost(Exception):
    """After a kernel has faulted or hung, the process can use its GPU no more."""


class _OutsideLimits(Exception):
    """The variant refused a sample that says it must."""


def _launch_and_wait(call: Any) -> None:
    call.launch()
    if call.device == "cpu":
        return
    # A wait inside the driver could be neither timed out nor interrupted.
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not torch.cuda.current_stream().query():
        if time.monotonic() > deadline:
            raise RuntimeError(f"it did not finish in {_PATIENCE_SECONDS} seconds")


def _results(record: Any, sample: Any, variant: str, *, twice: bool) -> tuple[Any, list[float]]:
    """In the form that all variants share, and the tolerance of each against float64."""
    call = suite("direct").call_on(record, sample, variant)
    if call is None:
        raise _OutsideLimits
    launch = partial(_launch_and_wait, call)
    outputs = call.run(launch)
    if twice:
        suite("record").assert_same_bits(call.run(launch), outputs)
    names = record.operator.results(call.arguments)
    comparable = record.comparable(dict(zip(names, outputs, strict=True)))
    return comparable, record.tolerances(sample.tolerance, names)


def _count(tally: Tally, sample: Any, check: Callable[[], None]) -> None:
    try:
        check()
        tally.passed += 1
    except _OutsideLimits:
        tally.refused += 1
    except (AssertionError, NotImplementedError) as error:
        tally.failures[sample.name] = str(error)
    except RuntimeError as error:
        tally.failures[sample.name] = str(error).partition("\n")[0]
        raise DeviceLost from error


def check_cpu(record: Any, sample: Any, tally: Tally) -> None:
    def check() -> None:
        got, tolerances = _results(record, sample, "cpu", twice=True)
        suite("record").assert_close(got, record.reference(**sample.make()), tolerances)

    _count(tally, sample, check)


def check_variants(record: Any, sample: Any, tallies: dict[str, Tally]) -> None:
    # Inputs are slow to make. A GPU gets a copy of them, but the CPU would update them.
    shared = replace(sample, make=cache(sample.make))
    own = sample if record.operator.updated else shared
    on_cpu = cache(lambda: _results(record, own, "cpu", twice=False)[0])

    def check(variant: str) -> None:
        got, tolerances = _results(record, shared, variant, twice=True)
        # Each of the two may be that far from the exact result.
        suite("record").assert_close(got, on_cpu(), [2 * each for each in tolerances])

    for variant, tally in tallies.items():
        _count(tally, sample, partial(check, variant))


def spread(samples: Sequence[Any], most: int) -> list[Any]:
    """At most so many, from all over the list."""
    count = min(most, len(samples))
    return [samples[i * len(samples) // count] for i in range(count)]
