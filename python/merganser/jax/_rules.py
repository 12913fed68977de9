"""Differentiation and batching, derived from an operator's spec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from merganser.ops.spec import Frontend, Operator, Output, no_backward_pass


@dataclass(frozen=True, repr=False)
class Call:
    """What is static in a call: the names of the arrays given, and the options that are set."""

    operator: Operator
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    differentiated: bool = False
    """Whether it is the forward pass of a derivative."""

    def __repr__(self) -> str:
        return ", ".join([*self.names, *(f"{name}={value!r}" for name, value in self.options)])

    @property
    def implementation(self) -> str | None:
        return dict(self.options).get("implementation")

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        absent = dict.fromkeys(self.operator.names)
        return absent | dict(self.options) | dict(zip(self.names, arrays, strict=True))

    def wanting(self, names: Sequence[str]) -> "Call":
        options = dict(self.options)
        if self.operator.selective:
            options["wanted"] = ",".join(names)
        return replace(self, options=tuple(options.items()), differentiated=True)

    def outputs(self, arrays: Sequence[Any]) -> dict[str, Output]:
        results = self.operator.results(self.arguments(arrays))
        return {name: Output(tuple(x.shape), x.dtype) for name, x in results.items()}


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """What a backward pass keeps besides arrays."""

    saved: tuple[tuple[str, Any], ...]
    output_names: tuple[str, ...]


Bind = Callable[..., Sequence[jax.Array]]


def with_gradient(frontend: Frontend[jax.Array], bind: Bind) -> Bind:
    def forward(call: Call, *primals: Any) -> tuple[Sequence[jax.Array], Any]:
        assert call.operator.gradient
        perturbed = [name for name, x in zip(call.names, primals, strict=True) if x.perturbed]
        call.operator.gradient.refuse_constants(call.operator.name, perturbed)
        arrays = [x.value for x in primals]
        training = call.wanting(perturbed)
        outputs = dict(zip(training.outputs(arrays), bind(training, *arrays), strict=True))
        saved = call.operator.gradient.save(frontend, training.arguments(arrays) | outputs)
        kept = {name: x for name, x in saved.items() if isinstance(x, frontend.array_types)}
        rest = tuple((name, x) for name, x in saved.items() if name not in kept)
        # What only training needs goes no further than the residuals.
        returned = tuple(call.outputs(arrays))
        return [outputs[name] for name in returned], (kept, _Static(rest, returned))

    def backward(call: Call, residuals: Any, upstream: Sequence[Any]) -> tuple[Any, ...]:
        assert call.operator.gradient
        kept, static = residuals
        first, *rest = upstream
        first = ad.zeros_like_aval(first.aval) if isinstance(first, SymbolicZero) else first
        given = [first, *(None if isinstance(x, SymbolicZero) else x for x in rest)]
        by_name = dict(zip(static.output_names, given, strict=True))
        gradients = call.operator.gradient.backward(frontend, kept | dict(static.saved), by_name)
        return tuple(gradients.get(name) for name in call.names)

    function = jax.custom_vjp(bind, nondiff_argnums=(0,))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def differentiate(function: Bind, primals: Any, tangents: Any, *, call: Call) -> Any:
    """Brings in the custom VJP only now. Were it around the primitive, `grad` of `vmap` would map
    the backward pass too, and make a weight's gradient for each example before summing them."""
    if call.differentiated or not call.operator.gradient:
        raise no_backward_pass(call.operator.name, twice=call.differentiated)
    given = dict(enumerate(primals))
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return jax.jvp(
        lambda moved: list(function(call, *(given | moved).values())),
        ({i: given[i] for i in moving},),
        (moving,),
    )


def batch(
    bind: Bind, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[Sequence[jax.Array], list[int]]:
    """Folds the mapped axis into the rows or the batch where it can, and otherwise loops."""
    given = dict(zip(call.names, arrays, strict=True))
    mapped = {
        name: jnp.moveaxis(given[name], axis, 0)
        for name, axis in zip(call.names, axes, strict=True)
        if axis is not None
    }
    size = len(next(iter(mapped.values())))
    one = [
        jax.ShapeDtypeStruct(mapped[name].shape[1:], x.dtype) if name in mapped else x
        for name, x in given.items()
    ]
    rowwise, broadcast = call.operator.rowwise, call.operator.broadcast
    outputs = call.outputs(one)
    reaches_outputs = not broadcast or any(name in broadcast for name in mapped)

    if reaches_outputs and all(name in rowwise + broadcast for name in (*mapped, *outputs)):
        jax.eval_shape(lambda *each: bind(call, *each), *one)  # Folding must not hide a bad shape.
        spread = {
            name: jnp.broadcast_to(x, (size, *x.shape))
            for name, x in given.items()
            if name in rowwise and name not in mapped
        }
        rank = 1 + len(next(iter(outputs.values())).shape)
        aligned = {
            name: jnp.expand_dims(x, range(1, 1 + rank - x.ndim))
            for name, x in mapped.items()
            if name in broadcast
        }
        results = bind(call, *(given | spread | mapped | aligned).values())
    elif {*mapped, *outputs} <= set(batched := call.operator.batched(call.arguments(one))):
        jax.eval_shape(lambda *each: bind(call, *each), *one)
        joined = {
            name: jax.lax.collapse(
                mapped[name] if name in mapped else jax.lax.broadcast(x, [size]), 0, 2
            )
            for name, x in given.items()
            if name in batched
        }
        results = [
            x.reshape(size, *output.shape)
            for x, output in zip(
                bind(call, *(given | joined).values()), outputs.values(), strict=True
            )
        ]
    else:
        results = jax.lax.map(lambda each: bind(call, *(given | each).values()), mapped)
    return results, [0] * len(results)
