"""The interface of `quack.linear_cross_entropy`."""

from typing import Literal

from torch import Tensor

import merganser.torch as mg

__all__ = ["chunked_linear_cross_entropy"]


def chunked_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    chunk_size: int = 4096,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum"] = "mean",
    tuned: bool = True,
    use_scaled_exp: bool | None = None,
) -> Tensor:
    """`tuned` and `use_scaled_exp` choose among QuACK's kernels, and change nothing here."""
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction: expected mean or sum, got {reduction!r}")
    return mg.linear_cross_entropy(
        x.flatten(0, -2),
        weight,
        target.flatten(),
        chunk_size=chunk_size,
        ignore_index=ignore_index,
        reduction=reduction,
    )
