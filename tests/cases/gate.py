"""The gate by itself, and the gate and the norm with a quantised result."""

from functools import partial

import torch
from torch.nn import functional

from cases.fp8 import quantizer_reference
from cases.record import (
    EVERY_GPU,
    Mistake,
    Record,
    Sample,
    backward_record,
    changed,
    misaligned,
    transposed,
)
from cases.rowwise import BF16, FP16, FP32, normal
from merganser.ops import gate, norm

# A GPU's tanh is good to about 1e-5.
TOLERANCES = {BF16: 2**-8, FP16: 2**-11, FP32: 1e-4}
FUNCTIONS = {
    "identity": lambda g, u: g * u,
    "relu": lambda g, u: g.relu() * u,
    "relu_sq": lambda g, u: g.relu().square() * u,
    "gelu": lambda g, u: functional.gelu(g) * u,
    "gelu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "quick_gelu": lambda g, u: g * (1.702 * g).sigmoid() * u,
    "silu": lambda g, u: functional.silu(g) * u,
    "sigmoid": lambda g, u: g.sigmoid() * u,
    "tanh": lambda g, u: g.tanh() * u,
    "swiglu_oai": lambda g, u: g * (1.702 * g).sigmoid() * (u + 1),
    "situ": lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
}


def reference(gate, up, activation="silu", gate_limit=None):
    limit = gate_limit or (7 if activation == "swiglu_oai" else torch.inf)
    g, u = gate.double().clamp(max=limit), up.double().clamp(-limit, limit)
    return (FUNCTIONS[activation](g, u),)


def inputs(shape=(2, 6, 200), dtype=BF16, **options):
    return {"gate": 4 * normal(shape, dtype, 0), "up": 4 * normal(shape, dtype, 1), **options}


def in_halves(make):
    given = make()
    halves = torch.cat([given["gate"], given["up"]], -1).chunk(2, -1)
    return given | dict(zip(("gate", "up"), halves, strict=True))


def sample(name, shape=(3, 72), dtype=BF16, small=True, **options):
    return Sample(name, partial(inputs, shape, dtype, **options), TOLERANCES[dtype], small)


GATE = Record(
    "rowwise",
    gate.GATED_ACTIVATION,
    reference,
    [
        sample("plain", (2, 6, 200), FP32),
        *(sample(name, activation=name, small=name == "swiglu_oai") for name in FUNCTIONS),
        sample("limit", (5, 1032), FP16, gate_limit=3.0),
        sample("odd", (131,)),
        sample("no_rows", (0, 64)),
        Sample("halves", partial(in_halves, inputs), TOLERANCES[BF16]),
        Sample("strided", changed(inputs, gate=misaligned, up=transposed(1, 2)), TOLERANCES[BF16]),
        *(
            sample(f"{m}x{n}", (m, n), small=False)
            for m, n in ((4, 0), (9001, 72), (1501, 512), (211, 2880), (41, 14337))
        ),
    ],
    [
        Mistake("shapes", changed(inputs, up=lambda x: x[0]), "up: expected shape"),
        Mistake("dtypes", changed(inputs, up=torch.Tensor.half), "up: expected dtype bfloat16"),
        Mistake("limit", partial(inputs, gate_limit=0.0), "gate_limit: expected a positive"),
        Mistake("scales", partial(inputs, power_of_two_scales=True), "power_of_two_scales: "),
    ],
)


def quantized(out, quantize, power_of_two_scales=False, static_scale=None):
    values, scales = quantizer_reference(out, quantize)
    if static_scale is not None:
        values = (out.double() / static_scale.double()).float().clamp(-448, 448)
        return values.to(torch.float8_e4m3fn).double(), torch.full_like(scales, static_scale.item())
    if not power_of_two_scales:
        return values, scales
    scales = scales.log2().ceil().exp2()
    divisors = scales.repeat_interleave(128, -1) if quantize == "group" else scales
    values = out.double() / divisors[..., : out.shape[-1]]
    return values.float().to(torch.float8_e4m3fn).double(), scales


def quantized_gate_reference(quantize, power_of_two_scales=False, static_scale=None, **arguments):
    out = reference(**arguments)[0].to(arguments["gate"].dtype)
    return quantized(out, quantize, power_of_two_scales, static_scale)


def quantized_samples(make, tolerance):
    """Around the sizes at which a row takes other threads, in turn with each kind of scale."""
    shapes = [(2, 3, 264), (5, 131), (0, 64), (3, 8), (9, 1032), (2, 16392), (1, 14336), (3, 16384)]
    many = [(9001, 72), (4501, 128), (2501, 256), (1201, 512), (201, 7168), (37, 20001)]
    return [
        Sample(
            f"{quantize}_{'x'.join(map(str, shape))}",
            partial(
                make, shape, (BF16, FP16, FP32)[i % 3], quantize=quantize, power_of_two_scales=i % 2
            ),
            tolerance,
            small=i < 6,
        )
        for i, shape in enumerate(shapes + many)
        for quantize in ("row", "group")
    ] + [
        Sample(
            f"static_{'x'.join(map(str, shape))}",
            partial(make, shape, BF16, False, quantize="row", static_scale=torch.tensor([0.011])),
            tolerance,
        )
        for shape in shapes[:2]
    ]


def exact_gate_inputs(shape, dtype, power_of_two_scales, **options):
    """With sixteenths below 8 and a ReLU, the product is exact before it is rounded."""
    given = {n: (x * 16).round().clamp(-127, 127) / 16 for n, x in inputs(shape, dtype).items()}
    return (
        given | options | {"activation": "relu", "power_of_two_scales": bool(power_of_two_scales)}
    )


def norm_inputs(shape, dtype, power_of_two_scales=False, **options):
    given = {"x": normal(shape, dtype, 0), "weight": normal(shape[-1:], dtype, 1)}
    return given | options | {"power_of_two_scales": bool(power_of_two_scales)}


def quantized_norm_reference(
    x, weight, quantize, power_of_two_scales, residual=None, static_scale=None
):
    y = x if residual is None else (x.double() + residual.double()).to(residual.dtype)
    out = functional.rms_norm(y.double(), x.shape[-1:], weight.double(), 1e-6).to(x.dtype)
    return *quantized(out, quantize, power_of_two_scales, static_scale), *(
        [] if residual is None else [y]
    )


# A result that lies at a tie may round the other way, which moves a value by up to an eighth.
_ONE_STEP = 2**-7
_norm = partial(norm_inputs, (5, 520), BF16, quantize="group")

RECORDS = [
    GATE,
    backward_record(GATE, ("gate", "up"), ("out",)),
    Record(
        "rowwise",
        gate.GATED_ACTIVATION_QUANTIZED,
        quantized_gate_reference,
        quantized_samples(exact_gate_inputs, 0),
        [
            Mistake(
                name,
                partial(inputs, quantize=scope, static_scale=scale),
                f"static_scale: {message}",
            )
            for name, scope, scale, message in (
                ("static_groups", "group", torch.ones(1), "expected it only with quantize=row"),
                ("static_scales", "row", torch.ones(2), "expected one element"),
                ("static_dtype", "row", torch.ones(1).half(), "expected dtype float32"),
            )
        ],
    ),
    Record(
        "rowwise",
        norm.RMS_NORM_QUANTIZED,
        quantized_norm_reference,
        [
            *quantized_samples(norm_inputs, _ONE_STEP),
            Sample("residual", changed(_norm, residual=normal((5, 520), FP32, 2)), _ONE_STEP),
            Sample("misaligned", changed(_norm, x=misaligned), _ONE_STEP).outside(
                *EVERY_GPU, copied=True
            ),
        ],
        [],
    ),
]
