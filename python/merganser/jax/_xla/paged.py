"""Attention on caches of pages."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import (
    Lowering,
    Results,
    chunks_of,
    divided,
    most_chunks,
    names_a_row,
    put,
    rows_where,
    sequence_of,
    take,
    wide,
)
from merganser.jax._xla.attention import attend

_PACKED_QUERIES = 16  # In a chunk: few, since a request that decodes has one to itself.
_QUERIES = 128
_ELEMENTS_AT_ONCE = 1 << 27  # Of keys and logits.


def _boundaries(tokens: Array, cu_seqlens_q: Array | None) -> Array:
    batch, length = tokens.shape[:2]
    return jnp.arange(batch + 1) * length if cu_seqlens_q is None else cu_seqlens_q


def _paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array | None,
    page_table: Array,
    kv_lens: Array,
    cu_seqlens_q: Array | None,
    scale: float | None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    **_: Any,
) -> Results:
    k_cache, v_cache = jnp.unstack(k_cache, axis=3) if v_cache is None else (k_cache, v_cache)
    batch, length, heads, size = q.shape
    tokens, boundaries = jax.lax.collapse(q, 0, 2), _boundaries(q, cu_seqlens_q)
    keys = page_table.shape[1] * k_cache.shape[1]
    if cu_seqlens_q is None:
        queries = min(max(length, 1), _QUERIES)
        count = batch * -(-length // queries)
    else:
        queries, count = _PACKED_QUERIES, most_chunks(length, len(kv_lens), _PACKED_QUERIES)
    scale = k_scale * (size**-0.5 if scale is None else scale)

    def of_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        request, rows = chunk
        own_key = jnp.clip(take(kv_lens, request), 0, keys) - take(boundaries[1:], request) + rows
        behind = own_key[:, None] - jnp.arange(keys)
        seen = (rows[:, None] >= 0) & (behind >= 0)
        if window is not None and window < keys:
            seen &= behind <= window
        k, v = (
            jax.lax.collapse(take(cache, take(page_table, request)), 0, 2).astype(q.dtype)
            for cache in (k_cache, v_cache)
        )
        operands = take(tokens, rows)[None], k[None], rows_where(seen.any(0), v)[None]
        out, lse = attend(*operands, seen, rows >= 0, scale, softcap, sinks)
        return v_scale * out[0], lse[0]

    out = jnp.zeros((len(tokens), heads, v_cache.shape[3]), q.dtype)
    lse = jnp.full((len(tokens), heads), -jnp.inf, jnp.float32)
    if count:
        chunks = chunks_of(boundaries, queries, count)
        elements = keys * (k_cache.shape[2] * size + heads * queries)
        at_once = max(_ELEMENTS_AT_ONCE // max(elements, 1), 1)
        outs, lses = jax.lax.map(of_chunk, (chunks.sequence, chunks.rows), batch_size=at_once)
        out, lse = put(out, chunks.rows, outs), put(lse, chunks.rows, lses)
    return {"out": out.reshape(*q.shape[:3], v_cache.shape[3]), "lse": lse.reshape(q.shape[:3])}


def _mla_attention(cache: Array, value_dim: int, **call: Any) -> Results:
    keys = cache[:, :, None]
    return _paged_attention(k_cache=keys, v_cache=keys[..., :value_dim], **call)


def _appended(
    new: Array,
    cache: Array,
    scale: float,
    page_table: Array,
    kv_lens: Array,
    cu_seqlens_q: Array | None,
    **_: Any,
) -> Array:
    tokens, boundaries = jax.lax.collapse(new, 0, 2), _boundaries(new, cu_seqlens_q)
    (pages, page_size), width = cache.shape[:2], page_table.shape[1]
    request = sequence_of(boundaries, len(tokens))
    key = take(kv_lens, request) - take(boundaries[1:], request) + jnp.arange(len(tokens))
    page = take(page_table.ravel(), request * width + key // page_size)
    placed = (request >= 0) & names_a_row(key, width * page_size) & names_a_row(page, pages)
    stored = divided(wide(tokens), scale)
    stored = jnp.clip(stored, -448, 448) if cache.dtype == jnp.float8_e4m3fn else stored
    slot = jnp.where(placed, page * page_size + key % page_size, -1)
    return put(jax.lax.collapse(cache, 0, 2), slot, stored).reshape(cache.shape)


def _append_to_cache(**call: Any) -> Results:
    return {
        f"{x}_cache": _appended(call[x], call[f"{x}_cache"], call[f"{x}_scale"], **call)
        for x in "kv"
    }


def _append_to_latent_cache(latent: Array, cache: Array, **tables: Any) -> Results:
    return {"cache": _appended(latent, cache, 1.0, **tables)}


def _merge_attention(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, **_: Any) -> Results:
    lse = jnp.logaddexp(lse_a, lse_b)

    def share(out: Array, own: Array) -> Array:
        return rows_where(own != -jnp.inf, jnp.exp(own - lse)[..., None] * wide(out))

    return {"out": share(out_a, lse_a) + share(out_b, lse_b), "lse": lse}


LOWERINGS: dict[str, Lowering] = {
    "paged_attention": _paged_attention,
    "mla_attention": _mla_attention,
    "append_to_cache": _append_to_cache,
    "append_to_latent_cache": _append_to_latent_cache,
    "merge_attention": _merge_attention,
}
