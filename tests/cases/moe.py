"""The whole layer of experts."""

from functools import partial

import torch

from cases.fp8 import BLOCK, E4M3, blocks_in, rounded_to
from cases.gemm import LIMITED, activate, stored
from cases.grouped import (
    backward_reference,
    by_group,
    mistakes,
    padded,
    sample,
    unscaled,
    with_scales,
)
from cases.packed import dequantized, random_weight, scale_values
from cases.record import EVERY_GPU, WITH_TMA, Mistake, Record, transposed
from cases.routing import INT32, INT64, apart, draw, named, nan_except, sort_reference
from cases.rowwise import BF16, FP16, FP32, normal
from merganser.ops import experts
from merganser.ops.quantized import operands_of


def moe_reference(
    x,
    gate_up,
    down,
    expert_ids,
    weights,
    activation="silu",
    gate_limit=None,
    gate_up_bias=None,
    down_bias=None,
    gate_layout="concat",
    rounded=lambda x: x,
    shared_weights=None,
    precision=None,
    **_,
):
    """The result, and then what the forward pass saves. `rounded` takes each product's rows."""
    if precision:

        def rounded(rows):
            return rounded_to(precision, rows.to(x.dtype))

    gate_up, down = dequantized(gate_up), dequantized(down)
    if shared_weights is not None:
        last = torch.arange(len(gate_up) - shared_weights.shape[-1], len(gate_up))
        expert_ids = torch.cat([expert_ids, last.expand(shared_weights.shape)], -1)
        weights = torch.cat([weights.double(), shared_weights.double()], -1)
    slots, ids = named(expert_ids, len(gate_up))
    ids, order = ids.sort(stable=True)
    slots = slots[order]
    tokens = slots // expert_ids.shape[-1]
    flat = x.double().reshape(x.shape[:-1].numel(), x.shape[-1])
    z = by_group(rounded(flat[tokens]), gate_up.mT, ids)
    z = z if gate_up_bias is None else z + gate_up_bias.double()[ids]
    y = by_group(rounded(activate(z, activation, gate_layout, gate_limit)), down.mT, ids)
    y = y if down_bias is None else y + down_bias.double()[ids]
    out = torch.zeros_like(flat).index_add(0, tokens, y * weights.double().flatten()[slots, None])
    return out.view(x.shape), padded(z, expert_ids.numel())


def moe_scaled_reference(x, gate_up, down, gate_up_scale, down_scale, **options):
    def through_float8(rows):
        groups = torch.nn.functional.pad(rows.to(x.dtype).float(), (0, -rows.shape[1] % BLOCK))
        groups = groups.unflatten(1, (-1, BLOCK))
        scales = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=2**-126)
        return ((groups / scales).to(E4M3).double() * scales).flatten(1)[:, : rows.shape[1]]

    def matrix(values, scales):
        scales = scale_values(scales).reshape((*scales.shape, 1, 1, 1)[:3])
        by_blocks = scales.shape[1:] == tuple(map(blocks_in, values.shape[1:]))
        return unscaled(values, scales) if by_blocks else values.double() * scales

    matrices = matrix(gate_up, gate_up_scale), matrix(down, down_scale)
    return moe_reference(x, *matrices, rounded=through_float8, **options)[:1]


def moe_inputs(slots=(13, 3), count=6, d=40, i=24, dtype=BF16, *, weights=FP32, **options):
    """Dropped slots have NaN for a weight, and tokens with no other slot are NaN. `biases` has
    their dtypes, and `packed` the arguments of `random_weight` for each weight that is so."""
    shapes = {"gate_up": (count, 2 * i, d), "down": (count, d, i)}
    for name, of_bias in zip(shapes, options.pop("biases", ()), strict=False):
        options[f"{name}_bias"] = normal(shapes[name][:2], of_bias, 6)
    for name, kind in options.pop("packed", {}).items():
        options[name] = random_weight(shapes[name], *kind)
    ids = draw(slots, count, options.pop("index_dtype", INT32), options.pop("choices", None))
    tokens = sort_reference(ids, count)[0]
    x = nan_except(normal((ids.shape[:-1].numel(), d), dtype, 0), tokens[tokens >= 0])
    if shared := options.pop("shared", 0):
        x = normal(x.shape, dtype, 0)
        options["shared_weights"] = normal((*slots[:-1], shared), BF16, 5)
    factors = nan_except(normal((ids.numel(), 1), weights, 3), named(ids, count)[0])
    return {
        "x": x.view(*slots[:-1], d),
        "gate_up": normal((count, 2 * i, d), dtype, 1) / max(d, 1) ** 0.5,
        "down": normal((count, d, i), dtype, 2) / max(i, 1) ** 0.5,
        "expert_ids": ids,
        "weights": factors.view(slots),
    } | options


def moe_scaled_inputs(slots=(13, 3), count=6, d=272, i=128, **options):
    """`per` gives a weight's shape of scales in place of blocks."""
    per, as_exponents = options.pop("per", None), options.pop("exponents", False)
    arguments = moe_inputs(slots, count, d, i, **options)
    for seed, name in enumerate(("gate_up", "down")):
        arguments[name], scales = with_scales(arguments[name], 4 + seed)
        if per:
            scales = normal(per(*arguments[name].shape[:2]), FP32, 4 + seed).div(2).exp() / 8
        arguments[f"{name}_scale"] = (
            (scales.log2().round() + 127).byte() if as_exponents else scales
        )
    return arguments


def moe_backward_inputs(*shape, wanted=None, **options):
    arguments = moe_inputs(*shape, **options)
    (out, z), dtype = moe_reference(**arguments), arguments["x"].dtype
    z = stored(z, dtype, options.get("activation"), options.get("gate_limit"))
    upstream = {"grad_out": normal(out.shape, dtype, 4), "pre_activation": z}
    return upstream | arguments | {"wanted": wanted}


def routed_samples(one):
    """What every layer must handle, of routings."""
    return [
        one("default"),
        one("batch_axes", (2, 5, 4), changes={"x": apart(8)}),
        one("one_token", (8,), 16),
        one("one_slot_each", (20, 1)),
        one("one_expert", (70, 4), choices=(3,)),
        one("padded", choices=(0, 5, -6, -(2**31))),
        one("limited", **LIMITED),
        one("all_dropped", choices=(-1,)),
        one("shared", (2, 7, 2), shared=2, choices=(0, 1, 3, -1)),
        one("shared_one_token", (8,), 16, shared=6),
        one("only_shared", (5, 0), shared=1),
        one("several_tiles", (400, 4), 5, 272, 384, small=False),
        one("no_tokens", (0, 4)),
        one("no_slots", (3, 0)),
        one("no_experts", count=0),
        one("no_width", i=0),
        one("no_columns", d=0),
    ]


GPT_OSS = {"activation": "swiglu_oai", "gate_layout": "interleaved", "biases": (BF16, BF16)}
MXFP4 = dict.fromkeys(("gate_up", "down"), ("mxfp4",))


def packed_samples(make):
    # A GPU also rounds each scale and each weight.
    one = partial(sample, make, 3, slots=(13, 3), d=64, i=32)
    large = partial(one, small=False)
    mixed = {"gate_up": ("int4", 32, FP16, True), "down": ("fp8", None, FP32)}
    return [
        one("packed_gpt_oss", packed=MXFP4, **GPT_OSS),
        one("packed_mixed", packed=mixed, dtype=FP16, i=48),
        one("packed_gate_up", packed={"gate_up": ("nvfp4",)}, d=48, biases=(FP32,)),
        one("packed_down", packed={"down": ("int8", 32, torch.uint8)}, **LIMITED),
        one("packed_one_token", packed=MXFP4, slots=(4,)),
        one("packed_all_dropped", packed=MXFP4, choices=(-1,)),
        large("packed_several_tiles", packed=MXFP4, slots=(200, 4), d=288, i=352, **GPT_OSS),
    ]


def moe_samples(make):
    one = partial(sample, make, 2)
    return [
        *routed_samples(one),
        one("float16_int64", dtype=FP16, index_dtype=INT64, weights=FP16, activation="gelu"),
        one("float32_odd", d=131, i=33, dtype=FP32).outside(*EVERY_GPU),
        one("odd", d=131, i=133).outside(*WITH_TMA),
        one("swiglu_oai", activation="swiglu_oai"),
        one("situ", i=264, activation="situ"),
        one("strided", changes={"gate_up": transposed(1, 2), "down": transposed(0, 2)}).outside(
            *WITH_TMA
        ),
        one("many_experts", (300, 10), 512, 16, 8, small=False),
        one("fitted_tiles", (2000, 8), 280, 136, 72, small=False),
        one("over_1024_experts", (300, 8), 1100, 8, 8, small=False),
        one("gpt_oss", **GPT_OSS),
        one("float32_biases", biases=(FP32, FP32), index_dtype=INT64, weights=BF16),
        one("biases_odd", d=35, i=21, biases=(FP32, FP16)).outside(*WITH_TMA),
        one("shared_biases", (600, 2), shared=1, **GPT_OSS),
        one("biases_no_tokens", (0, 4), **GPT_OSS),
        one("gpt_oss_eighth", (70, 4), 3, 136, 360, small=False, **GPT_OSS),
        *packed_samples(make),
    ]


def forward_samples():
    int4 = {"gate_up": ("int4", 128, BF16, True), "down": ("int4", None, FP32)}
    # The tolerance is that of moe_scaled_samples, and for its reason.
    float8 = partial(sample, moe_inputs, 5, d=256, i=128, packed=int4, precision="fp8")
    tilings = {"tiling": "64x128", "down_tiling": "128x256"}
    return [
        float8("float8", (60, 3), 4, choices=(0, 1, 3, -1), **GPT_OSS),
        float8("float8_few_tokens", (3, 2)),
        sample(moe_inputs, 2, "tiled", changes=tilings).outside("sm80", "cpu"),
    ]


def moe_scaled_samples():
    # A sum that is off by one rounding takes some of the hidden layer to the next float8, which is
    # 16 times as far. test_experts.py also compares the layer with its parts, bit for bit.
    one = partial(sample, moe_scaled_inputs, 5)
    return [
        *routed_samples(one),
        one("situ_int64", activation="situ", index_dtype=INT64),
        one("gpt_oss", i=144, **GPT_OSS),
        one("exponents", exponents=True),
        one("per_channel", i=48, per=lambda e, n: (e, n, 1), biases=(FP32, FP32)),
        one("per_channel_exponents", i=176, per=lambda e, n: (e, n), exponents=True),
        one("per_channel_eighth", i=360, per=lambda e, n: (e, n), **GPT_OSS).outside("sm90"),
        one("per_expert", i=48, per=lambda e, n: (e,)),
        one("per_tensor", i=64, per=lambda e, n: ()),
    ]


def with_flat_weights(arguments):
    return (
        arguments
        | operands_of(arguments["gate_up"], "gate_up")
        | operands_of(arguments["down"], "down")
    )


MOE_INPUTS = ("x", "gate_up", "down", "weights")
MOE_BIASES = ("gate_up_bias", "down_bias")
MOE = Record(
    "moe",
    experts.MOE,
    moe_reference,
    [*moe_samples(moe_inputs), *forward_samples()],
    [
        *mistakes(
            moe_inputs,
            ("x", lambda x: x[1:], "shape .*13, 40"),
            ("gate_up", lambda x: x[0], r"shape \[E, 2I, D\]"),
            ("gate_up", lambda x: x[:, 1:], "as many gates as ups"),
            ("down", lambda x: x.mT, r"shape \[E, D, I\]"),
            ("down", torch.Tensor.float, "dtype bfloat16"),
            ("expert_ids", torch.Tensor.float, "dtype int32"),
            ("weights", torch.t, "shape"),
            ("gate_limit", -1, "a positive number"),
            ("gate_up_bias", torch.zeros(6, 24), r"shape \[E, 2I\] = \[6, 48\]"),
            ("down_bias", torch.zeros(40), r"shape \[E, D\]"),
            ("gate_layout", "stacked", "one of concat"),
            ("shared_weights", torch.ones(12, 1), r"shape \[..., S\] = \[13, 1\]"),
            ("shared_weights", torch.ones(13, 7), "at most E = 6 shared experts"),
            ("down_tiling", "large", "a form such as 128x256"),
            ("down", random_weight((6, 40, 25), "int8"), r"shape \[E, D, I\] = \[6, 40, 24\]"),
        ),
        Mistake("experts", partial(moe_inputs, count=4097, i=1), "gate_up: expected at most 4096"),
    ],
    results=1,
    lowered=with_flat_weights,
)
MOE_BACKWARD = Record(
    "moe",
    experts.MOE_BACKWARD,
    backward_reference(moe_reference, (*MOE_INPUTS, *MOE_BIASES, "shared_weights")),
    [
        *moe_samples(moe_backward_inputs),
        *(sample(moe_backward_inputs, 2, f"only_{name}", wanted=name) for name in MOE_INPUTS),
        *(sample(moe_backward_inputs, 2, f"only_{x}", wanted=x, **GPT_OSS) for x in MOE_BIASES),
        sample(moe_backward_inputs, 2, "only_shared_weights", wanted="shared_weights", shared=2),
    ],
    [],
    lowered=with_flat_weights,
)
MOE_SCALED = Record(
    "moe",
    experts.MOE_SCALED,
    moe_scaled_reference,
    moe_scaled_samples(),
    [
        *mistakes(
            moe_scaled_inputs,
            ("gate_up", torch.Tensor.bfloat16, "dtype float8_e4m3fn"),
            ("down", torch.Tensor.bfloat16, "dtype float8_e4m3fn"),
            ("gate_up_scale", lambda x: x.mT, r"shape \[E, 2I / 128, D / 128\] = \[6, 2, 3\]"),
            ("down_scale", torch.Tensor.half, "dtype float32"),
        ),
        Mistake("narrow", partial(moe_scaled_inputs, i=64), "gate_up: expected a multiple of 128"),
    ],
    exponents=("gate_up_scale", "down_scale"),
)

RECORDS = [MOE, MOE_SCALED, MOE_BACKWARD]
