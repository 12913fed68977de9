"""Weights of 4 and 8 bits: making them, and the product behind every layer that takes one."""

from typing import Any, Literal

from merganser._quantized_weight import QuantizedWeight, codes_per_byte
from merganser.ops.gemm import is_activated
from merganser.ops.routing import SCATTER_ROWS
from merganser.ops.spec import (
    XLA,
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    Split,
    gradients_from,
    shape_of,
)
from merganser.ops.splits import along, by_rows

WeightFormat = Literal["int4", "mxfp4", "nvfp4", "int8", "fp8"]
Precision = Literal["fp8"]

_ROW_CODES = 32  # A packed row has a multiple of so many.
_PARTS = ("codes", "scales", "zeros", "tensor_scale", "format", "padding")
_USUAL_GROUP_SIZES = {"int4": (128, 64, 32), "mxfp4": (32,), "nvfp4": (16,)}
_PART_NAMES: dict[str | None, tuple[str, ...]] = {
    None: _PARTS,
    # An operator with several weights gives each one's name to its codes.
    **{name: (name, *(f"{name}_{part}" for part in _PARTS[1:])) for name in ("gate_up", "down")},
}


def operands_of(weight: Any, name: str | None = None) -> dict[str, Any]:
    """A weight as an operator's arguments. One that is not quantised has only the first."""
    parts: tuple[Any, ...] = (weight, None, None, None, None, None)
    if isinstance(weight, QuantizedWeight):
        parts = (*weight._arrays(), weight.format, weight._padding)
    return dict(zip(_PART_NAMES[name], parts, strict=True))


def weight_in(call: Arguments, name: str | None = None) -> Any:
    """The inverse of `operands_of`."""
    codes, scales, zeros, tensor_scale, format, padding = map(call.get, _PART_NAMES[name])
    if format is None:
        return codes
    return QuantizedWeight(format, codes, scales, zeros, tensor_scale, padding or 0)


def _frozen(array: Any) -> Any:
    """PyTorch's parameters require a gradient unasked, which would fail every backward pass."""
    return array.detach() if hasattr(array, "detach") else array


def _by_matrices(call: Arguments, *names: str) -> list[Split]:
    """A split for each axis before N."""
    leading = shape_of(call[names[0]])[:-2]
    shared = call.get("tensor_scale") is not None and shape_of(call["tensor_scale"]) != leading
    own = names if shared else (*names, "tensor_scale")
    return [along(axis, *own) for axis in range(len(leading))]


def _packed_rows(prefix: str = "") -> dict[str, int | None]:
    return {f"{prefix}codes": -2} | along(-1, f"{prefix}scales", f"{prefix}zeros")


def _packed_columns(call: Arguments, rest: Split) -> list[Split]:
    """With one scale to a row, every part has it."""
    by_groups = along(-2, "scales", "zeros") if shape_of(call["scales"])[-2:-1] != (1,) else {}
    return [] if call["padding"] else [{"codes": -1, **by_groups, **rest}]


def _pieces(call: Arguments) -> dict[str, int]:
    codes = sum(shape_of(call["codes"])[-1:]) * codes_per_byte(call["format"])
    return {"codes": 1 if codes % _ROW_CODES else codes // _ROW_CODES}


def _pack_splits(call: Arguments) -> list[Split]:
    given = ("codes", "scales", "zeros")
    columns = along(-1, "codes", "packed_codes")
    if shape_of(call["scales"])[-1:] != (1,):
        columns |= along(-1, "scales", "zeros") | along(-2, "packed_scales", "packed_zeros")
    else:
        columns |= along(None, "packed_scales", "packed_zeros")
    return [
        *_by_matrices(call, *given, *(f"packed_{name}" for name in given)),
        along(-2, *given) | _packed_rows("packed_"),
        columns,
    ]


def _quantize_splits(call: Arguments) -> list[Split]:
    rows = [] if call["format"] == "nvfp4" else [{"weight": -2} | _packed_rows()]
    return [*_by_matrices(call, "weight", "codes", "scales"), *rows]


def _dequantize_splits(call: Arguments) -> list[Split]:
    matrices = _by_matrices(call, "codes", "scales", "zeros", "out")
    return [*matrices, _packed_rows() | {"out": -2}, *_packed_columns(call, {"out": -1})]


PACK_WEIGHT = Operator("pack_weight", splits=_pack_splits, pieces=_pieces)
QUANTIZE_WEIGHT = Operator(
    "quantize_weight", sizes=("groups",), splits=_quantize_splits, dense_rows=("weight",)
)
DEQUANTIZE_WEIGHT = Operator(
    "dequantize_weight", dtype_options=("dtype",), splits=_dequantize_splits, pieces=_pieces
)


def _product_splits(call: Arguments) -> list[Split]:
    """As those of `linear`, or with groups of `grouped_gemm`."""
    backward = "grad_out" in call
    rows = by_rows("grad_out" if backward else "x", "x", "out", "pre_activation")
    splits = rows(call) if call["group_sizes"] is None else []
    if call["gate_layout"] != "concat":
        splits.append(_packed_rows() | along(-1, "bias", "out", "pre_activation"))
    is_linear = call["bias"] is None and not is_activated(call["activation"], call["gate_layout"])
    if (is_linear and not call.get("precision")) or backward:  # A row is rounded as a whole.
        splits += _packed_columns(call, {"x": -1, "grad_bias": None})
    return splits


def _batched(call: Arguments) -> tuple[str, ...]:
    rows = ("grad_out", "grad_x") if "grad_out" in call else ("x", "out")
    has_rows = call["group_sizes"] is None and len(shape_of(call[rows[0]])) > 1
    return (*rows, "pre_activation") if has_rows else ()


QUANTIZED_GEMM_BACKWARD = Operator(
    "quantized_gemm_backward",
    selective=True,
    splits=_product_splits,
    pieces=_pieces,
    batched=_batched,
    invariant_rows=("grad_out",),
    dense=("grad_out",),
)


def _save(frontend: Frontend[Any], call: Arguments) -> dict[str, Any]:
    """Not x, which only a weight's gradient would need."""
    kept = {name: call.get(name) for name in QUANTIZED_GEMM_BACKWARD.names if name != "grad_out"}
    x, indices = call["x"], call["row_indices"]
    sources = None if indices is None else x.shape[0]
    return kept | {"dtype": frontend.dtype_name(x.dtype), "indices": indices, "num_rows": sources}


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    call, grad_out = dict(saved), upstream["out"]
    dtype, indices, num_rows = call.pop("dtype"), call.pop("indices"), call.pop("num_rows")
    if frontend.dtype_name(grad_out.dtype) != dtype:
        grad_out = frontend.sum_to(grad_out, tuple(grad_out.shape), dtype)
    gradients = gradients_from(frontend, QUANTIZED_GEMM_BACKWARD, **call, grad_out=grad_out)
    if indices is not None and "x" in gradients:
        [gradients["x"]] = frontend.call(
            SCATTER_ROWS,
            x=gradients["x"],
            indices=indices,
            num_rows=num_rows,
            implementation=XLA if call["implementation"] == XLA else None,
        )
    return gradients


QUANTIZED_GEMM = Operator(
    "quantized_gemm",
    gradient=Gradient(
        (QUANTIZED_GEMM_BACKWARD, SCATTER_ROWS), _save, _backward, ("scales", "tensor_scale")
    ),
    dtype_options=("out_dtype",),
    selective=True,
    splits=_product_splits,
    pieces=_pieces,
    batched=_batched,
    invariant_rows=("x",),
    dense=("x",),
    autocast=("x",),
)
_UNSET = dict.fromkeys(QUANTIZED_GEMM.names) | {"batch_invariant": False}


def product(frontend: Frontend[Array], weight: QuantizedWeight, /, **arguments: Any) -> Array:
    return frontend.call(QUANTIZED_GEMM, **{**_UNSET, **operands_of(weight), **arguments})[0]


def refuse_precision(operator: str, precision: Precision | None) -> None:
    """For a weight that is not packed."""
    if precision is not None:
        raise ValueError(
            f"[{operator}] precision: expected none unless the weights are packed int4, "
            f"got {precision!r}"
        )


def pack_weight(
    frontend: Frontend[Array],
    /,
    codes: Array,
    scales: Array,
    *,
    format: WeightFormat,
    zeros: Array | None = None,
    tensor_scale: Array | None = None,
    implementation: str | None = None,
) -> QuantizedWeight:
    """A checkpoint's tensors as a weight for `linear`, `gated_linear`, `mlp`, `grouped_gemm` and
    `moe`. With G columns to a scale, it stands for

        W[n, k] = (decode(code[n, k]) - zero[n, k // G]) * scale[n, k // G] * tensor_scale

    Args:
        codes: [..., N, K / 2] in uint8, with the low nibble first. For "int8" and "fp8" they are
            [..., N, K], in int8 and float8_e4m3fn.
        scales: [..., N, K / G]. A uint8 s means 2^(s - 127).
        format: "int4" has floating scales and a G of 32, 64, 128 or K; "mxfp4" uint8 and 32;
            "nvfp4" float8_e4m3fn and 16; "int8" and "fp8" floating or uint8 scales, and K or a
            multiple of 32.
        zeros: for "int4", uint8 in the shape of the scales; 8 by default.
        tensor_scale: float32, with one element or one for each matrix.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> codes = torch.tensor([[0x9F, 0x08]], dtype=torch.uint8)
        >>> packed = mg.pack_weight(codes, torch.tensor([[0.5]]), format="int4")
        >>> mg.linear(torch.eye(4), packed).T
        tensor([[ 3.5000,  0.5000,  0.0000, -4.0000]])

    See docs/quantized.md#formats.
    """
    tensor_scale = _frozen(tensor_scale)
    packed = frontend.call(
        PACK_WEIGHT,
        codes=_frozen(codes),
        scales=_frozen(scales),
        zeros=zeros,
        tensor_scale=tensor_scale,
        format=format,
        implementation=implementation,
    )
    padding = -shape_of(codes)[-1] * codes_per_byte(format) % _ROW_CODES
    zero_points = None if zeros is None else packed[2]
    return QuantizedWeight(format, packed[0], packed[1], zero_points, tensor_scale, int(padding))


def quantize_weight(
    frontend: Frontend[Array],
    /,
    weight: Array,
    format: WeightFormat,
    *,
    group_size: int | None = None,
    implementation: str | None = None,
) -> QuantizedWeight:
    """Rounds a weight to nearest, with the format's usual scales, and packs it.

    Args:
        weight: [..., N, K] in bfloat16, float16 or float32.
        format: as in `pack_weight`.
        group_size: the columns that share a scale. By default it is K for "int8" and "fp8", and for
            "int4" the first of 128, 64, 32 and K that divides K.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.quantize_weight(torch.randn(4, 16, 256), "int4", group_size=64)
        QuantizedWeight(format='int4', shape=(4, 16, 256))

    See docs/quantized.md#rounding.
    """
    columns = sum(shape_of(weight)[-1:])
    if group_size is None:
        usual = [size for size in _USUAL_GROUP_SIZES.get(format, ()) if columns % size == 0]
        group_size = usual[0] if usual else max(columns, 1)
    if group_size <= 0 or columns % group_size:
        raise ValueError(
            f"[quantize_weight] group_size: expected a divisor of K = {columns} for {format}, "
            f"got {group_size}"
        )
    packed = frontend.call(
        QUANTIZE_WEIGHT,
        weight=_frozen(weight),
        format=format,
        groups=columns // group_size,
        implementation=implementation,
    )
    tensor_scale = packed[2] if format == "nvfp4" else None
    padding = int(-columns % _ROW_CODES)
    return QuantizedWeight(format, packed[0], packed[1], None, tensor_scale, padding)


def dequantize_weight(
    frontend: Frontend[Array],
    /,
    packed: QuantizedWeight,
    dtype: Any = "bfloat16",
    *,
    implementation: str | None = None,
) -> Array:
    """The weight as [..., N, K], computed in float32 and then rounded.

    Args:
        dtype: bfloat16, float16 or float32.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> packed = mg.quantize_weight(torch.tensor([[127.0, 2.5, -7.2]]), "int8")
        >>> mg.dequantize_weight(packed)
        tensor([[127.,   2.,  -7.]], dtype=torch.bfloat16)

    See docs/quantized.md#formats.
    """
    if not isinstance(packed, QuantizedWeight):
        got = type(packed).__name__
        raise TypeError(f"[dequantize_weight] packed: expected QuantizedWeight, got {got}")
    return frontend.call(
        DEQUANTIZE_WEIGHT, **operands_of(packed), dtype=dtype, implementation=implementation
    )[0]
