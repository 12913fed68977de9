"""Hyper-connections and attention residuals."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from merganser.jax._xla._pieces import Lowering, Results, backward_of, dot, wide
from merganser.jax._xla.rowwise import normalized


def _read(
    streams: Array,
    weight: Array,
    scale: Array,
    bias: Array,
    eps: float,
    norm_eps: float | None,
    iterations: int,
    **_: Any,
) -> dict[str, Array | None]:
    streams, scale = wide(streams), wide(scale)
    flat = jax.lax.collapse(streams, streams.ndim - 2)
    flat = normalized(flat, None, None, "silu", eps if norm_eps is None else norm_eps)
    scales = jnp.concat([jnp.full(count, scale[i]) for i, count in enumerate((4, 4, 16))])
    pre, post, mix = jnp.split(dot("...k,nk->...n", flat, weight) * scales + wide(bias), [4, 8], -1)

    def with_unit_sums(matrix: Array, axis: int) -> Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    mix = with_unit_sums(jax.nn.softmax(mix.reshape(*mix.shape[:-1], 4, 4)) + eps, -2)
    mix = jax.lax.fori_loop(
        1, iterations, lambda _, matrix: with_unit_sums(with_unit_sums(matrix, -1), -2), mix
    )
    x = ((jax.nn.sigmoid(pre) + eps)[..., None] * streams).sum(-2)
    return {"x": x, "post": 2 * jax.nn.sigmoid(post), "mix": mix, "statistics": None}


def _write(streams: Array, y: Array, post: Array, mix: Array, **_: Any) -> Results:
    mixed = (mix[..., None] * wide(streams)[..., None, :]).sum(-3)
    return {"out": post[..., None] * wide(y)[..., None, :] + mixed}


def _attention_residual(sources: Array, weight: Array, eps: float, **_: Any) -> Results:
    sources = wide(sources)
    logits = normalized(sources, weight, None, "silu", eps).sum(-1)
    return {"x": (jax.nn.softmax(logits)[..., None] * sources).sum(-2)}


LOWERINGS: dict[str, Lowering] = {
    "hyper_connection_read": _read,
    "hyper_connection_read_backward": backward_of(_read, "streams", "weight", "scale", "bias"),
    "hyper_connection_write": _write,
    "hyper_connection_write_backward": backward_of(_write, "streams", "y", "post", "mix"),
    "attention_residual": _attention_residual,
    "attention_residual_backward": backward_of(_attention_residual, "sources", "weight"),
}
