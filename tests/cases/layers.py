"""Linear layers, gated ones and the MLP."""

from functools import partial

import torch

from cases.gemm import LIMITED, activate, reference, sample, sums, through_activation
from cases.record import WITH_TMA, Mistake, Record, changed, transposed
from cases.rowwise import BF16, FP16, FP32, normal
from merganser.ops import linear

_ALL_BUT_HOPPER = ("sm100", "sm120", "sm80", "cpu")


def layer_inputs(rows=(3, 8), n=48, k=64, dtype=BF16, *, bias=FP32, **options):
    weight = (normal((n, k), FP32, 1) / max(k, 1) ** 0.5).to(dtype)
    biases = {"bias": normal((n,), bias, 3)} if bias else {}
    return {"x": normal((*rows, k), dtype, 0), "weight": weight, **biases, **options}


def layer_reference(x, weight, bias=None, activation=None, layout=None, gate_limit=None, **_):
    return reference(
        a=x,
        b=weight,
        transpose_b=True,
        bias=bias,
        activation=activation,
        gate_layout=layout,
        gate_limit=gate_limit,
    )


def layer_samples(**options):
    each = partial(sample, layer_inputs, **options)
    return [
        each("batch", activation="gelu_tanh"),
        each("vector", (), bias=None, dtype=FP16),
        each("odd_columns", (130,), 134, 72, bias=BF16),
        each("unmerged_rows", (4, 3, 5), changes={"x": transposed(0, 2)}),
        each("no_rows", (0, 3)),
        each("no_depth", (5,), 16, 0),
        each("tiled", (70,), changes={"tiling": "64x64:1x1x2"}, k=256).outside(*_ALL_BUT_HOPPER),
    ]


def mlp_inputs(rows=(3, 8), hidden=32, n=40, k=64, dtype=BF16, *, biases=True, **options):
    first = layer_inputs(rows, 2 * hidden if "layout" in options else hidden, k, dtype)
    second = layer_inputs((), n, hidden, dtype, bias=dtype)
    weights = {"x": first["x"], "up": first["weight"], "down": second["weight"]}
    return (
        weights
        | ({"up_bias": first["bias"], "down_bias": second["bias"]} if biases else {})
        | options
    )


def mlp_reference(
    x, up, down, up_bias=None, down_bias=None, activation="silu", layout=None, gate_limit=None, **_
):
    [z] = layer_reference(x, up, up_bias)
    return *layer_reference(activate(z, activation, layout, gate_limit), down, down_bias), z


MLP_INPUTS = ("x", "up", "down", "up_bias", "down_bias")


def mlp_backward_inputs(rows=(24,), *sizes, wanted=MLP_INPUTS, **options):
    forward = mlp_inputs(rows, *sizes, **options)
    out, z = mlp_reference(**forward)
    dtype = forward["x"].dtype
    return {
        "grad_out": normal(out.shape, dtype, 6),
        "pre_activation": z.to(dtype),
        **{name: x for name, x in forward.items() if not name.endswith("bias")},
        **{f"{name}_dtype": str(dtype).removeprefix("torch.") for name in wanted},
    }


def mlp_backward_reference(
    grad_out, pre_activation, x, up, down, activation="silu", layout=None, gate_limit=None, **dtypes
):
    grad_out = grad_out.double()
    grad_z, hidden = through_activation(
        pre_activation, sums(grad_out, down), activation, layout, gate_limit
    )
    gradients = (
        sums(grad_z, up),
        sums(grad_z.T, x),
        grad_out.T @ hidden,
        grad_z.sum(0),
        grad_out.sum(0),
    )
    return [x for name, x in zip(MLP_INPUTS, gradients, strict=True) if f"{name}_dtype" in dtypes]


def mlp_samples(make):
    # The hidden layer is rounded too.
    each = partial(sample, make, roundings=2**0.5)
    return [
        each("gated", layout="concat"),
        each("plain", (140,), 136, 72, 40, dtype=FP16, activation="gelu", biases=False),
        each("odd_widths", (133,), 40, 67, 24, layout="interleaved", activation="swiglu_oai"),
        each("limited", layout="concat", **LIMITED),
        each("odd_everything", (9,), 21, 13, 19).outside(*WITH_TMA),
        each("no_rows", (0,)),
    ]


LAYER_MISTAKES = [
    Mistake(
        "scalar", changed(layer_inputs, x=lambda x: x[0, 0, 0]), r"x: expected shape \[..., K\]"
    ),
    Mistake(
        "weight_rank",
        changed(layer_inputs, weight=lambda w: w[None]),
        r"weight: expected shape \[N, K\]",
    ),
    Mistake(
        "transposed",
        changed(layer_inputs, weight=torch.t),
        r"weight: expected shape \[N, K\] with K = 64",
    ),
    Mistake(
        "two_dtypes", changed(layer_inputs, x=torch.Tensor.float), "weight: expected dtype float32"
    ),
]

RECORDS = [
    Record(
        "gemm",
        linear.LINEAR,
        layer_reference,
        layer_samples(),
        [
            *LAYER_MISTAKES,
            Mistake(
                "no_gate",
                changed(layer_inputs, activation="swiglu_oai"),
                "activation: .* needs gated_linear",
            ),
        ],
        results=1,
    ),
    Record(
        "gemm",
        linear.GATED_LINEAR,
        partial(layer_reference, activation="silu", layout="concat"),
        [
            *layer_samples(),
            sample(layer_inputs, "interleaved", layout="interleaved"),
            sample(layer_inputs, "limited", **LIMITED),
        ],
        [
            Mistake(
                "odd_gates", partial(layer_inputs, n=9), "weight: expected as many gates as ups"
            ),
            Mistake(
                "layout", partial(layer_inputs, layout="stacked"), "layout: expected one of concat"
            ),
        ],
        results=1,
    ),
    Record(
        "gemm",
        linear.MLP,
        mlp_reference,
        mlp_samples(mlp_inputs),
        [
            Mistake(
                "down_size",
                changed(mlp_inputs, down=torch.t),
                r"down: expected shape \[N, K\] with K = 32",
            ),
            Mistake(
                "limit_alone",
                partial(mlp_inputs, **LIMITED),
                "gate_limit: expected none without a layout",
            ),
        ],
        results=1,
    ),
    Record(
        "gemm",
        linear.MLP.gradient.operators[0],
        mlp_backward_reference,
        [
            *mlp_samples(mlp_backward_inputs),
            sample(mlp_backward_inputs, "down_alone", wanted=("down",), roundings=2**0.5),
        ],
        [],
    ),
]
