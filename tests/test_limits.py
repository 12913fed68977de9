"""PyTorch's front end refuses an oversized call before it allocates for it."""

from functools import partial

import pytest
import torch

import merganser.torch as mg
from cases import attention, kda, public_function, rotary
from cases.record import assert_same_bits, moved
from merganser import masks
from merganser.torch import _launch, _limits
from merganser.torch._frontend import FRONTEND

HUGE = 1 << 42
"""No machine can allocate so many elements, so a late refusal is another error."""


class Expanded:
    """Makes tensors that take no memory."""

    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=torch.bfloat16):
        return torch.zeros((), dtype=dtype, device=self.device).expand(shape)

    def ids(self, *shape):
        return self(*shape, dtype=torch.int32)

    def unmerged(self, *shape):
        """With one more leading axis, which only a copy can merge with the next."""
        pair = torch.zeros(2, *(1,) * len(shape), dtype=torch.bfloat16, device=self.device)
        return pair.expand(2, *shape)


def attend(x, **options):
    return mg.attention(x, x, x, **options)


def delta_rule(x):
    return mg.kda(x, x, x, x, x[..., 0])


def under_autocast(x):
    with torch.autocast(x.device, torch.bfloat16):
        return mg.linear(x(HUGE, 8, dtype=torch.float32), x(8, 8))


OVERSIZED = {
    "softmax": lambda x: mg.softmax(x(1, HUGE)),
    "rms_norm": lambda x: mg.rms_norm(x(1, HUGE)),
    "layer_norm-training": lambda x: mg.layer_norm(x(1, HUGE).requires_grad_()),
    "cross_entropy": lambda x: mg.cross_entropy(x(1, HUGE), x.ids(1)),
    "top_k": lambda x: mg.top_k(x(1, HUGE), HUGE),
    "gemm": lambda x: mg.gemm(x(HUGE, 8), x(8, 8)),
    "linear-autocast": under_autocast,
    "mlp": lambda x: mg.mlp(x(8, 8), x(HUGE, 8), x(8, HUGE).requires_grad_()),
    "linear_cross_entropy": lambda x: mg.linear_cross_entropy(
        x(HUGE, 8).requires_grad_(), x(8, 8), x.ids(HUGE)
    ),
    "quantize_fp8": lambda x: mg.quantize_fp8(x(1, HUGE)),
    "grouped_gemm": lambda x: mg.grouped_gemm(x(HUGE, 8), x(2, 8, 8), x.ids(2)),
    "moe": lambda x: mg.moe(x(HUGE, 8), x(2, 16, 8), x(2, 8, 8), x.ids(HUGE, 1), x(HUGE, 1)),
    "sort_by_expert": lambda x: mg.sort_by_expert(x.ids(HUGE, 1), 2),
    "gather_rows": lambda x: mg.gather_rows(x(2, 8), x.ids(HUGE)),
    "attention": lambda x: attend(x(1, HUGE, 1, 8)),
    "attention-unmerged": lambda x: attend(x.unmerged(2, HUGE, 1, 8)),
    "attention-mask": lambda x: attend(x(1, HUGE, 1, 8), mask=masks.Chunked(64)),
    "paged_attention": lambda x: mg.paged_attention(
        x(1, HUGE, 1, 8), x(1, 8, 1, 8), x(1, 8, 1, 8), x.ids(1, 1), x.ids(1)
    ),
    "causal_conv1d": lambda x: mg.causal_conv1d(x(1, HUGE, 8), x(8, 4)),
    "causal_conv1d-unmerged": lambda x: mg.causal_conv1d(x.unmerged(2, HUGE, 8), x(8, 4)),
    "kda": lambda x: delta_rule(x(HUGE, 1, 1, 8)),
    "kda-unmerged": lambda x: delta_rule(x.unmerged(HUGE, 1, 1, 8)),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_call_is_refused_at_once(name, device):
    with pytest.raises(ValueError, match=rf"^\[{name.partition('-')[0]}\] [\w ]+: expected"):
        OVERSIZED[name](Expanded(device))


def with_shared_axis(arguments, *names):
    return arguments | {n: arguments[n].expand(2, *arguments[n].shape) for n in names}


@pytest.mark.parametrize(
    ("record", "make", "names"),
    [
        (attention.RECORD, partial(attention.inputs, 9, mask=masks.Causal(offset=-1)), "qkv"),
        (attention.RECORD, partial(attention.inputs, 9, mask=attention.coin(2, 1, 9, 9)), "qkv"),
        (kda.RECORD, partial(kda.inputs, 9, batch=2, state=None), (*"qkvg", "beta")),
        (rotary.RECORDS[0], rotary.inputs, "x"),
    ],
)
def test_a_large_call_within_the_limits_runs_as_a_small_one(
    record, make, names, device, monkeypatch
):
    arguments = with_shared_axis(moved(make(), device), *names)
    leaf = arguments[names[0]].requires_grad_()

    def results():
        out = public_function(mg, record)(**arguments)[0]
        return out.detach(), torch.autograd.grad(out, leaf, out.detach())[0].contiguous()

    wanted = results()
    for module in (_limits, _launch):
        monkeypatch.setattr(module, "LARGE", 0)
    for planner in FRONTEND._planners.values():
        monkeypatch.setattr(planner, "_plans", {})
    assert_same_bits(results(), wanted)
