"""Whether a tensor may become its own gradient.

Autograd notices that a saved tensor has been overwritten by its version, but checks none for one
that was saved under hooks, as by non-reentrant checkpointing or `save_on_cpu`.
"""

from typing import Any

import torch
from torch._C._autograd import _get_sequence_nr, _top_saved_tensors_default_hooks


def hooks_are_active() -> bool:
    return _top_saved_tensors_default_hooks(True) is not None


def _saved_under_hooks(node: Any) -> bool:
    """Whether it may have kept its own result so."""
    saved = [getattr(node, "_raw_saved_result", None), *getattr(node, "_raw_saved_tensors", ())]
    return any(x is not None and x.unpack_hook is not None for x in saved)


def why_kept(tensor: torch.Tensor) -> str | None:
    """Why overwriting it might spoil another gradient with no error."""
    if hooks_are_active():
        return "under saved-tensor hooks, as in checkpointing, which check no versions"
    source = (tensor if tensor._base is None else tensor._base).grad_fn
    if source is None:
        return None
    if _saved_under_hooks(source):
        return "since the logits were made under saved-tensor hooks, which check no versions"
    # Hooks that have ended leave no sign, so nothing but views may have been recorded since.
    node, steps = tensor.grad_fn, 1
    while node is not None and node is not source:
        node, steps = node.next_functions[0][0], steps + 1
    if _get_sequence_nr() - source._sequence_nr() > steps:
        return "since autograd has recorded other steps after the logits, which may have saved them"
    return None
