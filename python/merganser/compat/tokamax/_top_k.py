import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation

_IMPLEMENTATIONS = ("xla", "mosaic_tpu")
# Tokamax's router raises whatever is not above this, NaN included, to it.
_LOWEST_SCORE = -3.0e38


def top_k(
    scores: jax.Array,
    k: int,
    row_lengths: jax.Array | None = None,
    *,
    return_scores: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The indices of each row's k largest, and if asked the bits of their scores as int32.

    NaN, -inf and whatever lies past a row's length are never chosen. -1 fills the places left."""
    check_implementation(implementation, _IMPLEMENTATIONS)
    if scores.ndim != 2 or scores.dtype not in (jnp.float32, jnp.int32):
        raise ValueError(
            f"scores: expected [b, n] in float32 or int32, got {scores.shape} in {scores.dtype}"
        )
    scores = scores.view(jnp.float32)
    eligible = ~jnp.isnan(scores)
    if row_lengths is not None:
        eligible &= jnp.arange(scores.shape[1]) < row_lengths[:, None]
    values, indices = mg.top_k(jnp.where(eligible, scores, -jnp.inf), k)
    indices = jnp.where(values > -jnp.inf, indices, -1)
    return (indices, values.view(jnp.int32)) if return_scores else indices


def router_topk(
    scores: jax.Array, k: int, *, implementation: Implementation = None
) -> tuple[jax.Array, jax.Array]:
    """Each token's k best scores in float32, and their experts.

    NaN and -inf come last, and a token with nothing else has NaN weights."""
    check_implementation(implementation, _IMPLEMENTATIONS)
    if scores.ndim != 2 or scores.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"scores: expected [tokens, experts] in floats, got {scores.shape} in {scores.dtype}"
        )
    if k < 1:
        raise ValueError(f"k: expected at least 1, got {k}")
    scores = scores.astype(jnp.float32)
    weights, experts = mg.top_k(jnp.where(scores > _LOWEST_SCORE, scores, _LOWEST_SCORE), k)
    return jnp.where(weights[:, :1] > _LOWEST_SCORE, weights, jnp.nan), experts
