"""Tokamax's kimi_delta_attention, against the recurrence a token at a time in JAX."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cases.kda import RECORD  # noqa: F401
from cases.record import assert_close
from merganser.compat import tokamax
from test_jax import to_torch
from test_tokamax import normal

HEADS, BATCHES, TOKENS, SIZE = 2, 2, 9, 16
# With padding in the middle and at both ends, and a segment that is absent.
SEGMENTS = np.array([[1, 1, 1, 0, 2, 2, 3, 0, 0], [0, 1, 3, 3, 3, 3, 3, 3, 3]], "int32")


def recurrence(q, k, v, log_decay, beta, state):
    """Of one sequence, as [H, T, ...]."""

    def step(state, token):
        q, k, v, log_decay, beta = token
        q, k = (x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        state = state * jnp.exp(log_decay)[..., None]
        change = beta[:, None] * (v - (k[..., None] * state).sum(1))
        state = state + k[..., None] * change[:, None]
        return state, (q[..., None] * state).sum(1) * SIZE**-0.5

    state, out = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta)])
    return out.swapaxes(0, 1), state


def plain(operands, states, segments, weight=None):
    out = jnp.zeros(operands[2].shape)
    for batch, segment in np.ndindex(states.shape[:2]):
        [own] = (segments[batch] == segment + 1).nonzero()
        parts = [x[:, batch][:, own].astype("float32") for x in operands]
        for i in range(0 if weight is None else 3):
            padded = jnp.pad(parts[i], ((0, 0), (3, 0), (0, 0)))
            parts[i] = jax.nn.silu(
                sum(padded[:, w:][:, : len(own)] * weight[:, w, None] for w in range(4))
            )
        rows, state = recurrence(*parts, states[batch, segment])
        out, states = out.at[:, batch, own].set(rows), states.at[batch, segment].set(state)
    return out, states


@pytest.mark.parametrize("case", ["per_head", "softplus", "packed_bounded_convolved"])
def test_matches_the_recurrence(case, device):
    packed, shape = case.startswith("packed"), (HEADS, BATCHES, TOKENS, SIZE)
    q, k, v = normal(device, jnp.float16, shape, shape, shape)
    gate, beta, states, a_log, bias, weight = normal(
        device,
        jnp.float32,
        shape,
        shape[:3],
        (BATCHES, 3 if packed else 1, HEADS, SIZE, SIZE),
        HEADS,
        HEADS * SIZE,
        (HEADS, 4, SIZE),
    )
    beta, rate = jax.nn.sigmoid(beta), jnp.exp(a_log / 4).reshape(-1, 1, 1, 1)
    shifted = gate + bias.reshape(HEADS, 1, 1, SIZE)
    options = {"use_gate_in_kernel": True, "a_log": a_log / 4, "delta_time_bias": bias}
    log_decay = -rate * jax.nn.softplus(shifted)
    if case == "per_head":
        options = {"per_channel_gate": False}
        gate = log_decay = log_decay[..., :1]
    elif packed:
        options |= {"lower_bound": -2.0, "segment_ids": SEGMENTS, "use_conv1d_in_kernel": True}
        options |= {f"conv_weight_{name}": weight for name in "qkv"}
        log_decay = -2 * jax.nn.sigmoid(rate * shifted)

    def ours(k):
        common = {"initial_state": states, "output_final_state": True, "use_qk_l2norm": True}
        return tokamax.kimi_delta_attention(q, k, v, gate, beta, **common, **options)

    def theirs(k):
        rest = (SEGMENTS, weight) if packed else (np.ones_like(SEGMENTS),)
        return plain((q, k, v, log_decay, beta), states, *rest)

    def results(function, k):
        outputs, pull_back = jax.vjp(function, k)
        return *outputs, *pull_back(outputs)

    got, wanted = (to_torch(jax.jit(partial(results, each))(k)) for each in (ours, theirs))
    assert_close(got, wanted, [0.01, 0.01, 0.02])


@pytest.mark.parametrize(
    ("options", "name", "error"),
    [
        ({"segment_ids": SEGMENTS}, "max_num_segments", ValueError),
        ({"segment_ids": SEGMENTS[:1], "max_num_segments": 3}, "segment_ids", ValueError),
        (
            {"initial_state": np.zeros((2, 1, 2, 16, 16)), "max_num_segments": 3},
            "max_num_segments",
            ValueError,
        ),
        ({"per_channel_gate": False}, "gate", ValueError),
        ({"use_conv1d_in_kernel": True}, "conv_weight_q", ValueError),
        (
            {"context_parallel_metadata": SimpleNamespace(is_cp_enabled=True)},
            "context_parallel_metadata",
            NotImplementedError,
        ),
    ],
)
def test_names_what_it_refuses(options, name, error):
    x = jnp.zeros((HEADS, BATCHES, TOKENS, SIZE))
    with pytest.raises(error, match=f"^{name}: "):
        tokamax.kimi_delta_attention(x, x, x, x, x[..., 0], **options)
