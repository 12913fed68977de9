"""The entries for transformers' `AttentionInterface` and `AttentionMaskInterface`.

A mask passes between them in one of three forms. None is causal. [B, Tk] is causal with padded
keys. Four axes say all that is seen, unless they are empty, which stands for None.
"""

from typing import Any

import torch
from transformers.masking_utils import causal_mask_function, sdpa_mask

import merganser.torch as mg
from merganser.integrations.transformers._modules import NAME, Module, is_plain_linear, is_trained

_LATENT_SIZES = (512, 64)  # Those that `mla_attention` takes on a GPU.
_PAGE_STEP = 8  # Its Hopper kernel wants a page size that is a multiple of this.


def mask(
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    allow_is_causal_skip: bool = True,
    **rest: Any,
) -> torch.Tensor | None:
    ends_together = isinstance(q_offset, int) and q_offset + q_length == kv_length
    is_causal = mask_function is causal_mask_function and ends_together and not kv_offset
    if is_causal and allow_is_causal_skip:
        if attention_mask is None:
            return None
        if attention_mask.shape[1] == kv_length:
            is_idle = not torch.compiler.is_compiling() and attention_mask.all()
            return None if is_idle else attention_mask
    whole: torch.Tensor = sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        **rest | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False},
    )
    return whole


def kept_latent(self: Module, latent: torch.Tensor, rope: torch.Tensor) -> Any:
    """In place of `expand_kv`, so that `attention` can choose whether to expand."""
    if self.config._attn_implementation == NAME:
        return _Latent(latent, rope), None
    return type(self).expand_kv(self, latent, rope)


class _Latent:
    """The two parts of the keys, each [B, 1, Tk, channels]."""

    def __init__(self, latent: torch.Tensor, rope: torch.Tensor) -> None:
        self.latent, self.rope = latent, rope

    def can_decode(self, module: Module) -> bool:
        sizes = self.latent.shape[3], self.rope.shape[3]
        return (
            (sizes == _LATENT_SIZES or not self.latent.is_cuda)
            and is_plain_linear(module.kv_b_proj)
            and not is_trained(self.latent, self.rope, module.kv_b_proj.weight)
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
        values: torch.Tensor = mg.gemm(out[:, 0].transpose(0, 1), to_values, transpose_b=True)
        return values.transpose(0, 1)[:, None]


def _pages(
    q: torch.Tensor, keys: int, lengths: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The page table and the lengths, with each row of a cache as one page."""
    table = torch.arange(len(q), device=q.device)[:, None]
    return table, torch.full((len(q),), keys, device=q.device) if lengths is None else lengths


def _decode(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor | None, scale: float
) -> Any:
    if (
        seen is None
        and q.dtype == k.dtype == v.dtype
        and not torch.is_autocast_enabled(q.device.type)
    ):
        return mg.paged_attention(q, k, v, *_pages(q, k.shape[1]), scale=scale)
    # The heads that share keys become rows of one head, so that the cache is read once.
    rows = q[:, 0].unflatten(1, (k.shape[2], -1)).transpose(1, 2)
    out = mg.attention(rows, k, v, scale=scale, mask=None if seen is None else seen[:, None, None])
    return out.transpose(1, 2).flatten(1, 2)[:, None]


def attention(
    module: Module,
    query: torch.Tensor,
    key: torch.Tensor | _Latent,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    cu_seq_lens_q: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if dropout:
        raise NotImplementedError(
            f"[attention] dropout: there is none, and {dropout} was asked for"
        )
    q = query.transpose(1, 2)
    seen = None if attention_mask is None or attention_mask.numel() == 0 else attention_mask
    is_causal = seen is None or seen.ndim == 2
    seen = seen[:, None, None] if seen is not None and seen.ndim == 2 else seen
    masks_keys = seen is None or (seen.dtype == torch.bool and seen.shape[1] == 1)
    decodes = q.shape[1] == 1 and masks_keys and cu_seq_lens_q is None and not is_trained(q)
    keys_seen = seen[:, 0, 0].expand(len(q), -1) if decodes and seen is not None else None

    if isinstance(key, _Latent):
        if decodes and key.can_decode(module):
            return key.decode(module, q, keys_seen, scaling), None
        key, value = type(module).expand_kv(module, key.latent, key.rope)
    assert isinstance(key, torch.Tensor)
    k, v = key.transpose(1, 2), value.transpose(1, 2)
    if decodes and not is_trained(k, v):
        return _decode(q, k, v, keys_seen, scaling), None

    options: dict[str, Any] = {"scale": scaling, "causal": is_causal}
    if cu_seq_lens_q is not None:
        if not is_causal:
            raise NotImplementedError("[attention] cu_seq_lens_q: the mask must be a causal one")
        q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        options["cu_seqlens_q"] = cu_seq_lens_q
        seen = None if seen is None else seen.flatten()
    if seen is not None:
        options["mask" if seen.dtype == torch.bool else "bias"] = seen
    out = mg.attention(q, k, v, **options)
    return out.reshape(len(query), query.shape[2], *out.shape[2:]), None
