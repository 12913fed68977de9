from typing import Literal

import jax

import merganser.jax as mg
from merganser.compat.tokamax._options import Implementation, check_implementation, check_precision

# Tokamax ignores no label, and no int32 has this value.
_NO_LABEL = -(2**40)


def linear_softmax_cross_entropy_loss(
    x: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    *,
    reduction: Literal["sum", "mean", "none"] = "sum",
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """The float32 cross entropy of x @ weights, for weights of [H, V]."""
    check_implementation(implementation, ("xla", "chunked_xla", "mosaic_tpu"))
    check_precision(precision, x.dtype)
    return mg.linear_cross_entropy(
        x, weights, labels, weight_layout="dv", reduction=reduction, ignore_index=_NO_LABEL
    )
