"""Finds the sequences of a packed batch once, for all layers of a model."""

from typing import Any

import torch

from merganser.integrations.transformers._modules import NAME, Module

# Those of every family's text model.
_POSITIONAL = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "past_key_values",
    "inputs_embeds",
    "use_cache",
)


def _boundaries(positions: torch.Tensor | None, batch: int) -> torch.Tensor | None:
    """Through all rows, if a position anywhere does not follow the one before it."""
    if positions is not None and positions.ndim == 3:
        positions = positions[0] if len(positions) == 4 else None  # Text, and then an image's axes.
    if positions is None or positions.shape[1] < 2:
        return None
    starts = torch.nn.functional.pad(positions.expand(batch, -1).diff() != 1, (1, 0), value=True)
    edges = torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]
    return edges.int() if len(edges) > batch + 1 else None


def find_sequences(
    model: Module, positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A hook before the text model, which hands `cu_seq_lens_q` on to its layers."""
    call = dict(zip(_POSITIONAL, positional, strict=False)) | named
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if tokens is None:
        return None  # The model reports it.
    boundaries, is_padded = call.get("cu_seq_lens_q"), call.get("attention_mask") is not None
    if boundaries is None and not is_padded:
        boundaries = _boundaries(call.get("position_ids"), len(tokens))
    if boundaries is None:
        return None
    if call.get("use_cache") or call.get("past_key_values") is not None:
        raise ValueError(
            "[transformers] a cache holds one sequence in each row, and this batch is packed "
            "(by cu_seq_lens_q, or position_ids that start again): pass use_cache=False"
        )
    call |= {"cu_seq_lens_q": boundaries.to(tokens.device), "use_cache": False}
    if not is_padded and model.config._attn_implementation == NAME:
        # Given none, transformers would spell the sequences out in a mask of T x T.
        call["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    return (), call
