"""The dense products: exact results on small integers, and what the general suites do not try."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import merganser.jax
import merganser.torch as mg
from cases.gemm import (
    ACTIVATIONS,
    GATED_ONLY,
    activate,
    inputs,
    padded,
    reference,
    sums,
    through_activation,
)
from cases.gemm import GEMM as RECORD
from cases.layers import layer_inputs, layer_reference, mlp_inputs, mlp_reference
from cases.record import assert_close, assert_same_bits, moved
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from harness import device_of, variants
from merganser import _native
from merganser.ops import linear

# Those that have every epilogue. The general suites run what the other takes.
VARIANTS = [variant for variant in variants(RECORD) if variant.values != ("sm100",)]
GPU_VARIANTS = [variant for variant in VARIANTS if variant.marks]
TRANSPOSITIONS = list(product([False, True], repeat=2))
HOPPER_TILES = [
    *("128x256", "192x192"),
    *(f"128x{columns}" for columns in (224, 192, 176, 160, 144, 128, 112, 96, 80, 64)),
    *(f"64x{columns}" for columns in (256, 192, 128, 64, 32)),
]
HOPPER_CLUSTERS = ["", ":2x1x1", ":1x2x1", ":1x1x3", ":2x1x2", ":1x1x8"]


def available(variant):
    device = _native.devices()[0 if variant == "cpu" else 1]
    if refusal := device.refusals.get(f"gemm.{variant}"):
        pytest.skip(refusal)
    return variant


@pytest.fixture(params=VARIANTS)
def variant(request):
    return available(request.param)


def integers(shape, dtype, device, limit=3):
    """Sums of their products are exact in float32, in any order."""
    return torch.randint(-limit, limit + 1, shape, device=device).to(dtype)


def integer_operands(m, n, k, dtype, device, transposition, pad=True):
    """Their rows end in NaN. A transposed one has its rows contiguous, by its strides."""

    def operand(shape, transposed):
        stored = integers(shape[::-1] if transposed else shape, dtype, device)
        stored = padded(stored) if pad else stored
        return stored.T if transposed else stored

    torch.manual_seed(0)
    return operand((m, k), transposition[0]), operand((k, n), transposition[1])


def assert_exact(got, expected, case=None):
    assert got.shape == expected.shape
    wrong = (got != expected.to(got.dtype)).nonzero()
    assert not len(wrong), f"{case}: {len(wrong)} are wrong, from {wrong[0]} to {wrong[-1]}"


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_integers_are_exact(variant, dtype):
    device = device_of(variant)
    edges = [(1, 1, 1), (1, 264, 1031), (63, 65, 127), (128, 256, 64), (193, 257, 129)]
    many_tiles = [(2211, 2347, 333), (7, 4099, 4101)] if device == "cuda" else []
    for sizes, transposition in product(edges + many_tiles, TRANSPOSITIONS):
        a, b = integer_operands(*sizes, dtype, device, transposition)
        expected = sums(a, b)
        for out_dtype in (None, FP32):
            out = mg.gemm(a, b, out_dtype=out_dtype, implementation=variant)
            assert_exact(out, expected, (sizes, transposition, out_dtype))


def test_unaligned_integers_are_exact(device):
    for sizes, transposition in product([(131, 259, 77), (66, 130, 196)], TRANSPOSITIONS):
        a, b = integer_operands(*sizes, BF16, device, transposition, pad=False)
        assert_exact(mg.gemm(a, b), sums(a, b), (sizes, transposition))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", HOPPER_TILES)
def test_every_hopper_tiling_is_exact(tile):
    """Odd counts of tiles along M and N, more in all than SMs, and a depth that splits unevenly."""
    rows, columns = map(int, tile.split("x"))
    m, n, k = 13 * rows - 27, 11 * columns - 8, 11 * 64 - 19
    gemm = partial(mg.gemm, implementation=available("sm90"))
    for dtype, transposition in product([BF16, FP16], TRANSPOSITIONS):
        a, b = integer_operands(m, n, k, dtype, "cuda", transposition)
        bias, expected = integers((n,), dtype, "cuda"), sums(a, b)
        for cluster in HOPPER_CLUSTERS:
            case = (dtype, transposition, cluster)
            assert_exact(gemm(a, b, tiling=tile + cluster), expected, case)
            assert_exact(gemm(a, b, bias=bias, tiling=tile + cluster), expected + bias, case)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["concat", "interleaved"])
def test_hopper_clusters_gate_and_take_batches(layout):
    gemm = partial(mg.gemm, gate_layout=layout, out_dtype=FP32, implementation=available("sm90"))
    a = integers((2, 1, 300, 136), BF16, "cuda")
    weight = integers((3, 2 * 200, 136), BF16, "cuda")
    for b, tile in product([weight.mT, weight.mT.contiguous()], ["128x256", "64x128"]):
        expected = activate(sums(a, b), None, layout)
        for cluster in HOPPER_CLUSTERS:
            assert_exact(gemm(a, b, tiling=tile + cluster), expected, (b.stride(), tile, cluster))


@pytest.mark.gpu
@pytest.mark.parametrize("tile", HOPPER_TILES)
def test_every_hopper_tile_adds_c_gates_and_keeps_the_pre_activation(tile):
    gemm = partial(mg.gemm, return_pre_activation=True, implementation=available("sm90"))
    columns = int(tile.partition("x")[2])
    layouts = [None, "concat", "interleaved"] if columns % 64 == 0 else [None]
    for n, layout in product([4 * columns, 3 * columns - 22, 2], layouts):
        a, b = integer_operands(211, n, 200, FP16, "cuda", (False, True))
        c = integers((211, n), BF16, "cuda")
        z = sums(a, b) / 4 + c
        for cluster in HOPPER_CLUSTERS:
            out, kept = gemm(a, b, c=c, alpha=0.25, gate_layout=layout, tiling=tile + cluster)
            assert_exact(kept, z, (n, layout, cluster))
            assert_exact(out, activate(z, None, layout), (n, layout, cluster))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [None, "concat", "interleaved"])
def test_a_carried_gradient_is_exact_when_the_depth_is_split(layout):
    """So few sums over so long a depth take a cluster."""
    a, b = integer_operands(70, 136, 8200, BF16, "cuda", (False, False))
    z = integers((70, 272 if layout else 136), BF16, "cuda")
    results = mg.gemm_activation_gradient(a, b, z, activation="relu", gate_layout=layout)
    for got, wanted in zip(results, through_activation(z, sums(a, b), "relu", layout), strict=True):
        assert_exact(got, wanted.to(got.device))


def test_no_gradient_gets_through_a_relu_that_is_off(variant):
    x = torch.eye(8, dtype=BF16, device=device_of(variant), requires_grad=True)
    weight = (2 * x - 1).detach()
    mg.linear(x, weight, activation="relu", implementation=variant).sqrt().sum().backward()
    assert_exact(x.grad, weight / 2)


@pytest.mark.gpu
def test_the_tiles_tested_are_all_that_hopper_has():
    a = torch.ones(8, 8, dtype=BF16, device="cuda")
    with pytest.raises(NotImplementedError, match=f"has the tiles {', '.join(HOPPER_TILES)} for"):
        mg.gemm(a, a, tiling="8x8", implementation=available("sm90"))


@pytest.mark.parametrize("variant", VARIANTS[1:], indirect=True)
def test_only_hopper_takes_a_cluster(variant):
    arguments = moved(inputs(), device_of(variant))
    with pytest.raises(NotImplementedError, match=f"{variant} (takes no tiling|has no clusters)"):
        mg.gemm(**arguments, tiling="128x128:2x1x1", implementation=variant)


def test_the_whole_affine_step_and_its_gradients_are_exact(variant):
    device = device_of(variant)
    m, n, k = 200, 136, 72
    for dtype, (transpose_a, transpose_b) in product([BF16, FP16], TRANSPOSITIONS):
        some = partial(integers, dtype=dtype, device=device, limit=2)
        leaves = {
            "a": some((2, k, m) if transpose_a else (2, m, k)),
            "b": some((n, k) if transpose_b else (k, n)),
            "c": some((2, m, n)),
            "bias": some((n,)).float(),
        }
        options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "alpha": 0.5, "beta": 2}
        options |= {"row_scale": some((2, m)), "column_scale": some((n,)), "activation": "relu"}
        exact = {name: x.double().requires_grad_() for name, x in leaves.items()}
        expected, _ = reference(**exact, **options)
        leaves = {name: x.requires_grad_() for name, x in leaves.items()}
        out = mg.gemm(**leaves, **options, implementation=variant)
        assert_exact(out, expected)
        upstream = some(out.shape)
        out.backward(upstream)
        expected.backward(upstream.double())
        for name, leaf in leaves.items():
            assert_exact(leaf.grad, exact[name].grad, (name, dtype, transpose_a, transpose_b))


@pytest.mark.parametrize("layout", [None, "concat", "interleaved"])
def test_every_activation_forward_and_backward(variant, layout):
    """Outputs in float32 show a wrong constant. A 16-bit gradient takes the kernel's other path."""
    arguments = moved(inputs(40, 96, 16, FP16, alpha=3), device_of(variant))
    z = sums(**arguments)
    kept = z.to(FP16)
    a, b = arguments["a"], arguments["b"][:, : 48 if layout else 96]
    for activation in [*ACTIVATIONS, *(GATED_ONLY if layout else ())]:
        options = {"activation": activation, "gate_layout": layout, "implementation": variant}
        carried = mg.gemm_activation_gradient(
            a, b, kept, out_dtype=FP32, activated_dtype=FP32, **options
        )
        assert_close(carried, through_activation(kept, sums(a, b), activation, layout), 2e-5)
        for dtype, tolerance in ((FP32, 2e-5), (FP16, 2 * TOLERANCES[FP16])):
            c = torch.zeros_like(z, dtype=dtype, requires_grad=True)
            out = mg.gemm(**arguments, c=c, out_dtype=dtype, **options)
            upstream = normal(out.shape, dtype, 1).to(z.device)
            out.backward(upstream)
            assert_close(
                [c.grad, out], through_activation(z, upstream, activation, layout), tolerance
            )


def test_c_is_not_read_when_beta_is_zero(variant):
    a, b = integer_operands(9, 24, 16, BF16, device_of(variant), (False, False))
    c = torch.full((9, 24), torch.nan, device=a.device)
    assert_exact(mg.gemm(a, b, c=c, beta=0, implementation=variant), sums(a, b))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_out_takes_any_strides_and_accumulates(variant, dtype):
    a, b = integer_operands(150, 72, 24, BF16, device_of(variant), (False, True))
    for view in (lambda x: x[1:151, 8:80], lambda x: x[3:75, :150].T, lambda x: x[:150, 1:145:2]):
        memory = integers((152, 160), dtype, a.device)
        expected = memory.double()
        view(expected).mul_(2).add_(sums(a, b))
        out = view(memory)
        assert mg.gemm(a, b, c=view(memory), beta=2, out=out, implementation=variant) is out
        assert_exact(memory, expected)


def test_out_overlaps_nothing_else(device):
    a, b, memory = (torch.ones(rows, 8, dtype=BF16, device=device) for rows in (8, 8, 9))
    for out, others, complaint in [
        (a, {}, "overlaps a"),
        (b.T, {}, "overlaps b"),
        (memory[1:], {"c": memory[:8]}, "overlaps c"),
        (memory[:8], {"c": memory[:8].T}, "overlaps c"),
        (memory[:8], {"bias": memory[3]}, "overlaps bias"),
        (memory.as_strided((8, 8), (4, 1)), {}, "distinct elements"),
        (memory[:1].expand(8, 8), {}, "distinct elements"),
        (memory, {}, r"expected shape .*\[8, 8\], got \[9, 8\]"),
    ]:
        with pytest.raises(ValueError, match=f"out: .*{complaint}"):
            mg.gemm(a, b, out=out, **others)
    assert (memory == 1).all()
    with pytest.raises(ValueError, match="out_dtype: expected bfloat16, as out has"):
        mg.gemm(a, b, out=memory[:8], out_dtype=FP32)
    with pytest.raises(NotImplementedError, match="b: it requires a gradient"):
        mg.gemm(a, b.requires_grad_(), out=memory[:8])


def test_out_under_torch_compile_and_in_jax():
    a, b = integer_operands(5, 6, 7, FP32, "cpu", (False, False))
    total = torch.ones(5, 6)
    torch.compile(lambda x: mg.gemm(a, b, c=x, out=x), fullgraph=True, backend="aot_eager")(total)
    assert_exact(total, sums(a, b) + 1)

    ones = jnp.ones((5, 6), device=jax.devices("cpu")[0])
    out = merganser.jax.gemm(a.numpy(), b.numpy(), c=ones, out=ones)
    assert (out == total.numpy()).all()
    assert (ones == 1).all()


@pytest.mark.parametrize("sizes", [(2**31, 1, 1), (1, 2**31, 1), (1, 1, 2**31)])
def test_a_size_past_the_limit_is_refused(sizes):
    m, n, k = sizes
    a, b = jax.ShapeDtypeStruct((m, k), "float16"), jax.ShapeDtypeStruct((k, n), "float16")
    with pytest.raises(ValueError, match="to be at most 2147482624, got 2147483648"):
        jax.eval_shape(merganser.jax.gemm, a, b)


@pytest.mark.parametrize("variant", GPU_VARIANTS, indirect=True)
def test_offsets_past_two_to_the_31(variant):
    """Rows lie far apart, so few elements are touched."""
    size, stride = 136, 2**24
    memory = torch.empty(size, stride, dtype=BF16, device="cuda")
    a, b, c, out = (memory[:, i * size : (i + 1) * size] for i in range(4))
    for x in (a, b, c):
        x.copy_(integers(x.shape, BF16, "cuda"))
    for turned in (False, True):
        options = {"transpose_a": turned, "transpose_b": turned}
        mg.gemm(a, b, c=c, out=out, **options, implementation=variant)
        assert_exact(out, sums(a, b, **options) + c)
    batches = a.unflatten(0, (17, 8))[:, :7], b.unflatten(0, (17, 8)).mT
    assert_exact(mg.gemm(*batches, implementation=variant), sums(*batches))

    bias = torch.zeros(size, device="cuda", requires_grad=True)
    mg.linear(a, b, bias, implementation=variant).backward(c)
    assert_exact(bias.grad, c.double().sum(0))


def test_the_gradient_of_a_sum_stays_on_the_named_variant(variant):
    x, weight = (integers(shape, BF16, device_of(variant)) for shape in ((3, 24, 16), (67, 16)))
    for rows, reduce in product((64, 67), (torch.sum, lambda y: y.sum((0, 1)).mul(1).sum())):
        leaves = [x.requires_grad_(), weight[:rows].requires_grad_()]
        got = torch.autograd.grad(reduce(mg.linear(*leaves, implementation=variant)), leaves)
        assert_exact(got[0], leaves[1].double().sum(0).expand_as(x))
        assert_exact(got[1], x.double().sum((0, 1)).expand(rows, -1))


@pytest.mark.gpu
def test_a_named_variant_raises_where_a_backward_product_is_not_for_it():
    x, weight = (integers(shape, BF16, "cuda").requires_grad_() for shape in ((8, 16), (24, 16)))
    upstream = integers((8, 25), BF16, "cuda")[:, 1:]
    with pytest.raises(NotImplementedError, match=r"\[gemm_backward\] implementation: sm90 needs"):
        mg.linear(x, weight, implementation=available("sm90")).backward(upstream)
    mg.linear(x, weight).backward(upstream)
    assert_exact(x.grad, sums(upstream, weight))


def test_the_pre_activation_has_a_gradient_of_its_own(device):
    arguments = moved(inputs(extras=("c", "bias"), activation="silu", gate_layout="concat"), device)
    leaves = [arguments[name].requires_grad_() for name in ("a", "b", "c", "bias")]
    outputs, expected = mg.gemm(**arguments, return_pre_activation=True), reference(**arguments)
    assert_close(outputs, expected, TOLERANCES[BF16])
    for used in (slice(0, 2), slice(1, 2)):
        upstream = [normal(x.shape, BF16, 1).to(device) for x in outputs[used]]
        got, wanted = (
            torch.autograd.grad(y[used], leaves, upstream, retain_graph=True)
            for y in (outputs, expected)
        )
        assert_close(got, wanted, 2 * TOLERANCES[BF16])


def test_the_scales_have_no_gradient():
    arguments = inputs(extras=("row_scale",))
    arguments["row_scale"].requires_grad_()
    with pytest.raises(NotImplementedError, match="row_scale: it has no gradient"):
        mg.gemm(**arguments).sum().backward()


class ResultCounter(TorchDispatchMode):
    """How many tensors each of the library's operators makes."""

    def __enter__(self):
        super().__enter__()
        self.counts = []
        return self.counts

    def __torch_dispatch__(self, operator, types, args, kwargs):
        results = operator(*args, **kwargs)
        if operator.namespace == "merganser":
            self.counts.append(len(results))
        return results


@pytest.mark.parametrize(
    ("function", "make", "exact"),
    [
        (mg.linear, partial(layer_inputs, activation="gelu"), layer_reference),
        (mg.mlp, partial(mlp_inputs, layout="concat"), mlp_reference),
    ],
    ids=["linear", "mlp"],
)
def test_only_the_wanted_gradients_are_made(function, make, exact, device):
    for name in [name for name, x in make().items() if torch.is_tensor(x)]:
        arguments = moved(make(), device)
        leaf = arguments[name].requires_grad_()
        with ResultCounter() as counts:
            with torch.no_grad():
                function(**arguments)
            function(**arguments).sum().backward()
        assert counts == [1, 1 if name == "down_bias" else 2, 1]
        expected = torch.autograd.grad(exact(**arguments)[0].sum(), leaf)
        assert_close([leaf.grad], expected, 2 * TOLERANCES[BF16])


def test_a_frozen_weight_keeps_no_input():
    arguments = layer_inputs(bias=None)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        mg.linear(arguments["x"].requires_grad_(), arguments["weight"])
    assert [x.shape for x in saved] == [arguments["weight"].shape]


def test_a_graph_traced_for_inference_refuses_a_gradient():
    arguments = layer_inputs(
        activation="relu", implementation=None, tiling=None, wanted="", batch_invariant=False
    )
    arguments["x"].requires_grad_()
    [out] = torch.ops.merganser.linear(*(arguments[name] for name in linear.LINEAR.names))
    with pytest.raises(NotImplementedError, match="x: it required no gradient when"):
        out.sum().backward()


def test_gated_linear_with_no_activation_multiplies_its_halves():
    arguments = layer_inputs()
    expected = layer_reference(**arguments, layout="concat")[:1]
    assert_close([mg.gated_linear(**arguments, activation=None)], expected, TOLERANCES[BF16])


def test_autocast_gives_16_bit_products_and_float32_gradients(device):
    arguments = moved(layer_inputs(dtype=FP32), device)
    weight = arguments["weight"].requires_grad_()
    with torch.autocast(device, BF16):
        out = mg.gated_linear(**arguments)
    rounded = arguments | {name: arguments[name].to(BF16) for name in ("x", "weight")}
    assert_same_bits([out.detach()], [mg.gated_linear(**rounded).detach()])
    out.sum().backward()
    assert weight.grad.dtype == FP32


def test_jax_stores_a_pre_activation_only_under_grad_and_folds_vmap_into_rows():
    x, weight = np.ones((50, 8), "float16"), np.ones((6, 8), "float16")

    def loss(weight):
        layer = partial(merganser.jax.linear, weight=weight, activation="relu")
        return jax.vmap(layer)(x).sum()

    assert "pre_activation" not in jax.jit(loss).lower(weight).as_text()
    training = jax.jit(jax.grad(loss)).lower(weight).as_text()
    assert "pre_activation" in training
    assert "grad_a" not in training
    assert "while" not in training
    assert "50x6x8" not in training  # a gradient for each example
    assert (jax.grad(loss)(weight) == 50).all()


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, 0), (None, None, 0)])
def test_vmap_of_gemm_is_one_call(axes):
    random = np.random.default_rng(0)
    shapes = [(4, 5), (2, 5, 6), (6,)]
    arrays = [
        random.integers(-3, 4, shape if axis is None else (3, *shape)).astype("float32")
        for shape, axis in zip(shapes, axes, strict=True)
    ]

    def with_gradients(function):
        mapped = jax.vmap(function, axes)
        return jax.jit(jax.value_and_grad(lambda *x: (mapped(*x) ** 2).sum(), (0, 1, 2)))

    ours = with_gradients(lambda a, b, c: merganser.jax.gemm(a, b, c=c))
    with jax.default_device(jax.devices("cpu")[0]):
        assert "while" not in ours.lower(*arrays).as_text()
        expected = with_gradients(lambda a, b, c: a @ b + c)(*arrays)
        jax.tree.map(np.testing.assert_array_equal, ours(*arrays), expected)
