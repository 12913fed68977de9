"""The cases that move a mixture-of-experts layer's rows, in bfloat16 and with even routing.

A shape is <tokens>x<k>x<width>, with 256 experts; for the sort it is <tokens>x<k>x<experts>.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload, parse_sizes
from merganser.ops.routing import COMBINE_ROWS_BACKWARD
from merganser.torch._frontend import FRONTEND

_EXPERTS = 256
_TOLERANCE = 2**-8


@dataclass(frozen=True)
class _Case:
    tokens: int
    k: int
    size: int
    generator: torch.Generator
    implementation: str | None

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        device = self.generator.device
        return torch.randn(shape, generator=self.generator, device=device, dtype=dtype)

    def expert_ids(self, experts: int) -> torch.Tensor:
        if self.k > experts:
            raise ValueError(f"expected k to be at most the {experts} experts, got {self.k}")
        return self.normal(self.tokens, experts, dtype=torch.float32).topk(self.k).indices.int()

    def maps(self) -> Outputs:
        return _plain_sort(self.expert_ids(_EXPERTS), _EXPERTS)[:2]


def _plain_sort(expert_ids: torch.Tensor, experts: int) -> Outputs:
    ids, order = expert_ids.flatten().sort(stable=True)
    rows = torch.arange(len(ids), device=ids.device, dtype=torch.int32)
    row_of_slot = torch.empty_like(rows).scatter_(0, order, rows).view_as(expert_ids)
    starts = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device, dtype=ids.dtype))
    return (order // expert_ids.shape[1]).int(), row_of_slot, starts.diff().int()


def _plain_combine(y: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (y[rows] * weights[..., None]).sum(1).to(y.dtype)


def _workload(
    ours: Callable[[], Outputs],
    plain: Callable[[], Outputs] | None,
    expected: Outputs,
    read: Outputs,
    tolerance: float = _TOLERANCE,
) -> Workload:
    return Workload(
        ours=ours,
        peers={"torch": lambda: plain} if plain else {},
        expected=tuple(x.float() for x in expected),
        tolerance=tolerance,
        least_bytes=sum(x.nbytes for x in (*read, *ours())),
    )


def _sort(case: _Case) -> Workload:
    ids = case.expert_ids(case.size)
    ours = partial(mg.sort_by_expert, ids, case.size, implementation=case.implementation)
    plain = partial(_plain_sort, ids, case.size)
    return _workload(ours, plain, plain(), (ids,), tolerance=0)


def _gather(case: _Case) -> Workload:
    x, (tokens, _) = case.normal(case.tokens, case.size), case.maps()
    return _workload(
        lambda: (mg.gather_rows(x, tokens, implementation=case.implementation),),
        lambda: (x.index_select(0, tokens),),
        (x[tokens],),
        (x, tokens),
        tolerance=0,
    )


def _scatter(case: _Case) -> Workload:
    x, (tokens, rows) = case.normal(case.tokens * case.k, case.size), case.maps()

    def plain() -> Outputs:
        sums = x.new_zeros(case.tokens, case.size, dtype=torch.float32)
        return (sums.index_add_(0, tokens, x.float()).to(x.dtype),)

    return _workload(
        lambda: (mg.scatter_rows(x, tokens, case.tokens, implementation=case.implementation),),
        plain,
        (x[rows].sum(1, dtype=torch.float32),),
        (x, tokens),
    )


def _combine(case: _Case) -> Workload:
    y, (_, rows) = case.normal(case.tokens * case.k, case.size), case.maps()
    weights = case.normal(case.tokens, case.k, dtype=torch.float32)
    return _workload(
        lambda: (mg.combine_rows(y, rows, weights, implementation=case.implementation),),
        lambda: (_plain_combine(y, rows, weights),),
        (_plain_combine(y.float(), rows, weights),),
        (y, rows, weights),
    )


def _combine_backward(case: _Case) -> Workload:
    """The backward pass alone, which PyTorch does not offer apart from a forward pass."""
    y, (tokens, rows) = case.normal(case.tokens * case.k, case.size), case.maps()
    weights = case.normal(case.tokens, case.k, dtype=torch.float32)
    grad_out = case.normal(case.tokens, case.size)
    inputs = {
        "grad_out": grad_out,
        "y": y,
        "row_of_slot": rows,
        "weights": weights,
        "token_of_row": tokens,
    }
    options = {"num_rows": len(y), "implementation": case.implementation, "wanted": None}
    leaves = y.float().requires_grad_(), weights.clone().requires_grad_()
    with torch.enable_grad():
        out = _plain_combine(leaves[0], rows, leaves[1])
    return _workload(
        lambda: tuple(FRONTEND.call(COMBINE_ROWS_BACKWARD, **inputs, **options)),
        None,
        torch.autograd.grad(out, leaves, grad_out.float()),
        tuple(inputs.values()),
    )


def _family(name: str, shapes: tuple[str, ...], make: Callable[[_Case], Workload]) -> Family:
    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        last = "experts" if make is _sort else "width"
        tokens, k, size = parse_sizes(shape, 3, f"<tokens>x<k>x<{last}>")
        return lambda device, implementation: make(
            _Case(tokens, k, size, torch.Generator(device).manual_seed(0), implementation)
        )

    return Family(name, standard_shapes=shapes, cpu_shapes=("256x8x512",), parse=parse)


_SHAPES = ("8192x8x7168", "8192x10x2048", "64x16x3584")
FOLDER = "moe"
FAMILIES = [
    _family("moe_sort", ("64x16x896", "8192x8x256", "8192x16x896"), _sort),
    _family("moe_gather", _SHAPES, _gather),
    _family("moe_scatter", _SHAPES[:2], _scatter),
    _family("moe_combine", _SHAPES, _combine),
    _family("moe_combine_bwd", _SHAPES[:2], _combine_backward),
]
