"""A function has the same names in every operator that has it, and the others refuse them."""

import inspect
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import merganser.jax
import merganser.torch

SILU, IDENTITY = ("silu", "swish"), (None, "identity", "none")

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape, np.float32)


def step(*gate):
    return {
        "qkv": normal(2, 1, 24),
        "g": -abs(normal(2, 1, 1, *gate)),
        "beta": normal(2, 1, 1),
        "norm_gate": normal(2, 1, 1, 8),
        "conv_state": normal(2, 3, 24),
        "state": normal(2, 1, 8, 8),
        "conv_weight": normal(24, 4),
        "norm_weight": normal(8),
    }


X, W, ONE = normal(4, 8), normal(8, 8), np.ones(1, np.float32)
GROUPS = {"x": X, "weight": normal(2, 8, 8), "group_sizes": np.int32([1, 3])}
CONV = {"x": normal(2, 3, 8), "weight": normal(8, 4), "bias": None}
CALLS = {
    "causal_conv1d": CONV,
    "causal_conv1d_decode": CONV | {"state": normal(2, 3, 8)},
    "causal_conv1d_prefill": CONV | {"state": normal(2, 3, 8)},
    "gated_activation": {"gate": X, "up": X},
    "gated_delta_rule_decode_step": step(),
    "gated_linear": {"x": X, "weight": W},
    "gemm": {"a": X, "b": W},
    "gemm_activation_gradient": {"a": X, "b": W, "pre_activation": X},
    "grouped_gemm": GROUPS,
    "grouped_gemm_activation_gradient": GROUPS | {"pre_activation": X},
    "kda_decode_step": step(8),
    "layer_norm": {"x": X, "gate": X},
    "linear": {"x": X, "weight": W},
    "mlp": {"x": X, "up": W, "down": W},
    "moe": {
        "x": X,
        "gate_up": normal(2, 16, 8),
        "down": normal(2, 8, 8),
        "expert_ids": np.int32([[0], [1], [1], [0]]),
        "weights": normal(4, 1),
    },
    "rms_norm": {"x": X, "gate": X},
    "scaled_gemm": {"a": normal(4, 16), "b": normal(16, 8), "a_scale": ONE, "b_scale": ONE},
}


def option_of(name):
    parameters = inspect.signature(getattr(merganser.torch, name)).parameters
    return next((x for x in ("activation", "gate_activation") if x in parameters), None)


def run(way, name, activation):
    """The first result."""
    mg, array = (merganser.torch, torch.tensor) if way == "torch" else (merganser.jax, jnp.array)
    given = {key: x if x is None else array(x) for key, x in CALLS[name].items()}
    if name == "scaled_gemm":
        given |= {key: mg.quantize_fp8(given[key])[0] for key in "ab"} | {"out_dtype": "float32"}
    given |= {option_of(name): activation, "implementation": "xla" if way == "xla" else None}
    results = getattr(mg, name)(**given)
    return np.asarray(results[0] if isinstance(results, tuple) else results)


def test_every_function_with_an_activation_is_here():
    assert sorted(CALLS) == list(filter(option_of, merganser.torch.__all__))


@pytest.mark.parametrize("way", ["torch", "jax", "xla"])
@pytest.mark.parametrize("name", CALLS)
def test_names(name, way):
    call, option = partial(run, way, name), option_of(name)
    silu, swish = map(call, SILU)
    np.testing.assert_array_equal(swish, silu)
    if option == "activation":
        plain, *others = map(call, IDENTITY)
        np.testing.assert_array_equal(others, [plain, plain])
        assert not np.array_equal(plain, silu)
    lacking = IDENTITY if option == "gate_activation" else ()
    lacking += ("gelu_tanh",) if lacking or "conv" in name else ("mish",)
    for each in lacking:
        message = rf"\[{name}\] {option}: expected one of .*silu.*, got '{each or 'none'}'"
        with pytest.raises(ValueError, match=message):
            call(each)


@pytest.mark.parametrize("names", [SILU, IDENTITY])
@pytest.mark.parametrize("name", ["causal_conv1d", "grouped_gemm", "linear"])
def test_gradients(name, names):
    def gradient(activation):
        given = {key: x if x is None else torch.tensor(x) for key, x in CALLS[name].items()}
        given["x"].requires_grad_()
        out = getattr(merganser.torch, name)(**given, activation=activation)
        (out[0] if isinstance(out, tuple) else out).sum().backward()
        return given["x"].grad

    first, *others = map(gradient, names)
    assert all(torch.equal(first, other) for other in others)
