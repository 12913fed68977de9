"""Attention in PyTorch, for the calls that the kernels do not take."""

from typing import NamedTuple

import torch
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from merganser.integrations.transformers._modules import Module
from merganser.integrations.transformers._packing import sequence_ids


class Options(NamedTuple):
    """All that a call asks for. Masks and biases broadcast to [B, H, Tq, Tk]."""

    scale: float
    causal: bool
    window: int | None
    """How far from its own key a query sees."""
    seen: torch.Tensor | None
    bias: torch.Tensor | None
    boundaries: tuple[torch.Tensor, torch.Tensor] | None
    """Of the queries and of the keys, through all rows."""
    softcap: float | None
    """It comes before the bias."""
    sinks: torch.Tensor | None
    """[H], or [B, H, Tq, 1]."""
    dropout: float
    wants_weights: bool


def _whole_mask(o: Options, query: torch.Tensor, keys: int) -> torch.Tensor | None:
    batch, queries, device = query.shape[0], query.shape[-2], query.device
    limits = [] if o.seen is None else [o.seen]
    own = torch.arange(queries, device=device)[None] + (keys - queries)
    if o.boundaries is not None:
        of_queries, of_keys = o.boundaries
        ids = sequence_ids(of_queries, batch, queries)
        limits.append(ids[:, None, :, None] == sequence_ids(of_keys, batch, keys)[:, None, None])
        rows = torch.arange(1, batch + 1, device=device)[:, None]
        own = own + (of_keys - of_queries)[ids] - rows * (keys - queries)
    own, key = own[:, None, :, None], torch.arange(keys, device=device)
    if o.causal:
        limits.append(key <= own)
    if o.window is not None:
        limits.append((key >= own - o.window) & (key <= own + o.window))
    seen = None
    for limit in limits:
        seen = limit if seen is None else seen & limit
    return seen


def _with_weights(
    o: Options, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    k, v = (repeat_kv(x, q.shape[1] // x.shape[1]) for x in (k, v))
    scores = q @ k.mT * o.scale
    if o.softcap:
        scores = o.softcap * (scores / o.softcap).tanh()
    if o.bias is not None:
        scores = scores + o.bias
    if seen is not None:
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
    if o.sinks is not None:
        sinks = o.sinks[:, None, None] if o.sinks.ndim == 1 else o.sinks
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
    weights = torch.nn.functional.dropout(weights[..., : k.shape[2]].to(v.dtype), o.dropout)
    return (weights @ v).transpose(1, 2).contiguous(), weights


def attention(
    module: Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, o: Options
) -> tuple[torch.Tensor, torch.Tensor | None]:
    needs_scores = o.wants_weights or o.softcap or o.sinks is not None
    queries, keys = query.shape[-2], key.shape[-2]
    is_plain = all(x is None for x in (o.window, o.seen, o.bias, o.boundaries))
    needs_no_mask = is_plain and not needs_scores and (queries == 1 or queries == keys)
    mask = None if needs_no_mask else _whole_mask(o, query, keys)
    if needs_scores:
        return _with_weights(o, query, key, value, mask)
    if o.bias is not None:
        least = torch.finfo(o.bias.dtype).min
        mask = o.bias if mask is None else torch.where(mask, o.bias, least)
    return sdpa_attention_forward(
        module, query, key, value, mask, dropout=o.dropout, scaling=o.scale, is_causal=o.causal
    )
