"""Expert parallelism: rows travel to the ranks that hold their experts, and back."""

from typing import Any

import torch

import merganser.torch as mg
from merganser._quantized_weight import QuantizedWeight
from merganser.ops.spec import shape_of
from merganser.torch.distributed._exchange import Group, communicates, exchanged, gathered, place_in


@communicates
def moe(
    x: torch.Tensor,
    gate_up: torch.Tensor | QuantizedWeight,
    down: torch.Tensor | QuantizedWeight,
    expert_ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    group: Group = None,
    **options: Any,
) -> torch.Tensor:
    """`merganser.torch.moe` for this rank's tokens, with the experts shared among the ranks.

    No token is dropped and nothing is padded, so the host waits for the counts of rows.

    Args:
        x, expert_ids, weights: of this rank's tokens, which may be any number. The ids count
            through all ranks' experts.
        gate_up, down: with E experts on every rank, rank r holds those from r * E. Their gradients
            are of all ranks' tokens.
        group: the default process group if None.
        options: the other arguments of `merganser.torch.moe`.

    Example:
        >>> from merganser.torch import distributed
        >>> x, gate_up, down = torch.randn(3, 8), torch.randn(4, 32, 8), torch.randn(4, 8, 16)
        >>> experts = 4 * torch.distributed.get_world_size()
        >>> weights, expert_ids = mg.route(torch.randn(3, experts), 2)
        >>> distributed.moe(x, gate_up, down, expert_ids, weights).shape
        torch.Size([3, 8])

    See docs/several-devices.md#moe.
    """
    if shape_of(expert_ids)[:-1] != shape_of(x)[:-1]:
        raise ValueError(
            f"[moe] expert_ids: expected x's leading axes {list(shape_of(x)[:-1])} and one more, "
            f"got {list(shape_of(expert_ids))}"
        )
    (rank, ranks), experts = place_in(group, "moe"), gate_up.shape[0]
    _refuse_unequal(experts, x.device, group)
    token_of_row, row_of_slot, sizes = mg.sort_by_expert(expert_ids, ranks * experts)
    counts = gathered(sizes, group).view(ranks, ranks, experts)  # from, to, the expert there
    traffic = counts.sum(-1).cpu()
    sent, received = traffic[rank].tolist(), traffic[:, rank].tolist()

    token_of_row = token_of_row[: sum(sent)]
    rows = exchanged(mg.gather_rows(x, token_of_row), sent, received, group)
    own_ids = torch.arange(experts, device=x.device).repeat(ranks)
    own_ids = own_ids.repeat_interleave(counts[:, rank].flatten(), output_size=len(rows))[:, None]
    ones = torch.ones(own_ids.shape, dtype=torch.float32, device=x.device)
    results = mg.moe(rows, gate_up, down, own_ids, ones, **options)
    return mg.combine_rows(exchanged(results, received, sent, group), row_of_slot, weights)


def _refuse_unequal(experts: int, device: torch.device, group: Group) -> None:
    """A collective on tensors of unequal sizes would hang or abort."""
    held = gathered(torch.full((), experts, device=device), group).tolist()
    if len(set(held)) > 1:
        raise ValueError(f"[moe] gate_up: expected as many experts on every rank, got {held}")
