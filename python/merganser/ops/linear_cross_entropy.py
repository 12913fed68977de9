"""A linear layer and the cross entropy of its logits."""

from math import prod
from typing import Any, Literal

from merganser.ops.cross_entropy import reduced
from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    Output,
    Split,
    wants,
)
from merganser.ops.splits import along, by_rows

KEPT_BYTES = 1 << 31
"""The most that the logits' gradient may take, to be kept whole for the backward pass."""

_TRAINED = ("x", "weight")
_SAVED = ("logit_gradient", "row_scale", "early_grad_x", "early_grad_weight")
_DENSE = ("x", "target", "class_weight")


def _saved_outputs(call: Arguments) -> dict[str, Output]:
    """This is what chooses the way to train: the library follows from the outputs it is given."""
    x, weight = call["x"], call["weight"]
    if not wants(call, *_TRAINED) or len(weight.shape) != 2:
        return {}
    tokens = prod(x.shape[:-1])
    classes = weight.shape[0 if call["weight_layout"] == "vd" else 1]
    padded_classes = (classes + 63) // 64 * 64
    one_chunk = call["chunk_size"] is None or tokens <= call["chunk_size"]
    if one_chunk and tokens * padded_classes * x.dtype.itemsize <= KEPT_BYTES:
        return {
            "logit_gradient": Output((tokens, padded_classes), x.dtype),
            "row_scale": Output((tokens,), "float32"),
        }
    if call["reduction"] == "none":
        return {}
    return {
        f"early_grad_{name}": Output.like(call[name], "float32")
        for name in _TRAINED
        if wants(call, name)
    }


def _outputs(call: Arguments) -> dict[str, Output]:
    shape = tuple(call["x"].shape[:-1]) if call["reduction"] == "none" else ()
    return {"loss": Output(shape, "float32"), **_saved_outputs(call)}


def _gradients(call: Arguments) -> dict[str, Output]:
    return {f"grad_{name}": Output.like(call[name]) for name in _TRAINED if wants(call, name)}


def _splits(call: Arguments) -> list[Split]:
    if call["reduction"] == "mean":
        return []
    per_row = ("loss",) if call["reduction"] == "none" else ()
    splits = by_rows("x", "target", "early_grad_x", *per_row)(call)
    if "row_scale" in _saved_outputs(call):  # Its tokens lie along one axis.
        return [{**split, **along(0, "logit_gradient", "row_scale")} for split in splits[:1]]
    # An early gradient of the weight has been summed already.
    early = along(None, "grad_weight") if call.get("early_grad_weight") is not None else {}
    return [{**split, **early} for split in splits]


LINEAR_CROSS_ENTROPY_BACKWARD = Operator(
    "linear_cross_entropy_backward",
    _gradients,
    selective=True,
    splits=_splits,
    dense=(*_DENSE, "grad_loss"),
)


def _save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    return dict.fromkeys(_SAVED) | {name: value for name, value in call.items() if name != "loss"}


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    names = [name for name in _TRAINED if wants(saved, name)]
    gradients = frontend.call(LINEAR_CROSS_ENTROPY_BACKWARD, **saved, grad_loss=upstream["loss"])
    return dict(zip(names, gradients, strict=True))


LINEAR_CROSS_ENTROPY = Operator(
    "linear_cross_entropy",
    _outputs,
    gradient=Gradient(
        (LINEAR_CROSS_ENTROPY_BACKWARD,), _save, _backward, constants=("class_weight",)
    ),
    selective=True,
    splits=_splits,
    dense=_DENSE,
    autocast=_TRAINED,
)


def linear_cross_entropy(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array,
    target: Array,
    *,
    class_weight: Array | None = None,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    inplace_backward: bool = False,
    weight_layout: Literal["vd", "dv"] = "vd",
    chunk_size: int | None = None,
    implementation: str | None = None,
) -> Array:
    """`cross_entropy(x @ weight.T, target)` in float32, with at most 2 GiB for the logits.

    Args:
        x: [..., D] in bfloat16 or float16, or on the CPU in float32.
        weight: [V, D], in the dtype of x.
        target: [...] in int32 or int64. One that is out of range gives a NaN loss.
        class_weight: [V], which `cross_entropy` calls `weight`. It has no gradient.
        softcap: logits become softcap * tanh(logits / softcap).
        z_loss: adds z_loss * logsumexp(logits)^2 for each row that is not ignored.
        inplace_backward: changes nothing, for the logits are never the caller's.
        weight_layout: "dv" for a weight of [D, V].
        chunk_size: the most tokens whose logits are held at once. With more tokens than that, the
            weight's gradient is summed in float32, which takes memory too.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> x, weight = torch.randn(2, 8), torch.zeros(4, 8)
        >>> mg.linear_cross_entropy(x, weight, torch.tensor([3, 0]))  # log 4
        tensor(1.3863)

    See docs/linear-cross-entropy.md.
    """
    loss: Array = reduced(
        frontend,
        LINEAR_CROSS_ENTROPY,
        "x",
        "class_weight",
        x=x,
        weight=weight,
        target=target,
        class_weight=class_weight,
        weight_layout=weight_layout,
        chunk_size=chunk_size,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        softcap=softcap,
        z_loss=z_loss,
        implementation=implementation,
    )
    return loss
