"""Making quantised weights, and products with them."""

from dataclasses import replace
from functools import partial

import torch

from cases.fp8 import E4M3, rounded_to
from cases.gemm import LIMITED, stored, through_activation
from cases.grouped import (
    GATED,
    PADDED,
    group_of_each_row,
    grouped_inputs,
    grouped_reference,
    mistakes,
    sample,
)
from cases.layers import layer_reference
from cases.packed import (
    FORMATS,
    UINT8,
    VALUES,
    as_stored,
    dequantized,
    for_columns,
    packed,
    random_checkpoint,
    random_weight,
    scale_values,
)
from cases.record import EVERY_GPU, Mistake, Record, Sample, changed, misaligned, transposed
from cases.routing import INT64, nan_except
from cases.rowwise import BF16, FP16, FP32, normal
from merganser.ops import quantized
from merganser.ops.quantized import operands_of

# By name: K, and the arguments of `random_checkpoint`.
KINDS = {
    "int4_g128": (384, "int4", 128, FP16),
    "int4_g32_zeros": (160, "int4", 32, BF16, True),
    "int4_g64_float32_zeros": (192, "int4", 64, FP32, True),
    "int4_by_row": (200, "int4", None, BF16, True),
    "mxfp4": (224, "mxfp4"),
    "nvfp4": (272, "nvfp4"),
    "nvfp4_k48": (48, "nvfp4"),
    "int8_by_row": (136, "int8", None, FP32),
    "int8_g96": (288, "int8", 96, FP16),
    "int8_g64_exponents": (192, "int8", 64, UINT8),
    "fp8_by_row": (72, "fp8", None, BF16),
    "fp8_g32_exponents": (96, "fp8", 32, UINT8),
    "fp8_g128": (256, "fp8", 128, FP32),
}


def checkpoint_of(kind, *leading):
    columns, *rest = KINDS.get(kind, kind)
    return random_checkpoint((*leading, columns), *rest)


def bytes_of(tensors):
    """So that a NaN or one wrong bit counts as any other difference."""
    return [x.contiguous().flatten().view(UINT8) for x in tensors if x is not None]


def pack_reference(**arguments):
    return bytes_of(packed(**arguments)._arrays()[:3])


def exact(name, make, *shape, small=True, changes=None, **options):
    return Sample(name, changed(partial(make, *shape, **options), **changes or {}), 0, small)


def conversion_samples(one):
    return [
        *(one(kind, kind, 3, 7) for kind in KINDS),
        one("matrix", "int4_g32_zeros", 300),
        one("two_leading_axes", "nvfp4", 2, 3, 5),
        one("odd_columns", (13, "int8"), 5),
        one("no_rows", "mxfp4", 2, 0),
        one("no_matrices", "nvfp4", 0, 4),
        one("no_columns", (0, "int4", 32), 4),
    ]


def nearest_codes(values, format):
    """Of two that are as near, the even one."""
    table = VALUES[format] - (8 if format == "int4" else 0)
    distance = (values.double()[..., None] - table).abs().nan_to_num(torch.inf)
    if format == "int8":
        distance[..., 128] = torch.inf
    elif format != "int4":  # These have two zeros.
        distance[values.signbit()[..., None] != table.signbit()] = torch.inf
    is_nearest = distance == distance.amin(-1, keepdim=True)
    return (is_nearest * (2 - torch.arange(len(table)) % 2)).argmax(-1).byte()


def rounded(weight, format, groups):
    """The arguments of `pack_weight`. Scales and quotients are in float32."""
    columns, tensor_scale = weight.shape[-1], None
    magnitudes = weight.float().abs().unflatten(-1, (groups, columns // max(groups, 1)))
    largest = torch.nn.functional.pad(magnitudes, (0, 1)).amax(-1)
    if format == "mxfp4":
        scales = (largest.double().log2().floor() - 2 + 127).clamp(min=0).byte()
    elif format == "nvfp4":
        overall = torch.nn.functional.pad(largest.flatten(-2), (0, 1)).amax(-1)
        tensor_scale = overall / (6 * 448)
        scales = (largest / (6 * tensor_scale[..., None, None])).nan_to_num().to(E4M3)
    else:
        scales = largest / {"int4": 7.5, "int8": 127, "fp8": 448}[format]
        scales = scales.to(weight.dtype if format == "int4" else FP32)
    units = scale_values(scales).float()
    units = for_columns(
        units if format != "nvfp4" else units * tensor_scale[..., None, None], columns
    )
    codes = as_stored(nearest_codes((weight.float() / units).where(units > 0, 0), format), format)
    return {"codes": codes, "scales": scales, "format": format, "tensor_scale": tensor_scale}


def quantize_inputs(kind, *leading, dtype=BF16):
    """Rows differ widely in size, and the first is zeros."""
    columns, format, *rest = KINDS.get(kind, kind)
    size = {"mxfp4": 32, "nvfp4": 16}.get(format, rest and rest[0])
    weight = normal((*leading, columns), FP32, 0) * normal((*leading, 1), FP32, 1).mul(2).exp()
    weight[..., :1, :] = 0
    return {"weight": weight.to(dtype), "format": format, "groups": columns // size if size else 1}


def dequantize_inputs(kind, *leading, dtype=FP32):
    name = str(dtype).removeprefix("torch.")
    return {"packed": packed(**checkpoint_of(kind, *leading)), "dtype": name}


def with_flat_weight(name):
    return lambda arguments: arguments | operands_of(arguments[name])


def product_inputs(kind="int4_g128", rows=(3, 8), n=48, dtype=BF16, *, bias=FP32, **options):
    """With `sizes` it is grouped, and has the options of `grouped_inputs`."""
    if "sizes" in options:
        weight = packed(**checkpoint_of(kind, len(options["sizes"]), n))
        plain = grouped_inputs(
            m=rows[0], k=weight.shape[-1], n=n, dtype=dtype, bias=bias, **options
        )
        return plain | {"weight": weight}
    weight = packed(**checkpoint_of(kind, n))
    biases = {"bias": normal((n,), bias, 3)} if bias else {}
    return {"x": normal((*rows, weight.shape[-1]), dtype, 0), "weight": weight, **biases, **options}


def product_reference(x, weight, gate_layout=None, tiling=None, precision=None, **rest):
    x, weight = rounded_to(precision, x), dequantized(weight)
    if "group_sizes" in rest:
        return grouped_reference(x, weight.mT, gate_layout=gate_layout, **rest)
    return layer_reference(x, weight, layout=gate_layout, **rest)


def backward_inputs(*shape, wanted=None, **options):
    arguments = product_inputs(*shape, **options)
    (out, *saved), dtype = product_reference(**arguments), arguments.pop("x").dtype
    arguments.pop("row_indices", None)
    grad_out = normal(out.shape, dtype, 4)
    if "group_sizes" in arguments:
        used = torch.arange(len(group_of_each_row(arguments["group_sizes"], len(out))))
        grad_out = nan_except(grad_out, used)
    kept = [stored(z, dtype, options.get("activation"), options.get("gate_limit")) for z in saved]
    given = {"grad_out": grad_out, "pre_activation": kept[0] if kept else None, "wanted": wanted}
    return given | arguments


def backward_reference(
    grad_out, pre_activation, weight, wanted, bias=None, group_sizes=None, **options
):
    grad_z, weight = grad_out.double().nan_to_num(0), dequantized(weight)
    if pre_activation is not None:
        gate = map(options.get, ("activation", "gate_layout", "gate_limit"))
        grad_z, _ = through_activation(pre_activation, grad_z, *gate)
    if group_sizes is None:
        gradients = {"x": grad_z @ weight, "bias": grad_z.sum_to_size(len(weight))}
    else:
        groups = group_of_each_row(group_sizes, len(grad_z))
        sums = grad_z.new_zeros(weight.shape[:2]).index_add(0, groups, grad_z[: len(groups)])
        gradients = {"x": grouped_reference(grad_z, weight, group_sizes)[0], "bias": sums}
    names = ["x"] if bias is None else ["x", "bias"]
    return [gradients[name] for name in names if wanted in (None, name)]


SIZES = (7, 0, 12, 1)
AROUND_TILES = (15, 16, 17, 0, 31, 32, 33, 63, 65, 127, 128, 129, 300)


def product_samples(make):
    # A GPU also rounds each scale and each weight.
    one = partial(sample, make, 2)
    grouped = partial(one, rows=(24,), sizes=SIZES)
    large = partial(one, small=False)
    around_tiles = partial(large, rows=(970,), sizes=AROUND_TILES)
    rows = (1, 3, 8, 15, 16, 17, 32, 33, 40, 64, 65, 128, 129)
    interleaved = {"gate_layout": "interleaved", "activation": "swiglu_oai"}
    return [
        one("default", activation="gelu"),
        *(one(kind, kind, (m,), 272, bias=None) for kind, m in zip(KINDS, rows, strict=True)),
        *(
            one(f"{kind}_float16", kind, (m,), dtype=FP16, bias=FP16)
            for kind, m in zip(KINDS, reversed(rows), strict=True)
        ),
        one("vector", "nvfp4", ()),
        one("limited", "mxfp4", (20,), 288, gate_layout="concat", **LIMITED),
        one("gated", "int4_g32_zeros", (70,), 96, **GATED),
        one("interleaved", "nvfp4", (37,), 272, **interleaved),
        one("odd_rows_of_weight", "int4_g32_zeros", n=35).outside("sm90"),
        one("odd_depth", (37, "int8")).outside("sm90", when=make is product_inputs),
        one("float32", "int4_by_row", dtype=FP32).outside(*EVERY_GPU),
        one("no_rows", rows=(0, 3)),
        one("no_columns", n=0).outside("sm90", when=make is backward_inputs),
        large("300_rows", "int4_g128", (300,), 784),
        large("depth_2880", (2880, "mxfp4"), (5,), 528, **interleaved),
        large("depth_2880_by_row", (2880, "fp8", None, FP32), (150,), 320, **GATED),
        grouped("grouped", "int4_g32_zeros", activation="gelu"),
        grouped("grouped_plain", "int8_g96", bias=None, dtype=FP16, index_dtype=INT64),
        grouped("gathered", "nvfp4_k48", sources=11, choices=PADDED),
        grouped("gathered_gated", "mxfp4", n=96, sources=30, **GATED),
        grouped("gathered_interleaved", "fp8_by_row", sources=30, **interleaved),
        grouped("one_group", "nvfp4", sizes=(20,)),
        grouped("empty_groups", sizes=(0, 0), activation="sigmoid"),
        grouped("no_groups", "nvfp4", sizes=()),
        around_tiles("around_tiles", "nvfp4", n=272),
        around_tiles("around_tiles_gathered", "int4_by_row", n=544, sources=200, **GATED),
        large("many_groups", "fp8_g32_exponents", (1050,), 16, sizes=(0, 1, 2) * 350),
    ]


def few_rows_samples():
    """Hopper has a kernel for up to eight."""
    one = partial(sample, product_inputs, 2)
    options = (
        {"activation": "gelu"},
        GATED,
        {"gate_layout": "interleaved", "activation": "swiglu_oai", "dtype": FP16, "bias": FP16},
        {"bias": None, "out_dtype": "float32"},
    )
    return [
        *(
            one(f"few_rows_{kind}", kind, (i % 8 + 1,), 96, **options[i % len(options)])
            for i, kind in enumerate(KINDS)
        ),
        one("few_rows_limited", "mxfp4", (2,), 288, gate_layout="concat", **LIMITED),
        one("few_rows_ragged", "int4_g64_float32_zeros", (7,), 48, dtype=FP16),
        one("few_rows_part_of_a_tile", "int8_by_row", (3,), 20),
        one("few_rows_odd_depth", (37, "int8", None, FP32), (), 40, **GATED),
        one("few_rows_part_of_a_run", (40, "int8", None, FP32), (), 40, **GATED),
        one("few_rows_deep", (9216, "int4", 128, BF16), (8,), 80, small=False),
        one("few_rows_tall", (544, "nvfp4"), (2,), 70016, small=False, **GATED),
    ]


def float8_samples():
    one = partial(sample, product_inputs, 2, precision="fp8")
    zeros, by_row = (640, "int4", 128, BF16, True), (256, "int4", None, FP32)
    grouped = {"rows": (330,), "sizes": (63, 0, 130, 1, 65, 40), "n": 288}
    return [
        one("float8", "int4_g128", (150,), 272, activation="gelu"),
        one("float8_gated", zeros, (2, 30), 96, dtype=FP16, **GATED),
        one("float8_by_row", by_row, (129,), bias=None, out_dtype="float32"),
        one("float8_few_rows", zeros, (5,)),
        one("float8_no_rows", rows=(0,)),
        one("float8_grouped", zeros, **grouped),
        one("float8_gathered", by_row, sources=50, **grouped, **GATED),
        one("float8_few_gathered", rows=(24,), sizes=SIZES, sources=11, choices=PADDED),
        one("float8_deep", (8192, "int4", 128, FP16), (260,), 528, small=False),
        one("float8_split", zeros, (70,), changes={"tiling": "128x256:1x1x3"}).outside(
            "sm80", "cpu"
        ),
        one("float8_misaligned", changes={"x": misaligned}).outside(*EVERY_GPU),
    ]


def tiled_samples():
    def one(variant, tiling, name, *shape, **options):
        others = [each for each in ("sm90", "sm80", "cpu") if each != variant]
        made = sample(
            product_inputs, 2, f"{name}_{tiling}", *shape, **options, changes={"tiling": tiling}
        )
        return made.outside(*others)

    # Nine K tiles of 4 bits, the last in part, which no count of splits divides evenly.
    deep = {"dense": (1056, "int4", 32, FP16, True), "float16": (1056, "int8", 96, FP32)}
    grouped = {"rows": (210,), "sizes": (33, 0, 130, 1, 40), "n": 288}
    samples = []
    for tiling in (
        "32x256",
        "128x256",
        "32x256:1x1x3",
        "128x256:1x1x2",
        "128x256:1x1x8",
        "32x256:1x1x8",
    ):
        samples += [
            one("sm90", tiling, "dense", deep["dense"], (150,), 272),
            one("sm90", tiling, "float16", deep["float16"], (9,), dtype=FP16),
            one("sm90", tiling, "gated", (1040, "nvfp4"), (70,), 288, **GATED),
        ]
    for variant, tiling in (
        ("sm90", "32x256"),
        ("sm90", "128x256"),
        ("sm80", "128x128"),
        ("sm80", "64x64"),
    ):
        samples += [
            one(variant, tiling, "grouped", "int8_g96", **grouped),
            one(variant, tiling, "gathered", "mxfp4", sources=50, **grouped, **GATED),
        ]
    return samples


def wrong(kind, name, text, **changes):
    make = changed(partial(checkpoint_of, kind, 2, 8), **changes)
    return Mistake(f"{kind}_{'_'.join(changes)}_{name}", make, f"{name}: expected {text}")


def first_two(x):
    return x[..., :2]


PACK_WEIGHT = Record(
    "gemm",
    quantized.PACK_WEIGHT,
    pack_reference,
    [
        *conversion_samples(lambda name, *shape: exact(name, checkpoint_of, *shape)),
        exact(
            "strided",
            checkpoint_of,
            "int4_g32_zeros",
            3,
            7,
            changes={"codes": transposed(1, 2), "scales": transposed(0, 2), "zeros": misaligned},
        ),
    ],
    [
        wrong("mxfp4", "codes", "dtype uint8 for mxfp4", codes=torch.Tensor.char),
        wrong("fp8_g128", "codes", "dtype float8_e4m3fn for fp8", codes=lambda x: x.view(UINT8)),
        wrong("int8_g96", "codes", r"shape \[..., N, K\]", codes=torch.flatten),
        wrong("mxfp4", "scales", "dtype uint8 for mxfp4", scales=torch.Tensor.float),
        wrong("nvfp4", "scales", "dtype float8_e4m3fn for nvfp4", scales=torch.Tensor.half),
        wrong("int4_g128", "scales", "dtype .* for int4, got uint8", scales=torch.Tensor.byte),
        wrong("nvfp4_k48", "scales", "a group size of 16 for nvfp4", scales=first_two),
        wrong("mxfp4", "scales", "a group size of 32 for mxfp4", codes=lambda x: x[..., 16:]),
        wrong("int4_g32_zeros", "scales", "a group size of 32, 64, 128 or K", scales=first_two),
        wrong("int8_g96", "scales", "a group size of K or a multiple of 32", scales=first_two),
        wrong(
            "fp8_g128", "scales", r"shape \[..., N, K / G\] = \[2, 8, 2\]", scales=lambda x: x[:1]
        ),
        wrong("mxfp4", "zeros", "none for mxfp4", zeros=torch.zeros(2, 8, 7).byte()),
        wrong("int4_g32_zeros", "zeros", r"shape .* = \[2, 8, 5\]", zeros=first_two),
        wrong("int4_by_row", "zeros", "dtype uint8", zeros=torch.Tensor.half),
        wrong("nvfp4", "tensor_scale", r"shape \[2\] or one element", tensor_scale=torch.ones(8)),
        wrong("nvfp4_k48", "tensor_scale", "dtype float32", tensor_scale=torch.Tensor.half),
        wrong("mxfp4", "format", f"one of {', '.join(FORMATS)}", format="fp4"),
    ],
    comparable=lambda outputs: bytes_of(outputs.values()),
    of_arrays=False,
)
QUANTIZE_WEIGHT = Record(
    "gemm",
    quantized.QUANTIZE_WEIGHT,
    lambda **arguments: bytes_of(packed(**rounded(**arguments))._arrays()),
    [
        *conversion_samples(lambda name, *shape: exact(name, quantize_inputs, *shape)),
        exact("float16", quantize_inputs, "int4_g128", 9, dtype=FP16),
        exact("float32", quantize_inputs, "nvfp4", 9, dtype=FP32),
        exact("strided", quantize_inputs, "mxfp4", 3, 7, changes={"weight": transposed(0, 2)}),
    ],
    [],
    comparable=PACK_WEIGHT.comparable,
    of_arrays=False,
)
DEQUANTIZE_WEIGHT = Record(
    "gemm",
    quantized.DEQUANTIZE_WEIGHT,
    lambda packed, dtype: [dequantized(packed)],
    [
        *conversion_samples(partial(sample, dequantize_inputs, 1, dtype=FP32)),
        *(
            sample(dequantize_inputs, 1, name, "nvfp4", 9, dtype=x)
            for name, x in (("bfloat16", BF16), ("float16", FP16))
        ),
    ],
    [],
    lowered=with_flat_weight("packed"),
    of_arrays=False,
)
QUANTIZED_GEMM = Record(
    "gemm",
    quantized.QUANTIZED_GEMM,
    product_reference,
    [
        *product_samples(product_inputs),
        sample(product_inputs, 2, "misaligned", changes={"x": misaligned}).outside("sm90"),
        sample(product_inputs, 2, "no_depth", (0, "mxfp4")).outside("sm90"),
        sample(product_inputs, 2, "to_float32", rows=(24,), sizes=SIZES, out_dtype="float32"),
        *few_rows_samples(),
        *float8_samples(),
        *tiled_samples(),
    ],
    [
        *mistakes(
            product_inputs,
            ("weight", random_weight((48, 380), "int8"), r"shape \[N, K\] with K = 384, as x has"),
            ("weight", random_weight((2, 48, 384), "mxfp4"), r"shape \[N, K\]"),
            ("x", lambda x: x.to(E4M3), "dtype bfloat16"),
            ("bias", lambda x: x[1:], r"shape \[N\] = \[48\]"),
            ("activation", "situ", "one that needs no gate"),
        ),
        *(
            Mistake(
                f"float8_{kind}",
                partial(product_inputs, kind, precision="fp8"),
                f"weight: expected int4 with groups of a multiple of 128 columns .* got {got}",
            )
            for kind, got in (("mxfp4", "mxfp4"), ("int4_by_row", "groups of 200"))
        ),
        Mistake(
            "grouped_matrix",
            changed(
                partial(product_inputs, rows=(24,), sizes=SIZES),
                weight=random_weight((48, 384), "mxfp4"),
            ),
            r"weight: expected shape \[E, N, K\]",
        ),
        Mistake(
            "unpacked_scales",
            changed(product_inputs, weight=lambda w: replace(w, _scales=w._scales.T)),
            "scales: expected a group size of",
        ),
    ],
    results=1,
    lowered=with_flat_weight("weight"),
)
QUANTIZED_GEMM_BACKWARD = Record(
    "gemm",
    quantized.QUANTIZED_GEMM_BACKWARD,
    backward_reference,
    [
        *product_samples(backward_inputs),
        *(sample(backward_inputs, 2, f"only_{x}", wanted=x, **GATED) for x in ("x", "bias")),
    ],
    [],
    lowered=QUANTIZED_GEMM.lowered,
)

RECORDS = [PACK_WEIGHT, QUANTIZE_WEIGHT, DEQUANTIZE_WEIGHT, QUANTIZED_GEMM, QUANTIZED_GEMM_BACKWARD]
