"""Peers' figures that the record lacks, from validation/peers, as blocks for tools/figures.py.

Each file is one peer's separate run: its `name`, `version` (null if it was not recorded), `card`
and `method`, and its figures. `microseconds` goes by the names of `merganser bench`.
"""

import fnmatch
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from families import ROOT, standard_cases

Record = dict[str, Any]
_Table = Callable[[str, list[list[str]]], str]


@cache
def peer(file: str) -> Record:
    found: Record = json.loads((ROOT / "validation" / "peers" / f"{file}.json").read_text("utf-8"))
    return found


def _ours(record: Record, case: str) -> float | None:
    found = standard_cases(record).get(case)
    return float(found["contenders"]["merganser"]["microseconds"]) if found else None


def _cell(time: float | str | None) -> str:
    return "" if time is None else time if isinstance(time, str) else f"{time:.0f}"


def _methods(*files: str) -> str:
    lines = []
    for run in map(peer, files):
        name = " ".join(filter(None, [run["name"], run["version"]]))
        lines.append(f"- {name}, on an {run['card']}: {run['method']}")
    return "\n".join(lines)


def times(table: _Table, pattern: str, *files: str) -> Callable[[Record], str]:
    """Beside our own from the record. Power-limited times do not compare between runs, so their
    files give what else that run timed, as `beside`, and that takes the place of ours."""

    def render(record: Record) -> str:
        columns: dict[str, Record] = {}
        for run in map(peer, files):
            columns |= {run["name"]: run["microseconds"], **run.get("beside", {})}
        columns = {name: x for name, x in columns.items() if fnmatch.filter(x, pattern)}
        cases = sorted({case for x in columns.values() for case in fnmatch.filter(x, pattern)})
        if columns.keys() <= {peer(file)["name"] for file in files}:
            columns = {"Merganser": {case: _ours(record, case) for case in cases}} | columns
        rows = [[f"`{case}`", *(_cell(x.get(case)) for x in columns.values())] for case in cases]
        header = " | ".join(["Case", *(f"{name} (µs)" for name in columns)])
        return f"{table(header, rows)}\n\n{_methods(*files)}"

    return render


def kda_headline(table: _Table, *cases: str) -> Callable[[Record], str]:
    def render(record: Record) -> str:
        runs = [peer(file) for file in ("cudnn", "flash_kda", "fla")]
        rows = [
            [f"`{case}`", _cell(_ours(record, case))]
            + [_cell(run["microseconds"].get(case)) for run in runs]
            for case in cases
        ]
        names = ("Merganser", *(run["name"] for run in runs))
        return table(" | ".join(["Case", *(f"{name} (µs)" for name in names)]), rows)

    return render


def kda_long_memory(table: _Table) -> Callable[[Record], str]:
    def render(_: Record) -> str:
        columns = peer("cudnn")["long_memory_microseconds"]
        rows = [
            [f"`{case}`", *map(_cell, (x["merganser"], x["cudnn"]))] for case, x in columns.items()
        ]
        return table("Shape, with long memory | Merganser 0.1.0 (µs) | cuDNN (µs)", rows)

    return render


def kda_accuracy(table: _Table) -> Callable[[Record], str]:
    def errors(run: Record, gates: str) -> str:
        return " / ".join(f"{error:g}%" for error in run["error_percent"][gates])

    def render(_: Record) -> str:
        runs = map(peer, ("fla", "flash_kda"))
        rows = [[x["name"], errors(x, "ordinary"), errors(x, "long_memory")] for x in runs]
        return table("Peer, in a separate run | Ordinary gates | Long memory", rows)

    return render


def small_products(_: Record) -> str:
    run = peer("cublas")
    small, deep = run["small_products"], run["long_k"]
    odd = " and ".join(f"{speed} at {shape}" for shape, speed in run["odd_shapes"].items())
    return (
        f"On an {run['card']}, {run['method']}, a call's fixed cost is up to "
        f"{run['our_further_fixed_microseconds']} µs above cuBLAS's.\nSo smaller products than "
        f"these, which are over in {small['from_microseconds']} to {small['to_microseconds']} µs, "
        f"can fall to {small['least_speed']} of its speed.\nA small output over a very long K can "
        f"do worse ({deep['speed']} at {deep['shape']}), since only a cluster splits K.\n"
        f"So can sizes that fit no tile, or whose rows are not aligned: {odd}."
    )
