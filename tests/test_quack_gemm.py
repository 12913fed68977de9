"""The adapter for QuACK's matrix products, against PyTorch in float64."""

import math

import pytest
import torch

from cases.gemm import GEMM as RECORD  # noqa: F401
from cases.gemm import activate, through_activation
from cases.record import assert_close
from cases.rowwise import FP16, FP32, TOLERANCES, normal
from merganser.compat.quack import gemm_interface as quack

TOLERANCE = TOLERANCES[FP16]
ACTIVATIONS = {
    None: (None, None),
    "silu": ("silu", None),
    "silu-tanh": ("silu", None),
    "relu": ("relu", None),
    "relu_sq": ("relu_sq", None),
    "gelu_tanh_approx": ("gelu_tanh", None),
    "tanh": ("tanh", None),
    "swiglu": ("silu", "interleaved"),
    "swiglu-tanh": ("silu", "interleaved"),
    "swiglu_oai": ("swiglu_oai", "interleaved"),
    "swiglu_oai-tanh": ("swiglu_oai", "interleaved"),
    "reglu": ("relu", "interleaved"),
    "geglu": ("gelu_tanh", "interleaved"),
    "glu": ("sigmoid", "interleaved"),
}


@pytest.fixture
def operands(device):
    """A, B as a layer's weight gives it, C, a bias, and A @ B."""
    shapes = ((3, 10, 16), (3, 32, 16), (3, 10, 32), (32,))
    a, weight, c, bias = (normal(s, FP16, i).to(device) / 2 for i, s in enumerate(shapes))
    return a.requires_grad_(), weight.mT, c, bias, a.detach().double() @ weight.mT.double()


def test_gemm(operands):
    a, b, c, bias, sums = operands
    out = quack.gemm(a, b, bias=bias, alpha=0.5, out_dtype=FP32, tuned=False, split_k=2)
    assert (out.dtype, out.requires_grad) == (FP32, False)
    assert_close([out], [0.5 * sums + bias], 1e-5)
    assert quack.gemm(a, b, out, c[:, 0], torch.tensor([3.0], device=a.device)) is out
    assert_close([out], [3 * sums + c[:, :1]], 1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_gemm_add_and_in_place(operands, compiled):
    a, b, c, bias, sums = operands

    def both(total):
        out = quack.gemm_add(a, b, c, bias=bias, alpha=2.0, beta=-0.5)
        quack.gemm_add_inplace(a, b, total, bias, 2.0, -0.5)
        return out

    total = c.float()
    out = (torch.compile(both, fullgraph=True, backend="aot_eager") if compiled else both)(total)
    assert_close([out, total], [2 * sums - 0.5 * c + bias] * 2, [TOLERANCE, 1e-5])


def test_every_activation_forward_and_backward(operands):
    a, b, c, bias, sums = operands
    z = 0.5 * sums + c + bias
    for name, ours in ACTIVATIONS.items():
        assert_close(quack.gemm_act(a, b, c, bias, name, 0.5), [z, activate(z, *ours)], TOLERANCE)
        before = torch.cat([c, -2 * c], -1) if ours[1] else c
        assert_close(
            quack.gemm_dact(a, b, before, name), through_activation(before, sums, *ours), TOLERANCE
        )


def test_swiglu_oai_has_no_clamp_as_in_quack(operands):
    a, b, c, _, sums = operands
    ours = "swiglu_oai", "interleaved", math.inf
    _, out = quack.gemm_gated(a, b, activation="swiglu_oai", alpha=8.0)
    assert_close([out], [activate(8 * sums, *ours)], TOLERANCE)
    z = 16 * torch.cat([c, -c], -1)
    assert_close(
        quack.gemm_dgated(a, b, z, "swiglu_oai"), through_activation(z, sums, *ours), TOLERANCE
    )


def test_boundaries_that_start_late_give_nan(operands):
    a, b, *_ = operands
    boundaries = torch.tensor([2, 4, 7, 10], dtype=torch.int32, device=a.device)
    assert quack.gemm(a[0], b, cu_seqlens_m=boundaries).isnan().all()


def test_given_outputs_are_filled(operands):
    a, b, c, _, sums = operands
    first, second = torch.empty_like(c, dtype=FP32), torch.empty_like(c)
    results = quack.gemm_act(a, b, activation="relu", preact_out=first, postact_out=second)
    assert results[0] is first
    assert results[1] is second
    assert_close(results, [sums, sums.relu()], [1e-5, TOLERANCE])
    quack.gemm_dact(a, b, c, "tanh", first, second)
    assert_close([first, second], through_activation(c, sums, "tanh"), TOLERANCE)
    with pytest.raises(ValueError, match="dx_out: expected shape"):
        quack.gemm_dact(a[0], b[0], c[0], "tanh", first)


@pytest.mark.parametrize("compiled", [False, True])
def test_concatenated_weights(operands, compiled):
    a, b, _, bias, sums = operands
    gated = quack.gemm_gated
    if compiled:
        gated = torch.compile(gated, fullgraph=True, backend="aot_eager")
    preact, out = gated(a, b, None, bias, "swiglu", store_preact=False, concat_layout=("B", "bias"))
    assert preact is None
    assert_close([out], [activate(sums + bias, "silu", "concat")], TOLERANCE)


@pytest.mark.parametrize(
    ("function", "option", "value"),
    [
        (quack.gemm, "A_idx", torch.tensor([0])),
        (quack.gemm, "rounding_mode", 1),
        (quack.gemm, "out_transposed", True),
        (quack.gemm_add, "A_idx", torch.tensor([0])),
        (quack.gemm_add, "beta", torch.ones(1)),
        (quack.gemm_add, "bias", torch.ones(1, 8)),
        (quack.gemm_add_inplace, "cu_seqlens_k", torch.tensor([0, 8])),
        (quack.gemm_gated, "concat_layout", ("B",)),
        (quack.gemm_dgated, "colvec_scale", torch.ones(8)),
        (quack.gemm_dgated, "colvec_reduce", True),
    ],
)
def test_an_unsupported_option_names_itself(function, option, value):
    with pytest.raises(NotImplementedError, match=f"^{option}: "):
        function(*torch.ones(3, 8, 8), **{option: value})
