"""The adapter for QuACK's products with quantised weights, against PyTorch in float64."""

from functools import partial

import pytest
import torch

import stored_layers as stored
from cases.fp8 import E4M3
from cases.quantized import QUANTIZED_GEMM as RECORD  # noqa: F401
from cases.record import assert_close, assert_same_bits
from cases.rowwise import BF16, TOLERANCES, normal
from merganser.compat.quack import gemm_w4 as quack

N, K = 64, 256


def int4(group, symmetric=True):
    codes, zeros, scales, _, weight = stored.affine(N, K, 4, group, symmetric)
    sf = scales.bfloat16()
    return weight, stored.pairs(codes), sf if symmetric else (sf, zeros.byte())


def with_scales(make, name="weight_packed"):
    weight, tensors = make(N, K)
    return weight * tensors.get("weight_global_scale", 1), tensors[name], tensors["weight_scale"]


def without_scales(dtype):
    weight = stored.integers(-15, 16, N, K).float()
    return weight, weight.to(dtype), None


FORMATS = {
    "int4": partial(int4, 128),
    "int4_g64": partial(int4, 64),
    "int4_g32": partial(int4, 32),
    "int4awq": partial(int4, 128, symmetric=False),
    "nvfp4": partial(with_scales, stored.nvfp4),
    "mxfp4": partial(with_scales, stored.mxfp4),
    "mxfp8": partial(with_scales, stored.mxfp8, "weight"),
    "int8": partial(without_scales, torch.int8),
    "fp8": partial(without_scales, E4M3),
}


def prepared(q, sf, wformat, device="cpu"):
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), (q, sf))
    return quack.prepare_w4_weight(*moved, wformat)


@pytest.mark.parametrize("wformat", FORMATS)
def test_w4a16(wformat, device):
    weight, q, sf = FORMATS[wformat]()
    act = normal((5, K), BF16, 0)
    call = partial(quack.gemm_w4a16, act.to(device), *prepared(q, sf, wformat, device), 0.3)
    whole, out = call(wformat=wformat), torch.empty(5, N, dtype=BF16, device=device)
    assert whole.shape == (5, N if wformat.endswith("8") else 128)
    assert not whole[:, N:].any()
    assert call(out, N, wformat=wformat) is out
    assert_close([out.cpu()], [0.3 * act.double() @ weight.double().T], TOLERANCES[BF16])


@pytest.mark.parametrize("wformat", ["int4sm", "int4smf"])
def test_w4a8(wformat, device):
    codes, scales = stored.integers(0, 16, N, K), stored.integers(33, 65, N, 2).bfloat16()
    weight = (codes % 8 * (1 - 2 * (codes // 8))) * scales.float().repeat_interleave(128, 1)
    sf, options = scales, {"wformat": wformat, "n_out": N}
    if wformat == "int4smf":
        sf = scales, stored.scales_of(N)
        weight, options["chan_scale"] = weight.to(E4M3).float() * sf[1][:, None], sf[1].to(device)
    blob, sf = prepared(stored.pairs(codes), sf, wformat, device)
    act = normal((5, K), BF16, 0).to(device)
    values, act_scale = quack.quantize_act_per_token_fp8(act)
    rounded = values.double() * act_scale[:, None]
    assert values.float().abs().amax(1).eq(448).all()
    assert_close([rounded], [act.double()], 2**-4)
    out = quack.gemm_w4a8(values, blob, sf, act_scale, **options)
    assert out.dtype == BF16
    assert_close([out.cpu()], [rounded.cpu() @ weight.double().T], TOLERANCES[BF16])
    assert_same_bits([quack.gemm_w4a8(act, blob, sf, **options)], [out])


def test_w4a8_rounds_many_rows_itself(device):
    codes, scales = stored.integers(0, 16, N, K), stored.integers(33, 65, N, 2).bfloat16()
    weight = (codes % 8 * (1 - 2 * (codes // 8))) * scales.double().repeat_interleave(128, 1)
    blob, sf = prepared(stored.pairs(codes), scales, "int4sm", device)
    act = normal((70, K), BF16, 0)
    values, act_scale = quack.quantize_act_per_token_fp8(act)
    out = quack.gemm_w4a8(act.to(device), blob, sf, n_out=N)
    assert_close([out.cpu()], [values.double() * act_scale[:, None] @ weight.T], TOLERANCES[BF16])


def test_compiles_whole():
    _, q, sf = FORMATS["int4awq"]()

    def both(act, with_zeros, signed):
        first = quack.gemm_w4a16(act, *with_zeros, 0.5, wformat="int4awq")
        return first, quack.gemm_w4a8(act, *signed)

    given = normal((5, K), BF16, 0), prepared(q, sf, "int4awq"), prepared(q, sf[0], "int4sm")
    torch.compiler.reset()
    assert_same_bits(torch.compile(both, fullgraph=True, backend="aot_eager")(*given), both(*given))


def test_names_the_mistake():
    (_, q, scales), act = FORMATS["int4"](), normal((5, K), BF16, 0)
    blob, sf = prepared(q, scales, "int4")
    w4a16 = partial(quack.gemm_w4a16, wformat="int4")
    for name, call in (
        ("act", partial(w4a16, act.half(), blob, sf)),
        ("blob", partial(w4a16, act, blob.view(2, 4, 128, 16), sf)),
        ("blob", partial(w4a16, act[:, :128], blob, sf)),
        ("sf", partial(w4a16, act, blob)),
        ("sf", partial(w4a16, act, blob, sf, wformat="int4_g32")),
        ("sf", partial(prepared, q, scales, "int4_g64")),
        ("sf", partial(prepared, q, scales, "int4awq")),
        ("out", partial(w4a16, act, blob, sf, out=act)),
        ("act_scale", partial(quack.gemm_w4a8, act.to(E4M3), blob, sf)),
        ("chan_scale", partial(quack.gemm_w4a8, act, blob, sf, wformat="int4smf")),
    ):
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            call()
    with pytest.raises(NotImplementedError, match=r"^wformat: only .* got 'qtip2s'"):
        quack.gemm_w4a16(act, blob)
