"""Tokamax's ragged_dot and ragged_dot_general, on the grouped products."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cases import moe
from cases.rowwise import FP32, normal
from merganser.compat import tokamax
from test_tokamax import assert_same_function
from test_tokamax import normal as normal_arrays

RECORD = moe.MOE


def gated(function):
    return lambda z: function(z[:, :12]) * z[:, 12:]


@pytest.mark.parametrize(
    ("options", "finish"),
    [
        ({"preferred_element_type": "float32", "implementation": "mosaic"}, lambda z: z),
        ({"activation": jax.nn.relu}, jax.nn.relu),
        ({"fuse_gateup_activation": "silu"}, gated(jax.nn.silu)),
        ({"fuse_gateup_activation": "gelu"}, gated(jax.nn.gelu)),
    ],
)
def test_tokamaxs_ragged_dot(options, finish):
    with jax.default_device(jax.devices("cpu")[0]):
        sizes = jnp.array([7, 0, 12, 1])
        assert_same_function(
            partial(tokamax.ragged_dot, group_sizes=sizes, **options),
            lambda lhs, rhs: finish(jax.lax.ragged_dot(lhs, rhs, sizes)),
            [jnp.asarray(normal(shape, FP32, 0).numpy()) for shape in ((24, 16), (4, 16, 24))],
            2e-6,
        )


def test_tokamaxs_ragged_dot_takes_any_activation_and_wrapped_unsigned_sizes():
    sizes = np.array([7, 0, 12, 1], "uint32")
    ours = partial(tokamax.ragged_dot, group_sizes=SimpleNamespace(value=sizes), activation=jnp.cos)
    operands = [x / 2 for x in normal_arrays("cpu", jnp.float32, (24, 16), (4, 16, 24))]
    with pytest.warns(UserWarning, match="^activation: .* runs after the product"):
        assert_same_function(
            ours, lambda *x: jnp.cos(jax.lax.ragged_dot(*x, sizes)), operands, 2e-6
        )


def dimension_numbers(lhs_axis, rhs_axis, ragged, grouped):
    axes = ([lhs_axis], [rhs_axis]), ([], [])
    return jax.lax.RaggedDotDimensionNumbers(axes, [ragged], grouped)


@pytest.mark.parametrize(
    ("numbers", "shape", "formula"),
    [
        ((1, 1, 0, [0]), (4, 16, 8), "mg,mk,gkn->mn"),
        ((1, 2, 0, [0]), (4, 8, 16), "mg,mk,gnk->mn"),
        ((0, 0, 0, []), (24, 8), "mg,mk,mn->gkn"),
    ],
)
def test_tokamaxs_ragged_dot_general(numbers, shape, formula):
    """JAX's own cannot differentiate the last form, so an einsum stands in for it."""
    with jax.default_device(jax.devices("cpu")[0]):
        rest = jnp.array([7, 0, 12, 1]), dimension_numbers(*numbers)
        lhs, rhs = (jnp.asarray(normal(each, FP32, 0).numpy()) for each in ((24, 16), shape))
        membership = jax.nn.one_hot(jnp.repeat(jnp.arange(5), jnp.array([7, 0, 12, 1, 4])), 4)
        plain = partial(jnp.einsum, formula, membership)
        assert jnp.allclose(plain(lhs, rhs), jax.lax.ragged_dot_general(lhs, rhs, *rest), atol=1e-5)
        assert_same_function(
            lambda lhs, rhs: tokamax.ragged_dot_general(lhs, rhs, *rest), plain, [lhs, rhs], 2e-6
        )
        narrow = tokamax.ragged_dot_general(lhs, rhs, *rest, preferred_element_type=jnp.bfloat16)
    assert narrow.dtype == jnp.bfloat16


def test_tokamaxs_ragged_dot_general_names_what_it_lacks():
    call = partial(tokamax.ragged_dot_general, jnp.ones((8, 8)), jnp.ones((8, 8)), jnp.array([8]))
    with pytest.raises(NotImplementedError, match=r"^ragged_dot_dimension_numbers: only"):
        call(dimension_numbers(1, 0, 1, []))
    with pytest.raises(NotImplementedError, match=r"^activation: only None"):
        call(dimension_numbers(0, 0, 0, []), activation=jax.nn.relu)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("group_offset", [1]),
        ("fuse_gateup_activation", "swigluoai"),
    ],
)
def test_tokamaxs_ragged_dot_names_what_it_lacks(name, value):
    with pytest.raises(NotImplementedError, match=f"^{name}: only"):
        tokamax.ragged_dot(jnp.ones((2, 8)), jnp.ones((1, 8, 8)), jnp.array([2]), **{name: value})
