from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation
from merganser.jax._frontend import FRONTEND
from merganser.jax._watch import watched
from merganser.ops.splits import warn_of_gather

_NAME = "kimi_delta_attention"


def kimi_delta_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    gate: jax.Array,
    beta: jax.Array,
    *,
    a_log: jax.Array | None = None,
    delta_time_bias: jax.Array | None = None,
    scale: float | None = None,
    initial_state: jax.Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm: bool = False,
    use_gate_in_kernel: bool = False,
    per_channel_gate: bool = True,
    chunk_size: int | None = None,
    segment_ids: jax.Array | None = None,
    lower_bound: float | None = None,
    context_parallel_metadata: Any = None,
    max_num_segments: int | None = None,
    conv_weight_q: jax.Array | None = None,
    conv_weight_k: jax.Array | None = None,
    conv_weight_v: jax.Array | None = None,
    conv_bias_q: jax.Array | None = None,
    conv_bias_k: jax.Array | None = None,
    conv_bias_v: jax.Array | None = None,
    use_conv1d_in_kernel: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array | None]:
    """KDA of [H, B, T, K] queries, with states of [B, N, H, K, V] for N segments in each batch."""
    check_implementation(implementation, ("xla", "xla_chunked", "mosaic"))
    if getattr(context_parallel_metadata, "is_cp_enabled", False):
        raise NotImplementedError("context_parallel_metadata: only one device is supported")
    if query.ndim != 4:
        raise ValueError(f"query: expected shape [H, B, T, K], got {list(query.shape)}")
    heads, batches, tokens, _ = query.shape
    if not per_channel_gate and (gate.shape[-1] != 1 or use_gate_in_kernel):
        raise ValueError("gate: expected log decays of [H, B, T, 1] without per_channel_gate")
    segments = _segment_count(segment_ids, initial_state, max_num_segments)

    options: dict[str, Any] = {}
    of_gate: dict[str, Any] = {}
    if use_gate_in_kernel:
        bias = None if delta_time_bias is None else delta_time_bias.reshape(heads, -1)
        options, of_gate = {"gate": "softplus"}, {"a_log": a_log, "dt_bias": bias}
        if lower_bound is not None:
            options |= {"gate": "bounded", "lower_bound": lower_bound}
    if segment_ids is not None and segment_ids.shape != (batches, tokens):
        raise ValueError(
            f"segment_ids: expected shape [B, T] = {[batches, tokens]}, got "
            f"{list(segment_ids.shape)}"
        )
    rule = mg.kda if per_channel_gate else mg.gated_delta_rule
    parameters = (
        (conv_weight_q, conv_weight_k, conv_weight_v),
        (conv_bias_q, conv_bias_k, conv_bias_v),
        of_gate,
    )

    def run(parameters: Any, operands: list[jax.Array], ids: Any, first: Any) -> Any:
        """On [B, T, H, ...]."""
        weights, biases, of_gate = parameters
        if use_conv1d_in_kernel:
            own = zip("qkv", operands, weights, biases, strict=False)
            operands = [*(_convolved(*each, ids, segments) for each in own), *operands[3:]]
        lead = operands[0].shape[:2]
        order = boundaries = None
        if ids is not None:
            order, boundaries = _packing(ids, segments)
            operands = [_permuted(jax.lax.collapse(x, 0, 2), order)[None] for x in operands]
        out, state = rule(
            *operands,
            scale=scale,
            l2norm=use_qk_l2norm,
            initial_state=None if first is None else jax.lax.collapse(first, 0, 2),
            cu_seqlens=boundaries,
            **options | of_gate,
        )
        if order is not None:
            out = _permuted(out[0], jnp.argsort(order)).reshape(*lead, *out.shape[2:])
        return out, state.reshape(lead[0], segments, *state.shape[1:])

    given = query, key, value, gate if per_channel_gate else gate[..., 0], beta
    arrays = [jnp.moveaxis(x, 0, 2) for x in given], segment_ids, initial_state
    if segment_ids is not None and any(map(FRONTEND.may_be_split, given)):
        out, state = _shared(run, parameters, *arrays)
    else:
        out, state = run(parameters, *arrays)
    return jnp.moveaxis(out, 2, 0), state if output_final_state else None


def _shared(run: Callable[..., Any], parameters: Any, operands: list[jax.Array], *rest: Any) -> Any:
    """Devices could not share batches whose segments are all laid end to end."""
    named = dict(zip(("query", "key", "value", "gate", "beta"), operands, strict=True))
    model = jax.typeof(named["value"]).sharding
    batch, _, heads, _ = model.spec
    if not (batch or heads):  # Only the compiler may know how they lie.
        operands = [watched(x, _NAME, name, axes=[1]) for name, x in named.items()]
        arrays = jax.tree.map(lambda x: x[:, None], (operands, *rest))
        return jax.tree.map(lambda x: x[:, 0], jax.vmap(partial(run, parameters))(*arrays))

    for name, x in named.items():
        pairs = zip(jax.typeof(x).sharding.spec, (batch, None, heads, None), strict=False)
        if any(own not in (None, wanted) for own, wanted in pairs):
            warn_of_gather(_NAME, name, "it is not sharded only by value's heads and batches")
    rows = jax.P(batch, None, heads)
    specs = jax.P(heads), rows, jax.P(batch), rows
    placed = [
        jax.sharding.reshard(x, model.update(spec=spec))
        for x, spec in zip((parameters, operands, *rest), specs, strict=True)
    ]
    axes = set(model.mesh.explicit_axes)
    return jax.shard_map(run, mesh=model.mesh, axis_names=axes, in_specs=specs, out_specs=rows)(
        *placed
    )


def _segment_count(ids: jax.Array | None, state: jax.Array | None, most: int | None) -> int:
    if state is not None:
        if state.ndim != 5:
            raise ValueError(f"initial_state: expected [B, N, H, K, V], got {list(state.shape)}")
        if most not in (None, state.shape[1]):
            raise ValueError(
                f"max_num_segments: it must match initial_state's {state.shape[1]}, got {most}"
            )
        return state.shape[1]
    if ids is None:
        return 1
    if most is None:
        raise ValueError("max_num_segments: expected it with segment_ids and no initial_state")
    return most


def _packing(ids: jax.Array, segments: int) -> tuple[jax.Array, jax.Array]:
    """The order that lays all segments end to end with the padding last, and their boundaries."""
    count = len(ids) * segments
    own = ids.astype(jnp.int32) - 1
    sequences = own + segments * jnp.arange(len(ids))[:, None]
    sequences = jnp.where((own >= 0) & (own < segments), sequences, count).ravel()
    order = jnp.argsort(sequences, stable=True)
    return order, jnp.searchsorted(sequences[order], jnp.arange(count + 1))


def _permuted(rows: jax.Array, order: jax.Array) -> jax.Array:
    return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")


def _runs(ids: jax.Array, segments: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With the batches end to end, a run begins at each segment's first token.

    Gives their boundaries, which tokens belong to a segment, and which lie in another's run."""
    order, boundaries = _packing(ids, segments)
    size = len(order)
    firsts = jnp.where(boundaries[:-1] < boundaries[1:], order[boundaries[:-1]], size)
    starts = jnp.sort(jnp.append(firsts, size))
    run_start = starts[jnp.searchsorted(starts, jnp.arange(size), side="right") - 1]
    flat = jnp.ravel(ids)
    counts = (flat > 0) & (flat <= segments)
    return starts, counts, counts & (flat != flat[run_start])


def _convolved(
    name: str,
    x: jax.Array,
    weight: jax.Array | None,
    bias: jax.Array | None,
    ids: jax.Array | None,
    segments: int,
) -> jax.Array:
    """Padding keeps its place, and reads as zeros."""
    if weight is None or weight.ndim != 3:
        raise ValueError(f"conv_weight_{name}: expected [H, W, K] with use_conv1d_in_kernel")
    rows, boundaries = jax.lax.collapse(x, 2), None
    if ids is not None:
        boundaries, counts, is_astray = _runs(ids, segments)
        rows = jnp.where(counts[:, None], jax.lax.collapse(rows, 0, 2), 0)[None]
        # The kernel cannot convolve segments that take turns.
        rows = jnp.where(is_astray[None, :, None], jnp.nan, rows)
    out, _ = mg.causal_conv1d(
        rows,
        jax.lax.collapse(weight.mT, 0, 2),
        None if bias is None else bias.ravel(),
        activation="silu",
        cu_seqlens=boundaries,
    )
    return out.reshape(x.shape)
