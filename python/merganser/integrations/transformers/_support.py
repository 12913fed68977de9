"""Why a kernel should not take a call: it cannot run it, or PyTorch's own is faster on the card.

A model may be moved or cast after `patch`, so each call asks again. A reason holds no size, since
`torch.compile` may know sizes only as symbols.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._C import _is_any_autocast_enabled

from merganser import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])

_HALVES = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALVES, torch.float32)
_ALIGNMENT = 8  # Elements in the 16 bytes that TMA wants.
LARGEST_HEAD = 256

_tiers: dict[torch.device, str] = {}
_logged: set[str] = set()


def constant(function: _Function) -> _Function:
    """`torch.compile` runs it while tracing, and keeps the result."""
    marker: Any = torch.compiler.assume_constant_result
    return cast(_Function, marker(function))


@constant
def log_once(text: str) -> bool:
    if is_new := text not in _logged:
        _logged.add(text)
        logging.getLogger("merganser").warning(text)
    return is_new


def log_fallback(part: str, reason: str) -> None:
    log_once(f"[transformers] {part} runs transformers' own code: {reason}")


def _find_tier(device: torch.device) -> str:
    if device.type in ("cpu", "meta"):
        return "cpu"
    for card in _native.devices():
        if card.device == str(device):
            return next((x for x in ("sm90", "sm80") if f"attention.{x}" not in card.refusals), "")
    return ""


@constant
def tier_of(device: torch.device) -> str:
    """The best of "sm90", "sm80" and "cpu" that the device and the build have, or else ""."""
    if device not in _tiers:
        _tiers[device] = _find_tier(device)
    return _tiers[device]


def on_gpu(device: torch.device) -> bool:
    return tier_of(device) != "cpu"


def operand_dtype(x: torch.Tensor) -> torch.dtype:
    """That in which a product takes it."""
    if not _is_any_autocast_enabled():
        return x.dtype
    kind = x.device.type
    if kind in ("cuda", "cpu") and x.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def row_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """For norms, routing and the loss."""
    if not tier_of(device):
        return "no kernel runs on this device"
    return None if dtype in _FLOATS else "the kernels take only bfloat16, float16 and float32"


def half_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """For what runs on tensor cores."""
    if dtype == torch.float32 and on_gpu(device):
        return "on a GPU, float32 runs only under autocast"
    return row_refusal(device, dtype)


def product_refusal(device: torch.device, dtype: torch.dtype, *sizes: int) -> str | None:
    """For attention and matrix products, where only the Hopper kernels keep up with PyTorch's."""
    tier = tier_of(device)
    if tier == "sm80":
        return "PyTorch's kernel is faster on this card"
    if tier == "sm90":
        for size in sizes:
            if size % _ALIGNMENT:
                return "on a GPU, its sizes must be multiples of 8"
    return None if tier and dtype in _HALVES else half_refusal(device, dtype)


def attention_refusal(device: torch.device, dtype: torch.dtype, *heads: int) -> str | None:
    if max(heads) > LARGEST_HEAD and on_gpu(device):
        return "on a GPU, heads are at most 256 wide"
    return product_refusal(device, dtype, *heads)
