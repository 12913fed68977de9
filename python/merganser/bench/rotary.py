"""Rotary position embedding, in bfloat16."""

from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Workload, against, normal, sized_family


def _plain(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _workload(
    device: torch.device, implementation: str | None, tokens: int, heads: int, size: int
) -> Workload:
    x, angles = normal(device, (1, tokens, heads, size), (tokens, size // 2))
    ours = partial(mg.rotary_embedding, implementation=implementation)
    return against(_plain, ours, x, angles.float().cos(), angles.float().sin())


FAMILIES = [
    sized_family("rotary", "<tokens>x<heads>x<size>", _workload, "16384x32x128", on_cpu="64x4x128")
]
