import math
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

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
from merganser.ops import gemm

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu_sq": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
GATED_ONLY = {
    "swiglu_oai": lambda g, u: g * torch.sigmoid(1.702 * g) * (u + 1),
    "situ": lambda g, u: 4 * torch.tanh(g / 4) * torch.sigmoid(g) * 25 * torch.tanh(u / 25),
}


def limit_of(activation, gate_limit):
    return gate_limit or (7 if activation == "swiglu_oai" else math.inf)


def gates_and_ups(z, layout):
    half = z.shape[-1] // 2
    return (z[..., :half], z[..., half:]) if layout == "concat" else (z[..., ::2], z[..., 1::2])


def activate(z, activation, layout, gate_limit=None):
    if layout is None:
        return ACTIVATIONS[activation or "identity"](z)
    gate, up = gates_and_ups(z, layout)
    limit = limit_of(activation, gate_limit)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation in GATED_ONLY:
        return GATED_ONLY[activation](gate, up)
    return activate(gate, activation, None) * up


def stored(z, dtype, activation=None, gate_limit=None):
    """As a forward pass keeps it: no rounding crosses the limit."""
    limit, rounded = limit_of(activation, gate_limit), z.to(dtype)
    crossed = (z.abs() > limit) != (rounded.double().abs() > limit)
    return rounded.nextafter(((z - rounded) * math.inf).to(dtype)).where(crossed, rounded)


def sums(a, b, transpose_a=False, transpose_b=False, alpha=1, row_scale=None, column_scale=None):
    z = alpha * (a.mT if transpose_a else a).double() @ (b.mT if transpose_b else b).double()
    z = z if row_scale is None else z * row_scale.double()[..., None]
    return z if column_scale is None else z * column_scale.double()


def reference(
    c=None,
    beta=1,
    bias=None,
    activation=None,
    gate_layout=None,
    gate_limit=None,
    out_dtype=None,
    **rest,
):
    """The result, and then what the forward pass saves."""
    z = sums(**rest)
    if c is not None:
        z = z + (beta * c.double() if beta else torch.zeros_like(c))
    z = z if bias is None else z + bias.double()
    out = activate(z, activation, gate_layout, gate_limit)
    return (out,) if out is z else (out, z)


def padded(x):
    """With NaN after each row, up to a multiple of 16 bytes."""
    whole = x.new_full((*x.shape[:-1], x.shape[-1] // 8 * 8 + 16), torch.nan)
    return whole[..., : x.shape[-1]].copy_(x)


def inputs(m=24, n=40, k=64, dtype=BF16, *, batches=((), ()), extras=(), **options):
    """`extras` names the optional tensors that it has."""
    a = normal((*batches[0], *((k, m) if options.get("transpose_a") else (m, k))), dtype, 0)
    b = normal((*batches[1], *((n, k) if options.get("transpose_b") else (k, n))), FP32, 1)
    rows = (*torch.broadcast_shapes(*batches), m)
    optional = {
        "c": normal((*rows, n), dtype, 2),
        "bias": normal((n,), dtype, 3),
        "row_scale": normal(rows, FP32, 4),
        "column_scale": normal((n,), dtype, 5),
    }
    operands = {"a": a, "b": (b / max(k, 1) ** 0.5).to(dtype)}
    return operands | {name: optional[name] for name in extras} | options


def sample(make, name, *sizes, small=True, changes=None, roundings=1, **options):
    dtype = options.get("dtype", BF16)
    arguments = changed(partial(make, *sizes, **options), **changes or {})
    return Sample(name, arguments, roundings * TOLERANCES[dtype], small)


EVERYTHING = {"extras": ("c", "bias", "row_scale", "column_scale"), "alpha": 0.7, "beta": -1.5}
BOTH_TRANSPOSED = {"transpose_a": True, "transpose_b": True}
# No dtype holds this limit, and it clamps a quarter of the ups.
LIMITED = {"activation": "silu", "gate_limit": 1.1}


def product_samples(make):
    """What the forward and the backward pass must both handle."""
    each = partial(sample, make)
    return [
        each("fused", extras=("c", "bias"), activation="silu"),
        each("plain", 136, 72, 200, dtype=FP16),
        each("everything", 136, 264, 72, **EVERYTHING, **BOTH_TRANSPOSED, activation="gelu"),
        each("concat", 70, 144, 40, **EVERYTHING, activation="situ", gate_layout="concat"),
        each("interleaved", 70, 144, 40, extras=("bias",), dtype=FP16, gate_layout="interleaved"),
        each("odd", 37, 46, 29, **EVERYTHING, activation="tanh", gate_layout="interleaved").outside(
            *WITH_TMA
        ),
        each("limited", 70, 144, 40, **LIMITED, gate_layout="concat"),
        each("odd_columns", 133, 67, 72, extras=("bias",), transpose_b=True),
        each("one_row", 1, 136, 520, extras=("bias",), transpose_b=True),
        each("no_depth", 9, 24, 0, extras=("c", "bias"), activation="sigmoid"),
        each("no_rows", 0, 24, 16, extras=("bias",), activation="relu"),
        each("no_columns", 9, 0, 16, extras=("bias",)),
        each("batches", 24, 16, 40, batches=((2, 1), (3,)), **EVERYTHING, activation="relu_sq"),
        each("padded", 67, 45, 77, activation="relu", changes={"a": padded, "b": padded}),
        each("tall", 4100, 264, 24, extras=("bias",), activation="silu", small=False),
    ]


def forward_samples():
    each = partial(sample, inputs)
    gaps = lambda x: torch.stack([x, x * torch.nan], -1)[..., 0]  # noqa: E731
    return [
        *product_samples(inputs),
        each("float32", 200, 270, 130, dtype=FP32, **EVERYTHING).outside(*EVERY_GPU),
        each(
            "float32_out",
            extras=("c", "bias"),
            out_dtype="float32",
            changes={"c": torch.Tensor.float},
        ),
        each("by_strides", 72, changes={"a": transposed(0, 1), "b": transposed(0, 1)}),
        each(
            "no_contiguous_axis", extras=("c",), changes={"a": gaps, "b": misaligned, "c": gaps}
        ).outside(*WITH_TMA),
        each("broadcast_c", extras=("c",), beta=0.5, changes={"c": lambda c: c[:, :1]}),
        each("batched_c", extras=("c",), changes={"c": lambda c: torch.stack([c, -c])[:, :1]}),
        each("shared_b", 5, batches=((2, 3), ()), extras=("row_scale", "c")),
        each("shared_b_one_row", 1, batches=((6,), ()), extras=("bias",)),
        each("shared_b_transposed_a", batches=((3,), ()), transpose_a=True),
        each("three_batch_axes", 8, 16, 8, batches=((2, 1, 4), (3, 1))),
        each("no_batches", batches=((0,), ())),
    ]


def into_inputs(*sizes, **options):
    arguments = inputs(*sizes, **options)
    return arguments | {"out": torch.full_like(reference(**arguments)[0], torch.nan, dtype=BF16)}


def backward_inputs(*sizes, wanted=("a", "b"), **options):
    """Those of c and the bias are wanted too, if the forward pass has them."""
    forward = inputs(*sizes, **options)
    out, *saved = reference(**forward)
    dtype = forward["a"].dtype
    wanted = (*wanted, *(name for name in ("c", "bias") if forward.pop(name, None) is not None))
    return {
        "grad_out": normal(out.shape, dtype, 6),
        "pre_activation": saved[0].to(dtype) if saved else None,
        **forward,
        **{f"{name}_dtype": str(dtype).removeprefix("torch.") for name in wanted},
    }


def through_activation(z, gradient, activation=None, gate_layout=None, gate_limit=None):
    """The gradient of z, and its activation."""
    z = z.double().requires_grad_()
    out = activate(z, activation, gate_layout, gate_limit)
    return torch.autograd.grad(out, z, gradient.double())[0], out.detach()


def backward_reference(
    grad_out,
    pre_activation,
    a,
    b,
    beta=1,
    activation=None,
    gate_layout=None,
    gate_limit=None,
    **rest,
):
    wanted = [name for name in ("a", "b", "c", "bias") if rest.pop(f"{name}_dtype", None)]
    grad_z = grad_out.double()
    if pre_activation is not None:
        grad_z, _ = through_activation(
            pre_activation, grad_out, activation, gate_layout, gate_limit
        )
    a, b = (x.double().expand(*grad_out.shape[:-2], -1, -1).requires_grad_() for x in (a, b))
    grad_a, grad_b = torch.autograd.grad(sums(a, b, **rest), (a, b), grad_z)
    gradients = {"a": grad_a, "b": grad_b, "c": beta * grad_z, "bias": grad_z.flatten(0, -2).sum(0)}
    return [gradients[name] for name in wanted]


def carried_inputs(*sizes, **options):
    arguments = inputs(*sizes, **options)
    *rows, columns = reference(**arguments | {"gate_layout": None, "activation": None})[0].shape
    shape = (*rows, 2 * columns if "gate_layout" in options else columns)
    return arguments | {"pre_activation": normal(shape, arguments["a"].dtype, 7)}


def carried_reference(
    pre_activation, activation=None, gate_layout=None, gate_limit=None, **operands
):
    return through_activation(pre_activation, sums(**operands), activation, gate_layout, gate_limit)


MISTAKES = [
    Mistake(
        "vector", changed(inputs, a=lambda a: a[0]), r"a: expected shape \[..., M, K\], got \[64\]"
    ),
    Mistake("depth", changed(inputs, b=lambda b: b[1:]), r"b: expected shape \[K, N\] with K = 64"),
    Mistake(
        "two_dtypes", changed(inputs, b=torch.Tensor.half), "b: expected dtype bfloat16, as a has"
    ),
    Mistake("integers", changed(inputs, a=torch.Tensor.int), "a: expected dtype bfloat16 or"),
    Mistake(
        "batches",
        changed(partial(inputs, batches=((2,), ())), b=lambda b: b.expand(3, -1, -1)),
        r"b: expected leading axes that broadcast with \[2\]",
    ),
    Mistake("c_shape", changed(inputs, c=torch.ones(24, 2)), "c: expected a shape that broadcasts"),
    Mistake(
        "bias_size", changed(inputs, bias=torch.ones(9)), r"bias: expected shape \[N\] = \[40\]"
    ),
    Mistake(
        "row_scale_size", changed(inputs, row_scale=torch.ones(40)), "row_scale: expected shape"
    ),
    Mistake(
        "activation", changed(inputs, activation="mish"), "activation: expected one of identity"
    ),
    Mistake("no_gate", changed(inputs, activation="situ"), "activation: .* needs a gate_layout"),
    Mistake(
        "odd_gates",
        partial(inputs, 8, 9, gate_layout="concat"),
        "b: expected as many gates as ups, got 9",
    ),
    Mistake(
        "limit_alone", changed(inputs, gate_limit=7), "gate_limit: expected none without a gate"
    ),
    *(
        Mistake(
            f"limit_{limit}",
            partial(inputs, gate_layout="concat", gate_limit=limit),
            "gate_limit: expected a positive number",
        )
        for limit in (0, -7, math.nan)
    ),
    Mistake("tiling", changed(inputs, tiling="big"), "tiling: expected a form such as"),
]

GEMM = Record(
    "gemm",
    gemm.GEMM,
    reference,
    forward_samples(),
    MISTAKES,
    results=1,
    constants=("row_scale", "column_scale"),
)
RECORDS = [
    GEMM,
    Record(
        "gemm",
        gemm.GEMM_INTO,
        lambda out, **arguments: reference(**arguments)[:1],
        [
            sample(into_inputs, "dense", extras=("c",)),
            sample(into_inputs, "by_columns", 70, changes={"out": transposed(0, 1)}),
        ],
        [],
    ),
    Record(
        "gemm",
        gemm.GEMM_BACKWARD,
        backward_reference,
        [
            *(replace(s, tolerance=2**0.5 * s.tolerance) for s in product_samples(backward_inputs)),
            sample(backward_inputs, "bias_alone", 700, wanted=(), extras=("bias",)),
            sample(
                backward_inputs,
                "broadcast_gradient",
                changes={"grad_out": lambda x: x[:1].expand_as(x)},
            ),
        ],
        [],
    ),
    Record(
        "gemm",
        gemm.GEMM_ACTIVATION_GRADIENT,
        carried_reference,
        [
            sample(carried_inputs, "plain", activation="gelu"),
            sample(carried_inputs, "concat", 136, 200, 72, activation="silu", gate_layout="concat"),
            sample(carried_inputs, "limited", 136, 200, **LIMITED, gate_layout="interleaved"),
            sample(carried_inputs, "odd", 37, 67, 24, gate_layout="interleaved", transpose_b=True),
            sample(carried_inputs, "batches", batches=((2,), (2,)), dtype=FP16, activation="relu"),
        ],
        [
            Mistake(
                "no_ups",
                changed(carried_inputs, gate_layout="concat"),
                r"pre_activation: expected shape .* \[24, 80\]",
            )
        ],
    ),
]
