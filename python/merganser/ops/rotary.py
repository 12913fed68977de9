"""Rotary position embedding. docs/adding-an-operator.md goes through it as its example."""

from math import prod
from typing import Any

from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, Split, shape_of
from merganser.ops.splits import along, unless_broadcast

ANGLES = ("cos", "sin", "positions", "interleaved", "offset")


def splits_with_angles(call: Arguments, *heads: str) -> list[Split]:
    """Of operands that are [B, T, H, D]: by batches, by heads and by tokens."""

    def angles(axis: int) -> dict[str, int | None]:
        if call["positions"] is None:
            return unless_broadcast(call, axis - 3, "cos", "sin")
        return unless_broadcast(call, axis - 2, "positions")

    return [along(0, *heads) | angles(0), along(2, *heads), along(1, *heads) | angles(1)]


def _save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    return {name: call[name] for name in (*ANGLES, "inverse", "implementation")}


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    """The transpose of a rotation is the rotation back."""
    back = {**saved, "x": upstream["out"], "inverse": not saved["inverse"]}
    return {"x": frontend.call(ROTARY_EMBEDDING, **back)[0]}


ROTARY_EMBEDDING = Operator(
    "rotary_embedding",
    gradient=Gradient((), _save, _backward, constants=("cos", "sin")),
    splits=lambda call: splits_with_angles(call, "x", "out"),
    dense_rows=("x", "cos", "sin"),
    merges_leading_axes=False,
)


def _folded(
    frontend: Frontend[Array], name: str, array: Array, batches: tuple[int, ...], kept: int
) -> Array:
    """With one axis for those before its last `kept`, which broadcast to `batches`."""
    own, last = shape_of(array)[:-kept], shape_of(array)[-kept:]
    if len(batches) <= 1 or not own:
        return array
    pairs = zip(own[::-1], batches[::-1], strict=False)
    if len(own) > len(batches) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"[rotary_embedding] {name}: expected leading axes that broadcast to "
            f"{list(batches)}, got {list(own)}"
        )
    if prod(own) == 1:
        return frontend.reshape(array, last)
    return frontend.reshape(frontend.broadcast_to(array, batches + last), (prod(batches), *last))


def rotary_embedding(
    frontend: Frontend[Array],
    /,
    x: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    offset: int = 0,
    inverse: bool = False,
    implementation: str | None = None,
) -> Array:
    """Turns pair i of each head's channels by angle i of its token.

    The R channels from `offset` on turn, and the others are copied.

    Args:
        x: [..., T, H, D] in bfloat16, float16 or float32, with an even D.
        cos, sin: broadcast to [..., T, R / 2], or with `positions` [P, R / 2], in any one of those
            dtypes. They have no gradient.
        positions: broadcasts to [..., T]. One outside the tables makes the R channels NaN.
        interleaved: pair i is channels 2 i and 2 i + 1 of the R, and not i and i + R / 2.
        inverse: turn the other way.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> x = torch.tensor([[[1.0, 2.0]]])  # T = H = 1, D = 2
        >>> mg.rotary_embedding(x, cos=torch.zeros(1, 1), sin=torch.ones(1, 1))  # a quarter turn
        tensor([[[-2.,  1.]]])

    See docs/rotary.md.
    """
    shape = shape_of(x)
    folds = len(shape) == 3 or len(shape) > 4
    if positions is None:
        cos = _folded(frontend, "cos", cos, shape[:-3], 2)
        sin = _folded(frontend, "sin", sin, shape[:-3], 2)
    else:
        positions = _folded(frontend, "positions", positions, shape[:-3], 1)
    [out] = frontend.call(
        ROTARY_EMBEDDING,
        x=frontend.reshape(x, (prod(shape[:-3]), *shape[-3:])) if folds else x,
        cos=cos,
        sin=sin,
        positions=positions,
        interleaved=interleaved,
        offset=offset,
        inverse=inverse,
        implementation=implementation,
    )
    return frontend.reshape(out, shape) if folds else out
