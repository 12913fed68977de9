"""Chooses cases, runs them, and reports."""

import argparse
import fnmatch
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from merganser import __version__
from merganser.bench import (
    attention,
    convolution,
    decode,
    experts,
    gemm,
    kda,
    paged,
    routing,
    rowwise,
    select,
    timing,
)
from merganser.bench.case import Outputs, Workload

_FAMILIES = {
    family.name: family
    for family in (
        *kda.FAMILIES,
        *decode.FAMILIES,
        *convolution.FAMILIES,
        *rowwise.FAMILIES,
        *gemm.FAMILIES,
        *routing.FAMILIES,
        *select.FAMILIES,
        *experts.FAMILIES,
        *attention.FAMILIES,
        *paged.FAMILIES,
    )
}
_STANDARD = [f"{name}/{shape}" for name, f in _FAMILIES.items() for shape in f.standard_shapes]
_OURS = "merganser"

MakeWorkload = Callable[[torch.device, str | None], Workload]


@dataclass(frozen=True)
class Measurement:
    microseconds: float
    error: float | None
    """The largest relative L2 error of an output; None if one is not finite."""
    right: bool
    peak_bytes: int | None
    """Allocated during one call, beyond its inputs; None on the CPU."""


@dataclass(frozen=True)
class Result:
    floor_microseconds: float
    contenders: dict[str, Measurement]
    failed_peers: dict[str, str]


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
        patterns = [f"{name}/{shape}" for name, f in _FAMILIES.items() for shape in f.cpu_shapes]

    def parse(name: str) -> MakeWorkload:
        family, _, shape = name.partition("/")
        if family not in _FAMILIES:
            raise ValueError(
                f"case {name!r}: expected one of {', '.join(_FAMILIES)} before the '/'"
            )
        try:
            return _FAMILIES[family].parse(shape)
        except ValueError as error:
            raise ValueError(f"case {name!r}: {error}") from None

    cases: dict[str, MakeWorkload] = {}
    for pattern in patterns or ["*"]:
        wildcard = pattern if "/" in pattern else f"{pattern}*"
        cases |= {name: parse(name) for name in fnmatch.filter(_STANDARD, wildcard) or [pattern]}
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
    timers = {_OURS: timing.make_timer(workload.ours, device)}
    failed_peers = {}
    for name, make in ({} if options.no_peers else workload.peers).items():
        try:
            timers[name] = timing.make_timer(make(), device)
        except Exception as error:  # A peer's failure is a result, and must not cost the others.
            failed_peers[name] = f"{type(error).__name__}: {error}"

    contenders = {}
    for name, seconds in timing.median_seconds(timers, options.rounds, workload.restore).items():
        # An output may be an input, which the last contender's turn has restored.
        workload.restore()
        timers[name].seconds()
        worst = _error(workload.comparable(timers[name].outputs), workload.expected)
        contenders[name] = Measurement(
            seconds * 1e6,
            worst,
            worst is not None and worst <= workload.tolerance,
            timers[name].peak_bytes,
        )
    return Result(floor * 1e6, contenders, failed_peers)


def _table(title: str, results: dict[str, Result]) -> Table:
    def time(measurement: Measurement | None) -> str:
        if measurement is None:
            return "-"
        return f"{measurement.microseconds:.1f}{'' if measurement.right else ' WRONG'}"

    def megabytes(result: Result) -> str:
        """Ours, and then each peer's."""
        peaks = [each.peak_bytes for each in result.contenders.values()]
        return "/".join(f"{peak / 1e6:.0f}" for peak in peaks if peak is not None) or "-"

    peers = sorted({name for result in results.values() for name in result.contenders} - {_OURS})
    table = Table(title=title)
    table.add_column("Case", overflow="fold")
    for heading in (_OURS, "Error", "Floor", "Of floor", "MB", *peers):
        table.add_column(heading, justify="right")
    for name, result in results.items():
        ours = result.contenders[_OURS]
        table.add_row(
            name,
            time(ours),
            "not finite" if ours.error is None else f"{ours.error:.2%}",
            f"{result.floor_microseconds:.1f}",
            f"{result.floor_microseconds / ours.microseconds:.0%}",
            megabytes(result),
            *(time(result.contenders.get(peer)) for peer in peers),
        )
    return table


def run(options: argparse.Namespace) -> int:
    """Returns 1 if one of Merganser's results is wrong."""
    if options.list:
        print(*_STANDARD, sep="\n")
        return 0
    device = _device(options.device)
    cases = _cases(options.cases, device)
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        raise ValueError(f"--json: cannot write a file at {options.json}")
    # Or FLA would hand its calls to FlashKDA, and the two columns would be one.
    os.environ.setdefault("FLA_FLASH_KDA", "0")

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    bandwidth = timing.read_bandwidth(device)
    results: dict[str, Result] = {}
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    try:
        with (
            Progress(*columns, console=Console(stderr=True), transient=True) as progress,
            torch.no_grad(),
        ):
            task = progress.add_task("", total=len(cases))
            for name, make in cases.items():
                progress.update(task, description=name)
                try:
                    workload = make(device, options.implementation)
                except RuntimeError as error:  # PyTorch's word for running out of memory
                    raise ValueError(f"case {name!r}: {error}") from error
                results[name] = _measure(workload, device, bandwidth, options)
                del workload
                progress.advance(task)
    finally:
        # What was measured is kept, even if a later case fails or the run is interrupted.
        if results:
            _report(card, bandwidth, results, options)
    return int(not all(result.contenders[_OURS].right for result in results.values()))


def _report(
    card: str, bandwidth: float, results: dict[str, Result], options: argparse.Namespace
) -> None:
    console = Console(markup=False, highlight=False)
    console.print(
        _table(f"Microseconds on {card}, which reads {bandwidth / 1e9:.0f} GB/s", results)
    )
    for name, result in results.items():
        for peer, reason in result.failed_peers.items():
            console.print(f"{name}: {peer} failed with {reason}")
    if options.json:
        report = {
            "format": 1,
            "merganser": __version__,
            "torch": torch.__version__,
            "device": card,
            "implementation": options.implementation,
            "read_bytes_per_second": bandwidth,
            "cases": {name: asdict(result) for name, result in results.items()},
        }
        options.json.write_text(json.dumps(report, indent=2) + "\n")
