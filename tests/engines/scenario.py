"""A call into an engine, which either its own kernels or the plug-in's may serve."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

SIZE = 128


@dataclass(frozen=True)
class Scenario:
    ours: Callable[[], torch.Tensor]
    theirs: Callable[[], torch.Tensor]
    expected: Callable[[], list[torch.Tensor]]
    """The output and the pools in float64, from pools that no call has changed yet."""
    pools: list[torch.Tensor]
    tolerance: float = 0.01
    """Of either side, against float64."""
    advance: Callable[[], None] = lambda: None
    """Between timed calls, so that each reads other weights."""

    def results(self, run):
        """The outputs and the pools, which are then put back."""
        before = [pool.clone() for pool in self.pools]
        outputs = run()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        results = [x.clone() for x in (*outputs, *self.pools)]
        for pool, contents in zip(self.pools, before, strict=True):
            pool.copy_(contents)
        return results


@dataclass(frozen=True)
class Sizes:
    """Of a scenario. The tests' are small, and the comparison has those of a served model."""

    heads: int = 2
    prompts: tuple[int, ...] = (1, 70, 131)
    rows: int = 3
    """That decode, or that a norm or the experts take."""
    dtype: torch.dtype = torch.bfloat16
    hidden: int = 256
    experts: int = 12
    context: int = 45
    """About how many keys a request has already."""


def normal_on(device, source="cpu"):
    generator = torch.Generator(source).manual_seed(0)

    def normal(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator, device=source).to(device, dtype)

    return normal


def integers(values, device, dtype=torch.int32):
    return torch.tensor(list(values), dtype=dtype, device=device)


def on_cpu(arguments):
    return {name: x.cpu() if torch.is_tensor(x) else x for name, x in arguments.items()}


def gate_options(a_log, dt_bias, lower_bound):
    """As the references in `cases` take them."""
    heads = a_log.numel()
    return {
        "gate": "softplus" if lower_bound is None else "bounded",
        "lower_bound": lower_bound,
        "a_log": a_log.cpu().flatten(),
        "dt_bias": dt_bias.cpu().view(heads, -1).squeeze(1),
        "l2norm": True,
        "beta_sigmoid": True,
        "state_layout": "vk",
    }
