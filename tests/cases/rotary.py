"""Rotary position embedding."""

from functools import partial

import torch

from cases.record import Mistake, Record, Sample, changed, misaligned, transposed
from merganser.ops.rotary import ROTARY_EMBEDDING


def reference(x, cos, sin, inverse=False):
    """Each pair is a complex number."""
    turn = torch.complex(cos.double(), sin.double())[:, None]
    turned = torch.complex(*x.double().tensor_split(2, -1)) * (turn.conj() if inverse else turn)
    return (torch.cat([turned.real, turned.imag], -1),)


def inputs(shape=(2, 9, 3, 32), dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    angles = 7 * torch.rand(shape[1], shape[3] // 2, generator=generator)
    x = torch.randn(shape, generator=generator).to(dtype)
    return {"x": x, "cos": angles.cos(), "sin": angles.sin()}


ROUNDING = 2**-8
SAMPLES = [
    Sample("bfloat16", inputs, ROUNDING),
    Sample("float16_inverse", changed(partial(inputs, dtype=torch.float16), inverse=True), 2**-11),
    Sample("float32", partial(inputs, dtype=torch.float32), 1e-6),
    Sample("odd_pairs", partial(inputs, (1, 5, 2, 6)), ROUNDING).outside("sm80"),
    Sample("no_tokens", partial(inputs, (2, 0, 3, 32)), ROUNDING),
    Sample("heads_first", changed(inputs, x=transposed(1, 2)), ROUNDING),
    Sample("misaligned", changed(inputs, x=misaligned, sin=transposed(0, 1)), ROUNDING).outside(
        "sm80"
    ),
    # Around a block of 256 threads.
    *(
        Sample(f"{n}_rows", partial(inputs, (1, n, 1, 16)), ROUNDING, False)
        for n in (255, 256, 257)
    ),
    Sample("llama", partial(inputs, (2, 300, 32, 128)), ROUNDING, small=False),
]
MISTAKES = [
    Mistake("matrix", changed(inputs, x=lambda x: x[0, 0]), "x: expected"),
    Mistake("odd_size", partial(inputs, (1, 5, 2, 7)), "x: expected an even head size, got 7"),
    Mistake("short_table", changed(inputs, cos=lambda cos: cos[1:]), "cos: expected shape"),
    Mistake("narrow_table", changed(inputs, sin=torch.Tensor.half), "sin: expected .*float32"),
]
RECORDS = [
    Record(
        "rotary",
        ROTARY_EMBEDDING,
        reference,
        SAMPLES,
        MISTAKES,
        constants=("cos", "sin"),
        linear=True,
    )
]
