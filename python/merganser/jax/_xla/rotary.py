"""The rotary embedding."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import Lowering, Results, wide


def _rotary_embedding(x: Array, cos: Array, sin: Array, inverse: bool, **_: Any) -> Results:
    first, second = jnp.split(wide(x), 2, -1)
    cos, sin = cos[:, None], -sin[:, None] if inverse else sin[:, None]
    return {"out": jnp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)}


LOWERINGS: dict[str, Lowering] = {"rotary_embedding": _rotary_embedding}
