"""Gives an operator the backward pass that its spec describes."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active

from merganser.ops.spec import Frontend, Gradient, Operator, no_backward_pass, wants

Gradients = tuple[torch.Tensor | None, ...]
Run = Callable[[dict[str, Any]], list[torch.Tensor]]


@torch.library.custom_op("merganser::missing_gradient", mutates_args=())
def _missing_gradient(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    raise no_backward_pass(operator)


@_missing_gradient.register_fake
def _(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    return upstream.new_empty(shape)


@torch.library.custom_op("merganser::refuse_gradient", mutates_args=())
def _refuse_gradient(result: torch.Tensor, of: torch.Tensor, operator: str) -> torch.Tensor:
    return result.clone()


def _save_refusal(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
    ctx.shape, ctx.operator = inputs[1].shape, inputs[2]


_refuse_gradient.register_fake(lambda result, of, operator: torch.empty_like(result))
_refuse_gradient.register_autograd(
    lambda ctx, upstream: (upstream, _missing_gradient(upstream, ctx.shape, ctx.operator), None),
    setup_context=_save_refusal,
)


def run_refusing(operator: Operator, run: Run, arguments: dict[str, Any]) -> list[torch.Tensor]:
    """For a traced operator that writes an input: the dispatcher takes no rule for it, and would
    leave the gradients out without an error."""
    wanted = {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}
    results = run(arguments | {name: x.detach() for name, x in wanted.items()})
    outputs = results[: -len(operator.updated)]
    for x in wanted.values():
        outputs = [_refuse_gradient(output, x, operator.name) for output in outputs]
    return outputs + results[len(outputs) :]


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
        ctx.unforeseen = []
        if self.operator.selective:
            needed = list(compress(self.operator.names, _needed(ctx, self.operator)))
            # A recorded graph may be run on inputs that want more gradients than its examples did.
            ctx.unforeseen = [name for name in needed if not wants(arguments, name)]
            if ctx.unforeseen:
                return
            arguments["wanted"] = ",".join(needed)
        saved = self.gradient.save(
            self.frontend, arguments | dict(zip(ctx.result_names, output, strict=True))
        )
        ctx.tensor_names = [name for name, x in saved.items() if isinstance(x, torch.Tensor)]
        ctx.save_for_backward(*(saved.pop(name) for name in ctx.tensor_names))
        ctx.options = saved

    def backward(self, ctx: Any, upstream: Sequence[Any]) -> Gradients:
        if ctx.unforeseen:
            raise NotImplementedError(
                f"[{self.operator.name}] {ctx.unforeseen[0]}: it required no gradient when this "
                "call was traced"
            )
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


def _run(given: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    *values, rule, run = given
    return tuple(run(rule.operator.by_name(values)))


def _save(ctx: Any, given: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    *values, rule, _ = given
    rule.save(ctx, values, results)
    # Zeros for an unused result may be as large as the logits.
    ctx.set_materialize_grads(False)
    ctx.rule, ctx.first = rule, (results[0].shape, results[0].dtype, results[0].device)


class MerganserFunction(torch.autograd.Function):
    """Takes the operator's arguments, and then its Rule and how to Run it."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[torch.Tensor, ...]:
        results = _run(given)
        _save(ctx, given, results)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> Gradients:
        # Some of PyTorch's derivatives give zeros that have no memory.
        first, *rest = (None if x is None or x._is_zerotensor() else x for x in upstream)
        if first is None:
            shape, dtype, device = ctx.first
            first = torch.zeros(shape, dtype=dtype, device=device)
        return (*ctx.rule.backward(ctx, (first, *rest)), None, None)


class TransformedFunction(MerganserFunction):
    """The form that torch.func needs, which costs the host several times as much."""

    @staticmethod
    def forward(*given: Any) -> tuple[torch.Tensor, ...]:
        return _run(given)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        _save(ctx, inputs, output)


def record(rule: Rule, run: Run, values: Sequence[Any]) -> Sequence[torch.Tensor]:
    """The results of `run`, as a step of eager autograd."""
    function = TransformedFunction if _are_functorch_transforms_active() else MerganserFunction
    results: Sequence[torch.Tensor] = function.apply(*values, rule, run)  # type: ignore[no-untyped-call]
    return results
