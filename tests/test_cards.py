"""What the library may not assume: a whole card, its own CUDA context, a driver that works."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import merganser.torch as mg
from merganser import _native

# As much of libcuda.so.1 as the CUDA runtime asks for before it gives up.
MOCK_DRIVER = r"""
#include <string.h>

int cuInit(unsigned flags) { return 999; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuGetProcAddress_v2(const char* name, void** found, int version, long flags, int* status) {
  *found = !strcmp(name, "cuInit")               ? (void*)cuInit
           : !strcmp(name, "cuDriverGetVersion") ? (void*)cuDriverGetVersion
           : !strcmp(name, "cuGetProcAddress")   ? (void*)cuGetProcAddress_v2
                                                 : 0;
  if (status) *status = !*found;
  return 0;
}
"""
COMPLAINTS = {
    "old": "too old: it supports CUDA 11.8",
    "failing": "driver is broken",
    "empty": "driver is broken",
    "damaged": "driver is broken",
}


def run(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=240,
    )


def test_operators_run_in_green_contexts(device):
    sizes = ["8", "16", "64"] if device == "cuda" else []
    result = run(Path(__file__).with_name("green_contexts.py"), device, *sizes)
    assert result.stdout.endswith("done\n"), result.stdout[-300:] + result.stderr


def test_a_product_runs_as_the_first_call_of_a_thread(device):
    x = torch.ones(128, 128, dtype=torch.bfloat16, device=device)
    mg.linear(x, x)  # Its memory goes to the thread's call, which so needs no context of PyTorch's.
    with ThreadPoolExecutor(1) as thread:
        assert (thread.submit(mg.linear, x, x).result() == 128).all()


@pytest.fixture
def with_driver(tmp_path):
    """Runs the command with a mock libcuda.so.1."""
    if not _native.build()["cuda"]:
        pytest.skip("this build never loads the driver")

    def command(kind, *arguments):
        library = tmp_path / "libcuda.so.1"
        if kind == "damaged":
            library.write_bytes(bytes(4096))
        else:
            version = f"-DVERSION={11080 if kind == 'old' else 99000}"
            build = ["cc", "-shared", "-fPIC", version, "-o", library, "-x", "c", "-"]
            source = "" if kind == "empty" else MOCK_DRIVER
            subprocess.run(build, input=source, text=True, check=True)
        program = f"import sys; from merganser.cli import main; sys.exit(main({list(arguments)}))"
        paths = [str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        return run("-c", program, LD_LIBRARY_PATH=":".join(paths))

    return command


@pytest.mark.parametrize("kind", COMPLAINTS)
def test_info_says_what_is_wrong_with_the_driver(kind, with_driver):
    result = with_driver(kind, "info")
    assert COMPLAINTS[kind] in result.stdout, result.stderr
    assert "No GPU found" not in result.stdout


def test_the_demo_says_that_the_driver_is_too_old(with_driver):
    result = with_driver("old", "demo")
    assert COMPLAINTS["old"] in result.stderr
    assert "CPU, variant cpu" in result.stdout


def test_selftest_fails_with_a_driver_that_is_too_old(with_driver):
    result = with_driver("old", "selftest", "softmax")
    assert result.returncode == 1
    assert result.stdout.startswith("## merganser selftest: FAILED")
    assert COMPLAINTS["old"] in result.stdout


def test_a_working_or_absent_driver_is_no_problem(device):
    assert _native.driver_problem() is None
