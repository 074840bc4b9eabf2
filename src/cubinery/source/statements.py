"""Encode the statements of a source, in which the last operand may be a label."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from cubinery.analysis.labels import END, START
from cubinery.arch.forms import Field
from cubinery.arch.target import Target
from cubinery.diagnostics import Error
from cubinery.ir.instruction import LabelRef
from cubinery.isa import values
from cubinery.isa.codec import codec
from cubinery.isa.control import parse_control
from cubinery.isa.memo import Memo
from cubinery.isa.shapes import FROM_NEXT_INSTRUCTION
from cubinery.isa.solver import implies_descriptor

if TYPE_CHECKING:
    from cubinery.isa.stencils import StencilAssembler

LABEL = r"([A-Za-z_.$][\w.$]*)(?:\s*([-+])\s*(\w+))?"
_LAST_OPERAND = re.compile(rf"(.*[\s,])(?:`\s*\(\s*{LABEL}\s*\)|{LABEL})(\s*\{{.*\}})?", re.ASCII)
_REGISTER = re.compile(r"(?:U?R(?:\d+|Z)|U?P(?:\d+|T)|B\d+)(?:\..*)?|INF|[QS]NAN", re.IGNORECASE)
_PRINTED_LABEL = re.compile(r" \.(?:[LI]_|start|end)")


PLAIN = len("    [B------:R-:W-:-:S01] /*")  # the start of an instruction's line as it is printed
PRINTED_LABEL, _OTHER = -2, -1
_LABEL_LINE = re.compile(r"\.[LI]_[0-9a-f]{4,8}:")


def plain_control(start: str) -> int:
    """The bits of a control code that is followed by a comment; otherwise a negative number."""
    if _LABEL_LINE.fullmatch(start):
        return PRINTED_LABEL
    if not (start.startswith("    [") and start.endswith("] /*")):
        return _OTHER
    try:
        return parse_control(start[:-2]).bits
    except Error:
        return _OTHER


CONTROLS = Memo(plain_control)


class Pending(NamedTuple):
    """A statement that waits for the address of its label."""

    word: int
    reference: LabelRef


def check_label(name: str) -> None:
    if _REGISTER.fullmatch(name) or name in (START, END):
        raise Error(f"{name} cannot be a label: it has a meaning already", "choose another name")


def shift_of(sign: str | None, number: str | None) -> int:
    return values.parse_integer(f"{sign}{number}".upper()) if number else 0


class Statements:
    def __init__(self, machine: Target) -> None:
        self.target, self._encoder = machine, codec(machine).encoder
        self._refused: dict[str, Error] = {}
        self._with_address = Memo(self._encode_with_address)
        # What follows an offset comment -> its word. None for whatever needs a closer look.
        self.encoded = Memo(self._encode_plain)

    def stencils(self) -> StencilAssembler:
        from cubinery.isa.stencils import StencilAssembler

        def encode(text: str) -> tuple[int, Field | None] | None:
            found = self._encode_plain(text)
            if isinstance(found, Pending):
                return (found.word, found.reference.field) if found.reference[:2] == (".L_0000", 0) else None
            return None if found is None else (found, None)

        return StencilAssembler(self.target, plain_control, encode)

    def _encode_plain(self, rest: str) -> int | Pending | None:
        text, _, comment = rest.partition(";")
        if "/" in text or comment.lstrip()[:2] not in ("", "//"):
            return None
        try:
            return self.encode(text.strip())
        except Error:
            return None

    def encode(self, text: str) -> int | Pending:
        if text in self._refused:
            raise self._refused[text].with_traceback(None)
        try:
            if _PRINTED_LABEL.search(text) and (pending := self._pending(text)):
                return pending
            word, form = self._encoder.encode(text, 0)
        except Error as error:
            if pending := self._pending(text):
                return pending
            self._refused[text] = self._earlier_error(text) or error
            raise self._refused[text] from None
        if form.descriptor is not None and "desc" not in text.lower() and not implies_descriptor(form):
            raise Error(
                f"this {form.mnemonic} reads a memory descriptor, which nvdisasm does not print",
                "add {desc=UR4}, or whichever pair the kernel loads from c[0x0][0x118]",
            )
        if form.fields and (field := form.fields[-1]).kind == "relative":
            return Pending(word & ~field.mask, LabelRef("", values.integer(field, field.extract(word), 0), field))
        return word

    def _earlier_error(self, text: str) -> Error | None:
        """What is wrong with a statement apart from its label, which no form can take as it stands."""
        if (match := _LAST_OPERAND.fullmatch(text)) and not _REGISTER.fullmatch(match[2] or match[5]):
            try:
                self._encoder.encode(f"{match[1]}0x10{match[8] or ''}", 0)
            except Error as error:
                return error if "guard" in error.diagnostics[0].message or "BRA" in match[1].upper() else None
        return None

    def _encode_with_address(self, key: tuple[str, str]) -> tuple[int, Field] | None:
        before, after = key
        try:
            (word, form), (other, _) = (self._encoder.encode(f"{before}{each}{after}", 0) for each in ("0x10", "0x0"))
        except Error:
            return None
        field = next((each for each in form.fields if each.extract(word) != each.extract(other)), None)
        if field and form.mnemonic in FROM_NEXT_INSTRUCTION:
            field = field._replace(kind="relative")
        return (word & ~field.mask, field) if field else None

    def _pending(self, text: str) -> Pending | None:
        match = _LAST_OPERAND.fullmatch(text)
        if not match:
            return None
        label, sign, number = match.group(2, 3, 4) if match[2] else match.group(5, 6, 7)
        found = None if _REGISTER.fullmatch(label) else self._with_address[match[1], match[8] or ""]
        return Pending(found[0], LabelRef(label, shift_of(sign, number), found[1])) if found else None
