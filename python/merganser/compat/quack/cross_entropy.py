"""The interface of `quack.cross_entropy`. Autograd does not see the `_fwd` and `_bwd` functions."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import merganser.torch as mg
from merganser.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_IN_PLACE
from merganser.ops.spec import Operator
from merganser.torch._frontend import FRONTEND
from merganser.torch._overwriting import hooks_are_active

__all__ = ["cross_entropy", "cross_entropy_bwd", "cross_entropy_fwd"]

_Reduction = Literal["none", "mean", "sum"]


def cross_entropy(
    x: Tensor,
    target: Tensor,
    lse_partial: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: _Reduction = "mean",
    inplace_backward: bool = False,
) -> Tensor:
    """The differentiable loss. `lse_partial` is not read: the kernel finds the same sums from x."""
    in_place = inplace_backward and not torch.compiler.is_compiling()
    if in_place and FRONTEND.trains_in_place(CROSS_ENTROPY, x):
        loss: Tensor = _LateOverwrite.apply(x, target, weight, ignore_index, reduction)  # type: ignore[no-untyped-call]
        return loss
    return mg.cross_entropy(
        x, target, weight=weight, ignore_index=ignore_index, reduction=reduction
    )


def cross_entropy_fwd(
    x: Tensor,
    target: Tensor,
    target_logit: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    return_lse: bool = False,
    return_dx: bool = False,
    inplace_backward: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Each row's loss, or (loss, lse, dx) less what was not asked for. Ignored rows have lse 0."""
    if target_logit is not None:
        raise NotImplementedError("target_logit: not supported; pass the whole logits as x")
    in_place = return_dx and inplace_backward and not _may_be_saved_unchecked(x)
    operator = CROSS_ENTROPY_IN_PLACE if in_place else CROSS_ENTROPY
    loss, saved = _forward(operator, _arguments(x, target, weight, ignore_index))
    results = [loss, saved["log_sum_exp"]] if return_lse else [loss]
    if return_dx:
        dx = _backward(operator, saved, torch.ones_like(loss))
        results.append(x if in_place else dx)
    return tuple(results) if len(results) > 1 else loss


def cross_entropy_bwd(
    x: Tensor,
    target: Tensor,
    dloss: Tensor,
    lse: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
) -> Tensor:
    """The gradient of x, given that of each row's loss."""
    # A target need not be a class: its row is then ignored, or NaN whatever its weight.
    row_weight = (
        torch.ones_like(lse) if weight is None else weight[target.clamp(0, len(weight) - 1)].float()
    )
    statistics = {"log_sum_exp": lse, "row_weight": row_weight, "divisors": lse.new_ones(2)}
    dx = _backward(CROSS_ENTROPY, _arguments(x, target, weight, ignore_index) | statistics, dloss)
    if not inplace_backward or torch.compiler.is_compiling() or _may_be_saved_unchecked(x):
        return dx
    # The in-place operators would find their own lse, and the caller's may cover more classes.
    x.detach().copy_(dx)
    return x


def _may_be_saved_unchecked(x: Tensor) -> bool:
    """Under saved-tensor hooks, autograd would not notice that x has been overwritten."""
    return x.requires_grad and not torch.compiler.is_compiling() and hooks_are_active()


class _LateOverwrite(torch.autograd.Function):
    """QuACK's callers may read the logits until the backward pass, and Merganser's in-place
    operators overwrite them from the forward pass on. So both of those run in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        reduction: _Reduction,
    ) -> Tensor:
        ctx.save_for_backward(x, target, weight)
        ctx.options = (ignore_index, reduction)
        return _forward(CROSS_ENTROPY, _arguments(x, target, weight, ignore_index, reduction))[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[2]:
            raise NotImplementedError("[cross_entropy] weight: it has no gradient")
        _, saved = _forward(CROSS_ENTROPY_IN_PLACE, _arguments(*ctx.saved_tensors, *ctx.options))
        return _backward(CROSS_ENTROPY_IN_PLACE, saved, grad_loss), None, None, None, None


def _arguments(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: _Reduction = "none",
) -> dict[str, Any]:
    return {
        "logits": x,
        "target": target,
        "weight": weight,
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": 0.0,
        "softcap": None,
        "z_loss": 0.0,
        "implementation": None,
    }


def _forward(operator: Operator, arguments: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """The loss, and what `_backward` needs."""
    with torch.no_grad():
        loss, log_sum_exp, row_weight, divisors = FRONTEND.call(operator, **arguments)[:4]
    statistics = {"log_sum_exp": log_sum_exp, "row_weight": row_weight, "divisors": divisors}
    return loss, arguments | statistics


def _backward(operator: Operator, saved: dict[str, Any], grad_loss: Tensor) -> Tensor:
    assert operator.gradient is not None
    with torch.no_grad():
        return FRONTEND.call(operator.gradient.operators[0], **saved, grad_loss=grad_loss)[0]
