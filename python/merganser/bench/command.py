"""Chooses cases and runs them."""

import argparse
import importlib
import math
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from merganser import __version__, bench
from merganser._console import printable
from merganser._progress import progress
from merganser.bench import report, results, timing
from merganser.bench.case import Family, Outputs, Workload
from merganser.bench.results import OURS, Measurement, Result, Run

# These may need packages that are not installed.
_OPTIONAL_MODULES = ("_jax", "chart")
_MODULES = [
    importlib.import_module(f"merganser.bench.{module.name}")
    for module in pkgutil.iter_modules(bench.__path__)
    if module.name not in _OPTIONAL_MODULES and module.name != "command"
]
# A module of this package adds cases by having a list of this name.
FAMILIES: dict[str, Family] = {
    family.name: replace(family, folder=family.folder or getattr(module, "FOLDER", None))
    for module in _MODULES
    for family in getattr(module, "FAMILIES", ())
}
STANDARD = [f"{name}/{shape}" for name, f in FAMILIES.items() for shape in f.standard_shapes]

MakeWorkload = Callable[[torch.device, str | None], Workload]


def standard_cases_of(folder: str) -> list[str]:
    """Those that validation times for a folder of src."""
    return [case for case in STANDARD if FAMILIES[case.partition("/")[0]].folder == folder]


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count()
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    if name is not None and name not in known:
        raise ValueError(f"--device: expected one of {', '.join(known)}, got {name!r}")
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def _cases(patterns: Sequence[str], device: torch.device) -> dict[str, MakeWorkload]:
    if not patterns and device.type == "cpu":
        patterns = [f"{name}/{shape}" for name, f in FAMILIES.items() for shape in f.cpu_shapes]

    def parse(name: str) -> MakeWorkload:
        family, _, shape = name.partition("/")
        if family not in FAMILIES:
            raise ValueError(
                f"case {name!r}: expected one of {', '.join(sorted(FAMILIES))} before the '/'"
            )
        try:
            return FAMILIES[family].parse(shape)
        except ValueError as error:
            raise ValueError(f"case {name!r}: {error}") from None

    cases: dict[str, MakeWorkload] = {}
    for pattern in patterns or ["*"]:
        cases |= {name: parse(name) for name in report.matching(STANDARD, pattern) or [pattern]}
    return cases


def _error(outputs: Outputs, expected: Outputs) -> float | None:
    errors = []
    for got, wanted in zip(outputs, expected, strict=True):
        wanted = wanted.to(got.device)
        errors.append(float((got.float() - wanted).norm() / wanted.norm()))
    return max(errors) if all(map(math.isfinite, errors)) else None


def _measure(
    workload: Workload, device: torch.device, bandwidth: float, options: argparse.Namespace
) -> Result:
    floor = workload.least_bytes / bandwidth
    if workload.flops:
        floor = max(floor, workload.flops / timing.product_rate(device))
    make_timer = workload.timer or partial(timing.make_timer, device=device)
    timers = {OURS: make_timer(workload.ours)}
    failed_peers = {}
    for name, make in ({} if options.no_peers else workload.peers).items():
        try:
            timers[name] = make_timer(make())
        except Exception as error:  # A peer's failure is a result, and must not cost the others.
            failed_peers[name] = f"{type(error).__name__}: {error}"

    contenders = {}
    for name, seconds in timing.median_seconds(timers, options.rounds, workload.restore).items():
        # An output may be an input, which the last contender's turn has restored.
        workload.restore()
        timers[name].seconds()
        worst = _error(workload.comparable(timers[name].outputs), workload.expected)
        contenders[name] = Measurement(
            seconds * 1e6 / workload.calls,
            worst,
            worst is not None and worst <= workload.tolerance,
            timers[name].peak_bytes,
        )
    return Result(floor * 1e6, contenders, failed_peers)


def run(options: argparse.Namespace) -> int:
    """Returns 1 if one of Merganser's results is wrong."""
    if options.list:
        print(*STANDARD, sep="\n")
        return 0
    device = _device(options.device)
    cases = _cases(options.cases, device)
    report.check_destinations(options)
    # Or FLA would hand its calls to FlashKDA, and the two columns would be one.
    os.environ.setdefault("FLA_FLASH_KDA", "0")

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    bandwidth = timing.read_bandwidth(device)
    done = Run(card, {})
    try:
        with progress(len(cases)) as begin, torch.no_grad():
            for name, make in cases.items():
                begin(name)
                try:
                    workload = make(device, options.implementation)
                except RuntimeError as error:  # PyTorch's word for running out of memory
                    raise ValueError(f"case {name!r}: {error}") from error
                done.cases[name] = _measure(workload, device, bandwidth, options)
                del workload
    finally:
        # What was measured is kept, even if a later case fails or the run is interrupted.
        if done.cases and options.json:
            path = options.json
            if len(done.cases) < len(cases) and path.exists():
                path = path.with_suffix(f".partial{path.suffix}")
                print(printable(f"The run is unfinished, so it goes to {path}"), file=sys.stderr)
            results.write(
                path,
                done,
                merganser=__version__,
                torch=torch.__version__,
                implementation=options.implementation,
                read_bytes_per_second=bandwidth,
            )
        if done.cases:
            status = report.show(done, options, f", which reads {bandwidth / 1e9:.0f} GB/s")
    return status
