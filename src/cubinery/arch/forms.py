"""What the instruction tables say: fields, lookup tables, and the forms that are made of them.

A form is one opcode with one list of operands. Its text is a row of lookup tables, each over a few bits of
the word, and the rows have holes for the values of its fields. The same tables serve both directions.

Some spellings depend on a value: `PT` is left out, or `IMAD` becomes `IMAD.MOV`. So tables are keyed on a
*point*: the 128-bit word, with four *flags* for each field above it that say whether its value is special.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import repeat
from operator import or_
from typing import NamedTuple

WORD_BITS = 128
WORD = (1 << WORD_BITS) - 1
OPCODE_MASK = 0xFFF | 1 << 91
GUARD_LOW = 12
GUARD_MASK = 0xF << GUARD_LOW
CONTROL_LOW = 105
CONTROL_MASK = (1 << 17) - 1 << CONTROL_LOW
STAY = 1 << 109  # clear: yield to another warp
REUSE_LOW = 122
REUSE_MASK = 0xF << REUSE_LOW

# A field's flags. SHIFT is a multiplier that nvdisasm calls a shift: a power of two, but not 1, 2**16 or 2**31.
ZERO, ONES, ONE, SHIFT = 1, 2, 4, 8
FLAG_NAMES = ("zero", "ones", "one", "shift")
_FLAG_OF_VALUE = {0: ZERO, 1: ONE} | {1 << power: SHIFT for power in range(1, 31) if power != 16}

REGISTER_FILES = ("R", "UR", "P", "UP", "B")


def flag_low(field_index: int) -> int:
    """The position in a point of a field's first flag."""
    return WORD_BITS + 4 * field_index


def bits_of(mask: int) -> list[int]:
    """The positions of the set bits, lowest first."""
    found = []
    while mask:
        lowest = mask & -mask
        found.append(lowest.bit_length() - 1)
        mask ^= lowest
    return found


def words_of(code: bytes | bytearray) -> list[int]:
    return list(map(int.from_bytes, struct.Struct("16s" * (len(code) // 16)).unpack_from(code), repeat("little")))  # type: ignore[arg-type]


def code_of(words: Iterable[int]) -> bytes:
    return b"".join([word.to_bytes(16, "little") for word in words])


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def runs_of(bits: list[int]) -> tuple[tuple[int, int], ...]:
    """(low, width) for each run of consecutive positions."""
    runs: list[tuple[int, int]] = []
    for bit in bits:
        if runs and sum(runs[-1]) == bit:
            runs[-1] = runs[-1][0], runs[-1][1] + 1
        else:
            runs.append((bit, 1))
    return tuple(runs)


def spell_runs(runs: tuple[tuple[int, int], ...]) -> str:
    return ",".join(f"{low}-{low + width - 1}" if width > 1 else str(low) for low, width in runs)


def parse_runs(text: str) -> tuple[tuple[int, int], ...]:
    bounds = (run.partition("-") for run in text.split(","))
    return tuple((int(low), int(high or low) - int(low) + 1) for low, _, high in bounds)


def opcode_of(word: int) -> int:
    """Bits 0-11, with bit 91 above them."""
    return word & 0xFFF | word >> 79 & 0x1000


def opcode_bits(opcode: int) -> int:
    return opcode & 0xFFF | (opcode & 0x1000) << 79


class _Field(NamedTuple):
    kind: str
    runs: tuple[tuple[int, int], ...]
    scale: int = 0
    bias: int = 0
    inverted: bool = False


class Field(_Field):
    """A number in a word: `(raw bits << scale) + bias`, with the least significant run first.

    `kind` is a register file, `unsigned`, `signed`, `relative` (to the next instruction), or a float format.
    """

    @cached_property
    def width(self) -> int:
        return sum(width for _, width in self.runs)

    @cached_property
    def ones(self) -> int:
        return (1 << self.width) - 1

    @cached_property
    def mask(self) -> int:
        return sum((1 << width) - 1 << low for low, width in self.runs)

    def extract(self, word: int) -> int:
        if self.inverted:
            word = ~word
        raw = 0
        for low, width in reversed(self.runs):
            raw = raw << width | word >> low & (1 << width) - 1
        return raw

    def place(self, raw: int) -> int:
        if self.inverted:
            raw = ~raw
        word = 0
        for low, width in self.runs:
            word |= (raw & (1 << width) - 1) << low
            raw >>= width
        return word

    def flag(self, raw: int) -> int:
        """The one flag, if any, that a raw value raises."""
        return ONES if raw == self.ones else _FLAG_OF_VALUE.get(raw, 0)


class Row(NamedTuple):
    mask: int
    value: int
    text: str


class _Table(NamedTuple):
    rows: tuple[Row, ...]


class Table(_Table):
    """A text for each legal setting of a few bits of a point. A setting with no row is no instruction."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.rows)

    @cached_property
    def mask(self) -> int:
        return union(row.mask for row in self.rows)

    def lookup(self, point: int) -> str | None:
        for mask, value, text in self.rows:
            if point & mask == value:
                return text
        return None


def constant(text: str) -> Table:
    return Table((Row(0, 0, text),))


BLANK = constant("")


class OperandSyntax(NamedTuple):
    """`-|R2|.H0_H0` is prefix `-|`, body `{1}` (field 1) and suffix `|.H0_H0`. An empty body is not printed."""

    body: Table
    prefix: Table = BLANK
    suffix: Table = BLANK
    reuse_bit: int = 0
    reuse_alias: int = 0  # on Volta, a second bit that nvdisasm prints the same way


class _Form(NamedTuple):
    opcode: int
    mnemonic: str
    guard: str  # the guard's register file; empty if the instruction takes none
    fields: tuple[Field, ...]
    modifiers: tuple[Table, ...]
    operands: tuple[OperandSyntax, ...]
    constraints: tuple[Table, ...]  # settings that are legal together, beyond what the other tables allow
    access: tuple[Table, ...] = ()  # per field: `r`, `w` or `rw`, and how many registers; empty if untouched
    descriptor: int | None = None  # the field that holds a descriptor register which nvdisasm does not print
    default: int = 0  # what ptxas puts in the bits that the text leaves open


class Form(_Form):
    def tables(self) -> Iterator[Table]:
        """Every table that decides the text."""
        yield from self.modifiers
        for operand in self.operands:
            yield from (operand.body, operand.prefix, operand.suffix)
        yield from self.constraints

    @cached_property
    def table_mask(self) -> int:
        """The bits of a point that some table looks at."""
        return union(table.mask for table in (*self.tables(), *self.access))

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        return tuple(field.kind for field in self.fields)

    @cached_property
    def field_mask(self) -> int:
        return union(field.mask for field in self.fields)

    def point(self, word: int) -> int:
        for field, low in self._watched:
            word |= field.flag(field.extract(word)) << low
        return word

    @cached_property
    def _watched(self) -> list[tuple[Field, int]]:
        """The fields whose flags some table looks at, and where those are."""
        places = ((field, flag_low(index)) for index, field in enumerate(self.fields))
        return [(field, low) for field, low in places if self.table_mask >> low & 15]
