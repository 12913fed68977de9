"""What the general suites leave out, of grouped_gemm and moe."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

import merganser.torch as mg
from cases import experts
from cases.record import assert_close, assert_same_bits, transposed
from cases.rowwise import FP32, normal
from merganser.compat import tokamax
from test_tokamax import assert_same_function

RECORD = experts.MOE


def test_empty_experts_and_unused_rows_get_exact_zeros():
    arguments = experts.grouped_inputs(experts.UNEVEN, 3300, 16, 24, activation="sigmoid")
    leaves = [arguments[name].requires_grad_() for name in ("x", "weight", "bias")]
    out = mg.grouped_gemm(**arguments)
    used = sum(experts.UNEVEN)
    upstream = torch.ones_like(out)
    upstream[used:] = torch.nan
    grad_x, *per_expert = torch.autograd.grad(out, leaves, upstream)
    assert not out[used:].any()
    assert not grad_x[used:].any()
    for gradient in per_expert:
        assert gradient.isfinite().all()
        assert gradient.flatten(1).any(1).tolist() == [size > 0 for size in experts.UNEVEN]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": (5, -3)}, "group_sizes: expected entry 1 from 0 to 19, .* got -3"),
        ({"sizes": (20, 0, 5)}, "group_sizes: expected entry 2 from 0 to 4, .* 24 rows, got 5"),
        ({"sources": 11, "choices": (11,)}, "row_indices: expected entry 0 below 11, got 11"),
    ],
)
def test_checking_names_bad_sizes_and_indices(options, message, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    mg.grouped_gemm(**experts.grouped_inputs((20, 0, 4), sources=11))
    with pytest.raises(ValueError, match=message):
        mg.grouped_gemm(**experts.grouped_inputs(**options))


def test_checking_names_an_expert_that_is_not_there(monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    mg.moe(**experts.moe_inputs())
    with pytest.raises(ValueError, match="expert_ids: expected entry 0 below 6, got 6"):
        mg.moe(**experts.moe_inputs(choices=(6,)))


@pytest.mark.parametrize("name", experts.MOE_INPUTS)
def test_one_gradient_alone_has_the_same_bits(name):
    def gradient(*wanted):
        arguments = experts.moe_inputs()
        for each in wanted:
            arguments[each].requires_grad_()
        return torch.autograd.grad(mg.moe(**arguments).sum(), arguments[name])

    assert_same_bits(gradient(name), gradient(*experts.MOE_INPUTS))


def test_leading_axes_need_not_merge():
    def results(change):
        arguments = experts.moe_inputs((2, 5, 4))
        arguments |= {name: change(arguments[name]) for name in ("x", "expert_ids", "weights")}
        out = mg.moe(**arguments | {"x": arguments["x"].requires_grad_()})
        upstream = change(normal(out.shape, out.dtype, 5))
        return out, *torch.autograd.grad(out, arguments["x"], upstream)

    assert_same_bits(results(transposed(0, 1)), results(torch.clone))


def assert_matches_block(block, shared, **routing):
    torch.manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, upstream = normal((2, 25, 32), FP32, 0).requires_grad_(), normal((2, 25, 32), FP32, 1)

    def results(out):
        return out, *torch.autograd.grad(out, (x, *block.parameters()), upstream)

    weights, ids = mg.route(x @ block.gate.weight.T, block.gate.top_k, **routing)
    ours = mg.moe(x, block.experts.gate_up_proj, block.experts.down_proj, ids, weights)
    assert_close(results(ours + shared(x)), results(block(x)), 2e-6)


def test_matches_the_block_of_deepseek_v3():
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as model

    config = model.DeepseekV3Config(hidden_size=32, moe_intermediate_size=16)
    block = model.DeepseekV3MoE(config)
    block.gate.e_score_correction_bias.copy_(normal((256,), FP32, 2) / 8)
    assert_matches_block(
        block,
        block.shared_experts,
        scoring="sigmoid",
        bias=block.gate.e_score_correction_bias,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )


def test_matches_the_block_of_qwen3_next():
    from transformers.models.qwen3_next import modeling_qwen3_next as model

    config = model.Qwen3NextConfig(hidden_size=32, moe_intermediate_size=16)
    block = model.Qwen3NextSparseMoeBlock(config)
    assert_matches_block(
        block, lambda x: block.shared_expert_gate(x).sigmoid() * block.shared_expert(x)
    )


def gated(function):
    return lambda z: function(z[:, :12]) * z[:, 12:]


@pytest.mark.parametrize(
    ("options", "finish"),
    [
        ({"preferred_element_type": "float32", "implementation": "mosaic"}, lambda z: z),
        ({"activation": jax.nn.relu}, jax.nn.relu),
        ({"fuse_gateup_activation": "silu"}, gated(jax.nn.silu)),
        ({"fuse_gateup_activation": "gelu"}, gated(jax.nn.gelu)),
    ],
)
def test_tokamaxs_ragged_dot(options, finish):
    with jax.default_device(jax.devices("cpu")[0]):
        sizes = jnp.array([7, 0, 12, 1])
        assert_same_function(
            partial(tokamax.ragged_dot, group_sizes=sizes, **options),
            lambda lhs, rhs: finish(jax.lax.ragged_dot(lhs, rhs, sizes)),
            [jnp.asarray(normal(shape, FP32, 0).numpy()) for shape in ((24, 16), (4, 16, 24))],
            2e-6,
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("group_offset", [1]),
        ("preferred_element_type", "bfloat16"),
        ("fuse_gateup_activation", "swigluoai"),
    ],
)
def test_tokamaxs_ragged_dot_names_what_it_lacks(name, value):
    with pytest.raises(NotImplementedError, match=f"^{name}: only"):
        tokamax.ragged_dot(jnp.ones((2, 8)), jnp.ones((1, 8, 8)), jnp.array([2]), **{name: value})
