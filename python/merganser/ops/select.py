"""The largest elements of each row, and a router that is built on them."""

from typing import Any, Literal

from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator
from merganser.ops.splits import by_rows

TOP_K_BACKWARD = Operator(
    "top_k_backward",
    sizes=("columns",),
    dense=("grad_values", "indices", "values"),
    rowwise=("grad_values", "indices", "values", "grad_x"),
    splits=by_rows("indices", "values", "x"),
)


def _save_top_k(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    return {
        "indices": call["indices"],
        "values": call["values"] if call["softmax"] else None,
        "columns": call["x"].shape[-1],
        "implementation": "sm80" if call["implementation"] == "sm90" else call["implementation"],
    }


TOP_K = Operator(
    "top_k",
    gradient=Gradient.of(TOP_K_BACKWARD, _save_top_k),
    dense_rows=("x",),
    rowwise=("x", "values", "indices"),
    splits=by_rows("x", "values", "indices"),
)

ROUTE_BACKWARD = Operator(
    "route_backward",
    dense_rows=("logits",),
    dense=("expert_ids", "grad_weights"),
    rowwise=("logits", "expert_ids", "grad_weights", "grad_logits"),
    splits=by_rows("logits", "weights", "expert_ids"),
)


def _save_route(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    kept = ("logits", "expert_ids", "scoring", "renormalize", "scale", "implementation")
    return {name: call[name] for name in kept} | {"repeats": call["table"] is not None}


ROUTE = Operator(
    "route",
    gradient=Gradient.of(ROUTE_BACKWARD, _save_route),
    dense_rows=("logits",),
    dense=("bias", "token_ids"),
    rowwise=("logits", "token_ids", "weights", "expert_ids"),
    splits=by_rows("logits", "token_ids", "weights", "expert_ids"),
)


def top_k(
    frontend: Frontend[Array],
    /,
    x: Array,
    k: int,
    *,
    sorted: bool = True,
    softmax: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """The k largest elements of the last axis, and their int32 indices.

    It is exact. NaN is the largest value, the two zeros are equal, and ties go to the lower index.

    Args:
        x: [..., N] in bfloat16, float16 or float32.
        k: from 0 to N.
        sorted: largest first. Otherwise in any order, which a repeated call repeats.
        softmax: return the softmax of the k values in their place.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.top_k(torch.tensor([1.0, 5.0, 3.0, 5.0]), 3)
        (tensor([5., 5., 3.]), tensor([1, 3, 2], dtype=torch.int32))

    See docs/top-k.md.
    """
    values, indices = frontend.call(
        TOP_K, x=x, k=k, sorted=sorted, softmax=softmax, implementation=implementation
    )
    return values, indices


def route(
    frontend: Frontend[Array],
    /,
    logits: Array,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    table: Array | None = None,
    token_ids: Array | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """The float32 weights and int32 ids of each token's k experts, best first.

    Experts are chosen by score + bias, in the order of `top_k`, and weighted by score.

    Args:
        logits: [..., E] in bfloat16, float16 or float32.
        scoring: how logits become scores.
        bias: [E]. It only steers the choice, and so receives no gradient.
        groups: the experts form this many equal runs, ranked by the sum of their best two.
        top_groups: experts are chosen from this many groups.
        renormalize: divide by the sum of the chosen scores, plus 1e-20.
        scale: multiplies the weights.
        table, token_ids: [V, k] and [...]. A token's experts are then its row of the table, in that
            order, as in DeepSeek-V4's first layers. There is no bias, and there are no groups.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.route(torch.tensor([[0.0, 2.0, -1.0, 1.0]]), 2)
        (tensor([[0.7311, 0.2689]]), tensor([[1, 3]], dtype=torch.int32))

    See docs/top-k.md#route.
    """
    weights, expert_ids = frontend.call(
        ROUTE,
        logits=logits,
        bias=bias,
        table=table,
        token_ids=token_ids,
        k=k,
        scoring=scoring,
        groups=groups,
        top_groups=top_groups,
        renormalize=renormalize,
        scale=scale,
        implementation=implementation,
    )
    return weights, expert_ids
