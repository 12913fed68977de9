"""Every operator in plain XLA, for platforms that the library does not run on.

A lowering takes an operator's checked arguments by name, and returns its results by name in any
dtype. It may return more than a call wants, and gives None for what only the library's own backward
pass would read.
"""

from merganser.jax._xla import (
    attention,
    convolution,
    delta,
    experts,
    gemm,
    loss,
    paged,
    routing,
    rowwise,
)
from merganser.jax._xla._pieces import Lowering

LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for module in (attention, convolution, delta, experts, gemm, loss, paged, routing, rowwise)
    for name, lowering in module.LOWERINGS.items()
}
