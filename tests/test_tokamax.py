"""The adapter for Tokamax, against the same maths in JAX's float32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cases.gemm import GEMM as RECORD  # noqa: F401
from merganser.compat import tokamax


def normal(device, dtype, *shapes):
    random = np.random.default_rng(0)
    place = jax.devices(device)[0]
    return [jax.device_put(random.normal(size=s).astype(dtype), place) for s in shapes]


def assert_same_function(ours, plain, arrays, tolerance):
    """In value and in gradients."""

    def results(function, *arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(
            jnp.cos(jnp.arange(out.size) / 1).reshape(out.shape).astype(out.dtype)
        )

    exact = jax.jit(partial(results, plain))(*(x.astype("float32") for x in arrays))
    for got, wanted in zip(jax.jit(partial(results, ours))(*arrays), exact, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, arrays[0].dtype)
        got, wanted = np.asarray(got, "float32"), np.asarray(wanted)
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "activation",
    [
        None,
        jax.nn.swish,
        jax.nn.gelu,
        partial(jax.nn.gelu, approximate=False),
        jax.nn.relu,
        jax.nn.sigmoid,
        jax.nn.tanh,
    ],
)
def test_gated_linear_unit(activation, device):
    def plain(x, weights):
        gate, up = jnp.einsum("bmk,kjn->jbmn", x, weights, precision="highest")
        return (activation(gate) if activation else gate) * up

    # Only float32 tells the two forms of GELU apart.
    dtype, tolerance = (jnp.float32, 1e-5) if device == "cpu" else (jnp.float16, 2**-10)
    arrays = normal(device, dtype, (2, 5, 8), (8, 2, 24))
    assert_same_function(
        partial(tokamax.gated_linear_unit, activation=activation), plain, arrays, tolerance
    )


def test_gated_linear_unit_warns_of_an_activation_that_it_cannot_fuse(device):
    def plain(x, weights):
        gate, up = jnp.einsum("mk,kjn->jmn", x, weights, precision="highest")
        return jax.nn.mish(gate) * up

    ours = partial(tokamax.gated_linear_unit, activation=jax.nn.mish)
    with pytest.warns(UserWarning, match="^activation: .* runs after the product"):
        assert_same_function(ours, plain, normal(device, jnp.float16, (5, 8), (8, 2, 24)), 2**-10)


def test_gated_linear_unit_takes_a_pair_of_weights(device):
    x, weights = normal(device, jnp.bfloat16, (5, 8), (8, 2, 24))
    unit = partial(tokamax.gated_linear_unit, x, activation=jax.nn.silu)
    apart = unit((weights[:, 0], weights[:, 1]), precision="BF16_BF16_F32", implementation="triton")
    assert (apart == unit(weights, precision=jax.lax.Precision.HIGHEST)).all()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"precision": jax.lax.DotAlgorithmPreset.F16_F16_F16}, NotImplementedError),
        ({"implementation": "cublas"}, ValueError),
        ({"implementation": ()}, ValueError),
        ({"weights": np.ones((8, 3, 4), "float16")}, ValueError),
    ],
)
def test_gated_linear_unit_names_what_it_refuses(options, error):
    x, weights = normal("cpu", jnp.float16, (5, 8), (8, 2, 24))
    with pytest.raises(error, match=f"^{next(iter(options))}: "):
        tokamax.gated_linear_unit(x, **{"weights": weights} | options)


@pytest.mark.parametrize(("axis", "subtract_mean"), [(-1, True), (1, False), (0, True)])
def test_layer_norm(axis, subtract_mean, device):
    shape = (6, 7, 16)
    along = partial(jnp.expand_dims, axis=[i for i in range(3) if i != axis % 3])

    def plain(x, scale, offset):
        x = x - x.mean(axis, keepdims=True) * subtract_mean
        x = x * jax.lax.rsqrt((x**2).mean(axis, keepdims=True) + 0.1)
        return x * along(scale + 1) + along(offset)

    ours = partial(
        tokamax.layer_norm, axis=axis, epsilon=0.1, scale_offset=1, subtract_mean=subtract_mean
    )
    assert_same_function(
        ours, plain, normal(device, jnp.float32, shape, shape[axis], shape[axis]), 1e-5
    )


def test_layer_norm_has_no_scale_to_offset():
    [x] = normal("cpu", jnp.float32, (3, 16))
    out = tokamax.layer_norm(lambda: x, None, None, scale_offset=1)
    np.testing.assert_allclose(out, jax.nn.standardize(x, epsilon=1e-6), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"reduction": "mean"}, {"reduction": "none"}])
def test_linear_softmax_cross_entropy_loss(options, device):
    labels = np.arange(21, dtype="int32") * 3

    def plain(x, weights):
        log_probabilities = jax.nn.log_softmax(jnp.dot(x, weights, precision="highest"))
        reduce = {"sum": jnp.sum, "mean": jnp.mean, "none": jnp.asarray}
        return reduce[options.get("reduction", "sum")](-log_probabilities[np.arange(21), labels])

    def ours(x, weights):
        loss = tokamax.linear_softmax_cross_entropy_loss(
            x, labels, weights, implementation="chunked_xla", **options
        )
        assert loss.dtype == jnp.float32
        return loss.astype(x.dtype)

    assert_same_function(ours, plain, normal(device, jnp.float16, (21, 8), (8, 72)), 2**-10)


def test_the_loss_ignores_no_label():
    x, weights = normal("cpu", jnp.float32, (2, 8), (8, 72))
    labels = np.array([3, -100], "int32")
    losses = tokamax.linear_softmax_cross_entropy_loss(x, labels, weights, reduction="none")
    assert jnp.isnan(losses).tolist() == [False, True]


def test_ragged_gather(device):
    indices = np.arange(20, dtype="int32") * 5 % 14 - 7
    start, end = np.array([3], "int32"), np.array([17], "int32")
    assert_same_function(
        lambda x: tokamax.ragged_gather(x, indices, start, end, implementation="mosaic"),
        lambda x: jnp.pad(x[indices[3:17]], ((3, 3), (0, 0))),
        normal(device, jnp.float32, (7, 16)),
        1e-6,
    )
    with pytest.raises(ValueError, match=r"start: expected shape \(1,\)"):
        tokamax.ragged_gather(np.ones((7, 16), "float32"), indices, indices, end)


def test_ragged_gather_reduce(device):
    indices, valid = np.arange(20, dtype="int32") * 5 % 14 - 7, np.arange(20) % 3 > 0
    arrays = normal(device, jnp.float32, (7, 16), (20,))
    assert_same_function(
        lambda x, weights: tokamax.ragged_gather_reduce(x, indices, weights, valid, 4),
        lambda x, weights: (x[indices] * (weights * valid)[:, None]).reshape(5, 4, 16).sum(1),
        arrays,
        1e-6,
    )
    with pytest.raises(ValueError, match="reduce_group_size: expected a positive divisor"):
        tokamax.ragged_gather_reduce(arrays[0], indices, arrays[1], valid, 3)
