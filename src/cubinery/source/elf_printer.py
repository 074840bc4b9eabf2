"""The second half of a source: every section, symbol and segment, in the order of the file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby

from cubinery.analysis.labels import JUMP_TABLE_BANK, Labels
from cubinery.binary.attributes import WORDS, Id
from cubinery.binary.functions import BARRIERS_LOW, BARRIERS_MASK, ElfFunction
from cubinery.binary.model import (
    OLDER_ABI,
    Binding,
    Elf,
    FileType,
    Section,
    SectionFlag,
    SectionType,
    SegmentType,
    Symbol,
    SymbolType,
    Word,
    decode_name,
)
from cubinery.source.directives import AUTO, quote, spell_member, spell_name, spell_number
from cubinery.source.spelling import attribute_line, relocation_name

_BYTES_PER_LINE = 48
_ROW = len(_NO_DATA := bytes(_BYTES_PER_LINE).hex(" ", -4))
_BANNER = """
// The rest describes the file as it was, so that no byte is lost. It needs no editing:
// the assembler lays it out again, and brings it in line with the functions above.
"""
_FLAGS = [(flag.name, int(flag)) for flag in SectionFlag]


def _options(**options: int | str | None) -> str:
    """The options that are not zero or empty."""
    given = [(key, spell_number(it) if isinstance(it, int) else it) for key, it in options.items() if it]
    return "".join([f", {key}={text}" for key, text in given])


@cache
def _flags(flags: int) -> str:
    rest = flags & ~sum(bit for _, bit in _FLAGS)
    return "|".join([*(f"{name}" for name, bit in _FLAGS if flags & bit), *([hex(rest)] if rest else [])])


def _bytes(data: bytes) -> Iterator[str]:
    body = data.rstrip(b"\0")
    body = body if len(data) - len(body) >= 16 else data
    text, zeros = body.hex(" ", -4), 0
    for is_empty, rows in groupby([text[at : at + _ROW] for at in range(0, len(text), _ROW + 1)], _NO_DATA.__eq__):
        if is_empty:
            zeros = _BYTES_PER_LINE * len(list(rows))
            continue
        yield from [f"    .zero {zeros}"] if zeros else []
        yield '    .bytes "' + '"\n    .bytes "'.join(rows) + '"'
        zeros = 0
    if zeros := zeros + len(data) - len(body):
        yield f"    .zero {zeros}"


class ElfPrinter:
    def __init__(self, elf: Elf, names: Mapping[Section | Symbol, str], functions: Sequence[ElfFunction]) -> None:
        self.elf, self.names = elf, names
        self.functions = {function.code: function for function in functions}
        self.in_blocks = {function.info for function in functions} | self.functions.keys()
        self.code: dict[Section, Labels] = {}
        self.tables: dict[Section, dict[int, str]] = {}
        self.counted = {
            attribute
            for function in functions
            for attribute in function.totals
            if (attribute.format, attribute.id, attribute.values[1:]) == (WORDS, Id.REGCOUNT, [function.registers])
        }

    def word(self, value: Section | Word) -> str:
        if isinstance(value, int):
            return spell_number(value)
        return f"prototype={quote(value)}" if isinstance(value, str) else self.names[value]

    def reference(self, value: Section | Symbol | int) -> str | int:
        return value if isinstance(value, int) else self.names[value]

    def section(self, section: Section) -> Iterator[str]:
        flags, registers, barriers = section.flags, section.registers, ""
        counts: dict[str, int | str] = {"registers": registers}
        if function := self.functions.get(section):
            counts["registers"] = AUTO if registers and registers == function.registers else registers
            if self.elf.abi <= OLDER_ABI and (flags & BARRIERS_MASK) >> BARRIERS_LOW == function.barriers:
                flags, barriers = flags & ~BARRIERS_MASK, AUTO
        owner = "symbol" if isinstance(section.info, Symbol) else "info"
        assert section.found
        yield f".section {spell_name(section.name)}" + _options(
            type=spell_member(SectionType, section.type),
            flags=_flags(flags),
            address=section.address,
            link=self.reference(section.link),
            **{owner: self.reference(section.info)},
            **counts,
            barriers=barriers,
            align=section.align,
            entry_size=section.entry_size,
            name_at=None if section.name_at is None else hex(section.name_at),
            at=section.found.offset,
            size=section.found.size,
        )
        if section not in self.in_blocks or (section.data and not section.is_code):
            yield from self.content(section)

    def content(self, section: Section) -> Iterator[str]:
        yield from map(self.symbol, section.symbols)
        for attribute in section.attributes:
            if section.type == SectionType.CUDA_COMPAT:  # these have numbers of their own
                yield attribute_line(attribute, self.names, {}, named=False)
            else:
                yield attribute_line(attribute, self.names, {1: AUTO} if attribute in self.counted else {})
        yield from (f"    .edge {self.word(first)}, {self.word(second)}" for first, second in section.pairs)
        addresses = self.code.get(section.info) if isinstance(section.info, Section) else None
        owner = section.info.info if isinstance(section.info, Section) else None
        for each in section.relocations:
            place = addresses.instruction(each.offset) if addresses else hex(each.offset)
            addend: int | str = each.addend
            if addresses and addend and each.symbol is owner and not each.symbol.value:
                addend = addresses.return_address(each.addend)
            kind, symbol = relocation_name(each.type), self.names[each.symbol]
            yield f"    .relocation {place}, {kind}, {symbol}{_options(addend=addend)}"
        if section.type == SectionType.STRTAB and section.data.endswith(b"\0"):
            yield from (f"    .string {spell_name(decode_name(string))}" for string in section.data.split(b"\0")[:-1])
            return
        at = 0
        for offset, label in sorted(self.tables.get(section, {}).items()):
            yield from _bytes(section.data[at:offset])
            yield f"    .word {label}"
            at = offset + 4
        yield from _bytes(section.data[at:])

    def symbol(self, symbol: Symbol) -> str:
        extent: dict[str, int | str] = {"value": symbol.value, "size": symbol.size}
        if isinstance(symbol.section, Section) and (addresses := self.code.get(symbol.section)):
            extent = {"value": symbol.value and addresses.boundary(symbol.value)}
            extent["end"] = symbol.size and addresses.boundary(symbol.value + symbol.size)
        return f"    .symbol {spell_name(symbol.name)}" + _options(
            type=symbol.type and spell_member(SymbolType, symbol.type),
            binding=symbol.binding and spell_member(Binding, symbol.binding),
            other=symbol.other,
            section=self.reference(symbol.section),
            **extent,
            name_at=None if symbol.name_at is None else hex(symbol.name_at),
        )

    def _text(self, section: Section) -> bytes:
        return "\n".join([*self.section(section), ""]).encode()

    def without_labels(self) -> list[bytes]:
        """The text of each section in which no label can stand."""
        sections = self.elf.sections
        return [
            b"" if it.symbols or it.relocations or it.name.startswith(JUMP_TABLE_BANK) else self._text(it)
            for it in sections
        ]

    def chunks(self, labels: Mapping[ElfFunction, Labels], checksum: int, printed: list[bytes]) -> Iterator[bytes]:
        """`printed` is from `without_labels`."""
        elf, names = self.elf, self.names
        self.code = {function.code: each for function, each in labels.items()}
        self.tables = {bank: each.tables.get(bank.name, {}) for f, each in labels.items() for bank in f.owned}
        header = _options(version=elf.version, entry=elf.entry, flags=elf.flags, names=names[elf.names])
        places = _options(
            sections_at=elf.section_table.offset,
            sections=len(elf.sections),
            segments_at=elf.segment_table.offset,
            segments=len(elf.segments),
            segment_size=elf.segment_entry_size,
        )
        lines = [
            _BANNER,
            f'.elf {spell_member(FileType, elf.type)}, identification="{elf.identification[4:].hex(" ", -4)}"{header}',
            f".layout size={elf.file_size:#x}{places}, checksum={checksum:#010x}",
        ]
        for segment in elf.segments:
            lines.append(
                f".segment {spell_member(SegmentType, segment.type)}"
                + _options(flags=segment.flags, at=segment.offset, address=segment.address)
                + _options(physical_address=segment.physical_address, size=segment.file_size)
                + _options(memory_size=segment.memory_size, align=segment.align)
            )
        yield "\n".join([*lines, ""]).encode()
        yield from (text or self._text(each) for text, each in zip(printed, elf.sections, strict=True))
        for offset, data in elf.fillers:
            yield "\n".join([f".filler at={offset:#x}", *_bytes(data), ""]).encode()
