"""Turns an operator's spec into a `torch.ops.merganser` operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from merganser import _native
from merganser.ops.spec import Arguments, Operator
from merganser.torch._autograd import register_gradient

# Library.define and impl cost a few microseconds a call, a fraction of torch.library.custom_op.
_LIBRARY = torch.library.Library("merganser", "DEF")


class TorchFrontend:
    array_types: tuple[type, ...] = (torch.Tensor,)

    def __reduce__(self) -> str:
        return "FRONTEND"

    def call(self, operator: Operator, /, **arguments: Any) -> Sequence[torch.Tensor]:
        checked = operator.checked(self, arguments)
        if forward_ad._current_level >= 0:
            _refuse_tangents(operator, checked)
        for name in operator.autocast:
            checked[name] = _autocast(checked[name])
        outputs: list[torch.Tensor] = getattr(torch.ops.merganser, operator.name).default(
            *checked.values()
        )
        return outputs

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def reshape(self, array: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return array.reshape(shape)

    def register(self, operator: Operator) -> None:
        names = [parameter.name for parameter in operator.parameters]

        def run(*values: Any) -> list[torch.Tensor]:
            return _run(operator, dict(zip(names, values, strict=True)))

        def fake(*values: Any) -> list[torch.Tensor]:
            return _fake(operator, dict(zip(names, values, strict=True)))

        declared = (f"{p.type}{'?' if p.optional else ''} {p.name}" for p in operator.parameters)
        _LIBRARY.define(
            f"{operator.name}({', '.join(declared)}) -> Tensor[]",
            tags=(torch.Tag.pt2_compliant_tag,),
        )
        _LIBRARY.impl(operator.name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"merganser::{operator.name}", fake, lib=_LIBRARY)
        register_gradient(self, operator, _LIBRARY)


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    kind = tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and tensor.is_floating_point():
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def _refuse_tangents(operator: Operator, arguments: Arguments) -> None:
    """PyTorch would take the derivative of an operator with no forward rule to be zero."""
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(f"[{operator.name}] {name}: no forward-mode derivative")


def _empty_outputs(operator: Operator, arguments: Arguments) -> dict[str, torch.Tensor]:
    first: torch.Tensor = arguments[operator.fields[0].name]
    return {
        name: first.new_empty(
            shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype
        )
        for name, (shape, dtype) in operator.outputs(arguments).items()
    }


def _fake(operator: Operator, arguments: Arguments) -> list[torch.Tensor]:
    outputs = list(_empty_outputs(operator, arguments).values())
    # One meta tensor among real ones also leads here, and must not pass for a result.
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.device != outputs[0].device:
            complaint = f"expected device {outputs[0].device}, got {value.device}"
            raise ValueError(f"[{operator.name}] {name}: {complaint}")
    return outputs


def _run(operator: Operator, arguments: dict[str, Any]) -> list[torch.Tensor]:
    for name in operator.dense:
        arguments[name] = arguments[name].contiguous()
    for name in operator.dense_rows:
        tensor = arguments[name]
        if tensor is None or tensor.is_contiguous():
            continue
        if tensor.stride(-1) != 1:
            arguments[name] = tensor.contiguous()
        elif operator.merges_leading_axes and tensor.ndim > 3:
            # This copies only if the leading axes do not merge.
            arguments[name] = tensor.flatten(0, -3).view(tensor.shape)
    outputs = _empty_outputs(operator, arguments)
    values = operator.values(arguments, outputs)
    size = _native.workspace_size(operator.name, *values) if values[0].is_cuda else 0
    workspace = values[0].new_empty(size, dtype=torch.uint8) if size else None
    _native.run(operator.name, workspace, *values)
    return list(outputs.values())


FRONTEND = TorchFrontend()
