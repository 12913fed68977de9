"""Matrix products with their epilogues, in 16 bits and float8."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._activations import Activation
from merganser.jax._xla._pieces import Lowering, Results, divided, dot, refusing_invariance, wide

_BLOCK = 128


def activation_of(call: dict[str, Any]) -> Activation:
    layout = call.get("gate_layout") or call.get("layout")
    return Activation(call.get("activation"), layout, call.get("gate_limit"))


def _product(a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    return dot(
        f"...{'km' if transpose_a else 'mk'},...{'nk' if transpose_b else 'kn'}->...mn", a, b
    )


def _scaled(z: Array, alpha: float, row_scale: Array | None, column_scale: Array | None) -> Array:
    z = z if row_scale is None else z * wide(row_scale)[..., None]
    return alpha * (z if column_scale is None else z * wide(column_scale))


def _biased(z: Array, bias: Array | None) -> Array:
    return z if bias is None else z + wide(bias)


def _gemm(a: Array, b: Array, c: Array | None, beta: float, **call: Any) -> Results:
    z = _product(a, b, call["transpose_a"], call["transpose_b"])
    z = _scaled(z, call["alpha"], call["row_scale"], call["column_scale"])
    if c is not None:
        z = z + (beta * wide(c) if beta else jnp.zeros(c.shape, z.dtype))
    z = _biased(z, call["bias"])
    activation = activation_of(call)
    stored = call.get("pre_activation_dtype") or call.get("out_dtype") or a.dtype
    return {"out": activation(z), "pre_activation": activation.to_store(z, stored)}


def _gemm_backward(
    grad_out: Array, a: Array | None, b: Array | None, pre_activation: Array | None, **call: Any
) -> Results:
    grad_z = wide(grad_out)
    if pre_activation is not None:
        grad_z, _ = activation_of(call).pull_back(pre_activation, grad_z)
    grad_z = _biased(grad_z, call["grad_pre_activation"])
    gradients = {"grad_c": call["beta"] * grad_z, "grad_bias": grad_z.sum(range(grad_z.ndim - 1))}
    of_sums = _scaled(grad_z, 1.0, call["row_scale"], call["column_scale"])
    if b is not None:
        of_a = call["alpha"] * _product(of_sums.astype(b.dtype), b, False, not call["transpose_b"])
        gradients["grad_a"] = of_a.mT if call["transpose_a"] else of_a
    if a is not None:
        of_b = call["alpha"] * _product(a, of_sums.astype(a.dtype), not call["transpose_a"])
        gradients["grad_b"] = of_b.mT if call["transpose_b"] else of_b
    return gradients


def _gemm_activation_gradient(a: Array, b: Array, pre_activation: Array, **call: Any) -> Results:
    sums = _product(a, b, call["transpose_a"], call["transpose_b"])
    gradient, activated = activation_of(call).pull_back(pre_activation, sums)
    return {"grad_pre_activation": gradient, "activated": activated}


def _linear(x: Array, weight: Array, bias: Array | None, **call: Any) -> Results:
    z, activation = _biased(dot("...k,nk->...n", x, weight), bias), activation_of(call)
    return {"out": activation(z), "pre_activation": activation.to_store(z, x.dtype)}


def _mlp(x: Array, up: Array, down: Array, **call: Any) -> Results:
    hidden = _linear(x, up, call["up_bias"], **call)
    return hidden | {"out": _linear(hidden["out"].astype(x.dtype), down, call["down_bias"])["out"]}


def _mlp_backward(
    grad_out: Array,
    x: Array | None,
    up: Array,
    down: Array,
    pre_activation: Array | None,
    **call: Any,
) -> Results:
    gradients = {"grad_down_bias": wide(grad_out).sum(0)}
    if pre_activation is None:
        return gradients
    grad_z, hidden = activation_of(call).pull_back(pre_activation, _product(grad_out, down))
    if x is not None:
        gradients["grad_up"] = _product(grad_z.astype(x.dtype), x, True)
    return gradients | {
        "grad_x": _product(grad_z.astype(up.dtype), up),
        "grad_down": _product(grad_out, hidden.astype(down.dtype), True),
        "grad_up_bias": grad_z.sum(0),
    }


def spread(scales: Array, shape: tuple[int, ...]) -> Array:
    """One for each element, from one for each 128 along the axes that have fewer."""
    for axis in range(-scales.ndim, 0):
        if scales.shape[axis] not in (1, shape[axis]):
            scales = jnp.take(scales, jnp.arange(shape[axis]) // _BLOCK, axis)
    return scales


def _scaled_gemm(a: Array, b: Array, a_scale: Array, b_scale: Array, **call: Any) -> Results:
    def operand(values: Array, scales: Array) -> tuple[Array, Array]:
        """With the scales that vary along K applied, and those that are left for the rows."""
        if scales.size == 1:
            scales = scales.reshape(1, 1)
        elif scales.ndim < values.ndim:
            scales = scales[..., None]
        scales = spread(scales, values.shape)
        if scales.shape[-1] == 1:
            return values.astype(jnp.bfloat16), scales
        return wide(values) * scales, jnp.ones((1, 1), jnp.float32)

    a, of_rows = operand(a, a_scale)
    b, of_columns = operand(
        b if call["transpose_b"] else b.T, b_scale if call["transpose_b_scale"] else b_scale.T
    )
    dtype = jnp.promote_types(a.dtype, b.dtype)
    z = dot("...k,nk->...n", a.astype(dtype), b.astype(dtype)) * of_rows * of_columns.T
    return {"out": activation_of(call)(_biased(z, call["bias"]))}


def quantize_fp8(x: Array, granularity: str, **_: Any) -> Results:
    x = wide(x)
    largest = jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x))
    if granularity in ("tensor", "row"):
        by_row = granularity == "row"
        largest = largest.max(-1 if by_row else None, keepdims=by_row, initial=0)
    else:
        tiled = 2 if granularity == "block" else 1
        window = (1,) * (x.ndim - tiled) + (_BLOCK,) * tiled
        padding = [(0, -size % step) for size, step in zip(x.shape, window, strict=True)]
        largest = jax.lax.reduce_window(largest, 0.0, jax.lax.max, window, window, padding)
    scales = jnp.where(largest < jnp.inf, jnp.maximum(divided(largest, 448), 2.0**-126), jnp.nan)
    values = divided(x, spread(scales, x.shape))
    return {"values": values.astype(jnp.float8_e4m3fn), "scales": scales}


_LOWERINGS: dict[str, Lowering] = {
    "gemm": _gemm,
    "gemm_into": _gemm,
    "gemm_backward": _gemm_backward,
    "gemm_activation_gradient": _gemm_activation_gradient,
    "linear": _linear,
    "gated_linear": _linear,
    "mlp": _mlp,
    "mlp_backward": _mlp_backward,
    "scaled_gemm": _scaled_gemm,
    "quantize_fp8": quantize_fp8,
}
LOWERINGS = refusing_invariance(_LOWERINGS)
