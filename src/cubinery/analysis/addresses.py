"""Find every code address in a function, and name each with a label."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

from cubinery.analysis.labels import JUMP_TABLE_BANK, PLACES, START, Labels
from cubinery.arch.forms import Field
from cubinery.arch.target import Target
from cubinery.arch.units import Operation
from cubinery.binary.attributes import WORDS, Id, records
from cubinery.binary.functions import ElfFunction
from cubinery.binary.model import Attribute, Relocation, Section, SymbolType
from cubinery.binary.moves import Reference
from cubinery.isa import operands, values
from cubinery.isa.codec import codec
from cubinery.isa.effects import STATEMENT, effects_table
from cubinery.isa.memo import Memo
from cubinery.isa.operands import Immediate, Register, operands_of
from cubinery.isa.shapes import shapes_of, target_field

_BRANCH_FAMILY = re.compile(rb"[\x40-\x5f\xce]")  # the low byte of each opcode that can hold or take an address
_MOVE_FAMILY = re.compile(rb"[\x02\x24\x82]")  # the low byte of MOV, IMAD.MOV and UMOV
_REACH = 256  # how many instructions before its call a return address is looked for
_STATEMENT_BYTES = 13  # of a word. Its control code and its reuse flags come after these
_TAKING = "takes_address"


class _Branch(NamedTuple):
    field: Field | None  # that holds a code address
    distance: int  # from the instruction to that
    operation: Operation
    base: Register | None  # that is added to it
    may_go_on: bool  # to the next instruction
    is_plain: bool  # it only names a place, as a jump or a BSSY does


class _Move(NamedTuple):
    field: Field | None  # that holds the number. None if it is no move of one
    number: int
    destination: Register | None


_Kind = TypeVar("_Kind", _Branch, _Move)


def _branch(machine: Target, word: int) -> _Branch:
    """Without its distance."""
    effects = effects_table(machine).of[word]
    field, base = target_field(effects.layout) if effects.layout else None, None
    if effects.operation.flow in ("table", "call", "return"):
        last = (*operands_of(effects.layout, word), None)[-2:][0]
        base = last.base if isinstance(last, operands.CodeAddress) else last if isinstance(last, Register) else None
    base = base if base and base.file in ("R", "UR") else None
    is_plain = bool(field) and effects.operation.flow in ("jump", "") and _TAKING not in effects.operation.traits
    return _Branch(field, 0, effects.operation, base, not effects.runs or effects.is_conditional, is_plain)


def _move(machine: Target, word: int) -> _Move:
    """Without its number."""
    effects = effects_table(machine).of[word & STATEMENT]
    if "move" in effects.operation.traits and effects.layout:
        match operands_of(effects.layout, word):
            case [Register() as to, Immediate(int())] | [
                Register() as to,
                Register(base=None),
                Register(base=None),
                Immediate(int()),
            ]:
                [term] = shapes_of(effects.layout)[-1].terms
                return _Move(effects.layout.form.fields[term.field], 0, to)
    return _Move(None, 0, None)


@cache
def _decoded(machine: Target, first_of_its_kind: Callable[[Target, int], _Kind]) -> Memo[bytes, _Kind]:
    """Many statements differ only in the value of their `field`."""
    layout_of, masks, kinds = codec(machine).decoder.layout, dict[int, int](), dict[tuple[int, int], _Kind]()

    def decode(statement: bytes) -> _Kind:
        word = int.from_bytes(statement, "little")
        layout = id(layout_of(word))
        if (key := (layout, word & ~masks.get(layout, 0))) not in kinds:
            first = first_of_its_kind(machine, word)
            key = layout, word & ~masks.setdefault(layout, first.field.mask if first.field else 0)
            kinds[key] = first
        known: _Kind = kinds[key]
        if not (field := known.field):
            return known
        return type(known)._make((field, values.integer(field, field.extract(word), 0), *known[2:]))

    return Memo(decode)


class Addresses(Labels):
    """`operands` has the label of each instruction with a code address."""

    def __init__(self, function: ElfFunction, machine: Target, relocations: Iterable[Reference]) -> None:
        self.function, code = function, function.code.data
        branches: Memo[bytes, _Branch] = _decoded(machine, _branch)
        self._moves: Memo[bytes, _Move] = _decoded(machine, _move)
        self.branches = {
            (at := each.start()): branches[code[16 * at : 16 * at + _STATEMENT_BYTES]]
            for each in _BRANCH_FAMILY.finditer(code[::16])
        }
        size = len(code) & ~15
        targets = {
            at: target
            for at, each in self.branches.items()
            if each.is_plain and 0 <= (target := 16 * at + each.distance) < size and not target & 15
        }
        others = [(at, self.branches[at]) for at in sorted(self.branches.keys() - targets.keys())]
        super().__init__(size, {16 * at for at, each in others if each.operation.flow == "call"})
        self.places.update(targets.values())
        self.operands = dict(zip(targets, map(PLACES.__getitem__, targets.values()), strict=True))
        self.exits: list[int] = []
        self.indirect: dict[int, list[str]] = {}  # by its offset, where a branch through a table can go
        self._entries = {symbol.value for symbol in function.symbols if symbol.type == SymbolType.FUNC}
        self._served = self._find_jump_tables()
        for index, branch in others:
            self._label_branch(index, branch)
        self._label_surroundings(relocations)

    def field_of(self, index: int) -> Field:
        """That holds the address of one of the `operands`."""
        field = (self.branches.get(index) or self._move_at(index)).field
        assert field
        return field

    def lists_exits(self, attribute: Attribute) -> bool:
        """Whether an attribute can simply be worked out again."""
        return (attribute.format, attribute.id) == (WORDS, Id.EXIT_INSTR_OFFSETS) and attribute.values == self.exits

    def in_attribute(self, attribute: Attribute) -> dict[int, str]:
        """The label for each of its values that is a code offset."""
        return {
            at: self.place(offset) if at in record.targets else self.instruction(offset)
            for record in records(attribute) or ()
            for at in (record.instruction, *record.targets)
            if isinstance(offset := attribute.values[at], int)
        }

    def is_into_itself(self, relocation: Relocation) -> bool:
        """Whether the addend of a relocation in the code is an offset in that code."""
        return bool(relocation.addend) and relocation.symbol is self.function.symbol and not relocation.symbol.value

    def _label_surroundings(self, relocations: Iterable[Reference]) -> None:
        function = self.function
        if function.info and function.info.data:
            self.pin(0, "its attributes cannot be read, and may hold code offsets")
        for attribute in function.attributes:
            if not self.lists_exits(attribute):
                self.in_attribute(attribute)
        for relocation in (each.relocation for each in relocations):
            self.instruction(relocation.offset)
            if self.is_into_itself(relocation):
                self.return_address(relocation.addend)
            elif relocation.symbol.section is function.code and (relocation.addend or relocation.offset % 16):
                self.pin(relocation.offset, "a relocation counts from a subroutine")
        for symbol in function.symbols:
            self.boundary(symbol.value)
            if symbol.size:
                self.boundary(symbol.value + symbol.size)

    def _label_branch(self, index: int, branch: _Branch) -> None:
        field, distance, operation, base, *_ = branch
        target, takes_address = 16 * index + distance, _TAKING in operation.traits
        if operation.flow == "table":
            if field and not target and 16 * index in self._served:
                self.operands[index] = START
            elif field:
                self.pin(16 * index, f"a {operation.mnemonic} jumps through a table that was not found")
        elif field:
            label = self.return_address if takes_address else self.boundary if base else self.place
            self.operands[index] = label(target)
        if operation.mnemonic == "EXIT":
            self.exits.append(16 * index)
        elif operation.flow == "call" and "leaves_section" not in operation.traits:
            if base:
                reason = "a call goes through a function pointer, and nothing marks where pointers are kept"
                self.pin(16 * index, reason)
            self._label_return(index, bool(field) and target in self._entries)
        elif takes_address and not field:
            self._label_distance(index)

    def _move_at(self, index: int) -> _Move:
        return self._moves[self.function.code.data[16 * index : 16 * index + _STATEMENT_BYTES]]

    @cached_property
    def _all_loads(self) -> defaultdict[int, list[int]]:
        """By their numbers."""
        loads = defaultdict[int, list[int]](list)
        for index in map(re.Match.start, _MOVE_FAMILY.finditer(self.function.code.data[::16])):
            if (move := self._move_at(index)).field:
                loads[move.number].append(index)
        return loads

    def _loads_of(self, number: int, start: int, end: int) -> list[int]:
        """The instructions in a range that put `number` in a register: from bit 32, or from 24 in a wide one."""
        if end - start > _REACH:
            return [index for index in self._all_loads[number] if start <= index < end]
        code, digits, places, at = self.function.code.data, number.to_bytes(4, "little"), {}, 16 * max(start, 0)
        while (at := code.find(digits, at + 1, 16 * end)) >= 0:
            if at & 15 in (3, 4) and _MOVE_FAMILY.match(code, at & ~15):
                places[at >> 4] = self._move_at(at >> 4)
        return [index for index, move in places.items() if move.field and move.number == number]

    @cached_property
    def _link_registers(self) -> set[str]:
        return {str(each.base) for each in self.branches.values() if each.operation.flow == "return"}

    def _label_return(self, call: int, is_subroutine: bool) -> None:
        """A CALL.REL does not keep its return address: an ordinary MOV loads it. Without one, it is a plain jump."""
        back = 16 * call + 16
        loads = self._loads_of(back, call - _REACH, call) or self._loads_of(back, 0, self.size if is_subroutine else 0)
        if len(loads) > 1:  # one may be a constant that happens to be equal
            loads = [each for each in loads if str(self._move_at(each).destination) in self._link_registers] or loads
        if len(loads) == 1:
            self.operands[loads[0]] = self.return_address(back)
        elif loads or is_subroutine:
            self.pin(16 * call, "a call's return address is not loaded by exactly one MOV")

    def _label_distance(self, index: int) -> None:
        """Before sm_90, a return address is LEPC's result, plus one offset, less LEPC's own."""
        start = max((at // 16 for at in self.calls if at < 16 * index), default=0)
        call = min((at // 16 for at in self.calls if at > 16 * index), default=0)
        own, back = (self._loads_of(offset, start, call) for offset in (16 * index, 16 * call + 16))
        if len(own) == len(back) == 1:
            self.operands[own[0]] = self.instruction(16 * index)
            self.operands[back[0]] = self.return_address(16 * call + 16)
        else:
            self.pin(16 * index, "a LEPC takes an address whose use was not found")

    def _find_jump_tables(self) -> set[int]:
        """Label the tables, which lie unmarked among other constants, and return the branches that they serve."""
        banks = [section for section in self.function.owned if section.name.startswith(JUMP_TABLE_BANK)]
        served = set()
        for attribute in self.function.attributes:
            for record in records(attribute) or () if attribute.id == Id.INDIRECT_BRANCH_TARGETS else ():
                branch, *targets = (attribute.values[at] for at in (record.instruction, *record.targets))
                if isinstance(branch, int):
                    self.indirect[branch] = [self.place(each) for each in targets if isinstance(each, int)]
                    if any(self._label_table(bank, targets) for bank in banks):
                        served.add(branch)
        return served

    def _label_table(self, bank: Section, targets: Sequence[object]) -> bool:
        words, wanted = memoryview(bank.data[: len(bank.data) & ~3]).cast("I").tolist(), sorted(targets, key=str)
        members, count = set(targets), len(targets)
        starts = [
            at for at, word in enumerate(words) if word in members and sorted(words[at : at + count], key=str) == wanted
        ]
        for start in [at for at in starts if words[at : at + count] == list(targets)] or starts:
            self.tables.setdefault(bank.name, {}).update(
                {4 * at: self.place(words[at]) for at in range(start, start + count)}
            )
        return bool(starts)
