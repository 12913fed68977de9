from typing import Any

import jax

import merganser.jax as mg
from merganser.compat.tokamax._activations import Function, name_of
from merganser.compat.tokamax._options import Implementation, check_implementation, check_precision
from merganser.ops.gemm import Activation

_GATES: dict[str, Activation] = {"silu": "silu", "gelu": "gelu_tanh", "gelu_tanh": "gelu_tanh"}
_ROWS_TIMES_MATRICES = jax.lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])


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
    return ragged_dot_general(
        lhs,
        rhs,
        group_sizes,
        _ROWS_TIMES_MATRICES,
        precision,
        preferred_element_type,
        group_offset,
        activation,
        manual_axis_type,
        implementation=implementation,
        fuse_gateup_activation=fuse_gateup_activation,
    )


def ragged_dot_general(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    ragged_dot_dimension_numbers: jax.lax.RaggedDotDimensionNumbers,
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
    """`ragged_dot` with `rhs` in either layout, or a sum over each group of the rows of both."""
    check_implementation(implementation, ("xla", "triton", "mosaic", "mosaic_tpu_v2"))
    check_precision(precision, lhs.dtype)
    _refuse("", group_offset=group_offset, manual_axis_type=manual_axis_type)
    numbers = ragged_dot_dimension_numbers
    contracted, batched = numbers.dot_dimension_numbers
    axes = *contracted, *batched, numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    match [list(each) for each in axes]:
        case [[1], [1 | 2 as depth], [], [], [0], [0]]:
            return mg.grouped_gemm(
                lhs,
                rhs,
                group_sizes,
                transpose_weight=depth == 2,
                out_dtype=preferred_element_type,
                **_epilogue(activation, fuse_gateup_activation),
            )
        case [[0], [0], [], [], [0], []]:
            _refuse(
                " with a ragged contraction",
                activation=activation,
                fuse_gateup_activation=fuse_gateup_activation,
            )
            return mg.grouped_outer(lhs, rhs, group_sizes, out_dtype=preferred_element_type)
    raise NotImplementedError(
        "ragged_dot_dimension_numbers: only [M, K] with [G, K, N], [G, N, K] or [M, N] is "
        f"supported, where M is ragged, got {numbers}"
    )


def _refuse(case: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name}: only None is supported{case}")


def _epilogue(activation: Function | None, gate: str | None) -> dict[str, Any]:
    if gate is None:
        return {"activation": name_of(activation)}
    if gate not in _GATES or activation is not None:
        raise NotImplementedError(
            "fuse_gateup_activation: only silu, gelu and gelu_tanh are supported, and not together "
            "with activation"
        )
    return {"activation": _GATES[gate], "gate_layout": "concat"}
