"""Runs clang-tidy on every C++ and CUDA source, given a CMake build folder."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from families import ROOT


def clang_flags(command: str, source: Path) -> list[str]:
    """The build's include paths and macros. Its other flags belong to g++ or nvcc."""
    compiler, *words = shlex.split(command)
    flags = ["-std=c++20"]
    for previous, word in zip(["", *words], words, strict=False):
        if word.startswith(("-I", "-D")) or "-isystem" in (previous, word):
            flags.append(word)
    if source.suffix == ".cu":
        toolkit = Path(compiler).resolve().parents[1]
        flags += [
            "-xcuda",
            "--cuda-host-only",
            "-nocudalib",
            f"--cuda-path={toolkit}",
            "-Wno-unknown-cuda-version",
        ]
    return flags


def main() -> int:
    commands = json.loads((Path(sys.argv[1]) / "compile_commands.json").read_text())
    built = {Path(entry["file"]): entry["command"] for entry in commands}
    # Files that this build leaves out borrow the flags of the plainest one.
    plain = built[ROOT / "src" / "core" / "tensor.cpp"]
    sources = [
        path
        for folder in ("src", "tests", "examples")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cpp", ".cu")
        # Only a build that holds the sm100 tier has CUTLASS.
        and (path in built or path.parent.name != "sm100")
    ]

    def tidy(source: Path) -> bool:
        program = Path(sys.executable).with_name("clang-tidy")
        flags = clang_flags(built.get(source, plain), source)
        result = subprocess.run(
            [program, "--quiet", source, "--", *flags], capture_output=True, text=True, check=False
        )
        print(result.stdout + (result.stderr if result.returncode else ""), end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(tidy, sources))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files clean")
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
