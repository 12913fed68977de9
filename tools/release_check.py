"""`make release-check`: whether a new wheel can take the place of the last release.

It runs in an environment with PyTorch and JAX, and installs each wheel in one of its own on top.
"""

import argparse
import math
import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import provenance

PROBE = Path(__file__).with_name("release_probe.py")
_SHOWN = 12  # faults for each check

Probe = dict[str, Any]
Results = dict[tuple[str, str, str, float], dict[str, torch.Tensor] | str]
"""By operator, sample, device and tolerance: a call's tensors, or the error that it raised."""
Exact = dict[tuple[str, str], dict[str, torch.Tensor]]
"""By operator and sample, for the operators named as changed: those tensors in float64."""


class Installation:
    def __init__(self, wheel: Path, folder: Path) -> None:
        self.wheel, self.folder = wheel, folder
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "frameworks.pth").write_text("\n".join(site.getsitepackages()))
        pip = ("-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check")
        # The environment underneath may hold the same version.
        self.require(*pip, "--ignore-installed", "--no-deps", wheel)
        self.require(*pip, f"{wheel}[torch,jax]")

    def faults(self, *arguments: str | Path) -> list[str]:
        """What Python prints, if it fails."""
        result = subprocess.run(
            [self.folder / "bin" / "python", *arguments],
            cwd=self.folder,
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            capture_output=True,
            text=True,
            check=False,
        )
        lines = (result.stdout + result.stderr).splitlines()
        return (lines or [f"exit status {result.returncode}"]) if result.returncode else []

    def require(self, *arguments: str | Path) -> None:
        if faults := self.faults(*arguments):
            sys.exit("\n".join([*faults, f"{self.wheel.name} does not install and run here"]))

    def probe(self, calls: Path, *options: str) -> Probe:
        self.require(PROBE, calls, self.folder / "probe.pt", *options)
        found: Probe = torch.load(self.folder / "probe.pt", weights_only=False)
        if not Path(found["prefix"]).is_relative_to(self.folder):
            sys.exit(f"In place of {self.wheel.name}, Python imported {found['prefix']}")
        return found


def validation_faults(record: dict[str, Any]) -> Iterator[str]:
    """One card must have passed each family's tests on the very code of the wheel."""
    for family, cards in record["validation"]["status"].items():
        passed = [x for x in cards.values() if x.startswith("current") and "tests" in x]
        failed = any(x.startswith("FAILED") for x in cards.values())
        if failed or all("did not finish" in x for x in passed):
            found = "; ".join(f"on {card}: {status}" for card, status in cards.items())
            yield f"{family} {found or 'never ran'}"


def api_faults(old: Probe, new: Probe) -> Iterator[str]:
    yield from (f"gone or changed: {offer}" for offer in sorted(old["offers"] - new["offers"]))
    for function, before in old["demands"].items():
        for name in sorted(new["demands"].get(function, set()) - before):
            yield f"{function}: {name} must now be given"


def _distance(x: torch.Tensor, origin: torch.Tensor) -> float:
    """Relative L2. It is NaN if only one of them has a NaN somewhere."""
    x, origin = x.double(), origin.double()
    same = (x == origin) | (x.isnan() & origin.isnan())
    scale = origin.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
    return float((x - origin).masked_fill(same, 0).norm() / scale)


def _is_mended(old: torch.Tensor, new: torch.Tensor | None, exact: torch.Tensor | None) -> bool:
    if new is None or exact is None or (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    error = _distance(new, exact)
    return math.isfinite(error) and not _distance(old, exact) <= error


def _difference(old: torch.Tensor, new: torch.Tensor | None, tolerance: float | None) -> str | None:
    if new is None:
        return "is gone"
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}"
    if torch.equal(old.flatten().view(torch.uint8), new.flatten().view(torch.uint8)):
        return None
    error = _distance(new, old)
    if old.is_floating_point() and tolerance is not None and error <= tolerance:
        return None
    return f"differs by {error:.2e}"


def result_faults(old: Results, new: Results, changed: Exact) -> Iterator[str]:
    for key, after in new.items():
        (operator, sample, device, tolerance), before = key, old.get(key, "")
        call = f"{operator}/{sample} on {device}"
        if isinstance(after, str):
            # A GPU may have no variant for a call.
            if not isinstance(before, str) or not after.startswith("NotImplementedError"):
                yield f"{call}: {after}"
        elif not isinstance(before, str):
            # Either release may be off by the tolerance.
            exact = changed.get((operator, sample))
            allowed = None if exact is None else 2 * tolerance
            for name, tensor in before.items():
                difference = _difference(tensor, after.get(name), allowed)
                if difference and not _is_mended(tensor, after.get(name), (exact or {}).get(name)):
                    yield f"{call}: {name} {difference}"


def report(check: str, faults: Iterator[str] | list[str]) -> bool:
    found = list(faults)
    more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
    print(f"{'FAILED' if found else 'ok'}: {check}", *found[:_SHOWN], *more, sep="\n    ")
    return not found


def _wheel(text: str) -> Path:
    path = Path(text).resolve()
    if not (path.match("merganser-*.whl") and zipfile.is_zipfile(path)):
        raise argparse.ArgumentTypeError(f"expected a wheel of Merganser, got {text!r}")
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("previous", type=_wheel)
    parser.add_argument("wheel", type=_wheel)
    parser.add_argument("--changed", nargs="+", default=[], help="operators with new results")
    parser.add_argument("--operators", nargs="+", default=[], help="compute with only these")
    options = parser.parse_args()
    try:
        record = provenance.read(options.wheel)
    except KeyError:
        sys.exit(f"{options.wheel.name} has no PROVENANCE.json: the last release goes first")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        ours = Installation(options.wheel, folder / "new")
        verified = ours.faults("-m", "merganser", "info", "--verify")
        passed = [
            report("the validation record is current", validation_faults(record)),
            report("merganser info --verify", verified[-_SHOWN:]),
            report("pip check", ours.faults("-m", "pip", "check")),
        ]
        chosen = ["--operators", *options.operators, "--changed", *options.changed]
        new = ours.probe(folder / "calls.pt", "--replay", *chosen)
        old = Installation(options.previous, folder / "old").probe(folder / "calls.pt")

    growth = f"{len(new['offers'] - old['offers'])} additions"
    passed.append(report(f"the public API only grew ({growth})", api_faults(old, new)))
    shared = [key for key, x in old["results"].items() if not isinstance(x, str)]
    devices = " and ".join(sorted({key[2] for key in shared}))
    passed.append(
        report(
            f"outputs, states and gradients are the same ({len(shared)} calls, on {devices})",
            result_faults(old["results"], new["results"], new["exact"])
            if shared
            else ["no call ran on the last release"],
        )
    )
    if new["replays"]:
        replayed = result_faults(new["results"], new["replays"], {})
        passed.append(report(f"graphs replay the same ({len(new['replays'])} calls)", replayed))
    else:
        print("NOT RUN: graph replay and the GPU's results, which need a GPU")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
