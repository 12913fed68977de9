"""Latent attention, on each format of cache."""

from functools import partial

import torch

from cases.fp8 import quantizer_reference
from cases.paged import (
    BF16,
    E4M3,
    FP16,
    FP32,
    HOLES,
    MIXED,
    SHORT,
    common_mistakes,
    common_samples,
    inputs,
    reference,
    sampler,
    with_device_scales,
)
from cases.record import EVERY_GPU, Mistake, Record, changed
from merganser.ops.paged import MLA_ATTENTION


def scaled_rows(latents):
    values, scales = quantizer_reference(latents[..., :512], "group")
    parts = values.float().to(E4M3), scales.float(), latents[..., 512:].bfloat16()
    return torch.cat([x.contiguous().view(torch.uint8) for x in parts], -1)


def latents_of(rows, dtype):
    values, scales, tail = (x.contiguous() for x in rows.split([512, 16, 64 * 2], -1))
    values = values.view(E4M3).float() * scales.view(FP32).repeat_interleave(128, -1)
    return torch.cat([values, tail.view(BF16).float()], -1).to(dtype)


def with_scales_in_rows(cache):
    """Each group of channels has a size of its own, and so has each slot."""
    groups = torch.tensor([1, 0.3, 1.5, 0.01, 1]).repeat_interleave(128)[:576]
    slots = torch.linspace(0.5, 1.5, cache.shape[1])[:, None]
    return scaled_rows(cache * groups * slots)


def latent_reference(q, cache, value_dim=512, kv_scale=1.0, **options):
    keys = (latents_of(cache, q.dtype) if cache.dtype == torch.uint8 else cache)[:, :, None]
    return reference(q, keys, keys[..., :value_dim], k_scale=kv_scale, v_scale=kv_scale, **options)


def latent_inputs(lengths=(70, 300, 5), queries=1, heads=16, size=576, *, page_size=64, **options):
    arguments = inputs(
        lengths, queries, heads, 1, size, value_size=1, page_size=page_size, **options
    )
    q, cache, _ = (arguments.pop(name) for name in ("q", "k_cache", "v_cache"))
    return {"q": q, "cache": cache[:, :, 0], "scale": 192**-0.5} | arguments


_latent = partial(sampler(latent_inputs), small=False)
SCALED_ROWS = {"cache": with_scales_in_rows}
LATENT_FORMATS = {
    "pages_of_1": {"page_size": 1},
    "e4m3": {"cache_dtype": E4M3, "kv_scale": 0.7},
    "656_bytes": {"changes": SCALED_ROWS},
    "656_bytes_float16": {"dtype": FP16, "page_size": 3, "changes": SCALED_ROWS},
    "512_window": {"size": 512, "window": 128, "sinks": FP32},
    "512_e4m3": {"size": 512, "cache_dtype": E4M3, "dtype": FP16, "kv_scale": torch.tensor(0.7)},
    "sinks_and_scale": {"sinks": BF16, "kv_scale": 0.5},
}


def in_format(name, changes=None, **options):
    made = partial(_latent, **options)
    return [
        made(f"{name}_decode", changes=changes, return_lse=True),
        made(f"{name}_mixed", **MIXED, heads=3, changes=changes, return_lse=True, small=True),
        made(f"{name}_heads_128", (2100, 0, 1, 700), [2, 1, 1, 1], 128, changes=changes),
        made(f"{name}_holes", (300, 4000, 130), [1, 2, 11], changes=(changes or {}) | HOLES),
    ]


LATENT = Record(
    family="attention",
    operator=MLA_ATTENTION,
    reference=latent_reference,
    samples=[
        *common_samples(latent_inputs, ("cache",)),
        *(
            _latent(f"heads_{heads}_tokens_{queries}", (330, 65), queries, heads, return_lse=True)
            for heads, queries in (
                *((heads, 1) for heads in (1, 8, 12, 17, 32, 33, 64, 96, 128)),
                *((12, 3), (96, 2), (128, 2)),
            )
        ),
        *(x for name, options in LATENT_FORMATS.items() for x in in_format(name, **options)),
        *(
            _latent(f"window_{n}", (700, 66, 3000), [1, 66, 3], 5, window=n)
            for n in (0, 31, 32, 1100)
        ),
        _latent("many_short_656_bytes", SHORT, 1, 2, page_size=4, changes=SCALED_ROWS),
        _latent("heads_128_unequal", (2100, 0, 1, 700), 1, 128, dtype=FP16),
        _latent("heads_128_batch_invariant", (1100, 40), 2, 128, batch_invariant=True),
        _latent("other_sizes", size=40, value_dim=32).outside(*EVERY_GPU),
    ],
    mistakes=[
        *common_mistakes(latent_inputs, "q", "cache"),
        Mistake("value_dim", changed(latent_inputs, value_dim=577), "value_dim: expected 1 to 576"),
        Mistake("no_scale", changed(latent_inputs, scale=None), "scale: expected a number"),
        Mistake("kv_scale", changed(latent_inputs, kv_scale=0.0), "kv_scale: expected a positive"),
        Mistake(
            "two_scales",
            changed(latent_inputs, **SCALED_ROWS, kv_scale=2.0),
            "kv_scale: expected 1",
        ),
        Mistake(
            "scaled_rows_of_512",
            changed(latent_inputs, **SCALED_ROWS, q=lambda x: x[..., :512]),
            "q: expected 576 channels",
        ),
    ],
    lowered=lambda arguments: with_device_scales(arguments, "kv_scale"),
)

RECORDS = [LATENT]
