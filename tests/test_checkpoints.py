"""The readers of checkpoints, against each layout as stored_layers.py states it."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import merganser.jax as mj
import merganser.torch as mg
import stored_layers as stored
from cases.fp8 import E4M3
from cases.quantized import QUANTIZED_GEMM as RECORD  # noqa: F401
from merganser import checkpoints

V1, V2 = (partial(checkpoints.from_gptq, version=version) for version in (1, 2))
FOUR, EIGHT = (partial(checkpoints.from_compressed_tensors, num_bits=bits) for bits in (4, 8))
MODELOPT, BLOCK = checkpoints.from_modelopt, {"block_structure": (16, 64)}
LAYERS = {
    "gptq_v1": (V1, partial(stored.gptq, 24, 128, version=1)),
    "gptq_v2": (V2, partial(stored.gptq, 24, 128)),
    "gptq_symmetric": (V1, partial(stored.gptq, 24, 128, symmetric=True, version=1)),
    "gptq_act_order": (V2, partial(stored.gptq, 24, 128, shuffled=True)),
    "gptq_short_group": (V2, partial(stored.gptq, 24, 192, group=128, shuffled=True)),
    "gptq_large_group": (V2, partial(stored.gptq, 8, 512, group=256)),
    "gptq_by_row": (V2, partial(stored.gptq, 8, 40, group=40)),
    "gptq_8_bits": (V1, partial(stored.gptq, 24, 128, 8, 32, True, True, version=1)),
    "awq": (checkpoints.from_awq, partial(stored.awq, 24, 128)),
    "packed": (FOUR, partial(stored.pack_quantized, 24, 128)),
    "packed_zeros": (FOUR, partial(stored.pack_quantized, 20, 128, symmetric=False)),
    "packed_g_idx": (FOUR, partial(stored.pack_quantized, 24, 128, 4, 32, False, True)),
    "packed_by_row": (FOUR, partial(stored.pack_quantized, 24, 36, group=36)),
    "packed_8_bits": (EIGHT, partial(stored.pack_quantized, 24, 128, 8)),
    "int8": (EIGHT, partial(stored.of_bytes, 24, 128, torch.int8, (1, 128), (24, 1))),
    "fp8": (EIGHT, partial(stored.of_bytes, 24, 128, E4M3, (24, 128), (1,))),
    "fp8_blocks": (
        partial(EIGHT, **BLOCK),
        partial(stored.of_bytes, 24, 96, E4M3, (16, 64), (2, 2)),
    ),
    "mxfp8": (EIGHT, partial(stored.mxfp8, 24, 128)),
    "mxfp4": (FOUR, partial(stored.mxfp4, 24, 128)),
    "nvfp4": (FOUR, partial(stored.nvfp4, 24, 48)),
    "modelopt_nvfp4": (MODELOPT, partial(stored.nvfp4, 24, 48, modelopt=True)),
    "modelopt_mxfp4": (MODELOPT, partial(stored.mxfp4, 24, 128, names=("weight", "weight_scale"))),
    "modelopt_int4": (MODELOPT, partial(stored.modelopt_int4, 24, 128)),
    "modelopt_int8": (MODELOPT, partial(stored.of_bytes, 24, 128, torch.int8, (1, 128), (24,))),
    "modelopt_fp8": (MODELOPT, partial(stored.of_bytes, 24, 128, E4M3, (24, 128), ())),
    "modelopt_blocks": (
        partial(MODELOPT, **BLOCK),
        partial(stored.of_bytes, 32, 128, E4M3, (16, 64), (2, 1, 2, 1)),
    ),
    "gpt_oss": (checkpoints.from_gpt_oss, partial(stored.gpt_oss, 3, 8, 96)),
}


def named(tensors, joint="."):
    return {f"up{joint}{name}": x for name, x in tensors.items()}


@pytest.mark.parametrize("kind", LAYERS)
def test_gives_the_weight_exactly(kind, device):
    read, make = LAYERS[kind]
    weight, tensors = make()
    arguments = read(named({name: x.to(device) for name, x in tensors.items()}), "up")
    order = arguments.pop("permute_x_by", slice(None))
    got = mg.dequantize_weight(mg.pack_weight(**arguments), torch.float32)
    assert torch.equal(got, weight.to(device)[..., order])


def in_jax(x):
    name = str(x.dtype).removeprefix("torch.")
    return jnp.asarray(x.float().numpy(), name) if x.is_floating_point() else jnp.asarray(x.numpy())


@pytest.mark.parametrize("kind", ["gptq_8_bits", "packed_g_idx", "modelopt_int4", "nvfp4"])
def test_reads_jaxs_arrays(kind):
    read, make = LAYERS[kind]
    weight, tensors = make()
    arguments = read({name: in_jax(x) for name, x in tensors.items()}, "")
    order = arguments.pop("permute_x_by", jnp.arange(weight.shape[1]))
    got = mj.dequantize_weight(mj.pack_weight(**arguments), "float32")
    assert np.array_equal(got, weight[:, order.tolist()])


def test_a_change_to_x_cannot_be_forgotten():
    smoothed = stored.modelopt_int4(8, 64)[1] | {"pre_quant_scale": torch.rand(64)}
    assert MODELOPT(smoothed, "")["multiply_x_by"] is smoothed["pre_quant_scale"]
    for key, arguments in (
        ("multiply_x_by", MODELOPT(smoothed, "")),
        ("permute_x_by", V2(stored.gptq(8, 64, shuffled=True)[1], "")),
    ):
        with pytest.raises(TypeError, match=key):
            mg.pack_weight(**arguments)


def test_what_changes_nothing_is_left_out():
    unset = stored.pack_quantized(8, 64)[1] | {"weight_g_idx": torch.full((64,), -1)}
    for arguments in (FOUR(unset, ""), V2(stored.gptq(8, 64, symmetric=True)[1], "")):
        assert arguments.keys() == {"codes", "scales", "format"}


def test_gpt_oss_as_transformers_names_and_reads_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    _, tensors = stored.gpt_oss(3, 8, 96)
    packed = mg.pack_weight(**checkpoints.from_gpt_oss(named(tensors, "_"), "up"))
    assert torch.equal(mg.dequantize_weight(packed).mT, convert_moe_packed_tensors(**tensors))


def test_refuses_what_no_format_holds():
    int8, one = LAYERS["int8"][1]()[1], torch.ones(24, 1)
    for read, tensors, what in (
        (V2, stored.gptq(8, 64, 8)[1], "8-bit weights that are not symmetric"),
        (V1, stored.gptq(8, 64, 8, symmetric=True)[1], "8-bit weights that are not symmetric"),
        (EIGHT, int8 | {"weight_zero_point": one.char()}, "8-bit weights that are not symmetric"),
        (V2, stored.gptq(16, 64, 2)[1], "weights of 2 bits"),
        (V2, stored.gptq(8, 64, group=16)[1], "groups that are no multiple of 32"),
        (partial(FOUR, num_bits=6), stored.mxfp4(8, 64)[1], "weights of 6 bits"),
        (FOUR, stored.pack_quantized(8, 33, group=33)[1], "an odd number"),
        (EIGHT, int8 | {"weight_codebook": one}, "a codebook"),
        (EIGHT, int8 | {"weight": torch.ones(24, 128)}, "8-bit codes in float32"),
        (MODELOPT, int8 | {"weight": torch.ones(24, 128)}, "codes in float32"),
        (MODELOPT, int8 | {"svdquant_lora_a": one}, "a term of low rank"),
    ):
        with pytest.raises(
            NotImplementedError, match=rf"^\[from_\w+\] up\.\w+: no format holds {what}"
        ):
            read(named(tensors), "up")


def test_names_the_mistake():
    gptq, blocks = stored.gptq(8, 64)[1], LAYERS["fp8_blocks"][1]()[1]
    for read, tensors, message in (
        (partial(V1, version=0), gptq, "version: expected 1 or 2"),
        (V2, gptq | {"g_idx": None}, "g_idx: expected such a tensor"),
        (V2, gptq | {"g_idx": gptq["g_idx"] + 1}, "g_idx: expected groups from 0 to 1"),
        (V2, gptq | {"qweight": gptq["qweight"].short()}, "qweight: expected dtype int32"),
        (V2, stored.awq(8, 64)[1], r"qweight: expected shape \[K / 8, 8\], got \[64, 1\]"),
        (checkpoints.from_awq, gptq, "scales: expected shape"),
        (EIGHT, stored.pack_quantized(8, 64)[1], r"weight_packed: expected shape \[8, 16\]"),
        (FOUR, LAYERS["int8"][1]()[1], "weight: expected codes from -8 to 7"),
        (EIGHT, blocks, "For blocks, give their size"),
        (partial(EIGHT, block_structure=(8, 64)), blocks, r"expected shape \[3, 2\]"),
        (FOUR, stored.nvfp4(8, 64)[1] | {"weight_global_scale": None}, "weight_global_scale: "),
    ):
        with pytest.raises(ValueError, match=message):
            read(tensors, "")
