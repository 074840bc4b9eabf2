"""A function as a graph of blocks. Two graphs of one shape number their blocks alike."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable
from typing import NamedTuple

from cubinery.arch.forms import REGISTER_FILES, REUSE_MASK
from cubinery.arch.target import Target
from cubinery.binary.attributes import Id, records
from cubinery.binary.functions import ElfFunction
from cubinery.binary.model import Elf
from cubinery.binary.moves import references
from cubinery.diagnostics import Error
from cubinery.isa import values
from cubinery.isa.effects import STATEMENT, effects_table
from cubinery.isa.layout import check_register
from cubinery.isa.operands import Immediate, Register, first_of, operands_of
from cubinery.isa.solver import implies_descriptor

_MOST_INSTRUCTIONS, _DEEPEST_CALL = 500_000, 8  # once each call has a copy of its callee
Site = tuple[int, tuple[int, ...]]  # where a block starts, and where the calls round it return


class NotProved(Exception):
    """With the reason, and the instruction of the second function that it concerns, if any."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason)
        self.reason, self.index = reason, index


class StraightRun(NamedTuple):
    """A basic block, in one chain of calls."""

    indexes: range
    successors: tuple[int, ...]
    leaves: bool  # for code that is not here, which may read and write any register


class ProofProgram:
    """`blocks` are in reverse postorder."""

    def __init__(self, elf: Elf, function: ElfFunction, machine: Target, name: str) -> None:
        code, table = function.code.data, effects_table(machine).of
        self.name, self._function, self._machine = name, function, machine
        self.words = [int.from_bytes(code[at : at + 16], "little") for at in range(0, len(code) - 15, 16)]
        self.effects = [table[word & STATEMENT] for word in self.words]
        self._targets = {at: target for at in range(len(self.words)) if (target := self._target(at)) is not None}
        self._tables = self._jump_tables()
        calls = {at + 1 for at, each in enumerate(self.effects) if each.operation.flow == "call"}
        self._loaded = {at: place for at in range(len(self.words)) if (place := self._loaded_place(at)) in calls}
        self._relocations: dict[int, Hashable] = {}
        for each in references(elf, function.code):
            index, symbol = each.relocation.offset // 16, each.relocation.symbol
            is_inward = symbol.section is function.code
            self._loaded |= {index: (symbol.value + each.addend) // 16} if is_inward else {}
            own = each.relocation.type, None if is_inward else (symbol.name, symbol.value, each.addend)
            self._relocations[index] = self._relocations.get(index), own
        ends = (at + 1 for at, each in enumerate(self.effects) if each.operation.flow and each.runs)
        places = (at for targets in self._tables.values() for at in targets)
        self._starts = sorted({0, len(self.words), *ends, *places, *self._targets.values(), *self._loaded.values()})
        self._numbers: dict[int, int] = {}
        self.blocks = self._walk()

    def text(self, index: int) -> str:
        layout = self.effects[index].layout
        spelled = f"`{layout.text(self.words[index] & ~REUSE_MASK, 16 * index)}`" if layout else "the word"
        return f"{spelled} at {16 * index:#x} of {self.name}"

    def _target(self, index: int) -> int | None:
        layout = self.effects[index].layout
        for field in layout.form.fields if layout and self.effects[index].runs else ():
            if field.kind == "relative":
                if (address := values.integer(field, field.extract(self.words[index]), 16 * index)) % 16:
                    raise NotProved(f"{self.text(index)} names no instruction")
                return address // 16
        return None

    def _loaded_place(self, index: int) -> int:
        """A return address is loaded as a plain number."""
        effects = self.effects[index]
        number = first_of(Immediate, effects.layout, self.words[index]) if "move" in effects.operation.traits else None
        return int(number.value) // 16 if number and not number.value % 16 else -1

    def _jump_tables(self) -> dict[int, list[int]]:
        tables = {}
        for attribute in (each for each in self._function.attributes if each.id == Id.INDIRECT_BRANCH_TARGETS):
            for record in records(attribute) or ():
                offsets = (attribute.values[at] for at in (record.instruction, *record.targets))
                branch, *places = (each // 16 if isinstance(each, int) and not each % 16 else -1 for each in offsets)
                tables[branch] = places
        return tables

    def address(self, index: int) -> Hashable:
        """What an instruction says of places in the code, and of symbols, in terms that two functions can share."""
        place = self._loaded.get(index, self._targets.get(index))
        if index in self._tables:  # their entries are offsets, in a constant bank that must be the same
            return place, *self._tables[index]
        found = None if place is None else self._numbers.get(place, "unreached"), self._relocations.get(index)
        return None if found == (None, None) else found

    def loads_address(self, index: int) -> bool:
        return index in self._loaded and index not in self._relocations

    def _onward(self, last: int, stack: tuple[int, ...]) -> tuple[list[Site], bool]:
        effects, target = self.effects[last], self._targets.get(last)
        kind, operands = effects.operation.flow if effects.runs else "", operands_of(effects.layout, self.words[last])
        registers = [each for each in operands if isinstance(each, Register)]
        is_conditional = effects.guard or registers or {"DIV", "CONV"} & set(effects.operation.modifiers)
        rest = [(last + 1, stack)] if is_conditional or not kind else []
        is_direct = target is not None and not any(port.startswith(("R:", "UR:")) for _, port in effects.inputs)
        if kind == "call" and (not is_direct or last in self._relocations):
            return [(last + 1, stack)], True
        if kind in ("call", "jump") and target is not None:
            comes_back = kind == "call" and last + 1 in (*self._loaded.values(), *self._taken_addresses(last))
            return [(target, (*stack, last + 1) if comes_back else stack), *rest], False
        if kind == "table" and last in self._tables:
            return [*((each, stack) for each in self._tables[last]), *rest[: bool(effects.guard)]], False
        if kind == "return" and stack:
            return [(stack[-1], stack[:-1]), *rest[: bool(effects.guard)]], False
        if kind == "return" and not self._function.is_kernel:
            return rest[: bool(effects.guard)], True
        if kind not in ("", "exit"):
            raise NotProved(f"it is not known where {self.text(last)} goes")
        return rest, False

    def _taken_addresses(self, call: int) -> list[int]:
        before = range(max(call - 4, 0), call)
        return [call + 1 for at in before if "takes_address" in self.effects[at].operation.traits]

    def _indexes(self, site: Site) -> range:
        start, stack = site
        if not 0 <= start < len(self.words):
            raise NotProved(f"{self.name} can run off its end")
        if len(stack) > _DEEPEST_CALL:
            raise NotProved(f"the calls of {self.name} are recursive, or more than {_DEEPEST_CALL} deep")
        indexes = range(start, self._starts[bisect_right(self._starts, start)])
        for index in indexes:
            self._check_known(index)
        return indexes

    def _check_known(self, index: int) -> None:
        """Nobody says what a misaligned or missing register does. ptxas does leave an implied descriptor odd."""
        if not (layout := self.effects[index].layout):
            raise NotProved(f"no table knows {self.text(index)}")
        implied = layout.form.descriptor if implies_descriptor(layout.form) else None
        for at, (field, access) in enumerate(zip(layout.form.fields, layout.access, strict=True)):
            if field.kind in REGISTER_FILES and at != implied:
                try:
                    check_register(field, field.extract(self.words[index]), access.width, self._machine)
                except Error as error:
                    raise NotProved(f"in {self.text(index)}, {error.diagnostics[0].message}") from None

    def _walk(self) -> list[StraightRun]:
        found: dict[Site, tuple[range, list[Site], bool]] = {}
        finished, waiting, size = list[Site](), [(False, (0, tuple[int, ...]()))], 0
        while waiting:
            is_done, site = waiting.pop()
            if is_done:
                finished.append(site)
            elif site not in found:
                indexes = self._indexes(site)
                found[site] = indexes, *self._onward(indexes[-1], site[1])
                self._numbers.setdefault(site[0], len(self._numbers))
                waiting += [(True, site), *((False, each) for each in reversed(found[site][1]))]
                if (size := size + len(indexes)) > _MOST_INSTRUCTIONS:
                    raise NotProved(f"with its calls, {self.name} has more than {_MOST_INSTRUCTIONS:,} instructions")
        ranks = {site: rank for rank, site in enumerate(reversed(finished))}
        return [
            StraightRun(found[site][0], tuple(ranks[each] for each in found[site][1]), found[site][2]) for site in ranks
        ]
