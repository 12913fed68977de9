from dataclasses import replace
from functools import partial

import torch

from cases import cross_entropy
from cases.record import (
    EVERY_GPU,
    WITH_TMA,
    Mistake,
    Record,
    Sample,
    changed,
    misaligned,
    transposed,
)
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops.linear_cross_entropy import LINEAR_CROSS_ENTROPY, LINEAR_CROSS_ENTROPY_BACKWARD

EVERYTHING = {"class_weight": FP32, "label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}


def loss_and_logits(
    x, weight, target, *, class_weight=None, weight_layout="vd", chunk_size=None, **options
):
    x = x.double().where((target != options.get("ignore_index", -100))[..., None], 0)
    logits = x @ (weight.double().T if weight_layout == "vd" else weight.double())
    return cross_entropy.reference(logits, target, weight=class_weight, **options)[0], logits


def gradients(x, weight, grad_loss=None, **rest):
    """Of x, the weight and the logits."""
    leaves = [leaf.detach().double().requires_grad_() for leaf in (x, weight)]
    loss, logits = loss_and_logits(*leaves, **rest)
    upstream = torch.ones_like(loss) if grad_loss is None else grad_loss.double()
    return torch.autograd.grad(loss, [*leaves, logits], upstream)


def saved(**arguments):
    """By name, what a forward pass leaves for both gradients, as `comparable` has it."""
    grad_x, grad_weight, grad_logits = gradients(**arguments)
    counts = (arguments["target"] != arguments.get("ignore_index", -100)).flatten()
    if len(counts) <= arguments.get("chunk_size", len(counts)):
        rows = grad_logits.reshape(len(counts), grad_logits.shape[-1])
        padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % 64))
        return {"logit_gradient": padded, "row_scale": counts.double()}
    if arguments.get("reduction") == "none":
        return {}
    return {"early_grad_x": grad_x, "early_grad_weight": grad_weight}


def reference(**arguments):
    return loss_and_logits(**arguments)[0], *saved(**arguments).values()


def comparable(outputs):
    """A variant may divide the logits' gradient between its two factors as it likes."""
    if "row_scale" not in outputs:
        return list(outputs.values())
    loss, rows, scale = outputs.values()
    return [loss, rows.double() * scale.double()[:, None], (scale != 0).double()]


def inputs(tokens=(3, 7), width=32, classes=100, dtype=BF16, *, class_weight=None, **options):
    """Every fourth token is ignored, and the logits have a deviation of 2."""
    tokens = (tokens,) if isinstance(tokens, int) else tokens
    rest = cross_entropy.inputs((*tokens, classes), weight=class_weight, **options)
    del rest["logits"]
    if class_weight:
        rest["class_weight"] = rest.pop("weight")
    weight = (normal((classes, width), FP32, 4) * 2 / max(width, 1) ** 0.5).to(dtype)
    if options.get("weight_layout") == "dv":
        weight = weight.T.contiguous()
    return {"x": normal((*tokens, width), dtype, 5), "weight": weight, **rest}


def shifted(shifts, dtype=BF16, **options):
    """The classes fall into equal parts, and each part's logits move by one of `shifts`."""
    arguments = inputs(21, 32, 600, dtype, **options)
    arguments["x"][:, 0] = 512
    arguments["weight"][:, 0] = torch.tensor(shifts).repeat_interleave(600 // len(shifts)) / 512
    return arguments


def far_out(offset, dtype=BF16, equal=False, **options):
    """Two tokens in three have `offset` added to their logits, which may otherwise be equal."""
    arguments = inputs(21, 40, 600, dtype, **options)
    x, weight = arguments["x"], arguments["weight"]
    x[:, 1:] *= not equal
    x[:, 0] = offset * (torch.arange(21) % 3 != 0)
    (weight.T if options.get("weight_layout") == "dv" else weight)[:, 0] = 1
    return arguments


def confident(dtype=BF16, **options):
    """Each target's probability is 1 to within 1e-6 or so."""
    arguments = inputs(21, 256, 100, dtype, **options)
    direction = arguments["weight"][arguments["target"].clamp(min=0)].float()
    return arguments | {"x": (20 * direction / direction.square().sum(-1, keepdim=True)).to(dtype)}


def poisoned(**options):
    arguments = inputs(**options)
    arguments["x"][arguments["target"] == -100] = torch.nan
    return arguments


def samples():
    def sample(name, *sizes, make=inputs, small=True, **options):
        tolerance = TOLERANCES[options.get("dtype", BF16)]
        return Sample(name, partial(make, *sizes, **options), tolerance, small)

    def sliced(x):
        return torch.cat([x, x], -1)[..., : x.shape[-1]]

    def without_some_classes(weights):
        return weights * (torch.arange(len(weights)) % 2)

    ways = {
        "kept": {"reduction": "none"},
        "early": {"chunk_size": 8},
        "again": {"chunk_size": 8, "reduction": "none"},
    }
    return [
        sample("usual"),
        sample("sum", reduction="sum", index_dtype=torch.int32),
        sample("float32", dtype=FP32, chunk_size=8).outside(*EVERY_GPU),
        sample("one_token", ()),
        sample("no_tokens", (2, 0)),
        sample("no_width", width=0),
        sample("odd_width", width=13).outside(*WITH_TMA),
        sample("ignored_class", classes=9, ignore_index=7),
        sample("smoothing", label_smoothing=0.2),
        sample("softcap", softcap=3.0, z_loss=0.01),
        sample("weighted_smoothing", class_weight=BF16, label_smoothing=0.2, dtype=FP16),
        *(sample(f"{name}_everything", **EVERYTHING, **way) for name, way in ways.items()),
        *(sample(f"{name}_float16", dtype=FP16, **way) for name, way in ways.items()),
        *(
            sample(f"{name}_dv", 21, 32, 104, weight_layout="dv", **way)
            for name, way in ways.items()
        ),
        sample("odd_dv", 21, 32, 101, weight_layout="dv", chunk_size=8).outside(*WITH_TMA),
        sample("nan_where_ignored", make=poisoned),
        sample("confident", make=confident, reduction="none"),
        sample("high_logits", (200,), make=shifted),
        sample("low_logits", (-200,), make=shifted, z_loss=1e-3),
        sample("one_low_part", (0, -200, 0), make=shifted),
        sample("parts_near_the_limit", (33, 35, 37, 39, -48, 30), make=shifted),
        sample("parts_in_float16", (200, 198, -200), make=shifted, dtype=FP16),
        sample("equal_at_an_offset", -(2.0**30), make=far_out, equal=True, label_smoothing=0.1),
        sample("equal_and_huge", 2.0**100, make=far_out, equal=True, reduction="none"),
        # No float32 sum holds these logits, so they are not for the XLA lowering.
        *(
            sample(f"{name}_far_out", 2.0**30, make=far_out, small=False, class_weight=FP32, **way)
            for name, way in ways.items()
        ),
        sample("far_out_dv", -1e7, make=far_out, small=False, weight_layout="dv", z_loss=1e-8),
        sample(
            "far_out_in_float16", 6e4, make=far_out, small=False, dtype=FP16, label_smoothing=0.1
        ),
        *(
            sample(name, (25,), make=shifted, softcap=cap, label_smoothing=0.1)
            for name, cap in (("smoothed_near_the_cap", 30.0), ("smoothed_far_below_the_cap", 1e4))
        ),
        *(
            sample(name, make=changed(partial(inputs, **options), **change), small=small).outside(
                *WITH_TMA, when=name == "misaligned"
            )
            for name, options, change, small in (
                ("sliced", {"tokens": 21}, {"x": sliced, "weight": sliced}, True),
                ("transposed", {"classes": 104}, {"weight": transposed(0, 1)}, True),
                ("misaligned", {}, {"x": misaligned, "weight": misaligned}, False),
                (
                    "zero_weights",
                    {"class_weight": FP32},
                    {"class_weight": without_some_classes},
                    False,
                ),
            )
        ),
        # One below, at and one above a strip, a patch and a tile.
        *(sample(f"T{n}_V{n}", n, 16, n, small=n == 65) for n in EDGES),
        sample("one_class", classes=1, small=False),
        sample("deep", 9, 4096, 300, small=False),
        sample("whole_tiles", 600, 64, 1000, chunk_size=300, small=False),
        sample("odd_vocabulary", 40, 16, 50257, small=False),
        sample("odd_vocabulary_in_float16", 9, 16, 50257, dtype=FP16, **EVERYTHING, small=False),
    ]


EDGES = (2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257)


def for_backward(sample):
    def make():
        arguments = sample.make()
        left = {name: x.float() for name, x in saved(**arguments).items()}
        if "row_scale" in left:
            left["row_scale"] *= 2**-10
            left["logit_gradient"] = (left["logit_gradient"] * 2**10).to(arguments["x"].dtype)
        shape = arguments["target"].shape if arguments.get("reduction") == "none" else ()
        return arguments | left | {"grad_loss": normal(shape, FP32, 3)}

    # A gradient is rounded up to three times.
    return replace(sample, make=make, tolerance=2 * sample.tolerance)


def backward_reference(
    logit_gradient=None, row_scale=None, early_grad_x=None, early_grad_weight=None, **arguments
):
    return gradients(**arguments)[:2]


def mistake(name, message, **changes):
    return Mistake(name, changed(inputs, **changes), message)


MISTAKES = [
    mistake("scalar", "x: expected at least one axis", x=torch.ones((), dtype=BF16)),
    mistake("weight_rank", r"weight: expected shape \[V, D\], got \[3200\]", weight=torch.flatten),
    mistake("weight_width", r"weight: expected shape \[V, D\] = \[32, 32\]", weight=torch.t),
    mistake("weight_dtype", "weight: expected dtype bfloat16", weight=torch.Tensor.half),
    mistake("no_classes", "weight: expected from 1 to", weight=lambda weight: weight[:0]),
    mistake("target_shape", r"target: expected shape .*\[3, 7\], got \[21\]", target=torch.flatten),
    mistake("target_dtype", "target: expected dtype int32", target=torch.Tensor.float),
    mistake("class_weight", "class_weight: expected shape", class_weight=torch.ones(9)),
    mistake("layout", "weight_layout: expected one of vd, dv", weight_layout="hv"),
    mistake("chunk_size", "chunk_size: expected at least 1, got 0", chunk_size=0),
    mistake("reduction", "reduction: expected one of none, sum, mean", reduction="avg"),
    mistake("z_loss", "z_loss: expected a finite number of at least 0", z_loss=-1.0),
]

FORWARD = Record(
    "gemm",
    LINEAR_CROSS_ENTROPY,
    reference,
    samples(),
    MISTAKES,
    results=1,
    constants=("class_weight",),
    comparable=comparable,
)
BACKWARD = Record(
    "gemm", LINEAR_CROSS_ENTROPY_BACKWARD, backward_reference, [*map(for_backward, samples())], []
)
RECORDS = [FORWARD, BACKWARD]
