"""Runs an operator on real tensors."""

from typing import Any

import torch

from merganser import _native
from merganser.ops.spec import Arguments, Operator

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def empty(output: Any, beside: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with the shape and dtype of `output`."""
    dtype = output.dtype
    return beside.new_empty(
        output.shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype
    )


def workspace_for(operator: str, first: torch.Tensor, *rest: Any) -> torch.Tensor | None:
    wanted = first.is_cuda and operator in _native.WITH_WORKSPACE
    size = _native.workspace_size(operator, first, *rest) if wanted else 0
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


def _arranged(operator: Operator, arguments: Arguments) -> dict[str, Any]:
    """With copies of the inputs whose strides the kernels cannot take at full speed."""
    operands = dict(arguments)
    for name in operator.dense:
        if operands[name] is not None:
            operands[name] = operands[name].contiguous()
    for name in operator.aligned_rows:
        if operands[name].is_cuda and not _has_aligned_rows(operands[name]):
            operands[name] = operands[name].clone(memory_format=torch.contiguous_format)
    for name in operator.dense_rows:
        tensor = operands[name]
        if tensor is None or tensor.is_contiguous():
            continue
        if tensor.stride(-1) != 1:
            operands[name] = tensor.contiguous()
        elif operator.merges_leading_axes and tensor.ndim > 3:
            # This copies only if the leading axes do not merge.
            operands[name] = tensor.flatten(0, -3).view(tensor.shape)
    return operands


def launch(operator: Operator, arguments: Arguments) -> list[torch.Tensor]:
    """The outputs, given arguments that have been checked."""
    operands = _arranged(operator, arguments)
    first = operands[operator.fields[0].name]
    outputs = {name: empty(output, first) for name, output in operator.outputs(operands).items()}
    values = operator.values(operands, outputs)
    _native.run(operator.name, workspace_for(operator.name, *values), *values)
    for name in operator.updated:
        if operands[name].data_ptr() != arguments[name].data_ptr():
            arguments[name].detach().copy_(operands[name])
        torch.autograd.graph.increment_version(arguments[name])
    return list(outputs.values())
