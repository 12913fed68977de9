"""Attention and its gradients in float64."""

from itertools import pairwise

import torch

from cases.record import gradients_of
from merganser import masks

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
NO_KEY = -7.0
"""Stands for an lse of -inf, which has no relative error."""


def within(i, j, left, right):
    seen = torch.ones(len(i), len(j), dtype=torch.bool)
    if left not in (None, -1):
        seen &= j >= i - left
    if right not in (None, -1):
        seen &= j <= i + right
    return seen


def visible(queries, keys, causal, window, mask, segment_ids, cu_seqlens_q, cu_seqlens_k):
    """Booleans that broadcast to [B, H, Tq, Tk], and which queries lie in a sequence."""
    of_queries = [0, queries] if cu_seqlens_q is None else cu_seqlens_q.tolist()
    of_keys = [0, keys] if cu_seqlens_q is None else of_queries
    of_keys = of_keys if cu_seqlens_k is None else cu_seqlens_k.tolist()
    seen = torch.zeros(queries, keys, dtype=torch.bool)
    inside = torch.zeros(queries, dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(of_queries), pairwise(of_keys), strict=True):
        i, j = torch.arange(d - (b - a), d)[:, None], torch.arange(c, d)
        seen[a:b, c:d] = within(i, j, *(window or (None, None))) & ((j <= i) | (not causal))
        inside[a:b] = True
    if isinstance(mask, masks.Mask):
        mask = mask.rule(torch.arange(keys - queries, keys)[:, None], torch.arange(keys))
    if mask is not None:
        seen = seen & mask
    if segment_ids is not None:
        own, theirs = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        seen = seen & (own[..., None, :, None] == theirs[..., None, None, :])
    return seen, inside


def exact(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    window=None,
    mask=None,
    segment_ids=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    bias=None,
    softcap=None,
    sinks=None,
    **_,
):
    """The output and lse, in float64. NaN stands only where nothing may look."""
    q, k, v = (x.double().nan_to_num().transpose(-3, -2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        logits = logits + bias.double()
    if softcap is not None:
        logits = (softcap * (logits / softcap).tanh()).where(logits != -torch.inf, -torch.inf)
    seen, inside = visible(
        *logits.shape[-2:], causal, window, mask, segment_ids, cu_seqlens_q, cu_seqlens_k
    )
    sink = torch.tensor(-torch.inf) if sinks is None else sinks[:, None]
    sink = sink.double().where(inside, -torch.inf).expand(logits.shape[:-1])
    logits = torch.cat([logits.where(seen, -torch.inf), sink[..., None]], -1)
    empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.where(~empty, 0)
    # Even in float64, the gradient of logsumexp is wrong at float32's lowest value.
    top = logits.detach().amax(-1)
    lse = top + (logits - top[..., None]).logsumexp(-1)
    out = logits.softmax(-1)[..., :-1].where(~empty, 0) @ v
    return out.transpose(-3, -2), lse.where(~empty[..., 0], -torch.inf).mT


def reference(**arguments):
    out, lse = exact(**arguments)
    return [out, lse.nan_to_num(neginf=NO_KEY)]


def comparable(outputs):
    return [outputs["out"], outputs["lse"].where(outputs["lse"] != -torch.inf, NO_KEY)]


def backward_reference(grad_out, grad_lse, **arguments):
    leaves = {
        name: arguments[name].double().requires_grad_()
        for name in DIFFERENTIABLE
        if arguments.get(name) is not None
    }
    outputs = reference(**arguments | leaves)
    of_lse = torch.zeros_like(outputs[1]) if grad_lse is None else grad_lse.nan_to_num()
    return gradients_of(outputs, list(leaves.values()), [grad_out.nan_to_num(), of_lse])
