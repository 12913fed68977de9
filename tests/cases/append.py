"""Appending tokens to a paged cache."""

import torch

from cases.paged import (
    CACHES,
    E4M3,
    FLOAT8,
    FP16,
    FP32,
    MIXED,
    TOLERANCES,
    common_mistakes,
    inputs,
    sampler,
    tokens_of,
    with_entries,
    with_gaps,
    within_wider_rows,
)
from cases.record import EVERY_GPU, Mistake, Record, changed
from merganser.ops.paged import (
    APPEND_TO_CACHE,
    APPEND_TO_LATENT_CACHE,
)


def appended(tokens, cache, scale, page_table, kv_lens, cu_seqlens_q=None):
    result, page_size = cache.double(), cache.shape[1]
    stored = tokens.float() / torch.tensor(scale)
    stored = (stored.clamp(-448, 448) if cache.dtype == E4M3 else stored).to(cache.dtype).double()
    for request, (batch, own) in enumerate(tokens_of(tokens, cu_seqlens_q)):
        rows = stored[batch, own]
        for key, row in enumerate(rows, int(kv_lens[request]) - len(rows)):
            if 0 <= key < page_table.shape[1] * page_size:
                page = int(page_table[request, key // page_size])
                if 0 <= page < len(cache):
                    result[page, key % page_size] = row
    return result


def append_reference(k, v, k_cache, v_cache, k_scale=1.0, v_scale=1.0, **tables):
    return appended(k, k_cache, k_scale, **tables), appended(v, v_cache, v_scale, **tables)


def append_inputs(lengths=(70, 30, 5), queries=2, heads=2, size=64, **options):
    arguments = inputs(lengths, queries, heads, heads, size, unused=1.0, **options)
    k = arguments.pop("q")
    v = torch.randn(
        (*k.shape[:3], arguments["v_cache"].shape[-1]), generator=torch.Generator().manual_seed(1)
    )
    return {"k": k, "v": v.to(k.dtype)} | arguments


def latent_append_inputs(lengths=(70, 30, 5), queries=2, size=576, **options):
    arguments = append_inputs(lengths, queries, 1, size, **options)
    k, _, cache, _ = (arguments.pop(name) for name in ("k", "v", *CACHES))
    return {"latent": k[:, :, 0], "cache": cache[:, :, 0]} | arguments


def in_two_pages(table):
    return table % 2


def append_samples(sample, tokens, caches):
    return [
        sample("speculation"),
        sample("mixed", **MIXED, spare_tokens=(2, 3), dtype=FP16, index_dtype=torch.int64),
        sample("float32", dtype=FP32, page_size=3),
        sample("few_keys", (0, 2, 3), 3, page_size=1),
        sample("no_requests", ()),
        sample("no_tokens", queries=0),
        sample("odd_size", size=5).outside(*EVERY_GPU),
        sample(
            "strided",
            changes=dict.fromkeys(tokens, within_wider_rows) | dict.fromkeys(caches, with_gaps),
        ),
        sample("bad_page_ids", changes={"page_table": with_entries((0, 4, -1), (1, 1, 10**6))}),
        sample("one_slot_twice", (70, 21, 5), 4, changes={"page_table": in_two_pages}),
        *(
            sample(
                f"shared_pages_of_{page_size}_{name}",
                (900, 333, 0, 610, 45),
                queries,
                size=40,
                page_size=page_size,
                small=False,
                changes={"page_table": lambda x: x % max(x.shape[1] // 2, 2)},
            )
            for page_size in (1, 16, 300)
            for name, queries in (("packed", [700, 1, 0, 301, 45]), ("in_rows", 330))
        ),
        sample("many_tokens", (3000, 2500), 2500, size=136, small=False),
        sample(
            "past_the_table",
            (32, 32, 32),
            changes={"kv_lens": torch.tensor([33, -7, 2**30]), "page_table": lambda x: x[:, :2]},
        ),
    ]


EXACT = dict.fromkeys(TOLERANCES, 0.0)
_append = sampler(append_inputs, EXACT)

APPEND = Record(
    family="attention",
    operator=APPEND_TO_CACHE,
    reference=append_reference,
    samples=[
        *append_samples(_append, ("k", "v"), CACHES),
        _append("e4m3", size=72, value_size=136, heads=9, **FLOAT8),
        _append("e4m3_extremes", cache_dtype=E4M3, k_scale=0.003, v_scale=100.0),
        _append("scales_in_16_bits", k_scale=0.3, v_scale=2.0),
    ],
    mistakes=[
        *common_mistakes(append_inputs, "k", "k_cache"),
        Mistake("heads", changed(append_inputs, k=lambda x: x[:, :, :1]), "k: expected shape"),
        Mistake("values", changed(append_inputs, v=lambda x: x[:, :1]), "v: expected shape"),
        Mistake("v_scale", changed(append_inputs, v_scale=-1.0), "v_scale: expected a positive"),
    ],
)

_append_latent = sampler(latent_append_inputs, EXACT)

APPEND_LATENT = Record(
    family="attention",
    operator=APPEND_TO_LATENT_CACHE,
    reference=lambda latent, cache, **tables: (appended(latent, cache, 1.0, **tables),),
    samples=[
        *append_samples(_append_latent, ("latent",), ("cache",)),
        _append_latent("e4m3", cache_dtype=E4M3),
    ],
    mistakes=common_mistakes(latent_append_inputs, "latent", "cache"),
)

RECORDS = [APPEND, APPEND_LATENT]
