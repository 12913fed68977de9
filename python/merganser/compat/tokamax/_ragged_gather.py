import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation


def _check_shape(name: str, array: jax.Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name}: expected shape {shape}, got {array.shape}")


def _check_ranks(x: jax.Array, indices: jax.Array) -> None:
    for name, array, rank in (("x", x, 2), ("indices", indices, 1)):
        if array.ndim != rank:
            raise ValueError(f"{name}: expected rank {rank}, got shape {array.shape}")


def _rows(x: jax.Array, indices: jax.Array, valid: jax.Array) -> jax.Array:
    """As in JAX, a negative index counts from the end. One outside x reads NaN."""
    rows = jnp.where(indices < 0, indices + len(x), indices)
    return jnp.where(valid, jnp.where(rows < 0, len(x), rows), -1)


def ragged_gather(
    x: jax.Array,
    indices: jax.Array,
    start: jax.Array,
    end: jax.Array,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """x[indices] in the rows from `start` up to `end`, and zeros in the others."""
    check_implementation(implementation, ("xla", "mosaic"))
    _check_ranks(x, indices)
    _check_shape("start", start, (1,))
    _check_shape("end", end, (1,))
    rows = jnp.arange(len(indices))
    return mg.gather_rows(x, _rows(x, indices, (start <= rows) & (rows < end)))


def ragged_gather_reduce(
    x: jax.Array,
    indices: jax.Array,
    topk_weights: jax.Array,
    valid_rows_mask: jax.Array,
    reduce_group_size: int,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Sums each `reduce_group_size` neighbours of the weighted x[indices] that are valid."""
    check_implementation(implementation, ("xla", "mosaic_tpu"))
    _check_ranks(x, indices)
    _check_shape("topk_weights", topk_weights, indices.shape)
    _check_shape("valid_rows_mask", valid_rows_mask, indices.shape)
    if reduce_group_size <= 0 or len(indices) % reduce_group_size:
        raise ValueError(
            f"reduce_group_size: expected a positive divisor of the {len(indices)} indices, "
            f"got {reduce_group_size}"
        )
    slots = (len(indices) // reduce_group_size, reduce_group_size)
    rows = _rows(x, indices, valid_rows_mask)
    return mg.combine_rows(x, rows.reshape(slots), topk_weights.reshape(slots))
