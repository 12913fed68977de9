"""The interface of `quack.topk`."""

import torch
from torch import Tensor

import merganser.torch as mg
from merganser.ops.select import TOP_K_BACKWARD
from merganser.torch._frontend import FRONTEND

__all__ = ["topk", "topk_bwd", "topk_fwd"]


def topk(x: Tensor, k: int, softmax: bool = False) -> tuple[Tensor, Tensor]:
    """The k largest of each row, or their softmax, and their indices. It is differentiable."""
    return mg.top_k(x, k, softmax=softmax)


def topk_fwd(x: Tensor, k: int, softmax: bool = False) -> tuple[Tensor, Tensor]:
    """`topk`, unseen by autograd."""
    with torch.no_grad():
        return topk(x, k, softmax)


def topk_bwd(
    dvalues: Tensor,
    values: Tensor | None,
    indices: Tensor,
    N: int,
    softmax: bool = False,
) -> Tensor:
    """The gradient of x, whose rows have N elements."""
    if softmax and values is None:
        raise ValueError("values: expected a tensor when softmax is True, got None")
    with torch.no_grad():
        return FRONTEND.call(
            TOP_K_BACKWARD,
            grad_values=dvalues,
            indices=indices,
            values=values if softmax else None,
            columns=N,
            implementation=None,
        )[0]
