"""The compiled library, reached through TVM-FFI. See src/bindings/tvm_ffi.cpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tvm_ffi

from merganser import install_prefix

# TVM-FFI would otherwise report this one as a RuntimeError.
tvm_ffi.register_error("NotImplementedError", NotImplementedError)

_library = tvm_ffi.load_module(str(install_prefix() / "lib" / "libmerganser_tvm_ffi.so"))

run = _library["run"]
"""run(operator, workspace, *values), with a value for each of the operator's fields."""

bind = _library["bind"]
"""bind(operator, numbers of fields, *values): `run`, as a function of a workspace and those."""

hash_layouts = _library["hash_layouts"]
"""hash_layouts(*tensors or None): of their shapes, strides, dtypes, devices and alignment."""
hash_layouts.release_gil = False

workspace_size = _library["workspace_size"]
"""workspace_size(operator, *values). A tensor may be given as (dtype name, shape)."""

select = _library["select"]
"""select(operator, tvm_ffi.Device, *values): the name of the variant that would run."""

select_for_capability = _library["select_for_capability"]
"""As `select`, with a compute capability such as 90 for the device. It needs no GPU."""


@dataclass(frozen=True)
class Field:
    name: str
    role: Literal["input", "updated", "output", "option"]
    type: Literal["Tensor", "bool", "int", "float", "str"]
    optional: bool


@dataclass(frozen=True)
class Device:
    device: str
    name: str
    capability: int
    multiprocessors: int
    refusals: dict[str, str]
    """For "operator.variant", why it cannot run on this device."""


def _plain(value: Any) -> Any:
    """Python's containers and strings in place of TVM-FFI's, which torch.compile cannot read."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, Sequence) else value


_operators = _plain(_library["describe_operators"]())

FIELDS: dict[str, tuple[Field, ...]] = {
    name: tuple(Field(**field) for field in record["fields"]) for name, record in _operators.items()
}

VARIANTS: dict[str, dict[str, str]] = {
    name: {variant["name"]: variant["summary"] for variant in record["variants"]}
    for name, record in _operators.items()
}
"""For each operator, its variants' names and summaries, fastest first."""

OPT_IN = {
    f"{name}.{variant['name']}"
    for name, record in _operators.items()
    for variant in record["variants"]
    if variant["opt_in"]
}
"""Each "operator.variant" that runs only when a call names it."""

WITH_WORKSPACE = {name for name, record in _operators.items() if record["uses_workspace"]}


def outputs(operator: str, requests: Mapping[str, str], *values: Any) -> Any:
    """The name, condition, shape and dtype of each output. Sizes are given as symbols' numbers."""
    return _plain(_library["outputs"](operator, requests, *values))


def build() -> dict[str, str]:
    return dict(_plain(_library["describe_build"]()))


def driver_problem() -> str | None:
    """What is wrong with an installed driver that is too old or broken, and so shows no GPU."""
    problem = _library["driver_problem"]()
    return None if problem is None else str(problem)


def devices() -> list[Device]:
    """The CPU, and then each GPU."""
    return [Device(**record) for record in _plain(_library["describe_devices"]())]


Findings = tuple[list[dict[str, Any]], list[str]]
"""Entries with the keys of a tuning file, and warnings about them."""


def _findings(record: Any) -> Findings:
    return _plain(record["entries"]), _plain(record["warnings"])


def read_tuning(path: str) -> Findings:
    return _findings(_library["read_tuning"](path))


def apply_tuning(text: str) -> None:
    """Puts the text of a tuning file in force, in place of the last."""
    _library["apply_tuning"](text)


def start_autotune() -> None:
    _library["start_autotune"]()


def finish_autotune() -> Findings:
    return _findings(_library["finish_autotune"]())
