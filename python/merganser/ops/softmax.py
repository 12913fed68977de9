"""Softmax over the last axis."""

from typing import Any

from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, Output
from merganser.ops.splits import by_rows

SOFTMAX_BACKWARD = Operator(
    "softmax_backward",
    lambda arguments: {"grad_x": Output.like(arguments["out"])},
    dense_rows=("out", "grad_out"),
    rowwise=("out", "grad_out", "grad_x"),
    splits=by_rows("out", "x"),
)


def _save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    return {"out": call["out"], "implementation": call["implementation"]}


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    return {"x": frontend.call(SOFTMAX_BACKWARD, **saved, grad_out=upstream["out"])[0]}


SOFTMAX = Operator(
    "softmax",
    lambda arguments: {"out": Output.like(arguments["x"])},
    gradient=Gradient((SOFTMAX_BACKWARD,), _save, _backward),
    dense_rows=("x",),
    rowwise=("x", "out"),
    splits=by_rows("x", "out"),
)


def softmax(frontend: Frontend[Array], /, x: Array, *, implementation: str | None = None) -> Array:
    """exp(x) / sum(exp(x)) over the last axis, computed in float32 and returned in x's dtype.

    Elements of -inf give zeros, and a row of nothing else gives NaN.

    Args:
        x: [..., N] in bfloat16, float16 or float32.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.softmax(torch.tensor([1.0, 1.0, -torch.inf]))
        tensor([0.5000, 0.5000, 0.0000])

    See docs/row-operators.md#softmax.
    """
    return frontend.call(SOFTMAX, x=x, implementation=implementation)[0]
