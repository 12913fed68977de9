"""Checks the layout of src: kernels lie in a tier's folder, and no folders include each other."""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from families import ROOT

TIERS = ("sm80", "sm90", "sm100", "sm120")
_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


def _unit(path: Path) -> Path:
    """A tier's folder belongs to its operator."""
    return path.parent.parent if path.parent.name in TIERS else path.parent


def faults(src: Path) -> Iterator[str]:
    includes: dict[Path, set[Path]] = defaultdict(set)
    for path in sorted(x.relative_to(src) for x in src.rglob("*.*")):
        if path.suffix == ".cu" and path.parent.name not in TIERS:
            yield f"{path}: expected a kernel's file in one of the folders {', '.join(TIERS)}"
        if len(_unit(path).parts) > 2:
            yield f"{path}: expected no folder below an operator but its tiers"
        for name in _INCLUDE.findall((src / path).read_text()):
            if (src / name).exists() and _unit(Path(name)) != _unit(path):
                includes[_unit(path)].add(_unit(Path(name)))
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        yield f"these folders include each other: {' <- '.join(map(str, error.args[1]))}"


if __name__ == "__main__":
    found = list(faults(ROOT / "src"))
    print(*found, f"Layout: {len(found)} faults", sep="\n")
    sys.exit(bool(found))
