"""The clamp of a gated product, and what activations make of NaN, infinities and huge values."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close as assert_elements_close

import merganser.torch as mg
from cases import gemm, grouped, layers, moe
from cases.gemm import ACTIVATIONS, GATED_ONLY, through_activation
from cases.gemm import GEMM as RECORD
from cases.record import assert_close, assert_same_bits, gradients_of, moved
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from either_way import implementations, run

INF, NAN = math.inf, math.nan
each_product = pytest.mark.parametrize("implementation", implementations(RECORD))
each_grouped = pytest.mark.parametrize("implementation", implementations(moe.MOE))

# At -inf, at +inf, and the slopes there.
LIMITS = {
    "identity": (-INF, INF, 1, 1),
    "relu_sq": (0, INF, 0, INF),
    "sigmoid": (0, 1, 0, 0),
    "tanh": (-1, 1, 0, 0),
    **dict.fromkeys(("relu", "gelu", "gelu_tanh", "quick_gelu", "silu"), (0, INF, 0, 1)),
}


def of_epilogues(z, implementation, **options):
    """The activation of z and the gradient of z: from the forward epilogue and the backward sweep,
    and then from the backward epilogue. The products are zeros and ones."""
    columns = z.shape[1] // (2 if "gate_layout" in options else 1)
    a, b = torch.full((len(z), 8), 1 / 8, dtype=BF16), torch.ones(8, z.shape[1], dtype=BF16)
    forward = {"a": 0 * a, "b": b, "c": z, "out_dtype": "float32"}
    backward = {"a": a, "b": b[:, :columns], "pre_activation": z}
    yield run("gemm", implementation, forward | options, ["c"])
    yield run("gemm_activation_gradient", implementation, backward | options)[::-1]


@each_product
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_infinities_and_huge_values_give_the_limits_and_nan_stays(implementation, activation):
    sizes = torch.tensor([200, 6e4, 1e13, 1e19, 1e30, 3e38])
    finite = torch.cat([-sizes, sizes, torch.zeros(1)])
    slopes, values = through_activation(finite, torch.ones(13), activation)
    left, right, left_slope, right_slope = LIMITS[activation]
    nan_slope = 1 if activation in ("identity", "relu") else NAN  # as in PyTorch
    z = torch.cat([finite, torch.tensor([-INF, INF, NAN])])[None]
    expected = [
        torch.cat([values.float(), torch.tensor([left, right, NAN])])[None],
        torch.cat([slopes.float(), torch.tensor([left_slope, right_slope, nan_slope])])[None],
    ]
    for results in of_epilogues(z, implementation, activation=activation):
        assert_elements_close(results, expected, rtol=1e-5, atol=1e-6, equal_nan=True)


@each_product
@pytest.mark.parametrize("layout", ["concat", "interleaved"])
@pytest.mark.parametrize(("activation", "limit"), [("swiglu_oai", None), ("situ", 7), ("silu", 7)])
def test_the_clamp_takes_infinities_and_keeps_nan(implementation, layout, activation, limit):
    """An element at the limit still has its gradient."""
    gates = torch.tensor([INF, -INF, 7, 8, -8, 1, 1, 1, 1, 1, 1, 1, 9, 1, NAN, 1])
    ups = torch.tensor([2, 2, 2, 2, 2, INF, -INF, 7, -7, 8, -8, 1, 9, 1, 9, NAN])
    join = partial(torch.stack, dim=0 if layout == "concat" else 1)
    z = join([gates, ups]).view(1, -1)
    far = z.nan_to_num(NAN, 1e30, -1e30)
    gradient, out = through_activation(far, torch.ones(1, 16), activation, layout, 7)
    # PyTorch's clamp would stop the gradient of a NaN.
    grad_gates, grad_ups = gemm.gates_and_ups(gradient[0], layout)
    grad_gates[14] = NAN
    grad_ups[15] = NAN if activation == "situ" else grad_ups[13]
    options = {"activation": activation, "gate_layout": layout, "gate_limit": limit}
    for results in of_epilogues(z, implementation, **options):
        expected = [out.float(), gradient.float()]
        assert_elements_close(results, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@each_product
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATED_ONLY])
def test_every_activation_takes_a_limit(implementation, activation):
    z = 2 * normal((40, 96), FP32, 0)
    options = {"activation": activation, "gate_layout": "concat", "gate_limit": 1.5}
    expected = through_activation(z, torch.ones(40, 48), **options)[::-1]
    for results in of_epilogues(z, implementation, **options):
        assert_close(results, expected, 2e-5)


def assert_matches_float64(name, reference, implementation, arguments, leaves):
    """With a deviation of 6, many pre-activations lie within a rounding of the limit. A backward
    pass that put them on its other side would be about 4% off."""
    exact = {leaf: arguments[leaf].double().requires_grad_() for leaf in leaves}
    out = reference(**arguments | exact)[0]
    upstream = normal(out.shape, BF16, 9)
    expected = [out, *gradients_of([out], list(exact.values()), [upstream])]
    results = run(name, implementation, arguments, leaves, upstream)
    assert_close(results, expected, 2 * TOLERANCES[BF16])


each_limit = pytest.mark.parametrize(
    ("activation", "limit"), [("swiglu_oai", None), ("swiglu_oai", INF), ("silu", 4.4)]
)


@each_product
@each_limit
@pytest.mark.parametrize("layout", ["concat", "interleaved"])
def test_a_layers_gradient_follows_its_forward_clamp(implementation, activation, limit, layout):
    options = {"activation": activation, "gate_limit": limit, "layout": layout}
    layer = layers.layer_inputs((150,), 256, **options)
    layer["x"] *= 6
    assert_matches_float64(
        "gated_linear", layers.layer_reference, implementation, layer, ["x", "bias"]
    )
    both = layers.mlp_inputs((150,), 128, **options)
    both["x"] *= 6
    assert_matches_float64("mlp", layers.mlp_reference, implementation, both, ["x", "up", "down"])


@each_grouped
@each_limit
def test_the_experts_gradient_follows_their_forward_clamp(implementation, activation, limit):
    arguments = moe.moe_inputs((60, 3), i=128, activation=activation, gate_limit=limit)
    arguments["x"] *= 6
    assert_matches_float64("moe", moe.moe_reference, implementation, arguments, moe.MOE_INPUTS)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", ["160x256", "160x256:2x1x1", "128x256", "64x128"])
def test_each_grouped_hopper_tile_clamps(tiling):
    options = {"activation": "swiglu_oai", "gate_layout": "concat", "tiling": tiling}
    arguments = grouped.grouped_inputs((1, 40, 0, 333), 380, 64, 400, bias=None, **options)
    arguments["x"] *= 6
    leaves = ["x", "weight"]
    assert_matches_float64("grouped_gemm", grouped.grouped_reference, "sm90", arguments, leaves)


def test_training_does_not_change_the_forward_pass(device):
    arguments = moved(layers.layer_inputs((150,), 256, activation="swiglu_oai"), device)
    arguments["x"] *= 6
    served = mg.gated_linear(**arguments)
    arguments["x"].requires_grad_()
    assert_same_bits([mg.gated_linear(**arguments).detach()], [served])


def with_random_weights(module, device):
    """The gates' deviation is about 6. All values fit float16, which a GPU's products then take."""
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = normal(parameter.shape, FP16, seed).float()
    return module.to(device), (FP32, 1e-5) if device == "cpu" else (FP16, 4 * TOLERANCES[FP16])


def assert_same_training(ours, theirs, leaves, tolerance):
    upstream = normal(theirs.shape, FP16, 0).to(theirs) / 16
    results = [(out, *torch.autograd.grad(out, leaves, upstream)) for out in (ours.float(), theirs)]
    assert_close(*results, tolerance)


def test_matches_the_block_of_gpt_oss(device):
    from transformers.models.gpt_oss import modeling_gpt_oss as model

    config = model.GptOssConfig(hidden_size=32, intermediate_size=48, num_local_experts=8)
    block, (dtype, tolerance) = with_random_weights(model.GptOssMLP(config), device)
    x = normal((50, 32), FP16, 9).float().to(device).requires_grad_()
    router, experts = block.router, block.experts

    weights, ids = mg.route(x @ router.weight.T + router.bias, router.top_k)
    token_of_row, row_of_slot, sizes = mg.sort_by_expert(ids, 8)
    hidden = mg.grouped_gemm(
        x.to(dtype),
        experts.gate_up_proj.to(dtype),
        sizes,
        bias=experts.gate_up_proj_bias,
        row_indices=token_of_row,
        activation="swiglu_oai",
        gate_layout="interleaved",
    )
    rows = mg.grouped_gemm(hidden, experts.down_proj.to(dtype), sizes, bias=experts.down_proj_bias)
    ours = mg.combine_rows(rows, row_of_slot, weights)
    assert_same_training(ours, block(x[None])[0][0], (x, *block.parameters()), tolerance)


def test_matches_the_experts_of_deepseek_v4(device):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

    config = model.DeepseekV4Config(hidden_size=32, moe_intermediate_size=48, n_routed_experts=8)
    experts, (dtype, tolerance) = with_random_weights(model.DeepseekV4Experts(config), device)
    x = normal((50, 32), FP16, 9).float().to(device).requires_grad_()
    weights, ids = mg.route(normal((50, 8), FP32, 8).to(device), 2)
    leaves = x, experts.gate_up_proj, experts.down_proj
    ours = mg.moe(*(t.to(dtype) for t in leaves), ids, weights, gate_limit=config.swiglu_limit)
    assert_same_training(ours, experts(x, ids.long(), weights), leaves, tolerance)
