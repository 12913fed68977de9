"""The interface of `quack.softmax_jax`."""

import jax

import merganser.jax as mg

__all__ = ["softmax"]


def softmax(x: jax.Array) -> jax.Array:
    """Differentiable softmax over the last axis."""
    return mg.softmax(x)
