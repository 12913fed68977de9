"""Cases of top_k and route: <rows>x<columns>_k<k>, in float32 unless _bf16 follows.

top_k is unsorted unless _sorted. route is Qwen3-Next's, or with _groups DeepSeek-V3's. The _train
cases are the values or weights, and their gradient. route_sqrt is DeepSeek-V4's, with _table that
of its first layers."""

import re
from collections.abc import Callable
from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload, against, normal

_GROUPS, _TOP_GROUPS, _SCALE = 8, 4, 2.5


def _top_k(x: torch.Tensor, k: int, ordered: bool, implementation: str | None) -> Workload:
    def comparable(outputs: Outputs) -> Outputs:
        values, indices = outputs
        both = values, x.gather(-1, indices.long())
        return both if ordered else tuple(each.sort(descending=True).values for each in both)

    largest = x.float().topk(k).values
    return Workload(
        ours=lambda: mg.top_k(x, k, sorted=ordered, implementation=implementation),
        peers={"torch": lambda: lambda: tuple(x.topk(k, sorted=ordered))},
        expected=(largest, largest),
        tolerance=0,
        least_bytes=x.nbytes + len(x) * k * (x.itemsize + 4),
        comparable=comparable,
    )


def _plain_route(logits: torch.Tensor, k: int, bias: torch.Tensor | None) -> Outputs:
    if bias is None:
        weights, ids = logits.float().softmax(-1).topk(k)
        return weights / weights.sum(-1, keepdim=True), ids
    scores = logits.float().sigmoid()
    merits = (scores + bias).unflatten(-1, (_GROUPS, -1))
    dropped = merits.topk(2).values.sum(-1).topk(_GROUPS - _TOP_GROUPS, largest=False).indices
    merits.scatter_(1, dropped[..., None].expand(-1, -1, merits.shape[-1]), -torch.inf)
    ids = merits.flatten(1).topk(k).indices
    weights = scores.gather(-1, ids)
    return _SCALE * weights / weights.sum(-1, keepdim=True), ids


def _route(logits: torch.Tensor, k: int, grouped: bool, implementation: str | None) -> Workload:
    bias = logits[0].flip(0).float() / 16 if grouped else None
    ours = partial(mg.route, logits, k, implementation=implementation)
    if grouped:
        ours = partial(
            ours, scoring="sigmoid", bias=bias, groups=_GROUPS, top_groups=_TOP_GROUPS, scale=_SCALE
        )
    return Workload(
        ours=ours,
        peers={"torch": lambda: partial(_plain_route, logits, k, bias)},
        expected=_plain_route(logits, k, bias)[:1],
        # Among many tokens, a few have experts so close that rounding decides between them.
        tolerance=2**-8,
        least_bytes=logits.nbytes + len(logits) * k * 8,
        comparable=lambda outputs: outputs[:1],
    )


def _top_k_training(x: torch.Tensor, k: int, _: bool, implementation: str | None) -> Workload:
    return against(
        lambda x: x.topk(k).values,
        lambda x: mg.top_k(x, k, implementation=implementation)[0],
        x,
        upstream=normal(x.device, (len(x), k))[0].to(x.dtype),
    )


def _route_training(x: torch.Tensor, k: int, _: bool, implementation: str | None) -> Workload:
    return against(
        lambda logits: _plain_route(logits, k, None)[0],
        lambda logits: mg.route(logits, k, implementation=implementation)[0],
        x,
        upstream=normal(x.device, (len(x), k))[0].float(),
    )


def _route_by_root(
    logits: torch.Tensor, k: int, by_table: bool, implementation: str | None
) -> Workload:
    ids = torch.arange(len(logits), device=logits.device)
    table = logits.flip(0).topk(k).indices

    def plain(logits: torch.Tensor) -> torch.Tensor:
        scores = torch.nn.functional.softplus(logits.float()).sqrt()
        weights = scores.gather(-1, table[ids]) if by_table else scores.topk(k).values
        return weights / weights.sum(-1, keepdim=True)

    ours = partial(mg.route, k=k, scoring="sqrt_softplus", implementation=implementation)
    if by_table:
        ours = partial(ours, table=table, token_ids=ids)
    return against(plain, lambda logits: ours(logits)[0], logits)


def _family(
    name: str,
    make: Callable[[torch.Tensor, int, bool, str | None], Workload],
    option: str | None,
    shapes: tuple[str, ...],
) -> Family:
    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        match = re.fullmatch(rf"([1-9]\d*)x([1-9]\d*)_k([1-9]\d*)(_bf16)?(_{option})?", shape)
        # In bfloat16 there are ties, and PyTorch would send a gradient to any of the tied.
        if match is None or (option is None and (match[4] or match[5])):
            suffixes = f"[_bf16][_{option}]" if option else ""
            raise ValueError(f"expected <rows>x<columns>_k<k>{suffixes}")
        rows, columns, k = map(int, match.groups()[:3])
        if k > columns:
            raise ValueError(f"expected a k of at most {columns}, got {k}")
        if match[5] == "_groups" and (columns % _GROUPS or columns < 2 * max(k, _GROUPS)):
            raise ValueError(f"expected {_GROUPS} equal groups of two or more, and k in half")

        def workload(device: torch.device, implementation: str | None) -> Workload:
            generator = torch.Generator(device).manual_seed(0)
            x = torch.randn(rows, columns, generator=generator, device=device)
            return make(x.bfloat16() if match[4] else x, k, bool(match[5]), implementation)

        return workload

    return Family(name, standard_shapes=shapes, cpu_shapes=("1024x256_k8",), parse=parse)


FOLDER = "moe"
FAMILIES = [
    _family("top_k", _top_k, "sorted", ("16384x256_k8", "64x151936_k50", "2048x32768_k2048")),
    _family(
        "route",
        _route,
        "groups",
        ("64x512_k10", "8192x512_k10", "64x256_k8_groups", "8192x256_k8_groups"),
    ),
    _family("route_sqrt", _route_by_root, "table", ("8192x256_k6", "8192x256_k6_table")),
    _family("top_k_train", _top_k_training, None, ("16384x256_k8",)),
    _family("route_train", _route_training, None, ("8192x512_k10",)),
]
