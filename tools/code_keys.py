"""Hashes what a build computes, whatever its names, comments and files are.

A family's validation record holds for any build with the same keys; see docs/development.md.
The build runs this on its object files: code_keys.py OUT.json OBJECT...
"""

import ast
import hashlib
import importlib.util
import json
import re
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import elf
from families import NOT_FAMILIES

Keys = dict[str, dict[str, dict[str, str]]]
"""By family, by the major number of a compute capability, and by the kind of key."""

# CI tests the CPU tier, and the description of the build changes no result.
_UNHASHED_FILE = re.compile(r"(^|[/_])cpu[/_.]|^core/build_info\.|^demo/")
# These hold only names, or the kernels of every card.
_UNHASHED_SECTION = re.compile(r"\._ZTS|^\.eh_frame|^\.nv|^__nv|cudaRegisterAll|cudaUnregister")
_KERNEL_SECTION = re.compile(r"(\.text|\.nv\.(?:info|shared|constant\d+))\.(_Z.*)")
_MODULE_SECTION = re.compile(r"\.nv\.(global|global\.init|constant\d+)")
_SIZED_ATTRIBUTE = 4
_ATTRIBUTES_WITH_SYMBOLS = (0x0A, 0x0F)  # the bank of parameters, and external functions
_CALL_DEPTH = 8  # so far does a function's hash depend on which functions it calls


def _hash(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def _hash_of_set(hashes: Iterable[bytes]) -> str:
    return _hash(*sorted(set(hashes))).hex()


def _without_linkage(name: str) -> str:
    """A stub's name may have an L that its kernel's lacks."""
    return name.replace("L", "")


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    """Of a section .nv.info, which holds launch bounds, registers and the like."""
    at = 0
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        end = at + 4 + (size if form == _SIZED_ATTRIBUTE else 0)
        yield attribute, info[at + (4 if form == _SIZED_ATTRIBUTE else 2) : end]
        at = end


def kernel_hashes(cubin: elf.ObjectFile) -> dict[str, bytes]:
    """Of each kernel's machine code, constants and resources."""
    parts: dict[str, list[bytes]] = defaultdict(list)
    module = []
    for section in cubin.sections:
        if section.name == ".nv.info":
            for attribute, value in _attributes(section.data):
                if len(value) == 8:
                    symbol, amount = struct.unpack("<II", value)
                    parts[cubin.symbols[symbol].name].append(_hash(attribute, amount))
        elif match := _KERNEL_SECTION.fullmatch(section.name):
            contents: object = section.size, section.data
            if match[1] == ".nv.info":
                contents = [
                    x for x in _attributes(section.data) if x[0] not in _ATTRIBUTES_WITH_SYMBOLS
                ]
            parts[match[2]].append(_hash(match[1], contents))
        elif _MODULE_SECTION.fullmatch(section.name):
            module.append(_hash(section.size, section.data))
    names = (x.name.removeprefix(".text.") for x in cubin.sections if x.name.startswith(".text."))
    return {name: _hash(*sorted(parts[name] + module)) for name in names}


def cuobjdump() -> str:
    """From PyPI, since some toolkits come without it."""
    spec = importlib.util.find_spec("nvidia.cu13")
    folders = (spec and spec.submodule_search_locations) or ()
    found = (Path(folder, "bin", "cuobjdump") for folder in folders)
    return next((str(path) for path in found if path.exists()), "cuobjdump")


def _cubins(path: Path) -> Iterator[tuple[str, elf.ObjectFile]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [cuobjdump(), "--extract-elf", "all", str(path.resolve())]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        for cubin in sorted(Path(folder).iterdir()):
            yield re.findall(r"\.sm_(\d+)\d[af]?\.cubin", cubin.name)[0], elf.read(cubin)


class Program:
    """The host's functions and data, each with those that it refers to."""

    def __init__(self, objects: Mapping[str, Path]) -> None:
        """By the path of each one's source below src."""
        files = {name: elf.read(path) for name, path in objects.items()}
        self._exported = {
            symbol.name: symbol
            for file in files.values()
            for symbol in file.symbols
            if symbol.is_global and symbol.section
        }
        self.folders = {
            section: name.partition("/")[0]
            for name, file in files.items()
            for section in file.sections
            if section.is_loaded and not section.is_pool
            if not _UNHASHED_FILE.search(name) and not _UNHASHED_SECTION.search(section.name)
        }
        self.targets: dict[elf.Section, list[elf.Section]] = {x: [] for x in self.folders}
        self._contents = {x: self._link(x) for x in self.folders}
        # The host launches a kernel through a stub of the same name.
        self.kernels: dict[str, dict[elf.Section, bytes]] = defaultdict(dict)
        for name in (name for name in files if name.endswith(".cu")):
            stubs = {_without_linkage(x.name): x.section for x in files[name].symbols if x.section}
            for generation, cubin in _cubins(objects[name]):
                of_cards = self.kernels[generation]
                for kernel, code in kernel_hashes(cubin).items():
                    of_cards[stubs[_without_linkage(kernel)]] = code

    def _link(self, section: elf.Section) -> bytes:
        """Notes its targets, and hashes all else about it."""
        references: list[object] = []
        for offset, kind, symbol, addend in section.relocations:
            defined = symbol if symbol.section else self._exported.get(symbol.name, symbol)
            target: object = None
            if defined.section is None:
                target = defined.name, addend
            elif defined.section.is_pool:
                # An unnamed symbol is the section itself.
                target = defined.section.pool_entry(defined.offset if defined.name else addend)
            elif defined.section in self.folders:
                self.targets[section].append(defined.section)
                target = defined.offset + addend
            references.append((offset, kind, target))
        return _hash(section.size, section.data, references)

    def hashes(self, generation: str) -> dict[elf.Section, bytes]:
        kernels = self.kernels[generation]
        hashes = {x: contents + kernels.get(x, b"") for x, contents in self._contents.items()}
        for _ in range(_CALL_DEPTH):
            hashes = {
                x: hashlib.blake2b(b"".join(hashes[y] for y in (x, *ys)), digest_size=16).digest()
                for x, ys in self.targets.items()
            }
        return hashes

    def used_by(self, family: str) -> set[elf.Section]:
        found = {x for x, folder in self.folders.items() if folder in (family, "core", "bindings")}
        pending = list(found)
        while pending:
            new = set(self.targets[pending.pop()]) - found
            found |= new
            pending += new
        return found


def compiled_keys(objects: Mapping[str, Path]) -> Keys:
    program = Program(objects)
    hashes = {generation: program.hashes(generation) for generation in sorted(program.kernels)}
    keys: Keys = {}
    for family in sorted(set(program.folders.values()) - set(NOT_FAMILIES)):
        used = program.used_by(family)
        keys[family] = {
            generation: {
                "device": _hash_of_set(
                    code for stub, code in program.kernels[generation].items() if stub in used
                ),
                "host": _hash_of_set(host[x] for x in used),
            }
            for generation, host in hashes.items()
        }
    return keys


def _syntax(node: object) -> object:
    """Without docstrings, and without the empty fields that each Python release adds."""
    if isinstance(node, list):
        return [
            _syntax(x)
            for x in node
            if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))
        ]
    if isinstance(node, ast.AST):
        fields = ((name, _syntax(value)) for name, value in ast.iter_fields(node))
        return type(node).__name__, [field for field in fields if field[1] not in (None, [])]
    return node


def front_end_key(modules: Iterable[bytes]) -> str:
    return _hash_of_set(_hash(_syntax(ast.parse(text))) for text in modules)


def main() -> None:
    out, *paths = sys.argv[1:]
    files = (Path(path) for path in paths if path.endswith(".o"))  # not the precompiled header
    objects = {str(x).rpartition(".dir/src/")[2].removesuffix(".o"): x for x in files}
    Path(out).write_text(json.dumps(compiled_keys(objects), indent=1) + "\n")


if __name__ == "__main__":
    main()
