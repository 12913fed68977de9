from functools import partial

import torch

from cases.gemm import activate
from cases.record import Mistake, Record, Sample, changed, gradients_of, misaligned, transposed
from cases.routing import INT32, INT64, apart, draw, named, nan_except, sort_reference
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops import experts

UNEVEN = (162, 0, 2577, 446, 0, 83)


def group_of_each_row(sizes, rows):
    """For the rows that lie in a group."""
    return torch.arange(len(sizes)).repeat_interleave(sizes.clamp(0, rows))[:rows]


def by_group(x, weight, groups):
    """x[i] @ weight[groups[i]]."""
    out = x.new_zeros(len(x), weight.shape[2])
    for group, matrix in enumerate(weight.double()):
        [rows] = (groups == group).nonzero(as_tuple=True)
        out = out.index_add(0, rows, x[rows] @ matrix)
    return out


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
    transpose_weight=False,
):
    """The result, and then what the forward pass saves."""
    indices = torch.arange(len(x)) if row_indices is None else row_indices
    groups = group_of_each_row(group_sizes, len(indices))
    places, sources = named(indices[: len(groups)], len(x))
    rows = x.double().new_zeros(len(groups), x.shape[1]).index_add(0, places, x.double()[sources])
    z = by_group(rows, weight.mT if transpose_weight else weight, groups)
    z = z if bias is None else z + bias.double()[groups]
    results = (activate(z, activation, gate_layout), z) if activation or gate_layout else (z,)
    return tuple(padded(result, len(indices)) for result in results)


def moe_reference(x, gate_up, down, expert_ids, weights, activation="silu"):
    """The result, and then what the forward pass saves."""
    slots, ids = named(expert_ids, len(gate_up))
    ids, order = ids.sort(stable=True)
    slots = slots[order]
    tokens = slots // expert_ids.shape[-1]
    flat = x.double().reshape(x.shape[:-1].numel(), x.shape[-1])
    z = by_group(flat[tokens], gate_up.mT, ids)
    y = by_group(activate(z, activation, "concat"), down.mT, ids)
    out = torch.zeros_like(flat).index_add(0, tokens, y * weights.double().flatten()[slots, None])
    return out.view(x.shape), padded(z, expert_ids.numel()), padded(y, expert_ids.numel())


def backward_reference(forward, inputs):
    def reference(grad_out, wanted=None, pre_activation=None, expert_out=None, **arguments):
        names = [name for name in inputs if name in arguments and wanted in (None, name)]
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
    rest = {"pre_activation": saved[0].to(dtype) if saved else None, "wanted": wanted}
    return {"grad_out": grad_out} | arguments | rest


def moe_inputs(slots=(13, 3), count=6, d=40, i=24, dtype=BF16, *, weights=FP32, **options):
    """Dropped slots have NaN for a weight, and tokens with no other slot are NaN."""
    ids = draw(slots, count, options.pop("index_dtype", INT32), options.pop("choices", None))
    tokens = sort_reference(ids, count)[0]
    x = nan_except(normal((ids.shape[:-1].numel(), d), dtype, 0), tokens[tokens >= 0])
    factors = nan_except(normal((ids.numel(), 1), weights, 3), named(ids, count)[0])
    return {
        "x": x.view(*slots[:-1], d),
        "gate_up": normal((count, 2 * i, d), dtype, 1) / max(d, 1) ** 0.5,
        "down": normal((count, d, i), dtype, 2) / max(i, 1) ** 0.5,
        "expert_ids": ids,
        "weights": factors.view(slots),
    } | options


def moe_backward_inputs(*shape, wanted=None, **options):
    arguments = moe_inputs(*shape, **options)
    out, z, y = (result.to(arguments["x"].dtype) for result in moe_reference(**arguments))
    return {
        "grad_out": normal(out.shape, out.dtype, 4),
        "pre_activation": None if wanted == "weights" else z,
        "expert_out": y if wanted in (None, "weights") else None,
        "wanted": wanted,
    } | arguments


def sample(make, roundings, name, *shape, small=True, changes=None, **options):
    tolerance = roundings * TOLERANCES[options.get("dtype", BF16)]
    made = changed(partial(make, *shape, **options), **changes or {})
    return Sample(name, made, tolerance, small)


def grouped_samples(make, roundings):
    one = partial(sample, make, roundings)
    gated = {"activation": "silu", "gate_layout": "concat"}
    return [
        one("default", sources=11, activation="gelu"),
        one("plain", bias=None),
        one("float16_int64", dtype=FP16, index_dtype=INT64, sources=30, bias=FP16),
        one("float32_odd", k=131, n=33, dtype=FP32, activation="sigmoid"),
        one("gated", transpose_weight=True, sources=11, **gated),
        one("interleaved", dtype=FP32, gate_layout="interleaved"),
        one("uneven", UNEVEN, 3300, 16, 24, small=False),
        one("around_tiles", (63, 64, 65, 127, 128, 129), 576, 72, 272, small=False, **gated),
        one("many_groups", (0, 1, 2) * 200, 600, 8, 8, small=False),
        one("depth_contiguous", changes={"weight": transposed(1, 2), "x": apart(3)}),
        one("strided", sources=11, changes={"weight": transposed(0, 2), "x": transposed(0, 1)}),
        one("misaligned", changes={"weight": misaligned, "bias": transposed(0, 1)}),
        one("negative_size", (5, -3, 9, -(2**31))),
        one("sizes_past_the_end", (20, 2**31 - 1, 2**31 - 1, 4)),
        one("sizes_beyond_32_bits", (3, -(2**40), 2**32 + 1, 2), index_dtype=INT64, small=False),
        one("out_of_range", sources=11, choices=(0, 10, 11, 2**31 - 1, -(2**31))),
        one("one_group", (24,)),
        one("empty_groups", (0, 0), activation="sigmoid"),
        one("no_groups", ()),
        one("no_rows", (0, 0), 0, **gated),
        one("no_source_rows", sources=0),
        one("no_depth", k=0),
        one("no_columns", n=0),
    ]


def moe_samples(make):
    one = partial(sample, make, 2)
    return [
        one("default"),
        one("float16_int64", dtype=FP16, index_dtype=INT64, weights=FP16, activation="gelu"),
        one("float32_odd", d=131, i=33, dtype=FP32),
        one("swiglu_oai", dtype=FP32, activation="swiglu_oai"),
        one("batch_axes", (2, 5, 4), changes={"x": apart(8)}),
        one("one_token", (8,), 16),
        one("one_slot_each", (20, 1)),
        one("one_expert", (70, 4), choices=(3,)),
        one("strided", changes={"gate_up": transposed(1, 2), "down": transposed(0, 2)}),
        one("out_of_range", choices=(0, 5, 6, 2**31 - 1)),
        one("many_experts", (300, 10), 512, 16, 8, small=False),
        one("no_tokens", (0, 4)),
        one("no_slots", (3, 0)),
        one("no_experts", count=0),
        one("no_width", i=0),
        one("no_columns", d=0),
    ]


def mistakes(make, *rows):
    return [
        Mistake(f"{name}_{position}", changed(make, **{name: change}), f"{name}: expected {text}")
        for position, (name, change, text) in enumerate(rows)
    ]


GROUPED_GEMM = Record(
    "experts",
    experts.GROUPED_GEMM,
    grouped_reference,
    grouped_samples(grouped_inputs, 1),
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
    "experts",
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
MOE_INPUTS = ("x", "gate_up", "down", "weights")
MOE = Record(
    "experts",
    experts.MOE,
    moe_reference,
    moe_samples(moe_inputs),
    [
        *mistakes(
            moe_inputs,
            ("x", lambda x: x[1:], "shape .*13, 40"),
            ("gate_up", lambda x: x[0], r"shape \[E, 2I, D\]"),
            ("gate_up", lambda x: x[:, 1:], "as many gates as ups"),
            ("down", lambda x: x.mT, r"shape \[E, D, I\]"),
            ("down", torch.Tensor.float, "dtype bfloat16"),
            ("expert_ids", torch.Tensor.float, "dtype int32"),
            ("weights", torch.t, "shape"),
        ),
        Mistake("experts", partial(moe_inputs, count=4097, i=1), "gate_up: expected at most 4096"),
    ],
    results=1,
)
MOE_BACKWARD = Record(
    "experts",
    experts.MOE_BACKWARD,
    backward_reference(moe_reference, MOE_INPUTS),
    [
        *moe_samples(moe_backward_inputs),
        *(sample(moe_backward_inputs, 2, f"only_{name}", wanted=name) for name in MOE_INPUTS),
    ],
    [],
)
RECORDS = [GROUPED_GEMM, GROUPED_GEMM_BACKWARD, MOE, MOE_BACKWARD]
