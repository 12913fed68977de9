"""Rotary position embedding, in bfloat16."""

from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Workload, against, normal, sized_family


def turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _workload(
    device: torch.device, implementation: str | None, tokens: int, heads: int, size: int
) -> Workload:
    x, angles = normal(device, (1, tokens, heads, size), (tokens, size // 2))
    ours = partial(mg.rotary_embedding, implementation=implementation)
    return against(turned, ours, x, angles.float().cos(), angles.float().sin())


def _partial(
    device: torch.device, implementation: str | None, tokens: int, heads: int, size: int
) -> Workload:
    """The first half of each head, by shuffled positions in bfloat16 tables."""
    x, angles = normal(device, (1, tokens, heads, size), (tokens, size // 4))
    positions = torch.randperm(tokens, generator=torch.Generator().manual_seed(0)).to(device)

    def plain(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        first, rest = x.chunk(2, -1)
        return torch.cat([turned(first, cos[positions], sin[positions]), rest], -1)

    ours = partial(mg.rotary_embedding, positions=positions, implementation=implementation)
    return against(plain, ours, x, angles.cos(), angles.sin())


FOLDER = "rotary"
FAMILIES = [
    sized_family(name, "<tokens>x<heads>x<size>", make, "16384x32x128", on_cpu="64x4x128")
    for name, make in (("rotary", _workload), ("rotary_partial", _partial))
]
