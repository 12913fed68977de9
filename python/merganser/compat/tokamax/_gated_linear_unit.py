from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation, check_precision
from merganser.ops.gemm import Activation

_Function = Callable[[jax.Array], jax.Array]

_ACTIVATIONS: tuple[tuple[_Function | None, Activation], ...] = (
    (None, "identity"),
    (jax.nn.identity, "identity"),
    (jax.nn.silu, "silu"),  # which is also swish
    (jax.nn.gelu, "gelu_tanh"),
    (jax.nn.relu, "relu"),
    (jax.nn.sigmoid, "sigmoid"),
    (jnp.tanh, "tanh"),
)


def _name_of(activation: _Function | None) -> Activation:
    if isinstance(activation, partial) and activation.func is jax.nn.gelu:
        return "gelu_tanh" if activation.keywords.get("approximate", True) else "gelu"
    for function, name in _ACTIVATIONS:
        if activation is function:
            return name
    raise NotImplementedError(
        "activation: only jax.nn's identity, silu, swish, gelu, relu, sigmoid and tanh are "
        f"supported, got {activation!r}"
    )


def gated_linear_unit(
    x: jax.Array,
    weights: jax.Array | tuple[jax.Array, jax.Array],
    *,
    activation: _Function | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """activation(x @ gate) * (x @ up), for weights of [K, 2, N] or a pair of [K, N], which is
    stacked first."""
    check_implementation(implementation, ("xla", "triton", "mosaic", "cutedsl"))
    check_precision(precision, x.dtype)
    fused = jnp.stack(weights, axis=1) if isinstance(weights, tuple | list) else weights
    if fused.ndim != 3 or fused.shape[1] != 2:
        raise ValueError(f"weights: expected shape [K, 2, N], got {list(fused.shape)}")
    out: jax.Array = mg.gemm(
        x, jax.lax.collapse(fused, 1), activation=_name_of(activation), gate_layout="concat"
    )
    return out
