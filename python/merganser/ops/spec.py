"""What an operator tells the front ends, and what they offer it.

The names and types of its arguments come from the field list in its C++ definition.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import MethodType
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar, cast

from merganser import _native

Array = TypeVar("Array")
Arguments = Mapping[str, Any]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# What each type of option accepts, and the plain type that it is passed on as.
_OPTION_TYPES: dict[str, tuple[tuple[type, ...], type]] = {
    "bool": ((int, Integral), bool),
    "int": ((int, Integral), int),
    "float": ((float, int, Real), float),
    "str": ((str,), str),
}


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    """A dtype's name, or the dtype of an input."""


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    outputs: Callable[[Arguments], tuple[Output, ...]]
    """Shapes from shapes. It must tolerate bad ones, which the library then reports."""
    dense_rows: tuple[str, ...] = ()
    """Inputs that are worth a copy if their last axis is not contiguous."""

    @property
    def fields(self) -> tuple[_native.Field, ...]:
        return _native.FIELDS[self.name]

    @property
    def parameters(self) -> tuple[_native.Field, ...]:
        return tuple(field for field in self.fields if field.role != "output")

    def checked(self, arguments: Arguments, array_types: tuple[type, ...]) -> dict[str, Any]:
        """The arguments in field order, or a TypeError that names the wrong one."""
        result = {}
        for field in self.parameters:
            value = arguments[field.name]
            if value is not None or not field.optional:
                accepted, plain = _OPTION_TYPES.get(field.type, (array_types, None))
                if not isinstance(value, accepted):
                    got = f"{type(value).__module__}.{type(value).__name__}".removeprefix(
                        "builtins."
                    )
                    raise TypeError(f"[{self.name}] {field.name}: expected {field.type}, got {got}")
                value = value if plain is None else plain(value)
            result[field.name] = value
        return result

    def values(self, arguments: Arguments, outputs: Sequence[Any]) -> list[Any]:
        """A value for each field, as the library takes them."""
        remaining = iter(outputs)
        return [
            next(remaining) if field.role == "output" else arguments[field.name]
            for field in self.fields
        ]


class Frontend(Protocol[Array]):
    def call(self, operator: Operator, /, **arguments: Any) -> tuple[Array, ...]: ...

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array: ...

    def register(self, operator: Operator) -> None: ...


def export(
    frontend: Frontend[Array],
    function: Callable[Concatenate[Frontend[Array], _Parameters], _Result],
    *operators: Operator,
) -> Callable[_Parameters, _Result]:
    """Makes a public function, with its signature and docstring, for one framework."""
    for operator in operators:
        frontend.register(operator)
    public = MethodType(function, frontend)
    setattr(frontend, function.__name__, public)  # where pickle looks for it
    return cast(Callable[_Parameters, _Result], public)


def shape_of(array: Any) -> tuple[int, ...]:
    """Empty for what is no array, which the front end then reports."""
    return tuple(getattr(array, "shape", ()))
