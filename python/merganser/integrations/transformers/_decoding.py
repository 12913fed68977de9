"""Attention of one new token to a cache of transformers'."""

from typing import Any

import torch

import merganser.torch as mg
from merganser.integrations.transformers._modules import NAME, Module, is_plain_linear, is_trained
from merganser.integrations.transformers._support import on_gpu

_LATENT_SIZES = (512, 64)  # Those that `mla_attention` takes on a GPU.
_PAGE_STEP = 8  # Its Hopper kernel wants a page size that is a multiple of this.


def kept_latent(self: Module, latent: torch.Tensor, rope: torch.Tensor) -> Any:
    """In place of `expand_kv`, so that `attention` can choose whether to expand."""
    if self.config._attn_implementation == NAME:
        return Latent(latent, rope), None
    return type(self).expand_kv(self, latent, rope)


class Latent:
    """The two parts of the keys, each [B, 1, Tk, channels]."""

    def __init__(self, latent: torch.Tensor, rope: torch.Tensor) -> None:
        self.latent, self.rope = latent, rope

    def can_decode(self, module: Module) -> bool:
        sizes = self.latent.shape[3], self.rope.shape[3]
        up = module.kv_b_proj
        return (
            (sizes == _LATENT_SIZES or not on_gpu(self.latent.device))
            and is_plain_linear(up)
            and up.bias is None
            and not is_trained(self.latent, self.rope, up.weight)
        )

    def decode(
        self, module: Module, q: torch.Tensor, seen: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        """Takes the up-projection to the query and the output, and not to every key."""
        (batch, _, heads, _), (*_, keys, rank) = q.shape, self.latent.shape
        sizes = module.qk_nope_head_dim, module.v_head_dim
        to_keys, to_values = module.kv_b_proj.weight.view(heads, -1, rank).split(sizes, 1)
        absorbed = mg.gemm(q[:, 0, :, : sizes[0]].transpose(0, 1), to_keys).transpose(0, 1)
        q = torch.cat([absorbed[:, None], q[..., sizes[0] :].to(absorbed.dtype)], -1)

        cache = q.new_empty(batch, keys + -keys % _PAGE_STEP, q.shape[3])
        parts, lengths = (self.latent[:, 0], self.rope[:, 0]), None
        if seen is not None:  # The keys that are seen go first.
            order, lengths = (~seen).argsort(stable=True)[..., None], seen.sum(1)
            parts = (parts[0].take_along_dim(order, 1), parts[1].take_along_dim(order, 1))
        cache[:, :keys, :rank], cache[:, :keys, rank:] = parts
        out = mg.mla_attention(q, cache, *_pages(q, keys, lengths), scale=scale, value_dim=rank)
        values = mg.gemm(out[:, 0].transpose(0, 1), to_values, transpose_b=True)
        return values.transpose(0, 1)[:, None]


def _pages(
    q: torch.Tensor, keys: int, lengths: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The page table and the lengths, with each row of a cache as one page."""
    batch, device = q.shape[0], q.device
    table = torch.arange(batch, device=device).unsqueeze(1)
    return table, torch.full((batch,), keys, device=device) if lengths is None else lengths


def decode(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor | None, scale: float
) -> Any:
    if (
        seen is None
        and q.dtype == k.dtype == v.dtype
        and k.stride(3) == v.stride(3) == 1
        and not torch.is_autocast_enabled(q.device.type)
    ):
        return mg.paged_attention(q, k, v, *_pages(q, k.shape[1]), scale=scale)
    # The heads that share keys become rows of one head, so that the cache is read once.
    rows = q[:, 0].unflatten(1, (k.shape[2], -1)).transpose(1, 2)
    out = mg.attention(rows, k, v, scale=scale, mask=None if seen is None else seen[:, None, None])
    return out.transpose(1, 2).flatten(1, 2)[:, None]
