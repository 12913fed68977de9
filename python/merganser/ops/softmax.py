"""Softmax over the last axis."""

from merganser.ops.spec import Array, Frontend, Gradient, Operator
from merganser.ops.splits import by_rows

SOFTMAX_BACKWARD = Operator(
    "softmax_backward",
    dense_rows=("out", "grad_out"),
    rowwise=("out", "grad_out", "grad_x"),
    splits=by_rows("out", "x"),
)
SOFTMAX = Operator(
    "softmax",
    gradient=Gradient.of(SOFTMAX_BACKWARD),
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
