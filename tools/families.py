"""The operator families, and whether the records in validation/ hold for their code."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# Every other folder of src is a family.
NOT_FAMILIES = ("core", "device", "bindings", "demo", "autotune")
# A change to these asks for the tests again, and the other steps still hold.
_TESTED_KEYS = {"host": "host code", "front_end": "Python"}


def records() -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted((ROOT / "validation").glob("*.json"))]


def standard_cases(record: dict[str, Any]) -> dict[str, Any]:
    """The timings of every family's standard cases, by name."""
    runs = (family["timings"].get("default", {}) for family in record["families"].values())
    return {name: case for run in runs for name, case in run.items()}


def status(entry: dict[str, Any] | None, keys: dict[str, str] | None) -> str:
    """`keys` are those of a build, for the record's card."""
    if entry is None:
        return "never ran"
    if keys is None:
        return "not in this build"
    if entry["keys"]["device"] != keys["device"]:
        return "its kernels changed since it ran"
    passed, unfinished = [], []
    for step, succeeded in entry["steps"].items():
        counts = entry.get("tests", {}).get(step)
        if succeeded:
            passed.append(step)
        elif counts and not any(counts.values()):  # A run that is cut short leaves no counts.
            unfinished.append(step)
        else:
            return "FAILED when it ran"
    if changed := [what for key, what in _TESTED_KEYS.items() if entry["keys"][key] != keys[key]]:
        return f"same kernels, but its {' and '.join(changed)} changed since its tests ran"
    rest = f"; did not finish: {', '.join(unfinished)}" if unfinished else ""
    return f"current ({', '.join(passed)}{rest})"
