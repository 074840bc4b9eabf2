"""An instruction's form, as its semantics see it.

Register numbers and immediates are read at run time, so one handler serves every instruction of a form. Each
modifier, sign, suffix and operand must be asked for: a form with one that nothing asked for is not emulated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar

from cubinery.arch.forms import Field
from cubinery.arch.target import TensorSums
from cubinery.emulator.state import (
    ALL_LANES,
    BANK_BYTES,
    BANKS,
    FILE_SIZES,
    LANES,
    WIDEST,
    Status,
    fail,
    mask_of,
    set_lanes,
)
from cubinery.isa.layout import Layout
from cubinery.isa.shapes import OperandKind, Shape, shapes_of
from cubinery.native.code import NativeCode, Pointer, shape_of
from cubinery.native.values import BOOL, F32, S32, U32, U64, Traced, Type, joined, where

T = TypeVar("T")


class NotEmulated(Exception):
    """Its text names the part of the instruction that is not."""


def slot_count(field: Field) -> int:
    return 2 if field.kind in ("relative", "f64") or field.width + field.scale > 32 else 1


class TracedOperand:
    def __init__(self, op: Op, shape: Shape) -> None:
        self.op, self.shape, self.name = op, shape, shape.name
        self.fields = [term.field for term in shape.terms]
        self.marks, self.unasked, self.is_used = set(shape.marks), set(shape.marks), False
        self.is_in_memory = shape.kind in (OperandKind.CONSTANT, OperandKind.ADDRESS)
        is_plain = len(self.fields) == 1 and not self.is_in_memory
        self.kind = op.layout.form.fields[self.fields[0]].kind if is_plain else ""
        self.width = op.layout.access[self.fields[0]].width if is_plain else 1
        self.is_written = is_plain and op.layout.access[self.fields[0]].writes
        self.is_predicate = self.kind in ("P", "UP")

    def refusal(self) -> NotEmulated:
        return NotEmulated(f"the operand {self.name}" if not self.fields else f"this {self.shape.kind.value} operand")

    def has(self, mark: str) -> bool:
        self.unasked.discard(mark)
        return mark in self.marks

    def terms(self) -> Iterator[tuple[str, Traced]]:
        """The parts of an address or a branch target: each one's kind, and its 64 bits."""
        self.is_used = True
        for index, scale in self.shape.terms:
            yield self.op.layout.form.fields[index].kind, self.op.field(index, U64) * scale

    def address(self) -> Traced:
        return sum((value for _, value in self.terms()), self.op.code.constant(0, U64))

    def bank(self) -> Traced:
        if self.name != "c" or self.shape.selector is None:
            raise NotEmulated("a constant bank that a register names")
        return self.op.field(self.shape.selector, U32) & BANKS - 1

    def constant_at(self, offset: Traced, type: Type, count: int = 1) -> Pointer:
        start = self.bank() * BANK_BYTES + (offset.to(U32) & BANK_BYTES - 1)
        return self.op.worker.constants.follow(shape_of(U32)).offset_by(start, shape_of(type, count))

    def word(self, index: int) -> Traced:
        """One register of a wide operand."""
        self.is_used = True
        if self.kind not in ("R", "UR") or index >= self.width:
            raise NotEmulated("an operand of this width")
        return self.op.register(self.fields[0], index).get()

    def bits(self, type: Type = U32) -> Traced:
        """Without its signs."""
        self.is_used = True
        whole = U64 if type.bits == 64 else U32
        if self.shape.kind is OperandKind.CONSTANT:
            value = self.constant_at(self.address().lane(0), whole).get()
        elif self.kind:
            value = self.op.field(self.fields[0], whole)
        elif self.shape.kind in (OperandKind.REGISTER, OperandKind.IMMEDIATE):
            value = self.op.code.constant(0 if self.shape.kind is OperandKind.REGISTER else int(self.name, 16), whole)
        else:
            raise self.refusal()
        return value.view(type) if type.kind == "f" else value.to(type)

    def integer(self, type: Type = U32) -> Traced:
        value = self.bits(type)
        return -value if self.has("-") else ~value if self.has("~") else value

    def signed(self, value: Traced) -> Traced:
        """A float with this operand's bars and minus applied."""
        value = abs(value) if self.has("|") else value
        return -value if self.has("-") else value

    def real(self, type: Type = F32) -> Traced:
        return self.signed(self.bits(type))

    def truth(self) -> Traced:
        self.is_used = True
        if self.is_predicate:
            mask = self.op.register(self.fields[0]).get()
            value = mask.view(BOOL) if self.kind == "P" else mask != 0
        elif self.has("SIGN"):
            value = self.bits(S32) < 0
        else:
            raise self.refusal()
        return ~value if self.has("!") else value


class Modifiers:
    """Those of an instruction. Each must be asked for, or the instruction is not emulated."""

    def __init__(self, layout: Layout) -> None:
        self.mnemonic, self.modifiers = layout.form.mnemonic, layout.modifiers.split(".")[1:]
        self._unasked = set(self.modifiers)

    def has(self, *modifiers: str) -> bool:
        self._unasked.difference_update(modifiers)
        return any(each in self.modifiers for each in modifiers)

    def ignore(self, *modifiers: str) -> None:
        """For those that change no result here, such as hints for the caches."""
        self.has(*modifiers)

    def each(self, choices: Mapping[str, T]) -> list[T]:
        """What its modifiers stand for, in their order."""
        self.has(*choices)
        return [choices[each] for each in self.modifiers if each in choices]

    def choose(self, choices: Mapping[str, T], default: T | None = None) -> T:
        found = self.each(choices)
        if len(found) == 1:
            return found[0]
        if found or default is None:
            raise NotEmulated("this set of modifiers")
        return default

    def which(self, names: str, default: str | None = None) -> str:
        return self.choose({name: name for name in names.split()}, default)

    def unasked(self) -> list[str]:
        return [f".{each}" for each in self.modifiers if each in self._unasked]


class Op(Modifiers):
    """`sources` and `conditions` are what it reads, `targets` and `flags` what it writes: values, and predicates."""

    def __init__(
        self, layout: Layout, sums: TensorSums, is_move: bool, code: NativeCode, *arguments: Pointer | Traced
    ) -> None:
        worker, warp, instruction, lanes = arguments
        assert isinstance(worker, Pointer) and isinstance(warp, Pointer) and isinstance(instruction, Pointer)
        assert isinstance(lanes, Traced)
        super().__init__(layout)
        self.layout, self.sums, self.code = layout, sums, code
        self.worker, self.warp, self.instruction, self._slots = worker, warp, instruction, instruction.operands
        self.lanes = lanes  # the active threads whose guard is true: at least one
        self.multiplies_zeros = is_move  # its first two sources are RZ
        self._first_slots = [0, *accumulate(map(slot_count, layout.form.fields))]
        self.operands = [TracedOperand(self, each) for each in shapes_of(layout)]
        self.inputs = [each for each in self.operands if not each.is_written]
        self.sources = [each for each in self.inputs if not each.is_predicate]
        self.conditions = [each for each in self.inputs if each.is_predicate]
        self.targets = [each for each in self.operands if each.is_written and not each.is_predicate]
        self.flags = [each for each in self.operands if each.is_written and each.is_predicate]
        self._writes: list[Callable[[bool], None]] = []

    def register(self, field: int, index: int = 0) -> Pointer:
        shape = shape_of(U32, LANES if self.layout.form.fields[field].kind == "R" else 1)
        assert index < WIDEST
        return self.warp.offset_by(self._slots[self._first_slots[field]].get() + index * shape.itemsize, shape)

    def field(self, index: int, type: Type) -> Traced:
        """A register or an immediate, as a U32 or a U64."""
        field = self.layout.form.fields[index]
        if field.kind in FILE_SIZES:
            low = self.register(index).get()
            is_pair = type == U64 and self.layout.access[index].width > 1
            return joined(low, self.register(index, 1).get()) if is_pair else low.to(type)
        slot = self._slots[self._first_slots[index]]
        if slot_count(field) == 2:
            return slot.offset_by(0, shape_of(type)).get()
        return slot.get().to(S32 if field.kind == "signed" else U32).to(type)

    def exactly(self, count: int) -> list[TracedOperand]:
        """Its sources, where some forms of the mnemonic have others."""
        if len(self.sources) != count:
            raise NotEmulated(f"{len(self.sources)} sources")
        return self.sources

    def integers(self, type: Type = U32) -> list[Traced]:
        return [each.integer(type) for each in self.sources]

    def condition(self, index: int = 0) -> Traced:
        return self.conditions[index].truth()

    def lane_numbers(self) -> Traced:
        return self.code.vector(range(LANES))

    def first_lane(self, value: Traced) -> Traced:
        return value.lane(self.lanes.trailing_zeros())

    def fail_where(self, condition: Traced, status: Status, **facts: Traced | int) -> None:
        threads = mask_of(condition) & self.lanes
        with self.code.when(threads != 0, rarely=True):
            lane = threads.trailing_zeros()
            own = {name: fact.lane(lane) if isinstance(fact, Traced) else fact for name, fact in facts.items()}
            fail(self.code, self.worker, status, lane=lane, **own)

    def need_whole_warp(self) -> None:
        absent = self.warp.live.get() & ~self.lanes
        with self.code.when(absent != 0, rarely=True):
            lane = self.lanes.trailing_zeros()
            branch = self.warp.split_at[lane].get()
            fail(self.code, self.worker, Status.PARTIAL_WARP, lane=lane, other=absent, address=branch)

    def result(self, *values: Traced) -> None:
        """Write the target's registers in turn, once everything has been read. 64 bits fill two.

        A load of 256 bits has two targets, and names the upper one first.
        """
        words = []
        for value in values:
            bits = value.view(Type("u", value.type.bits)) if value.type.kind == "f" else value
            words += [bits.to(U32), (bits >> 32).to(U32)] if bits.type.bits == 64 else [bits.to(U32)]
        places = [(target, index) for target in reversed(self.targets) for index in range(target.width)]
        if len(words) != len(places):
            raise NotEmulated("a result of this width")
        for (target, index), word in zip(places, words, strict=True):
            target.is_used = True
            self._write(self.register(target.fields[0], index), target.kind, word)

    def predicates(self, *truths: Traced) -> None:
        """Write as many of these as it has flags for."""
        for flag, truth in zip(self.flags, truths, strict=False):
            flag.is_used = True
            self.write_predicate(self.register(flag.fields[0]), flag.kind, truth)

    def write_predicate(self, place: Pointer, file: str, truth: Traced) -> None:
        self._write(place, file, mask_of(truth) if file == "P" else where(truth, ALL_LANES, 0))

    def _write(self, place: Pointer, file: str, value: Traced) -> None:
        def write(is_whole_warp: bool) -> None:
            if file in ("UR", "UP"):
                place.set(self.first_lane(value))
            elif is_whole_warp:
                place.set(value)
            elif file == "R":
                set_lanes(place, self.lanes, value)
            else:
                place.set(place.get() & ~self.lanes | value & self.lanes)

        self._writes.append(write)

    def finish(self) -> list[int]:
        """Gives the fields of the predicates that nothing asked for: the handler is right only where they are PT."""
        unasked = self.unasked()
        for number, operand in enumerate(self.operands, 1):
            if not operand.is_predicate:
                unasked += [f"`{mark}` on operand {number}" for mark in sorted(operand.unasked)]
                unasked += [f"operand {number}"] if not operand.is_used else []
        if unasked:
            raise NotEmulated(unasked[0])
        if self._writes:
            with self.code.when(self.lanes != ALL_LANES, rarely=True):
                for write in self._writes:
                    write(False)
                self.code.give()
            for write in self._writes:
                write(True)
        return [each.fields[0] for each in self.operands if each.is_predicate and not each.is_used]
