"""Assemble a disassembly: rebuild the ELF that it describes, then bring it in line with the edited functions."""

from __future__ import annotations

from functools import cached_property, partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from cubinery.analysis.needs import needs_of
from cubinery.binary import editing, writer
from cubinery.binary.attributes import BYTE, Id
from cubinery.binary.functions import BARRIERS_LOW, ElfFunction, functions_of
from cubinery.binary.model import Attribute, Elf, FileType, Section
from cubinery.cycles.occupancy import MOST_THREADS
from cubinery.diagnostics import Diagnostic, Error
from cubinery.source.code import LinkedCode
from cubinery.source.directives import Directive
from cubinery.source.elf_parser import ElfParser
from cubinery.source.header import Header, origin_of
from cubinery.source.parser import Block, Source
from cubinery.source.spelling import checksum
from cubinery.toolchain.cubin import target_of
from cubinery.toolchain.following import beyond_limit, cannot_move, follow_moves, obstacles, settle_mercury

if TYPE_CHECKING:
    from cubinery.source.scope import Scope


class _Part(NamedTuple):
    """A function of the ELF, with what the source says of it."""

    function: ElfFunction
    code: LinkedCode
    header: Header

    @property
    def is_edited(self) -> bool:
        counts = self.header.count(".registers"), self.header.count(".barriers")
        return checksum(self.code.data, *counts) != self.header.origin.number("checksum")


def _is_unedited(block: Block, code: bytes) -> bool:
    counts = {each.name: each.arguments[:1] for each in block.directives}
    numbers = (each.number() for name in (".registers", ".barriers") for each in counts.get(name, ()))
    return checksum(code, *numbers) == origin_of(block).number("checksum")


class Rebuilding:
    def __init__(self, source: Source, keep_mercury: bool, reschedule: bool) -> None:
        self.source, self.problems, self.keep_mercury = source, source.problems, keep_mercury
        self.reschedule = reschedule
        self.parser = ElfParser(source.directives, self.problems, source.warnings)
        self.restructured = False

    def warn(self, directive: Directive, message: str, hint: str = "") -> None:
        self.source.warnings.append(directive.line.diagnostic(message, hint, severity="warning"))

    def build(self) -> bytes:
        elf, parts = self._read()
        edited = [part for part in parts if part.is_edited]
        self._set_counts(parts, edited)
        self._follow_moves(elf, [part for part in edited if part.code.has_moved])
        self._restructure(elf, parts)
        self.problems.report()
        image = writer.write(elf)
        original = self.parser.directive(".layout").number("checksum")
        if not any(section.is_mercury for section in elf.sections) or (not edited and checksum(image) == original):
            return image
        if self.keep_mercury and self.restructured:
            raise Error(
                "the Mercury sections cannot be kept: they number sections and symbols that have changed", "let them go"
            )
        self.source.warnings.append(settle_mercury(elf, self.keep_mercury))
        return writer.write(elf)

    def _read(self) -> tuple[Elf, list[_Part]]:
        source, parser, problems = self.source, self.parser, self.problems
        try:
            elf = parser.elf()
        except Error as error:
            problems.found += error.diagnostics
            problems.report()
        machine = target_of(elf)
        if source.target not in (None, machine):
            hint = (
                "instructions and calling conventions differ between targets: disassemble a cubin of the one you want"
            )
            problems.found.append(
                source.target_line.diagnostic(f"the rest of the source describes a cubin for {machine.name}", hint)
            )
        codes: dict[Section, LinkedCode] = {}
        if source.declarations:
            _ = self._scope
        for block in source.blocks:
            with problems.at(block.head.line):
                origin = origin_of(block)
                section = parser.sections.find(origin.options["section"])
                if section in codes:
                    raise origin.line.error(
                        f"two functions claim {section.name}", "a function cannot be copied: keep one"
                    )
                if block.written or block.declarations or self.reschedule:
                    self._lower(block)
                codes[section] = LinkedCode(source, block, origin.number("code", 32), machine)
                codes[section].link()
        parser.fill(codes)
        headers = {section: Header(code, parser.symbols) for section, code in codes.items()}
        tables = [section for section in elf.sections if section.symbols]
        if len(tables) != 1 or not isinstance(tables[0].link, Section):
            message = "the source must have one symbol table, linked to its strings"
            problems.found.append(Diagnostic(message, "restore .symtab"))
        problems.report()
        functions = {function.code: function for function in functions_of(elf)}
        parts = []
        for section, code in codes.items():
            function, header = functions.get(section), headers[section]
            with problems.at(header.origin.line):
                if not function or function.symbol.section is not section or (header.attributes and not function.info):
                    raise Error(
                        f"{section.name} is not the code of a function with a symbol and attributes",
                        "restore its lines",
                    )
                section.data = code.data
                if function.info:
                    function.info.attributes = header.attributes
                parts.append(_Part(function, code, header))
        self.removed = [function for section, function in functions.items() if section not in codes]
        problems.report()
        return elf, parts

    @cached_property
    def _scope(self) -> Scope:
        from cubinery.source.declarations import of_file

        for each in (each for each in self.source.declarations if each.name != ".define"):
            message = f"a disassembled cubin cannot have {each.name}"
            self.problems.found.append(each.line.diagnostic(message, "edit the bytes of its sections"))
        return of_file(self.source).scope

    def _lower(self, block: Block) -> None:
        from cubinery.source.heading import Limits, declarations_of
        from cubinery.toolchain.lowering import lower_block

        attributes = {
            each.arguments[0].text: each for each in block.directives if each.name == ".attribute" and each.arguments
        }
        limits = Limits(is_unedited=partial(_is_unedited, block))
        for sides in filter(None, map(attributes.get, ("REQNTID", "MAX_THREADS"))):
            threads = prod(each.number(32) for each in sides.arguments[1:])
            limits = limits._replace(threads=min(threads, limits.threads or MOST_THREADS))
        if (bank := attributes.get("PARAM_CBANK")) and len(bank.arguments) == 3:
            limits = limits._replace(parameter_base=bank.arguments[2].number(32) & 0xFFFF)
        if most := attributes.get("MAXREG_COUNT"):
            limits = limits._replace(registers=most.number("u16", 8) or 255)
        declared, _ = declarations_of(self.source, block, self._scope, limits)
        lower_block(self.source, block, declared, limits, self.reschedule)

    def _set_counts(self, parts: list[_Part], edited: list[_Part]) -> None:
        """Raise the counts of edited code to what it needs. They never fall by themselves: a callee may need them."""
        needs = {part.function: needs_of(part.code.words, part.code.target) for part in edited}
        grown = [
            (needs[p.function].registers, p.header.count(".registers")) for p in edited if not p.function.is_kernel
        ]
        of_callees = max((needed for needed, declared in grown if needed > declared), default=0)
        for function, code, header in parts:
            registers, barriers = header.count(".registers"), header.count(".barriers")
            if need := needs.get(function) or (of_callees and needs_of(code.words, code.target)):
                wanted = registers if need.sets_own_limit else max(need.registers, of_callees if need.calls_out else 0)
                if wanted > 255:
                    self.warn(code.block.head, "R253 and R254 are used", "ptxas leaves the last two registers alone")
                if (wanted := min(wanted, 255)) > registers:
                    hint = beyond_limit(function, wanted)
                    self.warn(header.counts[".registers"], f"raised the register count to {wanted}", hint)
                if need.barriers > barriers:
                    self.warn(header.counts[".barriers"], f"raised the barrier count to {need.barriers}")
                registers, barriers = max(registers, wanted), max(barriers, need.barriers)
            self._store_counts(function, header, registers, barriers)

    def _store_counts(self, function: ElfFunction, header: Header, registers: int, barriers: int) -> None:
        automatic = self.parser.automatic
        for attribute in function.totals:
            if attribute in automatic:
                attribute.values[1] = registers
        if (function.code, "registers") in automatic:
            function.code.registers = registers
        if (function.code, "barriers") in automatic:
            function.code.flags |= barriers << BARRIERS_LOW
        if header.barrier_attribute:
            header.barrier_attribute.values = [barriers]
        elif function.barriers != barriers and function.info and function.value(Id.NUM_BARRIERS) is None:
            function.attributes.append(Attribute(BYTE, Id.NUM_BARRIERS, [barriers]))
        for name, stored, wanted in (
            (".registers", function.registers, registers),
            (".barriers", function.barriers, barriers),
        ):
            if stored != wanted:
                hint = "an attribute or section line gives a number in place of auto, or is missing"
                self.problems.found.append(
                    header.counts[name].line.diagnostic(f"the cubin would say {stored}, not {wanted}", hint)
                )

    def _follow_moves(self, elf: Elf, moved: list[_Part]) -> None:
        for part in moved:
            way_out = "delete this line if you know that nothing depends on it"
            found = [(pin.line, pin.arguments[0].name(), way_out) for pin in part.header.pins]
            found += [(part.code.block.head.line, *each) for each in obstacles(elf, part.function)]
            self.problems.found += [line.diagnostic(*cannot_move(part.function, *why)) for line, *why in found]
        self.problems.report()
        follow_moves(elf, {part.function.code: part.code.move for part in moved})

    def _restructure(self, elf: Elf, parts: list[_Part]) -> None:
        before = len(elf.sections), len(elf.symbols)
        if self.removed:
            editing.remove_functions(elf, self.removed)
        names = {part.function: part.code.block.head.arguments[0].name() for part in parts}
        renamed = [part for part in parts if names[part.function] != part.function.name]
        for function, code, header in parts:
            with self.problems.at(code.block.head.line):
                if function.is_kernel != (code.block.head.name == ".kernel"):
                    raise Error(
                        "a kernel cannot become a function, nor a function a kernel", "their calling conventions differ"
                    )
                if header.parameter_bytes != header.origin.number("parameters"):
                    editing.set_parameter_bytes(elf, function, header.parameter_bytes)
            with self.problems.at(header.counts[".shared"].line):
                if header.count(".shared") != function.shared_bytes:
                    self._set_shared(elf, function, code, header.count(".shared"))
        for function, _, _ in renamed:
            editing.rename_function(elf, function, names[function])
        for function, code, _ in renamed:
            if not function.name or sum(symbol.name == function.name for symbol in elf.symbols) > 1:
                self.problems.found.append(
                    code.block.head.line.diagnostic("this name is empty or taken", "choose another")
                )
        if renamed:
            editing.forget_unused_names(elf)
        self.restructured = bool(renamed) or before != (len(elf.sections), len(elf.symbols))

    @staticmethod
    def _set_shared(elf: Elf, function: ElfFunction, code: LinkedCode, size: int) -> None:
        machine = code.target
        if size > (most := 1024 * machine.multiprocessor.shared_kib):
            raise Error(f"{size} bytes of shared memory is more than {machine.name} has", f"use at most {most}")
        if 0 < size < machine.reserved_shared_bytes and elf.type == FileType.EXEC:
            hint = f"add {machine.reserved_shared_bytes} to what the kernel uses"
            raise Error(f"on {machine.name}, this size includes {machine.reserved_shared_bytes} reserved bytes", hint)
        editing.set_shared_bytes(elf, function, size)
