"""Attention over a paged cache, and what latent attention and the appends share with it."""

from functools import partial
from itertools import accumulate, pairwise

import torch

from cases.record import EVERY_GPU, Mistake, Record, Sample, changed, misaligned, transposed
from merganser.ops.paged import (
    PAGED_ATTENTION,
    _window_sides,
    scale_arguments,
)

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
# A rounding of the weights, and one of the result.
TOLERANCES = {BF16: 2**-8, FP16: 2**-11, FP32: 1e-5}
UNUSED_PAGE = 2**31 - 1


def tokens_of(tensor, cu_seqlens_q):
    """Each request's batch and tokens."""
    if cu_seqlens_q is None:
        return [(b, slice(0, tensor.shape[1])) for b in range(len(tensor))]
    return [(0, slice(*ends)) for ends in pairwise(cu_seqlens_q.tolist())]


def reference(
    q,
    k_cache,
    v_cache,
    page_table,
    kv_lens,
    *,
    cu_seqlens_q=None,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    k_scale=1.0,
    v_scale=1.0,
    return_lse=False,
    **_,
):
    if v_cache is None:
        k_cache, v_cache = k_cache.unbind(3)
    _, page_size, key_heads, size = k_cache.shape
    batches, tokens, heads, _ = q.shape
    scale = size**-0.5 if scale is None else scale
    left, right = window if isinstance(window, tuple) else (window, 0)
    left, right = (torch.inf if side in (None, -1) else side for side in (left, right))
    out = torch.zeros(batches, tokens, heads, v_cache.shape[-1], dtype=torch.float64)
    lse = torch.full((batches, tokens, heads), -torch.inf, dtype=torch.float64)
    for request, (batch, own) in enumerate(tokens_of(q, cu_seqlens_q)):
        queries = q[batch, own].double().unflatten(1, (key_heads, -1))
        length = int(kv_lens[request])
        distance = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        sees = (distance >= -right) & (distance <= left)
        sees &= page_table[request, torch.arange(length) // page_size] >= 0
        keys = sees.any(0).nonzero()[:, 0]
        slots = page_table[request, keys // page_size].long(), keys % page_size
        k, v = k_cache[slots].double() * k_scale, v_cache[slots].double() * v_scale

        logits = torch.einsum("thgd,jhd->hgtj", queries, k) * scale
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        logits = logits.masked_fill(~sees[:, keys], -torch.inf)
        sink = torch.full((heads,), -torch.inf) if sinks is None else sinks
        sink = sink.double().view(key_heads, -1, 1, 1).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, sink], -1)
        weights = logits.softmax(-1)[..., :-1].masked_fill(~sees[:, keys], 0)
        out[batch, own] = torch.einsum("hgtj,jhd->thgd", weights, v).flatten(1, 2)
        lse[batch, own] = logits.logsumexp(-1).flatten(0, 1).T
    return (out, lse) if return_lse else (out,)


def with_device_scales(arguments, *names):
    names = names or [name for name in arguments if name.endswith("scale")]
    return arguments | scale_arguments((torch.Tensor,), **{x: arguments[x] for x in names})


def inputs(
    lengths=(70, 300, 5),
    queries=1,
    heads=4,
    key_heads=2,
    size=64,
    *,
    value_size=None,
    page_size=16,
    dtype=BF16,
    cache_dtype=None,
    index_dtype=torch.int32,
    spare_tokens=(0, 0),
    unused=torch.nan,
    sinks=None,
    **options,
):
    """Shuffled pages, with `unused` in every slot that no query sees and a bad id in every such
    entry of the table. A list of `queries` is packed, between so many spare tokens."""
    generator = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=generator)
    packed = isinstance(queries, list)
    counts = queries if packed else [queries] * len(lengths)
    needed = [-(-length // page_size) for length in lengths]
    order = torch.randperm(sum(needed) + 2, generator=generator)
    table = torch.full((len(lengths), max(needed, default=0) + 1), UNUSED_PAGE)
    seen = torch.zeros(len(order), page_size, 1, 1, dtype=torch.bool)
    window = options.get("window", max(lengths, default=0))
    left = window[0] if isinstance(window, tuple) else window
    for b, (length, count, end) in enumerate(zip(lengths, counts, accumulate(needed), strict=True)):
        keys = torch.arange(max(length - count - left, 0), length)
        table[b, keys // page_size] = order[end - needed[b] + keys // page_size]
        seen[table[b, keys // page_size], keys % page_size] = True

    def cache(channels):
        values = normal(len(order), page_size, key_heads, channels).where(seen, unused)
        return values.to(cache_dtype or dtype)

    tokens = (1, sum(counts) + sum(spare_tokens)) if packed else (len(lengths), queries)
    arguments = {
        "q": normal(*tokens, heads, size).to(dtype),
        "k_cache": cache(size),
        "v_cache": cache(value_size or size),
        "page_table": table.to(index_dtype),
        "kv_lens": torch.tensor(lengths, dtype=index_dtype),
    }
    if packed:
        boundaries = list(accumulate(counts, initial=spare_tokens[0]))
        arguments["cu_seqlens_q"] = torch.tensor(boundaries, dtype=index_dtype)
        arguments["q"][:, : boundaries[0]] = arguments["q"][:, boundaries[-1] :] = torch.nan
    if sinks:
        arguments["sinks"] = (2 * normal(heads)).to(sinks)
    return arguments | options


def in_one_cache():
    arguments = inputs()
    both = torch.stack([arguments["k_cache"], arguments["v_cache"]], dim=3)
    return arguments | {"k_cache": both, "v_cache": None}


def with_gaps(cache, gap=48):
    """Pages `gap` elements further apart than they need be, with NaN between them."""
    padded = torch.nn.functional.pad(cache.flatten(1).float(), (0, gap), value=torch.nan)
    return padded.to(cache.dtype)[:, :-gap].view(cache.shape)


def within_wider_rows(x):
    return torch.cat([x, x], dim=-1)[..., x.shape[-1] :]


def rising(cache):
    """Later slots give larger logits, so that a row's maximum keeps moving."""
    return cache * torch.linspace(0.1, 12, cache.shape[1]).to(cache.dtype)[:, None, None]


def with_entries(*entries):
    def change(tensor):
        for *index, value in entries:
            tensor[tuple(index)] = value
        return tensor

    return change


def widened(table):
    """In pages of 16, so wide that only the device can tell whether the call is short."""
    return torch.nn.functional.pad(table, (0, 2048), value=UNUSED_PAGE)


def with_holes(table):
    """The first request has no page at all, and the others lack a random third of theirs, and the
    second quarter of the table."""
    holes = torch.rand(table.shape, generator=torch.Generator().manual_seed(0)) < 1 / 3
    holes[0] = holes[:, table.shape[1] // 4 : table.shape[1] // 2] = True
    return table.masked_fill(holes, -1)


def sampler(base, tolerances=TOLERANCES):
    def sample(name, *arguments, small=True, changes=None, **options):
        make = changed(partial(base, *arguments, **options), **changes or {})
        return Sample(name, make, tolerances[options.get("dtype", BF16)], small)

    return sample


AROUND_BLOCKS = (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257)
HOLES = {"page_table": with_holes}
WIDE = {"page_table": widened}
UNEQUAL = (3, 9000, 1, 130, 0, 2100, 64)
MIXED = {"lengths": (300, 77, 40, 9, 0, 520), "queries": [1, 77, 0, 4, 0, 18]}


def common_samples(base, caches):
    """What paged and latent attention share."""
    sample = sampler(base)
    big = partial(sample, small=False)

    def in_pages_of(size, name, *arguments, **options):
        return big(f"{name}_{size}", *arguments, page_size=size, **options)

    return [
        sample("decode"),
        sample("float16", dtype=FP16, return_lse=True),
        sample("float32", dtype=FP32, return_lse=True).outside(*EVERY_GPU),
        sample("speculation", queries=3, return_lse=True),
        sample("mixed", **MIXED, spare_tokens=(2, 3)),
        sample("mixed_int64", **MIXED, index_dtype=torch.int64),
        sample("batch_invariant", (2100, 9), 2, batch_invariant=True, return_lse=True),
        sample("few_keys", (0, 2, 3, 0), 3),
        sample("no_requests", ()),
        sample("no_queries", queries=0),
        sample("no_packed_requests", (), [], spare_tokens=(1, 2)),
        sample("no_pages", (0, 0), changes={"page_table": lambda x: x[:, :0]}),
        sample("nan_after_each_length", (32, 64, 96, 48), page_size=128),
        sample("gaps_between_pages", changes=dict.fromkeys(caches, with_gaps)),
        sample(
            "negative_pages",
            queries=2,
            changes={"page_table": with_entries((0, 0, -1), (1, 1, -2), (1, 4, -(2**31)))},
        ),
        *(
            in_pages_of(n, "holes_in_pages_of", (300, 4000, 130), [1, 2, 11], changes=HOLES)
            for n in (1, 3, 8, 64, 200)
        ),
        big("holes_batch_invariant", (2100, 5000), batch_invariant=True, changes=HOLES),
        big("long", (20000,), return_lse=True),
        big("unequal", UNEQUAL),
        big("unequal_batch_invariant", (*UNEQUAL, 20000), batch_invariant=True),
        big("mixed_batch_invariant", (3000, 2500, 1500), [1, 5, 4], batch_invariant=True),
        big("equal", (320,) * 24),
        big("many_requests", [i * 37 % 23 for i in range(1100)], page_size=8),
        big("many_packed", [i * 37 % 300 for i in range(70)], [i % 3 for i in range(70)]),
        big("around_blocks", AROUND_BLOCKS, return_lse=True),
        big("speculation_around_blocks", AROUND_BLOCKS, 2),
        big("prefill", (290,), 290, 4, return_lse=True),
        big("chunk_of_prefill", (1500, 90), 35, 6),
        *(in_pages_of(n, "page_size") for n in (1, 2, 3, 8, 24, 32, 100, 128, 256)),
        big("strided_inputs", queries=2, changes=dict.fromkeys(("q", *caches), within_wider_rows)),
        big("strided_tables", changes={"page_table": transposed(0, 1)}),
        big("misaligned", changes=dict.fromkeys(caches, misaligned)).outside(*EVERY_GPU),
        big("negative_scale", scale=-0.05),
        big("zero_scale", queries=2, scale=0.0),
        big("large_logits", scale=8.0),
        big(
            "page_ids_beyond_32_bits",
            index_dtype=torch.int64,
            changes={"page_table": with_entries((0, 0, 1 - 2**32), (1, 2, -(2**32)))},
        ),
    ]


def common_mistakes(base, tokens, cache):
    mistake = lambda name, message, **changes: Mistake(name, changed(base, **changes), message)  # noqa: E731
    return [
        mistake("rank", rf"{tokens}: expected shape \[B, Tq, ", **{tokens: lambda x: x[0]}),
        mistake("integers", f"{tokens}: expected dtype", **{tokens: lambda x: x.int()}),
        mistake("cache_dtype", f"{cache}: expected dtype bfloat16", **{cache: lambda x: x.half()}),
        mistake("cache_size", f"{cache}: expected shape", **{cache: lambda x: x[..., :8]}),
        mistake("table_rows", "page_table: expected shape", page_table=lambda x: x[:2]),
        mistake("table_dtype", "page_table: expected dtype int32", page_table=lambda x: x.float()),
        mistake("lengths", r"kv_lens: expected shape \[B\] = \[3\]", kv_lens=lambda x: x[:2]),
        mistake(
            "packed_batches",
            f"{tokens}: expected a first axis of 1 beside cu_seqlens_q, got 3",
            cu_seqlens_q=torch.arange(4, dtype=torch.int32),
        ),
        mistake(
            "boundaries",
            r"cu_seqlens_q: expected shape \[B \+ 1\] = \[4\]",
            cu_seqlens_q=torch.arange(3, dtype=torch.int32),
            **{name: lambda x: x[:1] for name in (tokens, "v") if name in base()},
        ),
    ]


CACHES = ("k_cache", "v_cache")
HEAD_SIZES = ((8, 8), (56, 56), (72, 64), (96, 96), (128, 128), (136, 136), (192, 128), (256, 256))
SHORT = [i * 37 % 7 if i % 90 else 400 for i in range(600)]
FLOAT8 = {"cache_dtype": E4M3, "k_scale": 0.7, "v_scale": 3.0}
_sample = sampler(inputs)
_big = partial(_sample, small=False)

PAGED = Record(
    family="attention",
    operator=PAGED_ATTENTION,
    reference=reference,
    samples=[
        *common_samples(inputs, CACHES),
        _sample("wide_table", queries=2, return_lse=True, changes=WIDE),
        _big("wide_table_around_blocks", AROUND_BLOCKS, return_lse=True, changes=WIDE),
        _big("wide_table_large_logits", scale=-8.0, changes=WIDE),
        _big("wide_table_many_tiles", [i * 37 % 300 for i in range(140)], 2, changes=WIDE),
        *(
            _sample(
                f"few_packed_{name}",
                lengths,
                queries,
                small=name == "short",
                spare_tokens=spare,
                sinks=FP32,
                changes=WIDE,
            )
            for name, lengths, queries, spare in (
                ("short", (70, 900, 0, 300), [1, 8, 1, 0], (0, 0)),
                ("long", (70, 9000, 0, 300), [1, 8, 1, 0], (0, 0)),
                ("two_tiles", (70, 900, 5, 300), [1, 9, 1, 20], (0, 0)),
                ("spare_tokens", (70, 900, 5, 300), [1, 1, 1, 1], (1, 10)),
            )
        ),
        *(
            _big(f"few_long_{size}_{name}", (9000, 70), 2, size=size, **options)
            for size in (64, 128, 256)
            for name, options in (("e4m3", FLOAT8), ("float16", {"dtype": FP16}))
        ),
        *(
            _big(f"requests_{n}", [(i + 3) * 331 % 1100 for i in range(n)])
            for n in (1, 11, 23, 100)
        ),
        _sample("e4m3", **MIXED, size=128, **FLOAT8),
        _sample("window", **MIXED, size=128, window=40),
        _sample("softcap_and_sinks", **MIXED, size=256, softcap=1.5, sinks=FP32, return_lse=True),
        Sample("one_cache", in_one_cache, TOLERANCES[BF16]),
        _sample("window_on_both_sides", **MIXED, window=(16, 8)),
        _big("window_open_to_the_right", (700, 3, 90), [200, 9, 1], window=(300, None)),
        _big("holes_in_a_prefill", (40, 900), 150, window=500, changes=HOLES),
        _big(
            "holes_under_a_softcap",
            (70, 900),
            softcap=2.0,
            sinks=FP32,
            return_lse=True,
            changes=HOLES,
        ),
        *(
            _big(
                f"holes_e4m3_{size}_{queries}",
                (70, 900),
                queries,
                size=size,
                page_size=5,
                **FLOAT8,
                changes=HOLES,
            )
            for size in (64, 128, 256)
            for queries in (1, 20)
        ),
        _big("sinks_without_keys", (0, 1, 900), 2, sinks=BF16, return_lse=True),
        _big("sinks_batch_invariant", (3000,), sinks=FP16, batch_invariant=True, return_lse=True),
        _big("scales_in_16_bits", k_scale=0.5, v_scale=2.5),
        _big("heads_before_slots", changes=dict.fromkeys(CACHES, transposed(1, 2))),
        _big("no_heads", heads=0),
        *(_big(f"window_{n}", (700, 66, 3000), [1, 66, 3], window=n) for n in (0, 63, 64, 1100)),
        _big("window_batch_invariant", (5000, 70), 2, window=2500, batch_invariant=True),
        *(
            _big(f"heads_{heads}_of_{key_heads}", (400, 65), 1, heads, key_heads)
            for heads, key_heads in (
                (3, 3),
                (32, 8),
                (14, 2),
                *((rows, 1) for rows in (16, 17, 64, 65, 128, 129)),
            )
        ),
        _big("prefill_of_many_tiles", (700, 200), [420, 45], 12, 4, 16, return_lse=True),
        _big("prefill_with_window", (600,), 400, 4, 4, 16, window=150),
        *(
            _big(
                f"rising_logits_{name}",
                (1500,),
                40,
                dtype=dtype,
                page_size=1500,
                changes={"k_cache": rising},
            )
            for name, dtype in (("bfloat16", BF16), ("float16", FP16))
        ),
        *(
            _big(
                f"e4m3_many_short_{size}",
                SHORT,
                1,
                2,
                1,
                size,
                page_size=4,
                **FLOAT8,
                batch_invariant=True,
            )
            for size in (64, 128, 256)
        ),
        *(
            _big(f"size_{size}_{value_size}", **MIXED, size=size, value_size=value_size).outside(
                *EVERY_GPU, when=size % 8 != 0 or size > 256
            )
            for size, value_size in (*HEAD_SIZES, (32, 256), (60, 3), (264, 264))
        ),
        *(_big(f"float16_{size}", **MIXED, size=size, dtype=FP16) for size in (128, 256)),
        *(
            _big(f"e4m3_{size}_{name}", **MIXED, size=size, dtype=dtype, **FLOAT8)
            for size in (48, 64, 112, 256)
            for name, dtype in (("bfloat16", BF16), ("float16", FP16))
        ),
        _big("e4m3_long_speculation", UNEQUAL, 9, size=128, **FLOAT8),
        # With a long float8 cache, Hopper's kernels need few tiles or more than 16 rows in each.
        *(
            _big(
                f"e4m3_long_{len(lengths)}",
                lengths,
                size=128,
                **FLOAT8,
                changes=dict.fromkeys(CACHES, with_gaps) | WIDE,
            ).outside("sm90", when=len(lengths) > 32)
            for lengths in (UNEQUAL, (*UNEQUAL, *range(30)))
        ),
        *(
            _big(
                f"short_{size}_{value_size}_{name}",
                (300, 0, 900),
                2,
                14,
                2,
                size,
                value_size=value_size,
                dtype=dtype,
                sinks=FP32,
                window=200,
                return_lse=True,
                **stored,
            )
            for size, value_size in ((48, 32), (128, 128), (192, 144))
            for name, dtype, stored in (
                ("float16", FP16, {}),
                ("e4m3", BF16, FLOAT8),
                ("e4m3_float16", FP16, FLOAT8),
            )
        ),
        *(
            _sample(
                f"device_scales_{name}",
                **shape,
                size=128,
                cache_dtype=E4M3,
                softcap=softcap,
                small=softcap is None,
                k_scale=torch.tensor(0.7),
                v_scale=torch.tensor([3.0]),
                return_lse=True,
            )
            for name, shape, softcap in (
                ("short", {}, None),
                ("mixed", MIXED, None),
                ("capped", MIXED, 2.0),
            )
        ),
    ],
    mistakes=[
        *common_mistakes(inputs, "q", "k_cache"),
        *(
            Mistake(name, changed(inputs, **changes), message)
            for name, changes, message in (
                ("heads", {"q": lambda x: x[:, :, :3]}, "q: expected a multiple of k_cache's 2"),
                ("value_pages", {"v_cache": lambda x: x[1:]}, "v_cache: expected shape"),
                ("no_values", {"v_cache": None}, "k_cache: expected shape .*, HK, 2, D"),
                ("mixed_caches", {"v_cache": lambda x: x.to(E4M3)}, "v_cache: expected dtype"),
                ("no_slots", dict.fromkeys(CACHES, lambda x: x[:, :0]), "k_cache: expected a page"),
                ("sinks", {"sinks": torch.zeros(2)}, r"sinks: expected shape \[H\] = \[4\]"),
                ("window", {"window": -1}, "window: expected at least 0, got -1"),
                ("window_ahead", {"window": (4, -2)}, "window: expected a right side of at least"),
                ("window_of_three", {"window": (4, 0, 0)}, r"window: expected \(left, right\)"),
                ("softcap", {"softcap": 0.0}, "softcap: expected a positive"),
                ("huge_softcap", {"softcap": 1e38}, "softcap: expected .* to 1e30"),
                ("scale", {"scale": torch.inf}, "scale: expected a finite"),
                ("k_scale", {"k_scale": 0.0}, "k_scale: expected a positive"),
            )
        ),
    ],
    lowered=lambda x: with_device_scales(x, "k_scale", "v_scale") | _window_sides(x["window"]),
)

RECORDS = [PAGED]
