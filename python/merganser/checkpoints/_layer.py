"""Looks a layer's tensors up, and brings them to `pack_weight`'s layout, in either framework."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from merganser.ops.shapes import plain_name

Arguments = dict[str, Any]


def dtype_of(x: Any) -> str:
    return plain_name(x.dtype)


def _library(x: Any) -> Any:
    return x.__array_namespace__() if hasattr(x, "astype") else sys.modules["torch"]


def cast(x: Any, dtype: str) -> Any:
    return (x.astype if hasattr(x, "astype") else x.to)(getattr(_library(x), dtype))


def _runs(like: Any, length: int, run: int) -> Any:
    """0, 1, 2 and so on, each so many times."""
    return _library(like).arange(length, device=like.device) // run


def fields(words: Any, bits: int, order: Sequence[int] = ()) -> Any:
    """Along the last axis, from the lowest bits up, each less half its range, in int8."""
    shifts = [bits * place for place in order or range(8 * words.dtype.itemsize // bits)]
    parts = [cast((words >> shift & 2**bits - 1) - 2 ** (bits - 1), "int8") for shift in shifts]
    return _library(words).stack(parts, -1).reshape(words.shape[0], -1)


class Layer:
    def __init__(
        self, reader: str, tensors: Mapping[str, Any], name: str, joint: str = "."
    ) -> None:
        self._reader, self._tensors, self._prefix = reader, tensors, name and name + joint

    def get(self, part: str) -> Any:
        return self._tensors.get(self._prefix + part)

    def says(self, part: str, text: str) -> str:
        return f"[{self._reader}] {self._prefix}{part}: {text}"

    def take(self, part: str, *shape: int | str, dtype: str | None = None) -> Any:
        """A size that has a name may be any."""
        if (x := self.get(part)) is None:
            raise ValueError(self.says(part, "expected such a tensor, got none"))
        fits = x.ndim == len(shape) and all(
            isinstance(size, str) or size == got for size, got in zip(shape, x.shape, strict=True)
        )
        if shape and not fits:
            wanted = ", ".join(map(str, shape))
            raise ValueError(self.says(part, f"expected shape [{wanted}], got {list(x.shape)}"))
        if dtype and dtype_of(x) != dtype:
            raise ValueError(self.says(part, f"expected dtype {dtype}, got {dtype_of(x)}"))
        return x

    def refuse(self, part: str, what: str) -> NotImplementedError:
        return NotImplementedError(self.says(part, f"no format holds {what}"))

    def scales(
        self, part: str, scales: Any, shape: Sequence[int], block: Sequence[int] | None = None
    ) -> tuple[Any, Any]:
        """With a row for each of the weight's, and the group of each of its columns."""
        rows, columns = shape
        scales = scales.reshape(scales.shape[0] if scales.ndim else 1, -1)
        count, groups = scales.shape
        if block is None:
            if columns % groups or not (count == rows or count == groups == 1):
                wanted = f"one scale, or {rows} rows of a divisor of {columns}"
                got = f"got {[count, groups]}. For blocks, give their size"
                raise ValueError(self.says(part, f"expected {wanted}, {got}"))
            block = rows // count, columns // groups
        if (blocks := [-(-rows // block[0]), -(-columns // block[1])]) != [count, groups]:
            raise ValueError(self.says(part, f"expected shape {blocks}, got {[count, groups]}"))
        return scales[_runs(scales, rows, block[0])], _runs(scales, columns, block[1])

    def weight(
        self, part: str, bits: int, codes: Any, scales: Any, groups: Any, zeros: Any = None
    ) -> Arguments:
        """From [N, K] in int8 or float8, and the column of the scales that each column takes."""
        found: Arguments = {}
        if (groups[1:] < groups[:-1]).any():
            order = found["permute_x_by"] = _library(groups).argsort(groups, stable=True)
            codes, groups = codes[:, order], groups[order]
        # A group that is larger, or the short last one, repeats its scale.
        for size in (len(groups), 128, 64, 32):
            if len(groups) % size == 0 and (groups.reshape(-1, size) == groups[::size, None]).all():
                break
        else:
            raise self.refuse(part, "groups that are no multiple of 32 columns")
        if zeros is not None and (cast(zeros, "float32") != 0).any():
            if bits != 4:
                raise self.refuse(part, "8-bit weights that are not symmetric")
            found["zeros"] = cast(zeros[:, groups[::size]] + 8, "uint8")
        format = "int4" if bits == 4 else "int8" if dtype_of(codes) == "int8" else "fp8"
        if bits == 4:
            if len(groups) % 2:
                raise self.refuse(part, "an odd number of 4-bit columns")
            codes = cast(codes + 8, "uint8")
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return {"codes": codes, "scales": scales[:, groups[::size]], "format": format, **found}

    def groups(self, part: str, columns: int, count: int) -> Any:
        groups = self.take(part, columns)
        if groups.min() < 0 or groups.max() >= count:
            raise ValueError(self.says(part, f"expected groups from 0 to {count - 1}"))
        return groups
