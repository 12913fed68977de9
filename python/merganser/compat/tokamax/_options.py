"""Options that several of Tokamax's functions take."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

Implementation = str | Sequence[str] | None


def check_implementation(implementation: Implementation, known: tuple[str, ...]) -> None:
    """Tokamax's names are accepted, and all lead to Merganser's kernels."""
    if implementation is None:
        return
    names = [implementation] if isinstance(implementation, str) else list(implementation)
    if not names or any(name not in known for name in names):
        raise ValueError(
            f"implementation: expected one or more of {', '.join(known)}, got {implementation!r}"
        )


def refuse(case: str = "", /, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name}: only None is supported{case}")


def check_arrays(**operands: Any) -> None:
    """Tokamax also takes quantised ones."""
    for name, x in operands.items():
        if not isinstance(x, jax.Array | np.ndarray):
            raise NotImplementedError(f"{name}: only arrays are supported, got {type(x).__name__}")


def check_precision(precision: Any, dtype: Any) -> None:
    """Operands are multiplied as they are and summed in float32, which meets every `Precision`."""
    presets = jax.lax.DotAlgorithmPreset
    if isinstance(precision, str):
        precision = presets.__members__.get(precision, precision)
    ours = {
        "bfloat16": presets.BF16_BF16_F32,
        "float16": presets.F16_F16_F32,
        "float32": presets.F32_F32_F32,
    }.get(str(dtype))
    if isinstance(precision, presets | jax.lax.DotAlgorithm) and precision not in (
        presets.DEFAULT,
        ours,
    ):
        raise NotImplementedError(
            f"precision: only {ours} is supported for {dtype}, got {precision}"
        )
