"""Operators on sharded JAX arrays against one device."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import merganser.jax as mg
from cases import kda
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


def merges_sharded_rows(record, arguments, axes):
    """The backward pass of a matrix product takes its batches as further rows, and the compiler
    cannot keep any but the first of merged axes sharded."""
    rows = {"gemm": "a", "linear": "x", "gated_linear": "x", "mlp": "x"}.get(record.name)
    return rows in axes and 0 < axes[rows] < arguments[rows].ndim - 1


def values(results):
    return [x.nan_to_num() for x in to_torch(jax.tree.leaves(results))]


@each_kind_of_axis
@pytest.mark.parametrize("record", SPLIT)
def test_each_way_matches_one_device_without_a_gather(record, kind):
    mesh, cases = mesh_of(kind), shardings(record)
    assert cases
    for arguments, axes in cases:
        arrays, options = split(arguments, "cpu")
        step = jax.jit(with_gradients(record, arguments, options))
        expected = step(arrays)
        sharded = {name: placed(x, mesh, axes.get(name)) for name, x in arrays.items()}
        with jax.set_mesh(mesh):
            compiled = step.lower(sharded).compile()
        if kind == AxisType.Explicit or not merges_sharded_rows(record, arguments, axes):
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
