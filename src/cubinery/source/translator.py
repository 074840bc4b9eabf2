"""Encode the instruction lines that are not exact yet: they have names, or suit the target only once rewritten.

Every rewriting is an alternative that is tried after the text as written, so exact text is never touched.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from cubinery.arch.forms import CONTROL_MASK, REUSE_MASK, STAY, union, words_of
from cubinery.arch.units import operation
from cubinery.diagnostics import Error, gathered
from cubinery.ir.body import Body
from cubinery.ir.instruction import DESCRIPTOR, Instr, LabelRef, VirtualOperand
from cubinery.ir.registers import Registers
from cubinery.isa import values
from cubinery.isa.codec import codec
from cubinery.isa.layout import GUARD, GUARD_FIELD, check_register
from cubinery.isa.syntax import at_column
from cubinery.source.alternatives import LOADS, THE_DESCRIPTOR, Alternatives, Parts, with_registers
from cubinery.source.locating import LineLocator
from cubinery.source.operands import MARK, NAME, Load, Use
from cubinery.source.parser import Block, Source, Written
from cubinery.source.scope import HIDDEN, WORD, Scope
from cubinery.source.statements import Pending

_NUMBERED = re.compile(r"\b(U?[RP])(\d{1,9})\b", re.IGNORECASE)
_LOWER_CASE_NAME = re.compile(
    r"(?<![\w.])(?!(?:c|cx|a|desc|gdesc|idesc|tmem)\s*\[|u?[rp](?:\d+|z|t)\b|b\d+\b|gsb0|(?i:sr_))[A-Z_]*[a-z]\w*"
)
_STAND_INS = {"R": range(8, 128, 8), "UR": range(8, 64, 8), "P": range(7), "UP": range(7)}
_MOST_HOISTED = 32  # uniform registers, where the code may give some of its own by number
_KEPT_BACK = 10  # UR0 to UR3, the descriptor, and the last line's constants


class _Encoded(NamedTuple):
    word: int
    reference: LabelRef | None
    virtuals: list[tuple[Use, VirtualOperand, int]]  # each with the column of its operand


class _Pattern(NamedTuple):
    word: int
    reference: LabelRef | None
    virtuals: list[tuple[int, VirtualOperand]]  # each with the place of its name among those of the line


class Translator:
    def __init__(self, source: Source, block: Block, scope: Scope, may_name_all_uniforms: bool = True) -> None:
        self.source, self.block, self.scope = source, block, scope
        self._statements = source.statements
        self.target = self._statements.target
        self._decoder = codec(self.target).decoder
        self._ways = Alternatives(source, block, scope)
        self.prologue: list[Instr] = []
        self._hoisted: dict[tuple[Load, int], Registers] = {}
        declared = sum(each.size for each in scope.registers() if each.file == "UR")
        is_named = (
            may_name_all_uniforms
            and len(block.written) == block.count
            and not any(
                file.upper() == "UR" for each in block.written.values() for file, _ in _NUMBERED.findall(each.text)
            )
        )
        self._room_for_constants = max(
            _MOST_HOISTED, self.target.registers["UR"] - _KEPT_BACK - declared if is_named else 0
        )
        self._patterns: dict[tuple[str, ...], _Pattern] = {}

    def translate(self, block: Block) -> tuple[list[Instr], tuple[str, ...]]:
        """Its instructions, and the labels after the last."""
        references, labels, found = dict(block.references), defaultdict[int, list[str]](list), list[Instr]()
        for name, (index, _) in block.labels.items():
            labels[index].append(name)
        for index, (word, number) in enumerate(zip(words_of(block.code), block.numbers, strict=True)):
            made = [Instr(word, number, True, references.get(index))]
            if written := block.written.get(index):
                with self.source.problems.at(self.source.line(number)):
                    made = self._instructions(written, number)
                for instr in made:
                    instr.region, options = written.region, self.source.schedules.get(written.region, ())
                    instr.is_quick, instr.is_afresh = (
                        "quick" in options or self.source.text.is_draft,
                        "afresh" in options,
                    )
            made[0].labels, made[-1].origin = tuple(labels.get(index, ())), self.source.origin(number)
            found += made
        return found, tuple(labels[block.count])

    def body(self) -> Body:
        instructions, last_labels = self.translate(self.block)
        body = Body(self.target, instructions, LineLocator(self.source, self.block.head.line))
        body.last_labels, body.prologue, body.registers = last_labels, self.prologue, self.scope.registers
        body.warnings = self.source.warnings
        return body

    def added(self, text: str, line: int, **names: Registers) -> list[Instr]:
        """An instruction of the assembler's own."""
        self.scope.names |= {HIDDEN + name: each for name, each in names.items()}
        instructions = self._instructions(
            Written(text.format(**{name: HIDDEN + name for name in names}), 1, None, 0), line, True
        )
        for instr in instructions:
            instr.is_added = True
        return instructions

    def descriptor(self, line: int) -> tuple[Registers, list[Instr]]:
        return self._load(Load("UR", 0, self.target.abi.descriptor), 2, line)

    def _load(self, load: Load, width: int, number: int) -> tuple[Registers, list[Instr]]:
        if load.bank is None:
            return self._address_of(load.offset, number)
        name = f"c[{load.bank:#x}][{load.offset:#x}]"
        registers = self.scope.virtual(name, load.file, (width,) if width > 1 else ())
        self.scope.declare(f"{HIDDEN}{registers.first}", registers)
        is_move = width == 1 and self.target.abi.constant_operands
        head = ("ULDC" if load.file == "UR" else "MOV" if is_move else "LDC") + (".64" if width == 2 else "")
        return registers, self.added(f"{head} {{to}}, {name}", number, to=registers)

    def _address_of(self, parameter: int, number: int) -> tuple[Registers, list[Instr]]:
        to, carry = self.scope.virtual("a tensor map", "UR", (2,)), self.scope.virtual("a carry", "UP", ())
        for each in to, carry:
            self.scope.declare(f"{HIDDEN}{each.first}", each)
        lines = (
            f"ULDC.64 {{to}}, c[0x0][{self.target.driver_constants['parameters']:#x}]",
            f"UIADD3 {{to}}[0], {{carry}}, {{to}}[0], {parameter - self.target.abi.parameters:#x}, URZ",
            "UIADD3.X {to}[1], URZ, {to}[1], URZ, {carry}, !UPT",
        )
        return to, [instr for line in lines for instr in self.added(line, number, to=to, carry=carry)]

    def _instructions(self, written: Written, number: int, is_added: bool = False) -> list[Instr]:
        pasted = written.halves[0] | written.halves[1] << 64 if len(written.halves) == 2 else None
        bits = written.bits if written.bits is not None or pasted is None else pasted & CONTROL_MASK
        encoded, loads = None, list[Instr]()
        if not any(name in self.scope.names for name in NAME.findall(written.text)):
            with suppress(Error):
                encoded = self._exact(written.text)
        if encoded is None or not self._is_known(encoded.reference):
            may_rewrite = is_added or self.source.origin(number) is None
            try:
                encoded = self._first_of(self._ways.parts(written), may_rewrite, bits is not None, pasted)
            except Error as error:
                raise self.source.line(number).locate(error, 1) from None
        word, reference, virtuals = encoded.word, encoded.reference, []
        for use, virtual, column in encoded.virtuals:
            try:
                registers = use.registers
                if isinstance(registers, Load) and registers is not THE_DESCRIPTOR:
                    registers = self._loaded(registers, virtual.width, number, loads)
                if isinstance(registers, Load):
                    virtuals.append(virtual._replace(bit=DESCRIPTOR))
                elif self._check(use._replace(registers=registers), virtual).is_pinned:
                    word = virtual.filled(word, registers.first + use.offset)
                else:
                    virtuals.append(virtual._replace(bit=registers.first + use.offset))
            except Error as error:
                raise self.source.line(number).locate(error, column) from None
        if pasted is not None and not virtuals:
            word = self._with_hidden_bits(word, pasted) & ~(reference.field.mask if reference else 0)
        made = Instr(word | (bits or 0), number, bits is not None, reference, tuple(virtuals))
        if self.source.text.is_draft:
            named = (each for each in encoded.virtuals if isinstance(each[0].registers, Registers))
            made.names = tuple((column, use.spelled, virtual.field) for use, virtual, column in named)
        return [*loads, made]

    def _is_known(self, reference: LabelRef | None) -> bool:
        """Whether an operand that was taken for a label is one. What a branch goes to can be nothing else."""
        if (
            not reference
            or not reference.label
            or reference.field.kind == "relative"
            or reference.label.startswith(".")
        ):
            return True
        return reference.label in self.block.labels

    def _loaded(self, load: Load, width: int, number: int, loads: list[Instr]) -> Registers:
        """Uniform registers are filled once, at the start; others just before their use."""
        if load.file == "R":
            registers, instructions = self._load(load, width, number)
            loads += instructions
            return registers
        if (load, width) not in self._hoisted:
            self._hoisted[load, width], instructions = self._load(load, width, number)
            self.prologue += instructions
            self._ways.can_hoist = sum(width for _, width in self._hoisted) < self._room_for_constants
        return self._hoisted[load, width]

    def _check(self, use: Use, virtual: VirtualOperand) -> Registers:
        registers, width = use.registers, virtual.width
        assert isinstance(registers, Registers)
        if (use.size > 1 and use.size != width and virtual.position != GUARD_FIELD) or use.size > 1 == width:
            first = registers.spell(use.offset)
            raise Error(
                f"{use.spelled} is {use.size} registers, and this operand takes {width}",
                f"write {first} to start there",
            )
        if use.offset + width > registers.size:
            raise Error(
                f"this operand takes {width} registers, and {registers.name} has {registers.size - use.offset}"
                + (f" from {use.spelled}" if use.offset else ""),
                f"declare it with .{'u' if use.file == 'UR' else ''}reg.{32 * width}"
                if width in (2, 4)
                else "make it longer",
            )
        if registers.is_pinned:
            raw = registers.first + use.offset - virtual.field.bias
            if raw < 0 or raw % (1 << virtual.field.scale) or raw >> virtual.field.scale >= virtual.field.ones:
                raise Error(f"{use.spelled} is pinned to a register that this operand cannot name", "pin it elsewhere")
            check_register(virtual.field, raw >> virtual.field.scale, width, self.target)
        elif use.offset % (alignment := 1 if width == 1 else 2 if width == 2 else 4):
            raise Error(
                f"{use.spelled} is misaligned: this operand is {width} registers wide",
                f"start it at a multiple of {alignment}",
            )
        elif virtual.field.scale and (1 << virtual.field.scale) > alignment:
            raise Error("this operand can only name some registers", f"pin {registers.name}")
        return registers

    def _with_hidden_bits(self, word: int, pasted: int) -> int:
        """The bits of a listing's hex comment, unless the text beside it has been edited."""
        ours, theirs = self._decoder.layout(word), self._decoder.layout(pasted)
        if not ours or not theirs:
            return word
        address = union(field.mask for field in theirs.form.fields if field.kind == "relative")
        other = pasted & ~CONTROL_MASK & ~address | word & address
        if ours.text(word & ~REUSE_MASK, 0) != theirs.text(other & ~REUSE_MASK, 0):
            return word
        shown = union(1 << each.reuse_bit for each in theirs.operands if each.reuse_bit) if pasted & STAY else 0
        return other & ~shown | word & shown if self.target.prints_narrow_snan else other | word & shown

    def _first_of(self, parts: Parts, may_rewrite: bool, has_control_code: bool, pasted: int | None) -> _Encoded:
        """The first alternative that is an instruction. If none is, the error that lies furthest along the line."""
        errors = []
        spelled = self._ways.spellings(parts, has_control_code) if may_rewrite else [parts]
        for each in (each for one in spelled for each in self._ways.addressed(one, may_rewrite, pasted)):
            for alternative in self._ways.with_loads(each, has_control_code) if may_rewrite else [each]:
                try:
                    encoded = self._encode(alternative)
                except Error as error:
                    errors.append((alternative.head == parts.head, error))
                    continue
                if self._is_known(encoded.reference):
                    self._check_writes(encoded)
                    self._check_references(each)
                    return encoded
        for operand in (parts.guard, *parts.operands):
            if ((name := _LOWER_CASE_NAME.search(operand.text)) and name[0] not in self.block.labels) or (
                not errors and operand is parts.operands[-1]
            ):
                raise at_column(
                    self.scope.undefined(name[0] if name else operand.text, self.block.labels), operand.column
                )
        raise max(reversed(errors), key=lambda each: (each[1].diagnostics[0].column, each[0]))[1]

    def _check_writes(self, encoded: _Encoded) -> None:
        """A register that stands in for a constant can only be read: a write would go to that copy, and be lost."""
        for use, virtual, column in encoded.virtuals:
            layout = self._decoder.layout(encoded.word) if isinstance(use.registers, Load) else None
            if layout and layout.access[virtual.position].writes:
                message = f"{use.spelled} is in constant memory, and cannot be written"
                raise Error(message, "copy it to a register, and write to that", column=column)

    def _check_references(self, parts: Parts) -> None:
        """A parameter or a constant must be as wide as the operand that it is."""
        references = {at: each.reference for at, each in enumerate(parts.operands) if each.reference}
        sizes = dict.fromkeys(references, operation(self.target, parts.head.text).access_bytes)
        if references and parts.mnemonic not in LOADS:
            try:
                virtuals = self._encode(
                    with_registers(parts, dict.fromkeys(references, "UR" if parts.mnemonic[0] == "U" else "R"))
                ).virtuals
            except Error:
                return
            columns = {
                column: WORD * virtual.width for use, virtual, column in virtuals if isinstance(use.registers, Load)
            }
            sizes = {at: columns[parts.operands[at].column] for at in references}
        for at, (spelled, size, room, offset) in references.items():
            is_start = size == min(size, WORD) < sizes[at] <= room and spelled.endswith("]")
            if size != sizes[at] and not is_start:
                hint = (
                    f"write {spelled}[0] for its first part" if size > sizes[at] else "load it with an LDC of its size"
                )
                raise Error(
                    f"{spelled} has {size} bytes, and this operand takes {sizes[at]}",
                    hint,
                    column=parts.operands[at].column,
                )
            if offset % sizes[at]:
                raise Error(
                    f"{spelled} is not aligned to {sizes[at]} bytes",
                    "load each word alone",
                    column=parts.operands[at].column,
                )

    def _exact(self, text: str) -> _Encoded:
        word = self._statements.encode(text)
        if isinstance(word, Pending):
            return _Encoded(*word, [])
        return _Encoded(word, None, [])

    def _encode(self, parts: Parts) -> _Encoded:
        """Lines that differ only in the names of their registers share a pattern."""
        pieces = parts.guard, parts.head, *parts.operands
        uses = [(use, piece.column) for piece in pieces for use in piece.uses]
        for before, piece in pairwise(pieces):
            follows = [(each.registers, each.offset + 1) for each in before.uses]
            if piece.text.startswith("idesc[") and [each[:2] for each in piece.uses] != follows:
                raise Error(
                    "idesc must be the register after tmem", "write tmem[x[0]], idesc[x[1]]", column=piece.column
                )
        key = parts.notes, *[each.text for each in pieces], *[use.file for use, _ in uses]
        if key not in self._patterns:
            self._patterns[key] = self._pattern(parts)
        word, reference, virtuals = self._patterns[key]
        return _Encoded(word, reference, [(uses[at][0], virtual, uses[at][1]) for at, virtual in virtuals])

    def _pattern(self, parts: Parts) -> _Pattern:
        """Encode it with a free number standing in for each name, and see which fields those land in."""
        pieces = parts.guard, parts.head, *parts.operands
        numbered = _NUMBERED.findall(" ".join([parts.notes, *(each.text for each in pieces)]))
        taken = {(file.upper(), int(number)) for file, number in numbered}
        stand_ins: dict[tuple[str, int], tuple[Use, int]] = {}
        text, notes, starts = "", parts.notes, []
        for at, piece in enumerate(pieces):
            names = []
            for use in piece.uses:
                key = next(((use.file, each) for each in _STAND_INS[use.file] if (use.file, each) not in taken), None)
                if piece.text.startswith("idesc[") and stand_ins:  # it is the register after the one before
                    key = "UR", [*stand_ins][-1][1] + 1
                if not key:
                    raise Error("this instruction has too many operands", "remove some", column=piece.column)
                taken.add(key)
                stand_ins[key] = use, len(stand_ins)
                names.append(f"{key[0]}{key[1]}")
            shown, _, descriptor = MARK.sub(lambda match: names[int(match[1])], piece.text).partition("\x03")  # noqa: B023
            if descriptor:
                notes = f" {{desc={descriptor[:-1]}{', ' + notes.strip()[1:] if notes else '}'}"
            text += ", " if at > 2 else (" " if text else "")
            starts.append((len(text) + 1, piece.column, shown == piece.text))
            text += shown
        try:
            encoded = self._exact(text + notes)
        except Error as error:
            raise _in_the_source(
                error, starts, {f"{file}{number}": use.spelled for (file, number), (use, _) in stand_ins.items()}
            ) from None
        layout = self._decoder.layout(encoded.word)
        assert layout
        fields = [(GUARD_FIELD, GUARD._replace(kind=layout.form.guard), 1)]
        fields += [
            (at, *pair)
            for at, pair in enumerate(zip(layout.form.fields, (each.width for each in layout.access), strict=True))
        ]
        virtuals = []
        for position, field, width in fields:
            if field.kind in _STAND_INS and (
                found := stand_ins.get((field.kind, values.integer(field, field.extract(encoded.word), 0)))
            ):
                virtuals.append((found[1], VirtualOperand(position, field, 0, width)))
        for at, (one, other) in enumerate(pairwise(virtuals)):
            if one[1].field.mask == other[1].field.mask and other[1].field.bias:
                virtuals[at] = one[0], one[1]._replace(width=2)
        for use, at in stand_ins.values():
            if all(at != each for each, _ in virtuals):  # as in `a[0]1`, where its stand-in became another register
                column = next(piece.column for piece in pieces if use in piece.uses)
                raise Error(
                    f"{use.spelled} is no register of this instruction", "check the text around it", column=column
                )
        return _Pattern(encoded.word, encoded.reference, virtuals)


def _in_the_source(error: Error, starts: Sequence[tuple[int, int, bool]], names: Mapping[str, str]) -> Error:
    """An error about the text that was encoded, with the columns and the names of the text that was written."""
    found = error.diagnostics[0]
    start, column, is_same = next((each for each in reversed(starts) if each[0] <= found.column), starts[1])
    message, hint = (_NUMBERED.sub(lambda match: names.get(match[0]) or match[0], each) for each in found[:2])
    hint = hint if hint.startswith("write ") else found.hint  # the others name registers as examples
    return gathered(
        [found._replace(message=message, hint=hint, column=column + (max(found.column - start, 0) if is_same else 0))]
    )
