"""Moving the rows of a mixture-of-experts layer to their experts and back."""

from math import prod
from typing import Any

from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    Split,
    gradients_from,
    shape_of,
    wants,
)
from merganser.ops.splits import along, by_rows


def _flat(frontend: Frontend[Array], rows: Array) -> Array:
    """[..., D] as [N, D]."""
    shape = shape_of(rows)
    return frontend.reshape(rows, (prod(shape[:-1]), shape[-1])) if len(shape) > 2 else rows


def _merged(frontend: Frontend[Array], rows: Array) -> Array:
    """A copy, if its leading axes do not merge into one. Sharded ones are not to be merged."""
    if len(shape_of(rows)) <= 2 or frontend.may_be_split(rows):
        return rows
    return frontend.reshape(_flat(frontend, rows), shape_of(rows))


def _keep(call: Arguments, *names: str) -> dict[str, Any]:
    return {name: call[name] for name in (*names, "implementation")}


def _save_gather(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    return _keep(call, "indices") | {"num_rows": call["x"].shape[0]}


def _gather_backward(
    frontend: Frontend[Any], saved: Arguments, upstream: Arguments
) -> dict[str, Any]:
    return {"x": scatter_rows(frontend, upstream["out"], **saved)}


def _scatter_backward(
    frontend: Frontend[Any], saved: Arguments, upstream: Arguments
) -> dict[str, Any]:
    return {"x": gather_rows(frontend, upstream["out"], **saved)}


def _save_combine(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    needs_y = call["weights"] is not None and wants(call, "weights")
    return _keep(call, "row_of_slot", "weights", "token_of_row", "wanted") | {
        "y": call["y"] if needs_y else None,
        "num_rows": call["y"].shape[0],
    }


def _combine_backward(
    frontend: Frontend[Any], saved: Arguments, upstream: Arguments
) -> dict[str, Any]:
    grad_out = _merged(frontend, upstream["out"])
    return gradients_from(frontend, COMBINE_ROWS_BACKWARD, **saved, grad_out=grad_out)


def _indexed(call: Arguments, rows: str) -> list[Split]:
    """Along each axis of the indices with the rows that they go with, and by columns."""
    axes = range(len(shape_of(call["indices"])))
    return [*(along(axis, "indices", rows) for axis in axes), along(-1, "x", "out")]


def _combine_splits(call: Arguments) -> list[Split]:
    tokens = by_rows("row_of_slot", "weights", "out")(call) if call["token_of_row"] is None else []
    return [*tokens, along(-1, "y", "out")]


SORT_BY_EXPERT = Operator("sort_by_expert", dense=("expert_ids",))
# Each of these two is the other's backward pass, so a front end needs both.
GATHER_ROWS = Operator(
    "gather_rows",
    gradient=Gradient((), _save_gather, _gather_backward),
    dense_rows=("x",),
    dense=("indices",),
    rowwise=("indices", "out"),
    splits=lambda call: _indexed(call, "out"),
)
SCATTER_ROWS = Operator(
    "scatter_rows",
    gradient=Gradient((), lambda _, call: _keep(call, "indices"), _scatter_backward),
    sizes=("num_rows",),
    splits=lambda call: _indexed(call, "x"),
    dense_rows=("x",),
    dense=("indices",),
)
COMBINE_ROWS_BACKWARD = Operator(
    "combine_rows_backward",
    selective=True,
    sizes=("num_rows",),
    splits=_combine_splits,
    dense_rows=("grad_out", "y"),
    dense=("row_of_slot", "weights"),
)
COMBINE_ROWS = Operator(
    "combine_rows",
    gradient=Gradient((COMBINE_ROWS_BACKWARD,), _save_combine, _combine_backward),
    selective=True,
    splits=_combine_splits,
    dense_rows=("y",),
    dense=("row_of_slot", "weights"),
)


def sort_by_expert(
    frontend: Frontend[Array],
    /,
    expert_ids: Array,
    num_experts: int,
    *,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """Gives each slot a row, in the order of the experts and then of the slots.

    Args:
        expert_ids: [..., K] in int32 or int64, for the K slots of each token. A slot whose id is
            negative is dropped. Tokens are numbered through all leading axes.
        num_experts: at most 4096.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        In int32: `token_of_row`, with an entry for each slot and -1 past the rows that are used;
        `row_of_slot`, [..., K] with -1 for a dropped slot and 2^31 - 1 for an id that is too large;
        and `group_sizes`, [num_experts].

    Example:
        >>> maps = mg.sort_by_expert(torch.tensor([[2, 0], [0, -1]]), 3)
        >>> [x.tolist() for x in maps]  # token_of_row, row_of_slot, group_sizes
        [[0, 1, 0, -1], [[2, 0], [1, -1]], [2, 0, 1]]

    See docs/routing.md.
    """
    token_of_row, row_of_slot, group_sizes = frontend.call(
        SORT_BY_EXPERT,
        expert_ids=expert_ids,
        num_experts=num_experts,
        implementation=implementation,
    )
    return token_of_row, row_of_slot, group_sizes


def gather_rows(
    frontend: Frontend[Array], /, x: Array, indices: Array, *, implementation: str | None = None
) -> Array:
    """out[i] = x[indices[i]], of shape [..., D].

    Args:
        x: [N, D] in bfloat16, float16 or float32. Several leading axes count as one.
        indices: [...] in int32 or int64. A negative one gives zeros, and one too large NaN.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.gather_rows(torch.tensor([[1.0], [2.0]]), torch.tensor([1, -1, 0])).tolist()
        [[2.0], [0.0], [1.0]]

    See docs/routing.md.
    """
    return frontend.call(
        GATHER_ROWS, x=_flat(frontend, x), indices=indices, implementation=implementation
    )[0]


def scatter_rows(
    frontend: Frontend[Array],
    /,
    x: Array,
    indices: Array,
    num_rows: int,
    *,
    implementation: str | None = None,
) -> Array:
    """out[n] = the sum of the x[i] with indices[i] == n, in float32 and in the order of i.

    Args:
        x: [..., D] in bfloat16, float16 or float32.
        indices: [...] in int32 or int64. A negative one drops its row.
        num_rows: the result is [num_rows, D], with zeros in the rows that no index names.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.scatter_rows(torch.tensor([[1.0], [2.0]]), torch.tensor([2, 2]), 3).tolist()
        [[0.0], [0.0], [3.0]]

    See docs/routing.md.
    """
    return frontend.call(
        SCATTER_ROWS,
        x=_merged(frontend, x),
        indices=indices,
        num_rows=num_rows,
        implementation=implementation,
    )[0]


def combine_rows(
    frontend: Frontend[Array],
    /,
    y: Array,
    row_of_slot: Array,
    weights: Array | None = None,
    *,
    token_of_row: Array | None = None,
    implementation: str | None = None,
) -> Array:
    """out[t] = the sum over j of weights[t, j] * y[row_of_slot[t, j]], in float32 and that order.

    Args:
        y: [N, D] in bfloat16, float16 or float32. Several leading axes count as one.
        row_of_slot: [..., K] in int32 or int64. A negative one adds nothing, whatever its weight,
            and one that is too large makes its token NaN.
        weights: [..., K] in any of y's possible dtypes; ones if absent.
        token_of_row: [N], from the same `sort_by_expert` as `row_of_slot`. It spares the backward
            pass a sort.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> y, weights = torch.tensor([[4.0], [8.0]]), torch.tensor([[0.75, 0.25]])
        >>> mg.combine_rows(y, torch.tensor([[1, 0]]), weights)
        tensor([[7.]])

    See docs/routing.md.
    """
    return frontend.call(
        COMBINE_ROWS,
        y=_flat(frontend, y),
        row_of_slot=row_of_slot,
        weights=weights,
        token_of_row=token_of_row,
        implementation=implementation,
    )[0]
