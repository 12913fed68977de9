"""The commonest eager call, as straight code: plain tensors that need no copy, and no gradient.

A small kernel's launch costs the host 6 microseconds, and loops over an operator's fields would add
as many. So, as `dataclasses` does, this writes each operator's function out. For softmax:

    def shortcut(arguments):
        x = arguments["x"]
        implementation = arguments["implementation"]
        if not (type(x) in PLAIN and ... and x.is_contiguous() and ...): return None
        outputs = outputs_of(arguments)
        out = outputs.get("out")
        if out is not None and out.numel() > LARGE: check(arguments)
        if out is not None: outputs["out"] = out = empty_like(out) if ... else empty(out, x)
        run("softmax", None, x, implementation, out)
        return [*outputs.values()]
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch

from merganser import _native
from merganser.ops.spec import FLOAT_DTYPES, Arguments, Operator, Output
from merganser.torch._launch import check, empty, workspace_for
from merganser.torch._limits import LARGE, PLAIN_TENSORS

Shortcut = Callable[[Arguments], list[torch.Tensor] | None]
"""Returns an operator's results, or None if the call must go the general way."""

_PLAIN_TENSOR = (
    "type({0}) in PLAIN and not "
    "({0}.is_meta or {0}.is_neg() or {0}.requires_grad and is_grad_enabled())"
)
_IS_LARGE = "{0} is not None and (prod({0}.shape) if type({0}) is Output else {0}.numel()) > LARGE"


def _contiguous(operator: Operator) -> tuple[str, ...]:
    return *operator.dense, *operator.dense_rows, *operator.aligned_rows


def _condition(operator: Operator, field: _native.Field) -> str:
    if field.name in operator.dtype_options:
        test = f"type({{0}}) is str and {{0}} in {FLOAT_DTYPES}"
    elif field.type != "Tensor":
        test = f"type({{0}}) is {field.type}"
    elif field.name in _contiguous(operator):
        test = _PLAIN_TENSOR + " and {0}.is_contiguous()"
    else:
        test = _PLAIN_TENSOR
    if field.name in operator.aligned_rows:
        test += " and {0}.data_ptr() % 16 == 0"
    return ("{0} is None or " * field.optional + test).format(field.name)


def _body(operator: Operator) -> list[str]:
    first = operator.fields[0].name
    values = ", ".join(field.name for field in operator.fields)
    lines = [f"{name} = arguments[{name!r}]" for name in operator.names]
    conditions = " and ".join(f"({_condition(operator, p)})" for p in operator.parameters)
    lines.append(f"if not ({conditions}): return None")
    lines.append("outputs = outputs_of(arguments)")
    outputs = [field.name for field in operator.fields if field.role == "output"]
    lines += [f"{name} = outputs.get({name!r})" for name in outputs]
    if outputs:
        lines.append(f"if {' or '.join(map(_IS_LARGE.format, outputs))}: check(arguments)")
    for name in outputs:
        is_model = f"type({name}) is not Output and {name}.is_contiguous()"
        if first in _contiguous(operator):
            is_model = f"{name} is {first} or {is_model}"
        made = f"empty_like({name}) if {is_model} else empty({name}, {first})"
        lines.append(f"if {name} is not None: outputs[{name!r}] = {name} = {made}")
    needs_workspace = operator.name in _native.WITH_WORKSPACE
    workspace = f"workspace_for({operator.name!r}, {values})" if needs_workspace else "None"
    lines.append(f"run({operator.name!r}, {workspace}, {values})")
    lines += [f"increment_version({name})" for name in operator.updated]
    updated = "".join(f", {name}.detach()" for name in operator.updated)
    return [*lines, f"return [*outputs.values(){updated}]"]


def make_shortcut(operator: Operator) -> Shortcut:
    names: dict[str, Any] = {
        "LARGE": LARGE,
        "PLAIN": PLAIN_TENSORS,
        "Output": Output,
        "check": partial(check, operator),
        "empty": empty,
        "empty_like": torch.empty_like,
        "increment_version": torch.autograd.graph.increment_version,
        "is_grad_enabled": torch.is_grad_enabled,
        "outputs_of": operator.outputs,
        "prod": prod,
        "run": _native.run,
        "workspace_for": workspace_for,
    }
    source = "\n    ".join(["def shortcut(arguments):", *_body(operator)])
    exec(compile(source, f"<shortcut of {operator.name}>", "exec"), names)
    shortcut: Shortcut = names["shortcut"]
    return shortcut
