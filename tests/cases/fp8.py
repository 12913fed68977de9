from functools import partial

import torch
from torch.nn import functional

from cases.record import WITH_TMA, Mistake, Record, Sample, changed, misaligned, transposed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops import fp8

E4M3 = torch.float8_e4m3fn
BLOCK = 128


def blocks_in(size):
    return -(-size // BLOCK)


def spread(scales, axis, size):
    """One entry for each element, from one for each block."""
    return scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, size)


def among_nans(before, after):
    """Makes a tensor a slice of wider rows."""

    def change(x):
        wide = functional.pad(x.float(), (before, after), value=torch.nan).to(x.dtype)
        return wide.narrow(-1, before, x.shape[-1])

    return change


# ---- The product ----


def product_inputs(
    shape=(37, 272, 136), scales=("row", "row"), transpose_b=True, bias=None, **options
):
    """`shape` is [..., M, K, N]."""
    *rows, k, n = shape
    a_shape = {"tensor": (), "row": (*rows, 1), "block": (*rows, blocks_in(k))}[scales[0]]
    b_shape = {"tensor": (), "row": (n, 1), "block": (blocks_in(n), blocks_in(k))}[scales[1]]
    b, b_scale = normal((n, k), E4M3, 1), normal(b_shape, FP32, 3).exp() / max(k, 1) ** 0.5
    return {
        "a": normal((*rows, k), E4M3, 0),
        "b": b if transpose_b else b.t(),
        "a_scale": normal(a_shape, FP32, 2).exp(),
        "b_scale": b_scale if transpose_b else b_scale.t(),
        **({"bias": normal((n,), bias, 4)} if bias else {}),
        "transpose_b": transpose_b,
        **options,
    }


def product_reference(a, b, a_scale, b_scale, bias=None, activation=None, transpose_b=False, **_):
    a, b, a_scale, b_scale = (x.double() for x in (a, b, a_scale, b_scale))
    if transpose_b:
        b, b_scale = b.t(), b_scale.t()
    k, n = b.shape
    if a_scale.shape == a.shape[:-1]:
        a_scale = a_scale[..., None]
    elif a_scale.ndim and a_scale.shape[-1] != 1:
        a_scale = spread(a_scale, -1, k)
    if b_scale.shape == (blocks_in(k), blocks_in(n)):
        b_scale = spread(spread(b_scale, 0, k), 1, n)
    z = (a * a_scale) @ (b * b_scale) + (0 if bias is None else bias.double())
    return (getattr(functional, activation)(z) if activation else z,)


def product_sample(name, *arguments, small=True, changes=None, **options):
    make = changed(partial(product_inputs, *arguments, **options), **changes or {})
    # Hopper's tensor cores keep 14 bits of each 128-deep sum, which shows beyond bfloat16.
    tolerance = 2**-10 if options.get("out_dtype") in ("float16", "float32") else TOLERANCES[BF16]
    return Sample(name, make, tolerance, small)


BLOCKS = ("block", "block")
KINDS = ("tensor", "row", "block")

PRODUCT = Record(
    "gemm",
    fp8.SCALED_GEMM,
    product_reference,
    [
        product_sample("plain", scales=BLOCKS),
        *(
            product_sample(f"{a}_by_{b}", scales=(a, b), transpose_b=False)
            for a in KINDS
            for b in KINDS
            if (a, b) != ("block", "row")
        ),
        product_sample("vectors", changes=dict.fromkeys(("a_scale", "b_scale"), torch.squeeze)),
        product_sample(
            "scales_with_axes",
            scales=("tensor", "tensor"),
            changes={"a_scale": lambda x: x.view(1, 1), "b_scale": lambda x: x.view(1)},
        ),
        product_sample(
            "scales_by_columns",
            scales=BLOCKS,
            changes=dict.fromkeys(("a_scale", "b_scale"), transposed(0, 1)),
        ),
        product_sample("bias_and_gelu", bias=BF16, activation="gelu", out_dtype="float16"),
        product_sample("blocks_to_fp32", scales=BLOCKS, bias=FP32, out_dtype="float32"),
        product_sample("batches", (2, 3, 9, 144, 24), BLOCKS),
        product_sample("batches_apart", (2, 3, 9, 144, 24), changes={"a": transposed(0, 2)}),
        product_sample(
            "batches_of_blocks_apart", (3, 9, 144, 24), BLOCKS, changes={"a": transposed(0, 1)}
        ),
        product_sample("one_block_deep", (5, 128, 300), BLOCKS),
        product_sample("one_block_wide", (5, 400, 128), BLOCKS),
        product_sample("one_row", (1, 512, 257), BLOCKS),
        product_sample("one_column", (70, 160, 1)),
        product_sample("depth_1", (5, 1, 7)).outside(*WITH_TMA),
        product_sample("odd_depth", (65, 131, 129), BLOCKS).outside(*WITH_TMA),
        product_sample("misaligned", changes={"a": misaligned}).outside(*WITH_TMA),
        product_sample(
            "among_nans", (9, 131, 40), BLOCKS, changes=dict.fromkeys("ab", among_nans(16, 13))
        ),
        product_sample("no_rows", (0, 256, 8), BLOCKS),
        product_sample("no_columns", (4, 256, 0)),
        product_sample("no_depth", (4, 0, 8), BLOCKS, bias=FP16),
        *(
            product_sample(f"{m}x{k}x{n}_{kind}", (m, k, n), (kind, kind), small=False)
            for m, k, n in ((63, 112, 127), (128, 256, 256), (129, 1040, 257), (1500, 384, 2100))
            for kind in ("row", "block")
        ),
    ],
    [
        Mistake(name, changed(partial(product_inputs, **options), **changes), message)
        for name, options, changes, message in (
            ("a_in_bf16", {}, {"a": torch.Tensor.bfloat16}, "a: expected dtype float8_e4m3fn"),
            ("b_in_bf16", {}, {"b": torch.Tensor.bfloat16}, "b: expected dtype float8_e4m3fn"),
            ("a_vector", {}, {"a": lambda x: x[0]}, r"a: expected shape \[\.\.\., M, K\]"),
            ("b_batched", {}, {"b": lambda x: x[None]}, r"b: expected shape \[N, K\]"),
            (
                "depths_differ",
                {"transpose_b": False},
                {"b": lambda x: x[1:]},
                r"b: expected shape \[K, N\] with K = 272.*got \[271, 136\]",
            ),
            (
                "scale_in_fp16",
                {},
                {"a_scale": torch.Tensor.half},
                "a_scale: expected dtype float32",
            ),
            ("short_a_scale", {}, {"a_scale": lambda x: x[1:]}, r"a_scale: .*\[37, 3\], got"),
            (
                "b_scale_turned",
                {"scales": BLOCKS, "transpose_b": False},
                {"b_scale": torch.t},
                r"b_scale: .*\[3, 2\], got shape \[2, 3\]",
            ),
            ("blocks_by_columns", {"scales": ("block", "row")}, {}, "b_scale: .*has blocks"),
            ("short_bias", {"bias": BF16}, {"bias": lambda x: x[1:]}, "bias: expected shape"),
            ("gated_activation", {}, {"activation": "situ"}, "activation: .*needs no gate"),
            ("fp8_out", {}, {"out_dtype": "float8_e4m3fn"}, "out_dtype: expected bfloat16"),
            ("no_tile", {}, {"tiling": "large"}, "tiling: expected a form such as"),
        )
    ],
)


# ---- The quantiser ----


def quantizer_inputs(shape=(2, 130, 272), granularity="group", dtype=BF16):
    """Magnitudes are far apart, so that some values are subnormal and no two scales agree."""
    x = normal(shape, FP32, 0) * (2 * normal(shape, FP32, 1)).exp()
    return {"x": x.clamp(-6e4, 6e4).to(dtype), "granularity": granularity}


def quantizer_reference(x, granularity="row"):
    """Scales and quotients are float32 numbers, so it rounds where the definition does."""
    x = x.double()
    axes = {"tensor": (), "row": (), "group": (-1,), "block": (-1, -2)}[granularity]
    largest = x.abs()
    if not axes:
        lines = largest if granularity == "row" else largest.flatten()
        largest = functional.pad(lines, (0, 1)).amax(-1, keepdim=granularity == "row")
    for axis in axes:
        lines = functional.pad(largest.transpose(axis, -1), (0, -x.shape[axis] % BLOCK))
        largest = (
            lines.unflatten(-1, (blocks_in(x.shape[axis]), BLOCK)).amax(-1).transpose(axis, -1)
        )
    scales = (largest / 448).float().clamp(min=2**-126).double()
    divisors = scales = scales.where(largest.isfinite(), torch.nan)
    for axis in axes:
        divisors = spread(divisors, axis, x.shape[axis])
    return (x / divisors).float().to(E4M3).double(), scales


def rounded_to(precision, x):
    """As a product takes its rows. Their gradient passes straight through."""
    if precision is None:
        return x
    values, scales = quantizer_reference(x.detach())
    return x.double() + (values * scales - x.detach().double())


def quantizer_sample(name, *arguments, small=True, change=None, **options):
    make = partial(quantizer_inputs, *arguments, **options)
    return Sample(name, changed(make, x=change) if change else make, 0, small)


def quantizer_samples(granularity):
    def sample(name, shape, **options):
        return quantizer_sample(f"{granularity}_{name}", shape, granularity, **options)

    return [
        sample("fp16", (129, 144), dtype=FP16),
        sample("fp32", (2, 3, 5, 400), dtype=FP32),
        sample("ragged", (127, 131)),
        sample("among_nans", (5, 200), change=among_nans(8, 8)),
        sample("no_rows", (0, 64)),
        sample("no_columns", (4, 0)),
        sample("misaligned", (5, 256), small=False, change=misaligned),
        sample("columns_first", (70, 33), small=False, change=transposed(0, 1)),
        sample("rows_first", (3, 130, 64), small=False, change=transposed(0, 1)),
        *(
            sample(f"{m}x{k}", (m, k), small=False)
            for m, k in ((1, 1), (3001, 16), (700, 1040), (3, 16384), (3, 16400), (2, 70001))
        ),
    ]


GRANULARITIES = ("tensor", "row", "group", "block")

QUANTIZER = Record(
    "gemm",
    fp8.QUANTIZE_FP8,
    quantizer_reference,
    [
        quantizer_sample("plain"),
        quantizer_sample("one_axis", (300,)),
        *(sample for each in GRANULARITIES for sample in quantizer_samples(each)),
    ],
    [
        Mistake(name, changed(quantizer_inputs, **changes), message)
        for name, changes, message in (
            ("integers", {"x": torch.Tensor.int}, "x: expected dtype bfloat16"),
            ("scalar", {"x": torch.Tensor.sum}, r"x: expected shape \[\.\.\., K\]"),
            (
                "blocks_of_a_vector",
                {"x": torch.flatten, "granularity": "block"},
                r"x: expected shape \[\.\.\., M, K\]",
            ),
            ("granularity", {"granularity": "column"}, "granularity: expected one of tensor, row"),
        )
    ],
)

RECORDS = [PRODUCT, QUANTIZER]
