from typing import Any

import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._activations import Function, name_of
from merganser.compat.tokamax._options import Implementation, check_implementation, check_precision
from merganser.ops.gemm import Activation

_GATES: dict[str, Activation] = {"silu": "silu", "gelu": "gelu_tanh", "gelu_tanh": "gelu_tanh"}


def ragged_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    activation: Function | None = None,
    manual_axis_type: Any = None,
    *,
    implementation: Implementation = None,
    bypass_device_check: bool | None = None,
    zero_initialize: bool = False,
    fuse_gateup_activation: str | None = None,
) -> jax.Array:
    """Each group of the rows of `lhs` times its matrix of `rhs`, and zeros past the last group."""
    check_implementation(implementation, ("xla", "triton", "mosaic", "mosaic_tpu_v2"))
    check_precision(precision, lhs.dtype)
    for name, value in (("group_offset", group_offset), ("manual_axis_type", manual_axis_type)):
        if value is not None:
            raise NotImplementedError(f"{name}: only None is supported")
    if preferred_element_type is not None and jnp.dtype(preferred_element_type) != lhs.dtype:
        raise NotImplementedError(
            f"preferred_element_type: only {lhs.dtype}, the dtype of lhs, is supported"
        )
    if fuse_gateup_activation is None:
        return mg.grouped_gemm(lhs, rhs, group_sizes, activation=name_of(activation))
    if fuse_gateup_activation not in _GATES or activation is not None:
        raise NotImplementedError(
            "fuse_gateup_activation: only silu, gelu and gelu_tanh are supported, and not together "
            "with activation"
        )
    return mg.grouped_gemm(
        lhs, rhs, group_sizes, activation=_GATES[fuse_gateup_activation], gate_layout="concat"
    )
