"""The row operators' cases: <rows>x<columns> in bfloat16. Norms have a weight."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload, parse_sizes
from merganser.ops import cross_entropy, norm, softmax
from merganser.ops.spec import Operator
from merganser.torch._frontend import FRONTEND

_F = torch.nn.functional
_PLAIN: dict[str, Callable[..., torch.Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": lambda x, weight: _F.rms_norm(x, x.shape[-1:], weight, eps=1e-6),
    "layer_norm": lambda x, weight: _F.layer_norm(x, x.shape[-1:], weight, eps=1e-6),
    "cross_entropy": lambda logits, target: _F.cross_entropy(logits, target),
}


def _inputs(
    name: str, shape: tuple[int, int], generator: torch.Generator
) -> dict[str, torch.Tensor]:
    device = generator.device
    x = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
    if name == "cross_entropy":
        return {
            "logits": x,
            "target": torch.randint(shape[1], shape[:1], generator=generator, device=device),
        }
    return {"x": x} if name == "softmax" else {"x": x, "weight": x[-1].flip(0)}


def _workload(
    operator: Operator,
    backward: bool,
    shape: tuple[int, int],
    device: torch.device,
    implementation: str | None,
) -> Workload:
    generator = torch.Generator(device).manual_seed(0)
    inputs = _inputs(operator.name, shape, generator)
    function = getattr(mg, operator.name)
    bound = inspect.signature(function).bind(**inputs, implementation=implementation)
    bound.apply_defaults()
    given = bound.arguments
    arguments: dict[str, Any] = {p.name: given.get(p.name) for p in operator.parameters}
    plain = _PLAIN[operator.name]
    leaves = {
        name: x.float().requires_grad_(backward)
        for name, x in inputs.items()
        if x.is_floating_point()
    }
    with torch.enable_grad():
        result = plain(**inputs | leaves)
    read = sum(x.nbytes for x in inputs.values())

    outputs = dict(
        zip(operator.outputs(arguments), FRONTEND.call(operator, **arguments), strict=True)
    )
    name, first = next(iter(outputs.items()))
    if not backward:
        return Workload(
            ours=lambda: (function(**given),),
            peers={"torch": lambda: lambda: (plain(**inputs),)},
            expected=(result,),
            tolerance=2**-8,
            least_bytes=read + first.nbytes,
        )

    # The backward pass alone. No peer offers its own apart from a forward pass.
    gradient = operator.gradient
    assert gradient
    saved = gradient.save(FRONTEND, arguments | outputs)
    upstream = torch.randn(first.shape, generator=generator, device=device, dtype=first.dtype)

    def run() -> Outputs:
        gradients = gradient.backward(FRONTEND, saved, {name: upstream})
        return tuple(gradients[leaf] for leaf in leaves)

    return Workload(
        ours=run,
        peers={},
        expected=torch.autograd.grad(result, list(leaves.values()), upstream.float()),
        tolerance=2**-8,
        least_bytes=2 * read + upstream.nbytes,
    )


def _training(shape: tuple[int, int], device: torch.device, implementation: str | None) -> Workload:
    """The loss and its gradient, in place."""
    inputs = _inputs("cross_entropy", shape, torch.Generator(device).manual_seed(0))
    original, target = inputs["logits"], inputs["target"]
    logits = original.clone()

    @torch.enable_grad()
    def step(function: Callable[..., torch.Tensor], given: torch.Tensor) -> Outputs:
        leaf = given.detach().requires_grad_()
        loss = function(leaf, target)
        return loss.detach(), *torch.autograd.grad(loss, leaf)

    ours = partial(mg.cross_entropy, inplace_backward=True, implementation=implementation)
    return Workload(
        ours=lambda: step(ours, logits),
        peers={},
        expected=step(_F.cross_entropy, original.float()),
        tolerance=2**-8,
        least_bytes=2 * logits.nbytes + target.nbytes,
        restore=lambda: logits.copy_(original),
    )


def _family(name: str, shapes: tuple[str, ...], make: Callable[..., Workload]) -> Family:
    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        return partial(make, parse_sizes(shape, 2, "<rows>x<columns>"))

    return Family(name, standard_shapes=shapes, cpu_shapes=("1024x1024",), parse=parse)


_LOSS_SHAPES = ("8192x50257", "8192x128256", "4096x262144")
_NORM_SHAPES = ("32768x1024", "32768x7168", "8192x65536")
FOLDER = "rowwise"
FAMILIES = [
    _family(
        f"{operator.name}_{'bwd' if backward else 'fwd'}",
        shapes,
        partial(_workload, operator, backward),
    )
    for operator, shapes in (
        (norm.RMS_NORM, _NORM_SHAPES),
        (norm.LAYER_NORM, _NORM_SHAPES),
        (softmax.SOFTMAX, ("32768x1024", "32768x8192", "8192x131072")),
        (cross_entropy.CROSS_ENTROPY, _LOSS_SHAPES),
    )
    for backward in (False, True)
] + [_family("cross_entropy_train", _LOSS_SHAPES, _training)]
