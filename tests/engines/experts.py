"""A layer of experts for any engine, and stand-ins for the compiled steps between its products.

Each stand-in is one launch. The sort of the slots is done once, and so is never timed."""

from functools import cache
from itertools import cycle
from types import SimpleNamespace

import torch

import merganser.torch as mg
from cases.moe import moe_reference, moe_scaled_reference
from engines.scenario import Scenario, normal_on

WIDTH, TOP_K, ROUTINGS = 128, 10, 20


class Layer(SimpleNamespace):
    def __init__(self, sizes, device, float8=False, biases=False, top_k=TOP_K):
        normal, count, hidden = normal_on(device, device), sizes.experts, sizes.hidden
        self.x = normal(sizes.rows, hidden, dtype=sizes.dtype)
        self.scales, self.biases, self.matrices = [None, None], [None, None], []
        for i, (n, k) in enumerate([(2 * WIDTH, hidden), (hidden, WIDTH)]):
            matrix = normal(count, n, k, dtype=sizes.dtype) * 3 * k**-0.5  # Some gates are clamped.
            if float8:
                matrix, self.scales[i] = mg.quantize_fp8(matrix, granularity="block")
            if biases:
                self.biases[i] = normal(count, n, dtype=sizes.dtype)
            self.matrices.append(matrix)
        weights, ids = normal(ROUTINGS, sizes.rows, count).topk(top_k)
        self.routings = cycle(zip(weights.softmax(-1), ids.int(), strict=True))
        self.advance()

    def advance(self):
        self.weights, self.ids = next(self.routings)

    def reference(self, **changes):
        call = {"x": self.x, "expert_ids": self.ids, "weights": self.weights}
        for suffix, pair in (("", self.matrices), ("_bias", self.biases), ("_scale", self.scales)):
            call |= {f"gate_up{suffix}": pair[0], f"down{suffix}": pair[1]}
        call = {name: x.cpu() if torch.is_tensor(x) else x for name, x in (call | changes).items()}
        return (moe_reference if self.scales[0] is None else moe_scaled_reference)(**call)[0]

    def scenario(self, ours, theirs, expected):
        """Float8's tolerance is that of its record."""
        tolerance = 0.01 if self.scales[0] is None else 5 * 2**-8
        return Scenario(ours, theirs, lambda: [expected()], [], tolerance, self.advance)


def aligned(ids, block, count, *_, **__):
    """Each expert's slots, padded to whole blocks; each block's expert; and their rows in all."""
    return _aligned(ids, block, count)


@cache  # A tensor's hash is its identity.
def _aligned(ids, block, count):
    experts, slots = ids.flatten().long().sort(stable=True)
    sizes = experts.bincount(minlength=count)
    padded = -(-sizes // block) * block
    shifts = padded.cumsum(0) - padded - (sizes.cumsum(0) - sizes)
    most = min(len(slots) * block, len(slots) + count * (block - 1))
    rows = slots.new_full((most,), len(slots))
    rows[torch.arange(len(slots), device=ids.device) + shifts[experts]] = slots
    blocks = slots.new_full((-(-most // block),), -1)
    owners = torch.repeat_interleave(padded // block)
    blocks[: len(owners)] = owners
    return rows.int(), blocks.int(), padded.sum()[None].int()


@cache
def _gate_kernel():
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(out, z, rows, width: tl.constexpr):
        row = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
        column = tl.arange(0, width)[None, :]
        gate = tl.load(z + row * 2 * width + column, row < rows).to(tl.float32)
        up = tl.load(z + (row * 2 + 1) * width + column, row < rows).to(tl.float32)
        tl.store(out + row * width + column, gate / (1 + tl.exp(-gate)) * up, row < rows)

    return kernel


def silu_and_mul(out, z):
    _gate_kernel()[(-(-len(z) // 8),)](out, z, len(z), out.shape[1])


def silu_and_quantize(z, **_):
    return mg.gated_activation(*z.chunk(2, -1), quantize="group")


def quantize(x, *_, **__):
    return mg.quantize_fp8(x, granularity="group")


def add_slots(slots, out, factor=1):
    assert factor == 1
    torch.sum(slots, 1, out=out)
