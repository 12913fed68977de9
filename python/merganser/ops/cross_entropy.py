"""Cross entropy over the last axis."""

from typing import Any, Literal

from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, Split
from merganser.ops.splits import by_rows


def _splits(call: Arguments) -> list[Split]:
    if call["reduction"] == "mean":
        return []
    per_row = ("loss",) if call["reduction"] == "none" else ()
    rows = by_rows("logits", "target", "log_sum_exp", "row_weight", *per_row)
    return [{**split, "divisors": None} for split in rows(call)]


def reduced(
    frontend: Frontend[Any], operator: Operator, rows: str, weight: str, /, **call: Any
) -> Any:
    """The loss. The parts of a split call cannot know the divisor of a mean, so they take a sum."""
    is_plain_mean = call["reduction"] == "mean" and call[weight] is None
    # A gradient in place would be rounded twice, which one device is not to pay for.
    is_split = frontend.is_split if operator.updated else frontend.may_be_split
    if not (is_plain_mean and is_split(call[rows])):
        return frontend.call(operator, **call)[0]
    total = frontend.call(operator, **call | {"reduction": "sum"})[0]
    divisor = frontend.sum_to(call["target"] != call["ignore_index"], (), "float32")
    # A mean of nothing is NaN, but its gradient is zero.
    return total / divisor.clip(1) + 0 * divisor / divisor


def _define(name: str) -> Operator:
    backward_operator = Operator(
        f"{name}_backward",
        splits=_splits,
        dense_rows=("logits",),
        dense=("target", "weight", "grad_loss"),
    )
    return Operator(
        name,
        gradient=Gradient.of(backward_operator, constants=("weight",)),
        splits=_splits,
        dense_rows=("logits",),
        dense=("target", "weight"),
    )


CROSS_ENTROPY = _define("cross_entropy")
CROSS_ENTROPY_IN_PLACE = _define("cross_entropy_in_place")


def cross_entropy(
    frontend: Frontend[Array],
    /,
    logits: Array,
    target: Array,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    implementation: str | None = None,
) -> Array:
    """As `torch.nn.functional.cross_entropy`, with the classes on the last axis and a float32 loss.

    Args:
        logits: [..., N] in bfloat16, float16 or float32.
        target: [...] in int32 or int64. One that is out of range gives a NaN loss.
        weight: [N], of each class. It is a constant, and has no gradient.
        softcap: logits become softcap * tanh(logits / softcap).
        z_loss: adds z_loss * logsumexp(logits)^2 for each row that is not ignored. Class weights
            do not apply to it, and its mean is over those rows.
        inplace_backward: when a gradient is wanted, overwrite the logits with it, starting in
            this call. Training then reads and writes them once, and allocates nothing as large.
            Where that is not safe, as under checkpointing, PyTorch keeps them and warns.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))  # log 4
        tensor(1.3863)

    See docs/row-operators.md#cross-entropy.
    """
    in_place = inplace_backward and frontend.trains_in_place(CROSS_ENTROPY, logits)
    loss: Array = reduced(
        frontend,
        CROSS_ENTROPY_IN_PLACE if in_place else CROSS_ENTROPY,
        "logits",
        "weight",
        logits=logits,
        target=target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        softcap=softcap,
        z_loss=z_loss,
        implementation=implementation,
    )
    return loss
