"""The delta rule: by chunks for whole sequences, and by tokens for decoding.

docs/kda-kernel.md derives the chunked form. One gate for each head is one with a K of 1.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from merganser.jax._xla._pieces import (
    Chunks,
    Lowering,
    Results,
    backward_of,
    chunks_of,
    dot,
    most_chunks,
    names_a_row,
    precision_for,
    put,
    rows_where,
    slots,
    take,
    wide,
    zeros_beside,
)
from merganser.jax._xla.convolution import causal_conv1d_decode
from merganser.jax._xla.rowwise import normalized

_CHUNK = 32  # Every checkpoint is then the end of one.
_LEAST_LOG_DECAY = -30.0  # Lower ones change nothing, and their sums would lose digits.


class _Tokens(NamedTuple):
    """In float32, each with all value heads and a last axis of channels."""

    q: Array
    k: Array
    v: Array
    log_decay: Array
    beta: Array


def _tokens(q: Array, k: Array, v: Array, g: Array, beta: Array, **call: Any) -> _Tokens:
    q, k, v, g, beta = map(wide, (q, k, v, g, beta))
    if call["l2norm"]:
        q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, v.shape[-2] // max(x.shape[-2], 1), -2) for x in (q, k))
    g = g if call["dt_bias"] is None else g + wide(call["dt_bias"])
    g = g if g.ndim == v.ndim else g[..., None]
    if call["gate"] == "softplus":
        g = -jnp.exp(wide(call["a_log"]))[:, None] * jax.nn.softplus(g)
    elif call["gate"] == "bounded":
        g = call["lower_bound"] * jax.nn.sigmoid(jnp.exp(wide(call["a_log"]))[:, None] * g)
    scale = q.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    beta = jax.nn.sigmoid(beta) if call["beta_sigmoid"] else beta
    return _Tokens(scale * q, k, v, jnp.maximum(g, _LEAST_LOG_DECAY), beta[..., None])


def _turned(states: Array, layout: str) -> Array:
    """Between the caller's layout and "kv"."""
    return states.mT if layout == "vk" else states


def _within_chunks(tokens: _Tokens, sums: Array, product: Any) -> tuple[Array, Array]:
    """The queries' decayed products with the keys, and (I + beta A)^-1 beta for the keys' own A.

    Each pair of tokens lies in the two halves of just one aligned run. Decays measured from that
    run's middle are at most 1, so no gate overflows, and the same runs merge the inverse's blocks.
    """
    rows, identity = np.arange(_CHUNK), np.eye(_CHUNK, dtype=np.float32)
    of_queries = (tokens.q * tokens.k).sum(-1, keepdims=True) * identity
    inverse = jnp.broadcast_to(identity, of_queries.shape)
    for half in 2 ** np.arange(_CHUNK.bit_length() - 1):
        run, later = rows // (2 * half), rows // half % 2 == 1
        from_middle = sums - sums[..., (2 * run + 1) * half - 1, :]
        decay = jnp.exp(jnp.where(later[:, None], from_middle, -from_middle))
        pairs = (run[:, None] == run) & later[:, None] & ~later
        keys = tokens.k * decay
        of_queries += jnp.where(pairs, product(tokens.q * decay, keys.mT), 0)
        of_keys = jnp.where(pairs, tokens.beta * product(keys, keys.mT), 0)
        inverse -= dot("...ij,...jk->...ik", dot("...ij,...jk->...ik", inverse, of_keys), inverse)
    return of_queries, inverse * tokens.beta.mT


class _Recurrence(NamedTuple):
    out: Array
    final: Array
    chunks: Chunks
    after_chunks: Array
    """[chunks, B, HV, K, V]."""


def _recur(initial: Array, cu_seqlens: Array | None, **call: Any) -> _Recurrence:
    """The batches advance together, and packed sequences one after another."""
    length, packed = call["q"].shape[1], cu_seqlens is not None
    boundaries = jnp.array([0, length]) if cu_seqlens is None else cu_seqlens
    chunks = chunks_of(boundaries, _CHUNK, most_chunks(length, len(boundaries) - 1, _CHUNK))
    cut = {name: take(call[name], chunks.rows, 1) for name in ("q", "k", "v", "g", "beta")}
    tokens = _tokens(**call | cut)
    tokens = tokens._replace(log_decay=rows_where(chunks.rows[None] >= 0, tokens.log_decay))
    tokens = _Tokens(*(x.transpose(1, 0, 3, 2, 4) for x in tokens))  # [chunks, B, HV, token, .]
    product = partial(jnp.matmul, precision=precision_for(call["q"].dtype))

    sums = tokens.log_decay.cumsum(-2)
    of_queries, solve = jax.checkpoint(partial(_within_chunks, product=product))(tokens, sums)
    restarts = None
    if packed:
        begins = jnp.arange(len(chunks.rows)) == take(chunks.first, chunks.sequence)
        restarts = begins, take(initial, chunks.sequence)[:, None]

    @jax.checkpoint
    def advance(state: Array, chunk: Any) -> tuple[Array, tuple[Array, Array]]:
        (q, k, v, *_), sums, of_queries, solve, restart = chunk
        state = state if restart is None else jnp.where(restart[0], restart[1], state)
        decay, total = jnp.exp(sums), sums[..., -1:, :]
        written = product(solve, v - product(k * decay, state))
        out = product(q * decay, state) + product(of_queries, written)
        state = jnp.exp(total).mT * state + product((k * jnp.exp(total - sums)).mT, written)
        return state, (out, state)

    start = jnp.zeros_like(initial, shape=(1, *initial.shape[1:])) if packed else initial
    final, (out, states) = jax.lax.scan(advance, start, (tokens, sums, of_queries, solve, restarts))
    out = jax.lax.collapse(out.transpose(1, 0, 3, 2, 4), 1, 3)
    if not packed:
        return _Recurrence(out[:, :length], final, chunks, states)
    last = take(states[:, 0], chunks.first + chunks.number - 1)
    out = put(jnp.zeros(call["v"].shape[1:], out.dtype), chunks.rows.ravel(), out[0])[None]
    return _Recurrence(out, rows_where(chunks.number > 0, last, initial), chunks, states)


def _sequences(q: Array, cu_seqlens: Array | None, **_: Any) -> int:
    return len(q) if cu_seqlens is None else len(cu_seqlens) - 1


def _whole(initial_state: Array | None, state_layout: str, **call: Any) -> Results:
    heads, values = call["v"].shape[2:]
    shape = _sequences(**call), heads, call["q"].shape[3], values
    initial = zeros_beside(call["v"], shape)
    if initial_state is not None:
        initial = _turned(wide(initial_state), state_layout)
    out, final, *_ = _recur(initial, **call)
    return {"out": out, "final_state": _turned(final, state_layout)}


def _prefill(state: Array, state_layout: str, null_slot: int | None, **call: Any) -> Results:
    count = _sequences(**call)
    reads, writes, checkpoints = (
        slots(call[f"{name}_indices"], count, null_slot)
        for name in ("state", "write", "checkpoint")
    )
    out, final, chunks, states = _recur(_turned(wide(take(state, reads)), state_layout), **call)
    if call["checkpoint_indices"] is not None:
        tokens = (1 + jnp.arange(checkpoints.shape[1])) * call["checkpoint_interval"]
        last = tokens // _CHUNK - 1
        if call["cu_seqlens"] is None:
            lengths, kept = jnp.full(count, out.shape[1]), take(states, last).swapaxes(0, 1)
        else:
            lengths = jnp.diff(call["cu_seqlens"])
            kept = take(states[:, 0], chunks.first[:, None] + last)
        reached = jnp.where(tokens <= lengths[:, None], checkpoints, -1)
        state = put(state, reached, _turned(kept, state_layout))
    writes = reads if call["write_indices"] is None else writes
    return {"out": out, "state": put(state, writes, _turned(final, state_layout))}


def _decode(
    state: Array,
    state_layout: str,
    state_indices: Array | None,
    null_slot: int | None,
    write_indices: Array | None = None,
    num_accepted: Array | None = None,
    **call: Any,
) -> Results:
    batch, length = call["q"].shape[:2]
    if length == 0:
        return {"out": call["v"], "state": state}
    reads = slots(state_indices, batch, null_slot)
    writes = reads if write_indices is None else slots(write_indices, batch, null_slot)
    if reads.ndim == 2:
        accepted = 1 if num_accepted is None else jnp.clip(num_accepted, 1, length)
        reads = reads[jnp.arange(batch), accepted - 1]
    live = names_a_row(reads, len(state))

    def advance(current: Array, token: _Tokens) -> tuple[Array, tuple[Array, Array]]:
        q, k, v, log_decay, beta = token
        current = jnp.exp(log_decay)[..., None] * current
        written = beta * (v - (k[..., None] * current).sum(-2))
        current += k[..., None] * written[..., None, :]
        return current, ((q[..., None] * current).sum(-2), current)

    tokens = _Tokens(*(x.swapaxes(0, 1) for x in _tokens(**call)))
    start = _turned(wide(take(state, reads)), state_layout)
    final, steps = jax.lax.scan(advance, start, tokens)
    out, states = steps
    writes = rows_where(live, writes, -1)
    if writes.ndim == 2:
        # Of tokens that name the same slot, the last is to stay.
        replaced = jnp.triu(writes[:, :, None] == writes[:, None], 1).any(-1)
        writes, final = jnp.where(replaced, -1, writes), states.swapaxes(0, 1)
    return {
        "out": rows_where(live, out.swapaxes(0, 1)),
        "state": put(state, writes, _turned(final, state_layout)),
    }


def _decode_step(qkv: Array, norm_gate: Array, conv_state: Array, **call: Any) -> Results:
    batch, length, heads, values = norm_gate.shape
    keys = _turned(call["state"], call["state_layout"]).shape[2]
    pool = {name: call[name] for name in ("state_indices", "null_slot")}
    convolved = causal_conv1d_decode(
        qkv,
        conv_state,
        weight=call["conv_weight"],
        bias=call["conv_bias"],
        activation="silu",
        **pool,
    )
    width = (qkv.shape[2] - heads * values) // 2
    q, k, v = jnp.split(convolved["out"].astype(qkv.dtype), [width, 2 * width], -1)
    q, k = (x.reshape(batch, length, width // keys, keys) for x in (q, k))
    recalled = _decode(q=q, k=k, v=v.reshape(norm_gate.shape), **call)
    out = normalized(
        recalled["out"], call["norm_weight"], norm_gate, call["gate_activation"], call["eps"]
    )
    live = names_a_row(slots(call["state_indices"], batch, call["null_slot"]), len(conv_state))
    return recalled | {"out": rows_where(live, out), "conv_state": convolved["state"]}


_DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "a_log", "dt_bias", "initial_state")

LOWERINGS: dict[str, Lowering] = {
    rule + suffix: lowering
    for rule in ("kda", "gated_delta_rule")
    for suffix, lowering in (
        ("", _whole),
        ("_backward", backward_of(_whole, *_DIFFERENTIABLE)),
        ("_prefill", _prefill),
        ("_decode", _decode),
        ("_decode_step", _decode_step),
    )
}
