from functools import partial

import torch

from cases.record import Mistake, Record, Sample, changed, misaligned, transposed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops import routing

INT32, INT64 = torch.int32, torch.int64
# Around a vector, a warp's span in each layout, four spans, and the gather's widest slice.
WIDTHS = (1, 7, 8, 10, 127, 129, 248, 256, 264, 513, 1024, 1032, 2056)


def named(indices, limit):
    """The flat positions of the entries that name something, and what they name."""
    flat = indices.flatten().long()
    positions = ((flat >= 0) & (flat < limit)).nonzero()[:, 0]
    return positions, flat[positions]


def sort_reference(expert_ids, num_experts):
    slots, experts = named(expert_ids, num_experts)
    order = slots[experts.argsort(stable=True)]
    token_of_row, row_of_slot = torch.full((2, expert_ids.numel()), -1)
    row_of_slot[expert_ids.flatten() >= num_experts] = 2**31 - 1
    token_of_row[: len(order)] = order // max(expert_ids.shape[-1], 1)
    row_of_slot[order] = torch.arange(len(order))
    return token_of_row, row_of_slot.view(expert_ids.shape), experts.bincount(minlength=num_experts)


def gather_reference(x, indices):
    return combine_reference(x, indices[..., None])


def scatter_reference(x, indices, num_rows):
    slots, rows = named(indices, num_rows)
    terms = x.double().reshape(indices.numel(), x.shape[-1])[slots]
    return (terms.new_zeros(num_rows, x.shape[-1]).index_add(0, rows, terms),)


def combine_reference(y, row_of_slot, weights=None, token_of_row=None):
    y, (*leading, k) = y.double().flatten(0, -2), row_of_slot.shape
    slots, rows = named(row_of_slot, len(y))
    terms = y[rows] if weights is None else y[rows] * weights.double().flatten()[slots, None]
    out = y.new_zeros(torch.Size(leading).numel(), y.shape[1]).index_add(0, slots // k, terms)
    return (out.view(*leading, y.shape[1]),)


def backward_reference(grad_out, y, row_of_slot, num_rows, weights=None, wanted=None, **_):
    y = torch.zeros(num_rows, grad_out.shape[-1]) if y is None else y
    given = {"y": y} | ({} if weights is None else {"weights": weights})
    leaves = {name: x.double().requires_grad_() for name, x in given.items()}
    [out] = combine_reference(row_of_slot=row_of_slot, **leaves)
    inputs = [leaves[wanted]] if wanted else list(leaves.values())
    return torch.autograd.grad(out, inputs, grad_out.double())


def draw(shape, limit, dtype=INT32, choices=None):
    """Indices below `limit`, or from `choices`. Every fifth is negative."""
    generator = torch.Generator().manual_seed(1)
    indices = torch.randint(len(choices) if choices else max(limit, 1), shape, generator=generator)
    indices = torch.tensor(choices)[indices] if choices else indices.clamp(max=limit - 1)
    indices.view(-1)[2::10], indices.view(-1)[7::10] = -1, -77
    return indices.to(dtype)


def nan_except(x, used):
    """With NaN in each row that must not be read."""
    kept = torch.zeros(len(x), dtype=torch.bool).index_fill(0, used, True)
    return x.where(kept[:, None], torch.nan)


def sort_inputs(shape=(9, 4), experts=6, **drawn):
    return {"expert_ids": draw(shape, experts, **drawn), "num_experts": experts}


def gather_inputs(slots=(13, 3), rows=11, width=40, dtype=BF16, index_dtype=INT32, choices=None):
    indices = draw(slots, rows, index_dtype, choices)
    x = nan_except(normal((rows, width), dtype, 0), named(indices, rows)[1])
    return {"x": x, "indices": indices}


def scatter_inputs(slots=(39,), rows=11, width=40, dtype=BF16, index_dtype=INT32, choices=None):
    indices = draw(slots, rows, index_dtype, choices)
    x = nan_except(normal((indices.numel(), width), dtype, 0), named(indices, rows)[0])
    return {"x": x.view(*slots, width), "indices": indices, "num_rows": rows}


def combine_inputs(slots=(13, 4), rows=30, *shape, weights=FP32, sorted_maps=False, **options):
    maps = {}
    if sorted_maps:
        token_of_row, row_of_slot, _ = sort_reference(draw(slots, 6), 6)
        maps = {"row_of_slot": row_of_slot.int(), "token_of_row": token_of_row.int()}
        rows = len(token_of_row)
    y, row_of_slot = gather_inputs(slots, rows, *shape, **options).values()
    row_of_slot = maps.get("row_of_slot", row_of_slot)
    kept, used = named(row_of_slot, rows)
    arguments = {"y": nan_except(normal(y.shape, y.dtype, 0), used), "row_of_slot": row_of_slot}
    if weights:
        values = nan_except(normal((row_of_slot.numel(), 1), weights, 2), kept)
        arguments["weights"] = values.view(slots)
    return arguments | maps


def backward_inputs(*shape, wanted=None, **options):
    arguments = combine_inputs(*shape, **options)
    y = arguments["y"]
    grad_out = normal((*arguments["row_of_slot"].shape[:-1], y.shape[1]), y.dtype, 3)
    rest = {"y": None if wanted == "y" else y, "num_rows": len(y), "wanted": wanted}
    return {"grad_out": grad_out} | arguments | rest


def apart(gap):
    """Puts `gap` elements between the rows."""
    return lambda x: torch.nn.functional.pad(x, (0, gap), value=torch.nan)[..., : x.shape[-1]]


def sample(make, name, *shape, small=True, **options):
    return Sample(
        name, partial(make, *shape, **options), TOLERANCES[options.get("dtype", BF16)], small
    )


def row_samples(make, matrix):
    """What every operator that moves rows must handle."""
    one = partial(sample, make)
    layouts = {
        "rows_apart": apart(8),
        "rows_oddly_apart": apart(3),
        "misaligned": misaligned,
        "columns_apart": transposed(0, -1),
        "broadcast": lambda x: x.nan_to_num(1.0)[:1].expand(x.shape),
    }
    return [
        one("default"),
        one("float16_int64", dtype=FP16, index_dtype=INT64, width=264),
        one("float32", dtype=FP32, width=1032),
        one("float32_odd", dtype=FP32, width=131),
        one("float16_odd", dtype=FP16, width=33, small=False),
        *(one(f"width_{width}", width=width, small=width == 1032) for width in WIDTHS),
        *(
            Sample(name, changed(make, **{matrix: change}), TOLERANCES[BF16], "apart" in name)
            for name, change in layouts.items()
        ),
        one("batch_axes", (2, 3, 5)),
        one("one_row_repeated", (40, 9), choices=(3,), width=264),
        one("padded", choices=(0, 5, -5, -(2**31))),
        # JAX would narrow these.
        one("beyond_32_bits", choices=(1, 3 - 2**32), index_dtype=INT64, small=False),
        one("no_tokens", (0, 4)),
        one("no_slots", (3, 0)),
        one("no_rows", rows=0),
        one("no_columns", width=0),
        one("many_rows", (700, 9), 9000, 520, small=False),
    ]


def combine_samples(make):
    one = partial(sample, make)
    return [
        *row_samples(make, "y"),
        *(one(f"k_{k}", (5, k), width=264, small=k == 33) for k in (1, 2, 3, 8, 9, 31, 32, 33, 70)),
        one("short_lists", (7, 3), width=1032),
        one("short_lists_odd", (7, 3), width=513),
        one("short_lists_float32", (7, 1), dtype=FP32, width=1032, small=False),
        one("no_weights", weights=None),
        one("weights_16_bit", weights=BF16),
        one("one_token", (6,)),
        one("sorted", sorted_maps=True, width=1032),
        one("sorted_odd", (2, 5, 3), sorted_maps=True, width=513, weights=None),
        one("sorted_float32", sorted_maps=True, dtype=FP32, width=264, small=False),
        one("sorted_many", (1000, 10), sorted_maps=True, width=256, small=False),
    ]


def sort_sample(name, *shape, small=True, **options):
    return Sample(name, partial(sort_inputs, *shape, **options), 0, small)


SORT = Record(
    "moe",
    routing.SORT_BY_EXPERT,
    sort_reference,
    [
        sort_sample("default"),
        sort_sample("batch_axes_int64", (2, 5, 3), dtype=INT64),
        sort_sample("decode", (64, 16), 896),
        sort_sample("one_token", (8,), 256),
        sort_sample("one_expert", (700, 8), choices=(4,)),
        sort_sample("out_of_range", choices=(0, 5, 6, 7, 2**31 - 1)),
        sort_sample("beyond_32_bits", choices=(1, 2**32 + 2), dtype=INT64, small=False),
        sort_sample("no_tokens", (0, 4)),
        sort_sample("no_slots", (3, 0)),
        sort_sample("no_experts", experts=0),
        # Around a warp, a block's round, and the second block.
        *(
            sort_sample(f"slots_{n}", (n, 1), 40, small=n == 4097)
            for n in (31, 32, 33, 511, 512, 513, 4095, 4096, 4097)
        ),
        # Around a round of the scan, 48 KB of counters, and where warps become fewer.
        *(
            sort_sample(f"experts_{n}", (900, 7), n, small=n == 4096)
            for n in (510, 511, 512, 766, 767, 768, 1024, 1279, 1280, 4096)
        ),
        sort_sample("many_slots", (30001, 10), 1024, small=False),
    ],
    [
        Mistake("dtype", partial(sort_inputs, dtype=FP32), "expert_ids: expected dtype int32"),
        Mistake("scalar", partial(sort_inputs, ()), r"expert_ids: expected shape \[..., K\]"),
        *(
            Mistake(
                f"experts_{n}",
                changed(sort_inputs, num_experts=n),
                "num_experts: expected a number from 0 to 4096",
            )
            for n in (-1, 4097, 2**40)
        ),
    ],
    integral=True,
)
GATHER = Record(
    "moe",
    routing.GATHER_ROWS,
    gather_reference,
    [
        *row_samples(gather_inputs, "x"),
        sample(gather_inputs, "scalar_index", ()),
        sample(gather_inputs, "narrow_slices", (9001,), 8192, 776, small=False),
    ],
    [
        Mistake("rank", changed(gather_inputs, x=torch.flatten), r"x: expected shape \[N, D\]"),
        Mistake("dtype", changed(gather_inputs, x=torch.Tensor.int), "x: expected dtype bfloat16"),
        Mistake("indices", partial(gather_inputs, index_dtype=FP32), "indices: expected dtype"),
    ],
    linear=True,
)
SCATTER = Record(
    "moe",
    routing.SCATTER_ROWS,
    scatter_reference,
    [
        *row_samples(scatter_inputs, "x"),
        # Around one, two and three digits of the radix sort.
        *(
            sample(scatter_inputs, f"rows_{n}", (5000,), n, 8, small=n == 2048)
            for n in (1, 2047, 2048)
        ),
        sample(scatter_inputs, "three_digits", (200_000,), 2**22, 1, small=False),
        sample(scatter_inputs, "long_lists", (100_000,), 9, 8, choices=(2, 2, 2, 7), small=False),
    ],
    [
        Mistake("shape", changed(scatter_inputs, x=lambda x: x[1:]), r"x: expected shape .*39, 40"),
        Mistake("num_rows", changed(scatter_inputs, num_rows=-1), "num_rows: expected a size from"),
    ],
    linear=True,
)
COMBINE = Record(
    "moe",
    routing.COMBINE_ROWS,
    combine_reference,
    combine_samples(combine_inputs),
    [
        Mistake("rank", changed(combine_inputs, y=torch.flatten), r"y: expected shape \[N, D\]"),
        Mistake("weights", changed(combine_inputs, weights=torch.t), "weights: expected shape"),
        Mistake(
            "token_of_row",
            changed(combine_inputs, token_of_row=torch.zeros(29, dtype=INT32)),
            r"token_of_row: expected shape \[N\] = \[30\]",
        ),
    ],
)
COMBINE_BACKWARD = Record(
    "moe",
    routing.COMBINE_ROWS_BACKWARD,
    backward_reference,
    [
        *combine_samples(backward_inputs),
        *(
            sample(backward_inputs, f"only_{name}{'_sorted' * maps}", wanted=name, sorted_maps=maps)
            for name in ("y", "weights")
            for maps in (False, True)
        ),
    ],
    [],
)
RECORDS = [SORT, GATHER, SCATTER, COMBINE, COMBINE_BACKWARD]
