"""`merganser.benchmark`. Nothing here depends on how fast anything is."""

import subprocess
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

import merganser
import merganser.jax
import merganser.torch
from merganser.bench.function import busy_seconds
from merganser.bench.subject import Activity

pytestmark = pytest.mark.installed


def test_the_first_call_is_kept_apart_from_the_rounds(monkeypatch):
    clock, durations = [0.0], iter([100, 50, 50, 3, 1, 2, 40, 4])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def function(x, *, scale):
        clock[0] += scale * next(durations)

    result = merganser.benchmark(function, torch.ones(1), scale=2, rounds=5)
    assert (result.device, result.method, result.peak_bytes) == ("cpu", "wall", None)
    assert (result.first_call_seconds, result.median_seconds, result.spread_seconds) == (200, 6, 4)
    assert str(result).startswith("6000000.0 us (spread 4000000.0) on cpu, by wall over 5 rounds")


def test_busy_time_leaves_out_gaps_overlaps_and_what_is_between_rounds():
    markers = [Activity(start, start + 1, True) for start in (10, 30, 50, 60)]
    work = [Activity(*span, False) for span in ((0, 9), (12, 16), (14, 18), (15, 17), (25, 26))]
    assert busy_seconds([*work, *markers, Activity(40, 49, False)], 2) == [7, 0]
    with pytest.raises(RuntimeError, match="CUPTI saw 0 of 2 rounds"):
        busy_seconds([], 2)


def test_a_closure_or_a_module_shows_its_device():
    x, layer = torch.ones(4, 8), torch.nn.Linear(8, 8)
    assert merganser.benchmark(lambda: merganser.torch.softmax(x), rounds=1).device == "cpu"
    result = merganser.benchmark(lambda layer: layer(x).sum().backward(), layer, rounds=1)
    assert (result.device, result.spread_seconds) == ("cpu", 0)


def on_cpu(*shape):
    return jnp.ones(shape, device=jax.devices("cpu")[0])


def test_a_jax_function_is_traced_once_with_its_options_static():
    traces = []

    def function(arrays, name, *, eps):
        traces.append((name, eps))
        return merganser.jax.rms_norm(arrays["x"], eps=eps)

    result = merganser.benchmark(function, {"x": on_cpu(64, 256)}, "norm", eps=0.1, rounds=3)
    assert traces == [("norm", 0.1)]
    assert (result.method, len(result.seconds)) == ("wall", 3)
    assert 64 * 256 * 4 <= result.peak_bytes < 2 * 64 * 256 * 4


@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_a_donated_array_stays_the_callers_and_is_not_counted(ahead_of_time):
    x, function = on_cpu(1000), jax.jit(lambda x: x + 1, donate_argnums=0)
    function = function.lower(x).compile() if ahead_of_time else function
    assert merganser.benchmark(function, x, rounds=3).peak_bytes == 0
    assert (x == 1).all()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([torch.ones(1)], {}, TypeError, "function: expected a callable, got Tensor"),
        ([abs, 1], {}, ValueError, "cannot tell where the function runs"),
        ([partial(on_cpu, 1)], {}, ValueError, "or take a JAX array"),
        ([abs, torch.ones(1)], {"method": "fast"}, ValueError, "method: expected one of cupti"),
        ([abs, torch.ones(1)], {"method": "graph"}, NotImplementedError, "GPU, got cpu"),
        ([abs, torch.ones(1)], {"rounds": 0}, ValueError, "rounds: expected a positive"),
    ],
)
def test_mistakes(arguments, options, error, message):
    with pytest.raises(error, match=rf"\[benchmark\] .*{message}"):
        merganser.benchmark(*arguments, **options)


@pytest.mark.gpu
def test_a_graph_counts_temporaries_in_its_peak():
    x = torch.ones(1 << 20, device="cuda")
    result = merganser.benchmark(lambda x: (x + 1).sum(), x, method="graph", rounds=3)
    assert (result.device, result.method, len(result.seconds)) == ("cuda:0", "graph", 3)
    assert x.nbytes < result.peak_bytes < 2 * x.nbytes


# CUPTI serves one framework in a process. A copy to the host cannot be captured in a graph.
BY_CUPTI = {
    "torch": "x = torch.ones(64, 4096, device='cuda'); f = lambda x: mg.softmax(x).cpu()",
    "jax": "x = jax.numpy.ones((64, 4096)); f = lambda x: mg.softmax(x) + 1",
}


@pytest.mark.gpu
@pytest.mark.parametrize("framework", BY_CUPTI)
def test_cupti_sees_every_round_and_needs_one_framework(framework, tmp_path):
    [other] = BY_CUPTI.keys() - {framework}
    program = f"""
import sys; sys.modules["{other}"] = None
import {framework}, merganser, merganser.{framework} as mg
{BY_CUPTI[framework]}
for _ in range(2):
    result = merganser.benchmark(f, x, rounds=5)
    assert result.method == "cupti" and len(result.seconds) == 5 and min(result.seconds) > 0
    assert result.peak_bytes >= x.nbytes
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
