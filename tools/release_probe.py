"""Records what an installed Merganser offers and computes. tools/release_check.py runs it.

It must work with every earlier release, so the calls come in a file, and use only public functions.
"""

import argparse
import importlib
import inspect
import io
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import merganser
import merganser.torch as mg
from merganser import _native

PUBLIC_PACKAGES = ("torch", "jax", "masks", "compat")
Tensors = dict[str, torch.Tensor]


@dataclass
class Api:
    offers: set[str] = field(default_factory=set)
    """Each a thing that a caller may rely on."""
    demands: dict[str, set[str]] = field(default_factory=dict)
    """Each function's arguments with no default."""

    def add_function(self, name: str, function: Callable[..., Any]) -> None:
        self.demands[name] = set()
        for position, p in enumerate(inspect.signature(function).parameters.values()):
            if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                self.offers.add(f"{name}: any {p.kind.description} arguments")
                continue
            if p.kind != p.POSITIONAL_ONLY:
                self.offers.add(f"{name}: {p.name} by name")
            if p.kind != p.KEYWORD_ONLY:
                self.offers.add(f"{name}: {p.name} as argument {position}")
            if p.default is p.empty:
                self.demands[name].add(p.name)
            else:
                default = re.sub(" at 0x[0-9a-f]+", "", repr(p.default))
                self.offers.add(f"{name}: {p.name}={default}")

    def add(self, name: str, value: Any) -> None:
        self.offers.add(name)
        if inspect.isroutine(value) or (inspect.isclass(value) and _is_ours(value.__init__)):
            self.add_function(name, value)
        for member in vars(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                self.add(f"{name}.{member}", getattr(value, member))

    def add_header(self, path: Path) -> None:
        """Designated initialisers make the order of a struct's members part of the interface."""
        text = re.sub("//.*", "", path.read_text())
        self.offers |= {
            f"{path.name}: {x}()" for x in re.findall(r"MERGANSER_API[^;({]*?(\w+)\(", text)
        }
        for name, body in re.findall(
            r"^struct (?:MERGANSER_API )?(\w+) \{(.*?)^\};", text, re.M | re.S
        ):
            members = re.findall(r"^  ([\w:<>, ]+?) (\w+)( = [^;]+|\{\})?;", body, re.M)
            for position, (kind, member, default) in enumerate(members):
                self.offers.add(f"{path.name}: {kind} {name}::{member}{default}")
                self.offers |= {
                    f"{path.name}: {name}::{member} after {x[1]}" for x in members[:position]
                }


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("merganser")


def _public_modules(package: ModuleType) -> Iterator[ModuleType]:
    yield package
    for child in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if child.name in PUBLIC_PACKAGES if package is merganser else child.name[0] != "_":
            yield from _public_modules(importlib.import_module(f"{package.__name__}.{child.name}"))


def describe_api() -> Api:
    api = Api()
    for module in _public_modules(merganser):
        own = [
            n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__
        ]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            api.add(f"{module.__name__}.{name}", getattr(module, name))
    # Exported JAX programs name operators and fields, and tuning files name variants.
    for operator, fields in _native.FIELDS.items():
        api.offers |= {f"operator {operator}: {f.role} {f.name}" for f in fields}
        api.offers |= {f"operator {operator}: variant {x}" for x in _native.VARIANTS[operator]}
    for header in (merganser.install_prefix() / "include" / "merganser").glob("*.h"):
        api.add_header(header)
    return api


def _saved(arguments: dict[str, Any]) -> bytes:
    """Each call by itself, for an older release may lack the class of an argument."""
    for value in arguments.values():
        if hasattr(value, "rule"):  # The tests' own statement of a mask, which is a closure.
            del value.rule
    torch.save(arguments, file := io.BytesIO())
    return file.getvalue()


@cache
def _suite() -> Any:
    """The test suite's records, which only the checkout's own release can import."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    return importlib.import_module("cases")


def _leaves(record: Any, sample: Any) -> list[str]:
    trains = record.operator.gradient and sample.differentiable
    return list(_suite().differentiable(record, sample.make())) if trains else []


def small_samples(operators: list[str]) -> list[dict[str, Any]]:
    cases, calls = _suite(), []
    for record in cases.PUBLIC:
        for sample in record.samples if not operators or record.name in operators else ():
            if sample.small:
                arguments = sample.make()
                leaves = _leaves(record, sample)
                call = {"operator": record.name, "sample": sample.name, "leaves": leaves}
                calls.append(call | {"arguments": _saved(arguments), "tolerance": sample.tolerance})
    return calls


def _results(call: dict[str, Any], arguments: dict[str, Any]) -> Tensors:
    """The outputs, the arguments as the call leaves them (states among them), and the gradients."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in call["leaves"]}
    returned = getattr(mg, call["operator"])(**arguments | leaves)
    outputs = [returned] if isinstance(returned, torch.Tensor) else list(returned or ())
    results = {f"output {i}": x for i, x in enumerate(outputs)}
    results |= {f"{n} afterwards": x for n, x in arguments.items() if isinstance(x, torch.Tensor)}
    return {name: x.detach() for name, x in (results | _gradients(outputs, leaves)).items()}


def _gradients(outputs: list[torch.Tensor], leaves: Tensors) -> Tensors:
    if not (tracked := [x for x in outputs if x.requires_grad]):
        return {}
    upstream = [torch.arange(x.numel(), device=x.device).cos().to(x).view_as(x) for x in tracked]
    gradients = torch.autograd.grad(tracked, [*leaves.values()], upstream, materialize_grads=True)
    return {f"gradient of {n}": x for n, x in zip(leaves, gradients, strict=True)}


def in_float64(operators: list[str]) -> dict[tuple[str, str], Tensors]:
    """What the references give for the small samples, under the names of `_results`."""
    cases, found = _suite(), {}
    for record in (record for record in cases.PUBLIC if record.name in operators):
        for sample in (sample for sample in record.samples if sample.small):
            arguments = sample.make()
            leaves = {n: arguments[n].double().requires_grad_() for n in _leaves(record, sample)}
            results = list(record.reference(**arguments | leaves)[: record.results])
            outputs = results[: len(results) - len(record.operator.updated)]
            names = [f"output {i}" for i in range(len(outputs))]
            names += [f"{name} afterwards" for name in record.operator.updated]
            tensors = dict(zip(names, results, strict=True)) | _gradients(outputs, leaves)
            found[record.name, sample.name] = {name: x.detach() for name, x in tensors.items()}
    return found


def compute(call: dict[str, Any], device: str, replay: bool = False) -> Tensors | str:
    """Or why it could not."""
    try:
        arguments = torch.load(io.BytesIO(call["arguments"]), device, weights_only=False)
        if replay:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = _results(call, arguments)
            graph.replay()
        else:
            results = _results(call, arguments)
    except Exception as error:  # An older release may lack the operator or an option.
        return f"{type(error).__name__}: {error}"
    return {
        name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in results.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=Path, help="written if it does not exist")
    parser.add_argument("out", type=Path)
    parser.add_argument("--operators", nargs="*", default=[])
    parser.add_argument("--changed", nargs="*", default=[], help="also their float64 results")
    parser.add_argument("--replay", action="store_true")
    options = parser.parse_args()
    if not options.calls.exists():
        torch.save(small_samples(options.operators), options.calls)
    calls = torch.load(options.calls, weights_only=False)

    torch._C._set_deterministic_algorithms(True)  # The public function also imports the compiler.
    has_gpu = torch.cuda.is_available() and len(_native.devices()) > 1
    results, replays = {}, {}
    for call in calls:
        for device in ("cpu", "cuda") if has_gpu else ("cpu",):
            key = call["operator"], call["sample"], device, call["tolerance"]
            results[key] = compute(call, device)
            if options.replay and device == "cuda" and not isinstance(results[key], str):
                replays[key] = compute(call, device, replay=True)
    found = {"prefix": str(merganser.install_prefix()), "results": results, "replays": replays}
    found["exact"] = in_float64(options.changed) if options.changed else {}
    torch.save(found | vars(describe_api()), options.out)


if __name__ == "__main__":
    main()
