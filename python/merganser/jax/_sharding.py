"""Shares a call among a mesh's devices, by its operator's `splits`.

Explicit axes are in an array's type, so the call is traced inside a shard_map. Automatic ones are
known only to the compiler, which asks how to partition it.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import gcd
from typing import Any

import jax
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.core import Primitive
from jax.interpreters import mlir

from merganser._warnings import GatherWarning
from merganser.jax import _debugging, _lowering
from merganser.jax._batching import over_batch_axes
from merganser.jax._call import Call, Outputs
from merganser.ops.shapes import Output
from merganser.ops.spec import Operator
from merganser.ops.splits import Way, plan, warn_of_gather, ways_to_split


def _ways(call: Call, arrays: Sequence[Any]) -> list[Way]:
    if not call.batch_axes:
        return ways_to_split(call.operator, call.arguments(arrays))
    axis, (size, inner, shapes) = call.batch_axes[0], call.peeled(arrays)
    outputs = inner.outputs(shapes)
    summed = [name for name in outputs if name in axis.summed]
    own = {name: 0 for name in (*axis.inputs, *outputs) if name not in summed}
    shifted = [
        way._replace(axes={name: place + (name in own) for name, place in way.axes.items()})
        for way in _ways(inner, shapes)
    ]
    return [Way(own, [size], summed), *shifted]


def is_left_to_compiler() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    is_shared = jax.device_count() > 1 or _has_automatic_axes(mesh)  # perhaps of another backend
    return is_shared and jax.default_backend() in ("cpu", "gpu") and not mesh.manual_axes


def warn_if_partly_manual(operator: str) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and (axes := [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1]):
        _warn_of_all(operator, f"other axes of its mesh are manual or explicit, but not {axes}")


def _warn_of_all(operator: str, reason: str) -> None:
    warnings.warn(
        f"[{operator}] any operand that is sharded over an automatic axis is gathered: {reason}",
        GatherWarning,
        stacklevel=2,
    )


def _has_automatic_axes(mesh: Any) -> bool:
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def can_ask(context: Any, operator: str) -> bool:
    """Whether the program has automatic axes, and the compiler will ask how to partition a call."""
    module = context.module_context
    mesh = getattr(module.axis_context, "abstract_mesh", None)
    if mesh is None:
        if getattr(module.axis_context, "num_devices", 1) > 1:
            _warn_of_all(operator, "the program has no mesh")
        return False
    if not _has_automatic_axes(mesh):
        if any(_has_automatic_axes(x.sharding.mesh) for x in context.avals_in):
            _warn_of_all(operator, "XLA cannot follow the rules inside `auto_axes`")
        return False
    if module.lowering_parameters.for_export:
        _warn_of_all(operator, "an exported program cannot call Python for the rules")
    elif not getattr(jax.config, "jax_use_shardy_partitioner", True):
        _warn_of_all(operator, "only the Shardy partitioner takes the rules")
    else:
        return True
    return False


class _Plan:
    """For each axis of the mesh that shards an operand, the way that it splits the call."""

    def __init__(self, call: Call, arrays: Sequence[Any], shardings: Sequence[Any], mesh: Any):
        sharded: dict[str, dict[str, int]] = {}
        for name, sharding in zip(call.names, shardings, strict=True):
            for axis, entry in enumerate(sharding.spec):
                for mesh_axis in entry if isinstance(entry, tuple) else filter(None, [entry]):
                    sharded.setdefault(mesh_axis, {})[name] = axis
        sizes = [(mesh.shape[mesh_axis], axes) for mesh_axis, axes in sharded.items()]
        chosen = plan(call.operator, _ways(call, arrays), sizes)
        self._ways = {axis: way for axis, way in zip(sharded, chosen, strict=True) if way}
        self._outputs = call.outputs(arrays)
        self.inputs = tuple(map(self._spec, call.names, arrays))
        self.outputs = tuple(map(self._spec, self._outputs, self._outputs.values()))

    def _spec(self, name: str, array: Any) -> jax.P:
        return jax.P(
            *(
                tuple(over for over, way in self._ways.items() if way.axes.get(name) == axis)
                or None
                for axis in range(len(array.shape))
            )
        )

    def joined(self, results: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        """The parts' results, with their terms summed."""

        def join(name: str, x: jax.Array) -> jax.Array:
            for over, way in self._ways.items():
                if name not in way.axes:
                    # The mean of equal values tells JAX that they are so.
                    x = jax.lax.psum(x, over) if name in way.summed else jax.lax.pmean(x, over)
            return x

        return tuple(map(join, self._outputs, results))


def over_explicit_axes(
    run: Callable[..., Sequence[jax.Array]], call: Call, arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next((x.mesh for x in shardings if any(x.spec)), None)
    if mesh is None:
        return run(*arrays)
    _lowering.check(call, arrays)  # so that an error quotes the whole shapes
    chosen = _Plan(call, arrays, shardings, mesh)
    placed = jax.sharding.reshard(
        tuple(arrays), tuple(jax.NamedSharding(mesh, spec) for spec in chosen.inputs)
    )
    results: Sequence[jax.Array] = jax.shard_map(
        lambda *parts: chosen.joined(run(*parts)),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=chosen.inputs,
        out_specs=chosen.outputs,
    )(*placed)
    return results


def _rule(call: Call, arrays: Sequence[Any]) -> SdyShardingRule:
    """A factor for each way, and one that must not be sharded for all else."""
    ways = [way for way in _ways(call, arrays) if min(way.sizes) > 1 and gcd(*way.sizes) > 1]
    unsharded: dict[str, int | None] = {}
    inferred = set()  # the ways whose factor is a whole axis somewhere

    def mapping(name: str, shape: tuple[int, ...]) -> ArrayMapping:
        factors: list[Any] = []
        for axis, size in enumerate(shape):
            own = f"whole{len(unsharded)}"
            index = next((i for i, way in enumerate(ways) if way.axes.get(name) == axis), None)
            if index is None:
                factors.append(own)
                unsharded[own] = None
            elif (rest := size // gcd(*ways[index].sizes)) > 1:  # such as a group of query heads
                factors.append(CompoundFactor(f"way{index}", own))
                unsharded[own] = rest
            else:
                factors.append(f"way{index}")
                inferred.add(index)
        return ArrayMapping(*factors)

    outputs = call.outputs(arrays)
    inputs = tuple(mapping(name, x.shape) for name, x in zip(call.names, arrays, strict=True))
    results = tuple(mapping(name, x.shape) for name, x in outputs.items())
    sizes: dict[str, Any] = {factor: size for factor, size in unsharded.items() if size}
    for index, way in enumerate(ways):
        if index not in inferred:
            sizes[f"way{index}"] = gcd(*way.sizes)
    return SdyShardingRule(inputs, results, need_replication_factors=tuple(unsharded), **sizes)


def _remade(
    platform: str, operators: Mapping[str, Operator], call: Call, parts: Sequence[jax.Array]
) -> list[jax.Array]:
    given = dict(zip(call.names, parts, strict=True))
    if call.operator.remade:
        forward = operators[call.operator.name.removesuffix("_backward")]
        inputs = {name: x for name, x in given.items() if name in forward.names}
        again, arrays = Call(forward, tuple(inputs), call.options), list(inputs.values())
        outputs = again.outputs(arrays)
        made = dict(
            zip(outputs, _lowering.custom_call(platform, again, arrays, outputs), strict=True)
        )
        given |= {name: made[name] for name in call.operator.remade}
    return list(given.values())


def named_sharding(operator: str, name: str, operand: Any, mesh: Any) -> Any:
    """The operand's sharding by the mesh's axes. The compiler may shard over a part of one, which
    JAX has no name for, and would raise on."""
    slices = operand.sharding.devices_indices_map(operand.shape)
    # How far along each of the operand's axes one step along each of the mesh's leads.
    steps = {
        over: [part.start or 0 for part in slices[np.moveaxis(mesh.devices, place, -1).flat[1]]]
        for place, over in enumerate(mesh.axis_names)
        if mesh.shape[over] > 1
    }
    longest_first = sorted(steps, key=lambda over: -sum(steps[over]))
    spec = [
        tuple(over for over in longest_first if steps[over][axis] == sum(steps[over]) > 0) or None
        for axis in range(operand.ndim)
    ]
    named = jax.NamedSharding(mesh, jax.P(*spec))
    if named.is_equivalent_to(operand.sharding, operand.ndim):
        return named
    warn_of_gather(operator, name, "it is sharded over a part of a mesh's axis")
    return jax.NamedSharding(mesh, jax.P())


def lower(
    platform: str, operators: Mapping[str, Operator], context: Any, *values: Any, call: Call
) -> Any:
    if not can_ask(context, call.operator.name):
        return _lowering.rule_for(platform)(context, *values, call=call)
    outputs = call.outputs(context.avals_in)
    backward = operators.get(f"{call.operator.name}_backward")

    def run_one(call: Call, parts: Sequence[jax.Array], own: Outputs) -> Sequence[jax.Array]:
        return _lowering.custom_call(platform, call, _remade(platform, operators, call, parts), own)

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> Any:
        named = [
            named_sharding(call.operator.name, name, x, mesh)
            for name, x in zip(call.names, operands, strict=True)
        ]
        chosen = _Plan(call, operands, named, mesh)
        of_inputs, of_outputs = (
            tuple(jax.NamedSharding(mesh, spec) for spec in specs)
            for specs in (chosen.inputs, chosen.outputs)
        )
        # Those of the whole call, for a part's own might be others.
        own = {
            name: Output(sharding.shard_shape(x.shape), x.dtype)
            for (name, x), sharding in zip(outputs.items(), of_outputs, strict=True)
        }

        def run(*parts: jax.Array) -> tuple[jax.Array, ...]:
            results = over_batch_axes(run_one, call, parts, own)
            # Only a backward pass that is moved off the mesh would read those, and wrongly.
            return chosen.joined(
                [
                    _debugging.poisoned(x) if backward and name in backward.remade else x
                    for name, x in zip(own, results, strict=True)
                ]
            )

        return mesh, run, of_outputs, of_inputs

    function: Any = custom_partitioning(
        lambda *arrays: tuple(
            over_batch_axes(partial(_lowering.custom_call, platform), call, arrays, outputs)
        )
    )
    rule = _rule(call, context.avals_in)
    function.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    return mlir.lower_fun(function, multiple_results=True)(context, *values)


def needs_devices(primitive: Primitive) -> None:
    """JAX tells a lowering of its mesh only on request, and has no public way to ask."""
    prim_requires_devices_during_lowering.add(primitive)
