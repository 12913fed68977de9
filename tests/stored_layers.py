"""Random layers as each quantiser stores them, and the weights that they stand for."""

import torch

from cases.fp8 import E4M3
from cases.packed import E2M1


def integers(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def scales_of(*shape):
    """Of few bits, so that every product is exact."""
    return integers(4, 16, *shape) / 512


def words(values, bits, order=None):
    """Runs along the last axis in int32. `order` lists a run's values from the lowest bits up."""
    values = torch.nn.functional.pad(values, (0, -values.shape[-1] % (32 // bits)))
    runs = values.unflatten(-1, (-1, 32 // bits))
    return sum(runs[..., x] << bits * i for i, x in enumerate(order or range(32 // bits))).int()


def pairs(values):
    return (values[..., ::2] + 16 * values[..., 1::2]).byte()


def affine(n, k, bits, group, symmetric, shuffled=False):
    """Unsigned codes and zero points, scales, each column's group, and the weight."""
    groups = torch.arange(k) // group
    count = int(groups[-1]) + 1
    groups = groups[integers(0, 1000, k).argsort()] if shuffled else groups
    codes, scales = integers(0, 2**bits, n, k), scales_of(n, count) * 2.0 ** (4 - bits)
    zeros = torch.full((n, count), 2 ** (bits - 1))
    zeros = zeros if symmetric else integers(0, 2**bits, n, count)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(n, k, bits=4, group=32, symmetric=False, shuffled=False, version=2):
    codes, zeros, scales, groups, weight = affine(n, k, bits, group, symmetric, shuffled)
    return weight, {
        "qweight": words(codes, bits).T.contiguous(),
        "qzeros": words(zeros.T - (2 - version), bits),
        "scales": scales.T.half().contiguous(),
        "g_idx": groups.int(),
    }


def awq(n, k, group=32):
    codes, zeros, scales, _, weight = affine(n, k, 4, group, False)
    codes, zeros = (words(x.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zeros))
    return weight, {"qweight": codes, "qzeros": zeros, "scales": scales.T.half().contiguous()}


def pack_quantized(n, k, bits=4, group=32, symmetric=True, shuffled=False):
    codes, zeros, scales, groups, weight = affine(n, k, bits, group, symmetric, shuffled)
    return weight, {
        "weight_packed": words(codes, bits),
        "weight_scale": scales.bfloat16(),
        "weight_shape": torch.tensor([n, k]),
        **({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}),
        **({"weight_g_idx": groups.int()} if shuffled else {}),
    }


def of_bytes(n, k, dtype, block, shape):
    """With a scale for each block, stored in that shape."""
    codes = integers(-15, 16, n, k)
    scales = scales_of(-(-n // block[0]), -(-k // block[1]))
    weight = codes * torch.kron(scales, torch.ones(block))[:n, :k]
    return weight, {"weight": codes.float().to(dtype), "weight_scale": scales.view(shape)}


def mxfp8(n, k):
    codes, scales = integers(-15, 16, n, k).float(), integers(118, 123, n, k // 32)
    weight = codes * 2.0 ** (scales - 127).repeat_interleave(32, -1)
    return weight, {"weight": codes.to(E4M3), "weight_scale": scales.byte()}


def mxfp4(*shape, names=("weight_packed", "weight_scale")):
    codes, scales = integers(0, 16, *shape), integers(121, 125, *shape[:-1], shape[-1] // 32)
    weight = E2M1[codes].float() * 2.0 ** (scales - 127).repeat_interleave(32, -1)
    return weight, dict(zip(names, (pairs(codes), scales.byte()), strict=True))


def nvfp4(n, k, modelopt=False):
    codes, scales = integers(0, 16, n, k), integers(4, 16, n, k // 16).float()
    own = {"weight_packed": pairs(codes), "weight_global_scale": torch.tensor([128.0])}
    if modelopt:
        own = {"weight": pairs(codes), "weight_scale_2": torch.tensor(1 / 128)}
    weight = E2M1[codes].float() * scales.repeat_interleave(16, -1) / 128
    return weight, own | {"weight_scale": scales.to(E4M3)}


def modelopt_int4(n, k):
    codes, scales = integers(-8, 8, n, k), scales_of(n, k // 32)
    weight = codes * scales.repeat_interleave(32, -1)
    return weight, {"weight": pairs(codes.T % 16).T.contiguous(), "weight_scale": scales}


def gpt_oss(e, n, k):
    weight, tensors = mxfp4(e, n, k, names=("blocks", "scales"))
    return weight, tensors | {"blocks": tensors["blocks"].view(e, n, -1, 16)}
