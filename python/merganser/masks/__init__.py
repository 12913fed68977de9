"""Masks for `attention` that are compiled once into empty, full and partial blocks.

    mask = masks.Causal() & (masks.Local(1024) | masks.Chunked(4096))
    out = mg.attention(q, k, v, mask=mask)

A mask has no length of its own, but for `Dense`. As with `causal=True`, the last query lies at the
last key, so query i has position i + Tk - Tq. A mask's `offset` is added to that.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from merganser.masks._blocks import CompiledMask, compiled
from merganser.masks._booleans import Booleans

__all__ = ["Causal", "Chunked", "CompiledMask", "Dense", "Local", "Mask", "PerHead"]

Window = tuple[int | None, int | None]

_FURTHEST_OFFSET = 1 << 31


class Mask:
    """Which keys each query sees. Masks are immutable, and combine with `&` and `|`.

    Example:
        >>> from merganser import masks
        >>> mask: masks.Mask = masks.Causal() & masks.Local(2, 2)
        >>> mask == masks.Local(2)
        True

    See docs/masks.md.
    """

    band: Window | None = None
    """For a `Local`, how many keys a query sees before and after its own. One may be negative."""

    def __init__(
        self, description: str, parts: Sequence[Any] = (), window: Window | None = None
    ) -> None:
        self.description = description
        """The whole mask as JSON. Equal masks share what is compiled, and tracers compare it."""
        self.window = window
        """The `window` of `attention` that says the same, if there is one."""
        self._parts = tuple(parts)  # keeps alive the booleans that the description names

    def __and__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        if self.window is not None and other.window is not None:
            return Local(*common_window(self.window, other.window))
        return self._joined("and", other)

    def __or__(self, other: "Mask") -> "Mask":
        if not isinstance(other, Mask):
            return NotImplemented
        return self._joined("or", other)

    def _joined(self, kind: str, other: "Mask") -> "Mask":
        """A chain stays flat, so that its length is not limited by recursion."""
        head = f'["{kind}", '
        if self.description.startswith(head):
            return Mask(f"{self.description[:-1]}, {other.description}]", (*self._parts, other))
        return Mask(f"{head}{self.description}, {other.description}]", (self, other))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self.description == other.description

    def __hash__(self) -> int:
        return hash(self.description)

    def __repr__(self) -> str:
        return f"Mask({self.description})"

    def compile(self, queries: int, keys: int) -> CompiledMask:
        """The blocks, as NumPy arrays. `attention` does this by itself."""
        return compiled(
            self.description, _whole("compile", "queries", queries), _whole("compile", "keys", keys)
        )


class Local(Mask):
    """A query sees its own key, `left` keys before it and `right` after it. None is no limit.

    Example:
        >>> from merganser import masks
        >>> q, v = torch.zeros(1, 4, 1, 4), torch.eye(4).view(1, 4, 1, 4)
        >>> out = mg.attention(q, v, v, mask=masks.Local(1))
        >>> (out[0, :, 0] > 0).int().tolist()  # the keys that each query saw
        [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]]

    See docs/masks.md#objects.
    """

    def __init__(self, left: int | None, right: int | None = 0, *, offset: int = 0) -> None:
        offset = _offset("Local", offset)
        left = None if left is None else _whole("Local", "left", left) - offset
        right = None if right is None else _whole("Local", "right", right) + offset
        ends = ["null" if end is None else str(end) for end in (left, right)]
        holds_own_key = all(end is None or end >= 0 for end in (left, right))
        window = (left, right) if holds_own_key else None
        super().__init__(f'["local", {ends[0]}, {ends[1]}]', window=window)
        self.band = (left, right)


class Causal(Local):
    """A query sees its own key and all before it.

    Example:
        >>> from merganser import masks
        >>> q, v = torch.zeros(1, 4, 1, 4), torch.eye(4).view(1, 4, 1, 4)
        >>> out = mg.attention(q, v, v, mask=masks.Causal())
        >>> (out[0, :, 0] > 0).int().tolist()  # the keys that each query saw
        [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]

    See docs/masks.md#objects.
    """

    def __init__(self, *, offset: int = 0) -> None:
        super().__init__(None, 0, offset=offset)


class Chunked(Mask):
    """Keys are cut into chunks of `size`, and a query sees all of its own key's chunk.

    Example:
        >>> from merganser import masks
        >>> q, v = torch.zeros(1, 4, 1, 4), torch.eye(4).view(1, 4, 1, 4)
        >>> out = mg.attention(q, v, v, mask=masks.Chunked(2))
        >>> (out[0, :, 0] > 0).int().tolist()  # the keys that each query saw
        [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]]

    See docs/masks.md#objects.
    """

    def __init__(self, size: int, *, offset: int = 0) -> None:
        size = _whole("Chunked", "size", size, lowest=1)
        super().__init__(f'["chunked", {size}, {_offset("Chunked", offset)}]')


class Dense(Mask):
    """Any mask, from booleans that are true where a query sees a key. They are copied.

    Args:
        booleans: a NumPy, PyTorch or JAX array that broadcasts to [B, H, Tq, Tk].
        block: how many queries and keys each boolean stands for, so that the last two sizes are
            ceil(Tq / block) and ceil(Tk / block).

    Example:
        >>> from merganser import masks
        >>> q, v = torch.zeros(1, 4, 1, 4), torch.eye(4).view(1, 4, 1, 4)
        >>> out = mg.attention(q, v, v, mask=masks.Dense(torch.eye(2) == 0, block=2))
        >>> (out[0, :, 0] > 0).int().tolist()  # the keys that each query saw
        [[0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]]

    See docs/masks.md#objects.
    """

    def __init__(self, booleans: Any, block: int = 1) -> None:
        held = Booleans.of(booleans)
        size = _whole("Dense", "block", block, lowest=1)
        super().__init__(f'["dense", "{held.digest}", {size}]', (held,))


class PerHead(Mask):
    """A mask for each head of the queries.

    Example:
        >>> from merganser import masks
        >>> q, v = torch.zeros(1, 4, 2, 4), torch.eye(4).view(1, 4, 1, 4)
        >>> out = mg.attention(q, v, v, mask=masks.PerHead([masks.Causal(), masks.Local(0)]))
        >>> (out[0, :, 1] > 0).int().tolist()  # the keys that each query saw in head 1
        [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]

    See docs/masks.md#objects.
    """

    def __init__(self, heads: Sequence[Mask]) -> None:
        heads = tuple(heads)
        if not heads or not all(isinstance(mask, Mask) for mask in heads):
            raise TypeError(f"[PerHead] heads: expected one or more masks, got {heads}")
        super().__init__(f'["heads", {", ".join([mask.description for mask in heads])}]', heads)


def common_window(first: Window, second: Window) -> Window:
    left, right = (
        a if b is None else b if a is None else min(a, b)
        for a, b in zip(first, second, strict=True)
    )
    return left, right


def _offset(owner: str, value: Any) -> int:
    offset = _whole(owner, "offset", value, lowest=-_FURTHEST_OFFSET)
    if offset > _FURTHEST_OFFSET:
        raise ValueError(f"[{owner}] offset: expected at most {_FURTHEST_OFFSET}, got {offset}")
    return offset


def _whole(owner: str, name: str, value: Any, lowest: int = 0) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"[{owner}] {name}: expected int, got {type(value).__name__}")
    if value < lowest:
        raise ValueError(f"[{owner}] {name}: expected at least {lowest}, got {value}")
    return int(value)
