"""Turns an operator's spec into a JAX primitive that lowers to src/bindings/xla.cpp."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import tvm_ffi
from jax.extend.core import Primitive
from jax.interpreters import mlir

from merganser import _native, install_prefix
from merganser.ops.spec import Operator

_TARGET = "merganser"

_handlers = ctypes.CDLL(str(install_prefix() / "lib" / "libmerganser_xla.so"))
jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handlers.merganser_xla_cpu), "cpu")
jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handlers.merganser_xla_cuda), "CUDA")

# A primitive's static parameters: the names of the arrays given, and the options that are set.
Names = tuple[str, ...]
Options = tuple[tuple[str, Any], ...]


class JaxFrontend:
    def __init__(self) -> None:
        self._jitted: dict[Operator, Any] = {}

    def call(self, operator: Operator, /, **arguments: Any) -> tuple[jax.Array, ...]:
        checked = operator.checked(arguments, (jax.Array, np.ndarray))
        given = [field for field in operator.parameters if checked[field.name] is not None]
        names = tuple(field.name for field in given if field.role == "input")
        options = tuple((f.name, checked[f.name]) for f in given if f.role == "option")
        arrays = [checked[name] for name in names]
        return tuple(self._jitted[operator](*arrays, names=names, options=options))

    def __reduce__(self) -> str:
        return "FRONTEND"

    def reshape(self, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return array.reshape(shape)

    def register(self, operator: Operator) -> None:
        primitive = Primitive(f"merganser_{operator.name}")
        primitive.multiple_results = True

        def bind(*arrays: jax.Array, names: Names, options: Options) -> Any:
            return primitive.bind(*_varying_alike(arrays), names=names, options=options)

        def run_eagerly(*arrays: jax.Array, names: Names, options: Options) -> Any:
            with jax.disable_jit(False):
                return self._jitted[operator](*arrays, names=names, options=options)

        bind.__name__ = primitive.name
        self._jitted[operator] = jax.jit(bind, static_argnames=("names", "options"))
        primitive.def_impl(run_eagerly)
        primitive.def_abstract_eval(partial(_abstract_outputs, operator))
        for platform in ("cpu", "cuda"):
            rule = mlir.lower_fun(partial(_custom_call, operator, platform), multiple_results=True)
            mlir.register_lowering(primitive, rule, platform=platform)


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


def _trace(
    operator: Operator, arrays: Sequence[Any], names: Names, options: Options
) -> tuple[list[jax.core.ShapedArray], list[Any]]:
    """The outputs' types, and the call's values with each tensor as a (dtype, shape)."""

    def described(array: Any) -> tuple[str, tuple[int, ...]]:
        return array.dtype.name, tuple(array.shape)

    arguments = dict.fromkeys(field.name for field in operator.parameters) | dict(options)
    outputs = [
        jax.core.ShapedArray(shape, np.dtype(dtype))
        for shape, dtype in operator.outputs(arguments | dict(zip(names, arrays, strict=True)))
    ]
    arguments.update(zip(names, map(described, arrays), strict=True))
    return outputs, operator.values(arguments, [described(output) for output in outputs])


def _abstract_outputs(
    operator: Operator, *arrays: Any, names: Names, options: Options
) -> list[jax.core.ShapedArray]:
    outputs, values = _trace(operator, arrays, names, options)
    _native.workspace_size(operator.name, *values)  # Bad arguments raise here, while tracing.
    # Made from an input, so that inside shard_map they vary over the same axes.
    whole = arrays[0].sharding.update(spec=jax.P())
    return [arrays[0].update(o.shape, o.dtype, weak_type=False, sharding=whole) for o in outputs]


def _custom_call(
    operator: Operator, platform: str, *arrays: jax.Array, names: Names, options: Options
) -> Sequence[jax.Array]:
    outputs, values = _trace(operator, arrays, names, options)
    # Refuse now what would fail at run time. A program may be exported for a GPU that is not here.
    if platform == "cpu" or len(_native.devices()) > 1:
        _native.select(operator.name, tvm_ffi.device(platform, 0), *values)
    workspace = _native.workspace_size(operator.name, *values) if platform == "cuda" else 0

    results = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs]
    output_names = [field.name for field in operator.fields if field.role == "output"]
    call = jax.ffi.ffi_call(_TARGET, [*results, jax.ShapeDtypeStruct((workspace,), np.uint8)])
    attributes: dict[str, Any] = {
        "op": operator.name,
        "operands": ",".join([*names, *output_names]),
    }
    return call(*arrays, **attributes, **dict(options))[:-1]


FRONTEND = JaxFrontend()
