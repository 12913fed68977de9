"""Turns an operator's spec into a JAX primitive that lowers to src/bindings/xla.cpp."""

import ctypes
import os
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tvm_ffi
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from merganser import _native, install_prefix
from merganser.jax import _rules
from merganser.jax._rules import Call
from merganser.masks._blocks import CACHED_MASKS, compiled
from merganser.ops.spec import Operator

_TARGET = "merganser"
_DETERMINISM = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1)?(\s|$)", re.IGNORECASE
)

_handlers = ctypes.CDLL(str(install_prefix() / "lib" / "libmerganser_xla.so"))
jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handlers.merganser_xla_cpu), "cpu")
jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handlers.merganser_xla_cuda), "CUDA")


class JaxFrontend:
    array_types: tuple[type, ...] = (jax.Array, np.ndarray)
    symbol_types: tuple[type, ...] = ()
    returns_updated = True

    def __init__(self) -> None:
        self._jitted: dict[Operator, Any] = {}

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
        primitive = Primitive(f"merganser_{operator.name}")
        primitive.multiple_results = True

        def bind(call: Call, *arrays: jax.Array) -> Any:
            return primitive.bind(*arrays, call=call)

        def apply(call: Call, *arrays: jax.Array) -> Any:
            return bind(call, *_varying_alike(arrays))

        def run_eagerly(*arrays: jax.Array, call: Call) -> Any:
            with jax.disable_jit(False):
                return self._jitted[operator](call, *arrays)

        apply.__name__ = primitive.name
        self._jitted[operator] = jax.jit(apply, static_argnums=0)
        primitive.def_impl(run_eagerly)
        primitive.def_abstract_eval(_abstract_outputs)
        ad.primitive_jvps[primitive] = partial(
            _rules.differentiate, _rules.with_gradient(self, bind)
        )
        batching.primitive_batchers[primitive] = partial(_rules.batch, bind)
        for platform in ("cpu", "cuda"):
            rule = mlir.lower_fun(partial(_custom_call, platform), multiple_results=True)
            mlir.register_lowering(primitive, rule, platform=platform)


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


def _values(call: Call, arrays: Sequence[Any]) -> list[Any]:
    """The call's values for the library, with each tensor as a (dtype, shape)."""

    def described(array: Any) -> tuple[str, tuple[int, ...]]:
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            raise NotImplementedError(
                f"[{call.operator.name}] needs fixed shapes, got {array.shape}"
            )
        return np.dtype(array.dtype).name, tuple(array.shape)

    outputs = {name: described(output) for name, output in call.outputs(arrays).items()}
    return call.operator.values(call.arguments([described(array) for array in arrays]), outputs)


def _abstract_outputs(*arrays: Any, call: Call) -> list[jax.core.ShapedArray]:
    _native.workspace_size(call.operator.name, *_values(call, arrays))  # Bad arguments raise here.
    # Made from an input, so that inside shard_map they vary over the same axes.
    whole = arrays[0].sharding.update(spec=jax.P())
    return [
        arrays[0].update(shape, np.dtype(dtype), weak_type=False, sharding=whole)
        for shape, dtype in call.outputs(arrays).values()
    ]


def _custom_call(platform: str, *arrays: jax.Array, call: Call) -> Sequence[jax.Array]:
    operator, values, outputs = call.operator, _values(call, arrays), call.outputs(arrays)
    # Refuse now what would fail at run time. A program may be exported for a GPU that is not here.
    if platform == "cpu" or len(_native.devices()) > 1:
        _native.select(operator.name, tvm_ffi.device(platform, 0), *values)
    workspace = _native.workspace_size(operator.name, *values) if platform == "cuda" else 0

    results = [
        jax.ShapeDtypeStruct(*output) for output in (*outputs.values(), ((workspace,), np.uint8))
    ]
    attributes = {
        name: value for name, value in call.options if name not in operator.python_options
    }
    attributes |= {"op": operator.name, "operands": ",".join([*call.names, *outputs])}
    aliases = {call.names.index(name): list(outputs).index(name) for name in operator.updated}
    return jax.ffi.ffi_call(_TARGET, results, input_output_aliases=aliases)(*arrays, **attributes)[
        :-1
    ]


FRONTEND = JaxFrontend()
