"""Reads the sections, symbols and relocations of a 64-bit object file or cubin."""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_SYMTAB, _RELA, _NOBITS = 2, 4, 8
_ALLOC, _MERGE, _STRINGS = 0x2, 0x10, 0x20


class Symbol(NamedTuple):
    name: str
    section: "Section | None"
    """None if another file defines it."""
    offset: int
    is_global: bool


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: Symbol
    addend: int


@dataclass(eq=False)
class Section:
    name: str
    flags: int
    size: int
    entry_size: int
    data: bytes
    """Empty for zero-filled memory."""
    relocations: list[Relocation] = field(default_factory=list)

    @property
    def is_loaded(self) -> bool:
        return bool(self.flags & _ALLOC) and self.size > 0

    @property
    def is_pool(self) -> bool:
        """Of strings or numbers, whose order means nothing."""
        return bool(self.flags & _MERGE)

    def pool_entry(self, offset: int) -> bytes:
        end = self.data.index(0, offset) if self.flags & _STRINGS else offset + self.entry_size
        return self.data[offset:end]


@dataclass
class ObjectFile:
    sections: list[Section]
    symbols: list[Symbol]


def read(path: Path) -> ObjectFile:
    data = path.read_bytes()
    start, count, names = struct.unpack_from("<Q12xHH", data, 40)
    headers = list(struct.iter_unpack("<IIQ8xQQII8xQ", data[start : start + 64 * count]))

    def text(table: int, offset: int) -> str:
        first = headers[table][3] + offset
        return data[first : data.index(0, first)].decode()

    sections = [
        Section(text(names, name), flags, size, entry, data[at : at + size * (kind != _NOBITS)])
        for name, kind, flags, at, size, _, _, entry in headers
    ]
    [table] = [i for i, header in enumerate(headers) if header[1] == _SYMTAB]
    symbols = [
        Symbol(
            text(headers[table][5], name),
            sections[index] if 0 < index < count else None,
            offset,
            binding >> 4 != 0,
        )
        for name, binding, index, offset in struct.iter_unpack("<IBxHQ8x", sections[table].data)
    ]
    for section, (_, kind, *_, target, _) in zip(sections, headers, strict=True):
        if kind == _RELA:
            sections[target].relocations = [
                Relocation(offset, how, symbols[symbol], addend)
                for offset, how, symbol, addend in struct.iter_unpack("<QIIq", section.data)
            ]
    return ObjectFile(sections, symbols)
