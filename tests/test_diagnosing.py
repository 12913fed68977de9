"""MERGANSER_LOG, NVTX ranges and `merganser selftest`."""

import os
import subprocess
import sys

import pytest
import torch

from cases import direct
from merganser import Tuning, _native, cli
from merganser.selftest import checks, command
from merganser.selftest.checks import Tally
from merganser.tuning import Entry

pytestmark = pytest.mark.installed

# With no framework, which would take seconds to import.
TWO_CALLS = """
import sys; sys.modules.update(torch=None)
import numpy, tvm_ffi
from merganser import _native
x, out = (tvm_ffi.from_dlpack(numpy.ones((3, 17), numpy.float32)) for _ in range(2))
_native.run("softmax", None, x, None, out)
_native.run("softmax", None, x, "cpu", out)
"""

# The least that NVTX takes for a profiler.
PROFILER = r"""
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static nvtxDomainHandle_t create(const char* name) { return (nvtxDomainHandle_t)name; }
static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  return fprintf(stderr, "<%s@%s", (const char*)domain, range->message.ascii);
}
static int pop(nvtxDomainHandle_t domain) { return fputs(">", stderr); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
  const NvtxExportTableCallbacks* callbacks = get(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""


def python(*arguments, cwd=None, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_log_says_what_runs_and_why_not_the_others(tmp_path):
    Tuning([Entry("CPU", "softmax", "any", {"implementation": "cpu"})]).save(tmp_path / "t.json")
    logged = python("-c", TWO_CALLS, cwd=tmp_path, MERGANSER_LOG="1", MERGANSER_TUNING="t.json")
    first, second = logged.stderr.splitlines()
    assert first.startswith("merganser: softmax(x=float32[3,17]")
    assert " on cpu runs cpu; tuned to 'implementation=cpu' by t.json; passed over" in first
    assert " on cpu runs cpu; passed over: sm90 needs tensors on a GPU, got cpu; sm80" in second
    assert python("-c", TWO_CALLS, MERGANSER_LOG="0").stderr == ""


@pytest.mark.nvcc
def test_a_profiler_sees_a_range_for_each_call(tmp_path):
    (tmp_path / "profiler.c").write_text(PROFILER)
    build = ["nvcc", "--shared", "--cudart=none", "-Xcompiler=-fPIC", "-o", "profiler.so"]
    subprocess.run([*build, "profiler.c"], cwd=tmp_path, check=True)
    result = python("-c", TWO_CALLS, NVTX_INJECTION64_PATH=str(tmp_path / "profiler.so"))
    assert result.stderr == 2 * "<Merganser@softmax>"


def test_selftest_needs_neither_the_checkout_nor_pytest(device, tmp_path):
    arguments = ["selftest", "softmax*", "kda_decode", "--device", device]
    hide = "import sys; sys.modules.update(pytest=None, jax=None)"
    program = f"{hide}; from merganser.cli import main; sys.exit(main({arguments}))"
    text = python("-c", program, cwd=tmp_path).stdout
    assert text.startswith("## merganser selftest: passed")
    assert "| softmax_backward | ok " in text
    assert ("sm80" in text) == (device == "cuda")


def test_selftest_has_a_record_for_every_operator():
    assert sorted(record.name for record in command._records([])) == sorted(_native.VARIANTS)


def spoil_output(call):
    call.outputs[0].mul_(1.5)


def overrun(call):
    call.buffers[0].bytes[-1] = 0


def waver(call):
    call.launches = getattr(call, "launches", 0) + 1
    call.outputs[0].view(torch.uint8).flatten()[:1] ^= call.launches % 2


def fault(call):
    raise RuntimeError("CUDA error: an illegal memory access\nadvice")


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (spoil_output, "output 0 is off by"),
        (overrun, "wrote outside its memory"),
        (waver, "the bits of two runs differ"),
        (fault, "an illegal memory access"),
    ],
)
def test_selftest_reports_a_planted_flaw(flaw, message, device, monkeypatch, capsys):
    variant, launch = "cpu" if device == "cpu" else "sm80", direct.Call.launch

    def flawed(call):
        launch(call)
        if (call.name, call.arguments["implementation"]) == ("merge_attention", variant):
            flaw(call)

    monkeypatch.setattr(direct.Call, "launch", flawed)
    assert cli.main(["selftest", "merge_attention", "route", "--device", device]) == 1
    text = capsys.readouterr().out
    assert text.startswith("## merganser selftest: FAILED")
    assert f"- `merge_attention`, `{variant}`, sample `" in text
    assert message in text
    assert ("unfinished" in text) == (flaw is fault)


@pytest.mark.parametrize("operator", ["softmax", "kda_decode"])
def test_selftest_compares_a_variant_with_the_cpu_tier(operator, monkeypatch):
    """The CPU stands in for a GPU."""
    [record], tally, launch = command._records([operator]), Tally(2), direct.Call.launch
    checks.check_variants(record, record.samples[0], {"cpu": tally})
    assert (tally.passed, tally.failures) == (1, {})

    flawed = []

    def flawed_at_first(call):
        launch(call)
        flawed[:] = flawed or [call]
        if call in flawed:
            spoil_output(call)

    monkeypatch.setattr(direct.Call, "launch", flawed_at_first)
    checks.check_variants(record, record.samples[0], {"cpu": tally})
    assert "output 0 is off by" in tally.failures[record.samples[0].name]


@pytest.mark.filterwarnings("ignore:.*skipping")
def test_selftest_enables_an_opt_in_variant_only_while_it_passes(tmp_path):
    path, other = tmp_path / "tuning.json", Entry("CPU", "softmax", "any", {})
    Tuning([other]).save(path)
    tallies = {
        "gemm": {"sm100": Tally(3, passed=2, refused=1), "sm80": Tally(3, passed=3)},
        "gated_linear": {"sm100": Tally(3, refused=3)},
    }
    assert "gemm.sm100" in command._enable(tallies, "B200", path)
    enabled = Entry("B200", "gemm", "any", {"implementation": "sm100"})
    assert list(Tuning.load(path)) == [enabled, other]
    for unsound in (Tally(1, failures={"plain": "wrong"}), Tally(2, passed=1)):
        Tuning([enabled, other]).save(path)
        command._enable(tallies | {"linear": {"sm100": unsound}}, "B200", path)
        assert list(Tuning.load(path)) == [other]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fft"], "operator 'fft': expected one of append_to_cache"),
        (["--device", "tpu"], "--device: expected one of cpu"),
        (["--enable", "/no/such/folder/x.json"], "--enable: cannot write"),
    ],
)
def test_selftest_names_the_mistake(arguments, message, capsys):
    assert cli.main(["selftest", *arguments]) == 2
    assert message in capsys.readouterr().err
