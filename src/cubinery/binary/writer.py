"""The ELF model to bytes. A model that was only read gives the bytes that it was read from."""

from __future__ import annotations

import struct
from dataclasses import astuple
from io import BytesIO

from cubinery.binary.attributes import WORDS
from cubinery.binary.layout import lay_out
from cubinery.binary.model import (
    EM_CUDA,
    HEADER,
    REL,
    RELA,
    SECTION_HEADER,
    SEGMENT_HEADER,
    SYMBOL,
    Attribute,
    Elf,
    Section,
    SectionType,
    StringTable,
    Symbol,
    Word,
)
from cubinery.diagnostics import Error

SIZE_LIMIT = 256 << 20  # of a cubin; the largest seen in NVIDIA's libraries has 29 MB


def too_large(size: int) -> Error:
    return Error(f"a cubin of {size:,} bytes is beyond the limit of {SIZE_LIMIT >> 20} MiB", "split it")


class _Writer:
    def __init__(self, elf: Elf) -> None:
        self.numbers: dict[Section | Symbol, int] = {symbol: index for index, symbol in enumerate(elf.symbols)}
        self.numbers |= {section: index for index, section in enumerate(elf.sections)}
        table = elf.symbol_table
        holder = table.link if table and isinstance(table.link, Section) else elf.names
        self.tables = {section: StringTable(section.data) for section in (elf.names, holder)}
        self.strings = self.tables[holder]

    def number(self, value: Section | Word) -> int:
        if isinstance(value, int):
            return value
        return self.strings.offset(value) if isinstance(value, str) else self.numbers[value]

    def attribute(self, attribute: Attribute) -> bytes:
        values = [value if isinstance(value, int) else self.numbers[value] for value in attribute.values]
        if attribute.format != WORDS:
            return struct.pack("<BBH", attribute.format, attribute.id, *values)
        return struct.pack(f"<BBH{len(values)}I", WORDS, attribute.id, 4 * len(values), *values)

    def symbol(self, symbol: Symbol) -> bytes:
        name, info = self.strings.offset(symbol.name, symbol.name_at), symbol.binding << 4 | symbol.type
        return SYMBOL.pack(name, info, symbol.other, self.number(symbol.section), symbol.value, symbol.size)

    def content(self, section: Section) -> bytes:
        parts = [*map(self.symbol, section.symbols), *map(self.attribute, section.attributes)]
        for each in section.relocations:
            row = each.offset, each.type, self.numbers[each.symbol]
            parts.append(RELA.pack(*row, each.addend) if section.type == SectionType.RELA else REL.pack(*row))
        parts += [struct.pack("<II", *map(self.number, pair)) for pair in section.pairs]
        return b"".join(parts) + section.data if parts else section.data


def write(elf: Elf) -> bytes:
    try:
        return _write(elf)
    except struct.error as error:
        raise Error("a number does not fit its place in the cubin", str(error)) from None


def _write(elf: Elf) -> bytes:
    writer = _Writer(elf)
    names = [writer.tables[elf.names].offset(section.name, section.name_at) for section in elf.sections]
    contents = {section: writer.content(section) for section in elf.sections}
    contents |= {section: bytes(table.data) for section, table in writer.tables.items()}
    layout = lay_out(elf, contents)
    if layout.size > SIZE_LIMIT:
        raise too_large(layout.size)
    headers = [
        SECTION_HEADER.pack(
            *(name, section.type, section.flags, section.address, *layout.sections[section]),
            *(writer.number(section.link), writer.number(section.info) | section.registers << 24),
            *(section.align, section.entry_size),
        )
        for name, section in zip(names, elf.sections, strict=True)
    ]
    header = HEADER.pack(
        *(elf.identification, elf.type, EM_CUDA, elf.version, elf.entry, layout.segment_table, layout.section_table),
        *(elf.flags, HEADER.size, elf.segment_entry_size, len(layout.segments)),
        *(SECTION_HEADER.size, len(elf.sections), writer.numbers[elf.names]),
    )
    # Where a Mercury section shares its bytes with an ordinary one, the ordinary one has the last word.
    order = sorted(elf.sections, key=lambda section: not section.is_mercury)
    pieces = [*layout.fillers, *((layout.sections[section].offset, contents[section]) for section in order)]
    pieces += [(0, header), (layout.section_table, b"".join(headers))]
    pieces.append((layout.segment_table, b"".join(SEGMENT_HEADER.pack(*astuple(each)) for each in layout.segments)))
    image = BytesIO(bytes(layout.size))  # unlike a bytearray, it gives up its bytes without a copy
    for offset, piece in (each for each in pieces if each[1]):
        if offset + len(piece) > layout.size:
            raise Error(f"something is placed at {offset:#x}, beyond the end of the cubin", "restore its `at=`")
        image.seek(offset)
        image.write(piece)
    return image.getvalue()
