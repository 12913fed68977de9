"""The value that holds a packed weight, in either framework."""

from dataclasses import dataclass
from typing import Any


def codes_per_byte(format: str) -> int:
    return 1 if format in ("int8", "fp8") else 2


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A weight of 4 or 8 bits, as `pack_weight` and `quantize_weight` make it.

    It passes through `torch.compile`, and is a pytree in JAX. Its inner layout is private and may
    change between releases, so store a checkpoint's codes instead.

    Example:
        >>> packed: merganser.QuantizedWeight = mg.quantize_weight(torch.randn(16, 64), "mxfp4")
        >>> packed.shape, packed.format, packed.nbytes
        ((16, 64), 'mxfp4', 544)

    See docs/quantized.md.
    """

    format: str
    # As in merganser/quantized.h. No size is kept apart from them, so they can be cut and stacked.
    _codes: Any
    _scales: Any
    _zeros: Any = None
    _tensor_scale: Any = None
    _padding: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the dequantised weight."""
        *leading, row_bytes = self._codes.shape
        return (*leading, row_bytes * codes_per_byte(self.format) - self._padding)

    @property
    def nbytes(self) -> int:
        """Of the codes, the scales and the zero points."""
        return sum(x.nbytes for x in self._arrays() if x is not None)

    def to(self, device: Any) -> "QuantizedWeight":
        """The same weight on a device of its framework."""

        def moved(x: Any) -> Any:
            return x.to(device=device) if hasattr(x, "to") else x.to_device(device)

        codes, scales, zeros, tensor_scale = (x if x is None else moved(x) for x in self._arrays())
        return QuantizedWeight(self.format, codes, scales, zeros, tensor_scale, self._padding)

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if hasattr(self._codes, "shape") else ""  # Or it is a spec.
        return f"QuantizedWeight(format={self.format!r}{shape})"

    def _arrays(self) -> tuple[Any, ...]:
        return self._codes, self._scales, self._zeros, self._tensor_scale
