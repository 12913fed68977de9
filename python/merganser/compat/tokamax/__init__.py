"""Operators of the `tokamax` package for JAX, on any device that Merganser runs on."""

from merganser.compat.tokamax._gated_linear_unit import gated_linear_unit
from merganser.compat.tokamax._layer_norm import layer_norm
from merganser.compat.tokamax._loss import linear_softmax_cross_entropy_loss
from merganser.compat.tokamax._ragged_dot import ragged_dot
from merganser.compat.tokamax._ragged_gather import ragged_gather, ragged_gather_reduce
from merganser.compat.tokamax._top_k import router_topk, top_k

__all__ = [
    "gated_linear_unit",
    "layer_norm",
    "linear_softmax_cross_entropy_loss",
    "ragged_dot",
    "ragged_gather",
    "ragged_gather_reduce",
    "router_topk",
    "top_k",
]
