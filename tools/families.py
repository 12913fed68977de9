"""Which operator families have changed since they last ran on a GPU (`make validation-status`)."""

import hashlib
import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
# Every other folder of src is a family, and depends on these.
SHARED = ("include", "src/core", "src/device", "src/bindings")


def source_hashes() -> dict[str, str]:
    hashes = {}
    for family in sorted((ROOT / "src").iterdir()):
        if f"src/{family.name}" in (*SHARED, "src/demo"):
            continue
        digest = hashlib.sha256()
        for folder in (family, *(ROOT / name for name in SHARED)):
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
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
        # The tests of all families run together, and a run that is cut short leaves no counts.
        if succeeded or (step == "tests" and counts and counts["passed"] and not counts["failed"]):
            passed.append(step)
        elif counts and not any(counts.values()):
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
