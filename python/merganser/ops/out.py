"""`out=`, for the public functions whose first result is their operator's output `out`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate

from merganser.ops.spec import Array, Frontend, Operator, export


def export_with_out(
    frontend: Frontend[Array],
    function: Callable[Concatenate[Frontend[Array], ...], Any],
    *operators: Operator,
) -> Callable[..., Any]:
    """As `export`, with one more keyword. `function` need not know of it: it is given a front end
    whose calls write there."""
    signature = inspect.signature(function)
    _, leading, *_ = signature.parameters

    @wraps(function)
    def public(frontend: Frontend[Array], /, *given: Any, out: Any = None, **named: Any) -> Any:
        if out is None:
            return function(frontend, *given, **named)
        first = given[0] if given else named.get(leading)
        results = function(frontend.writing_into(out, first), *given, **named)
        return (out, *results[1:]) if isinstance(results, tuple) else out

    keyword = inspect.Parameter(
        "out",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=function.__annotations__[leading] | None,
    )
    parameters = [*signature.parameters.values(), keyword]
    public.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    for operator in operators:
        if any(field.name == "out" for field in operator.fields):
            frontend.register_into(operator)
    return export(frontend, public, *operators)
