"""The small operators around attention, in bfloat16, with heads of 128."""

from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Outputs, Workload, normal, sized_family
from merganser.ops.attention import COMPILE_MASK
from merganser.torch._frontend import FRONTEND

_PAGE_SIZE = 16
_HEAD_SIZE, _KEY_HEADS, _LATENT_SIZE = 128, 8, 576


def _append(
    latent: bool,
    device: torch.device,
    implementation: str | None,
    requests: int,
    tokens: int,
    mapped: bool = False,
) -> Workload:
    """Each request fills shuffled pages from their start."""
    slot = (_LATENT_SIZE,) if latent else (_KEY_HEADS, _HEAD_SIZE)
    new = normal(device, *[(requests, tokens, *slot)] * (1 if latent else 2))
    pages = -(-tokens // _PAGE_SIZE)
    order = torch.randperm(requests * pages, generator=torch.Generator().manual_seed(0))
    table = order.view(requests, pages).to(device, torch.int32)
    lengths = torch.full((requests,), tokens, dtype=torch.int32, device=device)
    positions = torch.arange(tokens, device=device)
    places = table[:, positions // _PAGE_SIZE].long(), positions % _PAGE_SIZE
    caches = tuple(x.new_zeros(requests * pages, _PAGE_SIZE, *slot) for x in new)
    append = partial(
        mg.append_to_latent_cache if latent else mg.append_to_cache,
        *(*new, *caches, *(() if mapped else (table, lengths))),
        slot_mapping=places[0] * _PAGE_SIZE + places[1] if mapped else None,
        implementation=implementation,
    )

    def ours() -> Outputs:
        append()
        return caches

    def plain() -> Outputs:
        return tuple(cache.index_put_(places, x) for cache, x in zip(caches, new, strict=True))

    return Workload(
        ours=ours,
        peers={"torch": lambda: plain},
        expected=tuple(cache.float() for cache in plain()),
        tolerance=0,
        least_bytes=2 * sum(x.nbytes for x in new),
        restore=lambda: [cache.zero_() for cache in caches],
    )


def _plain_merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> Outputs:
    share = (lse_a - lse_b).sigmoid()[..., None]
    return (share * out_a + (1 - share) * out_b).to(out_a.dtype), lse_a.logaddexp(lse_b)


def _merge(device: torch.device, implementation: str | None, tokens: int, heads: int) -> Workload:
    rows = (1, tokens, heads)
    out_a, out_b, lse_a, lse_b = normal(device, *[(*rows, _HEAD_SIZE)] * 2, rows, rows)
    inputs = out_a, lse_a.float(), out_b, lse_b.float()
    return Workload(
        ours=partial(mg.merge_attention, *inputs, implementation=implementation),
        peers={"torch": lambda: partial(_plain_merge, *inputs)},
        expected=_plain_merge(*(x.float() for x in inputs)),
        tolerance=2**-8,
        least_bytes=3 * (out_a.nbytes + inputs[1].nbytes),
    )


def _mask(device: torch.device, implementation: str | None, queries: int, keys: int) -> Workload:
    """What `attention` does first with a mask of booleans, here a causal one."""
    booleans = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril()
    compile_mask = partial(FRONTEND.call, COMPILE_MASK, queries=queries, keys=keys)

    def as_bytes(outputs: Outputs) -> Outputs:
        """Float32 would lose a bitmap's low bits."""
        return (torch.cat([x.flatten().view(torch.uint8) for x in outputs]).float(),)

    return Workload(
        ours=lambda: tuple(compile_mask(mask=booleans, implementation=implementation)),
        peers={},
        expected=as_bytes(tuple(compile_mask(mask=booleans.cpu(), implementation=None))),
        tolerance=0,
        least_bytes=booleans.nbytes * 9 // 8,
        comparable=as_bytes,
    )


_REQUESTS = "<requests>x<tokens>"
FOLDER = "attention"
FAMILIES = [
    sized_family("paged_append", _REQUESTS, partial(_append, False), "8x4096", on_cpu="2x20"),
    sized_family(
        "paged_append_slots",
        _REQUESTS,
        partial(_append, False, mapped=True),
        "1x1",
        "8x4096",
        on_cpu="2x20",
    ),
    sized_family("mla_append", _REQUESTS, partial(_append, True), "8x4096", on_cpu="2x20"),
    sized_family("attention_merge", "<tokens>x<heads>", _merge, "8192x32", on_cpu="20x3"),
    sized_family("attention_mask", "<queries>x<keys>", _mask, "8192x8192", on_cpu="200x300"),
]
