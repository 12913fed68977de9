"""Runs one call on a variant through PyTorch, or on the lowering to XLA through JAX."""

from functools import partial

import jax
import pytest
import torch

import merganser.jax
import merganser.torch
from cases import as_tuple
from cases.direct import device_of
from cases.record import moved
from harness import variants
from in_jax import split, to_torch

_quickly = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def implementations(record):
    """Parameters for the lowering, and for each variant that has every epilogue."""
    return ["xla", *(each for each in variants(record) if each.values != ("sm100",))]


def run(name, implementation, arguments, leaves=(), upstream=None):
    """The results and then the leaves' gradients, in float32 on the CPU. The first result's
    gradient is `upstream`, or ones."""
    if implementation == "xla":
        return _in_jax(name, arguments, leaves, upstream)
    given = moved(arguments, device_of(implementation))
    given |= {leaf: given[leaf].detach().requires_grad_() for leaf in leaves}
    try:
        results = as_tuple(getattr(merganser.torch, name)(**given, implementation=implementation))
    except NotImplementedError as refusal:
        if "compute capability" not in str(refusal):
            raise
        pytest.skip(str(refusal))
    if leaves:
        out = results[0]
        gradient = torch.ones_like(out) if upstream is None else upstream.to(out)
        results = *results, *torch.autograd.grad(out, [given[leaf] for leaf in leaves], gradient)
    return [x.detach().float().cpu() for x in results]


def _in_jax(name, arguments, leaves, upstream):
    arrays, options = split(arguments, "cpu")
    function = partial(getattr(merganser.jax, name), **options, implementation="xla")

    def step(arrays):
        if not leaves:
            return as_tuple(function(**arrays))
        out, pull_back = jax.vjp(
            lambda given: function(**arrays | given), {leaf: arrays[leaf] for leaf in leaves}
        )
        gradient = 1 if upstream is None else upstream.float().numpy()
        [gradients] = pull_back(jax.numpy.full_like(out, gradient))
        return out, *(gradients[leaf] for leaf in leaves)

    return to_torch(_quickly(step)(arrays))
