"""All that the source of a function has besides its instructions: its heading, its labels and its comments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from cubinery.analysis.labels import PLACES, Labels
from cubinery.arch.target import Target
from cubinery.binary.attributes import BYTE, WORDS, Id, ParameterRecord, parameter_attribute, parameter_of
from cubinery.binary.functions import ElfFunction
from cubinery.binary.model import Attribute, Elf, Section, SymbolType
from cubinery.binary.moves import Reference, references
from cubinery.binary.names import brief, demangle, parameter_types
from cubinery.binary.reader import corrupt
from cubinery.binary.source_lines import SourceLines
from cubinery.source.directives import ASCENDING, AUTO, quote, spell_name
from cubinery.source.remarks import loop_remarks, source_remarks
from cubinery.source.spelling import attribute_line, checksum, reference_names, relocation_name

if TYPE_CHECKING:
    from cubinery.analysis.addresses import Addresses


def comment(text: str) -> str:
    """Text from the binary, in a form that cannot end its line or reach a terminal."""
    return text if text.isascii() and text.isprintable() else ascii(text)[1:-1]


def _encoded(texts: dict[int, str]) -> dict[int, bytes]:
    return dict(zip(texts, map(str.encode, texts.values()), strict=True))


class Annotations(NamedTuple):
    """The keys are indexes of instructions."""

    heading: str
    operands: dict[int, bytes]  # the label that stands for its address
    notes: dict[int, bytes]  # for the end of its line
    before: dict[int, bytes]  # whole lines
    after: dict[int, bytes]
    labels: Labels


class Annotator:
    def __init__(self, elf: Elf, machine: Target, lines: SourceLines | None, with_calls: bool) -> None:
        self._target, self._lines, self._with_calls = machine, lines, with_calls
        self.names = reference_names(elf)
        self._references: defaultdict[Section, list[Reference]] = defaultdict(list)
        for reference in references(elf):
            self._references[reference.patched].append(reference)

    def operands(self, function: ElfFunction) -> tuple[dict[int, bytes], Addresses]:
        from cubinery.analysis.addresses import Addresses

        addresses = Addresses(function, self._target, self._references[function.code])
        return _encoded(addresses.operands), addresses

    def of(self, function: ElfFunction) -> Annotations:
        if function.registers > 255 or function.barriers > 16:
            raise corrupt(f"{function.name} declares {function.registers} registers and {function.barriers} barriers")
        (operands, addresses), parameters = self.operands(function), function.parameters
        run = _parameter_run(function, parameters)
        heading = [
            *self._header(function, parameters if run else [], demangle(function.name)),
            *self._attributes(function, run, addresses),
            *(f"    .pinned {quote(pin)}" for pin in addresses.pins),
        ]
        relocations = (each.relocation for each in self._references[function.code])
        notes = {it.offset // 16: f" // {relocation_name(it.type)} {comment(it.symbol.name)}" for it in relocations}
        before, after = self._labels(function, addresses), dict[int, str]()
        for first, last, depth in loop_remarks(addresses):
            before[first] = (
                f"// loop{f' at depth {depth + 1}' if depth else ''}, to {16 * last:#x}\n{before.get(first, '')}"
            )
            after[last] = f"\n// end of the loop at {16 * first:#x}{after.get(last, '')}"
        labels = Labels(addresses.size, addresses.calls)
        labels.tables = addresses.tables
        return Annotations("\n".join(heading), operands, _encoded(notes), _encoded(before), _encoded(after), labels)

    def _labels(self, function: ElfFunction, addresses: Addresses) -> dict[int, str]:
        """With the source lines."""
        found = {offset >> 4: f"{PLACES[offset]}:\n" for offset in addresses.places}
        for symbol in function.symbols:
            if symbol.value and symbol.type == SymbolType.FUNC and symbol.value in addresses.places:
                found[symbol.value >> 4] = (
                    f"{PLACES[symbol.value]}:  // {comment(brief(symbol.name.rpartition('$')[2]))}\n"
                )
        for offset in addresses.instructions:
            found[offset >> 4] = f"{found.get(offset >> 4, '')}.I_{offset:04x}:\n"
        remarks: dict[int, str] = {}
        for index, remark in source_remarks(self._lines, function.name, self._with_calls) if self._lines else ():
            if 0 <= index < addresses.size // 16:
                remarks[index] = remark + remarks.get(index, "")
        return found | {index: found.get(index, "") + remark for index, remark in remarks.items()}

    def _header(self, function: ElfFunction, parameters: list[ParameterRecord], demangled: str) -> Iterator[str]:
        if demangled != function.name:
            yield f"// {comment(brief(function.name))}"
        yield f"{'.kernel' if function.is_kernel else '.function'} {spell_name(function.name)}"
        code, base = function.code.data, function.parameter_base
        yield (
            f"    .origin section={self.names[function.code]}, code={len(code):#x}, "
            f"parameters={max((each.offset + each.size for each in parameters), default=0):#x}, "
            f"checksum={checksum(code, function.registers, function.barriers):#010x}"
        )
        yield f"    .registers {function.registers}\n    .barriers {function.barriers}"
        yield f"    .shared {function.shared_bytes}"
        types = parameter_types(demangled)
        for position, (offset, size, flags) in enumerate(parameters):
            line = f"    .param param{position}, offset={offset:#x}, size={size}" + (
                f", flags={flags:#x}" if flags else ""
            )
            notes = [f"c[0x0][{base + offset:#x}]"] if base is not None else []
            notes += [comment(types[position])] if len(types) == len(parameters) else []
            yield f"{line:<43} // {': '.join(notes)}" if notes else line

    def _attributes(self, function: ElfFunction, run: list[Attribute], addresses: Addresses) -> Iterator[str]:
        barriers = [function.barriers]
        for attribute in function.attributes:
            spelled = {}
            if attribute in run:
                if attribute is run[0]:
                    is_ascending = len(run) > 1 and (parameter_of(attribute) or [1])[0] == 0
                    words = f"{AUTO}, {ASCENDING}" if is_ascending else AUTO
                    yield attribute_line(Attribute(WORDS, attribute.id, [0]), self.names, {0: words})
                continue
            if addresses.lists_exits(attribute):
                attribute, spelled = Attribute(WORDS, attribute.id, [0]), {0: AUTO}
            elif (attribute.format, attribute.id, attribute.values) == (BYTE, Id.NUM_BARRIERS, barriers):
                spelled = {0: AUTO}
            else:
                spelled = addresses.in_attribute(attribute)
            yield attribute_line(attribute, self.names, spelled)


def _parameter_run(function: ElfFunction, parameters: list[ParameterRecord]) -> list[Attribute]:
    """The records of its parameters, if they lie together: last to first as ptxas has them, or first to last."""
    attributes = function.attributes
    start = next((at for at, each in enumerate(attributes) if parameter_of(each)), 0)
    run = attributes[start : start + len(parameters)]
    usual = [parameter_attribute(run[0].id, *each) for each in enumerate(parameters)]
    found, expected = ([(each.format, each.id, each.values) for each in side] for side in (run, usual))
    same = expected in (found, found[::-1])
    in_order = all(one.offset + one.size <= other.offset for one, other in pairwise(parameters))
    return run if same and in_order and all(each.size < 1 << 15 for each in parameters) else []
