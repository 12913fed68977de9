"""The interface of `quack.gemm_w4`. Autograd does not see these functions.

The options that only steer QuACK's scheduling are accepted and not read: `tile_m`, `tile_n`,
`cluster_n`, `max_swizzle_size`, `use_pdl` and `split_k`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import merganser.torch as mg
from merganser._quantized_weight import QuantizedWeight, codes_per_byte
from merganser.compat.quack.gemm_interface import _fill
from merganser.ops.quantized import WeightFormat, product
from merganser.torch._frontend import FRONTEND

__all__ = ["gemm_w4a8", "gemm_w4a16", "prepare_w4_weight", "quantize_act_per_token_fp8"]

_E4M3, _LARGEST = torch.float8_e4m3fn, 448.0
_ROWS = 128  # QuACK pads a weight of 4 bits to a multiple of so many, and its result shows that.
_FEW_ROWS = 32  # They wait for the weight, so float8 gains nothing.

# What each is packed as, and the columns to a scale, or 0 if it has no scales.
_Formats = dict[str, tuple[WeightFormat, int]]
_W4A16: _Formats = {
    "nvfp4": ("nvfp4", 16),
    "mxfp4": ("mxfp4", 32),
    "int4": ("int4", 128),
    "int4_g64": ("int4", 64),
    "int4_g32": ("int4", 32),
    "int4awq": ("int4", 128),
    "int8": ("int8", 0),
    "fp8": ("fp8", 0),
    "mxfp8": ("fp8", 32),
}
_W4A8: _Formats = {"int4sm": ("int4", 128), "int4smf": ("fp8", 0)}


def prepare_w4_weight(
    q: Tensor, sf: Any = None, wformat: Any = "qtip2s"
) -> tuple[Tensor, Tensor | None]:
    """The `blob` and the `sf` of the products, which are not in QuACK's layout."""
    format, group = _format(wformat, _W4A16 | _W4A8)
    is_pair = wformat in ("int4awq", "int4smf")
    if is_pair != isinstance(sf, tuple | list) or (group and sf is None):
        wanted = "a pair of tensors" if is_pair else "a tensor"
        raise ValueError(f"sf: expected {wanted} for {wformat}, got {type(sf).__name__}")
    scales, zeros = sf if wformat == "int4awq" else (sf[0] if is_pair else sf, None)
    if wformat in _W4A8:
        q = _from_sign_and_magnitude(q, scales if wformat == "int4smf" else None)
    if not group:
        scales = torch.ones(len(q), 1, dtype=torch.bfloat16, device=q.device)
    elif format == "int4":
        _check("sf", scales, torch.bfloat16, len(q), 2 * q.shape[-1] // group)
    else:
        scales = scales.view(_E4M3 if format == "nvfp4" else torch.uint8)
    if wformat not in ("int8", "fp8", "mxfp8"):
        q, scales, zeros = _padded(q), _padded(scales), zeros if zeros is None else _padded(zeros)
    codes = q.view(_E4M3) if format == "fp8" and q.element_size() == 1 else q
    blob, scales, zeros, _ = mg.pack_weight(codes, scales, format=format, zeros=zeros)._arrays()
    if zeros is not None:  # One tensor holds both.
        scales = torch.cat([scales.view(torch.uint8).view(-1, len(blob)), zeros])
    return blob, scales if group or wformat in _W4A8 else None


def gemm_w4a16(
    act: Tensor,
    blob: Tensor,
    sf: Tensor | None = None,
    tensor_scale: float = 1.0,
    out: Tensor | None = None,
    n_out: int | None = None,
    tile_m: int | None = None,
    tile_n: int | None = None,
    cluster_n: int = 1,
    max_swizzle_size: int = 8,
    use_pdl: bool = True,
    wformat: Any = "qtip2s",
    split_k: int | None = None,
) -> Tensor:
    """tensor_scale * act @ W.T"""
    format, group = _format(wformat, _W4A16)
    _check("act", act, torch.bfloat16, len(act), act.shape[-1])
    if (sf is None) == bool(group):
        raise ValueError(f"sf: expected {'a tensor' if group else 'None'} for {wformat}")
    if sf is None:
        sf = act.new_ones(1, len(blob))
    scale = None
    if tensor_scale != 1:
        scale = torch.full((), tensor_scale, dtype=torch.float32, device=act.device)
    weight = _weight(act, blob, sf, format, group, scale, has_zeros=wformat == "int4awq")
    with torch.no_grad():
        sums = product(FRONTEND, weight, x=act, out_dtype=torch.bfloat16)
    return _fill("out", out, sums[:, :n_out])


def quantize_act_per_token_fp8(act: Tensor) -> tuple[Tensor, Tensor]:
    """In float8_e4m3fn, with a scale in float32 for each row."""
    values = act.float()
    scales = values.abs().amax(1).div(_LARGEST).clamp(min=1e-12)
    return values.div(scales[:, None]).clamp(-_LARGEST, _LARGEST).to(_E4M3), scales


def gemm_w4a8(
    act: Tensor,
    blob: Tensor,
    sf: Tensor,
    act_scale: Tensor | None = None,
    chan_scale: Tensor | None = None,
    out: Tensor | None = None,
    n_out: int | None = None,
    tile_m: int | None = None,
    tile_n: int | None = None,
    cluster_n: int = 1,
    max_swizzle_size: int = 8,
    split_k: int | None = None,
    wformat: str = "int4sm",
) -> Tensor:
    """act_scale * act @ W.T * chan_scale. "int4sm" with many rows of 16 bits multiplies in float8.
    In other calls the codes of act are widened to bfloat16, exactly."""
    format, group = _format(wformat, _W4A8)
    if (chan_scale is None) != (wformat == "int4sm"):
        raise ValueError('chan_scale: expected one for "int4smf", and for no other format')
    if (act_scale is None) == (act.dtype == _E4M3):
        raise ValueError("act_scale: expected one for act in float8_e4m3fn, and for no other")
    with torch.no_grad():
        if chan_scale is None and act.element_size() == 2 and len(act) > _FEW_ROWS:
            weight = _weight(act, blob, sf, format, group)
            sums = product(FRONTEND, weight, x=act, out_dtype=torch.bfloat16, precision="fp8")
            return _fill("out", out, sums[:, :n_out])
        if act_scale is None:
            act, act_scale = quantize_act_per_token_fp8(act)
        _check("act", act, _E4M3, len(act), act.shape[-1])
        _check("act_scale", act_scale, torch.float32, len(act))
        weight = _weight(act, blob, sf, format, group)
        sums = product(FRONTEND, weight, x=act.bfloat16(), out_dtype=torch.float32)
        sums *= act_scale[:, None]
        if chan_scale is not None:
            _check("chan_scale", scales := _padded(chan_scale.float()), torch.float32, len(blob))
            sums *= scales
    return _fill("out", out, sums[:, :n_out].bfloat16())


def _format(wformat: Any, formats: _Formats) -> tuple[WeightFormat, int]:
    if not isinstance(wformat, str) or wformat not in formats:
        known = ", ".join(formats)
        raise NotImplementedError(f"wformat: only {known} are supported, got {wformat!r}")
    return formats[wformat]


def _check(name: str, x: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if x.dtype != dtype or x.shape != shape:
        got = f"{list(x.shape)} in {x.dtype}"
        raise ValueError(f"{name}: expected {list(shape)} in {dtype}, got {got}")


def _padded(x: Tensor) -> Tensor:
    """With rows of zeros."""
    bits = x.view(torch.uint8) if x.element_size() == 1 else x
    return pad(bits, (0, 0) * (x.ndim - 1) + (0, -len(x) % _ROWS)).view(x.dtype)


def _from_sign_and_magnitude(q: Tensor, folded: Tensor | None) -> Tensor:
    """As int4; or, since QuACK rounds each code times its folded scale to float8, as that."""
    _check("q", q, torch.uint8, len(q), q.shape[-1])
    codes = torch.stack([q & 15, q >> 4], -1).flatten(1).char()
    values = torch.where(codes < 8, codes, 8 - codes)
    if folded is None:
        codes = (values + 8).byte()
        return codes[:, ::2] | codes[:, 1::2] << 4
    _check("sf", folded, torch.bfloat16, len(q), values.shape[1] // 128)
    scaled: Tensor = values.unflatten(1, (-1, 128)) * folded.float()[..., None]
    return scaled.clamp(-_LARGEST, _LARGEST).to(_E4M3).flatten(1)


def _weight(
    act: Tensor,
    blob: Tensor,
    sf: Tensor,
    format: WeightFormat,
    group: int,
    tensor_scale: Tensor | None = None,
    has_zeros: bool = False,
) -> QuantizedWeight:
    if blob.ndim != 2:
        raise ValueError("blob: expected what this prepare_w4_weight gives, and not QuACK's own")
    rows, columns = len(blob), act.shape[1]
    _check("blob", blob, torch.uint8, rows, columns // codes_per_byte(format))
    groups, zeros = columns // group if group else 1, None
    _check("sf", sf, torch.uint8 if has_zeros else sf.dtype, groups * (3 if has_zeros else 1), rows)
    if has_zeros:
        sf, zeros = sf[: 2 * groups].view(groups, -1).view(torch.bfloat16), sf[2 * groups :]
    return QuantizedWeight(format, blob, sf, zeros, tensor_scale)
