"""What a benchmark case is."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

Outputs = tuple[torch.Tensor, ...]
Contender = Callable[[], Outputs]


@dataclass(frozen=True)
class Workload:
    """A case with its inputs made."""

    ours: Contender
    peers: dict[str, Callable[[], Contender]]
    """For each that is installed, a function that imports and sets it up."""
    expected: Outputs
    tolerance: float
    """The largest relative L2 error of any output that counts as right."""
    least_bytes: int
    """Each input read once, and each output written once."""
    flops: int = 0
    """Those of its matrix products, counted at the rate for 16-bit operands."""
    restore: Callable[[], object] = lambda: None
    """Puts back the inputs that a contender overwrites. It is not timed."""
    comparable: Callable[[Outputs], Outputs] = lambda outputs: outputs
    """From a contender's outputs to the form of `expected`, where right answers may differ."""


@dataclass(frozen=True)
class Family:
    """The cases named `<name>/<shape>`."""

    name: str
    standard_shapes: tuple[str, ...]
    cpu_shapes: tuple[str, ...]
    """Those that run by default where there is no GPU."""
    parse: Callable[[str], Callable[[torch.device, str | None], Workload]]
    """From a shape to a function of the device and variant. Raises ValueError on a bad shape."""


def parse_sizes(shape: str, count: int, expected: str) -> tuple[int, ...]:
    """So many positive sizes with an "x" between them, or an error that says what is `expected`."""
    match = re.fullmatch("x".join([r"([1-9]\d*)"] * count), shape)
    if match is None:
        raise ValueError(f"expected {expected}")
    return tuple(map(int, match.groups()))
