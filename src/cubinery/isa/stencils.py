"""Long code to text and back, with no Python for each instruction.

A *stencil* is an instruction with its registers and its branch target taken out, and for printing its widest
number. A cubin of 300,000 instructions has some thousands. So only those are decoded or encoded, and `stencil_loops`
puts the registers back. What a stencil cannot do is left to the decoder and the encoder: odd forms, and all mistakes.
"""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import accumulate
from operator import itemgetter, or_
from typing import NamedTuple

from cubinery.arch.forms import CONTROL_MASK, ONES, WORD, Field, Form, code_of, flag_low, opcode_of
from cubinery.arch.target import Target
from cubinery.isa import stencil_loops as loops
from cubinery.isa.codec import codec
from cubinery.isa.control import Control
from cubinery.isa.layout import Layout, alignment_of
from cubinery.isa.solver import implies_descriptor
from cubinery.isa.stencil_loops import (
    BATCH,
    CUT,
    FIELD_KINDS,
    HOLE,
    LONGEST,
    MOST_HOLES,
    SLOTS,
    SOME_NUMBER,
    TAKEN_OUT,
    LineKind,
    StencilTable,
)
from cubinery.native.standalone import Room, record_of, standalone

_BATCH_TEXT, _MOST_KNOWN = 40 * BATCH, SLOTS // 2
_HEAP_BYTES, _BATCH_BYTES = 8 << 20, 4 * BATCH * (LONGEST + 24)  # a line may add two keys and two templates
_FILES, _NUMBERS, _WIDEST = FIELD_KINDS[:2], FIELD_KINDS[2:], 8
_SAMPLES = (16, 24, 32, 40, 48)  # which stand in for registers, and suit any width
_LEFT, _PLAIN, _NOTED, _BRANCH = (
    bytes([each]) for each in (LineKind.LEFT, LineKind.PLAIN, LineKind.NOTED, LineKind.BRANCH)
)
_RUN, _LABELS, _BRANCHES = map(re.compile, (b"[^%b]+" % _LEFT, bytes([LineKind.LABEL]), _BRANCH))


def _uniform_bits(machine: Target) -> int:
    return machine.registers["UR"].bit_length() if machine.registers["UR"] < 64 else 8


_FREE: dict[int, dict[int, Field]] = {}  # by the identity of a form, which its target keeps


def _free_fields(form: Form, machine: Target) -> dict[int, Field]:
    """Those that make no difference to the rest of the text: a target; a register in a byte, unless it is RZ; and a
    number in whole bytes, unless it raises a flag."""
    if id(form) in _FREE:
        return _FREE[id(form)]
    found, taken, bits = {}, form.table_mask, {"R": 8, "UR": 0 if implies_descriptor(form) else _uniform_bits(machine)}
    for field, before in zip(
        form.fields, accumulate((each.mask for each in form.fields), or_, initial=0), strict=False
    ):
        taken |= field.mask & before
    for at, field in enumerate(form.fields):
        flags, (low, width) = taken >> flag_low(at) & 15, field.runs[0]
        if field.kind == "relative":
            is_free = not flags
        elif field.kind in _NUMBERS:
            is_free = width in (24, 32)
        else:
            is_free = width == bits.get(field.kind) and not flags & ~ONES
        is_plain = field.kind == "relative" or field == Field(field.kind, ((low & ~7, width),))
        if is_free and is_plain and not taken & field.mask:
            found[at] = field
    return _FREE.setdefault(id(form), found)


class _Hole(NamedTuple):
    mask: int
    prefix: str
    text: str  # in a template


def _holes_of(layout: Layout, machine: Target) -> dict[int, _Hole]:
    """By the index of each one's field."""
    holes = {}
    for at, field in _free_fields(layout.form, machine).items():
        size = layout.access[at].width if field.kind in _FILES else field.width // 8
        if field.kind in FIELD_KINDS and size <= _WIDEST:
            text = f"{HOLE | size - 1 << 4 | field.runs[0][0] // 8:c}{FIELD_KINDS.index(field.kind):c}"
            holes[at] = _Hole(field.mask, field.kind if field.kind in _FILES else "", text)
    return holes


@cache
def _misfits(registers: int) -> bytes:
    widths = [(each, alignment_of(each)) for each in range(1, _WIDEST + 1)]
    return bytes(sum(1 << it - 1 for it, step in widths if at % step or at + it > registers) for at in range(256))


class _Templates:
    """The Python side of a `StencilTable`."""

    def __init__(self, machine: Target) -> None:
        self._target, self._known = machine, 0
        self._holes: dict[int, dict[int, _Hole]] = {}
        self._heap, self._keys, self._templates, self._taken = (
            Room(_HEAP_BYTES + _BATCH_BYTES),
            *(Room(SLOTS, "i") for _ in range(3)),
        )
        self.kinds, self.stencils, self.cut, self.special = Room(BATCH), *(Room(BATCH, "i") for _ in range(3))
        self._rooms = {"controls": Room(BATCH, "i"), "registers": Room(MOST_HOLES * BATCH), "misfits": Room(512)}
        self._rooms["misfits"].bytes[:] = b"".join(_misfits(machine.registers[each]) for each in _FILES)
        self._rooms |= {
            "heap": self._heap,
            "cells": self._heap,
            "keys": self._keys,
            "templates": self._templates,
            "taken": self._taken,
            "cut": self.cut,
            "special": self.special,
        }
        self.table = record_of(StencilTable, end=1, stencils=self.stencils, kinds=self.kinds, **self._rooms)
        self.table.uniform_mask = (1 << _uniform_bits(machine)) - 1

    def holes(self, layout: Layout) -> dict[int, _Hole]:
        if (known := self._holes.get(id(layout))) is None:  # the decoder keeps its layouts
            known = self._holes[id(layout)] = _holes_of(layout, self._target)
        return known

    def make_room(self) -> None:
        """For a batch."""
        if self.table.count > _MOST_KNOWN or 8 * self.table.end > _HEAP_BYTES:
            self._keys.bytes[:] = bytes(len(self._keys.bytes))
            self.table.end, self.table.count, self._known = 1, 0, 0

    def learn(self, make: Callable[[bytes, int], bytes]) -> None:
        """`make` takes a key and its slot."""
        heap, keys, end = self._heap.bytes, self._keys.items, 8 * self.table.end
        for slot in self._taken.items[self._known : self.table.count].tolist():
            at = 8 * keys[slot] + 8
            template = make(heap[at : at + int.from_bytes(heap[at - 8 : at], sys.byteorder)], slot)
            template = (template if len(template) < LONGEST else _LEFT) + b"\n"
            self._templates.items[slot] = end
            heap[end : (end := end + len(template))] = template
        self.table.end, self._known = -(-end // 8), self.table.count


class StencilPrinter:
    def __init__(self, machine: Target, noted: str) -> None:
        """The lines that have the text `noted` are pointed out."""
        self._target, self._decoder, self._noted = machine, codec(machine).decoder, noted
        self._templates, self._masks = _Templates(machine), Room(48 << 13)
        self._free: dict[int, dict[int, int]] = {}  # by opcode and by mask, what a key has where a value was
        self._text = Room(4 * BATCH * LONGEST)
        self._read, self._write = standalone(loops.read_words), standalone(loops.write_lines)

    def _learn_opcode(self, opcode: int) -> None:
        """A field is taken out if it is free in the first forms, and any later ones have no value there, but RZ."""
        forms = self._target.forms_of_opcode(opcode)
        own = [
            {(it.mask, it.kind in _NUMBERS or it.kind) for it in _free_fields(each, self._target).values()}
            for each in forms
        ]
        free, shown, registers, number = {}, WORD & ~CONTROL_MASK, 0, 0
        for mask, kind in sorted(own[0] if forms else (), key=itemgetter(0)):
            rest = forms[next((at for at, each in enumerate(own) if (mask, kind) not in each), len(forms)) :]
            if kind in _FILES and all((it.table_mask | it.default) & ~it.field_mask & mask == mask for it in rest):
                free[mask], registers = 0, registers | mask
            elif kind == "relative" and not rest:
                shown &= ~mask
            elif kind is True and not rest and not number and mask < 1 << 64:
                free[mask], number = (mask & -mask) * SOME_NUMBER, mask
        self._free[opcode] = free
        self._masks.bytes[48 * opcode : 48 * opcode + 48] = code_of([shown, registers, number])

    def _template(self, key: bytes, _: int) -> bytes:
        word = int.from_bytes(key, "little")
        if len(key) < 16:
            control = Control.of(word << 64)
            return _PLAIN + f"    {control} /*".encode() if control.in_range else _LEFT
        if (layout := self._decoder.layout(word)) is None:
            return _LEFT
        taken = [mask for mask, bits in self._free[opcode_of(word)].items() if word & mask == bits]
        holes = self._templates.holes(layout).items()
        texts = {at: it.prefix + it.text for at, it in holes if it.mask in taken}
        text = self._decoder.with_texts(word, texts) if len(texts) == len(taken) else ""
        return (_NOTED if self._noted in text else _PLAIN) + f"*/ {text} ;".encode("latin-1") if text else _LEFT

    def _batches(self, code: bytes) -> Iterator[tuple[int, bytes]]:
        """Each with the index of its first instruction, once its templates are in the table."""
        templates = self._templates
        for first in range(0, len(code) // 16, BATCH):
            templates.make_room()
            part, done = code[16 * first : 16 * (first + BATCH)], 0
            while (done := self._read(templates.table, part, done, count := len(part) // 16, self._masks)) < count:
                self._learn_opcode(opcode_of(int.from_bytes(part[16 * done : 16 * done + 16], "little")))
            templates.learn(self._template)
            yield first, part

    def learn(self, code: bytes) -> None:
        """Ahead of `lines`."""
        deque(self._batches(code), 0)

    def lines(self, code: bytes, wanted: Iterable[int]) -> tuple[dict[int, bytes], list[bytes], list[int]]:
        """Lines as they are printed, but with TARGET: the wanted ones, those that are noted, and those that are left
        and so empty. Then the text before, between and after them; and the indexes of the last two kinds."""
        flags, table, texts = bytearray(len(code) // 16), self._templates.table, []
        indexes, special = list[int](), list[int]()
        for index in wanted:
            flags[index] = 1
        marks = bytes(flags)
        for first, part in self._batches(code):
            texts.append(self._text.bytes[: self._write(table, part, first, len(part) // 16, marks, self._text)])
            indexes += self._templates.cut.items[: table.cut_count].tolist()
            special += self._templates.special.items[: table.special_count].tolist()
        pieces = b"".join(texts).split(bytes([CUT]))
        return dict(zip(indexes, pieces[1::2], strict=True)), pieces[::2], special


class PrintedRun(NamedTuple):
    """Lines in a row that are as `disasm` prints them. Indexes count its words."""

    start: int  # the number of its first line,
    stop: int  # and of the one after its last
    code: bytes
    numbers: bytes  # of each word's line, as C's ints
    labels: list[tuple[str, int, int]]  # each with its index and its line
    branches: list[tuple[int, str, Field]]  # their labels are still to be put in those fields


class StencilAssembler:
    def __init__(
        self, machine: Target, control: Callable[[str], int], encode: Callable[[str], tuple[int, Field | None] | None]
    ) -> None:
        """`control` gives the bits for the start of a line, or a negative number; `encode` a word, and its label's
        field."""
        self._layout, self._control, self._encode = codec(machine).decoder.layout, control, encode
        self._templates, self._fields = _Templates(machine), dict[int, Field]()
        self._code, self._numbers, self._before = Room(16 * BATCH + 16), Room(BATCH + 1, "i"), Room(BATCH + 1, "i")
        self._starts = Room(BATCH + 1, "i")
        self._read, self._write = standalone(loops.read_lines), standalone(loops.write_words)

    def _template(self, key: bytes, slot: int) -> bytes:
        text = key.decode()
        if text.startswith("\n"):
            return _PLAIN + bits.to_bytes(16, "little") if (bits := self._control(text[1:])) >= 0 else _LEFT
        samples, has_label = _SAMPLES[: key.count(TAKEN_OUT)], text.endswith("\n")
        found = self._encode(text.replace("%", "%%").replace(chr(TAKEN_OUT), "R%d").replace("\n", ".L_0000") % samples)
        if not found or has_label != bool(found[1]) or (layout := self._layout(found[0])) is None:
            return _LEFT
        word, field = found
        numbers = [it.extract(word) if it.kind in _FILES else -1 for it in layout.form.fields]
        known, holes = self._templates.holes(layout), ""
        for each in samples:
            if numbers.count(each) != 1 or (hole := known.get(numbers.index(each))) is None:
                return _LEFT
            word, holes = word & ~hole.mask, holes + hole.text
        if field:
            self._fields[slot] = field
        return (_BRANCH if field else _PLAIN) + code_of([word]) + holes.encode("latin-1")

    def runs(self, text: str, first: int) -> Iterator[PrintedRun]:
        """Of a batch, whose first line has that number."""
        templates = self._templates
        templates.make_room()
        count = self._read(templates.table, text.encode("ascii", "replace"), len(text), self._starts)
        templates.learn(self._template)
        self._write(templates.table, count, first, self._code, self._numbers, self._before)
        kinds, before, starts = templates.kinds.bytes[:count], self._before.items, self._starts.items
        slots, fields = templates.stencils.items, self._fields
        for start, stop in (each.span() for each in _RUN.finditer(kinds)):
            low, high = before[start], before[stop]
            labels, branches = (
                [each.start() for each in it.finditer(kinds, start, stop)] for it in (_LABELS, _BRANCHES)
            )
            names = (text[starts[at] : starts[at + 1]].partition(" ;")[0].rpartition(" ")[2] for at in branches)
            yield PrintedRun(
                first + start,
                first + stop,
                self._code.bytes[16 * low : 16 * high],
                self._numbers.items[low:high].tobytes(),
                [(text[starts[at] : starts[at + 1] - 2], before[at] - low, first + at) for at in labels],
                [(before[at] - low, name, fields[slots[at]]) for at, name in zip(branches, names, strict=True)],
            )


def batches_of(text: str, start: int, number: int) -> list[tuple[int, int, int]]:
    """Where each starts and ends, and the number of its first line. Each ends in a line break."""
    found = []
    while end := (text.rfind("\n", start, start + _BATCH_TEXT) + 1 or text.find("\n", start) + 1):
        found.append((start, end, number))
        start, number = end, number + text.count("\n", start, end)
    return found
