"""The interface of `quack.rmsnorm`. Autograd does not see the `_fwd` and `_bwd` functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from merganser.ops.norm import LAYER_NORM, RMS_NORM
from merganser.ops.spec import Operator
from merganser.torch import rms_norm
from merganser.torch._frontend import FRONTEND

__all__ = [
    "QuackRMSNorm",
    "layernorm_bwd",
    "layernorm_fwd",
    "rmsnorm",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
]


def rmsnorm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    weight_offset: float = 0.0,
) -> Tensor | tuple[Tensor, Tensor]:
    """Differentiable RMSNorm of x + residual. `prenorm` returns that sum as well."""
    result = rms_norm(
        x,
        weight,
        bias,
        eps=eps,
        weight_offset=weight_offset,
        residual=residual,
        out_dtype=out_dtype,
        residual_dtype=None if residual is None else residual_dtype,
    )
    if isinstance(result, tuple):
        return result if prenorm else result[0]
    return (result, x.to(residual_dtype or x.dtype)) if prenorm else result


class QuackRMSNorm(torch.nn.RMSNorm):
    eps: float

    def __init__(
        self,
        dim: int,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(dim, eps, elementwise_affine, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        out = rms_norm(x, self.weight, eps=self.eps)
        assert isinstance(out, Tensor)
        return out


def rmsnorm_fwd(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    eps: float = 1e-6,
    store_rstd: bool = False,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """(out, x + residual, rstd or None)."""
    results = _forward(
        RMS_NORM,
        x,
        weight,
        bias,
        eps,
        statistics=store_rstd,
        residual=residual,
        out_dtype=out_dtype,
        residual_dtype=None if residual is None else residual_dtype,
        weight_offset=weight_offset,
    )
    if residual is not None:
        x = results[1]
    elif residual_dtype is not None and residual_dtype != x.dtype:
        x = x.detach().to(residual_dtype)
    return results[0], x, results[-1] if store_rstd else None


def rmsnorm_bwd(
    x: Tensor,
    weight: Tensor | None,
    dout: Tensor,
    rstd: Tensor,
    dresidual_out: Tensor | None = None,
    has_bias: bool = False,
    has_residual: bool = False,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """(dx, dweight, dbias, dresidual), where `x` is the second result of `rmsnorm_fwd`."""
    apart = dresidual_out is not None and dresidual_out.dtype != x.dtype
    dx, *rest = _backward(
        RMS_NORM,
        x,
        weight,
        dout,
        rstd,
        has_bias,
        grad_residual_out=dresidual_out,
        residual_dtype=dresidual_out.dtype if dresidual_out is not None and apart else None,
        weight_offset=weight_offset,
    )
    dresidual = rest.pop(0) if apart else dx if has_residual else None
    return dx, None if weight is None else rest[0], rest[-1] if has_bias else None, dresidual


def layernorm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    return_rstd: bool = False,
    return_mean: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """out, or (out, rstd, mean) less what was not asked for."""
    if not (return_rstd or return_mean):
        return _forward(LAYER_NORM, x, weight, bias, eps, statistics=False)[0]
    out, mean, rstd = _forward(LAYER_NORM, x, weight, bias, eps, statistics=True)
    if return_rstd and return_mean:
        return out, rstd, mean
    return out, rstd if return_rstd else mean


def layernorm_bwd(
    x: Tensor, weight: Tensor, dout: Tensor, rstd: Tensor, mean: Tensor, has_bias: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """(dx, dweight, dbias). The kernel finds each row's mean itself, so `mean` is not read."""
    results = _backward(LAYER_NORM, x, weight, dout, rstd, has_bias)
    return results[0], results[1], results[2] if has_bias else None


def _forward(
    norm: Operator,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    statistics: bool,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
) -> Sequence[Tensor]:
    with torch.no_grad():
        return FRONTEND.call(
            norm,
            x=x,
            weight=weight,
            bias=bias,
            residual=residual,
            gate=None,
            eps=eps,
            weight_offset=weight_offset,
            gate_activation="silu",
            out_dtype=out_dtype,
            residual_dtype=residual_dtype,
            statistics_dtype="float32" if statistics else None,
            implementation=None,
            batch_invariant=False,
        )


def _backward(
    norm: Operator,
    x: Tensor,
    weight: Tensor | None,
    grad_out: Tensor,
    rstd: Tensor,
    has_bias: bool,
    *,
    grad_residual_out: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
) -> Sequence[Tensor]:
    assert norm.gradient is not None
    # With no gate, a bias only gives its gradient a shape and a dtype.
    bias = None
    if has_bias:
        bias = x.new_zeros(x.shape[1:]) if weight is None else weight
    with torch.no_grad():
        return FRONTEND.call(
            norm.gradient.operators[0],
            x=x,
            weight=weight,
            bias=bias,
            gate=None,
            grad_out=grad_out,
            grad_residual_out=grad_residual_out,
            inverse_deviation=rstd,
            eps=0.0,  # rstd includes it
            weight_offset=weight_offset,
            gate_activation="silu",
            x_dtype=None,
            residual_dtype=residual_dtype,
            implementation=None,
            batch_invariant=False,
        )
