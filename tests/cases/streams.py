"""Hyper-connections and attention residuals."""

from functools import partial

import torch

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
from merganser.ops import streams as operators

TOLERANCES = {BF16: 2**-8, FP16: 2**-11, FP32: 1e-5}


def inverse_rms(x, eps):
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def read_reference(streams, weight, scale, bias, eps=1e-6, iterations=20, norm_eps=None):
    streams, flat = streams.double(), streams.double().flatten(-2)
    factor = inverse_rms(flat, eps if norm_eps is None else norm_eps)
    products = flat @ weight.double().T * factor
    logits = products * scale.double().repeat_interleave(torch.tensor([4, 4, 16])) + bias.double()
    pre, post, mix = logits.split([4, 4, 16], -1)
    mix = mix.unflatten(-1, (4, 4)).softmax(-1) + eps
    for axis in ([-2, -1] * iterations)[:-1]:
        mix = mix / (mix.sum(axis, keepdim=True) + eps)
    x = torch.einsum("...j,...jd->...d", pre.sigmoid() + eps, streams)
    return x, 2 * post.sigmoid(), mix, torch.cat([products, factor], -1)


def read_inputs(tokens=(2, 6), columns=40, dtype=FP32, **options):
    return {
        "streams": 3 * normal((*tokens, 4, columns), dtype, 0),
        "weight": normal((24, 4 * columns), FP32, 1) / (4 * columns) ** 0.5,
        "scale": torch.tensor([0.8, -1.1, 1.7]),
        "bias": normal((24,), FP32, 2),
        **options,
    }


def write_reference(streams, y, post, mix):
    mixed = mix.double().mT @ streams.double()
    return (post.double()[..., None] * y.double()[..., None, :] + mixed,)


def write_inputs(tokens=(2, 6), columns=40, dtype=FP32):
    return {
        "streams": normal((*tokens, 4, columns), dtype, 0),
        "y": normal((*tokens, columns), dtype, 1),
        "post": normal((*tokens, 4), FP32, 2),
        "mix": normal((*tokens, 4, 4), FP32, 3),
    }


def residual_reference(sources, weight, eps=1e-6):
    sources = sources.double()
    shares = ((sources * inverse_rms(sources, eps)) @ weight.double()).softmax(-1)
    return (torch.einsum("...s,...sd->...d", shares, sources),)


def residual_inputs(tokens=(2, 6), columns=40, dtype=FP32, count=5, sharpness=2, **options):
    sizes = torch.linspace(0.5, 3, count)[:, None]
    return {
        "sources": (normal((*tokens, count, columns), FP32, 0) * sizes).to(dtype),
        "weight": (normal((columns,), FP32, 1) * sharpness / columns**0.5).to(dtype),
        **options,
    }


def sampler(make):
    def sample(name, tokens=(3,), columns=72, dtype=BF16, small=True, changes=None, **options):
        made = changed(partial(make, tokens, columns, dtype, **options), **changes or {})
        return Sample(name, made, TOLERANCES[dtype], small)

    return sample


def common_samples(sample, first):
    return [
        sample("plain", (2, 6), 40, FP32),
        sample("one_token", (), 1032, FP16),
        sample("odd", (5,), 131),
        sample("no_tokens", (0,)),
        sample("streams_first", changes={first: transposed(0, 1)}),
        sample("misaligned", changes={first: misaligned}, small=False),
        sample("one_column", (9,), 1, small=False),
        sample("wide", (2,), 7168, small=False),
        sample("many_tokens", (3301,), 24, small=False),
    ]


_read, _write, _residual = map(sampler, (read_inputs, write_inputs, residual_inputs))

READ = Record(
    "rowwise",
    operators.HYPER_CONNECTION_READ,
    read_reference,
    [
        *common_samples(_read, "streams"),
        _read("options", dtype=FP32, eps=0.01, norm_eps=2.0, iterations=2),
        _read("one_iteration", iterations=1, small=False),
        _read("most_iterations", iterations=128, small=False),
        # On Hopper: clusters of 2, 4 and 16, with idle lanes and blocks, and several tiles each.
        _read("cluster", (70,), 136),
        *(
            _read(f"{tokens}x{columns}", (tokens,), columns, small=False)
            for tokens, columns in ((63, 520), (64, 520), (30001, 8), (75, 2056), (260, 4096))
        ),
        *(_read(f"65x{columns}", (65,), columns, small=False) for columns in (7168, 8192, 8200)),
    ],
    [
        Mistake("three", changed(read_inputs, streams=lambda x: x[:, :, :3]), "streams: expected"),
        Mistake("weight", changed(read_inputs, weight=torch.t), r"weight: expected shape \[24, 4"),
        Mistake("narrow", changed(read_inputs, weight=torch.Tensor.half), "weight: .* float32"),
        Mistake("scale", changed(read_inputs, scale=lambda x: x[:1]), r"scale: expected shape"),
        Mistake("iterations", partial(read_inputs, iterations=0), "iterations: expected a number"),
        Mistake("eps", partial(read_inputs, eps=-1.0), "eps: expected a finite number"),
    ],
    results=3,
)

WRITE = Record(
    "rowwise",
    operators.HYPER_CONNECTION_WRITE,
    write_reference,
    common_samples(_write, "streams"),
    [
        Mistake("y", changed(write_inputs, y=lambda x: x[0]), "y: expected shape"),
        Mistake("mix", changed(write_inputs, mix=torch.Tensor.half), "mix: .* float32"),
    ],
)

RESIDUAL = Record(
    "rowwise",
    operators.ATTENTION_RESIDUAL,
    residual_reference,
    [
        *(each for each in common_samples(_residual, "sources") if each.name != "one_column"),
        _residual("float32_weight", count=9, changes={"weight": torch.Tensor.float}),
        _residual("peaked", (40,), 520, count=4, sharpness=20),
        _residual("several_to_a_block", (700,), 4104, count=3, small=False),
        *(_residual(f"{n}_sources", count=n, small=False) for n in (1, 2, 33, 256)),
        _residual("widest", (140,), 8192, count=2, small=False),
        _residual("too_wide", (1,), 8200, small=False).outside(*EVERY_GPU),
        _residual("too_many", count=257, small=False).outside(*EVERY_GPU),
    ],
    [
        Mistake("none", partial(residual_inputs, count=0), r"sources: expected shape \[\.\.\., S"),
        Mistake("weight", changed(residual_inputs, weight=lambda x: x[1:]), "weight: expected"),
    ],
)

RECORDS = [
    READ,
    backward_record(
        READ, ("streams", "weight", "scale", "bias"), ("x", "post", "mix"), kept=("statistics",)
    ),
    WRITE,
    backward_record(WRITE, ("streams", "y", "post", "mix"), ("out",)),
    RESIDUAL,
    backward_record(RESIDUAL, ("sources", "weight"), ("x",)),
]
