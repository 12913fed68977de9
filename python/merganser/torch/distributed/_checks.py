"""Refuses a bad call before it is taken apart, so that the error quotes what the caller gave."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from merganser import _native
from merganser.ops import shapes
from merganser.ops.spec import Operator
from merganser.torch._frontend import FRONTEND


def check(function: Callable[..., Any], operator: Operator, /, **given: Any) -> None:
    """Takes the arguments of the operator's public function."""
    bound = signature(function).bind(**given)
    bound.apply_defaults()
    call = operator.checked(FRONTEND, bound.arguments)

    def described(values: dict[str, Any]) -> dict[str, Any]:
        return {n: shapes.described(x) if hasattr(x, "shape") else x for n, x in values.items()}

    values = operator.values(described(call), described(operator.outputs(call)))
    _native.workspace_size(operator.name, *values)
