"""Attention and its backward pass."""

from dataclasses import replace
from functools import cache, partial

import torch

from cases.attention_reference import backward_reference, comparable, exact, reference, within
from cases.record import EVERY_GPU, Mistake, Record, Sample, changed, misaligned, transposed
from merganser import masks
from merganser.ops.attention import ATTENTION, operands
from merganser.torch._frontend import FRONTEND

TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 7e-4, torch.float32: 1e-5}


def ruled(mask, rule):
    """A mask, with the same said plainly: rule(queries' positions [Tq, 1], keys [Tk])."""
    mask.rule = rule
    return mask


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def coin(*shape, heads=0.5, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < heads


def inputs(
    queries=70, keys=None, heads=(4, 2), sizes=(64, 64), batch=2, dtype=torch.bfloat16, **options
):
    keys = queries if keys is None else keys
    lead = batch if isinstance(batch, tuple) else (batch,)
    return {
        "q": normal(*lead, queries, heads[0], sizes[0], seed=1, dtype=dtype),
        "k": normal(*lead, keys, heads[1], sizes[0], seed=2, dtype=dtype),
        "v": normal(*lead, keys, heads[1], sizes[1], seed=3, dtype=dtype),
        "deterministic": True,
    } | {name: x() if callable(x) else x for name, x in options.items()}


def packed(of_queries, of_keys=None, spare=9, index=torch.int32, **options):
    """With NaN outside the sequences."""
    key_ends = of_keys or of_queries
    given = inputs(of_queries[-1] + spare, key_ends[-1] + spare, batch=1, **options)
    for name, ends in (("q", of_queries), ("k", key_ends), ("v", key_ends)):
        given[name][:, : ends[0]] = given[name][:, ends[-1] :] = torch.nan
    given["cu_seqlens_q"] = torch.tensor(of_queries, dtype=index)
    return given | ({"cu_seqlens_k": torch.tensor(of_keys, dtype=index)} if of_keys else {})


def projection(size=128, **options):
    """q, k and v as slices of one projection 6288 wide."""
    parts = normal(2, 150, 6288, dtype=torch.bfloat16)[..., 16 : 16 + 8 * size]
    q, k, v = parts.unflatten(-1, (8, size)).split([4, 2, 2], -2)
    return inputs(**options) | {"q": q, "k": k, "v": v}


def runs(batch, length, run, dtype=torch.int32):
    return lambda: (torch.arange(length) + 17 * torch.arange(batch)[:, None]).to(dtype) // run


def bias(*shape, dtype=torch.float32):
    return partial(normal, *shape, seed=4, dtype=dtype)


def sinks(heads=4, dtype=torch.float32):
    return lambda: (2 + normal(heads, seed=5)).to(dtype)


def masking_bias(queries, keys):
    """-inf here and there, in the first 130 keys of some rows, and in all of one."""
    values = normal(queries, keys).where(coin(queries, keys, heads=0.8), -torch.inf)
    values[::3, :130] = values[5] = -torch.inf
    return values


def left_padding_bias(length, padding, value):
    """A causal mask as transformers adds it: the padding's own rows have the value throughout."""
    seen = torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) >= padding)
    return torch.zeros(length, length).where(seen, value)


def blocky(*shape):
    """Booleans with empty, full and partial blocks, and empty rows and columns of blocks."""
    *planes, queries, keys = shape
    blocks = (*planes, -(-queries // 128), -(-keys // 128))
    kept, full = (
        coin(*blocks, heads=0.6, seed=seed)
        .repeat_interleave(128, -2)
        .repeat_interleave(128, -1)[..., :queries, :keys]
        for seed in (1, 2)
    )
    booleans = kept & (full | coin(*shape, heads=0.3))
    booleans[..., 128:256, :] = booleans[..., 256:384] = False
    return booleans


def local_or_chunked(left, size):
    return ruled(
        masks.Causal() & (masks.Local(left) | masks.Chunked(size)),
        lambda i, j: (j <= i) & ((j >= i - left) | (i // size == j // size)),
    )


def per_head():
    return ruled(
        masks.PerHead(
            [masks.Causal(), masks.Local(40, 150), masks.Chunked(256), masks.Local(0, 0)]
        ),
        lambda i, j: torch.stack([j <= i, within(i, j, 40, 150), i // 256 == j // 256, i == j]),
    )


def dense(*shape):
    booleans = blocky(*shape)
    return ruled(masks.Dense(booleans), lambda i, j: booleans)


def sample(name, make=inputs, /, *args, small=False, differentiable=True, **options):
    tolerance = TOLERANCES[options.get("dtype", torch.bfloat16)]
    return Sample(name, partial(make, *args, **options), tolerance, small, differentiable)


FP16 = torch.float16
TUNED = [(64, 64), (128, 128), (256, 256), (192, 128)]
PACKED = [3, 3, 67, 68, 68, 300, 429]
# Empty on either side, more keys than queries, and fewer.
UNEQUAL = ([0, 0, 130, 200, 200, 201, 460], [2, 40, 40, 330, 330, 470, 570])


def everything(queries, keys):
    return {
        "causal": True,
        "window": (200, 5),
        "bias": bias(4, queries, keys),
        "softcap": 3.0,
        "sinks": sinks(),
        "mask": partial(coin, 4, queries, keys, heads=0.7),
        "scale": 0.2,
    }


def for_tuned_sizes(sizes, dtype):
    """What each kernel that is compiled for these head sizes must meet."""
    few = {"heads": (2, 1), "batch": 1}
    for name, make, args, options in [
        ("causal_1000", inputs, (1000,), {**few, "causal": True}),
        ("full_193_by_385", inputs, (193, 385), {"heads": (2, 2)}),
        ("causal_more_queries", inputs, (400, 129), {"causal": True}),
        ("window_more_keys", inputs, (300, 777), {**few, "window": (300, 40)}),
        ("packed_causal", packed, (PACKED,), {"heads": (2, 1), "causal": True}),
        ("packed_unequal", packed, UNEQUAL, {"heads": (2, 1)}),
        ("blocks", inputs, (520, 650), {**few, "mask": partial(blocky, 2, 520, 650)}),
        ("everything", inputs, (200, 260), {"batch": 1, **everything(200, 260)}),
    ]:
        yield sample(f"D{sizes[0]}_{name}", make, *args, sizes=sizes, dtype=dtype, **options)
        dtype = FP16 if dtype == torch.bfloat16 else torch.bfloat16


def at_tile_edges():
    lengths = [edge + step for edge in (64, 128, 192, 256) for step in (-1, 0, 1)]
    for n, length in enumerate(lengths):
        for causal in (False, True):
            sizes = TUNED[(n + 2 * causal) % 4] if causal else TUNED[n % 2]
            name = f"T{length}_D{sizes[0]}" + "_causal" * causal
            yield sample(name, inputs, length, heads=(2, 1), sizes=sizes, batch=1, causal=causal)


SMALL = [
    sample("causal", causal=True),
    sample("full_float16", inputs, 33, 140, sizes=(128, 128), dtype=FP16),
    sample(
        "float32_odd_sizes", inputs, 9, 21, sizes=(5, 3), dtype=torch.float32, causal=True
    ).outside(*EVERY_GPU),
    sample("D256_window", inputs, 150, heads=(1, 1), sizes=(256, 256), batch=1, window=(30, 7)),
    sample("D192_128_more_queries", inputs, 140, 50, (2, 2), (192, 128), causal=True),
    sample("D40_72", sizes=(40, 72), window=(-1, 3)),
    sample("packed", packed, [2, 2, 40, 41, 180], sizes=(128, 128), causal=True, sinks=sinks()),
    sample("packed_empty_sides", packed, [0, 0, 20, 50], [0, 30, 30, 170], index=torch.int64),
    sample("segments", segment_ids=runs(2, 70, 30), causal=True),
    # A sink's gradient is one sum that may cancel, so it takes many to give a relative error.
    sample(
        "bias_softcap_sinks", heads=(16, 2), bias=bias(1, 16, 70, 70), softcap=2.0, sinks=sinks(16)
    ),
    sample("booleans", inputs, 140, 270, mask=partial(blocky, 2, 1, 140, 270)),
    sample("key_padding", mask=lambda: torch.arange(70) < torch.tensor([50, 3]).view(2, 1, 1, 1)),
    sample(
        "mask_object", inputs, 300, heads=(2, 1), batch=1, mask=partial(local_or_chunked, 9, 200)
    ),
    sample(
        "local_object",
        mask=lambda: ruled(masks.Local(5, 9), lambda i, j: within(i, j, 5, 2)),
        window=(None, 2),
    ),
    sample("no_queries", inputs, 0, 9, bias=bias(9), sinks=sinks()),
    sample("no_keys", inputs, 9, 0, sinks=sinks(), differentiable=False),
    sample("no_batches", batch=0, bias=bias(70, 70), causal=True),
    sample("no_sequences", packed, [4]),
    sample("one_token", inputs, 1, causal=True),
    Sample("misaligned", changed(inputs, q=misaligned, v=transposed(1, 3)), 5e-3).outside(
        *EVERY_GPU, copied=True
    ),
]

# Hopper's forward pass takes packed sequences or a mask, and its backward pass both.
PACKED_AND_MASKED = [
    sample("packed_blocks", packed, PACKED, sizes=(128, 128), mask=partial(blocky, 438, 438)),
    sample("packed_everything", packed, *UNEQUAL, **everything(469, 579)),
]

SAMPLES = [
    *(replace(s, small=True) for s in SMALL),
    *(
        s
        for n, sizes in enumerate(TUNED)
        for s in for_tuned_sizes(sizes, (torch.bfloat16, FP16)[n % 2])
    ),
    *at_tile_edges(),
    *(
        sample(f"sizes_{d}_{dv}", inputs, 150, 200, (2, 1), (d, dv), causal=d % 16 != 0)
        for d, dv in [
            (8, 8),
            (24, 24),
            (80, 80),
            (96, 96),
            (104, 104),
            (136, 136),
            (192, 192),
            (248, 200),
            (64, 256),
            (256, 64),
        ]
    ),
    sample(
        "D128_bf16_causal_1025", inputs, 1025, heads=(2, 2), sizes=(128, 128), batch=1, causal=True
    ),
    sample("D128_full_1000", inputs, 900, 1060, (2, 1), (128, 128), batch=1),
    sample("one_query", inputs, 1, 700, (8, 1), (128, 128), causal=True),
    sample("one_key", inputs, 200, 1),
    sample("seven_to_a_group", inputs, 130, heads=(14, 2), causal=True),
    sample("more_tiles_than_blocks", inputs, 140, heads=(30, 10), batch=5, causal=True),
    sample("diagonal_window", inputs, 300, window=(0, 0), sinks=sinks()),
    sample(
        "window_of_a_tile", inputs, 700, heads=(2, 1), sizes=(128, 128), batch=1, window=(128, 0)
    ),
    sample("window_to_the_right", inputs, 500, 300, (2, 1), window=(0, None)),
    sample("window_wider_than_all", inputs, 150, window=(2**40, 2**40)),
    sample("many_short_sequences", packed, list(range(0, 400, 3)), causal=True),
    sample("packed_unequal_causal", packed, *UNEQUAL, causal=True, sinks=sinks()),
    sample("packed_window", packed, [0, 128, 256, 800], spare=0, heads=(2, 1), window=(100, 20)),
    sample("packed_long_tail", packed, [140, 200], spare=300, sizes=(128, 128)),
    *(s.outside("sm90") for s in PACKED_AND_MASKED),
    sample("packed_segments", packed, PACKED, segment_ids=runs(1, 438, 50, torch.int64)),
    sample(
        "segment_pair",
        inputs,
        200,
        330,
        sizes=(128, 128),
        segment_ids=lambda: (runs(2, 200, 40)(), runs(2, 330, 110)()),
    ),
    sample("scattered_segments", inputs, 260, segment_ids=lambda: coin(2, 260).long() << 32),
    sample(
        "blocks_per_batch_and_head",
        inputs,
        400,
        530,
        mask=partial(blocky, 2, 4, 400, 530),
        causal=True,
    ),
    sample(
        "blocks_per_batch", inputs, 513, 400, sizes=(128, 128), mask=partial(dense, 2, 1, 513, 400)
    ),
    sample("blocks_per_head", inputs, 600, sizes=(128, 128), batch=1, mask=per_head),
    sample(
        "blocks_1000",
        inputs,
        1000,
        1100,
        (2, 1),
        (128, 128),
        1,
        mask=partial(local_or_chunked, 130, 384),
    ),
    sample("nothing_seen", inputs, 200, mask=lambda: torch.zeros(200, 200, dtype=torch.bool)),
    *(
        sample(
            f"bias_{'x'.join(map(str, shape))}",
            inputs,
            130,
            150,
            bias=bias(*shape, dtype=dtype),
            sinks=sinks(dtype=dtype),
        )
        for shape, dtype in [
            ((2, 4, 130, 150), torch.bfloat16),
            ((130, 150), FP16),
            ((2, 1, 1, 150), torch.float32),
            ((4, 130, 1), torch.float32),
            ((4, 1, 1), torch.float32),
        ]
    ),
    sample("bias_transposed", inputs, 130, 150, bias=lambda: normal(150, 130).mT, causal=True),
    sample("bias_of_minus_infinity", inputs, 140, 300, bias=partial(masking_bias, 140, 300)),
    sample("softcap", inputs, 300, sizes=(128, 128), softcap=1.5, causal=True),
    sample("wide_softcap", inputs, 260, sizes=(256, 256), batch=1, softcap=50.0),
    sample(
        "huge_and_absent_sinks", inputs, 140, sinks=lambda: torch.tensor([200, -torch.inf, -200, 4])
    ),
    sample("negative_scale", inputs, 300, scale=-0.2, causal=True),
    sample("zero_scale", inputs, 300, scale=0.0, window=(200, 0)),
    sample("sharp_float16", inputs, 400, heads=(2, 1), dtype=FP16, scale=1.0),
    sample("one_projection", projection, causal=True),
    Sample(
        "heads_first",
        changed(partial(inputs, 200, causal=True), **dict.fromkeys("qkv", transposed(1, 2))),
        5e-3,
        False,
    ),
    Sample(
        "keys_shared_by_batches",
        changed(partial(inputs, 200), **dict.fromkeys("kv", lambda x: x[:1].expand_as(x))),
        5e-3,
        False,
    ),
    # Whole tiles lie inside a segment, and others between two.
    sample("long_segments", inputs, 900, heads=(2, 1), causal=True, segment_ids=runs(2, 900, 385)),
    sample(
        "long_wide_segments",
        inputs,
        600,
        heads=(2, 1),
        sizes=(128, 128),
        batch=1,
        segment_ids=lambda: runs(1, 600, 256, torch.int64)() << 32,
    ),
    # Long enough for the Hopper kernel's taller strips.
    *(
        sample(f"D{d}_long_{name}", inputs, 370, keys, heads, (d, d), 1, **options)
        for d, keys in [(64, 2100), (128, 6170)]
        for name, heads, options in [
            ("causal", (2, 1), {"causal": True, "differentiable": False}),
            ("float16", (1, 1), {"dtype": FP16, "differentiable": False}),
        ]
    ),
    sample(
        "softcap_over_minus_infinity",
        inputs,
        140,
        300,
        bias=partial(masking_bias, 140, 300),
        softcap=5.0,
    ),
    sample(
        "rows_of_the_lowest_bias",
        inputs,
        200,
        bias=partial(left_padding_bias, 200, 70, torch.finfo(torch.float32).min),
    ),
    sample(
        "no_keys_in_segments",
        inputs,
        9,
        0,
        segment_ids=lambda: (runs(2, 9, 4)(), runs(2, 0, 4)()),
        bias=bias(9, 0),
        differentiable=False,
    ),
]


def with_upstream(make, of_lse):
    @cache
    def results():
        return exact(**make())

    def arguments():
        given, (out, lse) = make(), results()
        # Rows outside every sequence may hold anything.
        inside = ~given["q"][..., 0].isnan()
        grad_out = normal(*out.shape, seed=6, dtype=given["q"].dtype)
        return given | {
            "out": out.to(grad_out.dtype).contiguous(),
            "lse": lse.float().contiguous(),
            "grad_out": grad_out.where(inside[..., None], torch.nan),
            "grad_lse": normal(*lse.shape, seed=7).where(inside, torch.nan) if of_lse else None,
        }

    return arguments


# A bias that is constant along a row has next to no gradient but through lse.
BACKWARD_SAMPLES = [
    replace(
        s,
        make=with_upstream(s.make, n % 3 == 2 or "x1" in s.name),
        tolerance=2 * s.tolerance,
        refused_by=() if s.name in (x.name for x in PACKED_AND_MASKED) else s.refused_by,
    )
    for n, s in enumerate(SAMPLES)
]


def mistake(name, message, base=inputs, error=ValueError, **changes):
    return Mistake(name, changed(base, **changes), message, error)


MISTAKES = [
    mistake("rank", r"q: expected shape \[B, Tq, H, D\]", q=lambda x: x[0, 0]),
    mistake("head_size", r"k: expected shape .* = \[2, 70, 2, 64\]", k=lambda x: x[..., :8]),
    mistake("values", r"v: expected shape .* = \[2, 70, 2, 64\]", v=lambda x: x[:, 1:]),
    mistake("dtype", "v: expected dtype bfloat16, got float16", v=lambda x: x.half()),
    mistake("groups", "k: expected a number of heads that divides H = 3", q=lambda x: x[:, :, 1:]),
    mistake("scale", "scale: expected a finite", scale=float("nan")),
    mistake("softcap", "softcap: expected a positive", softcap=0.0),
    mistake("window", "window: expected ends that are not negative", window=(-2, 0)),
    mistake("window_type", r"window: expected \(left, right\)", error=TypeError, window=5),
    mistake("bias", "bias: expected a shape that broadcasts", bias=torch.zeros(2, 70, 70)),
    mistake("sinks", r"sinks: expected shape \[H\] = \[4\]", sinks=torch.zeros(2)),
    mistake("packed_batch", "cu_seqlens_q: expected B = 1", cu_seqlens_q=torch.tensor([0, 70])),
    mistake("only_keys_packed", "cu_seqlens_q: expected it with", cu_seqlens_k=torch.tensor([0])),
    mistake(
        "boundaries",
        r"cu_seqlens_k: expected shape \[N \+ 1\] = \[3\]",
        partial(packed, [0, 1, 2], [0, 3]),
    ),
    mistake(
        "key_segments",
        "segment_ids: expected one for the keys",
        partial(inputs, 70, 9, segment_ids=runs(2, 70, 9)),
    ),
    mistake("float_mask", "mask: expected dtype bool, got float32", mask=torch.zeros(70, 70)),
    mistake("mask_shape", "mask: expected a shape that broadcasts", mask=coin(70, 69)),
    mistake("mask_type", "mask: expected booleans or", error=TypeError, mask="causal"),
    mistake("dense_shape", "mask: expected booleans that broadcast", mask=masks.Dense(coin(9, 9))),
    mistake("mask_heads", "mask: expected 1 or H = 4", mask=masks.PerHead([masks.Causal()] * 2)),
]


def lowered(arguments):
    return operands(FRONTEND, **arguments)


RECORD = Record(
    "attention",
    ATTENTION,
    reference,
    SAMPLES,
    MISTAKES,
    results=1,
    comparable=comparable,
    lowered=lowered,
)
BACKWARD = Record(
    "attention",
    ATTENTION.gradient.operators[0],
    backward_reference,
    BACKWARD_SAMPLES,
    [],
    lowered=lowered,
)
RECORDS = [RECORD, BACKWARD]
