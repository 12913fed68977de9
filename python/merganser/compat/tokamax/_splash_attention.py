from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import merganser.jax as mg
from merganser import masks
from merganser.compat.tokamax import _splash_masks
from merganser.compat.tokamax._options import Implementation, check_implementation, refuse

# Tokamax gives masked logits a finite value. Below this one, they count for nothing.
_HIGHEST_MASK_VALUE = -1e4


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Any = None,
    segment_ids: Any = None,
    sinks: jax.Array | None = None,
    *,
    is_mqa: bool = False,
    mask_value: float = -np.inf,
    is_causal: bool = False,
    attn_logits_soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    prng_key: jax.Array | None = None,
    implementation: Implementation = None,
    q_sharding: Any = None,
    k_sharding: Any = None,
) -> jax.Array:
    """Block-sparse attention of [..., H, T, D] queries, whose logits are not scaled."""
    check_implementation(implementation, ("base", "mosaic_tpu"))
    refuse(q_sharding=q_sharding, k_sharding=k_sharding)
    if dropout_rate != 0:
        raise NotImplementedError(f"dropout_rate: only 0 is supported, got {dropout_rate}")
    if mask_value > _HIGHEST_MASK_VALUE:
        raise NotImplementedError(f"mask_value: it must be at most -1e4, got {mask_value}")
    if is_causal and mask is not None:
        raise ValueError("mask: expected None with is_causal")
    if sinks is not None and prod(sinks.shape[:-1]) != 1:
        raise NotImplementedError(f"sinks: the batches must share them, got {list(sinks.shape)}")
    if is_mqa and k.ndim == q.ndim - 1 >= 2:
        k, v = jnp.expand_dims(k, -3), jnp.expand_dims(v, -3)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim < 3:
            raise ValueError(f"{name}: expected shape [..., H, T, D], got {list(x.shape)}")

    queries, keys = q.shape[-2], k.shape[-2]
    mask = _splash_masks.CausalMask((queries, keys)) if is_causal else mask
    out: jax.Array = mg.attention(
        q.swapaxes(-2, -3),
        k.swapaxes(-2, -3),
        v.swapaxes(-2, -3),
        scale=1.0,
        mask=_mask(mask, queries, keys),
        segment_ids=_segments(segment_ids, q.shape[:-3]),
        softcap=attn_logits_soft_cap,
        sinks=None if sinks is None else sinks.ravel(),
        deterministic=True,
    )
    return out.swapaxes(-2, -3)


def _mask(mask: Any, queries: int, keys: int) -> Any:
    if mask is None or isinstance(mask, masks.Mask):
        return mask
    if isinstance(mask, jax.Array | np.ndarray):
        return jnp.expand_dims(mask, -3) if mask.ndim > 2 else mask  # Heads share it.
    if not hasattr(mask, "bool_mask"):
        return _splash_masks.translated(mask, queries, keys)
    # Tokamax's other kind of mask: booleans, a causal one, or both.
    refuse(q_seq_axis=mask.q_seq_axis)
    booleans = mask.bool_mask
    if not mask.is_causal:
        return _mask(booleans, queries, keys)
    if booleans is None:
        return masks.Causal(offset=mask.offset + queries - keys)
    return _mask(booleans & jnp.tri(queries, keys, mask.offset, dtype=bool), queries, keys)


def _segments(ids: Any, batches: tuple[int, ...]) -> Any:
    if ids is None:
        return None
    pair = (ids.q, ids.kv) if hasattr(ids, "kv") else ids if isinstance(ids, tuple) else (ids, ids)
    return [jnp.broadcast_to(x, batches + x.shape[-1:]) for x in pair]


# Tokamax offers its masks as attributes of the function.
for _name in ("Mask", "CausalMask", "ChunkedCausalMask", "FullMask", "LocalMask", "NumpyMask"):
    setattr(splash_attention, _name, getattr(_splash_masks, _name))
