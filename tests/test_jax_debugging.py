"""`jax_debug_nans` and `jax_debug_infs`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import merganser.jax as mg

each_transformation = pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: f, id="eager"),
        pytest.param(jax.jit, id="jit"),
        pytest.param(lambda f: lambda x: jax.vmap(f)(np.stack([x, x])), id="vmap"),
        pytest.param(jax.value_and_grad, id="grad"),
        pytest.param(lambda f: jax.jit(jax.value_and_grad(f)), id="jit_of_grad"),
    ],
)


@each_transformation
@pytest.mark.parametrize(("flag", "value"), [(jax.debug_nans, "nan"), (jax.debug_infs, "inf")])
def test_a_bad_result_raises(transform, flag, value):
    x, weight = np.ones((2, 8), "float32"), np.ones((4, 8), "float32")
    weight[1, 2] = float(value)
    with flag(True), pytest.raises(FloatingPointError, match=rf"invalid value \({value}\)"):
        transform(lambda x: mg.linear(x, weight).sum())(x)


@each_transformation
def test_what_only_the_backward_pass_keeps_raises_nothing(transform):
    """The ignored row has no finite log-sum-exp, and neither has a query that sees no key."""
    target, keys = np.array([3, -100], "int32"), np.ones((1, 1, 1, 8), "float32")

    def loss(x):
        logits = mg.attention(x.reshape(1, 2, 1, 8), keys, keys, causal=True).reshape(2, 8)
        return mg.cross_entropy(logits, target)

    x = np.ones((2, 8), "float32")
    wanted = transform(loss)(x)
    with jax.debug_nans(True), jax.debug_infs(True):
        np.testing.assert_array_equal(
            *(jax.tree.leaves(y)[0] for y in (transform(loss)(x), wanted))
        )


def test_an_ignored_row_may_hold_anything():
    logits = jnp.ones((2, 8)).at[1].set(jnp.nan)
    with jax.debug_nans(True):
        loss = mg.cross_entropy(logits, np.array([3, -100], "int32"))
    assert loss == pytest.approx(np.log(8))
