"""Grouped products and the whole layer of experts, on XLA's ragged product."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import (
    Lowering,
    Results,
    backward_of,
    precision_for,
    rows_where,
    sequence_of,
    take,
    wide,
    zeros_beside,
)
from merganser.jax._xla.gemm import activation_of, quantize_fp8, spread
from merganser.jax._xla.routing import combine_rows, named_rows, sort_by_expert


def _rows(x: Array, row_indices: Array | None) -> Array:
    """Through float32, in which the gradients of a repeated row then add up."""
    return x if row_indices is None else named_rows(wide(x), row_indices).astype(x.dtype)


def _boundaries(group_sizes: Array, rows: int) -> Array:
    """They saturate one past the last row, where a negative size takes them too."""
    sizes = jnp.where(group_sizes < 0, rows + 1, jnp.minimum(group_sizes, rows + 1))
    sizes = jnp.pad(sizes, (1, 0)).astype(jnp.uint32)
    ends: Array = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows + 1), sizes)
    return ends.astype(jnp.int32)


def _checked(lowering: Callable[..., Results]) -> Callable[..., Results]:
    """For sizes that come from the caller. Bad ones make every result NaN."""

    def checked(group_sizes: Array, **call: Any) -> Results:
        rows = len(call["x"] if call["row_indices"] is None else call["row_indices"])
        bad = _boundaries(group_sizes, rows)[-1] > rows
        results = lowering(group_sizes=jnp.where(bad, 0, group_sizes), **call)
        return {name: jnp.where(bad, jnp.nan, x) for name, x in results.items()}

    return checked


def _grouped_gemm(
    x: Array,
    weight: Array,
    group_sizes: Array,
    row_indices: Array | None = None,
    transpose_weight: bool = False,
    bias: Array | None = None,
    **options: Any,
) -> Results:
    rows, weight = _rows(x, row_indices), weight.mT if transpose_weight else weight
    boundaries = _boundaries(group_sizes, len(rows))
    group = sequence_of(boundaries, len(rows))
    z = jnp.zeros((len(rows), weight.shape[2]), jnp.float32)
    if rows.size and weight.size:
        z = jax.lax.ragged_dot(
            rows_where(group >= 0, rows),
            weight,
            jnp.diff(boundaries),
            precision_for(x.dtype),
            jnp.float32,
        )
    z = rows_where(group >= 0, z if bias is None else z + take(wide(bias), group))
    out = rows_where(group >= 0, activation_of(options)(z))
    return {"out": out, "pre_activation": z}


def _unscaled(values: Array, scales: Array) -> Array:
    return wide(values) * spread(scales, values.shape)


def _grouped_gemm_scaled(
    x: Array, weight: Array, x_scale: Array, weight_scale: Array, **call: Any
) -> Results:
    turned = call["transpose_weight_scale"] != call["transpose_weight"]
    weight = _unscaled(weight, weight_scale.mT if turned else weight_scale)
    return _grouped_gemm(_unscaled(x, x_scale), weight, **call)


def _activation_gradient(pre_activation: Array, row_scale: Array | None, **call: Any) -> Results:
    plain: dict[str, Any] = call | dict.fromkeys(("activation", "gate_layout", "gate_limit"))
    sums = _grouped_gemm(**plain)["out"]
    scale = 1 if row_scale is None else wide(row_scale)[:, None]
    gradient, activated = activation_of(call).pull_back(pre_activation, scale * sums)
    return {
        "grad_pre_activation": gradient,
        "activated": scale * activated,
        "grad_row_scale": (sums * activated).sum(1),
    }


def _grouped_outer(
    x: Array, y: Array, group_sizes: Array, row_indices: Array | None, **_: Any
) -> Results:
    """The gradient of a grouped product's weight. A float32 weight keeps it from being rounded."""
    weight = zeros_beside(x, (len(group_sizes), x.shape[1], y.shape[1]))
    gradients = backward_of(_grouped_gemm, "weight")(
        x=x, weight=weight, group_sizes=group_sizes, row_indices=row_indices, grad_out=y
    )
    return {"out": gradients["grad_weight"]}


def _moe(
    x: Array,
    gate_up: Array,
    down: Array,
    expert_ids: Array,
    weights: Array,
    as_operand: Callable[[Array], Array] = lambda rows: rows,
    **options: Any,
) -> Results:
    tokens = as_operand(jax.lax.collapse(x[None], 0, x.ndim))
    order = sort_by_expert(expert_ids, len(gate_up))
    sizes = order["group_sizes"]
    hidden = _grouped_gemm(
        tokens, gate_up, sizes, order["token_of_row"], True, gate_layout="concat", **options
    )
    y = _grouped_gemm(as_operand(hidden["out"].astype(x.dtype)), down, sizes, None, True)["out"]
    return hidden | combine_rows(y, order["row_of_slot"], weights)


def _moe_scaled(
    gate_up: Array, down: Array, gate_up_scale: Array, down_scale: Array, **call: Any
) -> Results:
    return _moe(
        gate_up=_unscaled(gate_up, gate_up_scale),
        down=_unscaled(down, down_scale),
        as_operand=lambda rows: _unscaled(**quantize_fp8(rows, "group")),
        **call,
    )


LOWERINGS: dict[str, Lowering] = {
    "grouped_gemm": _checked(_grouped_gemm),
    "grouped_gemm_backward": _checked(backward_of(_grouped_gemm, "x", "weight", "bias")),
    "grouped_gemm_scaled": _checked(_grouped_gemm_scaled),
    "grouped_gemm_activation_gradient": _checked(_activation_gradient),
    "grouped_outer": _checked(_grouped_outer),
    "moe": _moe,
    "moe_backward": backward_of(_moe, "x", "gate_up", "down", "weights"),
    "moe_scaled": _moe_scaled,
}
