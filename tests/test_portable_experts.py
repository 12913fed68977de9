"""Every tile and loader of the grouped mma.sync kernel. Small samples reach only one tile."""

import pytest

from cases import grouped
from cases.record import assert_close, misaligned, transposed
from cases.rowwise import BF16, TOLERANCES
from harness import Call

RECORD = grouped.GROUPED_GEMM
pytestmark = pytest.mark.gpu

SIZES = (127, 0, 129, 1, 2200, 64)  # The large group is more than one band of tiles high.
ROWS = sum(SIZES) + 9


def assert_matches(record, arguments, roundings=1):
    outputs = Call(record, "sm80", arguments).run()
    expected = record.reference(**{name: x for name, x in arguments.items() if name != "tiling"})
    assert_close(outputs, expected[: len(outputs)], roundings * TOLERANCES[BF16])


@pytest.mark.parametrize("tiling", ["128x256", "128x128", "64x64"])
@pytest.mark.parametrize("transpose_weight", [False, True])
@pytest.mark.parametrize("gate_layout", [None, "concat", "interleaved"])
def test_each_tile_takes_each_layout(tiling, transpose_weight, gate_layout):
    options = {"transpose_weight": transpose_weight, "gate_layout": gate_layout}
    arguments = grouped.grouped_inputs(SIZES, ROWS, 136, 272, activation="silu", **options)
    assert_matches(RECORD, arguments | {"tiling": tiling})


@pytest.mark.parametrize("tiling", ["128x128", "64x64"])
@pytest.mark.parametrize("sources", [None, 300])
@pytest.mark.parametrize("change", [lambda x: x, misaligned, transposed(0, 1)])
def test_the_general_tiles_take_any_rows(tiling, sources, change):
    arguments = grouped.grouped_inputs(SIZES, ROWS + 6, 264, 136, sources=sources)
    assert_matches(RECORD, arguments | {"x": change(arguments["x"]), "tiling": tiling})


@pytest.mark.parametrize("sources", [None, 300])
@pytest.mark.parametrize("transpose_weight", [False, True])
@pytest.mark.parametrize("width", [392, 648])
def test_wide_weight_gradients_take_the_larger_tiles(sources, transpose_weight, width):
    options = {"sources": sources, "transpose_weight": transpose_weight, "wanted": "weight"}
    arguments = grouped.grouped_backward_inputs((3, 0, 129, 65) * 5, 999, width, 504, **options)
    assert_matches(grouped.GROUPED_GEMM_BACKWARD, arguments, 2)
