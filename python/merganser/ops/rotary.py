"""Rotary position embedding. docs/adding-an-operator.md goes through it as its example."""

from math import prod
from typing import Any

from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, shape_of
from merganser.ops.splits import along


def _save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    return {name: call[name] for name in ("cos", "sin", "inverse", "implementation")}


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    """The transpose of a rotation is the rotation back."""
    back = {**saved, "x": upstream["out"], "inverse": not saved["inverse"]}
    return {"x": frontend.call(ROTARY_EMBEDDING, **back)[0]}


ROTARY_EMBEDDING = Operator(
    "rotary_embedding",
    gradient=Gradient((), _save, _backward, constants=("cos", "sin")),
    splits=lambda _: [
        along(0, "x", "out"),
        along(2, "x", "out"),
        along(1, "x", "out") | along(0, "cos", "sin"),
    ],
    dense_rows=("x",),
    merges_leading_axes=False,
)


def rotary_embedding(
    frontend: Frontend[Array],
    /,
    x: Array,
    cos: Array,
    sin: Array,
    *,
    inverse: bool = False,
    implementation: str | None = None,
) -> Array:
    """Turns channels i and i + D / 2 of each head by angle i of its token, as Llama does.

    Args:
        x: [..., T, H, D] in bfloat16, float16 or float32, with an even D.
        cos, sin: [T, D / 2] in float32. They have no gradient.
        inverse: turn the other way.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> x = torch.tensor([[[1.0, 2.0]]])  # T = H = 1, D = 2
        >>> mg.rotary_embedding(x, cos=torch.zeros(1, 1), sin=torch.ones(1, 1))  # a quarter turn
        tensor([[[-2.,  1.]]])

    See docs/row-operators.md#rotary-position-embedding.
    """
    shape = shape_of(x)
    folds = len(shape) == 3 or len(shape) > 4
    [out] = frontend.call(
        ROTARY_EMBEDDING,
        x=frontend.reshape(x, (prod(shape[:-3]), *shape[-3:])) if folds else x,
        cos=cos,
        sin=sin,
        inverse=inverse,
        implementation=implementation,
    )
    return frontend.reshape(out, shape) if folds else out
