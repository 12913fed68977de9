"""Attention in bfloat16, forward alone or with its backward pass.

A shape is a mask, and then any of _B<batches>, _T<tokens>, _H<heads>_<key heads>,
_D<head size>[_<value size>] and _deterministic, in that order. The masks are:

    full, causal
    window<N>       causal, with N keys
    packed_causal   six documents of unequal lengths
    sparse<P>       causal, and blocks of 128 x 128 at random: P% of all, the diagonal among them
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import merganser.torch as mg
from merganser import masks
from merganser.bench.case import Contender, Family, Outputs, Workload, step

_BLOCK = 128
_DOCUMENTS = (1300, 547, 2048, 963, 271, 3063)  # in each 8192 tokens
_HEADS_BY_SIZE = {256: (16, 2), 192: (32, 32)}
_SHAPE = re.compile(
    r"(?P<mask>full|causal|packed_causal|(window|sparse)(?=[1-9]))(?P<amount>(?<=[we])[1-9]\d*)?"
    r"(_B(?P<B>#))?(_T(?P<T>#))?(_H(?P<H>#)_(?P<HK>#))?(_D(?P<D>#)(_(?P<DV>#))?)?"
    r"(?P<deterministic>_deterministic)?".replace("#", r"[1-9]\d*")
)

Function = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Rule = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Whether queries see keys, given their positions."""


@dataclass(frozen=True)
class _Shape:
    mask: str
    amount: int
    batches: int
    tokens: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    deterministic: bool

    @staticmethod
    def parse(shape: str) -> "_Shape":
        match = _SHAPE.fullmatch(shape)
        if match is None:
            raise ValueError(
                "expected full, causal, window<N>, packed_causal or sparse<P>, and then "
                "[_B<n>][_T<n>][_H<n>_<n>][_D<n>[_<n>]][_deterministic]"
            )
        size = int(match["D"] or 128)
        heads, key_heads = _HEADS_BY_SIZE.get(size, (32, 8))
        return _Shape(
            match["mask"],
            int(match["amount"] or 0),
            int(match["B"] or (2 if match["mask"] in ("full", "causal") else 1)),
            int(match["T"] or 8192),
            int(match["H"] or heads),
            int(match["HK"] or key_heads),
            size,
            int(match["DV"] or size),
            match["deterministic"] is not None,
        )

    @property
    def boundaries(self) -> list[int]:
        return [end * self.tokens // sum(_DOCUMENTS) for end in accumulate(_DOCUMENTS, initial=0)]


def _kept_blocks(shape: _Shape) -> torch.Tensor:
    count = -(-shape.tokens // _BLOCK)
    below = torch.tril_indices(count, count, -1)
    order = torch.randperm(below.shape[1], generator=torch.Generator().manual_seed(0))
    rows, columns = below[:, order[: max(count * count * shape.amount // 100 - count, 0)]]
    kept = torch.eye(count, dtype=torch.bool)
    kept[rows, columns] = True
    return kept


def _mask(shape: _Shape, device: torch.device) -> tuple[dict[str, Any], Rule]:
    """As our options, and as a rule."""
    if shape.mask == "full":
        return {}, lambda i, j: (i >= 0) & (j >= 0)
    if shape.mask == "causal":
        return {"causal": True}, lambda i, j: j <= i
    if shape.mask == "window":
        return {"window": (shape.amount - 1, 0)}, lambda i, j: (j <= i) & (j > i - shape.amount)
    if shape.mask == "sparse":
        kept = _kept_blocks(shape)
        mask = masks.Dense(kept, block=_BLOCK) & masks.Causal()
        kept = kept.to(device)
        return {"mask": mask}, lambda i, j: (j <= i) & kept[i // _BLOCK, j // _BLOCK]
    ends = torch.tensor(shape.boundaries, dtype=torch.int32, device=device)
    return (
        {"causal": True, "cu_seqlens_q": ends, "cu_seqlens_k": ends},
        lambda i, j: (j <= i) & (j >= ends[torch.bucketize(i, ends, right=True) - 1]),
    )


def _expected(seen: torch.Tensor, upstream: torch.Tensor | None, *inputs: torch.Tensor) -> Outputs:
    """In float32, for the last batch and the last head of keys, which is what is checked."""

    def one_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = q * q.shape[-1] ** -0.5 @ k.T
        return logits.masked_fill_(~seen, -torch.inf).softmax(-1) @ v

    q, k, v = (x[-1] for x in inputs)
    group = range(-q.shape[1] // k.shape[1], 0) if upstream is not None else [-1]
    heads = [
        step(
            one_head,
            None if upstream is None else upstream[-1, :, head].float(),
            *(x.float() for x in (q[:, head], k[:, -1], v[:, -1])),
        )
        for head in group
    ]
    results = list(zip(*heads, strict=True))
    return *(each[-1] for each in results[:2]), *(torch.stack(each).sum(0) for each in results[2:])


def _heads_first(function: Function) -> Function:
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def _sdpa(causal: bool, device: torch.device) -> Function:
    def function(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        on_cpu = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] if device.type == "cuda" else on_cpu):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=True
            )

    return _heads_first(function)


def _per_document(shape: _Shape, device: torch.device) -> Function:
    one, lengths = _sdpa(True, device), [b - a for a, b in pairwise(shape.boundaries) if a < b]

    def function(*inputs: torch.Tensor) -> torch.Tensor:
        documents = zip(*(x.split(lengths, 1) for x in inputs), strict=True)
        return torch.cat([one(*document) for document in documents], 1)

    return function


def _flex(shape: _Shape, rule: Rule, device: torch.device) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(
        lambda batch, head, i, j: rule(i, j), None, None, shape.tokens, shape.tokens, device
    )
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return _heads_first(partial(compiled, block_mask=blocks, enable_gqa=True))


def _peers(shape: _Shape, rule: Rule, device: torch.device) -> dict[str, Callable[[], Function]]:
    name = "cudnn" if device.type == "cuda" else "torch"
    if shape.mask == "packed_causal":
        return {f"{name}_per_document": partial(_per_document, shape, device)}
    if shape.mask in ("full", "causal"):
        return {name: partial(_sdpa, shape.mask == "causal", device)}
    return {"flex": partial(_flex, shape, rule, device)} if device.type == "cuda" else {}


def _workload(
    train: bool, shape: _Shape, device: torch.device, implementation: str | None
) -> Workload:
    generator = torch.Generator(device).manual_seed(0)

    def normal(heads: int, size: int) -> torch.Tensor:
        sizes = (shape.batches, shape.tokens, heads, size)
        return torch.randn(sizes, generator=generator, device=device, dtype=torch.bfloat16)

    q, k = normal(shape.heads, shape.head_size), normal(shape.key_heads, shape.head_size)
    v = normal(shape.key_heads, shape.value_size)
    upstream = normal(shape.heads, shape.value_size) if train else None
    options, rule = _mask(shape, device)
    options |= {"deterministic": shape.deterministic, "implementation": implementation}
    positions = torch.arange(shape.tokens, dtype=torch.int32, device=device)
    seen = rule(positions[:, None], positions)

    def contender(function: Function) -> Contender:
        return partial(step, function, upstream, q, k, v)

    def later(make: Callable[[], Function]) -> Callable[[], Contender]:
        return lambda: contender(make())

    # The backward pass forms the scores again, and has two more products of each kind.
    widths = 4 * shape.head_size + 3 * shape.value_size if train else q.shape[3] + v.shape[3]
    moved = q.nbytes + k.nbytes + v.nbytes + q.nbytes * shape.value_size // shape.head_size
    return Workload(
        ours=contender(partial(mg.attention, **options)),
        peers={name: later(make) for name, make in _peers(shape, rule, device).items()},
        expected=_expected(seen, upstream, q, k, v),
        tolerance=0.01 if train else 0.005,
        least_bytes=moved * (2 if train else 1),
        flops=2 * shape.batches * shape.heads * int(seen.count_nonzero()) * widths,
        comparable=lambda outputs: tuple(x[-1, :, -1] for x in outputs),
    )


_STANDARD = (
    "causal_D128",
    "causal_D64",
    "causal_D256",
    "causal_D192_128",
    "window1024_T16384",
    "packed_causal",
    "sparse10_T16384",
)


def _family(name: str, train: bool) -> Family:
    return Family(
        name,
        _STANDARD,
        ("causal_B1_T512_H4_2_D64",),
        lambda shape: partial(_workload, train, _Shape.parse(shape)),
    )


FOLDER = "attention"
FAMILIES = (_family("attention_fwd", False), _family("attention_train", True))
