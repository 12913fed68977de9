"""Turns an operator's spec into a JAX primitive."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from merganser.jax import _lowering, _rules, _sharding
from merganser.jax._rules import Call
from merganser.masks._blocks import CACHED_MASKS, compiled
from merganser.ops.spec import XLA, Operator

_DETERMINISM = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1)?(\s|$)", re.IGNORECASE
)


class JaxFrontend:
    array_types: tuple[type, ...] = (jax.Array, np.ndarray)
    symbol_types: tuple[type, ...] = ()
    returns_updated = True

    def __init__(self) -> None:
        self._jitted: dict[Operator, Any] = {}
        self._operators: dict[str, Operator] = {}

    def __reduce__(self) -> str:
        return "FRONTEND"

    def call(self, operator: Operator, /, **arguments: Any) -> Sequence[jax.Array]:
        if operator.selective and operator.gradient:
            arguments["wanted"] = ""  # until it is differentiated
        checked = operator.checked(self, arguments)
        given = [field for field in operator.parameters if checked[field.name] is not None]
        names = tuple(field.name for field in given if field.type == "Tensor")
        options = tuple((f.name, checked[f.name]) for f in given if f.role == "option")
        return tuple(
            self._jitted[operator](
                Call(operator, names, options), *(checked[name] for name in names)
            )
        )

    def trains_in_place(self, operator: Operator, array: jax.Array) -> bool:
        return True  # XLA makes a copy first if anything else needs the array.

    def is_split(self, array: jax.Array) -> bool:
        if isinstance(array, jax.core.Tracer):
            return bool(jax.typeof(array).sharding.mesh.explicit_axes)
        return isinstance(array, jax.Array) and len(array.devices()) > 1

    def may_be_split(self, array: jax.Array) -> bool:
        is_open = isinstance(array, jax.core.Tracer) and _sharding.is_left_to_compiler()
        return is_open or self.is_split(array)

    def dtype_name(self, dtype: Any) -> str:
        return str(np.dtype(dtype).name)

    def reshape(self, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return array.reshape(shape)

    def broadcast_to(self, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jnp.broadcast_to(array, shape)

    def as_bytes(self, booleans: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(booleans.astype(np.uint8), jnp.float8_e4m3fn)

    def block_mask(
        self, description: str, queries: int, keys: int, beside: jax.Array
    ) -> Sequence[Any]:
        if isinstance(beside, jax.core.Tracer | np.ndarray):
            return compiled(description, queries, keys)  # constants of the program
        devices = beside.devices()
        return _block_mask(description, queries, keys, devices.pop() if len(devices) == 1 else None)

    def wants_determinism(self) -> bool:
        return _DETERMINISM.search(os.environ.get("XLA_FLAGS", "")) is not None

    def sum_to(self, array: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        aligned = (1,) * (array.ndim - len(shape)) + shape
        axes = tuple(axis for axis, size in enumerate(aligned) if size != array.shape[axis])
        return array.sum(axes).reshape(shape).astype(dtype)

    def register(self, operator: Operator) -> None:
        if operator in self._jitted:
            return
        self._operators[operator.name] = operator
        whole, shared = (Primitive(f"merganser_{operator.name}{end}") for end in ("", "_shared"))

        def bind(call: Call, *arrays: jax.Array) -> Any:
            # The compiler knows by itself how to partition plain XLA.
            is_shared = call.implementation != XLA and _sharding.is_left_to_compiler()
            return (shared if is_shared else whole).bind(*arrays, call=call)

        def apply(call: Call, *arrays: jax.Array) -> Any:
            return _sharding.over_explicit_axes(
                lambda *parts: bind(call, *_varying_alike(parts)), call, arrays
            )

        def run_eagerly(*arrays: jax.Array, call: Call) -> Any:
            with jax.disable_jit(False):
                return self._jitted[operator](call, *arrays)

        apply.__name__ = whole.name
        self._jitted[operator] = jax.jit(apply, static_argnums=0)
        _sharding.needs_devices(shared)
        for primitive in (whole, shared):
            primitive.multiple_results = True
            primitive.def_impl(run_eagerly)
            primitive.def_abstract_eval(_lowering.abstract_outputs)
            ad.primitive_jvps[primitive] = partial(
                _rules.differentiate, _rules.with_gradient(self, bind)
            )
            batching.primitive_batchers[primitive] = partial(_rules.batch, bind)
            mlir.register_lowering(primitive, _lowering.rule_for(None))
        for platform in _lowering.PLATFORMS:
            mlir.register_lowering(whole, _lowering.rule_for(platform), platform=platform)
            rule = partial(_sharding.lower, platform, self._operators)
            mlir.register_lowering(shared, rule, platform=platform)


@lru_cache(CACHED_MASKS)
def _block_mask(description: str, queries: int, keys: int, device: Any) -> Sequence[jax.Array]:
    with jax.ensure_compile_time_eval():
        return [jax.device_put(x, device) for x in compiled(description, queries, keys)]


def _varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, marks each array as varying over the mesh axes that any of them does."""

    def varying(array: jax.Array) -> frozenset[str]:
        kind: Any = jax.typeof(array)
        return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)  # JAX 0.9: vma

    axes = frozenset().union(*map(varying, arrays))
    return [
        jax.lax.pcast(x, tuple(axes - varying(x)), to="varying") if axes != varying(x) else x
        for x in arrays
    ]


FRONTEND = JaxFrontend()
