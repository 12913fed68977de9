"""`out=` in PyTorch, for every function that has it."""

import inspect

import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import PUBLIC, as_tuple
from cases.record import assert_same_bits, moved, transposed
from merganser.torch._frontend import FRONTEND

RECORDS = [record for record in PUBLIC if record.name in FRONTEND.into]
# With no other result, one that is absent, one that is there, and two pools.
ONE_OF_EACH = ("moe", "paged_attention", "kda", "kda_decode_step")
each_function = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)


def prepared(record, device):
    """A function of `out` that gives the results and then the pools, and what it gives for None."""
    arguments = moved(record.samples[0].make(), device)

    def call(out):
        pools = {name: arguments[name].clone() for name in record.operator.updated}
        return *as_tuple(getattr(mg, record.name)(**arguments | pools, out=out)), *pools.values()

    return call, call(None)


def test_attention_the_delta_rule_the_norms_and_the_experts_have_it():
    names = [n for n in mg.__all__ if n.startswith(("kda", "gated_delta", "causal_conv"))]
    for name in (*names, "attention", "paged_attention", "mla_attention", "rms_norm", "moe"):
        assert inspect.signature(getattr(mg, name)).parameters["out"].default is None


@each_function
def test_writes_a_slice_of_a_buffer(record, device):
    call, expected = prepared(record, device)
    buffer = expected[0].new_full((3, *expected[0].shape), 7)
    out = buffer[1]
    results = call(out)
    assert results[0] is out
    assert_same_bits(results, expected)
    assert (buffer[::2] == 7).all()


@each_function
def test_takes_any_strides(record, device):
    call, expected = prepared(record, device)
    results = call(transposed(-1, -2)(torch.zeros_like(expected[0])))
    assert_same_bits([x.contiguous() for x in results], expected)


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(r, id=r.name, marks=[] if r.name in ONE_OF_EACH else [pytest.mark.exhaustive])
        for r in RECORDS
    ],
)
def test_compiles_into_one_graph(record, device):
    call, expected = prepared(record, device)
    buffer = expected[0].new_zeros(2, *expected[0].shape)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    results = torch.compile(lambda: call(buffer[1]), fullgraph=True, backend=backend)()
    assert_same_bits([*results, buffer[1]], [*expected, expected[0]])


@pytest.mark.gpu
@each_function
def test_a_graph_replays_into_it(record):
    call, expected = prepared(record, "cuda")
    out, graph = torch.zeros_like(expected[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(out)
    graph.replay()
    assert_same_bits([out], expected[:1])


@each_function
def test_another_shape_is_refused(record):
    call, expected = prepared(record, "cpu")
    with pytest.raises(ValueError, match=rf"\[{record.name}\] out: expected"):
        call(expected[0].new_empty(*expected[0].shape[:-1], 1))


@pytest.mark.parametrize("compiled", [False, True])
def test_further_results_and_leading_axes(compiled):
    q, k, v = torch.randn(3, 2, 3, 5, 2, 8, generator=torch.Generator().manual_seed(0))

    def both(first, second):
        attended, lse = mg.attention(q, k, v, return_lse=True, out=first)
        return attended, lse, *mg.rms_norm(attended, residual=v, out=second)

    torch.compiler.reset()
    run = (
        torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else both
    )
    buffers, expected = [torch.empty_like(q) for _ in range(2)], both(None, None)
    assert_same_bits([*run(*buffers), *buffers], [*expected, *expected[::2]])


def test_nothing_of_its_size_is_allocated(monkeypatch):
    x, out = torch.randn(2, 4, 8)
    monkeypatch.setattr("merganser.torch._launch.empty_like", None)
    assert torch.allclose(mg.rms_norm(x, out=out), torch.rms_norm(x, [8], eps=1e-6))


def test_mistakes_are_named():
    x, q = torch.randn(4, 8), torch.randn(2, 3, 5, 2, 8)
    with pytest.raises(ValueError, match="out: expected memory of its own"):
        mg.rms_norm(x, out=x)
    with pytest.raises(ValueError, match="out: expected dtype float16, as out_dtype says"):
        mg.rms_norm(x, out_dtype=torch.float16, out=torch.empty_like(x))
    with pytest.raises(TypeError, match="out: expected Tensor, got list"):
        mg.rms_norm(x, out=[])
    with pytest.raises(ValueError, match=r"out: expected leading axes \[2, 3\]"):
        mg.attention(q, q, q, out=torch.empty(3, 2, 5, 2, 8))
    with pytest.raises(ValueError, match="out: expected its first 2 axes to merge"):
        mg.attention(q, q, q, out=transposed(0, 1)(q))
    with pytest.raises(NotImplementedError, match="out: it is for PyTorch"):
        merganser.jax.rms_norm(x.numpy(), out=x.numpy())


def test_it_gives_no_gradient_and_autograd_sees_the_write():
    x, weight, out = torch.randn(4, 8), torch.ones(8, requires_grad=True), torch.zeros(4, 8)
    with pytest.raises(NotImplementedError, match="weight: it requires a gradient"):
        mg.rms_norm(x, weight, out=out)
    loss = (out * weight).sum()
    with torch.no_grad():
        mg.rms_norm(x, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
