"""`make dist`: an sdist, and from that a manylinux wheel for this processor and one for aarch64.

It runs in the build's environment, with auditwheel.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import build_backend
import provenance
from families import ROOT

DIST = ROOT / "dist"
WORK = ROOT / "build" / "dist"
CROSS_TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64")
GOOGLETEST = Path("/usr/src/googletest")
SYSROOT = "/usr/aarch64-linux-gnu"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, env=os.environ | variables, cwd=ROOT, check=True)


def build_wheel(source: Path, processor: str, *defines: str, **variables: str) -> Path:
    """auditwheel picks the oldest manylinux whose symbols suffice, and fails if there is none."""
    plain, tagged = WORK / processor / "plain", WORK / processor / "tagged"
    settings = [f"build-dir=build/cmake/{processor}", *(f"cmake.define.{x}" for x in defines)]
    options = ["--no-deps", "--no-build-isolation", *(f"--config-settings={x}" for x in settings)]
    run(*PIP, "wheel", source, "--wheel-dir", plain, *options, **variables)
    # `import tvm_ffi` loads that library, so the wheel must not hold a copy.
    repair = ["repair", "--exclude=libtvm_ffi.so", "--wheel-dir", str(tagged)]
    run(sys.executable, "-m", "auditwheel", *repair, *plain.iterdir())
    [wheel] = tagged.iterdir()
    if provenance.payload(wheel) != provenance.read(wheel)["payload"]:
        sys.exit(f"{wheel.name}: auditwheel changed it, so it links a library that it should not")
    return Path(shutil.move(wheel, DIST))


def install_for_aarch64(folder: Path, *requirements: str | Path, python: str = "3.11") -> None:
    tags = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 42)]
    options = ["--only-binary=:all:", "--no-compile", f"--python-version={python}", *tags]
    run(*PIP, "install", "--target", folder, *options, *requirements)


def cross_build(source: Path) -> Path:
    """The CPU tier alone. A wheel with kernels for aarch64 is built on such a host."""
    requires = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    libraries = WORK / "aarch64" / "libraries"
    install_for_aarch64(libraries, "--no-deps", *(x for x in requires if "tvm-ffi" in x))
    defines = [
        f"CMAKE_TOOLCHAIN_FILE={source / 'cmake' / 'aarch64.cmake'}",
        f"MERGANSER_TVM_FFI_DIR={libraries / 'tvm_ffi'}",
        "MERGANSER_TESTS=ON",
        "FETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER",  # It would find this processor's.
        *([f"FETCHCONTENT_SOURCE_DIR_GOOGLETEST={GOOGLETEST}"] if GOOGLETEST.exists() else []),
    ]
    return build_wheel(
        source, "aarch64", *defines, MERGANSER_ARCHS="none", _PYTHON_HOST_PLATFORM="linux-aarch64"
    )


def test_under_qemu(source: Path, wheel: Path) -> None:
    qemu, unpacked = ("qemu-aarch64", "-L", SYSROOT), WORK / "aarch64" / "unpacked"
    run(*qemu, source / "build" / "cmake" / "aarch64" / "merganser-tests", "--gtest_brief=1")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(unpacked)
    demo = unpacked / "merganser" / "bin" / "merganser-demo"
    demo.chmod(0o755)
    run(*qemu, demo)


def test_with_python(wheel: Path, python: list[str]) -> None:
    """Every operator's small samples, against float64."""
    ask = [*python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
    version = subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    site = WORK / "aarch64" / "site"
    install_for_aarch64(site, wheel, "pytest", "sympy", "jinja2", "networkx", python=version)
    # This release has no CUDA on aarch64, but pip would add that of the processor that it runs on.
    install_for_aarch64(site, "--no-deps", "torch==2.10.0", python=version)
    run(*python, "-m", "merganser", "info", "--verify", PYTHONPATH=str(site))
    tests = ["tests/test_torch.py", "-k", "test_matches_float64", "-m", "not gpu"]
    run(*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, PYTHONPATH=str(site))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    here = platform.machine()
    parser.add_argument("--processors", nargs="+", choices={here, "aarch64"})
    parser.add_argument("--aarch64-python", type=shlex.split, help="a command that starts one")
    options = parser.parse_args()
    processors = options.processors or [here, "aarch64"]
    crosses = here != "aarch64" and "aarch64" in processors
    if crosses and (missing := [tool for tool in CROSS_TOOLS if not shutil.which(tool)]):
        sys.exit(
            f"The aarch64 wheel needs {' and '.join(missing)}: install g++-aarch64-linux-gnu and "
            f"qemu-user, or leave it out with PROCESSORS={here}"
        )

    for folder in (DIST, WORK):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    sdist = DIST / build_backend.build_sdist(str(DIST))
    run("tar", "-xf", sdist, "-C", WORK)
    [source] = WORK.iterdir()
    done = [sdist.name]
    if here in processors:
        wheel = build_wheel(source, here)
        run(sys.executable, "tools/check_kernels.py", source / "build" / "cmake" / here)
        done.append(f"{wheel.name}: for GPUs {provenance.read(wheel)['architectures'] or 'none'}")
    if crosses:
        wheel = cross_build(source)
        test_under_qemu(source, wheel)
        if options.aarch64_python:
            test_with_python(wheel, options.aarch64_python)
        python = "passed" if options.aarch64_python else "NOT RUN: set AARCH64_PYTHON"
        done.append(f"{wheel.name}: no GPU code; C++ tests and demo passed; Python tests {python}")
    print(f"In {DIST}:", *done, sep="\n  ")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Failed: {shlex.join(map(str, error.cmd))}")
