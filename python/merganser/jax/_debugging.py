"""`jax_debug_nans` and `jax_debug_infs`, for the results that a caller sees."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from merganser.jax._batching import Bind
from merganser.jax._call import Call


def is_on() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def run_checked(jitted: Bind, call: Call, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Left to JAX, the search for the faulty primitive would lead back to the same jit."""
    sought = {"nan": jnp.isnan} if jax.debug_nans.value else {}
    sought |= {"inf": jnp.isinf} if jax.debug_infs.value else {}
    with jax.debug_nans(False), jax.debug_infs(False):
        results = jitted(call, *arrays)
    public = (call.wanting(()) if call.differentiated else call).outputs(arrays)
    for name, x in zip(public, results, strict=False):
        # Under a trace, the program that is being made has its own check.
        if name in call.operator.residuals or isinstance(x, jax.core.Tracer):
            continue
        for kind, is_faulty in sought.items():
            if is_faulty(x).any():
                raise FloatingPointError(
                    f"[{call.operator.name}] {name}: invalid value ({kind}) encountered"
                )
    return results


def poisoned(x: jax.Array) -> jax.Array:
    """Values that spoil whatever reads them, but raise no alarm while nothing does."""
    return jnp.nan_to_num(jnp.full_like(x, jnp.inf)) if is_on() else jnp.full_like(x, jnp.nan)
