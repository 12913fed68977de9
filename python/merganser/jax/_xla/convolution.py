"""The short causal convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import (
    Lowering,
    Results,
    backward_of,
    names_a_row,
    put,
    rows_where,
    sequence_of,
    slots,
    take,
    wide,
    with_checked_boundaries,
)
from merganser.jax._xla._slots import conflicts, last_accepted, spoiled


def _taps(x: Array, states: Array) -> tuple[list[Array], Array]:
    """For each column of the weight the tokens that it meets, and the final states."""
    tokens, whole = x.shape[1], jnp.concat([states, x], axis=1)
    return [whole[:, w : w + tokens] for w in range(states.shape[1] + 1)], whole[:, tokens:]


def _packed_taps(x: Array, states: Array, boundaries: Array) -> tuple[list[Array], Array]:
    (count, history, channels), [tokens] = states.shape, x
    whole = jnp.concat([tokens, states.reshape(count * history, channels)])

    def read(sequence: Array, rows: Array) -> Array:
        """What lies before a sequence's first token is in its state."""
        own = rows - take(boundaries, sequence)
        in_state = len(tokens) + (sequence + 1) * history + own
        return take(whole, jnp.where(sequence < 0, -1, jnp.where(own < 0, in_state, rows)))

    sequence, rows = sequence_of(boundaries, len(tokens)), jnp.arange(len(tokens))
    taps = [read(sequence, rows - history + w)[None] for w in range(history + 1)]
    return taps, read(jnp.arange(count)[:, None], boundaries[1:, None] + jnp.arange(-history, 0))


def _causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: str | None,
    initial_state: Array | None,
    cu_seqlens: Array | None = None,
    **_: Any,
) -> Results:
    x, count = wide(x), len(x) if cu_seqlens is None else len(cu_seqlens) - 1
    zeros = jnp.zeros((count, weight.shape[1] - 1, x.shape[2]), x.dtype)
    states = zeros if initial_state is None else wide(initial_state)
    taps, final = _taps(x, states) if cu_seqlens is None else _packed_taps(x, states, cu_seqlens)
    out = jnp.zeros_like(x) if bias is None else wide(bias)
    for tap, column in zip(taps, wide(weight).T, strict=True):
        out = out + tap * column
    out = jax.nn.silu(out) if activation else out
    if cu_seqlens is not None:
        out = rows_where(sequence_of(cu_seqlens, x.shape[1])[None] >= 0, out)
    return {"out": out, "final_state": final}


def continued(
    x: Array, pool: Array, own: Array, first: Array, faulty: Array, speculative: bool, **call: Any
) -> Results:
    """Decodes rows whose history begins at column `first` of slot `own`."""
    states, history = take(pool, own), call["weight"].shape[1] - 1
    columns = first[:, None] + jnp.arange(history)
    before = wide(states[jnp.arange(len(x))[:, None], columns])
    out = _causal_conv1d(x, initial_state=before, **call)["out"]
    kept = jnp.hstack([before, wide(x)])[:, 1 if speculative else x.shape[1] :]
    states = states.at[:, : kept.shape[1]].set(kept.astype(pool.dtype))
    return {
        "out": rows_where(names_a_row(own, len(pool)), spoiled(faulty, out)),
        "state": put(pool, own, spoiled(faulty, states)),
    }


def causal_conv1d_decode(
    x: Array,
    state: Array,
    state_indices: Array | None,
    num_accepted: Array | None,
    null_slot: int | None,
    **call: Any,
) -> Results:
    if x.size == 0:
        return {"out": x, "state": state}
    own = slots(state_indices, len(x), null_slot)
    first, faulty = last_accepted(num_accepted, len(x), most_accepted(state, call["weight"]))
    if state_indices is not None:
        faulty |= conflicts(own, own[:, None], len(state))
    return continued(x, state, own, first, faulty, num_accepted is not None, **call)


def most_accepted(pool: Array, weight: Array) -> int:
    return pool.shape[1] - weight.shape[1] + 2


LOWERINGS: dict[str, Lowering] = {
    "causal_conv1d": with_checked_boundaries(_causal_conv1d, cu_seqlens="x"),
    "causal_conv1d_backward": with_checked_boundaries(
        backward_of(_causal_conv1d, "x", "weight", "bias", "initial_state"), cu_seqlens="x"
    ),
    "causal_conv1d_decode": causal_conv1d_decode,
}
