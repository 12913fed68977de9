"""Runs an operator on real tensors. Every eager call passes here, so each step counts."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from merganser import _native
from merganser.ops.spec import Operator, Output


def empty(output: Any, beside: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor with the shape and dtype of `output`."""
    dtype = output.dtype
    return beside.new_empty(
        output.shape, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype
    )


class Launcher:
    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._first = operator.fields[0].name
        outputs = {field.name: None for field in operator.fields if field.role == "output"}
        self._defaults: dict[str, Any] = {"operator": operator.name, "workspace": None, **outputs}
        self._call = itemgetter("operator", "workspace", *(field.name for field in operator.fields))
        self._uses_workspace = operator.name in _native.WITH_WORKSPACE

    def run(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        """The outputs."""
        operands = self._arrange(arguments)
        outputs = self.run_arranged(operands, partial(empty, beside=operands[self._first]))
        for name in self._operator.updated:
            if operands[name].data_ptr() != arguments[name].data_ptr():
                arguments[name].detach().copy_(operands[name])
        return outputs

    def run_arranged(
        self,
        arguments: dict[str, Any],
        empty_like: Callable[[Any], torch.Tensor] = torch.empty_like,
    ) -> list[torch.Tensor]:
        """The same for contiguous inputs, whose outputs are quicker to allocate."""
        operands = arguments | self._defaults
        outputs = []
        for name, output in self._operator.outputs(arguments).items():
            operands[name] = tensor = (
                empty(output, arguments[self._first])
                if type(output) is Output
                else empty_like(output)
            )
            outputs.append(tensor)
        if self._uses_workspace and arguments[self._first].is_cuda:
            size = _native.workspace_size(self._operator.name, *self._call(operands)[2:])
            if size:
                operands["workspace"] = arguments[self._first].new_empty(size, dtype=torch.uint8)
        _native.run(*self._call(operands))
        for name in self._operator.updated:
            torch.autograd.graph.increment_version(arguments[name])
        return outputs

    def _arrange(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Copies the inputs whose strides the kernels cannot take at full speed."""
        operator, operands = self._operator, dict(arguments)
        for name in operator.dense:
            if operands[name] is not None:
                operands[name] = operands[name].contiguous()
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
