"""The norm and the rotation of q and k, and the append."""

from typing import Any

from jax import Array

from merganser.jax._xla._pieces import Lowering, Results, rounded
from merganser.jax._xla.paged import append_to_cache
from merganser.jax._xla.rotary import turned
from merganser.jax._xla.rowwise import normalized


def _qk(eps: float, weight_offset: float, **call: Any) -> Results:
    def result(x: Array, weight: Array | None) -> Array:
        if weight is not None:
            x = normalized(x, weight, None, "silu", eps, weight_offset=weight_offset)
        return turned(x, **call)

    return {f"{name}_out": result(call[name], call[f"{name}_weight"]) for name in "qk"}


def _append(**call: Any) -> Results:
    results = _qk(**call)
    return results | append_to_cache(**call | {"k": rounded(results["k_out"], call["k"].dtype)})


LOWERINGS: dict[str, Lowering] = {"rotary_embedding_qk": _qk, "rotary_embedding_append": _append}
