"""`merganser tune`: autotunes the cases of `merganser bench`."""

import argparse
import os
import shlex
import warnings
from pathlib import Path

import torch
from rich.table import Table

from merganser._console import PlainConsole, printable
from merganser._progress import progress
from merganser.bench.command import _cases, _device
from merganser.tuning import Entry, Tuning
from merganser.tuning._autotune import contests


def to_add_to(path: Path, flag: str) -> Tuning:
    """What a file holds, if it exists. Whatever would keep it from being written raises now."""
    if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{flag}: cannot write a file at {path}")
    # Entries for other cards are kept, so there is nothing to warn of.
    with warnings.catch_warnings(action="ignore"):
        return Tuning.load(path) if path.exists() and path.stat().st_size else Tuning()


def _table(card: str, found: dict[str, Tuning]) -> Table:
    def cells(entry: Entry) -> list[str]:
        if entry.microseconds is None:
            return ["-", "-", "-", "it has one way to run"]
        times = f"{entry.untuned_microseconds:.1f}", f"{entry.microseconds:.1f}"
        choice = " ".join(entry.choice.values()) or "the heuristics' own"
        return [*times, f"{entry.speedup - 1:.1%}", choice]

    table = Table(title=f"Microseconds on {card}")
    for heading in ("Case", "Operator"):
        table.add_column(heading, overflow="fold")
    for heading in ("Untuned", "Tuned", "Gain"):
        table.add_column(heading, justify="right")
    table.add_column("Choice", overflow="fold")
    for name, tuning in found.items():
        for entry in tuning:
            table.add_row(name, entry.operator, *cells(entry))
    return table


def _save(found: dict[str, Tuning], path: Path, least_gain: float) -> None:
    entries = Tuning(entry for tuning in found.values() for entry in tuning)
    slight = [each for each in entries if each.speedup < 1 + least_gain / 100]
    # An old entry goes once its class has been measured again, whatever came of that.
    Tuning(each for each in to_add_to(path, "--output") | entries if each not in slight).save(path)
    written = f"Wrote {len(entries) - len(slight)} of {len(entries)} entries"
    print(printable(f"{written}. To use them, set MERGANSER_TUNING={shlex.quote(str(path))}"))


def run(options: argparse.Namespace) -> int:
    device = _device(options.device)
    cases = _cases(options.cases, device)
    if options.output:
        to_add_to(options.output, "--output")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    found: dict[str, Tuning] = {}
    try:
        with progress(len(cases)) as begin, torch.no_grad():
            for name, make in cases.items():
                begin(name)
                try:
                    found[name] = contests(make(device, None).ours)
                except RuntimeError as error:  # PyTorch's word for running out of memory
                    raise ValueError(f"case {name!r}: {error}") from error
    finally:
        # What was measured is kept, even if a later case fails or the run is interrupted.
        if found:
            PlainConsole().print(_table(card, found))
        if found and options.output:
            _save(found, options.output, options.least_gain)
    return 0
