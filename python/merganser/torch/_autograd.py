"""Gives an operator the backward pass that its spec describes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from merganser.ops.spec import Arguments, Frontend, Gradient, Operator, no_backward_pass

Gradients = tuple[torch.Tensor | None, ...]
Run = Callable[[dict[str, Any]], list[torch.Tensor]]


@torch.library.custom_op("merganser::missing_gradient", mutates_args=())
def _missing_gradient(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    raise no_backward_pass(operator)


@_missing_gradient.register_fake
def _(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    return upstream.new_empty(shape)


@torch.library.custom_op("merganser::without_gradient", mutates_args=())
def _without_gradient(output: torch.Tensor, source: torch.Tensor, operator: str) -> torch.Tensor:
    """A copy of `output` that depends on `source` by a gradient that is missing."""
    return output.clone()


@_without_gradient.register_fake
def _(output: torch.Tensor, source: torch.Tensor, operator: str) -> torch.Tensor:
    return torch.empty_like(output)


def _save_source(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.shape, ctx.operator = inputs[1].shape, inputs[2]


_without_gradient.register_autograd(
    lambda ctx, upstream: (upstream, _missing_gradient(upstream, ctx.shape, ctx.operator), None),
    setup_context=_save_source,
)


def refusing_backward(operator: Operator, run: Run, arguments: Arguments) -> list[torch.Tensor]:
    """The outputs of a traced operator that writes an input, which can have no autograd rule.
    Left alone, PyTorch would only warn, and take its gradients to be zero."""
    sources = {
        name: x
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()
    }
    outputs = run({name: x.detach() if name in sources else x for name, x in arguments.items()})
    for source in sources.values():
        outputs = [_without_gradient(output, source, operator.name) for output in outputs]
    return outputs


class _Refusal:
    """Fails when a backward pass runs, not when it is traced: torch.compile traces one for any
    input that requires a gradient, even if only the forward pass is ever wanted."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        ctx.shapes = [getattr(value, "shape", None) for value in inputs]

    def backward(self, ctx: Any, upstream: Sequence[Any]) -> Gradients:
        return tuple(
            _missing_gradient(upstream[0], shape, self.operator.name) if needed else None
            for shape, needed in zip(ctx.shapes, _needed(ctx, self.operator), strict=True)
        )


class _Derivative:
    def __init__(
        self, frontend: Frontend[torch.Tensor], operator: Operator, gradient: Gradient
    ) -> None:
        self.frontend, self.operator, self.gradient = frontend, operator, gradient

    def save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        arguments = self.operator.by_name(inputs)
        ctx.result_names = list(self.operator.results(arguments))
        saved = self.gradient.save(
            self.frontend, arguments | dict(zip(ctx.result_names, output, strict=True))
        )
        ctx.tensor_names = [name for name, x in saved.items() if isinstance(x, torch.Tensor)]
        ctx.save_for_backward(*(saved.pop(name) for name in ctx.tensor_names))
        ctx.options = saved

    def backward(self, ctx: Any, upstream: Sequence[Any]) -> Gradients:
        saved = ctx.options | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        gradients = self.gradient.backward(
            self.frontend, saved, dict(zip(ctx.result_names, upstream, strict=True))
        )
        wanted = self.operator.by_name(_needed(ctx, self.operator))
        self.gradient.refuse_constants(self.operator.name, filter(wanted.get, wanted))
        return tuple(gradients[name] if needed else None for name, needed in wanted.items())


Rule = _Derivative | _Refusal


def rule_for(frontend: Frontend[torch.Tensor], operator: Operator) -> Rule:
    if operator.gradient is None:
        return _Refusal(operator)
    return _Derivative(frontend, operator, operator.gradient)


def _needed(ctx: Any, operator: Operator) -> Sequence[bool]:
    needed: Sequence[bool] = ctx.needs_input_grad[: len(operator.parameters)]
    return needed


def with_updated(
    operator: Operator, arguments: Arguments, outputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    return outputs + [arguments[name].detach() for name in operator.updated]


class MerganserFunction(torch.autograd.Function):
    """Takes the operator's arguments, and then its Rule and how to Run it."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[torch.Tensor, ...]:
        *values, rule, run = given
        arguments = rule.operator.by_name(values)
        results = with_updated(rule.operator, arguments, run(arguments))
        rule.save(ctx, values, results)
        # Zeros for an unused result may be as large as the logits.
        ctx.set_materialize_grads(False)
        ctx.rule, ctx.first = rule, (results[0].shape, results[0].dtype, results[0].device)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, first: torch.Tensor | None, *rest: torch.Tensor | None) -> Gradients:
        if first is None:
            shape, dtype, device = ctx.first
            first = torch.zeros(shape, dtype=dtype, device=device)
        return (*ctx.rule.backward(ctx, (first, *rest)), None, None)


def record(rule: Rule, run: Run, values: Sequence[Any]) -> Sequence[torch.Tensor]:
    """The results of `run`, as a step of eager autograd."""
    results: Sequence[torch.Tensor] = MerganserFunction.apply(*values, rule, run)  # type: ignore[no-untyped-call]
    return results
