"""An operator in `torch.ops.merganser`, which is how compilers and tensor subclasses see it."""

from typing import Any

import torch

from merganser._native import Field
from merganser.ops.spec import Arguments, Operator
from merganser.torch._autograd import Rule
from merganser.torch._launch import empty, launch, with_updated

# Library.define and impl cost a few microseconds a call, a fraction of torch.library.custom_op.
_LIBRARY = torch.library.Library("merganser", "DEF")


def _schema(operator: Operator) -> str:
    def declared(field: Field) -> str:
        written = f"({field.name}!)" if field.role == "updated" else ""
        kind = "SymInt" if field.name in operator.sizes else field.type
        return f"{kind}{written}{'?' if field.optional else ''} {field.name}"

    # torch.compile takes an operator that writes an input only with a fixed number of results.
    fixed = ", ".join("Tensor" for field in operator.fields if field.role == "output")
    results = f"({fixed})" if operator.updated else "Tensor[]"
    return f"{operator.name}({', '.join(map(declared, operator.parameters))}) -> {results}"


def _fake(operator: Operator, arguments: dict[str, Any]) -> list[torch.Tensor]:
    first = arguments[operator.fields[0].name]
    # One meta tensor among real ones also leads here, and must not pass for a result.
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor) and value.device != first.device:
            complaint = f"expected device {first.device}, got {value.device}"
            raise ValueError(f"[{operator.name}] {name}: {complaint}")
    return [empty(output, first) for output in operator.outputs(arguments).values()]


def define(operator: Operator, rule: Rule) -> None:
    def as_declared(outputs: list[torch.Tensor]) -> Any:
        if not operator.updated:
            return outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def run(*values: Any) -> Any:
        return as_declared(launch(operator, operator.by_name(values)))

    def fake(*values: Any) -> Any:
        return as_declared(_fake(operator, operator.by_name(values)))

    name = f"merganser::{operator.name}"
    _LIBRARY.define(_schema(operator), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(operator.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(name, fake, lib=_LIBRARY)
    if not operator.updated:
        torch.library.register_autograd(name, rule.backward, setup_context=rule.save, lib=_LIBRARY)


def dispatch(operator: Operator, arguments: Arguments) -> list[torch.Tensor]:
    """The results, given the arguments in the order of the operator's parameters."""
    outputs = getattr(torch.ops.merganser, operator.name).default(*arguments.values())
    listed = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs or ())
    return with_updated(operator, arguments, listed)
