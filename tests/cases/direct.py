"""Runs one variant directly on the library, with everything around its outputs poisoned."""

import inspect
import re
from functools import partial

import torch
import tvm_ffi

import merganser.torch as mg
from cases.record import moved
from merganser import _native

GUARD_BYTES = 4096
POISON = 0xFF  # a NaN in every floating type


def device_of(variant):
    return "cpu" if variant == "cpu" else "cuda"


def with_defaults(record, arguments):
    """A backward operator has the defaults of its forward one."""
    public = re.sub("(_(backward|in_place|into|scaled|quantized))+$", "", record.name)
    signature = inspect.signature(getattr(mg, public, lambda: None))
    defaults = {
        name: p.default for name, p in signature.parameters.items() if p.default is not p.empty
    }
    given = record.lowered(defaults | arguments)
    return {p.name: given.get(p.name) for p in record.operator.parameters}


def may_refuse_anything(record, variant):
    """A variant that runs only by name has yet to meet its card, so no sample is held to it."""
    return f"{record.name}.{variant}" in _native.OPT_IN


def call_on(record, sample, variant):
    """None if the variant refuses the sample. It must refuse those that name it, and no others."""
    named = variant in sample.refused_by
    try:
        call = Call(record, variant, sample.make())
    except NotImplementedError:
        if named or may_refuse_anything(record, variant):
            return None
        raise
    assert not named, "it took a sample that is outside its limits"
    return call


def empty(output, allocate):
    """Calls `allocate` with the shape and the dtype of an operator's output."""
    return allocate(output.shape, dtype=getattr(torch, output.dtype))


class Guarded:
    """Memory between two guard bands."""

    def __init__(self, shape, dtype, device):
        size = torch.Size(shape).numel() * dtype.itemsize
        self.bytes = torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=device)
        self.tensor = self.bytes[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def intact(self):
        return bool(
            (torch.cat([self.bytes[:GUARD_BYTES], self.bytes[-GUARD_BYTES:]]) == POISON).all()
        )


class Call:
    """Raises NotImplementedError if the variant refuses the arguments."""

    def __init__(self, record, variant, arguments):
        self.name = record.name
        self.device = device_of(variant)
        self.arguments = moved(
            with_defaults(record, arguments) | {"implementation": variant}, self.device
        )
        self.outputs_by_name = {}
        self.buffers = []
        for name, output in record.operator.outputs(self.arguments).items():
            self.buffers.append(empty(output, partial(Guarded, device=self.device)))
            self.outputs_by_name[name] = self.buffers[-1].tensor
        self.updated = [self.arguments[name] for name in record.operator.updated]
        self.before = [x.clone() for x in self.updated]
        self.outputs = [*self.outputs_by_name.values(), *self.updated]
        self.values = record.operator.values(self.arguments, self.outputs_by_name)
        index = torch.cuda.current_device() if self.device == "cuda" else 0
        _native.select(self.name, tvm_ffi.device(self.device, index), *self.values)
        size = _native.workspace_size(self.name, *self.values)
        self.buffers.append(Guarded((size,), torch.uint8, self.device))

    def launch(self):
        for tensor, before in zip(self.updated, self.before, strict=True):
            tensor.copy_(before)
        _native.run(self.name, self.buffers[-1].tensor, *self.values)

    def run(self, launch=None):
        """Copies of the outputs."""
        for buffer in self.buffers:
            buffer.bytes.fill_(POISON)
        (launch or self.launch)()
        assert all(buffer.intact() for buffer in self.buffers), "wrote outside its memory"
        return [output.clone() for output in self.outputs]

    def capture(self):
        self.launch()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.launch()
        return graph
