"""Runs an operator on real tensors.

A small kernel's launch costs the host a few microseconds, and working out a call would add several
times as many. So that is done once, in a plan, for all calls with the same layouts and options.

The outputs are PyTorch's own. One that the library allocated, through DLPack, would have storage
that cannot be resized and that `record_stream` ignores.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import torch
import tvm_ffi
from torch import empty_like

from merganser import _native
from merganser.ops.shapes import Output, described
from merganser.ops.spec import Arguments, Frontend, Operator
from merganser.torch._limits import LARGE, PLAIN_TENSORS, Deferred, axes_merge

Tensors = Sequence[Any]
"""A call's, in the order of `Operator.tensor_names`, with None for one that is absent."""

_MOST_PLANS = 4096  # for each operator


def _must_copy(operator: Operator, name: str, arguments: Arguments) -> bool:
    """Whether the kernels cannot take its layout at full speed."""
    x = arguments[name]
    if isinstance(x, Deferred):
        return True
    is_invariant = name in operator.invariant_rows and arguments["batch_invariant"]
    needs_alignment = (is_invariant or name in operator.aligned_rows) and x.is_cuda
    if needs_alignment and x.data_ptr() % 16:
        return True
    if x.is_contiguous():
        return False
    *strides, last = x.stride()
    if needs_alignment and (last != 1 or any(stride * x.itemsize % 16 for stride in strides)):
        return True
    if name in operator.dense_rows:
        return last != 1 or (operator.merges_leading_axes and not axes_merge(x, -2))
    return name in operator.dense


def _allocation(output: Output, tensors: Tensors) -> Any:
    """The place of an input that is just like it, since `empty_like` is quickest, or a function."""
    shape, dtype = output.shape, getattr(torch, output.dtype)
    for place, x in enumerate(tensors if shape[-1:] != (1,) else ()):  # That axis has any stride.
        if type(x) in PLAIN_TENSORS and (x.shape, x.dtype) == (shape, dtype) and x.is_contiguous():
            return place
    return partial(torch.empty, shape, dtype=dtype, device=tensors[0].device)


class Plan:
    """Made from a call's checked arguments, of whose tensors it keeps none. Making one raises what
    running it would, if that takes much memory. Some inputs may then be `Deferred`."""

    def __init__(self, operator: Operator, arguments: Arguments) -> None:
        tensors = [arguments[name] for name in operator.tensor_names]
        given = [
            (i, name) for i, name in enumerate(operator.tensor_names) if tensors[i] is not None
        ]
        outputs = operator.outputs(arguments)
        self.options = {name: arguments[name] for name in operator.option_names}
        self.steps: dict[tuple[bool, ...], Any] = {}
        """What autograd makes of such a call, by the tensors that require a gradient."""

        self._device = device = tensors[0].device
        self._copied = [i for i, name in given if _must_copy(operator, name, arguments)]
        self._updated = [i for i, name in given if name in operator.updated]
        self._allocations = [_allocation(x, tensors) for x in outputs.values()]
        made = outputs | {operator.tensor_names[i]: tensors[i] for i in self._copied}
        unmade = {name: described(x) for name, x in made.items()}
        values = operator.values({**arguments, **unmade}, unmade)
        has_workspace = device.type == "cuda" and operator.name in _native.WITH_WORKSPACE
        self._workspace = _native.workspace_size(operator.name, *values) if has_workspace else 0
        if max([self._workspace, *(prod(filter(None, x.shape)) for x in made.values())]) > LARGE:
            _native.select(operator.name, tvm_ffi.device(device.type, device.index or 0), *values)
        fields = [field.name for field in operator.fields]
        later = [fields.index(name) for name in (*operator.tensor_names, *outputs)]
        self._launch = _native.bind(operator.name, later, *map(self.options.get, fields))

    def run(self, given: Tensors) -> list[torch.Tensor]:
        """The outputs, and then the updated inputs."""
        tensors = given
        if self._copied:
            tensors = list(given)
            for i in self._copied:
                tensors[i] = given[i].clone(memory_format=torch.contiguous_format)
        results = []
        for how in self._allocations:
            results.append(empty_like(given[how]) if type(how) is int else how())

        size = self._workspace
        workspace = torch.empty(size, dtype=torch.uint8, device=self._device) if size else None
        self._launch(workspace, *tensors, *results)
        for i in self._updated:
            results.append(given[i].detach())
            if i in self._copied:
                results[-1].copy_(tensors[i])
            torch.autograd.graph.increment_version(given[i])
        return results


def _getter(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """An `itemgetter` that gives a tuple for one key too."""
    return itemgetter(*keys) if len(keys) > 1 else lambda values: (values[keys[0]],)


class Planner:
    """Keeps an operator's plans."""

    def __init__(self, frontend: Frontend[torch.Tensor], operator: Operator) -> None:
        self._frontend, self._operator = frontend, operator
        self._plans: dict[tuple[Any, ...], Plan] = {}
        groups = operator.tensor_names, operator.option_names
        # These part a call's arguments, by name or in the order of the parameters.
        self.tensors_by_name, self.options_by_name = map(_getter, groups)
        self.tensors_in_order, self.options_in_order = (
            _getter([operator.names.index(name) for name in group]) for group in groups
        )

    def find(self, tensors: Tensors, options: Sequence[Any], types: Any = None) -> Plan | None:
        """None if a tensor has no memory, or an option no hash.

        Options that no schema has checked need their `types`: 2 == 2.0, but only one is an int."""
        try:
            key = _native.hash_layouts(*tensors), options, types
            return self._plans[key]
        except KeyError:
            pass
        except (BufferError, RuntimeError, TypeError):
            return None
        names = self._operator.tensor_names + self._operator.option_names
        arguments = dict(zip(names, (*tensors, *options), strict=True))
        plan = Plan(self._operator, self._operator.checked(self._frontend, arguments))
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan
