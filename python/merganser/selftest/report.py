"""The outcome in Markdown, to be pasted into a bug report. It names no host and no path."""

import os
import platform
from pathlib import Path

import torch

from merganser import _native
from merganser._console import printable
from merganser.selftest.checks import Tally

Tallies = dict[str, dict[str, Tally]]
"""By operator and variant."""

_MOST_FAILURES = 30
_DRIVER = Path("/proc/driver/nvidia/version")


def _machine(device: _native.Device) -> list[str]:
    build = _native.build()
    targets = f"CUDA {build['cuda']} for {build['architectures']}" if build["cuda"] else "CPU only"
    libc = " ".join(platform.libc_ver())
    lines = [
        f"Merganser {build['version']}: {build['compiler']}, {targets}",
        f"Python {platform.python_version()}, PyTorch {torch.__version__}",
        f"{platform.system()} {platform.release()}, {platform.machine()}, {libc}",
    ]
    if device.device == "cpu":
        problem = _native.driver_problem()
        return [*lines, f"No GPU can be used, for {problem}" if problem else "No GPU was checked"]
    size = f"compute capability {device.capability / 10}, {device.multiprocessors} multiprocessors"
    lines.append(f"{device.name}, {size}")
    if os.access(_DRIVER, os.R_OK):
        lines.append(" ".join(_DRIVER.read_text().partition("\n")[0].split()))
    return lines


def _cell(tally: Tally | None) -> str:
    if tally is None:
        return "-"
    if tally.failures:
        return f"FAILED {len(tally.failures)}, ok {tally.passed}"
    if not tally.finished:
        return "unfinished"
    return f"ok {tally.passed}" if tally.passed else "takes no sample"


def _table(tallies: Tallies) -> list[str]:
    variants = list(dict.fromkeys(variant for row in tallies.values() for variant in row))
    rows = [
        ["Operator", *variants],
        *([name, *(_cell(row.get(each)) for each in variants)] for name, row in tallies.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


def passed(tallies: Tallies) -> bool:
    return all(t.finished and not t.failures for row in tallies.values() for t in row.values())


def without_driver() -> str:
    facts = [f"- {line}" for line in _machine(_native.devices()[0])]
    advice = "Nothing was checked. `--device cpu` checks the CPU variants alone."
    return printable("\n".join(["## merganser selftest: FAILED", "", *facts, "", advice]))


def report(tallies: Tallies, device: _native.Device, seconds: float) -> str:
    every = [tally for row in tallies.values() for tally in row.values()]
    failures = [
        f"- `{operator}`, `{variant}`, sample `{sample}`: {message}"
        for operator, row in tallies.items()
        for variant, tally in row.items()
        for sample, message in tally.failures.items()
    ]
    verdict = "passed" if passed(tallies) else "FAILED" if failures else "unfinished"
    lines = [
        f"## merganser selftest: {verdict}",
        "",
        *(f"- {line}" for line in _machine(device)),
        "",
        *_table(tallies),
        "",
        f"{sum(tally.passed for tally in every)} checks passed and {len(failures)} failed in "
        f"{seconds:.0f} s. Variants refused {sum(tally.refused for tally in every)} more, as "
        "outside their limits.",
    ]
    if failures:
        lines += ["", *failures[:_MOST_FAILURES]]
    if len(failures) > _MOST_FAILURES:
        lines.append(f"- and {len(failures) - _MOST_FAILURES} more")
    return printable("\n".join(lines))
