"""The norm and the rotation of q and k, and the append, in bfloat16 with 8 key heads of 128."""

from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Outputs, Workload, normal, sized_family
from merganser.bench.rotary import turned

_SIZE, _KEY_HEADS, _PAGE_SIZE = 128, 8, 16


def _workload(
    appends: bool, device: torch.device, implementation: str | None, tokens: int, heads: int
) -> Workload:
    qkv, angles, weight = normal(
        device, (tokens, heads + 2 * _KEY_HEADS, _SIZE), (tokens, _SIZE // 2), (_SIZE,)
    )
    q, k, v = qkv.tensor_split([heads, heads + _KEY_HEADS], 1)
    cos, sin = angles.cos(), angles.sin()
    slots = torch.randperm(tokens, generator=torch.Generator().manual_seed(0)).to(device)
    pages = -(-tokens // _PAGE_SIZE)
    caches = [k.new_zeros(pages, _PAGE_SIZE, _KEY_HEADS, _SIZE) for _ in range(2 * appends)]

    def plain(dtype: torch.dtype) -> Outputs:
        own_q, own_k = (
            turned(
                torch.rms_norm(x.to(dtype), [_SIZE], weight.to(dtype), 1e-6), cos[slots], sin[slots]
            )
            for x in (q, k)
        )
        for cache, x in zip(caches, (own_k, v), strict=False):
            cache.flatten(0, 1)[slots] = x.to(cache.dtype)
        return (own_q, *caches) if appends else (own_q, own_k)

    def ours() -> Outputs:
        function = (
            partial(mg.rotary_embedding_append, q, k, v, cos, sin, caches[0], caches[1], slots)
            if appends
            else partial(mg.rotary_embedding_qk, q, k, cos, sin)
        )
        results = function(
            positions=slots, q_weight=weight, k_weight=weight, implementation=implementation
        )
        return results if isinstance(results, tuple) else (results, *caches)

    return Workload(
        ours=ours,
        peers={"torch": lambda: partial(plain, torch.bfloat16)},
        expected=tuple(x.float() for x in plain(torch.float32)),
        tolerance=2**-8,
        least_bytes=2 * (q.nbytes + k.nbytes + appends * v.nbytes + cos.nbytes),
        restore=lambda: [cache.zero_() for cache in caches],
    )


FOLDER = "attention"
FAMILIES = [
    sized_family(
        name, "<tokens>x<heads>", partial(_workload, appends), "1x32", "8192x32", on_cpu="20x4"
    )
    for name, appends in (("attention_qk_rotary", False), ("attention_qk_rotary_append", True))
]
