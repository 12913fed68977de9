"""The gate by itself, and results that are quantised as they are made."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._activations import Activation
from merganser.jax._xla._pieces import (
    Lowering,
    Results,
    backward_of,
    divided,
    refusing_invariance,
    rounded,
    wide,
)
from merganser.jax._xla.gemm import quantize_fp8, spread
from merganser.jax._xla.rowwise import norm

_FRACTION = (1 << 23) - 1


def _gate(gate: Array, up: Array, activation: str, gate_limit: float | None, **_: Any) -> Results:
    both = wide(jnp.concat([gate, up], axis=-1))
    return {"out": Activation(activation, "concat", gate_limit)(both)}


def _quantized(plain: Callable[..., Results], first: str) -> Lowering:
    def lowering(
        quantize: str, power_of_two_scales: bool, static_scale: Array | None = None, **call: Any
    ) -> Results:
        results = plain(**call)
        out = wide(rounded(results["out"], call[first].dtype))
        results |= quantize_fp8(out, quantize)
        if static_scale is not None:
            scale = static_scale.reshape(())
            valid = (scale >= 2.0**-126) & (scale <= 2.0**119) & jnp.isfinite(results["scales"])
            scales = jnp.where(valid, scale, jnp.nan)
            values = divided(out.clip(-448 * scale, 448 * scale), spread(scales, out.shape))
            return results | {"values": values, "scales": scales}
        if not power_of_two_scales:
            return results
        bits = jax.lax.bitcast_convert_type(results["scales"], jnp.int32)
        raised = jax.lax.bitcast_convert_type((bits + _FRACTION) & ~_FRACTION, jnp.float32)
        scales = jnp.where(results["scales"] <= 2.0**119, raised, jnp.nan)
        return results | {"values": divided(out, spread(scales, out.shape)), "scales": scales}

    return lowering


_LOWERINGS: dict[str, Lowering] = {
    "gated_activation": _gate,
    "gated_activation_backward": backward_of(_gate, "gate", "up"),
    "gated_activation_quantized": _quantized(_gate, "gate"),
    "rms_norm_quantized": _quantized(norm, "x"),
}
LOWERINGS = refusing_invariance(_LOWERINGS)
