"""The installed wheel and its command, used from outside the checkout."""

import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import merganser

pytestmark = pytest.mark.installed

EXAMPLES = Path(__file__).parents[1] / "examples"
HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture
def run(tmp_path):
    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_one_wheel_serves_every_python():
    assert "Tag: py3-none-" in distribution("merganser").read_text("WHEEL")


def test_needs_neither_framework(run):
    hide = "import sys; sys.modules.update(torch=None, jax=None, numpy=None)"
    text = run(sys.executable, "-c", f"{hide}; from merganser.cli import main; main(['info'])")
    assert f"Merganser {merganser.__version__}" in text
    assert all(variant in text for variant in ("sm90", "sm80", "cpu"))


def test_the_installed_files_are_those_of_the_wheel(run):
    text = run(sys.executable, "-m", "merganser", "info", "--verify")
    assert all(part in text for part in ("Built for ", "scikit-build-core", "  delta ", "Verified"))


def test_links_no_driver_and_no_framework(run):
    linked = run("ldd", merganser.install_prefix() / "lib" / "libmerganser.so")
    names = [line.split()[0] for line in linked.splitlines()]
    assert "libstdc++.so.6" in names
    assert not [
        name
        for name in names
        if any(part in name for part in ("cud", "cublas", "torch", "omp", "python"))
    ]


def test_demo(run):
    text = run(sys.executable, "-m", "merganser", "demo")
    assert "recurrence on two heads: ok" in text
    assert ("variant sm90" in text) == HOPPER


def test_serving_example(run):
    printed = run(sys.executable, EXAMPLES / "serve.py")
    assert "3 started from the cached prefix" in printed
    assert "match one long prefill" in printed


def test_cpp_example_builds_against_the_wheel(run):
    prefix = run(sys.executable, "-m", "merganser", "info", "--prefix").strip()
    gpu = torch.cuda.is_available()
    run(
        "cmake",
        "-S",
        EXAMPLES / "cpp",
        "-B",
        ".",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        f"-DWITH_CUDA={gpu}",
    )
    run("cmake", "--build", ".")
    variant = "sm90" if HOPPER else "sm80" if gpu else "cpu"
    assert "recalled 1.00 2.00 3.00 4.00" in run("./recall", variant)


@pytest.mark.nvcc
def test_an_epilogue_builds_against_the_wheel(run, tmp_path):
    prefix = run(sys.executable, "-m", "merganser", "info", "--prefix").strip()
    cards = ["-DCMAKE_CUDA_ARCHITECTURES=90a-real"] if HOPPER else []
    run("cmake", "-S", EXAMPLES / "epilogue", "-B", ".", f"-DCMAKE_PREFIX_PATH={prefix}", *cards)
    run("cmake", "--build", ".")
    if torch.cuda.is_available():
        assert "rotated queries are off by" in run("./rotary")
    else:
        assert (tmp_path / "rotary").exists()
