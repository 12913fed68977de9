"""The interface of `quack.softmax`."""

import torch
from torch import Tensor

import merganser.torch as mg
from merganser.ops.softmax import SOFTMAX_BACKWARD
from merganser.torch._frontend import FRONTEND

__all__ = ["softmax", "softmax_bwd", "softmax_fwd"]


def softmax(x: Tensor) -> Tensor:
    """Differentiable softmax over the last axis."""
    return mg.softmax(x)


def softmax_fwd(x: Tensor) -> Tensor:
    """`softmax`, unseen by autograd."""
    with torch.no_grad():
        return mg.softmax(x)


def softmax_bwd(dy: Tensor, y: Tensor) -> Tensor:
    """The gradient of x, where y = softmax(x)."""
    with torch.no_grad():
        return FRONTEND.call(SOFTMAX_BACKWARD, out=y, grad_out=dy, implementation=None)[0]
