"""Chooses the checks, runs them, reports, and enables opt-in variants."""

import argparse
import fnmatch
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from merganser import _native
from merganser._console import printable
from merganser._progress import progress
from merganser.bench.command import _device
from merganser.selftest import checks, report
from merganser.selftest.checks import Tally
from merganser.tuning import Entry, Tuning
from merganser.tuning._table import ANY_SHAPE
from merganser.tuning.command import to_add_to

# Of each operator, when there is a GPU to check too. The references are slow.
_FLOAT64_SAMPLES = 3

Step = tuple[str, Callable[[], None]]


def _chosen_device(name: str | None) -> _native.Device:
    devices = _native.devices()
    if name != "cpu" and len(devices) > 1 and not torch.cuda.is_available():
        raise ValueError(
            f"this PyTorch cannot use the {devices[1].name}: install one with CUDA, or pass "
            "--device cpu"
        )
    if _device(name).type == "cpu" or (name is None and len(devices) == 1):
        return devices[0]
    if len(devices) == 1:
        raise ValueError("--device: this build of Merganser cannot use a GPU")
    return devices[1 + torch.cuda.current_device()]


def _records(patterns: Sequence[str]) -> list[Any]:
    records = {record.name: record for record in checks.suite().RECORDS}
    names: list[str] = []
    for pattern in patterns or ["*"]:
        if not (matching := fnmatch.filter(records, pattern)):
            raise ValueError(f"operator {pattern!r}: expected one of {', '.join(sorted(records))}")
        names += matching
    return [records[name] for name in dict.fromkeys(names)]


def _is_opt_in(operator: str, variant: str) -> bool:
    return f"{operator}.{variant}" in _native.OPT_IN


def _plan(records: Sequence[Any], device: _native.Device) -> tuple[list[Step], report.Tallies]:
    """Opt-in variants come last, since a fault in one would end the checks of the others."""
    steps: dict[bool, list[Step]] = {False: [], True: []}
    tallies: report.Tallies = {}
    for record in records:
        samples = record.samples
        exact = [sample for sample in samples if sample.small]
        if device.device != "cpu":
            exact = checks.spread(exact, _FLOAT64_SAMPLES)
        row = tallies[record.name] = {"cpu": Tally(len(exact))}
        steps[False] += [
            (record.name, partial(checks.check_cpu, record, s, row["cpu"])) for s in exact
        ]
        usable = [
            variant
            for variant in _native.VARIANTS[record.name]
            if variant != "cpu" and f"{record.name}.{variant}" not in device.refusals
        ]
        for opt_in, queue in steps.items():
            own = {v: Tally(len(samples)) for v in usable if _is_opt_in(record.name, v) == opt_in}
            row |= own
            queue += [
                (record.name, partial(checks.check_variants, record, sample, own))
                for sample in (samples if own else ())
            ]
    return steps[False] + steps[True], tallies


def _enable(tallies: report.Tallies, card: str, path: Path) -> str:
    """Operators share kernels, so a variant that fails in one of them is enabled in none."""
    tried = [
        (operator, variant, tally)
        for operator, row in tallies.items()
        for variant, tally in row.items()
        if _is_opt_in(operator, variant)
    ]
    if not tried:
        return f"No opt-in variant runs on {card}, so {path} is not written."
    unsound = {variant for _, variant, tally in tried if tally.failures or not tally.finished}
    kept = [
        entry
        for entry in to_add_to(path, "--enable")
        if entry.card != card or entry.choice.get("implementation") not in unsound
    ]
    new = [
        Entry(card, operator, ANY_SHAPE, {"implementation": variant})
        for operator, variant, tally in tried
        if tally.passed and variant not in unsound
    ]
    Tuning([*kept, *new]).save(path)
    if not new:
        return f"No opt-in variant passed, so {path} enables none."
    names = ", ".join(f"{entry.operator}.{entry.choice['implementation']}" for entry in new)
    return f"To enable {names}, set MERGANSER_TUNING={shlex.quote(str(path))}"


def run(options: argparse.Namespace) -> int:
    """Returns 1 unless every check ran and none failed."""
    if sys.flags.optimize:
        raise ValueError("selftest judges with assertions, so it cannot run under python -O")
    records = _records(options.operators)
    if options.device != "cpu" and _native.driver_problem():
        print(report.without_driver())
        return 1
    device = _chosen_device(options.device)
    if options.enable:
        to_add_to(options.enable, "--enable")
    steps, tallies = _plan(records, device)
    start = time.monotonic()
    # The report says how far it came.
    with suppress(checks.DeviceLost, KeyboardInterrupt), progress(len(steps)) as begin:
        for name, step in steps:
            begin(name)
            step()
    print(report.report(tallies, device, time.monotonic() - start), flush=True)
    if options.enable:
        print(printable(_enable(tallies, device.name, options.enable)), file=sys.stderr)
    return int(not report.passed(tallies))
