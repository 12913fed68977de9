"""The contents of `Dense` masks, which descriptions name by a digest."""

import hashlib
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray


class Booleans:
    """[B or 1, H or 1, rows, columns], at a bit each."""

    _by_digest: ClassVar[WeakValueDictionary[str, "Booleans"]] = WeakValueDictionary()

    def __init__(self, shape: tuple[int, ...], bits: NDArray[np.uint8], digest: str) -> None:
        self.shape, self._bits, self.digest = shape, bits, digest

    @classmethod
    def of(cls, given: Any) -> "Booleans":
        array = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        if array.dtype != np.bool_ or not 2 <= array.ndim <= 4:
            raise ValueError(
                "[Dense] booleans: expected dtype bool and 2 to 4 axes, got "
                f"{array.dtype} {list(array.shape)}"
            )
        array = array[(np.newaxis,) * (4 - array.ndim)]
        return cls._of_bits(array.shape, np.ascontiguousarray(np.packbits(array, axis=-1)))

    @classmethod
    def _of_bits(cls, shape: tuple[int, ...], bits: NDArray[np.uint8]) -> "Booleans":
        digest = hashlib.sha256(str(shape).encode() + bits.tobytes()).hexdigest()[:32]
        return cls._by_digest.setdefault(digest, cls(shape, bits, digest))

    @classmethod
    def named(cls, digest: str) -> "Booleans":
        return cls._by_digest[digest]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of_bits, (self.shape, self._bits)

    def rows(self, batch: int, head: int, rows: Any) -> NDArray[np.bool_]:
        bits = self._bits[batch, head, rows]
        return np.unpackbits(bits, axis=-1, count=self.shape[3]).view(np.bool_)
