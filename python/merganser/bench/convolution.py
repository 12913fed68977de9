"""The convolution's cases: <batch>x<tokens>x<channels> or varlen_<channels>.

All have four taps, a bias and SiLU, in bfloat16.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload
from merganser.ops.convolution import CAUSAL_CONV1D
from merganser.torch._frontend import FRONTEND

_TAPS = 4
_TOLERANCE = 2**-8
_PACKED_LENGTHS = (1300, 547, 2048, 963, 271, 3063)
_SHAPE = re.compile(r"(?:([1-9]\d*)x([1-9]\d*)x|varlen_)([1-9]\d*)")


@dataclass(frozen=True)
class _Shape:
    batch: int
    lengths: tuple[int, ...]
    """Of the sequences in each row of the batch."""
    channels: int


class _Inputs:
    def __init__(self, shape: _Shape, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        self.normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
        self.lengths = shape.lengths
        self.x = self.normal(shape.batch, sum(shape.lengths), shape.channels)
        self.weight, self.bias = self.normal(shape.channels, _TAPS), self.normal(shape.channels)
        self.tensors = self.x, self.weight, self.bias
        self.nbytes = sum(x.nbytes for x in self.tensors)
        boundaries = torch.tensor([0, *accumulate(shape.lengths)], device=device)
        self.cu_seqlens = boundaries if len(shape.lengths) > 1 else None


def _plain(
    lengths: tuple[int, ...], x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    def convolve(sequence: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(sequence, (0, 0, _TAPS - 1, 0))
        length = sequence.shape[1]
        return sum((weight[:, w] * padded[:, w : w + length] for w in range(_TAPS)), bias)

    return torch.nn.functional.silu(torch.cat([convolve(s) for s in x.split(list(lengths), 1)], 1))


def _forward(inputs: _Inputs, implementation: str | None) -> Workload:
    run = partial(
        mg.causal_conv1d,
        *inputs.tensors,
        activation="silu",
        cu_seqlens=inputs.cu_seqlens,
        implementation=implementation,
    )
    return Workload(
        ours=lambda: run()[:1],
        peers={},
        expected=(_plain(inputs.lengths, *(x.float() for x in inputs.tensors)),),
        tolerance=_TOLERANCE,
        least_bytes=inputs.nbytes + inputs.x.nbytes,
    )


def _backward(inputs: _Inputs, implementation: str | None) -> Workload:
    """The backward pass alone."""
    leaves = [x.float().requires_grad_() for x in inputs.tensors]
    with torch.enable_grad():
        out = _plain(inputs.lengths, *leaves)
    grad_out = inputs.normal(out.shape)
    upstream = {"out": grad_out, "final_state": None}
    saved = dict(
        zip(("x", "weight", "bias"), inputs.tensors, strict=True),
        initial_state=None,
        cu_seqlens=inputs.cu_seqlens,
        activation="silu",
        implementation=implementation,
    )
    gradient = CAUSAL_CONV1D.gradient
    assert gradient
    return Workload(
        ours=lambda: tuple(gradient.backward(FRONTEND, saved, upstream).values()),
        peers={},
        expected=torch.autograd.grad(out, leaves, grad_out.float()),
        tolerance=_TOLERANCE,
        least_bytes=2 * inputs.nbytes + grad_out.nbytes,
    )


def _prefill(inputs: _Inputs, implementation: str | None) -> Workload:
    """The sequences take the pool's slots in reverse."""
    batch, _, channels = inputs.x.shape
    before = inputs.normal(batch * len(inputs.lengths), _TAPS - 1, channels)
    pool = before.clone()
    indices = torch.arange(len(pool), device=pool.device).flip(0)
    sequences = [x for row in inputs.x for x in row.split(list(inputs.lengths))]
    wholes = [torch.cat(parts).float() for parts in zip(before[indices], sequences, strict=True)]
    filters = inputs.weight.float(), inputs.bias.float()
    out = torch.cat([_plain((len(x),), x[None], *filters)[0, _TAPS - 1 :] for x in wholes])
    run = partial(
        mg.causal_conv1d_prefill,
        *inputs.tensors,
        pool,
        activation="silu",
        cu_seqlens=inputs.cu_seqlens,
        state_indices=indices,
        implementation=implementation,
    )
    return Workload(
        ours=lambda: (run(), pool),
        peers={},
        expected=(out.view_as(inputs.x), torch.stack([x[1 - _TAPS :] for x in wholes])[indices]),
        tolerance=_TOLERANCE,
        least_bytes=inputs.nbytes + inputs.x.nbytes + 2 * pool.nbytes,
        restore=lambda: pool.copy_(before),
    )


def _decode(inputs: _Inputs, implementation: str | None) -> Workload:
    """The rows take the pool's slots in reverse."""
    batch, _, channels = inputs.x.shape
    before = inputs.normal(batch, _TAPS - 1, channels)
    pool = before.clone()
    indices = torch.arange(batch, device=pool.device).flip(0)
    whole = torch.cat([before[indices], inputs.x], 1).float()
    out = _plain((whole.shape[1],), whole, inputs.weight.float(), inputs.bias.float())

    def run() -> Outputs:
        result = mg.causal_conv1d_decode(
            *inputs.tensors,
            pool,
            activation="silu",
            state_indices=indices,
            implementation=implementation,
        )
        assert isinstance(result, torch.Tensor)
        return result, pool

    return Workload(
        ours=run,
        peers={},
        expected=(out[:, _TAPS - 1 :], whole[indices, 1 - _TAPS :]),
        tolerance=_TOLERANCE,
        least_bytes=inputs.nbytes + inputs.x.nbytes + 2 * pool.nbytes,
        restore=lambda: pool.copy_(before),
    )


def _family(
    name: str, shapes: tuple[str, ...], make: Callable[[_Inputs, str | None], Workload]
) -> Family:
    def parse(text: str) -> Callable[[torch.device, str | None], Workload]:
        match = _SHAPE.fullmatch(text)
        if match is None:
            raise ValueError("expected <batch>x<tokens>x<channels> or varlen_<channels>")
        lengths = (int(match[2]),) if match[2] else _PACKED_LENGTHS
        shape = _Shape(int(match[1] or 1), lengths, int(match[3]))
        return lambda device, implementation: make(_Inputs(shape, device), implementation)

    return Family(name, standard_shapes=shapes, cpu_shapes=("4x64x1024",), parse=parse)


_PREFILL_SHAPES = ("1x8192x12288", "4x4096x4096", "varlen_12288")
FOLDER = "delta"
FAMILIES = [
    _family("conv_fwd", _PREFILL_SHAPES, _forward),
    _family("conv_bwd", _PREFILL_SHAPES, _backward),
    _family("conv_prefill", ("varlen_12288", "64x32x12288"), _prefill),
    _family("conv_decode", ("1x1x12288", "256x1x12288", "64x4x12288"), _decode),
]
