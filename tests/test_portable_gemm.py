"""Every tile and loader of the mma.sync kernels. Left to choose, small samples reach only one."""

import pytest
import torch

from cases import gemm
from cases.record import assert_close, misaligned
from cases.rowwise import BF16, FP16, TOLERANCES
from harness import Call

RECORD = gemm.GEMM
pytestmark = pytest.mark.gpu

GENERAL = [("sm80", "128x128"), ("sm80", "64x64")]
KERNELS = [("sm80", "128x256"), *GENERAL, ("sm120", "128x128"), ("sm120", "64x64")]
each_layout = pytest.mark.parametrize("transposes", ["", "a", "b", "ab"])


def integers(shape, transposes, dtype=BF16, change=gemm.padded, **options):
    turned = {f"transpose_{name}": True for name in transposes}
    arguments = gemm.inputs(*shape, dtype, out_dtype="float32", **turned, **options)
    random = torch.Generator().manual_seed(0)
    for name in "ab":
        operand = torch.randint(-3, 4, arguments[name].shape, generator=random)
        arguments[name] = change(operand.to(dtype))
    return arguments


def assert_exact(variant, tiling, arguments):
    out = Call(RECORD, variant, arguments | {"tiling": tiling}).run()[0]
    assert torch.equal(out.cpu().double(), gemm.reference(**arguments)[0])


@pytest.mark.sanitize
@pytest.mark.parametrize(("variant", "tiling"), KERNELS)
@each_layout
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_each_edge_is_exact_beside_nans(variant, tiling, transposes, dtype):
    for shape in ((127, 255, 31), (128, 256, 64), (129, 257, 417)):
        assert_exact(variant, tiling, integers(shape, transposes, dtype))


@pytest.mark.parametrize(("variant", "tiling"), KERNELS)
@pytest.mark.parametrize("k", [0, 72])
def test_batches_of_more_tiles_than_the_card_holds_are_exact(variant, tiling, k):
    assert_exact(variant, tiling, integers((2100, 264, k), "b", batches=((2, 1), (3,))))


@pytest.mark.sanitize
@pytest.mark.parametrize(("variant", "tiling"), GENERAL)
@each_layout
@pytest.mark.parametrize(
    "change", [misaligned, lambda x: torch.stack([x, x * torch.nan], -1)[..., 0]]
)
def test_unaligned_and_strided_operands_are_exact(variant, tiling, transposes, change):
    assert_exact(variant, tiling, integers((131, 133, 331), transposes, change=change))


@pytest.mark.parametrize(
    ("variant", "tiling", "transposes", "half"),
    [
        *((*kernel, "b", half) for kernel in KERNELS for half in (8, 136, 165)),
        # Halves that are contiguous need wide tiles under TMA, and general ones if not aligned.
        *((*k, "", half) for k in KERNELS if k != ("sm120", "64x64") for half in (8, 136)),
        *((*kernel, "", 165) for kernel in GENERAL),
    ],
)
def test_each_gate_meets_its_up(variant, tiling, transposes, half):
    arguments = integers((130, 2 * half, 72), transposes, activation="relu", gate_layout="concat")
    assert_exact(variant, tiling, arguments)


@pytest.mark.parametrize("variant", ["sm80", "sm120"])
@pytest.mark.parametrize("n", [1024, 2048])
def test_the_backward_epilogue_on_large_tiles(variant, n):
    """It takes no tiling, so its sizes choose the tiles."""
    [record] = [each for each in gemm.RECORDS if each.name == "gemm_activation_gradient"]
    arguments = gemm.carried_inputs(2000, n, 72, activation="silu", gate_layout="concat")
    outputs = Call(record, variant, arguments).run()
    assert_close(outputs, record.reference(**arguments), TOLERANCES[BF16])
