"""An operator's outputs, by the formulas that its C++ definition states. See src/core/outputs.h.

Sizes meet only Python's operators here, so a tracer's symbols stay symbols.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import add, floordiv, mul, sub
from typing import Any, NamedTuple

from merganser import _native

_Formula = tuple[str, ...]
_Statement = tuple[tuple[str, _Formula, tuple[_Formula, ...], str], ...]
"""Each output's name, condition, shape and dtype."""

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": add,
    "-": sub,
    "*": mul,
    "/": floordiv,
    "max": max,
    "<=": lambda a, b: 1 if a <= b else 0,
    "broadcast": lambda a, b: b if a == 1 else a,
}


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _evaluate(formula: _Formula, symbols: Sequence[Any]) -> Any:
    stack: list[Any] = []
    for token in formula:
        if token in _OPERATIONS:
            right = stack.pop()
            stack.append(_OPERATIONS[token](stack.pop(), right))
        else:
            stack.append(symbols[int(token[1:])] if token[0] == "s" else int(token))
    return stack[0]


@cache
def _ask_library(operator: str, requests: Any, values: Any) -> _Statement:
    made = [field.name for field in _native.FIELDS[operator] if field.role == "output"]
    return tuple(
        (name, tuple(when.split()), tuple(tuple(size.split()) for size in shape), dtype)
        for name, when, shape, dtype in _native.outputs(operator, dict(requests), *values)
        if name in made
    )


def _statement(operator: str, requests: Any, values: Any) -> _Statement:
    return _ask_library(operator, requests, values)


# As torch.compiler.assume_constant_result, which would import all of Dynamo: run it while tracing.
_statement._dynamo_marked_constant = True  # type: ignore[attr-defined]


def plain_name(value: Any) -> str:
    return str(value).removeprefix("torch.")


def described(array: Any) -> tuple[str, tuple[int, ...]]:
    """As the library takes a contiguous tensor that does not exist."""
    return plain_name(array.dtype), tuple(array.shape)


def outputs_of(
    operator: str,
    fields: Sequence[_native.Field],
    requests: Sequence[str],
    arguments: Mapping[str, Any],
) -> dict[str, Output]:
    """`requests` names the arguments that are no field. A bad shape is left to the call."""
    symbols: list[Any] = []
    values: list[Any] = []
    for field in fields:
        value = arguments.get(field.name)
        if field.role == "output":
            value = ("float32", ())  # It is not read.
        elif value is None or field.type == "float":
            value = None
        elif field.type == "Tensor":
            first = len(symbols)
            symbols.extend(value.shape)
            value = (plain_name(value.dtype), tuple(range(first, len(symbols))))
        elif field.type == "int":
            symbols.append(value)
            value = len(symbols) - 1
        values.append(value)
    asked = [
        (n, plain_name(arguments[n])) for n in requests if arguments.get(n) not in (None, False)
    ]
    return {
        name: Output(tuple([_evaluate(size, symbols) for size in shape]), dtype)
        for name, when, shape, dtype in _statement(operator, tuple(asked), tuple(values))
        if _evaluate(when, symbols)
    }
