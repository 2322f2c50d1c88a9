"""The sections and symbols of a 64-bit little-endian ELF file: a cubin or a host object."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import LinkError
from .binary import KINDS, Binary

_SHT_SYMTAB = 2
_SHN_XINDEX = 0xFFFF
_LONGEST_NAME = 1 << 16


def damaged(binary: Binary, why: str) -> LinkError:
    return LinkError(f"{binary.name} is not a valid {KINDS[binary.kind]}: {why}. Build or copy it again.")


def unpack(binary: Binary, layout: str, offset: int) -> tuple[Any, ...]:
    """Fields at an offset that the file itself gave, and that may therefore lie outside it."""
    if offset + struct.calcsize(layout) > len(binary.data):
        raise damaged(binary, "it is cut short")
    return struct.unpack_from(layout, binary.data, offset)


class Section(NamedTuple):
    name: str
    type: int
    offset: int
    size: int
    link: int


class ElfSymbol(NamedTuple):
    name: str
    binding: int
    type: int
    other: int
    section: int


class Elf:
    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        # Names may overlap, so a small file could otherwise spell out gigabytes of them.
        self._name_budget = 16 * len(binary.data)
        identity, self.type, table, self.flags, count, names = unpack(binary, "<16sH22xQI8xHH", 0)
        if not identity.startswith(b"\x7fELF\x02\x01"):
            raise damaged(binary, "it is not 64-bit little-endian ELF")
        self.abi_version = identity[8]
        # With very many sections, the first header holds the numbers that did not fit.
        long_count, long_names = unpack(binary, "<32xQI", table)
        count, names = count or long_count, long_names if names == _SHN_XINDEX else names
        if table + 64 * count > len(binary.data) or names >= count:
            raise damaged(binary, "it is cut short")
        headers = list(struct.iter_unpack("<II16xQQI20x", binary.data[table : table + 64 * count]))
        strings = self.contents(Section("", *headers[names][1:]))
        self.sections = [Section(self.name_at(strings, name), *rest) for name, *rest in headers]

    def name_at(self, table: bytes, offset: int) -> str:
        name = string_at(table, offset)
        self._name_budget -= len(name)
        if self._name_budget < 0:
            raise damaged(self.binary, "its names are longer than the file")
        return name

    def find(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def contents(self, section: Section | None) -> bytes:
        if section is None:
            return b""
        if section.offset + section.size > len(self.binary.data):
            raise damaged(self.binary, "a section lies outside it")
        return self.binary.data[section.offset : section.offset + section.size]

    def symbols(self) -> Iterator[ElfSymbol]:
        table = next((section for section in self.sections if section.type == _SHT_SYMTAB), None)
        if table is None or table.size % 24 or table.link >= len(self.sections):
            raise damaged(self.binary, "it has no symbol table")
        strings = self.contents(self.sections[table.link])
        for name, info, other, section in struct.iter_unpack("<IBBH16x", self.contents(table)):
            yield ElfSymbol(self.name_at(strings, name), info >> 4, info & 15, other, section)


def string_at(table: bytes, offset: int) -> str:
    return table[offset : max(offset, table.find(b"\0", offset, offset + _LONGEST_NAME))].decode(errors="replace")
