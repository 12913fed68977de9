"""Operators on sharded JAX arrays against one device."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import merganser.jax as mg
from cases import kda, moe
from cases.record import assert_close
from in_jax import split, to_torch, with_gradients
from merganser import GatherWarning
from shardings import SPLIT, shardings, tolerance_for

pytestmark = pytest.mark.filterwarnings("error::merganser.GatherWarning")
each_kind_of_axis = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def mesh_of(kind):
    return jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])


def placed(x, mesh, axis=None):
    spec = jax.P() if axis is None else jax.P(*[None] * axis, "x")
    return jax.device_put(np.asarray(x), NamedSharding(mesh, spec))


def collectives(compiled):
    pattern = r" (all-gather|all-to-all|collective-permute|all-reduce)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


def values(results):
    return [x.nan_to_num() for x in to_torch(jax.tree.leaves(results))]


@pytest.mark.share(2)
@each_kind_of_axis
@pytest.mark.parametrize("record", SPLIT)
def test_each_way_matches_one_device_without_a_gather(record, kind):
    assert_each_way_is_right(record, kind)


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(
            *case.values,
            id=case.id,
            marks=[] if case.id in ("grouped_outer", "combine_rows") else [pytest.mark.exhaustive],
        )
        for case in SPLIT
    ],
)
def test_each_way_is_right_in_plain_xla(record):
    assert_each_way_is_right(record, AxisType.Explicit, implementation="xla")


def assert_each_way_is_right(record, kind, **chosen):
    mesh, cases = mesh_of(kind), shardings(record)
    assert cases
    for arguments, axes in cases:
        arrays, options = split(arguments | chosen, "cpu")
        step = jax.jit(with_gradients(record, arguments, options))
        expected = step(arrays)
        sharded = {name: placed(x, mesh, axes.get(name)) for name, x in arrays.items()}
        with jax.set_mesh(mesh):
            compiled = step.lower(sharded).compile()
        assert collectives(compiled) <= {"all-reduce"}, axes
        assert_close(values(compiled(sharded)), values(expected), tolerance_for(arguments))


@each_kind_of_axis
def test_an_eager_call_keeps_the_sharding(kind):
    x = np.linspace(0, 9, 32, dtype="float32").reshape(4, 8)
    sharded = placed(x, mesh_of(kind), 0)
    out = mg.softmax(sharded)
    assert out.sharding.is_equivalent_to(sharded.sharding, 2)
    assert_close(values(out), values(mg.softmax(x)), 1e-6)


@each_kind_of_axis
def test_a_gather_warns(kind):
    x = np.linspace(0, 9, 32, dtype="float32").reshape(4, 8)
    with pytest.warns(GatherWarning, match=r"\[softmax\] x: its axis 1 is sharded over 2 devices"):
        out = jax.jit(mg.softmax)(placed(x, mesh_of(kind), 1))
    assert_close(values(out), values(mg.softmax(x)), 1e-6)


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@each_kind_of_axis
@pytest.mark.parametrize("spec", [jax.P("x", None, "y"), jax.P(None, None, ("y", "x"))])
def test_two_axes_of_a_mesh(kind, spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu")[:4])
    q, kv = noise(2, 5, 8, 8), noise(2, 5, 4, 8)
    given = jax.device_put((q, kv, kv), NamedSharding(mesh, spec))
    compiled = jax.jit(mg.attention).lower(*given).compile()
    assert not collectives(compiled)
    assert_close(values(compiled(*given)), values(mg.attention(q, kv, kv)), 1e-6)


@each_kind_of_axis
def test_fewer_key_heads_than_devices_are_gathered(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])
    q, kv = noise(1, 5, 8, 8), noise(1, 5, 2, 8)
    with pytest.warns(GatherWarning, match=r"\[attention\] [qkv]: "):
        out = jax.jit(mg.attention)(placed(q, mesh, 2), placed(kv, mesh), placed(kv, mesh))
    assert_close(values(out), values(mg.attention(q, kv, kv)), 1e-6)


def test_a_mean_loss_takes_numpy_operands_and_strict_promotion():
    logits, target = noise(4, 8), np.array([1, -100, 7, 2], "int32")
    for weight in (None, np.abs(noise(8))):
        loss = partial(mg.cross_entropy, target=target, weight=weight)
        with jax.numpy_dtype_promotion("strict"):
            assert_close(values(jax.jit(loss)(logits)), values(loss(logits)), 1e-6)


def test_experts_whose_backward_pass_leaves_the_mesh_give_no_wrong_numbers():
    arrays, _ = split(moe.moe_inputs((12, 3), dtype=moe.FP32), "cpu")
    mesh = mesh_of(AxisType.Auto)
    x, rest = arrays.pop("x"), jax.tree.map(np.asarray, arrays)
    out, pull_back = jax.vjp(partial(mg.moe, **rest), placed(x, mesh, 0))
    [gradient] = jax.device_put(pull_back, jax.devices("cpu")[0])(np.ones(out.shape, out.dtype))
    assert np.isnan(gradient).any()


@pytest.mark.parametrize(("implementation", "boundaries"), [(None, None), ("xla", [0, 7, 40])])
def test_heads_inside_shard_map_have_their_gradients(implementation, boundaries):
    arguments = kda.inputs(40, keys=16, values=16, dtype=kda.FP32, boundaries=boundaries)
    arrays, options = split(arguments, "cpu")
    tables = {"cu_seqlens": np.asarray(arrays.pop("cu_seqlens"))} if boundaries else {}
    axes = dict.fromkeys(arrays, 2) | {"initial_state": 1, "a_log": 0, "dt_bias": 0}
    mesh = mesh_of(AxisType.Auto)
    sharded = {name: placed(x, mesh, axes[name]) for name, x in arrays.items()}

    def rule(given):
        return mg.kda(**given, **tables, **options, implementation=implementation)[0]

    def step(function):
        return jax.jit(jax.value_and_grad(lambda given: (function(given) ** 2).sum()))

    specs = {name: x.sharding.spec for name, x in sharded.items()}
    mapped = jax.shard_map(rule, mesh=mesh, in_specs=(specs,), out_specs=specs["v"])
    assert_close(values(step(mapped)(sharded)), values(step(rule)(arrays)), 1e-5)
