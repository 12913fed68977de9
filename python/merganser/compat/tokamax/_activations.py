"""JAX's activation functions, by Merganser's names."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from merganser.ops.gemm import Activation

Function = Callable[[jax.Array], jax.Array]

_ACTIVATIONS: tuple[tuple[Function | None, Activation], ...] = (
    (None, "identity"),
    (jax.nn.identity, "identity"),
    (jax.nn.silu, "silu"),  # which is also swish
    (jax.nn.gelu, "gelu_tanh"),
    (jax.nn.relu, "relu"),
    (jax.nn.sigmoid, "sigmoid"),
    (jnp.tanh, "tanh"),
)


def name_of(activation: Function | None) -> Activation:
    if isinstance(activation, partial) and activation.func is jax.nn.gelu:
        return "gelu_tanh" if activation.keywords.get("approximate", True) else "gelu"
    for function, name in _ACTIVATIONS:
        if activation is function:
            return name
    raise NotImplementedError(
        "activation: only jax.nn's identity, silu, swish, gelu, relu, sigmoid and tanh are "
        f"supported, got {activation!r}"
    )
