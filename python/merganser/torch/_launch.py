"""Runs an operator on real tensors."""

from itertools import pairwise
from math import prod
from typing import Any

import torch

from merganser import _native
from merganser.ops.spec import Arguments, Operator, Output
from merganser.torch._limits import LARGE, Deferred, described, select

_DTYPES = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}


def empty(output: Any, beside: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with the shape and dtype of `output`."""
    return beside.new_empty(output.shape, dtype=_DTYPES.get(output.dtype, output.dtype))


def workspace_for(operator: str, first: torch.Tensor, *rest: Any) -> torch.Tensor | None:
    wanted = first.is_cuda and operator in _native.WITH_WORKSPACE
    size = _native.workspace_size(operator, first, *rest) if wanted else 0
    if size > LARGE:
        select(operator, first.device, first, *rest)
    return first.new_empty(size, dtype=torch.uint8) if size else None


def with_updated(
    operator: Operator, arguments: Arguments, outputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    return outputs + [arguments[name].detach() for name in operator.updated]


def _has_aligned_rows(tensor: torch.Tensor) -> bool:
    *strides, last = tensor.stride() or (1,)
    starts = tensor.data_ptr()
    for stride in strides:
        starts |= stride * tensor.itemsize
    return last == 1 and starts % 16 == 0


def _leading_axes_merge(tensor: torch.Tensor) -> bool:
    """All but the last two."""
    axes = [axis for axis in zip(tensor.shape[:-2], tensor.stride(), strict=False) if axis[0] != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))


def _to_copy(operator: Operator, arguments: Arguments) -> list[str]:
    """The inputs whose strides the kernels cannot take at full speed."""
    names = []
    for name in operator.dense:
        if arguments[name] is not None and not arguments[name].is_contiguous():
            names.append(name)
    for name in operator.aligned_rows:
        x = arguments[name]
        if x is not None and x.is_cuda and not _has_aligned_rows(x):
            names.append(name)
    for name in operator.dense_rows:
        x = arguments[name]
        if x is None or x.is_contiguous():
            continue
        merges = operator.merges_leading_axes and x.ndim > 3
        if x.stride(-1) != 1 or (merges and not _leading_axes_merge(x)):
            names.append(name)
    return names


def check(operator: Operator, arguments: Arguments) -> None:
    """Raises what `launch` would, and allocates nothing. Some inputs may be `Deferred`."""
    absent = {name: None for name, x in arguments.items() if isinstance(x, Deferred)}
    unmade = [*absent, *_to_copy(operator, {**arguments, **absent})]
    inputs = {**arguments, **{name: described(arguments[name]) for name in unmade}}
    outputs = {name: described(x) for name, x in operator.outputs(arguments).items()}
    device = arguments[operator.fields[0].name].device
    select(operator.name, device, *operator.values(inputs, outputs))


def launch(operator: Operator, arguments: Arguments) -> list[torch.Tensor]:
    """The outputs, given arguments that have been checked."""
    operands, outputs = dict(arguments), operator.outputs(arguments)
    copied = _to_copy(operator, arguments)
    x: Any
    for x in (*outputs.values(), *map(operands.get, copied)) if copied else outputs.values():
        if (prod(x.shape) if type(x) is Output else x.numel()) > LARGE:
            check(operator, arguments)
            break
    for name in copied:
        operands[name] = operands[name].clone(memory_format=torch.contiguous_format)
    first = operands[operator.fields[0].name]
    made: dict[str, torch.Tensor] = {}
    for name, x in outputs.items():
        is_model = type(x) is not Output and x.is_contiguous()
        made[name] = torch.empty_like(x) if is_model else empty(x, first)
    values = operator.values(operands, made)
    _native.run(operator.name, workspace_for(operator.name, *values), *values)
    for name in operator.updated:
        if operands[name].data_ptr() != arguments[name].data_ptr():
            arguments[name].detach().copy_(operands[name])
        torch.autograd.graph.increment_version(arguments[name])
    return list(made.values())
