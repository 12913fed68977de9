"""Chooses a call's way to the library: through PyTorch's dispatcher only if something watches."""

import warnings
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from merganser.ops.spec import Arguments, Operator
from merganser.torch import _autograd, _library
from merganser.torch._launch import Launcher

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Eager:
    """What an operator's eager calls need."""

    def __init__(self, frontend: "TorchFrontend", operator: Operator) -> None:
        self.launcher = Launcher(operator)
        self.rule = _autograd.rule_for(frontend, operator)
        self.parameters = itemgetter(*operator.names)
        self.tensors_by_types: dict[tuple[type, ...], list[str]] = {}
        """For the argument types that need no checking or converting, which are the tensors."""


class TorchFrontend:
    array_types: tuple[type, ...] = (torch.Tensor,)
    returns_updated = False

    def __init__(self) -> None:
        self._eager: dict[str, _Eager] = {}

    def __reduce__(self) -> str:
        return "FRONTEND"

    def call(self, operator: Operator, /, **arguments: Any) -> Sequence[torch.Tensor]:
        if (
            is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or _is_torch_function_mode_enabled()
            or _are_functorch_transforms_active()
            or _is_tracing()
            or forward_ad._current_level >= 0
        ):
            return self._call_watched(operator, arguments)

        eager = self._eager[operator.name]
        types = tuple(map(type, eager.parameters(arguments)))
        tensors = eager.tensors_by_types.get(types)
        if tensors is None:
            given, arguments = arguments, operator.checked(self, arguments)
            tensors = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]
            if any(type(arguments[name]) not in _PLAIN_TENSORS for name in tensors):
                return self._call_watched(operator, arguments)
            if operator.passes_unchecked(given):
                eager.tensors_by_types[types] = tensors
        for name in operator.autocast:
            arguments[name] = _autocast(arguments[name])

        run: _autograd.Run = eager.launcher.run_arranged
        requires_grad = False
        for name in tensors:
            tensor = arguments[name]
            if tensor.is_meta or tensor.is_neg():
                return self._call_watched(operator, arguments)
            if not tensor.is_contiguous():
                run = eager.launcher.run
            if tensor.requires_grad:
                requires_grad = True
        if requires_grad and torch.is_grad_enabled():
            return _autograd.record(eager.rule, run, eager.parameters(arguments))
        outputs = run(arguments)
        return _autograd.with_updated(operator, arguments, outputs) if operator.updated else outputs

    def _call_watched(self, operator: Operator, given: Arguments) -> Sequence[torch.Tensor]:
        arguments = operator.checked(self, given)
        if forward_ad._current_level >= 0:
            _refuse_tangents(operator, arguments)
        for name in operator.autocast:
            arguments[name] = _autocast(arguments[name])
        if operator.updated and not _is_transformed():
            # The dispatcher differentiates only operators that write no input.
            rule, run = self._eager[operator.name].rule, partial(_library.dispatch, operator)
            return _autograd.record(rule, run, tuple(arguments.values()))
        dispatch = partial(_library.dispatch, operator)
        if operator.updated:
            outputs = _autograd.refusing_backward(operator, dispatch, arguments)
            return _autograd.with_updated(operator, arguments, outputs)
        return dispatch(arguments)

    def trains_in_place(self, operator: Operator, array: torch.Tensor) -> bool:
        if not (torch.is_grad_enabled() and getattr(array, "requires_grad", False)):
            return False
        return not (_is_transformed() and _warn_of_copy(operator.name))

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def reshape(self, array: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return array.reshape(shape)

    def register(self, operator: Operator) -> None:
        eager = self._eager[operator.name] = _Eager(self, operator)
        _library.define(operator, eager.launcher, eager.rule)


def _is_transformed() -> bool:
    return torch.compiler.is_compiling() or _are_functorch_transforms_active()


def _warn_of_copy(operator: str) -> bool:
    warnings.warn(
        f"[{operator}] inplace_backward: under torch.compile and torch.func, which manage memory "
        "themselves, the gradient is a tensor of its own",
        stacklevel=4,
    )
    return True


# As torch.compiler.assume_constant_result, which would import all of Dynamo: run it while tracing.
_warn_of_copy._dynamo_marked_constant = True  # type: ignore[attr-defined]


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


FRONTEND = TorchFrontend()
