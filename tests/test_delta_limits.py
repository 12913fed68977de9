"""Fast gates, resets and NaN, where the delta rule runs on the CPU, in XLA or token by token."""

from functools import cache, partial

import jax
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import convolution, decode, kda
from cases.record import assert_close, assert_same_bits, moved
from in_jax import split, to_torch

RECORD = decode.RECORDS[0]
RULES = ["kda", "gated_delta_rule"]
each_rule = pytest.mark.parametrize("rule", RULES)
each_tier = pytest.mark.parametrize("tier", ["cpu", "xla"])
LEAVES = ("q", "k", "v", "g", "beta", "initial_state")


@cache
def lowered(name, options):
    function = partial(getattr(merganser.jax, name), implementation="xla", **dict(options))

    def with_gradients(leaves, others, upstream):
        outputs, pull_back = jax.vjp(lambda given: function(**given, **others), leaves)
        return outputs, *pull_back(tuple(upstream))

    return jax.jit(with_gradients, compiler_options={"xla_backend_optimization_level": 0})


def differentiate(name, arguments, leaves, upstream, tier):
    """The outputs, and the gradients by name. The tier "float64" is the reference."""
    if tier == "xla":
        arrays, options = split(arguments, "cpu")
        given = {leaf: arrays.pop(leaf) for leaf in leaves}
        function = lowered(name, tuple(options.items()))
        outputs, gradients = function(given, arrays, [x.numpy() for x in upstream])
        return to_torch(outputs), dict(zip(gradients, to_torch(gradients.values()), strict=True))
    dtype = torch.float64 if tier == "float64" else torch.float32
    given = {leaf: arguments[leaf].to(dtype, copy=True).requires_grad_() for leaf in leaves}
    outputs = (kda.reference if tier == "float64" else getattr(mg, name))(**arguments | given)
    gradients = torch.autograd.grad(outputs, list(given.values()), [x.to(dtype) for x in upstream])
    return [x.detach() for x in outputs], dict(zip(leaves, gradients, strict=True))


def inputs(rule, heads):
    """Two packed sequences, and gradients for the results."""
    options = {"keys": 16, "values": 16, "dtype": kda.FP32, "boundaries": [0, 70, 120]}
    arguments = kda.inputs(120, heads, gate="log", **options)
    if rule != "kda":
        arguments["g"] = arguments["g"][..., 0].contiguous()
    generator = torch.Generator().manual_seed(1)
    like = arguments["v"], arguments["initial_state"]
    return arguments, [torch.randn(x.shape, generator=generator) for x in like]


@each_tier
@each_rule
def test_every_head_has_its_gate_gradient(rule, tier):
    arguments, upstream = inputs(rule, 6)
    g = arguments["g"]
    for head, log_decay in enumerate([-0.01, -12, -30, -80]):
        g[:, :, head] = log_decay
    g[:, :, 4:] = -0.01
    g[:, ::3, 4], g[:, 5::7, 5] = -30, -torch.inf
    outputs, gradients = differentiate(rule, arguments, LEAVES, upstream, tier)
    exact_outputs, exact = differentiate(rule, arguments, LEAVES, upstream, "float64")
    assert_close([*outputs, *map(gradients.get, LEAVES)], [*exact_outputs, *exact.values()], 1e-4)

    fast = (slice(None), slice(None, None, 3), 4)
    parts = [("g", fast), *(("g", (0, slice(None), head)) for head in range(6))]
    for name, part in [*parts, *(("initial_state", (slice(None), head)) for head in range(6))]:
        got, wanted = gradients[name][part].double(), exact[name][part]
        assert (got - wanted).norm() <= 0.05 * wanted.norm(), (name, part)
    assert not gradients["g"][:, 5::7, 5].any()


@each_tier
@each_rule
def test_a_gate_of_minus_infinity_resets_the_state(rule, tier):
    arguments, upstream = inputs(rule, 6)
    arguments["g"].fill_(-0.001)[:, 45] = -torch.inf
    arguments["v"][:, 45:70] = upstream[0][:, :45] = 0
    (out, state), gradients = differentiate(rule, arguments, LEAVES, upstream, tier)
    assert not out[:, 45:70].any()
    assert not state[0].any()
    assert not gradients["v"][:, :45].any()
    assert not gradients["initial_state"][0].any()
    assert all(x.isfinite().all() for x in gradients.values())


@pytest.mark.parametrize("tier", ["library", "xla"])
@pytest.mark.parametrize("log_decay", [-0.2, -0.6, -12, -30, -80, -torch.inf])
def test_decoding_decays_exactly_however_fast(log_decay, tier, device):
    arguments = decode.KDA_INPUTS(gate="log", beta_sigmoid=False)
    arguments["g"].fill_(log_decay)
    arguments["beta"].zero_()
    arguments["state"] *= 1e6  # so that none of it underflows
    wanted = arguments["state"].double() * arguments["g"][:, 0, ..., None].double().exp()
    if tier == "xla":
        arrays, options = split(arguments, device)
        _, state = to_torch(merganser.jax.kda_decode(**arrays, **options, implementation="xla"))
    else:
        arguments = moved(arguments, device)
        mg.kda_decode(**arguments)
        state = arguments["state"].cpu()
    assert (state - wanted).norm() <= decode.EXACT * wanted.norm()


def assert_isolated(name, arguments, leaves, upstream, tier, spoiled):
    """Sequence `spoiled` of two becomes NaN throughout, and the other must keep its bits."""
    edges = arguments["cu_seqlens"].tolist()

    def part(x, sequence):
        is_state = len(x) == 2
        return x[sequence] if is_state else x[0, edges[sequence] : edges[sequence + 1]]

    def others_results():
        outputs, gradients = differentiate(name, arguments, leaves, upstream, tier)
        return [part(x, 1 - spoiled) for x in (*outputs, *gradients.values())]

    clean = others_results()
    for x in (*(arguments[leaf] for leaf in leaves), *upstream):
        part(x, spoiled).fill_(torch.nan)
    assert_same_bits(others_results(), clean)


@each_tier
@each_rule
@pytest.mark.parametrize("spoiled", [0, 1])
def test_nan_stays_in_its_sequence(spoiled, rule, tier):
    arguments, upstream = inputs(rule, 6)
    assert_isolated(rule, arguments, LEAVES, upstream, tier, spoiled)


def convolution_inputs(boundaries):
    arguments = convolution.backward_inputs((1, 20, 8), kda.FP32, boundaries=[0, 9, 20])
    upstream = [arguments.pop(name) for name in ("grad_out", "grad_final_state")]
    return arguments | {"cu_seqlens": torch.tensor(boundaries)}, upstream


@each_tier
@pytest.mark.parametrize("spoiled", [0, 1])
@pytest.mark.parametrize("middle", [1, 9, 19])
def test_nan_stays_in_its_sequence_through_the_convolution(middle, spoiled, tier):
    arguments, upstream = convolution_inputs([0, middle, 20])
    assert_isolated("causal_conv1d", arguments, ("x", "initial_state"), upstream, tier, spoiled)
