"""The rules for a pool of states, as src/delta/common/slot_faults.h gives them."""

import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import names_a_row, or_past, rows_where, take


def last_accepted(num_accepted: Array | None, rows: int, most: int) -> tuple[Array, Array]:
    """Each row's column, which is the first for a count out of range, and whether it is so."""
    if num_accepted is None:
        return jnp.zeros(rows, jnp.int32), jnp.zeros(rows, bool)
    bad = (num_accepted < 1) | (num_accepted > most)
    return jnp.where(bad, 0, num_accepted - 1), bad


def conflicts(reads: Array, writes: Array, count: int) -> Array:
    """For each row, whether another writes the slot that it reads, or any that it writes is written
    twice. `writes` is [rows, columns]."""
    uses = jnp.zeros(count + 1, jnp.int32).at[or_past(writes, count)].add(1)[:count]
    own = names_a_row(reads, count) & (writes == reads[:, None]).any(1)
    return (take(uses, reads) > own) | (take(uses, writes) > 1).any(1)


def spoiled(faulty: Array, x: Array) -> Array:
    return rows_where(~faulty, x, jnp.nan)
