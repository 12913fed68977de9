"""Norms and softmax."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import Lowering, Results, backward_of, refusing_invariance, wide


def normalized(
    x: Array,
    weight: Array | None,
    gate: Array | None,
    gate_activation: str,
    eps: float,
    bias: Array | None = None,
    weight_offset: float = 0.0,
    centred: bool = False,
    **_: Any,
) -> Array:
    y = wide(x)
    if centred:
        # At a large offset, the first mean's rounding is no longer small beside the deviation.
        y -= jax.lax.stop_gradient(y.mean(-1, keepdims=True))
        y -= y.mean(-1, keepdims=True)
    variance = jnp.square(y).mean(-1, keepdims=True)
    y = y * jax.lax.rsqrt(jnp.where(variance == jnp.inf, jnp.nan, variance) + eps)
    y = y if weight is None else y * (wide(weight) + weight_offset)
    y = y if bias is None else y + wide(bias)
    return y if gate is None else y * getattr(jax.nn, gate_activation)(wide(gate))


def norm(x: Array, residual: Array | None = None, **options: Any) -> Results:
    if residual is not None:
        x = (wide(x) + wide(residual)).astype(options["residual_dtype"] or residual.dtype)
    return {"out": normalized(x, **options), "residual_out": x}


def _norm_backward(x: Array, **arguments: Any) -> Results:
    gradients = backward_of(norm, "x", "weight", "bias", "gate")(x=wide(x), **arguments)
    return gradients | {"grad_residual": gradients["grad_x"]}


def _softmax(x: Array, **_: Any) -> Results:
    return {"out": jax.nn.softmax(wide(x))}


def through_softmax(out: Array, gradient: Array) -> Array:
    out, gradient = wide(out), wide(gradient)
    return out * (gradient - (out * gradient).sum(-1, keepdims=True))


def _softmax_backward(out: Array, grad_out: Array, **_: Any) -> Results:
    return {"grad_x": through_softmax(out, grad_out)}


_LOWERINGS: dict[str, Lowering] = {
    "rms_norm": norm,
    "rms_norm_backward": _norm_backward,
    "layer_norm": partial(norm, centred=True),
    "layer_norm_backward": partial(_norm_backward, centred=True),
    "softmax": _softmax,
    "softmax_backward": _softmax_backward,
}
LOWERINGS = refusing_invariance(_LOWERINGS)
