"""What the records of the operators that move rows cannot say."""

import pytest
import torch

import merganser.torch as mg
from cases import routing
from cases.record import assert_close, assert_same_bits, moved, transposed
from cases.routing import GATHER as RECORD  # noqa: F401
from cases.rowwise import normal


def layer(x, expert_ids, weights, experts=6):
    """Each expert doubles its rows."""
    token_of_row, row_of_slot, _ = mg.sort_by_expert(expert_ids, experts)
    y = 2 * mg.gather_rows(x, token_of_row)
    return mg.combine_rows(y, row_of_slot, weights, token_of_row=token_of_row)


def layer_inputs(*tokens, device):
    x, weights = normal((*tokens, 24), torch.float32, 0), normal((*tokens, 3), torch.float32, 1)
    ids = routing.draw((*tokens, 3), 6).to(device)
    return x.to(device).requires_grad_(), ids, weights.to(device).requires_grad_()


def with_gradients(function, x, ids, weights):
    out = function(x, ids, weights)
    # Its leading axes do not merge.
    upstream = transposed(0, -2)(normal(out.shape, out.dtype, 2).to(out.device))
    return out, *torch.autograd.grad(out, (x, weights), upstream)


def test_a_layer_with_batch_axes(device):
    def plain(x, ids, weights):
        return 2 * x * weights.where(ids >= 0, 0).sum(-1, keepdim=True)

    inputs = layer_inputs(2, 7, device=device)
    assert_close(with_gradients(layer, *inputs), with_gradients(plain, *inputs), 1e-6)


def test_one_compiled_graph_serves_any_number_of_tokens(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (11, "fail_on_recompile")):
        inputs = layer_inputs(2, tokens, device=device)
        with torch.compiler.set_stance(stance):
            assert_same_bits(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))


def test_gather_copies_bits(device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(64, -1)
    indices = torch.arange(64, device=device).flip(0)
    assert_same_bits([mg.gather_rows(x.view(torch.bfloat16), indices).view(x.dtype)], [x.flip(0)])


@pytest.mark.parametrize("width", [3, 264])
def test_sums_go_in_the_order_of_the_slots(width, device):
    """Magnitudes vary so much that another order rounds differently."""
    x = normal((5000, width), torch.float32, 0) * (5 * normal((5000, 1), torch.float32, 1)).exp()
    indices = torch.tensor([0, 2048, 2049]).repeat(2000)[:5000]
    expected = torch.zeros(3000, width)
    for row, index in zip(x, indices.tolist(), strict=True):
        expected[index] += row
    assert_same_bits([mg.scatter_rows(x.to(device), indices.to(device), 3000).cpu()], [expected])
    combined = mg.combine_rows(x.to(device), torch.arange(0, 5000, 3, device=device))
    assert_same_bits([combined.cpu()], [expected[0]])


def test_a_gradient_with_strides_of_zero(device):
    y, row_of_slot, weights = moved(routing.combine_inputs(dtype=torch.float32), device).values()
    out = mg.combine_rows(y.requires_grad_(), row_of_slot, weights)
    assert_same_bits(
        torch.autograd.grad(out.sum(), y, retain_graph=True),
        torch.autograd.grad(out, y, torch.ones_like(out)),
    )


@pytest.mark.parametrize(
    ("record", "make", "name", "limit"),
    [
        (routing.SORT, routing.sort_inputs, "expert_ids", 6),
        (routing.GATHER, routing.gather_inputs, "indices", 11),
        (routing.SCATTER, routing.scatter_inputs, "indices", 11),
        (routing.COMBINE, routing.combine_inputs, "row_of_slot", 30),
    ],
)
def test_checking_names_an_index_out_of_range(record, make, name, limit, device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    function, arguments = getattr(mg, record.name), moved(make(), device)
    function(**arguments)  # Negative and repeated indices are no mistake.
    arguments[name].view(-1)[5] = limit
    with pytest.raises(ValueError, match=f"{name}: expected entry 5 below {limit}, got {limit}"):
        function(**arguments)


@pytest.mark.parametrize(
    ("rows", "tokens", "message"),
    [
        ([[1, -1], [1, 0]], [1, 0, -1], "row_of_slot: expected distinct .* 1 in entries 0 and 2"),
        ([[1, -1], [-1, 0]], [1, 0, 0], "token_of_row: expected entry 2 to be -1"),
        ([[1, -1], [-1, 0]], [-1, 0, -1], "token_of_row: expected entry 0 to be 1"),
    ],
)
def test_checking_names_maps_that_disagree(rows, tokens, message, device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    rows, tokens = (torch.tensor(x, device=device) for x in (rows, tokens))
    with pytest.raises(ValueError, match=message):
        mg.combine_rows(torch.ones(3, 8, device=device), rows, token_of_row=tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [64, 3000])
def test_a_graph_replays_with_new_routing(tokens):
    x, ids, weights = (x.detach() for x in layer_inputs(tokens, device="cuda"))

    def step():
        return layer(x, ids, weights), mg.scatter_rows(x, ids[:, 0], 6)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = step()
    for new in (ids.flip(0), torch.full_like(ids, 5), torch.full_like(ids, -1)):
        ids.copy_(new)
        graph.replay()
        assert_same_bits(outputs, step())


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    if torch.cuda.get_device_properties().total_memory < 30e9:
        pytest.skip("needs a GPU with 30 GB")
    tokens, k = 56_000, 8
    x = torch.randn(tokens, 7168, device="cuda", dtype=torch.bfloat16)
    ids = torch.randint(256, (tokens, k), device="cuda")
    token_of_row, row_of_slot, _ = mg.sort_by_expert(ids, 256)
    y = mg.gather_rows(x, token_of_row).requires_grad_()
    assert torch.equal(y[-9:], x[token_of_row[-9:]])
    assert torch.equal(mg.scatter_rows(y, token_of_row, tokens), k * x)
    weights = torch.ones(tokens, k, device="cuda", requires_grad=True)
    out = mg.combine_rows(y, row_of_slot, weights, token_of_row=token_of_row)
    assert torch.equal(out, k * x)
    grad_y, grad_weights = torch.autograd.grad(out, (y, weights), x)
    assert torch.equal(mg.gather_rows(grad_y, row_of_slot[:, -1]), x)
    squares = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square()
    assert_close([grad_weights], [squares.expand(-1, k)], 1e-5)
    del x, y, out, grad_y
    torch.cuda.empty_cache()
