"""What `KernelEditor` shows of a kernel: its instructions, basic blocks and loops."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from cubinery.arch.forms import CONTROL_MASK, REUSE_MASK, STAY, union
from cubinery.diagnostics import Error
from cubinery.ir.body import Body
from cubinery.ir.instruction import DESCRIPTOR, Instr
from cubinery.isa.control import Control, parse_control
from cubinery.isa.effects import VIRTUAL, Effects, named_registers, register_name
from cubinery.isa.operands import Register, TypedOperand, guard_of, operands_of
from cubinery.isa.raw import RAW, raw_statement
from cubinery.isa.shapes import shapes_of


def name_in(body: Body, bit: int) -> str:
    """Of a register of any kind."""
    if bit < VIRTUAL:
        return register_name(bit)
    owner = next(each for each in body.registers() if not each.is_pinned and 0 <= bit - each.first < each.size)
    return owner.spell(bit - owner.first)


class EditableInstruction:
    """One instruction of a `KernelEditor`. It stays the same object wherever it goes."""

    __slots__ = ("_body", "_instr")

    def __init__(self, body: Body, instr: Instr) -> None:
        self._body, self._instr = body, instr

    @property
    def _effects(self) -> Effects:
        return self._body.effects(self._instr)

    @property
    def _names(self) -> dict[int, str]:
        virtuals = self._instr.virtuals
        return {each.position: "descriptor" if each.bit == DESCRIPTOR else self._name(each.bit) for each in virtuals}

    def _name(self, bit: int) -> str:
        return name_in(self._body, bit)

    def _placed(self) -> tuple[int, int]:
        """Its word and its address, where those depend on each other."""
        if not self._instr.reference or self._instr not in self._body:
            return self._instr.word, 0
        index = self._body.index(self._instr)
        return self._body.flow.words[index], 16 * index

    @property
    def offset(self) -> int | None:
        """Where it was in the cubin; None if it is new."""
        return self._instr.origin

    @property
    def mnemonic(self) -> str:
        return self._effects.operation.mnemonic if self._effects.layout else RAW

    @property
    def modifiers(self) -> tuple[str, ...]:
        return self._effects.operation.modifiers

    @property
    def operands(self) -> tuple[TypedOperand, ...]:
        return operands_of(self._effects.layout, *self._placed(), self._names)

    @property
    def guard(self) -> Register | None:
        return guard_of(layout, self._instr.word, self._names) if (layout := self._effects.layout) else None

    @property
    def reads(self) -> tuple[str, ...]:
        return named_registers(self._effects, self._instr.word, written=False, name=self._name)

    @property
    def writes(self) -> tuple[str, ...]:
        return named_registers(self._effects, self._instr.word, written=True, name=self._name)

    @property
    def text(self) -> str:
        """Without its control code and its reuse flags, and with a label for its target, so that it can be inserted."""
        layout, (word, address), names = self._effects.layout, self._placed(), self._names
        if not layout:
            return raw_statement(word)
        if (reference := self._instr.reference) and reference.label:
            position = next(at for at, each in enumerate(layout.form.fields) if each.runs == reference.field.runs)
            names[position] = reference.label + (f"+{reference.shift:#x}" if reference.shift else "")
        return layout.text(word & ~REUSE_MASK, address, names=names)

    @property
    def control(self) -> str | None:
        """Its control code, such as `[B------:R-:W-:Y:S04]`; or None, to have one worked out."""
        return str(Control.of(self._instr.word)) if self._instr.has_control_code else None

    @control.setter
    def control(self, code: str | None) -> None:
        if code is None:
            self._body.drop_control_code(self._instr)
        else:
            self._body.set_control_code(self._instr, self._instr.word & ~CONTROL_MASK | parse_control(code).bits)

    @property
    def yields(self) -> bool:
        return self._instr.has_control_code and not self._instr.word & STAY

    @yields.setter
    def yields(self, value: bool) -> None:
        """Yielding empties the reuse cache, so it also clears the reuse flags."""
        word = self._coded_word()
        self._body.set_control_code(self._instr, word & ~(STAY | REUSE_MASK) if value else word | STAY)

    @property
    def reuse(self) -> tuple[int, ...]:
        """The positions, among `operands`, of those with a reuse flag."""
        return tuple(at for at, flag in self._reuse_flags().items() if self._instr.word & flag)

    @reuse.setter
    def reuse(self, positions: Iterable[int]) -> None:
        word, flags, positions = self._coded_word(), self._reuse_flags(), list(positions)
        if wrong := [each for each in positions if each not in flags]:
            hint = f"choose among {', '.join(map(str, flags))}" if flags else "none of its operands can"
            raise Error(f"operand {wrong[0]!r} of `{self.text}` cannot have a reuse flag", hint)
        self._body.set_control_code(self._instr, word & ~REUSE_MASK | union(flags[each] for each in positions))

    def _reuse_flags(self) -> dict[int, int]:
        shapes = shapes_of(layout) if (layout := self._effects.layout) else ()
        return {at: 1 << each.reuse_bit for at, each in enumerate(shapes) if each.reuse_bit}

    def _coded_word(self) -> int:
        if not self._instr.has_control_code:
            raise Error(f"`{self.text}` has no control code yet", "give it one, or edit the cubin that this edit gives")
        return self._instr.word

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EditableInstruction) and self._instr is other._instr

    def __hash__(self) -> int:
        return id(self._instr)

    def __repr__(self) -> str:
        return f"<EditableInstruction {self.text}>"


@dataclass(frozen=True, eq=False)
class BasicBlock:
    """Instructions that are entered only at the first, and left only after the last."""

    instructions: tuple[EditableInstruction, ...]
    successors: list[BasicBlock] = field(default_factory=list, repr=False)
    predecessors: list[BasicBlock] = field(default_factory=list, repr=False)


@dataclass(frozen=True, eq=False)
class Loop:
    head: BasicBlock
    blocks: tuple[BasicBlock, ...]  # those of the loops inside it too
    depth: int  # how many loops are round it

    @property
    def instructions(self) -> tuple[EditableInstruction, ...]:
        return tuple(each for block in self.blocks for each in block.instructions)


def instr_of(instruction: EditableInstruction) -> Instr:
    return instruction._instr
