"""Tokamax's `ragged_dot` on quantised operands, against NumPy in float64."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import merganser.jax as mg
from cases.quantized import QUANTIZED_GEMM as RECORD  # noqa: F401
from merganser.compat import tokamax

G, M, K, N = 2, 8, 256, 8
SIZES = np.array([3, 4], "int32")


class QArray(NamedTuple):
    qvalue: Any
    scale: Any
    zero_point: Any = None
    qtype = None


class AsQArray(NamedTuple):
    value: Any

    def as_qarray(self):
        scale = abs(self.value).max(1, keepdims=True) / 127
        return QArray((self.value / scale).round().astype("int8"), scale)


def random(shape, dtype=None, tile=None, has_zeros=False, of_scales="bfloat16"):
    """An operand, and what it stands for."""
    generator = np.random.default_rng(len(shape))
    if dtype is None:
        x = generator.normal(size=shape).astype(jnp.bfloat16)
        return x, x.astype(float)
    tiles = np.floor_divide(shape, tile)
    codes, zeros = (
        generator.integers(-8, 8, x).astype(float).astype(dtype) for x in (shape, tiles)
    )
    scales = generator.integers(4, 16, tiles) / 256
    values = codes.astype(float) - has_zeros * np.kron(zeros.astype(float), np.ones(tile))
    array = QArray(codes, scales.astype(of_scales), zeros if has_zeros else None)
    return array, values * np.kron(scales, np.ones(tile))


def product(lhs, rhs):
    return np.concatenate([lhs[:3] @ rhs[0], lhs[3:7] @ rhs[1], np.zeros((1, rhs.shape[2]))])


def run(function, *operands, device="cpu"):
    return jax.jit(function)(*jax.device_put(operands, jax.devices(device)[0]))


def assert_close(got, wanted, tolerance=2**-8):
    assert np.linalg.norm(np.asarray(got, float) - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind",
    [
        ("int4", (1, 64, 1), True),
        ("int4", (1, 256, 4)),
        ("int8", (2, 128, 1)),
        ("float8_e4m3fn", (1, 256, 8)),
        ("float4_e2m1fn", (1, 32, 1)),
    ],
    ids=str,
)
def test_a_weight_is_packed(kind, device):
    (lhs, x), (rhs, weight) = random((M, K)), random((G, K, N), *kind)
    dot = partial(tokamax.ragged_dot, group_sizes=SIZES)
    assert "quantized_gemm" in str(jax.make_jaxpr(dot)(lhs, rhs))
    out = run(dot, lhs, rhs, device=device)
    assert out.dtype == "bfloat16"
    assert_close(out, product(x, weight))


@pytest.mark.parametrize("kind", [("int4", (1, 16, 1)), ("int8", (1, 64, 1), True)], ids=str)
def test_a_weight_that_no_format_holds_is_dequantised_with_a_warning(kind):
    (lhs, x), (rhs, weight) = random((M, K)), random((G, K, N), *kind)
    with pytest.warns(UserWarning, match="rhs: it is dequantised to bfloat16"):
        assert_close(run(tokamax.ragged_dot, lhs, rhs, SIZES), product(x, weight))


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        (("float8_e4m3fn", (1, 256)), None),
        (("int8", (4, 256)), jax.nn.relu),
        (("int4", (2, 16), True), None),
    ],
    ids=["by_row", "activated", "tiled"],
)
def test_activations_are_widened(kind, activation, device):
    (lhs, x), (rhs, weight) = random((M, K), *kind), random((G, K, N), "int4", (1, 128, 1))
    out = run(partial(tokamax.ragged_dot, activation=activation), lhs, rhs, SIZES, device=device)
    assert_close(out, product(x, weight).clip(0 if activation else None))


def test_a_rows_scale_is_exact_and_that_of_padding_is_not_read():
    (lhs, _), (rhs, weight) = random((M, K), "int8", (1, K)), random((G, K, N), "int8", (1, K, 1))
    scale = np.linspace(0.1, 0.7, M, dtype="float32")[:, None]
    wanted = product(lhs.qvalue * scale.astype(float), weight)
    scale[-1] = np.nan
    out = run(tokamax.ragged_dot, lhs._replace(scale=scale), rhs, SIZES)
    assert out.dtype == "float32"
    assert_close(out, wanted, 1e-6)


def test_the_other_two_forms():
    def general(contracted, groups, lhs, rhs):
        numbers = jax.lax.RaggedDotDimensionNumbers((contracted, ([], [])), [0], groups)
        return run(lambda *x: tokamax.ragged_dot_general(*x, SIZES, numbers), lhs, rhs)

    (lhs, x), (rhs, weight) = random((M, K), "int8", (1, 64)), random((G, N, K), "int4", (1, 1, 32))
    assert_close(general(([1], [2]), [0], lhs, rhs), product(x, weight.swapaxes(1, 2)))
    rhs, y = random((M, N), "int8", (M, 1))
    wanted = np.stack([x[:3].T @ y[:3], x[3:7].T @ y[3:7]])
    assert_close(general(([0], [0]), [], lhs, rhs), wanted)


def test_gradients_and_a_weight_that_is_packed_once():
    (lhs, x), (rhs, weight) = random((M, K)), random((G, K, N), "int8", (1, K, 1))
    packed = mg.pack_weight(*(part.swapaxes(1, 2) for part in rhs[:2]), format="int8")

    def loss(lhs, rhs, wrap=lambda x: x):
        return tokamax.ragged_dot(wrap(lhs), rhs, SIZES).astype("float32").sum()

    for each in (rhs, packed):
        assert_close(
            run(jax.grad(loss), lhs, each), product(np.ones((M, N)), weight.swapaxes(1, 2))
        )
    assert_close(run(tokamax.ragged_dot, AsQArray(lhs), packed, SIZES), product(x, weight), 2**-6)
    with pytest.raises(NotImplementedError, match="an AsQArray has no gradient"):
        run(jax.grad(partial(loss, wrap=AsQArray)), lhs, rhs)


def test_names_the_mistake():
    lhs, rhs = random((M, K))[0], random((G, K, N), "int8", (1, 64, 1))[0]
    with pytest.raises(ValueError, match=r"^rhs: expected a scale .* got \[2, 3, 8\]"):
        tokamax.ragged_dot(lhs, rhs._replace(scale=rhs.scale[:, :3]), SIZES)
    with pytest.raises(NotImplementedError, match=r"^rhs: nf4"):
        tokamax.ragged_dot(lhs, type("Nf4", (QArray,), {"qtype": "nf4"})(*rhs), SIZES)
    with pytest.raises(NotImplementedError, match=r"^lhs: only arrays"):
        tokamax.ragged_dot([[1.0]], rhs, SIZES)
