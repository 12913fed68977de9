"""The files that `merganser bench --json` writes. Reading them needs no framework."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from merganser._files import replace_text

OURS = "merganser"
_FORMAT = 1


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

    @property
    def ours(self) -> Measurement:
        return self.contenders[OURS]


@dataclass(frozen=True)
class Run:
    device: str
    cases: dict[str, Result]


def write(path: Path, run: Run, **setup: object) -> None:
    replace_text(path, json.dumps({"format": _FORMAT, **setup, **asdict(run)}, indent=2) + "\n")


class _Object:
    """A JSON object whose errors say where in the file it is."""

    def __init__(self, items: dict[str, Any], place: str = "") -> None:
        self.items, self._place = items, place

    def refuse(self, key: str, expected: str) -> ValueError:
        got = json.dumps(self.items[key])[:40] if key in self.items else "nothing"
        return ValueError(f"{self._place}{key}: expected {expected}, got {got}")

    def get(self, key: str, expected: str, *types: type) -> Any:
        if key not in self.items or type(self.items[key]) not in types:
            raise self.refuse(key, expected)
        return self.items[key]

    def amount(self, key: str) -> float | None:
        value = self.get(key, "a number or null", int, float, type(None))
        if value is not None and not 0 <= value < math.inf:
            raise self.refuse(key, "a finite number that is not negative")
        return value  # type: ignore[no-any-return]

    def time(self, key: str) -> float:
        if not 0 < self.get(key, "a positive number", int, float) < math.inf:
            raise self.refuse(key, "a positive number")
        return float(self.items[key])

    def child(self, key: str) -> "_Object":
        return _Object(self.get(key, "an object", dict), f"{self._place}{key} > ")

    def children(self, key: str) -> dict[str, "_Object"]:
        parent = self.child(key)
        return {name: parent.child(name) for name in parent.items}


def _measurement(entry: _Object) -> Measurement:
    peak = entry.amount("peak_bytes")
    return Measurement(
        entry.time("microseconds"),
        entry.amount("error"),
        entry.get("right", "true or false", bool),
        None if peak is None else int(peak),
    )


def _result(case: _Object) -> Result:
    case.child("contenders").child(OURS)
    return Result(
        case.time("floor_microseconds"),
        {name: _measurement(entry) for name, entry in case.children("contenders").items()},
        case.child("failed_peers").items,
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    items = dict(pairs)
    if len(items) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)}: it is given twice")
    return items


def parse(items: object) -> Run:
    if not isinstance(items, dict):
        raise ValueError("expected the JSON object that `merganser bench --json` writes")
    top = _Object(items)
    if top.get("format", str(_FORMAT), int, float) != _FORMAT:
        raise top.refuse("format", f"{_FORMAT}, which is what this version reads")
    if "families" not in items:
        device, cases = top.get("device", "a name", str), top.children("cases")
    else:
        device, cases = top.get("card", "a name", str), {}
        for family in top.children("families").values():
            timings = family.child("timings")
            cases |= timings.children("default") if "default" in timings.items else {}
    return Run(device, {name: _result(case) for name, case in cases.items()})


def read(path: Path) -> Run:
    """A file of results, or the standard cases of a validation record."""
    try:
        return parse(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path}: expected JSON from `merganser bench --json`: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None
