"""The public face of the instruction tables: an instruction set, and one decoded instruction."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from cubinery.arch.forms import REUSE_MASK, STAY, WORD, union
from cubinery.arch.target import Target, target
from cubinery.diagnostics import Error
from cubinery.isa import control, values
from cubinery.isa.codec import Codec, codec
from cubinery.isa.control import Control
from cubinery.isa.decoder import TARGET
from cubinery.isa.effects import STATEMENT, effects_table, named_registers
from cubinery.isa.layout import Layout
from cubinery.isa.raw import parse_raw, raw_statement
from cubinery.isa.syntax import DEFAULT_MASKS, at_column

if TYPE_CHECKING:
    from cubinery.isa.operands import Register, TypedOperand

_COMMENT = re.compile(r"/\*.*?\*/|//.*")
_LINE = re.compile(rf"\s*({control.PATTERN})?([^;]*)(?:;\s*)?(.*)", re.DOTALL | re.ASCII)


def blank_comments(line: str) -> str:
    """The line with spaces in place of its comments, so that columns stay as they are."""
    return _COMMENT.sub(lambda comment: " " * len(comment[0]), line)


class Instruction:
    """One decoded word. `str()` gives a source line that loses no bit. Only `InstructionSet.decode` makes these."""

    __slots__ = ("_codec", "_layout", "address", "word")

    def __init__(self, word: int, address: int, layout: Layout, owner: Codec) -> None:
        self.word, self.address, self._layout, self._codec = word, address, layout, owner

    @property
    def text(self) -> str:
        """As `nvdisasm -raw` spells it, without the `;`. Like nvdisasm, it omits the reuse flags of one that yields."""
        form, word = self._layout.form, self.word if self.word & STAY else self.word & ~REUSE_MASK
        word |= union((word >> each.reuse_alias & 1) << each.reuse_bit for each in form.operands if each.reuse_alias)
        text = self._layout.text(word, self.address)
        if form.mnemonic in DEFAULT_MASKS:
            return text.removesuffix(f", {DEFAULT_MASKS[form.mnemonic]}")
        if not self._codec.target.prints_narrow_snan and any(field.kind in ("f16", "f32") for field in form.fields):
            return text.replace("SNAN", "QNAN")
        return text

    @property
    def mnemonic(self) -> str:
        return self._layout.form.mnemonic

    @property
    def modifiers(self) -> tuple[str, ...]:
        return tuple(self._layout.modifiers.split(".")[1:])

    @property
    def operands(self) -> tuple[TypedOperand, ...]:
        """The operands that `text` shows, in their order."""
        from cubinery.isa.operands import operands_of

        return operands_of(self._layout, self.word, self.address)

    @property
    def guard(self) -> Register | None:
        from cubinery.isa.operands import guard_of

        return guard_of(self._layout, self.word)

    @property
    def reads(self) -> tuple[str, ...]:
        """The registers and predicates that it reads, each of a pair or quad by name."""
        return named_registers(effects_table(self._codec.target).of[self.word & STATEMENT], self.word, written=False)

    @property
    def writes(self) -> tuple[str, ...]:
        """The registers and predicates that it writes."""
        return named_registers(effects_table(self._codec.target).of[self.word & STATEMENT], self.word, written=True)

    def __str__(self) -> str:
        code, statement = Control.of(self.word), self._codec.decoder.statement(self.word)
        if statement is None or not code.in_range:
            return f"{raw_statement(self.word)} ;"
        if TARGET in statement:
            field = self._codec.decoder.target_field(self.word)
            statement = statement.replace(TARGET, values.spell(field, field.extract(self.word), self.address))
        return f"{code} {statement} ;"

    def __repr__(self) -> str:
        return f"<Instruction {self}>"


def layout_of(instruction: Instruction) -> Layout:
    return instruction._layout


class InstructionSet:
    """The instructions of one target. Get one from `instruction_set`."""

    def __init__(self, machine: Target) -> None:
        self._codec = codec(machine)

    @property
    def name(self) -> str:
        return self._codec.target.name

    def decode(self, word: int, address: int = 0) -> Instruction:
        """Decode a 128-bit word. `address` is its offset in its section, which branch targets count from."""
        if not 0 <= word <= WORD:
            raise Error("an instruction is a 128-bit word", "give a number from 0 to 2**128 - 1")
        layout = self._codec.decoder.layout(word)
        if layout is None:
            hint = f"in a source, write it as {raw_statement(word)}"
            raise Error(f"{word:#034x} is not an instruction of {self.name}", hint)
        return Instruction(word, address, layout, self._codec)

    def encode(self, line: str, address: int = 0) -> int:
        """Encode a control code followed by an instruction, in nvdisasm's spelling or the lossless one."""
        try:
            return self._encode(line.rstrip(), address)
        except Error as error:
            error.diagnostics = [each._replace(source_line=line) for each in error.diagnostics]
            raise

    def _encode(self, line: str, address: int) -> int:
        match = _LINE.fullmatch(blank_comments(line))
        assert match
        code, statement, rest = match.groups()
        start = match.end(2) - len(statement.lstrip())
        if rest:
            raise Error("unexpected text after the ;", "write one instruction a line", column=match.start(3) + 1)
        try:
            bits = control.parse_control(code).bits if code else None
        except Error as error:
            raise at_column(error, match.start(1) + 1) from None
        try:
            if bits is None and (word := parse_raw(statement.strip())) is not None:
                return word
            word = self._codec.encoder.encode(statement.strip(), address)[0]
            if bits is None:
                raise control.missing_control()
        except Error as error:
            raise at_column(error, start + max(error.diagnostics[0].column, 1)) from None
        return word | bits

    def __repr__(self) -> str:
        return f"<InstructionSet {self.name}>"


def instruction_set(arch: str) -> InstructionSet:
    """The instruction set of a target such as `sm_90`. It includes those of the target's `a` and `f` variants."""
    return InstructionSet(target(arch))
