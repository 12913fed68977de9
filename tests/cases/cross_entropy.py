from functools import partial

import torch

from cases.record import Mistake, Record, Sample, changed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal, shape_samples
from merganser.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_IN_PLACE


def reference(
    logits,
    target,
    *,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
):
    """The loss, and then what the forward pass saves."""
    z = logits.double()
    if softcap is not None:
        z = (softcap * (z / softcap).tanh()).where(z != -torch.inf, -torch.inf)
    classes = z.shape[-1]
    weight = torch.ones(classes).double() if weight is None else weight.double()
    loss = torch.nn.functional.cross_entropy(
        z.reshape(-1, classes),
        target.long().flatten(),
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    counts = target != ignore_index
    log_sum_exp = z.logsumexp(-1).where(counts, 0)
    of_target = weight[target.long().where(counts, 0)] * counts
    row_weight = (1 - label_smoothing) * of_target + label_smoothing * weight.mean() * counts
    divisors = (
        torch.stack([of_target.sum(), counts.sum()]) if reduction == "mean" else torch.ones(2)
    )
    squares = z_loss * log_sum_exp.square()
    loss = (
        loss.view(target.shape) + squares
        if reduction == "none"
        else loss + squares.sum() / divisors[1]
    )
    return loss, log_sum_exp, row_weight, divisors


def inputs(
    shape=(3, 4, 100), dtype=BF16, *, weight=None, index_dtype=torch.int64, change=None, **options
):
    """Every fourth row is ignored. `change(logits, target)` gives other logits."""
    generator = torch.Generator().manual_seed(1)
    target = torch.randint(max(shape[-1], 1), shape[:-1], generator=generator, dtype=index_dtype)
    target.view(-1)[1::4] = options.get("ignore_index", -100)
    weights = {"weight": normal(shape[-1:], weight, 2).abs()} if weight else {}
    rest = {} if target.numel() else {"reduction": "sum"}  # An empty mean is a NaN.
    logits = 2 * normal(shape, dtype, 0)
    logits = change(logits, target).to(dtype) if change else logits
    return {"logits": logits, "target": target, **weights, **rest, **options}


def offset_by(*offsets):
    """The rows take the offsets in turn."""
    return lambda x, _: x.float() + torch.tensor(offsets).repeat(len(x))[: len(x), None]


def masked_by(value):
    """Every third class, but for the targets."""

    def change(x, target):
        classes = torch.arange(x.shape[-1])
        return x.masked_fill((classes % 3 == 0) & (classes != target[..., None]), value)

    return change


def backward_inputs(*shape, **options):
    arguments = inputs(*shape, **options)
    loss, *saved = (x.float() for x in reference(**arguments))
    named = dict(zip(("log_sum_exp", "row_weight", "divisors"), saved, strict=True))
    return arguments | named | {"grad_loss": normal(loss.shape, FP32, 3)}


def backward_reference(logits, grad_loss, log_sum_exp, row_weight, divisors, **rest):
    logits = logits.double().requires_grad_()
    return torch.autograd.grad(reference(logits, **rest)[0], logits, grad_loss.double())


def in_place_reference(logits, **rest):
    """The logits become their gradient, except in float16."""
    outputs = reference(logits, **rest)
    ones = torch.ones_like(outputs[0])
    [gradient] = backward_reference(logits, ones, None, None, None, **rest)
    return *outputs, logits.double() if logits.dtype == FP16 else gradient


def in_place_backward_inputs(*shape, **options):
    arguments = backward_inputs(*shape, **options)
    logits = inputs(*shape, **options)["logits"]
    left = in_place_reference(**inputs(*shape, **options))[-1]
    return arguments | {"logits": left.to(logits.dtype)}


def in_place_backward_reference(logits, grad_loss, **rest):
    if logits.dtype == FP16:
        return backward_reference(logits, grad_loss, **rest)
    return (logits.double() * grad_loss.double()[..., None],)


def samples(make, skipped):
    everything = {"weight": FP32, "label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}

    def sample(name, *shape, small=True, **options):
        return Sample(name, partial(make, *shape, **options), TOLERANCES[BF16], small)

    def exact(name, shape, dtype, change, **options):
        arguments = partial(make, shape, dtype, change=change, reduction="none", **options)
        return Sample(name, arguments, TOLERANCES[dtype], small=shape[0] * shape[1] < 200000)

    offsets = offset_by(-1e9, 0.0, 0.0, 3e6, 1e30, -700.0, 1e4)
    smoothed = {"weight": FP32, "label_smoothing": 0.1}
    return [
        *(s for s in shape_samples(make, narrowest=2) if s.name not in ("no_columns", *skipped)),
        sample("weights", weight=BF16, index_dtype=torch.int32),
        sample("smoothing", label_smoothing=0.2),
        sample("ignored_class", ignore_index=7, reduction="none"),
        *(
            sample(f"everything_{r}", (9, 301), **everything, reduction=r)
            for r in ("none", "sum", "mean")
        ),
        sample("everything_long", (5, 128256), **everything, small=False),
        sample("many_long_rows", (300, 50257), small=False),
        # Row groups of a few lanes, a warp, a block and several, beside rows with no offset.
        *(exact(f"offsets_{n}", (7, n), BF16, offsets) for n in (24, 301, 20001, 131072)),
        *(exact(f"fp32_offsets_{n}", (7, n), FP32, offsets, **smoothed) for n in (301, 300001)),
        exact("many_rows_with_offsets", (9001, 264), BF16, offsets, **smoothed),
        exact("fp16_offsets", (7, 20001), FP16, offset_by(-6e4, 0.0, 3e3)),
        exact("offsets_with_z_loss", (7, 301), FP32, offset_by(-1e9, 1e5), z_loss=1e-9),
        exact("large_logits", (7, 301), FP32, lambda x, _: 1e7 * x.round()),
        sample("mean_at_a_huge_offset", (7, 301), change=offset_by(1e30)),
        exact("lowest_float_as_mask", (7, 301), BF16, masked_by(torch.finfo(BF16).min), **smoothed),
        exact("hidden_under_a_softcap", (7, 301), BF16, masked_by(-torch.inf), softcap=2.0),
    ]


def one_finite_logit():
    logits = torch.full((1, 100000), -torch.inf, dtype=BF16)
    logits[0, 77777] = 10
    return {"logits": logits, "target": torch.tensor([77777])}


MISTAKES = [
    Mistake(
        "target_shape",
        changed(inputs, target=torch.flatten),
        r"target: expected shape .*\[3, 4\], got \[12\]",
    ),
    Mistake(
        "target_dtype", changed(inputs, target=torch.Tensor.float), "target: expected dtype int32"
    ),
    Mistake("no_classes", partial(inputs, (3, 0)), "logits: expected at least one class"),
    Mistake("weight_size", changed(inputs, weight=torch.ones(9)), "weight: expected shape"),
    Mistake(
        "reduction", partial(inputs, reduction="avg"), "reduction: expected one of none, sum, mean"
    ),
    Mistake(
        "smoothing",
        partial(inputs, label_smoothing=1.5),
        "label_smoothing: expected a number from 0 to 1",
    ),
    Mistake("softcap", partial(inputs, softcap=0.0), "softcap: expected a finite number above 0"),
]

FORWARD = Record(
    "rowwise",
    CROSS_ENTROPY,
    reference,
    [*samples(inputs, ()), Sample("one_finite_logit", one_finite_logit, 0)],
    MISTAKES,
    results=1,
    constants=("weight",),
)
# Broadcasting changes the logits, which the saved statistics would then not belong to.
BACKWARD = Record(
    "rowwise",
    CROSS_ENTROPY.gradient.operators[0],
    backward_reference,
    samples(backward_inputs, ("broadcast_rows",)),
    [],
)
IN_PLACE = Record(
    "rowwise", CROSS_ENTROPY_IN_PLACE, in_place_reference, samples(inputs, ("broadcast_rows",)), []
)
IN_PLACE_BACKWARD = Record(
    "rowwise",
    CROSS_ENTROPY_IN_PLACE.gradient.operators[0],
    in_place_backward_reference,
    samples(in_place_backward_inputs, ("broadcast_rows",)),
    [],
)
RECORDS = [FORWARD, BACKWARD, IN_PLACE, IN_PLACE_BACKWARD]
