"""Vocabulary parallelism: the ranks exchange five numbers a row, and never a logit."""

from typing import Any, Literal

import torch
from torch.autograd.function import once_differentiable

import merganser.torch as mg
from merganser.ops.cross_entropy import CROSS_ENTROPY
from merganser.torch._frontend import FRONTEND
from merganser.torch.distributed._checks import check
from merganser.torch.distributed._exchange import Group, communicates, gathered, place_in


def _capped(logits: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return logits.float() if softcap is None else softcap * torch.tanh(logits.float() / softcap)


class _RowLosses(torch.autograd.Function):
    """The one-device kernels want a target among their own classes. Each row gets the nearest, and
    the gradient of that one logit is put right afterwards."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: torch.Tensor,
        target: torch.Tensor,
        classes: int,
        group: Group,
        options: dict[str, Any],
    ) -> torch.Tensor:
        own_classes, smoothing = logits.shape[-1], options["label_smoothing"]
        rank, ranks = place_in(group, "cross_entropy")
        share = -(-classes // ranks)
        first, expected = rank * share, min(share, classes - rank * share)
        counts = target != options["ignore_index"]
        nearest = (target - first).clamp(0, own_classes - 1)
        owned = nearest == target - first
        call = options | {"weight": None, "reduction": "none", "ignore_index": -1}
        call["target"] = nearest.where(counts, -1)
        # Wholly smoothed, a row's loss is its log-sum-exp less its mean.
        spread, own_lse, _, divisors = FRONTEND.call(
            CROSS_ENTROPY, logits=logits, **call | {"label_smoothing": 1.0, "z_loss": 0.0}
        )
        # Here a row of nothing but -inf is no fault, since other ranks hold the rest of it.
        largest = _capped(mg.top_k(logits, 1)[0][..., 0], options["softcap"])
        masked = largest == -torch.inf
        chosen = _capped(logits.gather(-1, nearest.long()[..., None])[..., 0], options["softcap"])
        shares = (
            own_lse.where(~masked, -torch.inf),
            chosen.where(owned, 0),
            (own_lse - spread).where(~masked, -torch.inf) * (own_classes / classes),
            torch.full_like(own_lse, classes if own_classes == expected else -1),
            target.float(),
        )
        lses, of_target, means, told, targets = gathered(torch.stack(shares), group).unbind(1)
        # Only now, so that no rank is left waiting for one that has raised.
        if own_classes != expected:
            raise ValueError(
                f"[cross_entropy] logits: expected rank {rank} to hold {max(expected, 0)} of the "
                f"{classes} classes, got {own_classes}"
            )
        for agree, complaint in (
            (
                told == classes,
                "num_classes: the ranks' shares do not fit it; give it if they differ",
            ),
            (targets == targets[0], "target: it differs between the ranks"),
        ):
            torch._assert_async(agree.all(), f"[cross_entropy] {complaint}")

        in_range = (target >= 0) & (target < classes)
        lse = lses.logsumexp(0).where(in_range, torch.nan).where(counts, 0)
        loss = lse.square() * float(options["z_loss"])
        for part, pulled_to in ((1 - smoothing, of_target.sum(0)), (smoothing, means.sum(0))):
            loss = loss + part * (lse - pulled_to) if part else loss

        ctx.save_for_backward(logits, call.pop("target"), lse, divisors, chosen, owned)
        ctx.call, ctx.classes = call, classes
        return loss.where(counts, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        logits, target, lse, divisors, chosen, owned = ctx.saved_tensors
        smoothing, softcap = ctx.call["label_smoothing"], ctx.call["softcap"]
        assert CROSS_ENTROPY.gradient
        [gradient] = FRONTEND.call(
            CROSS_ENTROPY.gradient.operators[0],
            logits=logits,
            target=target,
            log_sum_exp=lse,
            row_weight=torch.ones_like(lse),
            divisors=divisors,
            grad_loss=upstream,
            **ctx.call | {"label_smoothing": smoothing * logits.shape[-1] / ctx.classes},
        )
        pull = (1 + 2 * ctx.call["z_loss"] * lse) * (chosen - lse).exp()
        label = smoothing / ctx.classes + (1 - smoothing) * owned
        slope = 1 if softcap is None else 1 - (chosen / softcap).square()
        right = (upstream * slope * (pull - label)).where(target >= 0, 0).to(gradient.dtype)
        gradient.scatter_(-1, target.clamp(min=0).long()[..., None], right[..., None])
        return gradient, None, None, None, None


@communicates
def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    *,
    group: Group = None,
    num_classes: int | None = None,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    implementation: str | None = None,
) -> torch.Tensor:
    """`merganser.torch.cross_entropy`, with the classes shared among the ranks in their order.

    Every rank gets the whole loss, and from its backward pass the gradient of its own logits.

    Args:
        logits: [..., this rank's classes].
        target: [...], the same on every rank. It counts through all the classes.
        group: the default process group if None.
        num_classes: of all ranks together, where they do not divide evenly. The shares are then
            those of `torch.chunk`, and none may be empty.
    """
    _, ranks = place_in(group, "cross_entropy")
    options = {
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "softcap": softcap,
        "z_loss": z_loss,
        "implementation": implementation,
    }
    check(
        mg.cross_entropy,
        CROSS_ENTROPY,
        logits=logits,
        target=target,
        reduction=reduction,
        **options,
    )
    classes = ranks * logits.shape[-1] if num_classes is None else num_classes
    losses: torch.Tensor = _RowLosses.apply(logits, target, classes, group, options)  # type: ignore[no-untyped-call]
    if reduction == "none":
        return losses
    return losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()
