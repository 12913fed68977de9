"""Checks the machine code in a built library, which is all that a machine with no GPU can do.

Each kernel has a line in its family's src/*/kernels.txt: its name, its tier, `tuned` if it may not
spill registers or else `-`, and the instructions that it must hold. `name:part` is for the
instances with that part in their mangled names. The first line that matches counts.
"""

import argparse
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from code_keys import cuobjdump
from families import ROOT

# The cards that each tier is built for, by the major number of their compute capability.
GENERATIONS = {"sm80": range(8, 20), "sm90": (9,), "sm100": (10,), "sm120": (9, 12)}


@dataclass(frozen=True)
class Rule:
    kernel: str
    tier: str
    tuned: bool
    instructions: tuple[str, ...]

    @staticmethod
    def parse(line: str) -> "Rule":
        kernel, tier, tuned, *instructions = line.split()
        if tier not in GENERATIONS or tuned not in ("tuned", "-"):
            raise ValueError(f"expected a kernel, a tier, and 'tuned' or '-', got {line!r}")
        return Rule(kernel, tier, tuned == "tuned", tuple(instructions))

    def matches(self, mangled: str) -> bool:
        """A mangled name has each identifier's length before it, so no longer one matches."""
        name, _, part = self.kernel.partition(":")
        return f"{len(name)}{name}" in mangled and part in mangled


def rules_in(folder: Path) -> list[Rule]:
    path = folder / "kernels.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    return [Rule.parse(line) for line in lines if line and not line.startswith("#")]


RULES = [rule for folder in sorted((ROOT / "src").iterdir()) for rule in rules_in(folder)]


def disassemble(library: Path) -> str:
    program = cuobjdump()
    # It looks for nvdisasm on the path.
    environment = os.environ | {"PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [program, "--dump-sass", str(library)]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def kernels(listing: str) -> dict[str, dict[str, str]]:
    """For each architecture, each kernel's code. Code for a whole family keeps its "f"."""
    found: dict[str, dict[str, str]] = {}
    sections = re.split(r"arch = sm_(\d+f?)", listing)
    for arch, section in zip(sections[1::2], sections[2::2], strict=True):
        parts = re.split(r"Function : (\S+)", section)
        found.setdefault(arch, {}).update(zip(parts[1::2], parts[2::2], strict=True))
    return found


def faults_in(code: str, rule: Rule) -> list[str]:
    faults = [f"has no {name}" for name in rule.instructions if name not in code]
    if rule.tuned and re.search(r"\b(STL|LDL)\b", code):
        faults.append("spills registers")
    # This is what ptxas reports, as mere information, under C7510 and its neighbours:
    # each product then ends a group of its own, which is waited for at once.
    products = re.findall(r"[HQ]GMMA.*", code)
    waits = code.count("WARPGROUP.DEPBAR.LE gsb0, 0x0")
    if products and all("gsb0" in product for product in products) and waits >= len(products):
        faults.append("has serialised wgmma")
    return faults


def faults(listing: str, archs: list[str]) -> list[str]:
    found = kernels(listing)
    result = []
    for arch in archs:
        generation = int(arch) // 10
        present = found.get(f"{generation}0f", {}) | found.get(arch, {})
        for rule in RULES:
            if generation in GENERATIONS[rule.tier] and not any(map(rule.matches, present)):
                result.append(f"sm_{arch}: {rule.kernel} is missing")
        for name, code in present.items():
            matching = next((rule for rule in RULES if rule.matches(name)), None)
            problems = faults_in(code, matching) if matching else ["has no line in a kernels.txt"]
            result += [f"sm_{arch}: {name} {problem}" for problem in problems]
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a CMake build folder")
    tree = parser.parse_args().tree
    archs = (tree / "architectures.txt").read_text().split()
    found = faults(disassemble(tree / "libmerganser.so"), archs) if archs else []
    print(*found, f"Machine code for [{', '.join(archs)}]: {len(found)} faults", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
