"""Products of float8 matrices with scales, and the quantiser that makes both."""

from typing import Any, Literal

from merganser.ops.activations import PlainActivation, optional_activation
from merganser.ops.spec import Arguments, Array, Frontend, Operator, Split, shape_of
from merganser.ops.splits import by_rows


def _product_splits(call: Arguments) -> list[Split]:
    shared = all(size == 1 for size in shape_of(call["a_scale"]))
    return by_rows("a", "out", *(() if shared else ("a_scale",)))(call)


SCALED_GEMM = Operator(
    "scaled_gemm",
    dtype_options=("out_dtype",),
    splits=_product_splits,
    dense_rows=("a", "b"),
    invariant_rows=("a",),
    merges_leading_axes=False,
)


def scaled_gemm(
    frontend: Frontend[Array],
    /,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    *,
    out_dtype: Any = None,
    bias: Array | None = None,
    activation: PlainActivation | None = None,
    transpose_b: bool = False,
    tiling: str | None = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """activation((a_scale * a) @ (b_scale * b) + bias), summed in float32. It has no gradient.

    Scales are float32, and their shapes tell what they cover. K' is ceil(K / 128), and N' likewise.
    Any two kinds go together, except [..., M, K'] with a scale for each column.

    Args:
        a: [..., M, K] in float8_e4m3fn.
        b: [K, N] in float8_e4m3fn. An operand that is not contiguous along K is copied first.
        a_scale: one element, [..., M] or [..., M, 1] for rows, or [..., M, K'].
        b_scale: one element, [N] or [1, N] for columns, or [K', N'].
        out_dtype: bfloat16 (the default), float16 or float32.
        bias: [N] in any of those.
        activation: one that `linear` takes.
        transpose_b: b is [N, K], and its scales [N, 1] or [N', K'], as `quantize_fp8` gives them
            for a weight. In JAX, this is what spares the copy.
        tiling: a tile in place of the kernel's own choice, as in `gemm`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        batch_invariant: whether a row must give the same bits in any batch.

    Example:
        >>> a, a_scale = mg.quantize_fp8(torch.ones(1, 16))
        >>> b, b_scale = mg.quantize_fp8(torch.ones(2, 16))
        >>> mg.scaled_gemm(a, b, a_scale, b_scale, transpose_b=True)
        tensor([[16., 16.]], dtype=torch.bfloat16)

    See docs/fp8.md.
    """
    # As [N, K], an operand that the kernels take has contiguous rows, which is the only layout in
    # JAX. A wrong shape stays as it came, for the error to quote.
    turn = not transpose_b and len(shape_of(b)) == 2 and shape_of(b)[:1] == shape_of(a)[-1:]
    given: Any = b
    return frontend.call(
        SCALED_GEMM,
        a=a,
        b=given.T if turn else b,
        a_scale=a_scale,
        b_scale=b_scale,
        bias=bias,
        activation=optional_activation(activation),
        transpose_b=True if turn else transpose_b,
        transpose_b_scale=transpose_b,
        tiling=tiling,
        implementation=implementation,
        batch_invariant=batch_invariant,
        out_dtype=out_dtype,
    )[0]


def _quantizer_splits(call: Arguments) -> list[Split]:
    rows = by_rows("x", "values", "scales")(call)
    return {"tensor": [], "block": rows[:-1]}.get(call["granularity"], rows)


QUANTIZE_FP8 = Operator("quantize_fp8", splits=_quantizer_splits, dense_rows=("x",))


def quantize_fp8(
    frontend: Frontend[Array],
    /,
    x: Array,
    *,
    granularity: Literal["tensor", "row", "group", "block"] = "row",
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """(values, scales) in float8_e4m3fn and float32, whose product is close to x. No gradient.

    A scale is the largest magnitude that it covers over 448, and at least 2^-126. A value is
    x / scale, rounded to nearest even. A NaN or an infinity makes its scale NaN, and every value
    that shares it.

    Args:
        x: [..., M, K] in bfloat16, float16 or float32. Only "block" needs the axis M.
        granularity: what shares a scale: the "tensor" (scales have no axes), a "row" ([..., M, 1]),
            a "group" of 128 in a row ([..., M, ceil(K / 128)]), or a "block" of 128 x 128
            ([..., ceil(M / 128), ceil(K / 128)]).
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> values, scales = mg.quantize_fp8(torch.tensor([[896.0, -2.0]]))
        >>> values.float(), scales
        (tensor([[448.,  -1.]]), tensor([[2.]]))

    See docs/fp8.md#the-quantiser.
    """
    values, scales = frontend.call(
        QUANTIZE_FP8, x=x, granularity=granularity, implementation=implementation
    )
    return values, scales
