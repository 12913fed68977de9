"""QuACK's products with cu_seqlens, on the grouped products."""

from functools import partial

import pytest
import torch

from cases import grouped, moe
from cases.record import assert_close, assert_same_bits, moved
from cases.rowwise import BF16, FP16, FP32, TOLERANCES
from merganser.compat.quack import gemm_interface as quack

RECORD = moe.MOE


def as_quack(arguments, device, boundaries="cu_seqlens_m"):
    given = moved(arguments, device)
    ends = torch.nn.functional.pad(given["group_sizes"].cumsum(0), (1, 0)).int()
    return given, {boundaries: ends, "A_idx": given.get("row_indices")}


@pytest.mark.parametrize("sources", [None, 11])
def test_quacks_grouped_gemm(sources, device):
    arguments = grouped.grouped_inputs(sources=sources)
    given, groups = as_quack(arguments, device)
    out = torch.empty(24, 48, device=device)
    assert quack.gemm(given["x"], given["weight"], out, given["bias"], **groups) is out
    assert_close([out], grouped.grouped_reference(**arguments), 1e-5)

    arguments = grouped.outer_inputs(sources=sources)
    given, groups = as_quack(arguments, device, "cu_seqlens_k")
    out = quack.gemm(given["x"].T, given["y"], **groups)
    assert_close([out], grouped.outer_reference(**arguments), TOLERANCES[BF16])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (None, {"activation": "identity"}),
        ("relu", {"activation": "relu"}),
        ("swiglu", {"activation": "silu", "gate_layout": "interleaved"}),
    ],
)
def test_quacks_grouped_activations(name, options, device):
    arguments = grouped.grouped_inputs(sources=11, **options)
    arguments["bias"][1:] = arguments["bias"][0]
    given, groups = as_quack(arguments, device)
    call = partial(
        quack.gemm_act, given["x"], given["weight"], None, given["bias"][0], name, **groups
    )
    preact, postact = call()
    assert_close([postact, preact], grouped.grouped_reference(**arguments), TOLERANCES[BF16])
    nothing, again = call(store_preact=False)
    assert nothing is None
    assert_same_bits([again], [postact])


def test_quacks_grouped_gradient_of_a_gate(device):
    arguments = grouped.carried_inputs(sources=11, activation="silu", gate_layout="interleaved")
    given, groups = as_quack(arguments, device)
    operands = given["x"], given["weight"], given["pre_activation"], "swiglu"
    results = quack.gemm_dgated(
        *operands, colvec_scale=given["row_scale"], colvec_reduce=True, **groups
    )
    assert_close(results, grouped.carried_reference(**arguments), 2 * TOLERANCES[BF16])
    unscaled = grouped.carried_reference(**arguments | {"row_scale": None})[:2]
    assert_close(quack.gemm_dgated(*operands, **groups), unscaled, 2 * TOLERANCES[BF16])
    with pytest.raises(NotImplementedError, match=r"^postact_dtype: not supported in this grouped"):
        quack.gemm_dgated(*operands, postact_dtype=FP32, **groups)


@pytest.mark.parametrize(
    ("function", "boundaries", "name", "value"),
    [
        (quack.gemm, "cu_seqlens_m", "alpha", 2),
        (quack.gemm, "cu_seqlens_k", "bias", torch.ones(8)),
        (quack.gemm_act, "cu_seqlens_m", "C", torch.ones(8, 8)),
        (quack.gemm_act, "cu_seqlens_m", "out_dtype", FP16),
    ],
)
def test_quacks_grouped_products_name_what_they_lack(function, boundaries, name, value):
    with pytest.raises(NotImplementedError, match=f"^{name}: not supported in this grouped"):
        function(*torch.ones(2, 8, 8), **{boundaries: torch.tensor([0, 8]), name: value})
