"""A function of a cubin as a body, and back. No instruction is printed or parsed on the way."""

from __future__ import annotations

from collections.abc import Sequence

from cubinery.analysis.addresses import Addresses
from cubinery.analysis.labels import END, START
from cubinery.analysis.needs import needs_of
from cubinery.arch.forms import CONTROL_MASK, code_of, words_of
from cubinery.binary import editing
from cubinery.binary.attributes import (
    PARAMETER_BYTES,
    Id,
    ParameterRecord,
    keep_records,
    name_of,
    parameter_attribute,
    parameter_of,
    records,
)
from cubinery.binary.functions import ElfFunction, functions_of
from cubinery.binary.model import Attribute, Elf
from cubinery.binary.moves import Move, references
from cubinery.diagnostics import Diagnostic, Error, gathered
from cubinery.ir.body import NOP, USUAL_THREADS, Body, Convention, Locator, pad
from cubinery.ir.instruction import Instr, LabelRef
from cubinery.isa.control import Control
from cubinery.toolchain.cubin import Cubin, declared_threads, elf_of, target_of
from cubinery.toolchain.following import beyond_limit, cannot_move, follow_moves, obstacles

_MOST_REGISTERS = 255


def _split(label: str) -> tuple[str, int]:
    """A label's name and its shift. One that points at no instruction is only a number."""
    if not label.startswith("."):
        return "", int(label, 16)
    name, _, shift = label.partition("+")
    return name, int(shift or "0", 16)


class Lifted:
    """`write_back` changes `elf`, and so works once."""

    def __init__(self, elf: Elf, function: ElfFunction) -> None:
        self.elf, self.function, self.target = elf, function, target_of(elf)
        self._relocations = list(references(elf, function.code))
        self.addresses = Addresses(function, self.target, self._relocations)
        code = function.code.data
        self._words = words_of(code)
        last = max((16 * at for at, word in enumerate(self._words) if word & ~CONTROL_MASK != NOP), default=0)
        self._padding_start = max([last, *self.addresses.places, *self.addresses.instructions]) // 16 + 1
        self._places: dict[str, int] = {}

    def body(self, locator: Locator) -> Body:
        """Without the NOPs at its end."""
        addresses = self.addresses
        instructions = [
            Instr(word, 0, True, origin=16 * at) for at, word in enumerate(self._words[: self._padding_start])
        ]
        for index, label in addresses.operands.items():
            field = addresses.field_of(index)
            instructions[index].word &= ~field.mask
            instructions[index].reference = LabelRef(*_split(label), field)
        for offset in addresses.places:
            instructions[offset // 16].labels = (addresses.place(offset),)
        for offset in addresses.instructions:
            instructions[offset // 16].own_labels = (addresses.instruction(offset),)
        body = Body(self.target, instructions, locator)
        body.tables = addresses.indirect
        limit, threads = self.function.value(Id.MAXREG_COUNT) or _MOST_REGISTERS, declared_threads(self.function)
        body.convention = Convention(self.function.is_kernel, limit, threads=threads or USUAL_THREADS)
        return body

    def is_unedited(self, code: bytes) -> bool:
        return code == self.function.code.data[: 16 * self._padding_start]

    def write_back(self, body: Body, parameters: Sequence[ParameterRecord]) -> None:
        """The body has been through the passes. `parameters` are the function's own, and perhaps more."""
        function, old_size = self.function, self.addresses.size
        words = [each.word for each in body.instructions] + self._words[self._padding_start :]
        if len(words) != len(self._words):
            pad(words, self.target)
        self._places = {name: 16 * min(at, len(words)) for name, at in body.places().items()}
        self._places |= {"": 0, START: 0, END: 16 * len(words)}
        self._link(body, words)
        origins = [each.origin for each in body.instructions][: len(words)]
        origins += [None] * (len(words) - len(origins))
        anchors = {old: self._places[self.addresses.place(old)] for old in self.addresses.places}
        moved = [*anchors.items(), *((old, 16 * at) for at, old in enumerate(origins) if old is not None)]
        has_moved = 16 * len(words) != old_size or any(old != new for old, new in moved)
        if has_moved:
            self._check_can_move(body)
        self._follow_labels(body)
        function.code.data = code_of(words)
        follow_moves(self.elf, {function.code: Move(origins, anchors, old_size)} if has_moved else {})
        if words != self._words:
            self._raise_counts(body, words)
        if list(parameters) != function.parameters:
            self._set_parameters(parameters)

    def _link(self, body: Body, words: list[int]) -> None:
        for index, instr in enumerate(body.instructions):
            if not (reference := instr.reference):
                continue
            if reference.label.startswith(".I_") and reference.label not in self._places:
                message = f"this holds the address of the instruction at 0x{reference.label[3:]}, which was removed"
                raise body.error(instr, message, "remove this too")
            if reference.label not in self._places:
                raise body.error(instr, f"undefined label {reference.label}", f"define it with {reference.label}:")
            try:
                words[index] |= reference.bits(self._places[reference.label], 16 * index)
            except Error as error:
                raise body.error(instr, *error.diagnostics[0][:2]) from None

    def _check_can_move(self, body: Body) -> None:
        for index, word in enumerate(self._words):
            if not Control.of(word).in_range or not body.effects(Instr(word, 0, True)).layout:
                self.addresses.pin(16 * index, "a raw word may hold an address")
                break
        reasons = [(pin, "edit its source, where you can overrule that") for pin in self.addresses.pins]
        reasons += obstacles(self.elf, self.function)
        if reasons:
            raise gathered(Diagnostic(*cannot_move(self.function, *each)) for each in reasons)

    def _offset(self, label: str) -> int | None:
        """Where a label is now; None if its instruction is gone."""
        name, shift = _split(label)
        return self._places[name] + shift if name in self._places else None

    def _needed_offset(self, label: str) -> int:
        if (offset := self._offset(label)) is None:
            raise Error(f"{self.function.name}: a relocation returns to a call that was removed", "keep that call")
        return offset

    def _follow_labels(self, body: Body) -> None:
        addresses, function = self.addresses, self.function
        for attribute in function.attributes:
            if addresses.lists_exits(attribute):
                names = (body.effects(each).operation.mnemonic for each in body.instructions)
                attribute.values = [16 * at for at, name in enumerate(names) if name == "EXIT"]
            else:
                self._follow_in_attribute(body, attribute)
        for each in self._relocations:
            relocation = each.relocation
            if (offset := self._offset(addresses.instruction(relocation.offset))) is None:
                each.table.relocations.remove(relocation)
                self._warn(body, f"the relocation at {relocation.offset:#x} is dropped: its instruction was removed")
                continue
            if addresses.is_into_itself(relocation):
                relocation.addend = self._needed_offset(addresses.return_address(relocation.addend))
            relocation.offset = offset
        for symbol in function.symbols:
            start, end = (self._needed_offset(addresses.boundary(symbol.value + each)) for each in (0, symbol.size))
            symbol.value, symbol.size = start, end - start
        for bank in (each for each in function.owned if each.name in addresses.tables):
            data = bytearray(bank.data)
            for at, label in addresses.tables[bank.name].items():
                data[at : at + 4] = self._needed_offset(label).to_bytes(4, "little")
            bank.data = bytes(data)

    def _follow_in_attribute(self, body: Body, attribute: Attribute) -> None:
        found = records(attribute) or []
        offsets = {at: self._offset(label) for at, label in self.addresses.in_attribute(attribute).items()}
        for at, offset in offsets.items():
            attribute.values[at] = offset or 0
        kept = [at for at, record in enumerate(found) if offsets.get(record.instruction, 0) is not None]
        if len(kept) < len(found):
            keep_records(attribute, kept, self.function.attributes)
            self._warn(body, f"a record of {name_of(attribute.id)} is dropped: its instruction was removed")

    @staticmethod
    def _warn(body: Body, message: str, hint: str = "") -> None:
        body.warnings.append(body.locator.diagnostic(None, message, hint, "warning"))

    def _raise_counts(self, body: Body, words: list[int]) -> None:
        """They never fall: a callee may need them."""
        function, needs = self.function, needs_of(words, self.target)
        registers = function.registers
        if not needs.sets_own_limit and needs.registers > registers:
            registers = min(needs.registers, _MOST_REGISTERS)
            if hint := beyond_limit(function, registers):
                self._warn(body, f"raised the register count to {registers}", hint)
            if needs.registers > _MOST_REGISTERS:
                self._warn(body, "R253 and R254 are used", "ptxas leaves the last two registers alone")
        editing.set_counts(self.elf, function, registers, max(function.barriers, needs.barriers))

    def _set_parameters(self, parameters: Sequence[ParameterRecord]) -> None:
        attributes, size = self.function.attributes, parameters[-1].offset + parameters[-1].size
        old = [at for at, each in enumerate(attributes) if parameter_of(each)]
        kind = Id(attributes[old[0]].id) if old else Id.KPARAM_INFO
        if size > PARAMETER_BYTES[kind]:
            message = f"the parameters take {size} bytes, and this kernel can have {PARAMETER_BYTES[kind]}"
            raise Error(message, "pass a pointer instead")
        new = [parameter_attribute(kind, *each) for each in enumerate(parameters)][len(old) :]
        place = old[0] if old else len(attributes)
        attributes[place:place] = reversed(new)  # ptxas lists the last first
        editing.set_parameter_bytes(self.elf, self.function, size)


def lift(cubin: Cubin, kernel: str) -> Lifted:
    elf = elf_of(cubin)
    return Lifted(elf, next(each for each in functions_of(elf) if each.is_kernel and each.name == kernel))
