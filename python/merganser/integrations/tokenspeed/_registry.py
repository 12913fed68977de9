"""How a kernel of ours enters TokenSpeed's registry."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tokenspeed_kernel.platform import ArchVersion, CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import format_signatures


def add(kernel: Callable[..., Any], operands: tuple[str, ...], **traits: Iterable[Any]) -> str:
    """For the mode that it is named after, and 16-bit operands. Gives its name there."""
    mode = kernel.__name__.removeprefix("_")
    register_kernel(
        "attention",
        mode,
        name=f"merganser_{mode}",
        solution="merganser",
        capability=CapabilityRequirement(
            min_arch_version=ArchVersion(8, 0), vendors=frozenset({"nvidia"})
        ),
        signatures=format_signatures(operands, "dense", {torch.bfloat16, torch.float16}),
        traits={name: frozenset(values) for name, values in traits.items()},
        priority=Priority.PLUGIN,
    )(kernel)
    return f"merganser_{mode}"
