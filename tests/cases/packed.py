"""The weight formats and their packed layout, stated apart from the library."""

from functools import cache

import torch

from cases.fp8 import E4M3
from cases.rowwise import FP16, FP32, normal
from merganser import QuantizedWeight

FORMATS = ("int4", "mxfp4", "nvfp4", "int8", "fp8")
E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]).double()
UINT8 = torch.uint8

_BYTES = torch.arange(256).byte()
VALUES = {
    "int4": torch.arange(16).double(),
    "mxfp4": E2M1,
    "nvfp4": E2M1,
    "int8": _BYTES.view(torch.int8).double(),
    "fp8": _BYTES.view(E4M3).double(),
}
"""Of each code."""
_FIXED = {"mxfp4": (32, UINT8), "nvfp4": (16, E4M3)}


def has_nibbles(format):
    return len(VALUES[format]) == 16


def _places(format, columns):
    """Where each column lies in a packed row, counted in codes."""
    column = torch.arange(columns)
    word, second = column % 8 // 2, column % 2
    if has_nibbles(format):
        return column // 32 * 32 + 8 * word + 4 * second + column % 32 // 8
    return column // 16 * 16 + 4 * word + column % 16 // 8 * 2 + second


@cache
def _bit_order(packs):
    """In each 16 bits of e2m1, bit i of the four nibbles lies at places[i]."""
    places = torch.tensor([6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 14, 10, 11, 13])
    bits = (torch.arange(1 << 16)[:, None] >> torch.arange(16)) & 1
    return (bits << (places if packs else places.argsort())).sum(1)


def _reordered_bits(codes, format, *, packs):
    if VALUES[format] is not E2M1:
        return codes
    table = _bit_order(packs).to(codes.device)
    halves = table[codes[..., ::2].long() + 256 * codes[..., 1::2].long()]
    return torch.stack([halves % 256, halves // 256], -1).flatten(-2).byte()


def _joined(codes, format):
    return codes[..., ::2] | codes[..., 1::2] << 4 if has_nibbles(format) else codes


def _apart(codes, format):
    codes = codes.view(UINT8)
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2) if has_nibbles(format) else codes


def as_stored(codes, format):
    """As a checkpoint has them, from one to a byte."""
    return _joined(codes, format).view({"int8": torch.int8, "fp8": E4M3}.get(format, UINT8))


def packed(codes, scales, format, zeros=None, tensor_scale=None):
    """From a checkpoint's tensors."""
    codes = _apart(codes, format)
    columns, padding = codes.shape[-1], -codes.shape[-1] % 32
    placed = codes.new_zeros(*codes.shape[:-1], columns + padding)
    placed[..., _places(format, columns)] = codes
    scales, zeros = (x if x is None else x.mT.contiguous() for x in (scales, zeros))
    codes = _reordered_bits(_joined(placed, format), format, packs=True)
    return QuantizedWeight(format, codes, scales, zeros, tensor_scale, padding)


def scale_values(scales):
    if scales.dtype != UINT8:
        return scales.double()
    return (2 ** (scales.double() - 127)).masked_fill(scales == 255, torch.nan)


def for_columns(of_groups, columns):
    return of_groups.repeat_interleave(columns // max(of_groups.shape[-1], 1), -1)


def dequantized(weight):
    """In float64. A weight that is not quantised stays as it is."""
    if not isinstance(weight, QuantizedWeight):
        return weight
    (codes, scales, zeros, tensor_scale), format = weight._arrays(), weight.format
    columns, codes = weight.shape[-1], _reordered_bits(codes, format, packs=False)
    values = VALUES[format][_apart(codes, format)[..., _places(format, columns)].long()]
    if format == "int4":
        values = values - (8 if zeros is None else for_columns(zeros.mT, columns))
    values = values * for_columns(scale_values(scales.mT), columns)
    if tensor_scale is None:
        return values
    return values * tensor_scale.view(*tensor_scale.squeeze().shape, 1, 1).double()


def random_checkpoint(shape, format, group_size=None, dtype=FP16, zeros=False):
    """Arguments of `pack_weight`, with rows about 1 long. `dtype` is that of the scales, which
    differ enough for a wrong one to show."""
    *leading, columns = shape
    group_size, dtype = _FIXED.get(format, (group_size, dtype))
    generator = torch.Generator().manual_seed(columns)
    codes = torch.randint(len(VALUES[format]), shape, generator=generator).byte()
    codes = codes.masked_fill(VALUES[format][codes.long()].isnan(), 0)
    of_scales = (*leading, columns // group_size if group_size else 1)
    usual = 1 / (VALUES[format].nan_to_num().std() * max(columns, 1) ** 0.5)
    scales, further = normal(of_scales, FP32, 7).div(2).exp() * usual * 0.75, {}
    if format == "nvfp4":
        scales = scales / usual
        further["tensor_scale"] = normal(shape[:-2], FP32, 8).div(4).exp() * usual.float()
    if zeros:
        further["zeros"] = torch.randint(5, 12, of_scales, generator=generator).byte()
    scales = (scales.log2().round() + 127).byte() if dtype == UINT8 else scales.to(dtype)
    return {"codes": as_stored(codes, format), "scales": scales, "format": format, **further}


def random_weight(*arguments):
    return packed(**random_checkpoint(*arguments))
