from collections.abc import Callable

import jax
import jax.numpy as jnp

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation


def layer_norm(
    x: jax.Array | Callable[[], jax.Array],
    scale: jax.Array | None,
    offset: jax.Array | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    subtract_mean: bool = True,
    implementation: Implementation = None,
) -> jax.Array:
    """LayerNorm, or without `subtract_mean` RMSNorm. Any axis but the last costs two transposes."""
    check_implementation(implementation, ("xla", "triton", "mosaic"))
    norm = mg.layer_norm if subtract_mean else mg.rms_norm
    rows = jnp.moveaxis(x() if callable(x) else x, axis, -1)
    out = norm(
        rows, scale, offset, eps=epsilon, weight_offset=0.0 if scale is None else scale_offset
    )
    assert not isinstance(out, tuple)
    return jnp.moveaxis(out, -1, axis)
