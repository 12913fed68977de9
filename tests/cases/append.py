"""Appending tokens to a paged cache."""

from functools import partial

import torch

from cases.latent import scaled_rows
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
    with_device_scales,
    with_entries,
    with_gaps,
    within_wider_rows,
)
from cases.record import EVERY_GPU, Mistake, Record, Sample, changed
from merganser.ops.paged import (
    APPEND_TO_CACHE,
    APPEND_TO_LATENT_CACHE,
)


def appended(
    tokens, cache, scale=1.0, page_table=None, kv_lens=None, cu_seqlens_q=None, slot_mapping=None
):
    result, page_size = cache.double(), cache.shape[1]
    stored = tokens.float() / torch.as_tensor(scale)
    stored = scaled_rows(stored) if cache.dtype == torch.uint8 else stored
    stored = (stored.clamp(-448, 448) if cache.dtype == E4M3 else stored).to(cache.dtype).double()
    if slot_mapping is not None:
        for slot, row in zip(slot_mapping.flatten().tolist(), stored.flatten(0, 1), strict=True):
            if 0 <= slot < len(cache) * page_size:
                result[divmod(slot, page_size)] = row
        return result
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


def slots_for(tokens, count, shared=None):
    """Shuffled, with a negative one. If `shared`, they are among so many, and some too large."""
    generator = torch.Generator().manual_seed(0)
    if shared:
        slots = torch.randint(-2, shared, tokens.shape[:2], generator=generator)
        return slots.where(slots != 7, count).int()
    slots = torch.randperm(count, generator=generator)[: tokens.shape[:2].numel()]
    slots[1:2] = -1
    return slots.view(tokens.shape[:2])


def mapped(base, *sizes, shared=None, **options):
    """With a slot mapping in place of the tables."""

    def make():
        given = base(*sizes, **options)
        del given["page_table"], given["kv_lens"]
        tokens, cache = (
            (given["k"], given["k_cache"]) if "k" in given else (given["latent"], given["cache"])
        )
        return given | {"slot_mapping": slots_for(tokens, cache.shape[:2].numel(), shared)}

    return make


def in_joint_cache(make):
    """As vLLM has it: [pages, HK, page_size, 2 D]."""
    given = make()
    joint = torch.cat([given[name] for name in CACHES], -1).transpose(1, 2).contiguous()
    return given | dict(zip(CACHES, joint.transpose(1, 2).chunk(2, -1), strict=True))


def mapped_samples(base):
    return [
        Sample("slots", mapped(base), 0),
        Sample("shared_slots", mapped(base, (900, 900), 700, size=8, shared=500, dtype=FP16), 0),
        Sample("no_slots", mapped(base, queries=0), 0),
        Sample("many_slots", mapped(base, (3000,), 2900, size=136, dtype=FP32), 0, small=False),
    ]


def mapping_mistakes(base):
    return [
        Mistake(
            "slots", changed(mapped(base), slot_mapping=torch.t), "slot_mapping: expected shape"
        ),
        Mistake("no_places", changed(base, page_table=None), "page_table: expected it or a slot"),
        Mistake("no_lengths", changed(base, kv_lens=None), "kv_lens: expected it beside"),
        Mistake(
            "both_places",
            changed(base, slot_mapping=torch.zeros(3, 2, dtype=torch.int32)),
            "page_table: expected none beside slot_mapping",
        ),
    ]


def scaled_cache(cache):
    return torch.ones(*cache.shape[:2], 656, dtype=torch.uint8)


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
        *mapped_samples(append_inputs),
        Sample("joint_cache", partial(in_joint_cache, mapped(append_inputs)), 0),
        *(
            Sample(
                f"device_scales_{name}",
                changed(make, k_scale=torch.tensor(0.3), v_scale=torch.tensor([7.0])),
                0,
                differentiable=False,
            )
            for name, make in (
                ("by_tables", partial(append_inputs, **MIXED)),
                ("by_slots", mapped(append_inputs, cache_dtype=E4M3)),
            )
        ),
    ],
    mistakes=[
        *common_mistakes(append_inputs, "k", "k_cache"),
        Mistake("heads", changed(append_inputs, k=lambda x: x[:, :, :1]), "k: expected shape"),
        Mistake("values", changed(append_inputs, v=lambda x: x[:, :1]), "v: expected shape"),
        Mistake("v_scale", changed(append_inputs, v_scale=-1.0), "v_scale: expected a positive"),
        Mistake(
            "scales",
            changed(append_inputs, k_scale=torch.ones(2)),
            "device_k_scale: .* one element",
        ),
        *mapping_mistakes(append_inputs),
    ],
    lowered=with_device_scales,
)

_append_latent = sampler(latent_append_inputs, EXACT)

APPEND_LATENT = Record(
    family="attention",
    operator=APPEND_TO_LATENT_CACHE,
    reference=lambda latent, cache, **tables: (appended(latent, cache, **tables),),
    samples=[
        *append_samples(_append_latent, ("latent",), ("cache",)),
        _append_latent("e4m3", cache_dtype=E4M3),
        _append_latent("scale", cache_dtype=E4M3, scale=0.3),
        _append_latent("device_scale", cache_dtype=E4M3, scale=torch.tensor(0.3)),
        *mapped_samples(latent_append_inputs),
        _append_latent("scaled_rows", **MIXED, changes={"cache": scaled_cache}),
        Sample(
            "scaled_rows_by_slots",
            changed(mapped(latent_append_inputs, queries=13, dtype=FP32), cache=scaled_cache),
            0,
        ),
    ],
    mistakes=[
        *common_mistakes(latent_append_inputs, "latent", "cache"),
        *mapping_mistakes(latent_append_inputs),
        Mistake(
            "two_scales",
            changed(latent_append_inputs, cache=scaled_cache, scale=2.0),
            "scale: expected 1",
        ),
    ],
    lowered=with_device_scales,
)

RECORDS = [APPEND, APPEND_LATENT]
