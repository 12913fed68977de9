from functools import partial

import torch

from cases.record import EVERY_GPU, Mistake, Record, Sample, changed, misaligned, transposed
from merganser.ops import norm, softmax

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Twice the relative L2 error of one rounding. In float32, the sums and the fast maths add theirs.
TOLERANCES = {BF16: 2**-8, FP16: 2**-11, FP32: 2e-6}

# One below, at and one above where a row group changes: lanes, warps, blocks, clusters and passes.
WIDTHS = (
    1,
    2,
    7,
    8,
    9,
    28,
    29,
    63,
    64,
    65,
    127,
    128,
    256,
    769,
    1024,
    1025,
    1033,
    3584,
    4096,
    8192,
    8193,
    16384,
    16385,
)
LONG_WIDTHS = (50257, 65536, 131072, 131080, 262143, 262144, 262145, 600000)


def normal(shape, dtype, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def shape_samples(make, narrowest=1):
    """What every row operator must handle. make(shape, dtype) gives the arguments."""

    def sample(name, shape, dtype=BF16, small=True, change=None):
        def arguments():
            made = make(shape, dtype)
            alike = {
                n: change(x)
                for n, x in made.items()
                if change and torch.is_tensor(x) and x.shape == shape
            }
            return made | alike

        return Sample(name, arguments, TOLERANCES[dtype], small)

    def sliced(x):
        padded = torch.nn.functional.pad(x, (3, 5), value=torch.nan)
        return padded[..., 3:-5]

    return [
        sample("plain", (6, 3, 200), FP32),
        sample("fp16", (5, 1000), FP16),
        sample("one_axis", (100,)),
        sample("no_rows", (0, 64)),
        sample("no_columns", (4, 0)),
        *(
            sample(f"width_{n}", (5, n), small=n in (9, 769, 3584, 16385))
            for n in WIDTHS
            if n >= narrowest
        ),
        *(sample(f"width_{n}", (3, n), small=False) for n in LONG_WIDTHS),
        *(sample(f"fp32_width_{n}", (3, n), FP32, small=False) for n in (33, 4096, 50257, 300000)),
        # Enough rows for threads to hold several vectors, and for resident row groups to loop.
        *(
            sample(f"{m}_rows_of_{n}", (m, n), small=False)
            for m, n in (
                (300001, 8),
                (40001, 40),
                (9001, 264),
                (2100, 1027),
                (300, 7168),
                (41, 40001),
            )
        ),
        sample("misaligned", (5, 256), change=misaligned),
        sample("sliced", (5, 1001), change=sliced),
        sample("long_sliced", (70, 20001), small=False, change=sliced),
        sample("fp32_misaligned", (70, 1500), FP32, change=misaligned),
        sample("heads_first", (5, 3, 64), change=transposed(0, 1)),
        sample("channels_first", (5, 70), change=transposed(0, 1)).outside(*EVERY_GPU, copied=True),
        sample("broadcast_rows", (5, 72), change=lambda x: x[:1].expand_as(x)),
    ]


# ---- Softmax ----


def softmax_reference(x):
    x = x.double()
    exponentials = (x - x.detach().amax(-1, keepdim=True) if x.numel() else x).exp()
    return (exponentials / exponentials.sum(-1, keepdim=True),)


def softmax_backward_reference(out, grad_out):
    out, grad_out = out.double(), grad_out.double()
    return (out * (grad_out - (out * grad_out).sum(-1, keepdim=True)),)


def softmax_inputs(shape=(4, 100), dtype=BF16):
    return {"x": 3 * normal(shape, dtype, 0)}


def softmax_backward_inputs(shape=(4, 100), dtype=BF16):
    return {
        "out": normal(shape, FP32, 0).softmax(-1).to(dtype),
        "grad_out": normal(shape, dtype, 1),
    }


def one_finite_logit():
    x = torch.full((1, 100000), -torch.inf, dtype=BF16)
    x[0, 77777] = 10
    return {"x": x}


SOFTMAX = Record(
    "rowwise",
    softmax.SOFTMAX,
    softmax_reference,
    [
        *shape_samples(softmax_inputs),
        Sample("one_finite_logit", one_finite_logit, 0),
        Sample(
            "large_logits", changed(partial(softmax_inputs, dtype=FP32), x=lambda x: x + 1e6), 2e-6
        ),
        Sample(
            "lowest_float_as_mask",
            changed(softmax_inputs, x=lambda x: x.clamp(max=0).sign() * torch.finfo(BF16).max),
            2**-8,
        ),
    ],
    [
        Mistake("scalar", partial(softmax_inputs, ()), "x: expected at least one axis"),
        Mistake(
            "integers",
            changed(softmax_inputs, x=torch.Tensor.int),
            r"x: expected dtype .*, got int32",
        ),
    ],
    plain=lambda x: (x.softmax(-1),),
)
SOFTMAX_BACKWARD = Record(
    "rowwise",
    softmax.SOFTMAX_BACKWARD,
    softmax_backward_reference,
    shape_samples(softmax_backward_inputs),
    [],
)


# ---- Norms ----


def norm_reference(
    x,
    weight=None,
    bias=None,
    *,
    centred,
    eps=1e-6,
    weight_offset=0.0,
    residual=None,
    gate=None,
    gate_activation="silu",
    out_dtype=None,
    residual_dtype=None,
):
    summed = x.double() if residual is None else x.double() + residual.double()
    y = summed - summed.mean(-1, keepdim=True) if centred else summed
    y = y / (y.square().mean(-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * (weight.double() + weight_offset)
    y = y if bias is None else y + bias.double()
    if gate is not None:
        y = y * gate.double().sigmoid() * (gate.double() if gate_activation == "silu" else 1)
    return (y,) if residual is None else (y, summed)


def norm_backward_reference(
    x, grad_out, *, centred, grad_residual_out=None, x_dtype=None, residual_dtype=None, **rest
):
    inputs = {
        name: t.double().requires_grad_()
        for name, t in {"x": x, **rest}.items()
        if torch.is_tensor(t)
    }
    [out] = norm_reference(**rest | inputs, centred=centred)
    grad_x, *others = torch.autograd.grad(out, list(inputs.values()), grad_out.double())
    grad_x = grad_x if grad_residual_out is None else grad_x + grad_residual_out.double()
    return (grad_x, *([grad_x] if residual_dtype else []), *others)


def norm_inputs(shape=(4, 3, 96), dtype=BF16, *, weight=(1, None), bias=None, rows=(), **options):
    """`weight` and `bias` are (number of axes, dtype). `rows` has further operands' dtypes."""
    arguments = {"x": normal(shape, dtype, 0)}
    for seed, (name, kind) in enumerate((("weight", weight), ("bias", bias)), start=1):
        if kind:
            arguments[name] = normal(shape[-kind[0] :], kind[1] or dtype, seed)
    for seed, (name, kind) in enumerate(dict(rows).items(), start=3):
        arguments[name] = normal(shape, kind or dtype, seed)
    return arguments | options


def norm_backward_inputs(*shape, rows=(), **options):
    return norm_inputs(*shape, rows={**dict(rows), "grad_out": None}, **options)


def option_samples(make, residual):
    """`residual` names the operand that stands for the residual stream."""

    def sample(name, *shape, small=True, **options):
        return Sample(name, partial(make, *shape, **options), TOLERANCES[BF16], small)

    everything = {"bias": (1, FP32), "weight": (1, FP32), "rows": {"gate": None, residual: None}}
    return [
        sample("no_weight", weight=None),
        sample("bias_only", weight=None, bias=(1, None)),
        sample("offset", weight=(1, FP32), weight_offset=1.0, eps=0.1),
        sample("per_head", weight=(2, FP32), bias=(2, None)),
        sample(
            "per_head_weight_shared_bias",
            (700, 5, 65),
            weight=(2, FP16),
            bias=(1, None),
            small=False,
        ),
        sample("silu_gate", rows={"gate": None}, bias=(1, None)),
        sample("sigmoid_gate", rows={"gate": FP32}, gate_activation="sigmoid"),
        sample("residual_3584", (7, 3584), rows={residual: None}),
        sample("fp32_residual", rows={residual: FP32}),
        *(
            sample(f"everything_{n}", (3, n), **everything, small=n < 1000)
            for n in (769, 65536, 300001)
        ),
        *(
            Sample(
                f"huge_mean_{n}",
                changed(partial(make, (5, n), FP32), x=lambda x: 4 * x - 3e7),
                1e-5,
                small=n < 1000,
            )
            for n in (24, 769, 40001, 300000)
        ),
        Sample("large_mean", changed(partial(make, (3, 769), FP32), x=lambda x: x + 1000), 2e-4),
        # Row groups that share a warp, a cluster and several passes each sum such a row again.
        *(
            Sample(
                f"some_large_means_{n}",
                changed(
                    partial(make, (m, n), FP32),
                    x=lambda x: x + 1000 * (torch.arange(len(x)) % 3 == 1)[:, None],
                ),
                2e-4,
                small=False,
            )
            for m, n in ((20000, 32), (3, 40001), (2, 300000))
        ),
        Sample(
            "bf16_large_mean",
            changed(partial(make, (300, 2048)), x=lambda x: x + 200),
            TOLERANCES[BF16],
            small=False,
        ),
        sample(
            "many_gated_heads", (3000, 3, 128), weight=(2, None), rows={"gate": None}, small=False
        ),
        Sample(
            "zero_rows",
            changed(make, x=lambda x: x * (torch.arange(3) > 0)[:, None]),
            TOLERANCES[BF16],
        ),
    ]


NORM_MISTAKES = [
    Mistake(
        "weight_size",
        changed(norm_inputs, weight=lambda w: w[1:]),
        r"weight: expected shape \[N\] = \[96\], got \[95\]",
    ),
    Mistake(
        "bias_heads",
        changed(norm_inputs, bias=torch.zeros(2, 96)),
        r"bias: expected shape \[H, N\] = \[3, 96\]",
    ),
    Mistake(
        "residual_shape", changed(norm_inputs, residual=torch.zeros(96)), "residual: expected shape"
    ),
    Mistake(
        "gate_dtype", changed(norm_inputs, gate=torch.zeros(4, 3, 96).int()), "gate: expected dtype"
    ),
    Mistake(
        "activation",
        partial(norm_inputs, gate_activation="relu"),
        "gate_activation: expected one of silu, sigmoid",
    ),
    Mistake(
        "negative_eps",
        partial(norm_inputs, eps=-1.0),
        "eps: expected a finite number of at least 0",
    ),
    Mistake("eps_past_float32", partial(norm_inputs, eps=1e39), "eps: expected a finite number"),
    Mistake(
        "offset_alone",
        partial(norm_inputs, weight=None, weight_offset=1.0),
        "weight_offset: expected 0 with no weight",
    ),
    Mistake(
        "out_dtype", partial(norm_inputs, out_dtype="int32"), "out_dtype: expected bfloat16 or"
    ),
    Mistake(
        "residual_dtype_alone",
        partial(norm_inputs, residual_dtype="float32"),
        "residual_dtype: expected none",
    ),
]


def norm_records(operator, centred):
    forward = [
        *shape_samples(norm_inputs),
        *option_samples(norm_inputs, "residual"),
        Sample(
            "dtypes",
            partial(
                norm_inputs, rows={"residual": None}, out_dtype="float32", residual_dtype="float32"
            ),
            2e-6,
        ),
    ]
    backward = [
        # In narrower rows the gradient is almost all cancellation.
        *shape_samples(norm_backward_inputs, narrowest=7),
        *option_samples(norm_backward_inputs, "grad_residual_out"),
        Sample(
            "dtypes",
            partial(
                norm_backward_inputs, (4, 96), FP32, x_dtype="bfloat16", residual_dtype="float32"
            ),
            2**-8,
        ),
    ]
    return [
        Record(
            "rowwise", operator, partial(norm_reference, centred=centred), forward, NORM_MISTAKES
        ),
        Record(
            "rowwise",
            operator.gradient.operators[0],
            partial(norm_backward_reference, centred=centred),
            backward,
            [],
        ),
    ]


RECORDS = [
    SOFTMAX,
    SOFTMAX_BACKWARD,
    *norm_records(norm.RMS_NORM, False),
    *norm_records(norm.LAYER_NORM, True),
]
