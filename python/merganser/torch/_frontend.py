"""Turns an operator's spec into a `torch.ops.merganser` operator."""

from typing import Any

import torch
from torch.autograd import forward_ad

from merganser import _native
from merganser.ops.spec import Arguments, Operator

# Library.define and impl cost a few microseconds a call, a fraction of torch.library.custom_op.
_LIBRARY = torch.library.Library("merganser", "DEF")


class TorchFrontend:
    def call(self, operator: Operator, /, **arguments: Any) -> tuple[torch.Tensor, ...]:
        checked = operator.checked(arguments, (torch.Tensor,))
        if forward_ad._current_level >= 0:
            _refuse_tangents(operator, checked)
        return tuple(getattr(torch.ops.merganser, operator.name).default(*checked.values()))

    def __reduce__(self) -> str:
        return "FRONTEND"

    def reshape(self, array: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return array.reshape(shape)

    def register(self, operator: Operator) -> None:
        names = [field.name for field in operator.parameters]

        def run(*values: Any) -> tuple[torch.Tensor, ...]:
            return _run(operator, dict(zip(names, values, strict=True)))

        def fake(*values: Any) -> tuple[torch.Tensor, ...]:
            return _fake(operator, dict(zip(names, values, strict=True)))

        _LIBRARY.define(_schema(operator), tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(operator.name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"merganser::{operator.name}", fake, lib=_LIBRARY)
        _refuse_gradients(operator)


def _schema(operator: Operator) -> str:
    parameters = [f"{f.type}{'?' if f.optional else ''} {f.name}" for f in operator.parameters]
    results = ["Tensor" for field in operator.fields if field.role == "output"]
    return f"{operator.name}({', '.join(parameters)}) -> ({', '.join(results)})"


def _empty_outputs(operator: Operator, arguments: Arguments) -> tuple[torch.Tensor, ...]:
    first: torch.Tensor = arguments[operator.fields[0].name]
    return tuple(
        first.new_empty(shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        for shape, dtype in operator.outputs(arguments)
    )


def _fake(operator: Operator, arguments: Arguments) -> tuple[torch.Tensor, ...]:
    outputs = _empty_outputs(operator, arguments)
    # One meta tensor among real ones also leads here, and must not pass for a result.
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.device != outputs[0].device:
            complaint = f"expected device {outputs[0].device}, got {value.device}"
            raise ValueError(f"[{operator.name}] {name}: {complaint}")
    return outputs


def _refuse_tangents(operator: Operator, arguments: Arguments) -> None:
    """PyTorch would take the derivative of an operator with no forward rule to be zero."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(f"[{operator.name}] {name}: no forward-mode derivative")


def _run(operator: Operator, arguments: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    for name in operator.dense_rows:
        tensor = arguments[name]
        if tensor is not None and tensor.ndim > 0 and tensor.stride(-1) != 1:
            arguments[name] = tensor.contiguous()
    outputs = _empty_outputs(operator, arguments)
    values = operator.values(arguments, outputs)
    size = _native.workspace_size(operator.name, *values) if outputs[0].is_cuda else 0
    workspace = outputs[0].new_empty(size, dtype=torch.uint8) if size else None
    _native.run(operator.name, workspace, *values)
    return outputs


@torch.library.custom_op("merganser::missing_gradient", mutates_args=())
def _missing_gradient(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    raise NotImplementedError(f"[{operator}] has no backward pass")


@_missing_gradient.register_fake
def _(upstream: torch.Tensor, shape: list[int], operator: str) -> torch.Tensor:
    return upstream.new_empty(shape)


def _refuse_gradients(operator: Operator) -> None:
    """Fails when a backward pass runs, not when it is traced: torch.compile traces one for any
    input that requires a gradient, even if only the forward pass is ever wanted."""

    def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [getattr(value, "shape", None) for value in inputs]

    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            _missing_gradient(upstream[0], shape, operator.name) if needed else None
            for shape, needed in zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(
        f"merganser::{operator.name}", backward, setup_context=remember_shapes, lib=_LIBRARY
    )


FRONTEND = TorchFrontend()
