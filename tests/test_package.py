"""The installed wheel and its command, used from outside the checkout."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import merganser
from merganser import cli
from merganser.bench import kda as kda_bench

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
    assert "match one long prefill" in run(sys.executable, EXAMPLES / "serve.py")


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


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_epilogue_builds_against_the_wheel(run, tmp_path):
    prefix = run(sys.executable, "-m", "merganser", "info", "--prefix").strip()
    cards = ["-DCMAKE_CUDA_ARCHITECTURES=90a-real"] if HOPPER else []
    run("cmake", "-S", EXAMPLES / "epilogue", "-B", ".", f"-DCMAKE_PREFIX_PATH={prefix}", *cards)
    run("cmake", "--build", ".")
    if torch.cuda.is_available():
        assert "rotated queries are off by" in run("./rotary")
    else:
        assert (tmp_path / "rotary").exists()


def test_bench_writes_a_table_and_json(device, tmp_path, capsys):
    report = tmp_path / "report.json"
    cases = ["kda_fwd/T100_H2", "kda_fwd/2x40_H1_log_fp32"]
    cases += [
        "top_k/9x70_k5",
        "top_k/3x2000_k40_bf16_sorted",
        "route/9x64_k4",
        "route/9x64_k4_groups",
    ]
    cases += ["kda_decode/B2_H2", "gdn_decode/B3_H2_vk_bf16_indexed"]
    cases += ["kda_decode_step/B3_H1_indexed", "gdn_decode_step/B2_H4_vk"]
    cases += [
        f"{op}_{way}/9x70"
        for op in ("rms_norm", "softmax", "cross_entropy")
        for way in ("fwd", "bwd")
    ]
    cases += [f"conv_{way}/2x9x24" for way in ("fwd", "bwd", "decode")] + ["conv_bwd/varlen_8"]
    cases += [f"gemm{kind}/40x136x264" for kind in ("", "_dx", "_dw", "_gelu", "_swiglu", "_fp8")]
    cases += ["linear_cross_entropy/9x16x70"]
    cases += [f"moe_{op}/9x2x24" for op in ("sort", "gather", "scatter", "combine", "combine_bwd")]
    cases += [f"grouped_gemm{kind}/E5_K144_N136_M40_skewed" for kind in ("", "_train", "_fp8")]
    cases += [f"moe{kind}/D144_E5_K2_I128_T9" for kind in ("", "_train", "_fp8")]
    options = ["--device", device, "--no-peers", "--rounds", "2", "--json", str(report)]
    assert cli.main(["bench", *cases, *options]) == 0
    assert cases[0] in capsys.readouterr().out
    results = json.loads(report.read_text())["cases"]
    assert list(results) == cases
    assert all(result["contenders"]["merganser"]["right"] for result in results.values())


def test_bench_reports_wrong_and_failing_peers(monkeypatch, capsys):
    def peers(arguments):
        wrong = torch.zeros_like(arguments["v"]), arguments["initial_state"]
        return {"lazy": lambda: lambda: wrong, "broken": lambda: 1 / 0}

    monkeypatch.setattr(kda_bench, "_peers", peers)
    assert cli.main(["bench", "kda_fwd/T9_H1", "--device", "cpu", "--rounds", "1"]) == 0
    text = capsys.readouterr().out
    assert "WRONG" in text
    assert "broken failed with ZeroDivisionError" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fft/1x1"], "case 'fft/1x1': expected one of kda_fwd"),
        (["kda_fwd/[b]T0"], "case 'kda_fwd/[b]T0': expected T<tokens>"),
        (["kda_fwd/T99999999999_H96"], "case 'kda_fwd/T99999999999_H96': "),
        (["--device", "tpu"], "--device: expected one of cpu"),
        (["--json", "/no/such/folder/x.json"], "--json: cannot write"),
        (["kda_fwd/T9_H1", "--implementation", "best"], "implementation: expected one of"),
    ],
)
def test_bench_names_the_mistake(arguments, message, capsys):
    assert cli.main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
