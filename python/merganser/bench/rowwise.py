"""The norm and softmax cases: <rows>x<columns> in bfloat16. Norms have a weight."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from merganser.bench.case import Family, Outputs, Workload
from merganser.ops import norm, softmax
from merganser.ops.spec import Operator
from merganser.torch._frontend import FRONTEND

_SHAPE = re.compile(r"([1-9]\d*)x([1-9]\d*)")
_OPTIONS = {"eps": 1e-6, "weight_offset": 0.0, "gate_activation": "silu"}


def _plain(name: str, x: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    if name == "softmax":
        return x.softmax(-1)
    out: torch.Tensor = getattr(torch.nn.functional, name)(x, x.shape[-1:], weight, eps=1e-6)
    return out


def _workload(
    operator: Operator,
    backward: bool,
    shape: tuple[int, int],
    device: torch.device,
    implementation: str | None,
) -> Workload:
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    inputs = {"x": normal(shape)}
    if operator is not softmax.SOFTMAX:
        inputs["weight"] = normal(shape[-1:])

    leaves = {name: x.float().requires_grad_(backward) for name, x in inputs.items()}
    with torch.enable_grad():
        expected: Outputs = (_plain(operator.name, **leaves),)
    peers = {"torch": lambda: lambda: (_plain(operator.name, **inputs),)}
    timed = operator
    if backward:
        assert operator.gradient
        # The backward operator alone: no peer offers its own apart from a forward pass.
        [timed], peers = operator.gradient.operators, {}
        upstream = normal(shape)
        if operator is softmax.SOFTMAX:
            inputs = {"out": expected[0].detach().bfloat16()}
        inputs["grad_out"] = upstream
        expected = torch.autograd.grad(expected, list(leaves.values()), upstream.float())

    given: dict[str, Any] = {**_OPTIONS, **inputs, "implementation": implementation}
    arguments = {parameter.name: given.get(parameter.name) for parameter in timed.parameters}
    return Workload(
        ours=lambda: tuple(FRONTEND.call(timed, **arguments)),
        peers=dict(peers),
        expected=expected,
        tolerance=2**-8,
        least_bytes=2 * sum(x.numel() for x in (*inputs.values(), *expected)),
    )


def _parse(
    operator: Operator, backward: bool, shape: str
) -> Callable[[torch.device, str | None], Workload]:
    match = _SHAPE.fullmatch(shape)
    if match is None:
        raise ValueError("expected <rows>x<columns>")
    return partial(_workload, operator, backward, (int(match[1]), int(match[2])))


_NORM_SHAPES = ("32768x1024", "32768x7168", "8192x65536")
FAMILIES = [
    Family(
        name=f"{operator.name}_{'bwd' if backward else 'fwd'}",
        standard_shapes=shapes,
        cpu_shapes=("1024x1024",),
        parse=partial(_parse, operator, backward),
    )
    for operator, shapes in (
        (norm.RMS_NORM, _NORM_SHAPES),
        (norm.LAYER_NORM, _NORM_SHAPES),
        (softmax.SOFTMAX, ("32768x1024", "32768x8192", "8192x131072")),
    )
    for backward in (False, True)
]
