"""Modules whose parameters and state dicts are those of their namesakes in `torch.nn`."""

from typing import Any

import torch

from merganser.torch import layer_norm, rms_norm

__all__ = ["LayerNorm", "RMSNorm"]


def _apply(
    norm: Any, module: torch.nn.RMSNorm | torch.nn.LayerNorm, x: torch.Tensor, eps: float
) -> torch.Tensor:
    shape = tuple(module.normalized_shape)
    if tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(
            f"[{norm.__name__}] x: expected it to end in {list(shape)}, got {list(x.shape)}"
        )
    parameters = [
        p if p is None else p.flatten() for p in (module.weight, getattr(module, "bias", None))
    ]
    out: torch.Tensor = norm(x.flatten(-len(shape)), *parameters, eps=eps)
    return out.view(x.shape)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `rms_norm`.

    Example:
        >>> from merganser.torch.nn import RMSNorm
        >>> norm = RMSNorm(8)
        >>> norm.load_state_dict(torch.nn.RMSNorm(8).state_dict())
        <All keys matched successfully>
        >>> norm(torch.randn(3, 8)).shape
        torch.Size([3, 8])

    See docs/row-operators.md#norms.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Like PyTorch, which takes the epsilon of the dtype that it computes in.
        return _apply(
            rms_norm, self, x, torch.finfo(torch.float32).eps if self.eps is None else self.eps
        )


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `layer_norm`.

    Example:
        >>> from merganser.torch.nn import LayerNorm
        >>> norm = LayerNorm(8)
        >>> norm.load_state_dict(torch.nn.LayerNorm(8).state_dict())
        <All keys matched successfully>
        >>> norm(torch.randn(3, 8)).shape
        torch.Size([3, 8])

    See docs/row-operators.md#norms.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _apply(layer_norm, self, input, self.eps)
