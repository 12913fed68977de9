"""The ways in which the records' samples can be shared by two devices."""

import pytest
import torch

from cases import PUBLIC
from harness import with_defaults
from merganser.ops.spec import Operator
from merganser.ops.splits import ways_to_split

SPLIT = [
    pytest.param(record, id=record.name)
    for record in PUBLIC
    if record.operator.splits is not Operator.splits
]


def _evened(arguments, axes):
    """With the last element of an odd axis left out."""
    return arguments | {
        name: arguments[name].narrow(axis, 0, arguments[name].shape[axis] // 2 * 2)
        for name, axis in axes.items()
    }


def shardings(record):
    """For each way to split the operator, the first sample's arguments that allow it, and the axis
    of each that it shards."""
    found = {}
    for sample in record.samples:
        if not (sample.small and sample.differentiable):
            continue
        arguments = sample.make()
        shapes = {name: x.shape for name, x in arguments.items() if torch.is_tensor(x)}
        call = with_defaults(record, arguments)
        class_weights = call.get("class_weight", call.get("weight"))
        if call.get("reduction") == "mean" and class_weights is None:
            call["reduction"] = "sum"  # as the public function makes it
        is_reshaped = any(getattr(call[x], "shape", None) != shapes[x] for x in shapes if x in call)
        if is_reshaped or not all(shape.numel() for shape in shapes.values()):
            continue
        for way in ways_to_split(record.operator, call):
            if min(way.sizes) == max(way.sizes) > 1 or not any(size % 2 for size in way.sizes):
                axes = {name: axis for name, axis in way.axes.items() if name in shapes}
                found.setdefault(frozenset(axes.items()), (_evened(arguments, axes), axes))
    # One that shards fewer of the same operands shows nothing more.
    return [case for key, case in found.items() if not any(key < other for other in found)]


def tolerance_for(arguments):
    """The parts of a sum are rounded before they are added."""
    dtypes = {x.dtype for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()}
    return 1e-5 if dtypes <= {torch.float32} else 0.01
