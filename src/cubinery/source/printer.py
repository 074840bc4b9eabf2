"""A cubin as source: its functions first, for people; then the rest of its ELF, so that no byte is lost."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from cubinery.analysis.addresses import PLACES, Addresses, Labels
from cubinery.arch.forms import CONTROL_MASK
from cubinery.arch.target import Target
from cubinery.binary import writer
from cubinery.binary.attributes import BYTE, WORDS, Id, ParameterRecord, parameter_attribute, parameter_of
from cubinery.binary.functions import ElfFunction, functions_of, target_name
from cubinery.binary.model import Attribute, Elf, Section, SymbolType
from cubinery.binary.moves import Reference, references
from cubinery.binary.names import brief, demangle, parameter_types
from cubinery.binary.reader import corrupt
from cubinery.binary.source_lines import SourceLines
from cubinery.diagnostics import Diagnostic
from cubinery.isa.codec import codec
from cubinery.isa.control import Control
from cubinery.isa.decoder import TARGET
from cubinery.isa.instruction import RAW, raw_statement
from cubinery.isa.memo import Memo
from cubinery.source import FORMAT_VERSION, WORTH_STENCILS
from cubinery.source.directives import ASCENDING, AUTO, quote, spell_name
from cubinery.source.elf_printer import ElfPrinter
from cubinery.source.remarks import loop_remarks, source_remarks
from cubinery.source.sharing import shared_map
from cubinery.source.spelling import attribute_line, checksum, reference_names, relocation_name

if TYPE_CHECKING:
    from cubinery.isa.stencils import StencilPrinter

_BANK_ZERO_TEXT = "c[0x0]"
_BANK_ZERO = re.compile(r" ?\[(0x[0-9a-f]+)\]")  # what follows that
_LAST_NUMBER = re.compile(r"(?: -?0x[0-9a-f]+)?(?= \{| ;)")
_CODE_WIDTH = 84  # where a comment on an instruction starts, if there is room


def comment(text: str) -> str:
    """Text from the binary, in a form that cannot end its line or reach a terminal."""
    return text if text.isascii() and text.isprintable() else ascii(text)[1:-1]


def _control_text(bits: int) -> str:
    """Empty for a control code that cannot be written."""
    control = Control.of(bits)
    return f"    {control} " if control.in_range else ""


class _Printed(NamedTuple):
    text: bytes
    labels: Labels
    warnings: list[Diagnostic]


class Printer:
    def __init__(self, elf: Elf, machine: Target, lines: SourceLines | None = None, with_calls: bool = False) -> None:
        self.elf, self._target, self._lines, self._with_calls = elf, machine, lines, with_calls
        self._decoder = decoder = codec(machine).decoder
        self._names = reference_names(elf)
        self._statements = Memo[int, str](lambda word: decoder.statement(word) or "")
        self._controls = Memo(_control_text)
        self._stencils: StencilPrinter | None = None
        self._constants = Memo[str, int](lambda text: int(match[1], 16) if (match := _BANK_ZERO.match(text)) else -1)
        self._warnings: list[Diagnostic] = []
        self._references: defaultdict[Section, list[Reference]] = defaultdict(list)
        for reference in references(elf):
            self._references[reference.patched].append(reference)

    def chunks(
        self, original: bytes, warn: Callable[[Diagnostic], None], progress: Callable[[float], None], processes: int
    ) -> Iterator[bytes]:
        """In UTF-8."""
        functions, labels = functions_of(self.elf), {}
        sizes = [len(function.code.data) for function in functions]
        total = sum(sizes) or 1
        if total >= 16 * WORTH_STENCILS:
            from cubinery.isa.stencils import StencilPrinter

            self._stencils = StencilPrinter(self._target, _BANK_ZERO_TEXT)
        rest, sums = ElfPrinter(self.elf, self._names, functions), []

        def meanwhile() -> None:
            if writer.write(self.elf) != original:
                raise corrupt("its parts overlap or contradict each other")
            sums.append(checksum(original))
            rest.print_ahead()

        results = shared_map(self._function, functions, processes, meanwhile)
        first = list(islice(results, 1))
        yield f".cubinery {FORMAT_VERSION}\n.target {target_name(self.elf)}\n".encode()
        for function, done, printed in zip(functions, accumulate(sizes), chain(first, results), strict=True):
            labels[function] = printed.labels
            for warning in printed.warnings:
                warn(warning)
            yield printed.text
            progress(done / total)
        yield from rest.chunks(labels, sums[0])

    def _decoded(self, function: ElfFunction) -> tuple[list[str], list[int], Addresses]:
        """A line for each instruction, with labels in place of addresses; and those that may read a parameter."""
        code, raw = function.code.data, []
        count = len(code) // 16
        lines, special = self._stencils.lines(code) if self._stencils else ([""] * count, list(range(count)))
        for index in [index for index in special if not lines[index]]:
            word = int.from_bytes(code[16 * index : 16 * index + 16], "little")
            control, statement = self._controls[word & CONTROL_MASK], self._statements[word & ~CONTROL_MASK]
            if not control or not statement:
                control, statement = "    ", raw_statement(word)
                raw.append(index)
            lines[index] = f"{control}/*{16 * index:04x}*/ {statement} ;"
        addresses = Addresses(function, self._target, self._references[function.code])
        for index, (label, _) in addresses.operands.items():
            if TARGET in (line := lines[index]):
                lines[index] = line.replace(TARGET, label)
            elif RAW not in line:
                lines[index] = _LAST_NUMBER.sub(f" {label}", line, 1)
        if raw:
            addresses.pin(16 * raw[0], "a raw word may hold an address")
            what = f"{len(raw)} words are" if len(raw) > 1 else "1 word is"
            message = f"{function.name}: {what} unknown on {self._target.name}, the first at {16 * raw[0]:#x}"
            self._warnings.append(Diagnostic(message, f"each is kept as {RAW}", "warning"))
        return lines, special, addresses

    def decode(self, function: ElfFunction) -> list[tuple[str, str]]:
        """The control code and the statement of each instruction."""
        lines = self._decoded(function)[0]
        return [(line.partition("/*")[0].strip(), line.partition("*/ ")[2].removesuffix(" ;")) for line in lines]

    def _function(self, function: ElfFunction) -> _Printed:
        self._warnings = []
        lines, readers, addresses = self._decoded(function)
        if function.registers > 255 or function.barriers > 16:
            raise corrupt(f"{function.name} declares {function.registers} registers and {function.barriers} barriers")
        demangled = demangle(function.name)
        parameters = function.parameters
        run = _parameter_run(function, parameters)
        attributes = list(self._attributes(function, run, addresses))
        self._annotate(function, parameters, addresses, lines, readers)
        heading = [
            *self._header(function, parameters if run else [], demangled),
            *attributes,
            *(f"    .pinned {quote(pin)}" for pin in addresses.pins),
        ]
        labels = Labels(addresses.size, addresses.calls)
        labels.tables = addresses.tables
        return _Printed("\n".join(["", *heading, "", *lines, ".end\n"]).encode(), labels, self._warnings)

    def _header(self, function: ElfFunction, parameters: list[ParameterRecord], demangled: str) -> Iterator[str]:
        if demangled != function.name:
            yield f"// {comment(brief(function.name))}"
        yield f"{'.kernel' if function.is_kernel else '.function'} {spell_name(function.name)}"
        code, base = function.code.data, function.parameter_base
        yield (
            f"    .origin section={self._names[function.code]}, code={len(code):#x}, "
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
                    yield attribute_line(Attribute(WORDS, attribute.id, [0]), self._names, {0: words})
                continue
            if addresses.lists_exits(attribute):
                attribute, spelled = Attribute(WORDS, attribute.id, [0]), {0: AUTO}
            elif (attribute.format, attribute.id, attribute.values) == (BYTE, Id.NUM_BARRIERS, barriers):
                spelled = {0: AUTO}
            else:
                spelled = addresses.in_attribute(attribute)
            yield attribute_line(attribute, self._names, spelled)

    def _annotate(
        self,
        function: ElfFunction,
        parameters: list[ParameterRecord],
        addresses: Addresses,
        lines: list[str],
        readers: list[int],
    ) -> None:
        """Add the labels and the comments to the lines."""
        notes = self._parameter_notes(function.parameter_base or 0, parameters, lines, readers)
        for reference in self._references[function.code]:
            relocation = reference.relocation
            notes[relocation.offset // 16] = f"{relocation_name(relocation.type)} {comment(relocation.symbol.name)}"
        for index, note in notes.items():
            if index < len(lines):
                lines[index] = f"{lines[index].ljust(_CODE_WIDTH)} // {note}"
        titles = {}
        for symbol in function.symbols:
            if symbol.value and symbol.type == SymbolType.FUNC:
                titles[symbol.value] = f"  // {comment(brief(symbol.name.rpartition('$')[2]))}"
        for index, remark in source_remarks(self._lines, function.name, self._with_calls) if self._lines else ():
            if 0 <= index < len(lines):
                lines[index] = remark + lines[index]
        for offset in addresses.instructions:
            lines[offset >> 4] = f".I_{offset:04x}:\n{lines[offset >> 4]}"
        for offset in addresses.places:
            lines[offset >> 4] = f"{PLACES[offset]}:{titles.get(offset, '')}\n{lines[offset >> 4]}"
        ends = defaultdict[int, str](str)
        for first, last, depth in loop_remarks(addresses):
            lines[first] = f"// loop{f' at depth {depth + 1}' if depth else ''}, to {16 * last:#x}\n{lines[first]}"
            ends[last] = f"\n// end of the loop at {16 * first:#x}{ends[last]}"
        for last, text in ends.items():
            lines[last] += text

    def _parameter_notes(
        self, base: int, parameters: list[ParameterRecord], lines: list[str], readers: list[int]
    ) -> dict[int, str]:
        """The name of the parameter that each instruction reads."""

        def name(address: int) -> str:
            for position, (offset, size, _) in enumerate(parameters):
                if 0 <= (inside := address - base - offset) < size:
                    return f"param{position}" + (f"+{inside:#x}" if inside else "")
            return ""

        names, constants = Memo(name), self._constants
        return {at: note for at in readers if (note := names[constants[lines[at].partition(_BANK_ZERO_TEXT)[2]]])}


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
