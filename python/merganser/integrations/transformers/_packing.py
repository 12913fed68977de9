"""Finds the sequences of a packed batch once, for all layers of a model."""

from inspect import signature
from typing import Any

import torch

from merganser.integrations.transformers._modules import NAME, Module
from merganser.torch._uncompiled import uncompiled

_CACHES = ("cache", "past_key_values")  # Earlier releases of transformers have only the second.


def _text_positions(positions: torch.Tensor | None) -> torch.Tensor | None:
    if positions is not None and positions.ndim == 3:
        return positions[0] if len(positions) == 4 else None  # Text, and then an image's axes.
    return positions


@uncompiled("for one graph, pass cu_seq_lens_q, or else no position_ids")
def _boundaries(positions: torch.Tensor, batch: int) -> torch.Tensor | None:
    """Through all rows, if a position anywhere is no later than the one before it."""
    starts = torch.nn.functional.pad(positions.expand(batch, -1).diff() <= 0, (1, 0), value=True)
    edges = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
    return edges.int() if len(edges) > batch + 1 else None


def find_sequences(
    model: Module, positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A hook before the text model, which hands `cu_seq_lens_q` on to its layers."""
    names = list(signature(model.forward).parameters) if positional else []
    call = dict(zip(names, positional, strict=False)) | named
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if tokens is None:
        return None  # The model reports it.
    (batch, length), mask = tokens.shape[:2], call.get("attention_mask")
    boundaries, positions = call.get("cu_seq_lens_q"), _text_positions(call.get("position_ids"))
    if boundaries is not None:
        torch._assert_async(
            (boundaries[0] == 0)
            & (boundaries[-1] == batch * length)
            & (boundaries.diff() >= 0).all(),
            "[transformers] cu_seq_lens_q: expected it to rise from 0 to all rows' tokens together",
        )
    elif mask is None and positions is not None and length > 1:
        boundaries = _boundaries(positions, batch)
    if boundaries is None:
        return None
    if mask is not None and getattr(mask, "ndim", None) != 2:
        raise ValueError("[transformers] attention_mask: beside cu_seq_lens_q, expected [B, T]")
    if call.get("use_cache") or any(call.get(name) is not None for name in _CACHES):
        raise ValueError(
            "[transformers] a cache holds one sequence in each row, and this batch is packed "
            "(by cu_seq_lens_q, or position_ids that start again): pass use_cache=False"
        )
    call |= {"cu_seq_lens_q": boundaries.to(tokens.device), "use_cache": False}
    if mask is None and model.config._attn_implementation == NAME:
        # Given none, transformers would spell the sequences out in a mask of T x T.
        call["attention_mask"] = tokens.new_empty(batch, 1, 0, 0, dtype=torch.bool)
    return (), call
