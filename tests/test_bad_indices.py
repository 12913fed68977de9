"""Indices and group sizes that break the contract give the right result or NaN."""

import pytest
import torch

from cases import grouped, moe, routing
from cases.moe import MOE as RECORD
from cases.record import assert_close
from cases.routing import INT64
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from either_way import implementations, run
from harness import Call, variants
from merganser.compat.quack import topk

each_product = pytest.mark.parametrize("implementation", implementations(RECORD))
each_move = pytest.mark.parametrize("implementation", implementations(routing.GATHER))


def assert_nan_just_in(rows, got, expected, roundings=1):
    """`rows` index the first axis."""
    assert got[rows].isnan().all()
    got, expected = got.clone(), expected.clone()
    got[rows] = expected[rows] = 0
    assert_close([got], [expected], roundings * TOLERANCES[BF16])


@each_move
@pytest.mark.parametrize(("dtype", "width"), [(BF16, 264), (FP16, 33), (FP32, 3)])
def test_what_an_index_too_large_reads_is_nan(implementation, dtype, width):
    x, indices = normal((9, width), dtype, 0), routing.draw((12, 2), 9)
    indices[3, 0], indices[8, 1] = 9, 2**31 - 1
    [out] = run("gather_rows", implementation, {"x": x, "indices": indices})
    [expected] = routing.gather_reference(x, indices)
    assert_nan_just_in([6, 17], out.flatten(0, 1), expected.flatten(0, 1))

    arguments = {"y": x, "row_of_slot": indices, "weights": normal((12, 2), FP32, 1)}
    out, grad_y, grad_weights = run("combine_rows", implementation, arguments, ["y", "weights"])
    assert_nan_just_in([3, 8], out, *routing.combine_reference(**arguments))
    expected = routing.backward_reference(torch.ones_like(out), num_rows=9, **arguments)
    assert_nan_just_in([], grad_y, expected[0])
    assert_nan_just_in([6, 17], grad_weights.flatten(), expected[1].flatten())


@pytest.mark.parametrize("variant", variants(routing.GATHER))
def test_an_index_is_not_narrowed(variant):
    arguments = {"x": torch.ones(4, 8), "indices": torch.tensor([1, 2**32 + 1])}
    assert_nan_just_in([1], *run("gather_rows", variant, arguments), torch.ones(2, 8))


@each_move
def test_a_scatter_sums_the_rows_that_exist(implementation):
    arguments = routing.scatter_inputs(choices=(0, 5, 11, 2**31 - 1))
    results = run("scatter_rows", implementation, arguments)
    assert_close(results, routing.scatter_reference(**arguments), TOLERANCES[BF16])


@pytest.mark.parametrize("variant", variants(routing.COMBINE_BACKWARD))
@pytest.mark.parametrize(
    ("rows", "tokens"),
    [
        pytest.param([[1, -1], [1, 0]], [1, 0, -1], id="two_tokens_name_a_row"),
        pytest.param([[1, 1], [-1, 0]], [1, 0, -1], id="a_token_names_a_row_twice"),
        pytest.param([[1, -1], [-1, 0]], [1, 0, 0], id="no_slot_names_a_row"),
        pytest.param([[1, -1], [-1, 0]], [1, -1, 7], id="a_named_row_has_no_token"),
    ],
)
def test_maps_that_disagree_give_the_right_gradient_or_nan(variant, rows, tokens):
    arguments = {
        "grad_out": normal((2, 264), FP32, 0),
        "y": None,
        "row_of_slot": torch.tensor(rows),
        "token_of_row": torch.tensor(tokens),
        "num_rows": 3,
        "wanted": "y",
    }
    call = Call(routing.COMBINE_BACKWARD, variant, arguments)
    # The harness's own poison is NaN, which would hide a row that is not written.
    [got] = call.run(lambda: (call.outputs[0].fill_(5), call.launch()))
    [expected] = routing.backward_reference(**arguments)
    right = (got.cpu() == expected.float()).all(1)
    assert right[0]
    assert (right | got.cpu().isnan().all(1)).all()


@each_product
def test_an_expert_that_is_not_there_makes_its_token_nan(implementation):
    arguments = moe.moe_inputs(choices=(0, 2, 5))
    arguments["expert_ids"][1, 0], arguments["expert_ids"][6, 1] = 6, 2**31 - 1
    out, grad_weights = run("moe", implementation, arguments, ["weights"])
    assert_nan_just_in([1, 6], out, moe.moe_reference(**arguments)[0], 2)
    assert grad_weights.isnan().nonzero().tolist() == [[1, 0], [6, 1]]


@each_product
def test_a_row_index_too_large_makes_its_row_and_its_groups_gradient_nan(implementation):
    arguments = grouped.grouped_inputs((7, 0, 600, 30), 640, sources=11)
    arguments["row_indices"][[300, 606, 639]] = torch.tensor([11, 2**31 - 1, 11], dtype=torch.int32)
    out, grad_weight = run("grouped_gemm", implementation, arguments, ["weight"])
    assert_nan_just_in([300, 606], out, *grouped.grouped_reference(**arguments))
    reference = grouped.GROUPED_GEMM_BACKWARD.reference
    assert_nan_just_in([2], grad_weight, *reference(torch.ones_like(out), "weight", **arguments))


@each_product
@pytest.mark.parametrize(
    "sizes", [(5, -3, 9, 0), (20, 0, 4, 1), (20, 2**31 - 1, 2**31 - 1, 4), (*(0,) * 70, -1)]
)
def test_bad_sizes_make_every_result_nan(implementation, sizes):
    arguments = grouped.grouped_inputs((0,) * len(sizes), activation="sigmoid")
    arguments |= {"x": normal((24, 40), BF16, 0), "group_sizes": torch.tensor(sizes).int()}
    results = run("grouped_gemm", implementation, arguments, ["x", "weight", "bias"])
    outer = {"x": arguments["x"], "y": arguments["x"], "group_sizes": arguments["group_sizes"]}
    for result in (*results, *run("grouped_outer", implementation, outer)):
        assert result.isnan().all()


@pytest.mark.parametrize("variant", variants(RECORD))
@pytest.mark.parametrize("size", [2**32 + 1, 1 - 2**32])
def test_a_size_is_not_narrowed(variant, size):
    arguments = grouped.grouped_inputs((1, 1), index_dtype=INT64)
    arguments["group_sizes"][1] = size
    assert run("grouped_gemm", variant, arguments)[0].isnan().all()


@pytest.mark.parametrize(
    ("row", "message"),
    [([1, 8, 2], "entries below 8, got 8 in row 1"), ([2, 5, 2], "distinct .* 2 twice in row 1")],
)
def test_checking_names_bad_choices(row, message, device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    indices = torch.tensor([[-1, 3, -1], row], dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=f"indices: expected {message}"):
        topk.topk_bwd(torch.ones(2, 3, device=device), None, indices, 8)
