"""A record for each operator. The wheel holds this package for `merganser selftest`, so it may
import nothing but PyTorch and Merganser."""

import importlib
import pkgutil
from functools import cache

import torch

import merganser.torch
from cases.record import assert_close, gradients_of, relative_error

# A module of this package adds operators to every suite by having a list of this name.
RECORDS = [
    record
    for module in pkgutil.iter_modules(__path__)
    for record in getattr(importlib.import_module(f"{__name__}.{module.name}"), "RECORDS", ())
]
# The others are reached through differentiation, or through an option.
PUBLIC = [
    record for record in RECORDS if record.of_arrays and record.name in merganser.torch.__all__
]


@cache
def _expected(reference, sample):
    return reference(**sample.make())


def expected(record, sample):
    return _expected(record.reference, sample)


def public_results(record, sample):
    """Without what a forward pass returns only for its backward pass."""
    return expected(record, sample)[: record.results]


def differentiable(record, arguments):
    floating = [
        name for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()
    ]
    return [name for name in floating if name not in record.constants]


def assert_right_gradients(record, sample, upstream, gradients):
    """Those of the floating inputs, against the float64 reference."""
    arguments = sample.make()

    def differentiate(function, convert):
        leaves = {
            name: convert(arguments[name]).requires_grad_()
            for name in differentiable(record, arguments)
        }
        outputs = function(**arguments | leaves)[: len(upstream)]
        return gradients_of(outputs, list(leaves.values()), upstream)

    wanted = differentiate(record.reference, torch.Tensor.double)
    errors = [
        sample.tolerance,
        *(torch.finfo(arguments[name].dtype).eps / 2 for name in differentiable(record, arguments)),
    ]
    if record.plain:
        errors += map(relative_error, differentiate(record.plain, torch.clone), wanted)
    assert_close(
        gradients, wanted, record.tolerances(2 * max(errors), differentiable(record, arguments))
    )


def as_tuple(outputs):
    if outputs is None:
        return ()
    return outputs if isinstance(outputs, tuple | list) else (outputs,)


def public_function(frontend, record):
    """The operator's function, with its results always in a tuple. In PyTorch it updates copies
    of its inputs and returns them last, as in JAX."""
    function = getattr(frontend, record.name)
    updated = record.operator.updated if frontend is merganser.torch else ()

    def call(**arguments):
        copies = {name: arguments[name].clone() for name in updated}
        return (*as_tuple(function(**arguments | copies)), *copies.values())

    return call
