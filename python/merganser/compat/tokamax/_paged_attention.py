from typing import Any

import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation

_LANES = 128  # Tokamax pads the channels of its caches to multiples of this.
_HIGHEST_MASK_VALUE = -1e4


def _refuse(**unsupported: bool) -> None:
    for name, given in unsupported.items():
        if given:
            raise NotImplementedError(f"{name}: only the default is supported")


def _check_mask_value(mask_value: float | None) -> None:
    """Masked keys have no weight at all."""
    if mask_value is not None and not mask_value <= _HIGHEST_MASK_VALUE:
        raise NotImplementedError(f"mask_value: it must be at most -1e4, got {mask_value}")


def _padded(x: jax.Array, *sizes: int) -> jax.Array:
    """With zeros after each of the last axes, up to these sizes."""
    shape = (*x.shape[: -len(sizes)], *sizes)
    return jnp.pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def _in_whole_lanes(x: jax.Array) -> jax.Array:
    return _padded(x, x.shape[-1] + -x.shape[-1] % _LANES)


def _tables(
    kv_lens: jax.Array, page_indices: jax.Array, cu_q_lens: jax.Array, distribution: jax.Array
) -> dict[str, Any]:
    """Requests from distribution[2] on are padding, and get no tokens."""
    last = jnp.minimum(jnp.arange(len(cu_q_lens)), jnp.maximum(distribution[2], 0))
    return {
        "page_table": page_indices.reshape(len(kv_lens), -1),
        "kv_lens": kv_lens,
        "cu_seqlens_q": cu_q_lens[last],
    }


def _as_stored(tokens: jax.Array, cache: jax.Array) -> jax.Array:
    """In a dtype that the cache takes. Float8 widens exactly."""
    return tokens.astype(jnp.float32 if cache.dtype == jnp.float8_e4m3fn else cache.dtype)


def _quantised(queries: jax.Array, q_scale: float | None, dtype: Any) -> jax.Array:
    """queries / q_scale, rounded to the cache's dtype but still in their own."""
    if q_scale is None:
        return queries
    largest = float(jnp.finfo(dtype).max)  # type: ignore[no-untyped-call]
    rounded = jnp.clip(queries / q_scale, -largest, largest).astype(dtype)
    # XLA would cancel the two conversions.
    kept: jax.Array = jax.lax.optimization_barrier(rounded)
    return kept.astype(queries.dtype)


def _keys_before(sliding_window: int | None) -> int | None:
    """Tokamax's window counts the query's own key."""
    if sliding_window is None:
        return None
    if sliding_window < 1:
        raise ValueError(f"sliding_window: expected at least 1, got {sliding_window}")
    return sliding_window - 1


def _or_one(scale: float | None) -> float:
    return 1.0 if scale is None else scale


def ragged_paged_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    kv_cache: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    distribution: jax.Array,
    attention_sink: jax.Array | None = None,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    use_per_token_scale: bool = False,
    per_token_scale_dtype: Any = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    dynamic_k_scale: jax.Array | None = None,
    dynamic_v_scale: jax.Array | None = None,
    chunk_prefill_size: int | None = None,
    decode_block_sizes: Any = None,
    prefill_block_sizes: Any = None,
    vmem_limit_bytes: int | None = None,
    debug_mode: bool = False,
    out_dtype: Any = None,
    use_causal_mask: bool = True,
    skip_kv_update: bool = False,
    kv_layout: str = "head_along_sublane",
    decode_query_size: int = 1,
    cp_group_size: int | None = None,
    cp_rank: jax.Array | None = None,
    attention_scope: str = "full",
    return_lse: bool = False,
    quantize_p: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, ...]:
    """Appends the new keys and values, and attends. Returns (out, kv_cache), and then any lse."""
    check_implementation(implementation, ("reference", "mosaic_tpu"))
    _refuse(
        use_per_token_scale=use_per_token_scale,
        dynamic_k_scale=dynamic_k_scale is not None,
        dynamic_v_scale=dynamic_v_scale is not None,
        use_causal_mask=not use_causal_mask,
        kv_layout=kv_layout.lower() != "head_along_sublane",
        cp_group_size=cp_group_size not in (None, 1),
        attention_scope=attention_scope.lower() != "full",
        quantize_p=quantize_p,
    )
    _check_mask_value(mask_value)
    if kv_cache.ndim != 5 or queries.ndim != 3 or keys.ndim != 3:
        raise ValueError(
            "expected a kv_cache of 5 axes, and queries and keys of 3, got shapes "
            f"{kv_cache.shape}, {queries.shape} and {keys.shape}"
        )
    tokens, heads, size = queries.shape
    key_heads = keys.shape[1]
    pages, page_size, *packed, width = kv_cache.shape
    stored_heads, odd = divmod(packed[0] * packed[1], 2)
    if width < size or kv_cache.dtype == jnp.uint8:
        raise NotImplementedError("kv_cache: folded heads and 4-bit values are not supported")
    if odd or not 0 < key_heads <= stored_heads or heads % key_heads:
        raise ValueError(
            f"kv_cache: its shape {kv_cache.shape} does not fit {heads} query heads and "
            f"{key_heads} key heads"
        )

    tables = _tables(kv_lens, page_indices, cu_q_lens, distribution)
    if not skip_kv_update:
        new = _padded(_as_stored(jnp.stack([keys, values], 2), kv_cache), stored_heads, 2, width)
        slot = 2 * stored_heads * width
        kv_cache = mg.append_to_latent_cache(
            new.reshape(1, tokens, slot), kv_cache.reshape(pages, page_size, slot), **tables
        ).reshape(kv_cache.shape)

    # The queries gain the cache's padding, because a slice of the cache would be a copy of it.
    all_heads = heads // key_heads * stored_heads
    out, lse = mg.paged_attention(
        _padded(_quantised(queries, q_scale, kv_cache.dtype), all_heads, width)[None],
        kv_cache.reshape(pages, page_size, stored_heads, 2, width),
        None,
        **tables,
        scale=sm_scale * _or_one(q_scale),
        window=_keys_before(sliding_window),
        softcap=soft_cap,
        sinks=None if attention_sink is None else _padded(attention_sink, all_heads),
        k_scale=_or_one(k_scale),
        v_scale=_or_one(v_scale),
        return_lse=True,
    )
    out = out[0, :, :heads, :size].astype(out_dtype or queries.dtype)
    return (out, kv_cache, lse[0, :, :heads]) if return_lse else (out, kv_cache)


batched_ragged_paged_attention = ragged_paged_attention


def multi_head_latent_attention(
    ql_nope: jax.Array,
    q_pe: jax.Array,
    new_kv_c: jax.Array,
    new_k_pe: jax.Array,
    cache_kv: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    distribution: jax.Array,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    s_dtype: Any = jnp.bfloat16,
    schedules: Any = None,
    debug_mode: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Appends the new tokens, and attends. Returns ([heads, tokens, channels], cache_kv).

    This cache has its slots on the last axis, so every call transposes all of it, there and back.
    """
    check_implementation(implementation, ("xla", "mosaic", "mosaic_tpu"))
    _refuse(soft_cap=soft_cap is not None)
    _check_mask_value(mask_value)
    if not _or_one(v_scale) > 0:
        raise NotImplementedError(f"v_scale: it must be positive, got {v_scale}")
    new = jnp.concatenate([_in_whole_lanes(new_kv_c), _in_whole_lanes(new_k_pe)], -1)
    if cache_kv.ndim != 3 or cache_kv.shape[1] != new.shape[-1]:
        raise ValueError(
            f"cache_kv: expected [pages, {new.shape[-1]}, page_size], got {cache_kv.shape}"
        )

    tables = _tables(kv_lens, page_indices, cu_q_lens, distribution)
    cache = mg.append_to_latent_cache(_as_stored(new, cache_kv)[None], cache_kv.mT, **tables)
    latent = _in_whole_lanes(ql_nope.swapaxes(0, 1))
    q = jnp.concatenate([latent, q_pe], -1)
    q = q.astype(jnp.bfloat16) if q.dtype == jnp.float8_e4m3fn else q
    # The scales apply only to reading: new tokens come as the cache holds them.
    out = mg.mla_attention(
        q[None],
        cache[..., : q.shape[-1]],
        **tables,
        scale=sm_scale * _or_one(q_scale) * _or_one(k_scale) / _or_one(v_scale),
        value_dim=latent.shape[-1],
        kv_scale=_or_one(v_scale),
        window=_keys_before(sliding_window),
    )
    return out[0].swapaxes(0, 1).astype(ql_nope.dtype), cache.mT
