"""Reads the package's public names from its source, so that no built library is needed."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from families import ROOT

FRONTENDS = ("merganser.torch", "merganser.jax")


@dataclass(frozen=True)
class Declaration:
    module: str
    """Where it is defined."""
    node: ast.FunctionDef | ast.ClassDef


@cache
def parsed(module: str) -> ast.Module:
    path = ROOT.joinpath("python", *module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text(encoding="utf-8"))


def imports(module: str) -> dict[str, tuple[str, str]]:
    """For each name that a module imports from another, that module and its name there."""
    return {
        alias.asname or alias.name: (node.module, alias.name)
        for node in parsed(module).body
        if isinstance(node, ast.ImportFrom) and node.module
        for alias in node.names
    }


def assignments(module: str) -> dict[str, ast.expr]:
    return {
        ast.unparse(node.targets[0]): node.value
        for node in parsed(module).body
        if isinstance(node, ast.Assign)
    }


def _find(module: str, name: str) -> Declaration:
    for node in parsed(module).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return Declaration(module, node)
    return _find(*imports(module)[name])


@cache
def _with_out(declaration: Declaration) -> Declaration:
    """With the keyword that merganser.ops.out adds."""
    node = copy.deepcopy(declaration.node)
    assert isinstance(node, ast.FunctionDef)
    node.args.kwonlyargs.append(ast.arg("out", ast.parse("Array | None", mode="eval").body))
    node.args.kw_defaults.append(ast.Constant(None))
    return Declaration(declaration.module, node)


def _exported(frontend: str) -> Iterator[Declaration]:
    for value in assignments(frontend).values():
        match value:
            case ast.Call(ast.Name("export"), [_, ast.Attribute(ast.Name(alias), name), *_]):
                yield _find(".".join(imports(frontend)[alias]), name)
            case ast.Call(
                ast.Name("export_with_out"), [_, ast.Attribute(ast.Name(alias), name), *_]
            ):
                yield _with_out(_find(".".join(imports(frontend)[alias]), name))


def public(module: str) -> list[Declaration]:
    """The functions and classes in a module's `__all__`."""
    if module in FRONTENDS:
        return list(_exported(module))
    names = ast.literal_eval(assignments(module)["__all__"])
    return [_find(module, name) for name in names if not name.startswith("_")]


def text(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')


@dataclass(frozen=True)
class Parameter:
    name: str
    """With its stars, or a bare "*" or "/"."""
    annotation: str | None = None
    default: str | None = None

    def __str__(self) -> str:
        if self.annotation is None:
            return self.name + (f"={self.default}" if self.default else "")
        return f"{self.name}: {self.annotation}" + (f" = {self.default}" if self.default else "")


def parameters(function: ast.FunctionDef) -> list[Parameter]:
    """As a caller sees them, without the one that is bound."""

    def one(arg: ast.arg, default: ast.expr | None = None, stars: str = "") -> Parameter:
        annotation, value = (text(x) if x else None for x in (arg.annotation, default))
        return Parameter(stars + arg.arg, annotation, value)

    args = function.args
    positional = args.posonlyargs + args.args
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    found = list(map(one, positional, defaults))
    if args.posonlyargs:
        found.insert(len(args.posonlyargs), Parameter("/"))
    if args.vararg or args.kwonlyargs:
        found.append(one(args.vararg, stars="*") if args.vararg else Parameter("*"))
    found += map(one, args.kwonlyargs, args.kw_defaults)
    found += [one(args.kwarg, stars="**")] if args.kwarg else []
    found = [x for x in found if x.name not in ("self", "cls", "frontend")]
    return found[1:] if found and found[0].name == "/" else found


def _members_of(union: ast.expr) -> list[str]:
    if isinstance(union, ast.BinOp):
        return [*_members_of(union.left), text(union.right)]
    return [text(union)]


def results(function: ast.FunctionDef, frontend: str) -> tuple[list[str], list[str]]:
    """The arguments that decide the result's type, and the type by how many of them are given."""
    match function.returns:
        case ast.Subscript(ast.Name("TorchOrJax"), ast.Tuple(each)):
            return [], [text(each[FRONTENDS.index(frontend)])]
        case ast.Subscript(
            ast.Name("Annotated"), ast.Tuple([union, ast.Call(ast.Name("PairIf"), arguments)])
        ):
            return list(map(ast.literal_eval, arguments)), _members_of(union)
    return [], [text(function.returns) if function.returns else "Any"]


def signature(start: str, given: list[Parameter], end: str) -> str:
    """On as few lines of 100 columns as it takes."""
    if len(line := f"{start}({', '.join(map(str, given))}){end}") <= 100:
        return line
    lines = ["   "]
    for parameter in given:
        if len(f"{lines[-1]} {parameter},") > 100:
            lines.append("   ")
        lines[-1] += f" {parameter},"
    return "\n".join([f"{start}(", *lines, f"){end}"])
