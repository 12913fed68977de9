"""Grouped products and their gradients."""

from functools import partial

import torch

from cases.fp8 import E4M3, blocks_in, spread
from cases.gemm import LIMITED, activate, stored, through_activation
from cases.record import (
    EVERY_GPU,
    WITH_TMA,
    Mistake,
    Record,
    Sample,
    changed,
    gradients_of,
    misaligned,
    transposed,
)
from cases.routing import INT32, INT64, apart, draw, named, nan_except
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops import experts

UNEVEN = (162, 0, 2577, 446, 0, 83)
AROUND_TILES = tuple(size + step for size in (16, 64, 128, 192, 256, 384) for step in (-1, 0, 1))
SKEWED = (1, 0, 0, 2900, 2, 0, 37, 1)
PADDED = (0, 10, -1, -11, -(2**31))  # of 11 rows
GATED = {"activation": "silu", "gate_layout": "concat"}


def group_of_each_row(sizes, rows):
    """For the rows that lie in a group."""
    return torch.arange(len(sizes)).repeat_interleave(sizes.clamp(0, rows))[:rows]


def by_group(x, weight, groups):
    """x[i] @ weight[groups[i]], for groups that rise."""
    rows = x.split(groups.bincount(minlength=len(weight)).tolist()) if len(weight) else ()
    products = (own @ matrix for own, matrix in zip(rows, weight.double(), strict=True))
    return torch.cat([x.new_zeros(0, weight.shape[2]), *products])


def grouped_rows(x, group_sizes, row_indices):
    """The rows that lie in a group, their groups, and the count of all rows."""
    indices = torch.arange(len(x)) if row_indices is None else row_indices
    groups = group_of_each_row(group_sizes, len(indices))
    places, sources = named(indices[: len(groups)], len(x))
    rows = x.double().new_zeros(len(groups), x.shape[1]).index_add(0, places, x.double()[sources])
    return rows, groups, len(indices)


def padded(x, rows):
    return torch.nn.functional.pad(x, (0, 0, 0, rows - len(x)))


def grouped_reference(
    x,
    weight,
    group_sizes,
    bias=None,
    row_indices=None,
    activation=None,
    gate_layout=None,
    gate_limit=None,
    transpose_weight=False,
    **_,
):
    """The result, and then what the forward pass saves."""
    rows, groups, count = grouped_rows(x, group_sizes, row_indices)
    z = by_group(rows, weight.mT if transpose_weight else weight, groups)
    z = z if bias is None else z + bias.double()[groups]
    results = (
        (activate(z, activation, gate_layout, gate_limit), z) if activation or gate_layout else (z,)
    )
    return tuple(padded(result, count) for result in results)


def unscaled(values, scales):
    """A matrix with a scale for each 128 of a row, or a stack with one for each 128 x 128."""
    for axis in range(1, values.ndim):
        scales = spread(scales, axis, values.shape[axis])
    return values.double() * scales


def grouped_scaled_reference(x, weight, x_scale, weight_scale, **options):
    return grouped_reference(unscaled(x, x_scale), unscaled(weight, weight_scale), **options)[:1]


def carried_reference(
    pre_activation, row_scale=None, activation=None, gate_layout=None, gate_limit=None, **product
):
    [g] = grouped_reference(**product)
    scale = 1 if row_scale is None else row_scale.double()[:, None]
    gradient, h = through_activation(pre_activation, scale * g, activation, gate_layout, gate_limit)
    return gradient, scale * h, (g * h).sum(1)


def outer_reference(x, y, group_sizes, row_indices=None, **_):
    rows, groups, _ = grouped_rows(x, group_sizes, row_indices)
    sums = [
        rows[groups == e].T @ y.double()[: len(rows)][groups == e] for e in range(len(group_sizes))
    ]
    return (torch.stack(sums) if sums else rows.new_zeros(0, x.shape[1], y.shape[1]),)


def backward_reference(forward, inputs):
    def reference(grad_out, wanted=None, pre_activation=None, **arguments):
        names = [name for name in inputs if wanted in (None, name)]
        names = [name for name in names if torch.is_tensor(arguments.get(name))]
        leaves = {name: arguments[name].double().requires_grad_() for name in names}
        out = forward(**arguments | leaves)[0]
        return gradients_of([out], list(leaves.values()), [grad_out.nan_to_num(0)])

    return reference


def grouped_inputs(
    sizes=(7, 0, 12, 1), m=24, k=40, n=48, dtype=BF16, *, bias=FP32, sources=None, **options
):
    """`sources` counts the rows of x, if they are gathered. Rows that go unused hold NaN."""
    index_dtype = options.pop("index_dtype", INT32)
    group_sizes = torch.tensor(sizes, dtype=index_dtype)
    indices = torch.arange(m)
    if sources is not None:
        indices = draw((m,), sources, index_dtype, options.pop("choices", None))
        options["row_indices"] = indices
    x = normal((m if sources is None else sources, k), dtype, 0)
    used = named(indices[: len(group_of_each_row(group_sizes, m))], len(x))[1]
    weight = normal((len(sizes), k, n), dtype, 1) / max(k, 1) ** 0.5
    if options.get("transpose_weight"):
        weight = weight.mT.contiguous()
    arguments = {"x": nan_except(x, used), "weight": weight, "group_sizes": group_sizes}
    return arguments | ({"bias": normal((len(sizes), n), bias, 2)} if bias else {}) | options


def grouped_backward_inputs(*shape, wanted=None, **options):
    arguments = grouped_inputs(*shape, **options)
    dtype = arguments["x"].dtype
    out, *saved = grouped_reference(**arguments)
    used = torch.arange(len(group_of_each_row(arguments["group_sizes"], len(out))))
    grad_out = nan_except(normal(out.shape, dtype, 3), used)
    rest = {
        "pre_activation": stored(
            saved[0], dtype, arguments.get("activation"), arguments.get("gate_limit")
        )
        if saved
        else None,
        "wanted": wanted,
    }
    return {"grad_out": grad_out} | arguments | rest


def with_scales(weight, seed):
    """In float8, with scales that differ enough for a wrong one to show."""
    shape = len(weight), *map(blocks_in, weight.shape[1:])
    return (8 * weight).to(E4M3), normal(shape, FP32, seed).div(2).exp() / 8


def grouped_scaled_inputs(sizes=(7, 0, 12, 1), m=24, k=272, n=256, dtype=BF16, **options):
    """`dtype` is the result's. The weight is contiguous along K."""
    arguments = grouped_inputs(sizes, m, k, n, FP32, **options)
    x, turned = arguments["x"], options.get("transpose_weight", False)
    weight, scale = with_scales(arguments["weight"], 4)
    x_scale = normal((len(x), blocks_in(k)), FP32, 5).exp()
    return arguments | {
        "x": x.to(E4M3),
        "weight": weight if turned else transposed(1, 2)(weight),
        "x_scale": x_scale.masked_fill(x.isnan().any(1, keepdim=True), torch.nan),
        "weight_scale": scale,
        **({} if dtype == BF16 else {"out_dtype": str(dtype).removeprefix("torch.")}),
    }


def carried_inputs(*shape, scale=FP32, **options):
    arguments = grouped_inputs(*shape, bias=None, **options)
    x, weight = arguments["x"], arguments["weight"]
    rows = len(arguments.get("row_indices", x))
    columns = weight.shape[1 if options.get("transpose_weight") else 2]
    columns *= 2 if options.get("gate_layout") else 1
    arguments["pre_activation"] = normal((rows, columns), x.dtype, 3)
    return arguments | ({"row_scale": normal((rows,), scale, 4)} if scale else {})


def outer_inputs(*shape, **options):
    arguments = grouped_backward_inputs(*shape, bias=None, **options)
    arguments["y"] = arguments["grad_out"]
    names = ("x", "y", "group_sizes", "row_indices", "out_dtype")
    return {name: arguments[name] for name in names if name in arguments}


def sample(make, roundings, name, *shape, small=True, changes=None, **options):
    tolerance = roundings * TOLERANCES[options.get("dtype", BF16)]
    made = changed(partial(make, *shape, **options), **changes or {})
    return Sample(name, made, tolerance, small)


def cut_samples(one):
    """What every product must handle, of groups and of indices."""
    large = partial(one, small=False)
    return [
        one("gathered", sources=11),
        one("int64", index_dtype=INT64, sources=30),
        one("padded", sources=11, choices=PADDED),
        large("uneven", UNEVEN, 3300, 16, 24),
        large("skewed_gathered", SKEWED, 3000, 144, 136, sources=500),
        large("around_tiles", AROUND_TILES, 3200, 80, 264),
        large("around_tiles_gathered", AROUND_TILES, 3120, 272, 72, sources=700),
        large("three_wide_tiles", (300, 1, 0, 140), 450, 144, 768),
        large("128_groups", (0, 9, 2, 5) * 32, 512, 32, 768),
        large("many_groups", (0, 1, 2) * 350, 1050, 16, 8),
        large("long_gathered_padded", (130, 200), 340, 528, 24, sources=11, choices=PADDED),
        one("one_group", (24,)),
        one("empty_groups", (0, 0)),
        one("no_groups", ()),
        one("no_rows", (0, 0), 0),
        one("no_source_rows", sources=0),
        one("no_depth", k=0),
        one("no_columns", n=0),
    ]


def grouped_samples(make, roundings):
    one = partial(sample, make, roundings)
    turned = partial(one, small=False, transpose_weight=True)
    return [
        one("default", sources=11, activation="gelu"),
        one("plain", bias=None),
        one("float16", dtype=FP16, sources=30, bias=FP16),
        one("float32_odd", k=131, n=33, dtype=FP32, activation="sigmoid").outside(*EVERY_GPU),
        one("odd", k=131, n=33, sources=30, activation="sigmoid").outside(*WITH_TMA),
        one("gated", transpose_weight=True, sources=11, **GATED),
        one("interleaved", gate_layout="interleaved"),
        one("limited", bias=None, gate_layout="concat", **LIMITED),
        one("gated_around_tiles", AROUND_TILES, 3200, 72, 272, small=False, **GATED),
        turned("turned_around_tiles", AROUND_TILES, 3200, 72, 264, bias=None),
        turned("turned_gated_gathered", SKEWED, 3000, 136, 768, sources=500, **GATED),
        one("depth_contiguous", changes={"weight": transposed(1, 2), "x": apart(3)}).outside(
            *WITH_TMA
        ),
        one(
            "strided", sources=11, changes={"weight": transposed(0, 2), "x": transposed(0, 1)}
        ).outside(*WITH_TMA),
        one("misaligned", changes={"weight": misaligned, "bias": transposed(0, 1)}).outside(
            *WITH_TMA
        ),
        one("activated_empty_groups", (0, 0), activation="sigmoid"),
        one("gated_no_rows", (0, 0), 0, **GATED),
        *cut_samples(one),
    ]


def grouped_scaled_samples():
    one = partial(sample, grouped_scaled_inputs, 1)
    # Hopper's tensor cores keep 14 bits of each 128-deep sum, which shows beyond bfloat16.
    finer = partial(Sample, tolerance=2**-10)
    return [
        one("default", sources=11, activation="gelu"),
        one("gated", transpose_weight=True, sources=11, **GATED),
        one("gated_three_tiles", SKEWED, 3000, 256, 768, small=False, sources=500, **GATED),
        one("interleaved", n=144, gate_layout="interleaved", bias=None),
        one("limited", gate_layout="concat", **LIMITED),
        one("scales_by_columns", changes={"x_scale": transposed(0, 1)}, transpose_weight=True),
        one("one_block", k=128, n=128),
        finer("float16", partial(grouped_scaled_inputs, dtype=FP16)),
        finer("float32", partial(grouped_scaled_inputs, dtype=FP32)),
        *cut_samples(one),
    ]


def carried_samples():
    one = partial(sample, carried_inputs, 2)
    return [
        one("default", sources=11, **GATED),
        one("interleaved", dtype=FP16, scale=FP16, activation="situ", gate_layout="interleaved"),
        one("limited", gate_layout="concat", **LIMITED),
        one("one_pair", n=1, activation="silu", gate_layout="interleaved"),
        one("no_gate", scale=None, activation="gelu", transpose_weight=True),
        one("no_gate_odd", k=131, n=33, activation="sigmoid").outside(*WITH_TMA),
        one("identity", changes={"pre_activation": transposed(0, 1)}),
        one("skewed", SKEWED, 3000, 144, 264, small=False, sources=500, **GATED),
        one("no_rows", (0, 0), 0, **GATED),
        one("no_columns", n=0, **GATED),
    ]


def outer_samples():
    one = partial(sample, outer_inputs, 1)
    return [
        one("default"),
        one("float16", dtype=FP16, sources=30),
        one("float32_odd", k=131, n=33, dtype=FP32).outside(*EVERY_GPU),
        one("to_float32", out_dtype="float32"),
        one("strided", changes={"x": transposed(0, 1), "y": misaligned}).outside(*WITH_TMA),
        *cut_samples(one),
    ]


def mistakes(make, *rows):
    return [
        Mistake(f"{name}_{position}", changed(make, **{name: change}), f"{name}: expected {text}")
        for position, (name, change, text) in enumerate(rows)
    ]


GROUPED_GEMM = Record(
    "gemm",
    experts.GROUPED_GEMM,
    grouped_reference,
    [
        *grouped_samples(grouped_inputs, 1),
        sample(grouped_inputs, 1, "to_float32", out_dtype="float32", **GATED),
    ],
    [
        *mistakes(
            grouped_inputs,
            ("x", torch.flatten, r"shape \[M, K\]"),
            ("weight", lambda x: x[0], r"shape \[E, K, N\]"),
            ("weight", lambda x: x[:, 1:], "shape .* with K = 40"),
            ("weight", torch.Tensor.half, "dtype bfloat16"),
            ("group_sizes", lambda x: x[1:], r"shape \[E\] = \[4\]"),
            ("group_sizes", torch.Tensor.float, "dtype int32"),
            ("bias", lambda x: x[0], r"shape \[E, N\]"),
            ("row_indices", torch.zeros(2, 3, dtype=INT32), r"shape \[M\]"),
            ("row_indices", torch.zeros(3), "dtype int32"),
            ("activation", "situ", "one that needs no gate"),
            ("gate_limit", 7, "none without a gate_layout"),
        ),
        Mistake(
            "odd_gate",
            partial(grouped_inputs, n=7, gate_layout="concat"),
            "weight: expected as many gates as ups",
        ),
    ],
    results=1,
)
GROUPED_GEMM_BACKWARD = Record(
    "moe",
    experts.GROUPED_GEMM_BACKWARD,
    backward_reference(grouped_reference, ("x", "weight", "bias")),
    [
        *grouped_samples(grouped_backward_inputs, 2),
        *(
            sample(grouped_backward_inputs, 2, f"only_{name}", wanted=name, activation="silu")
            for name in ("x", "weight", "bias")
        ),
    ],
    [],
)
GROUPED_GEMM_SCALED = Record(
    "gemm",
    experts.GROUPED_GEMM_SCALED,
    grouped_scaled_reference,
    grouped_scaled_samples(),
    [
        *mistakes(
            grouped_scaled_inputs,
            ("x", torch.Tensor.bfloat16, "dtype float8_e4m3fn"),
            ("weight", lambda x: x[:, 1:], r"shape \[..., K, N\] with K = 272"),
            ("x_scale", lambda x: x[:, 1:], r"shape \[M, K / 128\] = \[24, 3\]"),
            ("x_scale", torch.Tensor.bfloat16, "dtype float32"),
            ("weight_scale", lambda x: x.mT, r"shape \[E, K / 128, N / 128\] = \[4, 3, 2\]"),
        ),
        Mistake(
            "gates_share_a_block",
            partial(grouped_scaled_inputs, n=128, **GATED),
            "weight: expected a multiple of 128 gates in float8, got 64",
        ),
    ],
)
GROUPED_GEMM_ACTIVATION_GRADIENT = Record(
    "moe",
    experts.GROUPED_GEMM_ACTIVATION_GRADIENT,
    carried_reference,
    carried_samples(),
    mistakes(
        partial(carried_inputs, **GATED),
        ("pre_activation", lambda x: x[:, :48], r"shape \[M, 2N\] = \[24, 96\]"),
        ("pre_activation", torch.Tensor.float, "dtype bfloat16"),
        ("row_scale", lambda x: x[1:], r"shape \[M\] = \[24\]"),
    ),
)
GROUPED_OUTER = Record(
    "gemm",
    experts.GROUPED_OUTER,
    outer_reference,
    outer_samples(),
    mistakes(
        outer_inputs,
        ("y", lambda x: x[1:], r"shape \[M, N\] = \[24, 48\]"),
        ("y", torch.flatten, r"shape \[M, N\]"),
        ("y", torch.Tensor.half, "dtype bfloat16"),
        ("group_sizes", lambda x: x[None], r"shape \[E\]"),
    ),
)

RECORDS = [
    GROUPED_GEMM,
    GROUPED_GEMM_SCALED,
    GROUPED_GEMM_BACKWARD,
    GROUPED_GEMM_ACTIVATION_GRADIENT,
    GROUPED_OUTER,
]
