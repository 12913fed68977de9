"""Gives an operator the backward pass that its spec describes."""

from typing import Any

import torch

from merganser.ops.spec import Frontend, Gradient, Operator, no_backward_pass

Gradients = tuple[torch.Tensor | None, ...]


@torch.library.custom_op("merganser::missing_gradient", mutates_args=())
def _missing_gradient(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    raise no_backward_pass(operator)


@_missing_gradient.register_fake
def _(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    return upstream.new_empty(shape)


class _Refusal:
    """Fails when a backward pass runs, not when it is traced: torch.compile traces one for any
    input that requires a gradient, even if only the forward pass is ever wanted."""

    def __init__(self, operator: Operator) -> None:
        self.name = operator.name

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        ctx.shapes = [getattr(value, "shape", None) for value in inputs]

    def backward(self, ctx: Any, upstream: list[torch.Tensor]) -> Gradients:
        return tuple(
            _missing_gradient(upstream[0], shape, self.name) if needed else None
            for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        )


class _Rule:
    def __init__(
        self, frontend: Frontend[torch.Tensor], operator: Operator, gradient: Gradient
    ) -> None:
        self.frontend, self.operator, self.gradient = frontend, operator, gradient
        self.names = [parameter.name for parameter in operator.parameters]

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        arguments = dict(zip(self.names, inputs, strict=True))
        ctx.output_names = list(self.operator.outputs(arguments))
        saved = self.gradient.save(
            self.frontend, arguments | dict(zip(ctx.output_names, output, strict=True))
        )
        ctx.tensor_names = [name for name, x in saved.items() if isinstance(x, torch.Tensor)]
        ctx.save_for_backward(*(saved.pop(name) for name in ctx.tensor_names))
        ctx.options = saved

    def backward(self, ctx: Any, upstream: list[torch.Tensor]) -> Gradients:
        saved = ctx.options | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        gradients = self.gradient.backward(
            self.frontend, saved, dict(zip(ctx.output_names, upstream, strict=True))
        )
        for name, needed in zip(self.names, ctx.needs_input_grad, strict=True):
            if needed and name not in gradients:
                raise NotImplementedError(f"[{self.operator.name}] {name}: it has no gradient")
        return tuple(
            gradients[name] if needed else None
            for name, needed in zip(self.names, ctx.needs_input_grad, strict=True)
        )


def register_gradient(
    frontend: Frontend[torch.Tensor], operator: Operator, library: torch.library.Library
) -> None:
    rule = _Rule(frontend, operator, operator.gradient) if operator.gradient else _Refusal(operator)
    torch.library.register_autograd(
        f"merganser::{operator.name}", rule.backward, setup_context=rule.save, lib=library
    )
