"""Operators on DTensors against one device. Each `on_rank` function runs on every rank."""

import warnings
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import merganser.torch as mg
from cases import PUBLIC, differentiable, kda, public_function
from cases.record import assert_close, gradients_of
from merganser import GatherWarning
from shardings import SPLIT, shardings, tolerance_for


@cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def placed(x, *axes):
    """An axis or None for each of the mesh's last dimensions."""
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    on = mesh() if len(axes) == 2 else mesh()["inner"]
    return distribute_tensor(x.detach(), on, placements, src_data_rank=None)


def whole(results):
    """Gloo takes no float8."""
    return [x.float().full_tensor() for x in results]


def noise_like(x):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(7)).to(x.dtype)


def assert_as_on_one_device(function, arguments, sharded, trained, tolerance):
    one = {n: x.detach().requires_grad_() if n in trained else x for n, x in arguments.items()}
    expected = function(**one)
    many = arguments | {n: x.requires_grad_(n in trained) for n, x in sharded.items()}
    with warnings.catch_warnings(action="error", category=GatherWarning):
        outputs = function(**many)
        assert_close(
            [x.nan_to_num() for x in whole(outputs)],
            [x.float().nan_to_num() for x in expected],
            tolerance,
        )
        if trained:
            moving = [i for i, x in enumerate(expected) if x.requires_grad]
            upstream = [noise_like(expected[i]) for i in moving]
            wanted = gradients_of(
                [expected[i] for i in moving], [one[n] for n in trained], upstream
            )
            got = gradients_of(
                whole(outputs[i] for i in moving), [many[n] for n in trained], upstream
            )
            assert_close(whole(got), wanted, tolerance)


def ways_on_rank(name):
    [record] = [record for record in PUBLIC if record.name == name]
    function, cases = public_function(mg, record), shardings(record)
    assert cases
    for arguments, axes in cases:
        sharded = {n: placed(x, axes.get(n)) for n, x in arguments.items() if torch.is_tensor(x)}
        with CommDebugMode() as traffic:
            function(**arguments | sharded)
        assert not [op for op in traffic.get_comm_counts() if "all_reduce" not in str(op)], axes
        trained = differentiable(record, arguments) if record.operator.gradient else []
        try:
            assert_as_on_one_device(function, arguments, sharded, trained, tolerance_for(arguments))
        except NotImplementedError as refusal:
            if "needs PyTorch 2.11" not in str(refusal):
                raise


@pytest.mark.parametrize("record", SPLIT)
def test_each_way_matches_one_device_without_a_gather(ranks, record):
    ranks.run(ways_on_rank, record.name)


def two_axes_on_rank():
    arguments = kda.inputs(20, 3, batch=2, keys=16, values=16, dtype=torch.float32)
    axes = dict.fromkeys(("q", "k", "v", "g", "beta"), (0, 2))
    axes |= {"initial_state": (0, 1), "a_log": (None, 0), "dt_bias": (None, None)}
    sharded = {name: placed(arguments[name], *own) for name, own in axes.items()}
    assert_as_on_one_device(mg.kda, arguments, sharded, list(axes), 1e-5)
    assert mg.kda(**arguments | sharded)[0].placements == (Shard(0), Shard(2))


def test_batches_and_uneven_heads_on_two_axes_of_a_mesh(ranks):
    ranks.run(two_axes_on_rank)


def compiled_on_rank():
    def block(x, weight, up, target):
        hidden = mg.linear(mg.rms_norm(x, weight), up)
        return [mg.cross_entropy(hidden, target)]

    arguments = {
        name: noise_like(torch.empty(shape))
        for name, shape in (("x", (6, 8)), ("weight", (8,)), ("up", (12, 8)))
    } | {"target": torch.tensor([1, -100, -100, 4, 5, 11])}
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    sharded = {n: placed(x, 0 if n in ("x", "target") else None) for n, x in arguments.items()}

    def either(**given):
        return (compiled if isinstance(given["x"], DTensor) else block)(**given)

    assert_as_on_one_device(either, arguments, sharded, ["x", "weight", "up"], 1e-5)


def test_compiles_whole(ranks):
    ranks.run(compiled_on_rank)


def chained_on_rank():
    def twice(x, up, down):
        return [mg.mlp(mg.mlp(x, up, down), up, down)]

    shapes = {"x": (3, 8), "up": (6, 8), "down": (8, 6)}
    arguments = {name: noise_like(torch.empty(shape)) for name, shape in shapes.items()}
    sharded = {n: placed(x, {"up": 0, "down": 1}.get(n)) for n, x in arguments.items()}
    refused = pytest.raises(NotImplementedError, match=r"needs PyTorch 2\.11")
    with refused if torch.__version__ < "2.11" else nullcontext():
        assert_as_on_one_device(twice, arguments, sharded, list(shapes), 1e-5)


def test_a_partial_sum_goes_into_the_next_layer(ranks):
    ranks.run(chained_on_rank)


def loss_in_place_on_rank():
    def loss(logits, target):
        return [mg.cross_entropy(logits * 2, target, inplace_backward=True)]

    arguments = {"logits": noise_like(torch.empty(4, 9)), "target": torch.tensor([1, -100, 4, 8])}
    sharded = {name: placed(x, 0) for name, x in arguments.items()}
    assert_as_on_one_device(loss, arguments, sharded, ["logits"], 1e-5)


def test_a_loss_in_place(ranks):
    ranks.run(loss_in_place_on_rank)


def misplaced_on_rank():
    x = noise_like(torch.empty(4, 8))
    with pytest.warns(GatherWarning, match=r"\[softmax\] x: its axis 1 is sharded over 2 devices"):
        assert_close(whole([mg.softmax(placed(x, 1))]), [mg.softmax(x)], 1e-6)

    q = noise_like(torch.empty(2, 5, 2, 8))
    padding = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]).bool()[:, None, None]
    by_heads = mg.attention(*[placed(q, 2)] * 3, mask=padding)
    assert by_heads.placements == (Shard(2),)
    with pytest.warns(GatherWarning, match=r"\[(compile_mask|attention)\] \w+: its axis 0"):
        by_batches = mg.attention(*[placed(q, 0)] * 3, mask=placed(padding, 0))
    assert_close(whole([by_heads, by_batches]), [mg.attention(q, q, q, mask=padding)] * 2, 1e-6)

    pool = torch.zeros(2, 3, 8)
    with pytest.raises(ValueError, match=r"state: it is updated in place, so expected placements"):
        mg.causal_conv1d_decode(placed(q[:, :1, 0], 2), torch.ones(8, 4), None, placed(pool, None))


def test_a_gather_warns_and_a_misplaced_pool_is_refused(ranks):
    ranks.run(misplaced_on_rank)
