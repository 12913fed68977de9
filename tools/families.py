"""Which operator families have changed since they last ran on a GPU (`make validation-status`)."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# Every other folder of src is a family.
NOT_FAMILIES = ("core", "device", "bindings", "demo", "autotune")
_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def _with_includes(paths: Iterable[Path]) -> set[Path]:
    found: set[Path] = set()
    pending = list(paths)
    while pending:
        path = pending.pop()
        if path.is_file() and path not in found:
            found.add(path)
            names = _INCLUDE.findall(path.read_text())
            pending += [ROOT / folder / name for name in names for folder in ("src", "include")]
    return found


def source_hashes() -> dict[str, str]:
    """Of each family's files, the code that every call runs through, and what those include."""
    shared = [
        *ROOT.glob("src/core/*.cpp"),
        *ROOT.glob("src/core/*.json"),
        *ROOT.glob("src/bindings/*"),
    ]
    hashes = {}
    for family in sorted((ROOT / "src").iterdir()):
        if family.name in NOT_FAMILIES:
            continue
        digest = hashlib.sha256()
        for path in sorted(_with_includes([*family.rglob("*"), *shared])):
            digest.update(f"{path.relative_to(ROOT)}\0{path.read_text()}\0".encode())
        hashes[family.name] = digest.hexdigest()
    return hashes


def records() -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted((ROOT / "validation").glob("*.json"))]


def status(entry: dict[str, Any] | None, sources: str) -> str:
    if entry is None:
        return "never ran"
    if entry["sources"] != sources:
        return "changed since it ran"
    passed, unfinished = [], []
    for step, succeeded in entry["steps"].items():
        counts = entry.get("tests", {}).get(step)
        if succeeded:
            passed.append(step)
        elif counts and not any(counts.values()):  # A run that is cut short leaves no counts.
            unfinished.append(step)
        else:
            return "FAILED when it ran"
    rest = f"; did not finish: {', '.join(unfinished)}" if unfinished else ""
    return f"current ({', '.join(passed)}{rest})"


def main() -> None:
    cards = records()
    for family, sources in source_hashes().items():
        for record in cards:
            print(
                f"{family} on {record['card']}: {status(record['families'].get(family), sources)}"
            )
        if not cards:
            print(f"{family}: never ran")


if __name__ == "__main__":
    main()
