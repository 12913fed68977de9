"""Packed weights on several devices, in JAX and PyTorch."""

import warnings
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from torch.distributed.tensor.debug import CommDebugMode

import merganser.jax as mj
import merganser.torch as mg
import test_dtensor
from cases import quantized
from cases.packed import dequantized, packed
from cases.quantized import checkpoint_of
from cases.record import assert_close
from cases.rowwise import FP16, FP32, normal
from in_jax import split, to_torch
from merganser import GatherWarning
from test_jax_sharding import collectives, mesh_of, placed

RECORD = quantized.QUANTIZED_GEMM


# The kind, and the axes that are sharded: of the checkpoint, and of x.
SHARDINGS = {
    "rows_of_x": ("mxfp4", None, 0),
    "N": ("int4_g32_zeros", 0, None),
    "K": ((128, "int4", 32, FP16, True), 1, 1),
    "K_by_row": ((192, "int8"), 1, 1),
    "K_nvfp4": ((64, "nvfp4"), 1, 1),
}


def sharded_layer(place, case):
    """x, the checkpoint and the format, and then what the product and its gradient should be."""
    kind, of_weight, of_x = SHARDINGS[case]
    checkpoint = checkpoint_of(kind, 16)
    exact = dequantized(packed(**checkpoint))
    x, format = normal((4, exact.shape[1]), FP32, 0), checkpoint.pop("format")
    is_whole = {
        n: of_weight is None or each.ndim == 0 or each.shape[of_weight] == 1
        for n, each in checkpoint.items()
    }
    placed = {n: place(each, None if is_whole[n] else of_weight) for n, each in checkpoint.items()}
    out = x.double() @ exact.T
    return place(x, of_x), placed, format, [exact, out, 2 * out @ exact]


def placed_in_jax(mesh, x, axis):
    return placed(split({"x": x}, "cpu")[0]["x"], mesh, axis)


@pytest.mark.filterwarnings("error::merganser.GatherWarning")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("case", SHARDINGS)
def test_is_sharded_in_jax_without_a_gather(case, kind):
    mesh = mesh_of(kind)
    x, checkpoint, format, wanted = sharded_layer(partial(placed_in_jax, mesh), case)

    def step(x, checkpoint):
        weight = mj.pack_weight(**checkpoint, format=format)
        out, pull_back = jax.vjp(lambda x: mj.linear(x, weight), x)
        return mj.dequantize_weight(weight, "float32"), out, *pull_back(2 * out)

    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(x, checkpoint).compile()
    assert collectives(compiled) <= {"all-reduce"}
    assert_close(to_torch(compiled(x, checkpoint)), wanted, 1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_experts_stay_sharded_and_a_cut_inside_a_piece_is_gathered(kind):
    mesh, weight = mesh_of(kind), normal((2, 8, 96), FP32, 0)
    with warnings.catch_warnings(action="error", category=GatherWarning):
        made = mj.quantize_weight(placed_in_jax(mesh, weight, 0), "nvfp4")
        values = mj.dequantize_weight(made, "float32")
    assert all(len(x.addressable_shards[0].data) == 1 for x in (*jax.tree.leaves(made), values))
    assert_close(
        to_torch([values]), [mg.dequantize_weight(mg.quantize_weight(weight, "nvfp4"), FP32)], 0
    )

    checkpoint = checkpoint_of((96, "nvfp4"), 8)
    arrays = {n: placed_in_jax(mesh, checkpoint[n], 1) for n in ("codes", "scales")}
    with pytest.warns(GatherWarning, match=r"\[pack_weight\] (codes|scales): its axis 1"):
        made = mj.pack_weight(**arrays, format="nvfp4")
    assert np.array_equal(made._codes, packed(**checkpoint)._codes)


def sharded_on_rank():
    for case in SHARDINGS:
        x, checkpoint, format, wanted = sharded_layer(test_dtensor.placed, case)
        with (
            warnings.catch_warnings(action="error", category=GatherWarning),
            CommDebugMode() as traffic,
        ):
            weight = mg.pack_weight(**checkpoint, format=format)
            values, out = mg.dequantize_weight(weight, FP32), mg.linear(x, weight)
        assert not traffic.get_comm_counts()
        assert_close(test_dtensor.whole([values, out]), wanted[:2], 1e-6)


def test_is_sharded_in_pytorch_without_a_gather(ranks):
    ranks.run(sharded_on_rank)
