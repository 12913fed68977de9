"""Shows results, new or saved, and compares two runs. It needs no framework."""

import argparse
import fnmatch
import importlib.util
import os
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.table import Table

from merganser._console import PlainConsole
from merganser.bench import results
from merganser.bench.results import OURS, Measurement, Result, Run

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """With no '/', a pattern is a prefix. A whole name matches itself, whatever it holds."""
    wildcard = pattern if "/" in pattern else f"{pattern}*"
    return [name for name in names if name == pattern or fnmatch.fnmatchcase(name, wildcard)]


def check_destinations(options: argparse.Namespace) -> None:
    """Before a run, which may take minutes."""
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path and ((path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK)):
            raise ValueError(f"{flag}: cannot write a file at {path}")
    if options.json and options.json.exists() and options.json.stat().st_size:
        try:
            results.read(options.json)
        except ValueError:
            raise ValueError(
                f"--json: {options.json} holds something other than results, which would be lost"
            ) from None
    if options.plot and options.plot.suffix.lower() not in _CHART_SUFFIXES:
        expected = ", ".join(_CHART_SUFFIXES)
        raise ValueError(f"--plot: expected a name that ends in {expected}, got {options.plot}")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: pip install matplotlib")


def _time(measurement: Measurement | None) -> str:
    if measurement is None:
        return "-"
    return f"{measurement.microseconds:.1f}{'' if measurement.right else ' WRONG'}"


def _megabytes(result: Result) -> str:
    """Ours, and then each peer's."""
    peers = [each for name, each in result.contenders.items() if name != OURS]
    peaks = [each.peak_bytes for each in (result.ours, *peers)]
    return "/".join(f"{peak / 1e6:.0f}" for peak in peaks if peak is not None) or "-"


def _table(title: str, *headings: str) -> Table:
    table = Table(title=title)
    table.add_column("Case", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def show(run: Run, options: argparse.Namespace, remark: str = "") -> int:
    """Returns 1 if one of Merganser's results is wrong."""
    peers = sorted({name for result in run.cases.values() for name in result.contenders} - {OURS})
    title = f"Microseconds on {run.device}{remark}"
    table = _table(title, OURS, "Error", "Floor", "Of floor", "MB", *peers)
    for name, result in run.cases.items():
        table.add_row(
            name,
            _time(result.ours),
            "not finite" if result.ours.error is None else f"{result.ours.error:.2%}",
            f"{result.floor_microseconds:.1f}",
            f"{result.floor_microseconds / result.ours.microseconds:.0%}",
            _megabytes(result),
            *(_time(result.contenders.get(peer)) for peer in peers),
        )
    console = PlainConsole()
    console.print(table)
    for name, result in run.cases.items():
        for peer, reason in result.failed_peers.items():
            console.print(f"{name}: {peer} failed with {reason}", soft_wrap=True)
    if options.plot:
        from merganser.bench import chart

        chart.draw(run, options.plot)
    return int(not all(result.ours.right for result in run.cases.values()))


def _read(path: Path, patterns: Sequence[str]) -> Run:
    run = results.read(path)
    names: list[str] = []
    for pattern in patterns or ["*"]:
        if not (found := matching(run.cases, pattern)):
            raise ValueError(f"{path}: no case matches {pattern!r}")
        names += found
    return Run(run.device, {name: run.cases[name] for name in names})


def show_saved(options: argparse.Namespace) -> int:
    check_destinations(options)
    return show(_read(options.show, options.cases), options)


def compare(options: argparse.Namespace) -> int:
    """Returns 1 if a case has become slower by more than the threshold, or is wrong."""
    old_path, new_path = options.compare
    old, new = _read(old_path, options.cases), _read(new_path, options.cases)
    shared = [name for name in new.cases if name in old.cases]
    if not shared:
        raise ValueError(f"{old_path} and {new_path} have no case in common")

    devices = old.device if old.device == new.device else f"{old.device} (old), {new.device} (new)"
    table = _table(f"Microseconds on {devices}", "Old", "New", "Change", "")
    ratios, slower = [], 0
    for name in shared:
        before, after = old.cases[name].ours, new.cases[name].ours
        ratios.append(after.microseconds / before.microseconds)
        percent = 100 * (ratios[-1] - 1)
        slower += percent > options.threshold
        verdict = "" if abs(percent) <= options.threshold else "SLOWER" if percent > 0 else "faster"
        table.add_row(name, _time(before), _time(after), f"{percent:+.1f}%", verdict)

    console = PlainConsole()
    console.print(table)
    for label, run in (("old", old), ("new", new)):
        if alone := [name for name in run.cases if name not in shared]:
            more = f" and {len(alone) - 3} more" if len(alone) > 3 else ""
            console.print(f"Only in the {label} run: {', '.join(alone[:3])}{more}", soft_wrap=True)
    wrong = sum(not result.ours.right for result in new.cases.values())
    console.print(
        f"Geometric mean {statistics.geometric_mean(ratios) - 1:+.1%}; {slower} of {len(shared)} "
        f"slower by more than {options.threshold:g}%; {wrong} wrong",
        soft_wrap=True,
    )
    return int(bool(slower or wrong))
