"""What the convolution promises beyond the general suites."""

from functools import partial
from itertools import pairwise

import pytest
import torch

import merganser.torch as mg
from cases.convolution import FORWARD as RECORD
from cases.convolution import decode_inputs, inputs
from cases.record import assert_close, assert_same_bits, misaligned, moved
from harness import Call, variants

each_variant = pytest.mark.parametrize("variant", variants(RECORD))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("taps", [2, 3, 4])
@pytest.mark.parametrize("transposed_pool", [False, True])
def test_decode_gives_the_bits_of_prefill(dtype, taps, transposed_pool, device):
    arguments = moved(inputs((3, 40, 264), dtype, taps=taps), device)
    whole = mg.causal_conv1d(**arguments)
    x, pool = arguments.pop("x"), arguments.pop("initial_state")
    pool = pool.mT.contiguous().mT if transposed_pool else pool
    steps = [mg.causal_conv1d_decode(s, state=pool, **arguments) for s in x.split([1, 2, 4, 33], 1)]
    assert_same_bits([torch.cat(steps, 1), pool], whole)


def test_a_sequence_has_the_same_bits_alone_packed_and_misaligned(device):
    edges = [0, 5, 5, 6, 300, 1000]
    arguments = moved(inputs((1, 1000, 64), torch.float32, boundaries=edges), device)
    x, states, boundaries = (arguments.pop(name) for name in ("x", "initial_state", "cu_seqlens"))

    def run(x, states, **options):
        x = x.detach().requires_grad_()
        out, final = mg.causal_conv1d(x, initial_state=states, **arguments, **options)
        return out.detach(), *torch.autograd.grad(out, x, out), final.detach()

    out, gradient, final = run(x, states, cu_seqlens=boundaries)
    for n, (begin, end) in enumerate(pairwise(edges)):
        alone = run(misaligned(x[:, begin:end]), states[n : n + 1])
        assert_same_bits(alone, [out[:, begin:end], gradient[:, begin:end], final[n : n + 1]])


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_a_nan_reaches_only_as_far_as_the_filter(taps, device):
    arguments = moved(inputs((1, 40, 8), taps=taps), device)
    x = arguments["x"]
    x[0, 14] = torch.nan
    out, _ = mg.causal_conv1d(**arguments | {"x": x.requires_grad_()})
    [gradient] = torch.autograd.grad(out, x, torch.ones_like(out))
    tokens = [y[0].isnan().any(-1).nonzero().flatten().tolist() for y in (out, gradient)]
    assert tokens == [list(range(14, 14 + taps)), list(range(15 - taps, 14 + taps))]


def test_padded_rows_may_hold_nan_and_change_no_slot(device):
    arguments = decode_inputs((3, 1, 24), indices=(-1, 2**32, 1), index_dtype=torch.int64)
    arguments = moved(arguments | {"null_slot": 1}, device)
    arguments["x"].fill_(torch.nan)
    before = arguments["state"].clone()
    assert not mg.causal_conv1d_decode(**arguments).any()
    assert_same_bits([arguments["state"]], [before])


@pytest.mark.parametrize("lead", [(), (2, 3)])
def test_takes_any_leading_axes(lead, device):
    arguments = moved(inputs((torch.Size(lead).numel(), 9, 16)), device)

    def unfolded(x):
        return x.view(*lead, *x.shape[1:])

    changes = {name: unfolded(arguments[name]) for name in ("x", "initial_state")}
    torch.compiler.reset()
    compiled = torch.compile(mg.causal_conv1d, fullgraph=True, backend="aot_eager")
    wanted = [unfolded(x) for x in mg.causal_conv1d(**arguments)]
    assert_same_bits(compiled(**arguments | changes), wanted)


@pytest.mark.gpu
def test_a_graph_replays_with_new_boundaries():
    make = partial(inputs, (1, 128, 24))
    call = Call(RECORD, "sm80", make(boundaries=[0, 64, 128]))
    graph = call.capture()
    call.arguments["cu_seqlens"][1] = 1
    assert_close(call.run(graph.replay), RECORD.reference(**make(boundaries=[0, 1, 128])), 2**-8)


@pytest.mark.gpu
def test_offsets_pass_32_bits():
    arguments = moved(inputs((3, 20, 64)), "cuda")
    wanted = mg.causal_conv1d(**arguments)
    x, states = arguments.pop("x"), arguments.pop("initial_state")
    memory = x.new_empty(2**31 + x.numel())

    def far_apart(y):
        return memory.as_strided(y.shape, (2**30, *y.stride()[1:])).copy_(y)

    assert_same_bits(mg.causal_conv1d(far_apart(x), initial_state=states, **arguments), wanted)
    pool = far_apart(states)
    assert_same_bits([mg.causal_conv1d_decode(x, state=pool, **arguments), pool], wanted)
