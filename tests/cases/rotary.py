"""Rotary position embedding."""

from functools import partial

import torch

from cases.record import Mistake, Record, Sample, changed, misaligned, transposed
from merganser.ops.rotary import ROTARY_EMBEDDING


def reference(x, cos, sin, positions=None, interleaved=False, offset=0, inverse=False):
    """Each pair is a complex number."""
    turn = torch.complex(cos.double(), sin.double())
    turn = (turn if positions is None else turn[positions.long()])[..., None, :]
    order = torch.arange(2 * cos.shape[-1])
    first, second = offset + (order.view(-1, 2).T if interleaved else order.view(2, -1))
    x = x.double()
    turned = torch.complex(x[..., first], x[..., second]) * (turn.conj() if inverse else turn)
    return (x.index_copy(-1, first, turned.real).index_copy(-1, second, turned.imag),)


def inputs(
    shape=(2, 9, 3, 32), dtype=torch.bfloat16, rotated=None, rows=None, table_dtype=torch.float32
):
    """With `rows`, the tables have so many, and there are positions."""
    generator = torch.Generator().manual_seed(0)
    angles = 7 * torch.rand(rows or shape[1], (rotated or shape[3]) // 2, generator=generator)
    x = torch.randn(shape, generator=generator).to(dtype)
    positions = {"positions": torch.randint(rows, shape[:2], generator=generator)} if rows else {}
    return {
        "x": x,
        "cos": angles.cos().to(table_dtype),
        "sin": angles.sin().to(table_dtype),
    } | positions


def for_each_batch(table):
    return torch.stack([table, table.flip(0)])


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
    Sample(
        "positions", partial(inputs, (2, 6, 4, 32), rows=20, table_dtype=torch.bfloat16), ROUNDING
    ),
    Sample(
        "shared_positions",
        changed(partial(inputs, dtype=torch.float32, rows=5), positions=lambda x: x[0].int()),
        1e-6,
    ),
    Sample("batched_tables", changed(inputs, cos=for_each_batch, sin=for_each_batch), ROUNDING),
    Sample("one_angle", changed(inputs, cos=lambda x: x[0], sin=lambda x: x[0]), ROUNDING),
    *(
        Sample(
            f"{rotated}_from_{offset}{'_interleaved' * interleaved}",
            changed(
                partial(inputs, (2, 9, 3, 96), torch.float16, rotated, 20, torch.float16),
                offset=offset,
                interleaved=interleaved,
            ),
            2**-11,
            small=interleaved == (rotated == 48),
        ).outside("sm80", when=rotated == 6)
        for rotated, offset in ((32, 0), (48, 8), (64, 32), (96, 0), (6, 3))
        for interleaved in (False, True)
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
    Mistake("wide_table", partial(inputs, rotated=34), "cos: .* at most the head size, 32"),
    Mistake(
        "offset", changed(partial(inputs, rotated=16), offset=17), "offset: .* 0 to D - R = 16"
    ),
    Mistake(
        "positions",
        changed(partial(inputs, rows=5), positions=torch.t),
        "positions: expected shape",
    ),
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
