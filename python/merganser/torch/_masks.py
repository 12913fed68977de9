"""The tensors of `merganser.masks` objects, kept on each device that has used them."""

from functools import lru_cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from merganser.masks._blocks import CACHED_MASKS, compiled

Tensors = tuple[torch.Tensor, ...]

# A CUDA graph holds addresses, so what it has captured must outlive the cache.
_captured: dict[tuple[str, int, int, torch.device], Tensors] = {}


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@lru_cache(CACHED_MASKS)
def _upload(description: str, queries: int, keys: int, device: torch.device) -> Tensors:
    if _is_capturing(device):
        raise RuntimeError(
            "[attention] mask: it cannot be copied to the GPU while a graph is captured; make the "
            "same call once before"
        )
    # Later calls use them too, so no mode or transform of this call may leave its mark on them.
    with torch.inference_mode(False), _disable_current_modes(), torch._C._DisableFuncTorch():
        return tuple(torch.tensor(x, device=device) for x in compiled(description, queries, keys))


def block_mask(description: str, queries: int, keys: int, device: torch.device) -> Tensors:
    key = (description, queries, keys, device)
    tensors = _captured.get(key) or _upload(*key)
    if _is_capturing(device):
        _captured[key] = tensors
    return tensors


# As torch.compiler.assume_constant_result, which would import all of Dynamo: run it while tracing.
block_mask._dynamo_marked_constant = True  # type: ignore[attr-defined]
