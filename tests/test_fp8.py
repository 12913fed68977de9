"""What is particular to float8: exact results, special values, and the two operators together."""

import pytest
import torch

import merganser.torch as mg
from cases import fp8
from cases.fp8 import E4M3, GRANULARITIES, PRODUCT, QUANTIZER
from cases.record import assert_same_bits, relative_error
from harness import Call, variants

RECORD = PRODUCT
each_product = pytest.mark.parametrize("variant", variants(PRODUCT))
each_quantizer = pytest.mark.parametrize("variant", variants(QUANTIZER))
each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)

EVERY_VALUE = torch.arange(256, dtype=torch.uint8).view(E4M3)


def run(record, variant, **arguments):
    return [x.cpu() for x in Call(record, variant, arguments).run()]


def assert_equal(got, wanted):
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", fp8.KINDS)
@pytest.mark.parametrize(
    ("variant", "shape", "tiling"),
    [
        pytest.param(*variant.values, shape, tiling, marks=variant.marks)
        for shape, tiling, only in [
            ((3, 16, 8), None, None),
            ((130, 656, 264), None, None),
            ((130, 656, 264), "128x128", ("sm90", "sm120", "sm80")),
            ((130, 656, 264), "128x256:2x1x2", ("sm90",)),
            ((130, 656, 264), "64x128:1x2x3", ("sm90",)),
            ((67, 259, 131), None, ("sm80", "cpu")),  # TMA needs aligned rows.
        ]
        for variant in variants(PRODUCT)
        if only is None or variant.values[0] in only
    ],
)
def test_small_integers_and_powers_of_two_are_exact(variant, kind, shape, tiling):
    arguments = fp8.product_inputs(shape, (kind, kind), out_dtype="float32")
    random = torch.Generator().manual_seed(0)
    for name in ("a", "b"):
        scale = f"{name}_scale"
        arguments[name] = torch.randint(-3, 4, arguments[name].shape, generator=random).to(E4M3)
        arguments[scale] = 2.0 ** torch.randint(-2, 3, arguments[scale].shape, generator=random)
    [out] = run(PRODUCT, variant, **arguments, tiling=tiling)
    assert_equal(out, *fp8.product_reference(**arguments))


@each_product
@pytest.mark.parametrize("depth", range(4))
def test_every_pair_of_values_multiplies_exactly(variant, depth):
    """NaN included, at each byte of a register."""
    a = torch.zeros(256, 16, dtype=E4M3)
    a[:, depth] = EVERY_VALUE
    one = torch.ones(())
    [out] = run(PRODUCT, variant, a=a, b=a.t(), a_scale=one, b_scale=one, out_dtype="float32")
    assert_equal(out, EVERY_VALUE.double().outer(EVERY_VALUE.double()))


def test_operands_that_are_not_contiguous_along_k_are_copied(device):
    arguments = {
        name: x.to(device) if torch.is_tensor(x) else x
        for name, x in fp8.product_inputs(transpose_b=False).items()
    }
    turned = {"a": arguments["a"].t().contiguous().t(), "b": arguments["b"].contiguous()}
    assert_same_bits([mg.scaled_gemm(**arguments | turned)], [mg.scaled_gemm(**arguments)])


@pytest.mark.parametrize(("of_x", "of_weight"), [("tensor",) * 2, ("row",) * 2, ("group", "block")])
def test_the_quantiser_feeds_the_product(of_x, of_weight, device):
    x = fp8.normal((2, 20, 400), torch.bfloat16, 0).to(device)
    weight = fp8.normal((200, 400), torch.bfloat16, 1).to(device)
    a, a_scale = mg.quantize_fp8(x, granularity=of_x)
    b, b_scale = mg.quantize_fp8(weight, granularity=of_weight)
    out = mg.scaled_gemm(a, b, a_scale, b_scale, transpose_b=True)
    assert out.dtype == torch.bfloat16
    # Three bits of mantissa put each operand 2.7% off.
    assert relative_error(out, x.double() @ weight.double().T) < 0.045
    assert_same_bits([mg.scaled_gemm(a, b.t(), a_scale, b_scale.t())], [out])


@each_quantizer
@pytest.mark.parametrize("scale", [1, 3, 2**-100, 5 * 2**100])
def test_rounds_to_nearest_even_at_and_beside_every_tie(variant, scale):
    values = EVERY_VALUE[:127].float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties * (1 - 2**-12), ties * (1 + 2**-12)])
    x = torch.cat([x, -x])
    got, scales = run(QUANTIZER, variant, x=x * float(scale), granularity="row")
    assert scales.item() == scale
    assert_same_bits([got], [x.to(E4M3)])


@each_quantizer
@each_granularity
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_a_special_value_spoils_what_shares_its_scale_and_no_more(variant, granularity, special):
    arguments = fp8.quantizer_inputs((130, 272), granularity)
    arguments["x"][129, 131] = special
    values, scales = run(QUANTIZER, variant, **arguments)
    assert scales.isnan().sum() == 1
    for got, wanted in zip((values, scales), fp8.quantizer_reference(**arguments), strict=True):
        assert_equal(got, wanted)
    assert_same_bits((values, scales), run(QUANTIZER, "cpu", **arguments))


@each_quantizer
@each_granularity
@pytest.mark.parametrize(
    ("element", "value", "scale"),
    [(0.0, 0, 2**-126), (2**-130, 2**-4, 2**-126), (-448 * 2.0**119, -448, 2**119)],
)
def test_takes_the_ends_of_the_range(variant, granularity, element, value, scale):
    x = torch.full((3, 160), element, dtype=torch.bfloat16)
    values, scales = run(QUANTIZER, variant, x=x, granularity=granularity)
    assert (values.float() == value).all()
    assert (scales == float(scale)).all()


@pytest.mark.gpu
@each_granularity
def test_a_gpu_gives_the_bits_of_the_cpu_on_a_large_tensor(granularity):
    """It has more sets of groups than the first pass has blocks."""
    x = torch.randn(4100, 4224, device="cuda", dtype=torch.bfloat16)
    on_gpu = [result.cpu() for result in mg.quantize_fp8(x, granularity=granularity)]
    assert_same_bits(on_gpu, mg.quantize_fp8(x.cpu(), granularity=granularity))


def test_too_many_groups_are_refused():
    x = torch.zeros(1, dtype=torch.bfloat16).expand(1 << 31, 0)
    with pytest.raises(ValueError, match="x: expected at most 2147482624 groups"):
        mg.quantize_fp8(x, granularity="group")
