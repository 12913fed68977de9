"""Weights of 4 and 8 bits. See src/gemm/quantized for their layout and their rules."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from math import prod
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser._quantized_weight import QuantizedWeight, codes_per_byte
from merganser.jax._xla._pieces import Lowering, Results, divided, wide
from merganser.ops.quantized import weight_in

_E4M3 = jnp.float8_e4m3fn
_BLOCK_ELEMENTS = 1 << 22  # of a weight, that a product decodes at a time
_LEAST_BLOCK_ROWS = 128

# A run of columns as axes, and their order in a packed row.
_RUNS = {2: ((2, 2, 4, 2), (2, 3, 0, 1)), 1: ((2, 4, 2), (1, 0, 2))}
# Where the bits of four e2m1 codes lie in their two bytes.
_E2M1_PLACES = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 14, 10, 11, 13)


def _reordered(codes: Array, format: str, *, packs: bool) -> Array:
    """From the order of the columns to the packed one, or back."""
    run, order = _RUNS[codes_per_byte(format)]
    *leading, columns = codes.shape
    sizes = run if packs else [run[axis] for axis in order]  # Each order is its own inverse.
    runs = codes.reshape(*leading, columns // prod(run), *sizes)
    within = (codes.ndim + axis for axis in order)
    return runs.transpose(*range(codes.ndim), *within).reshape(codes.shape)


def _reordered_bits(codes: Array, format: str, *, packs: bool) -> Array:
    if format not in ("mxfp4", "nvfp4"):
        return codes
    halves = codes.view(jnp.uint16)
    moves = (move if packs else move[::-1] for move in enumerate(_E2M1_PLACES))
    return reduce(or_, ((halves >> old & 1) << new for old, new in moves)).view(jnp.uint8)


def _one_to_a_byte(codes: Array, format: str) -> Array:
    if codes_per_byte(format) == 1:
        return codes.view(jnp.uint8)
    return jnp.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def _packed(codes: Array, format: str) -> Array:
    """From one to a byte."""
    codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % 32)])
    codes = _reordered(codes, format, packs=True)
    if codes_per_byte(format) == 1:
        return codes
    return _reordered_bits(codes[..., ::2] | codes[..., 1::2] << 4, format, packs=True)


def scale_values(scales: Array) -> Array:
    """In float32. XLA flushes the subnormal that a uint8 of 0 stands for."""
    if scales.dtype != jnp.uint8:
        return wide(scales)
    return jnp.where(scales == 255, jnp.nan, (scales.astype(jnp.int32) << 23).view(jnp.float32))


def _for_columns(of_groups: Array, columns: int) -> Array:
    return jnp.repeat(of_groups, columns // max(of_groups.shape[-1], 1), -1)


def _for_matrices(tensor_scale: Array) -> Array:
    return tensor_scale.reshape(() if tensor_scale.size == 1 else (*tensor_scale.shape, 1, 1))


def _decoded(weight: QuantizedWeight) -> Array:
    format, columns = weight.format, weight.shape[-1]
    codes = _one_to_a_byte(_reordered_bits(weight._codes, format, packs=False), format)
    codes = _reordered(codes, format, packs=False)[..., :columns]
    if format == "int4":
        zeros = 8 if weight._zeros is None else _for_columns(wide(weight._zeros.mT), columns)
        values = wide(codes) - zeros
    elif format in ("int8", "fp8"):
        values = wide(codes.view(jnp.int8 if format == "int8" else _E4M3))
    else:
        steps = wide(codes & 7)  # Those of e2m1 double at 2 and at 4.
        size = jnp.where(steps < 4, steps / 2, jnp.where(steps < 7, steps - 2, 6))
        values = jnp.where(codes < 8, size, -size)
    values *= _for_columns(scale_values(weight._scales.mT), columns)
    return values if weight._tensor_scale is None else values * _for_matrices(weight._tensor_scale)


def by_blocks(
    multiply: Callable[[Array, Array], Array], x: Array, weight: QuantizedWeight
) -> Array:
    """multiply(x, W), whose last axis has the rows of W. It decodes a block of them at a time."""
    *leading, rows, columns = weight.shape
    most = max(_BLOCK_ELEMENTS // max(prod(leading) * columns, 1), _LEAST_BLOCK_ROWS)
    size = next((size for size in range(min(most, rows), 0, -1) if rows % size == 0), 0)
    summed = wide(x)  # in which the blocks' gradients then add up

    @jax.checkpoint  # Or a backward pass would keep every block.
    def block(first: Array) -> Array:
        def cut(array: Array | None, axis: int) -> Array | None:
            if array is None:
                return None
            return jax.lax.dynamic_slice_in_dim(array, first, size, array.ndim + axis)

        codes, scales, zeros, _ = weight._arrays()
        own = replace(weight, _codes=cut(codes, -2), _scales=cut(scales, -1), _zeros=cut(zeros, -1))
        return multiply(summed.astype(x.dtype), _decoded(own).astype(x.dtype))

    blocks = jax.lax.map(block, jnp.arange(0, max(rows, 1), max(size, 1)))
    return jnp.moveaxis(blocks, 0, -2).reshape(*blocks.shape[1:-1], rows)


def _pack_weight(
    codes: Array, scales: Array, zeros: Array | None, format: str, **_: Any
) -> Results:
    results = {"packed_codes": _packed(_one_to_a_byte(codes, format), format)}
    if zeros is not None:
        scales = jnp.where(zeros > 127, jnp.nan, scales)
        results["packed_zeros"] = jnp.minimum(zeros, 127).mT
    return results | {"packed_scales": scales.mT}


def _in_units(values: Array, scales: Array) -> Array:
    return jnp.where(scales > 0, divided(values, scales), 0)


def _nearest_codes(values: Array, format: str) -> Array:
    if format == "int4":
        return (jnp.round(values).clip(-8, 7) + 8).astype(jnp.uint8)
    if format == "int8":
        return jnp.round(values).clip(-127, 127).astype(jnp.int8).view(jnp.uint8)
    if format == "fp8":
        return values.clip(-448, 448).astype(_E4M3).view(jnp.uint8)
    size = jnp.abs(values)
    coarse = jnp.where(size < 4, jnp.round(size) + 2, jnp.minimum(jnp.round(size / 2) + 4, 7))
    steps = jnp.where(size < 2, jnp.round(2 * size), coarse)
    return (steps + 8 * jnp.signbit(values)).astype(jnp.uint8)


def _quantize_weight(weight: Array, format: str, groups: int, **_: Any) -> Results:
    *leading, columns = weight.shape
    grouped = wide(weight).reshape(*leading, groups, columns // max(groups, 1))
    largest = jnp.where(jnp.isfinite(grouped).all(-1), jnp.abs(grouped).max(-1, initial=0), jnp.nan)
    results, tensor_scale = {}, jnp.ones(())
    if format == "mxfp4":
        exponents = jnp.maximum((largest.view(jnp.int32) >> 23) - 2, 0)
        scales = jnp.where(jnp.isnan(largest), 255, exponents).astype(jnp.uint8)
    elif format == "nvfp4":
        overall = jnp.where(
            jnp.isnan(largest).any((-2, -1)), jnp.nan, largest.max((-2, -1), initial=0)
        )
        results["tensor_scale"] = divided(overall, 6 * 448)
        tensor_scale = _for_matrices(results["tensor_scale"])
        scales = _nearest_codes(_in_units(largest, 6 * tensor_scale), "fp8").view(_E4M3)
    else:
        scales = divided(largest, {"int4": 7.5, "int8": 127, "fp8": 448}[format])
        if format == "int4":  # XLA may skip a rounding that a widening follows.
            scales = jax.lax.optimization_barrier(scales.astype(weight.dtype))
    values = _in_units(wide(weight), _for_columns(scale_values(scales) * tensor_scale, columns))
    return results | {"codes": _packed(_nearest_codes(values, format), format), "scales": scales.mT}


LOWERINGS: dict[str, Lowering] = {
    "pack_weight": _pack_weight,
    "quantize_weight": _quantize_weight,
    "dequantize_weight": lambda **call: {"out": _decoded(weight_in(call))},
}
