"""Word to statement, quickly and without loss.

A statement is nvdisasm's text, with annotations for whatever that text would not bring back when encoded. Words
that differ only in their values share that answer, so it is worked out once and kept as a template.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cubinery.arch.forms import (
    CONTROL_MASK,
    GUARD_LOW,
    GUARD_MASK,
    OPCODE_MASK,
    REGISTER_FILES,
    REUSE_LOW,
    REUSE_MASK,
    WORD,
    Field,
    Form,
    bits_of,
    flag_low,
    opcode_of,
    runs_of,
    spell_runs,
    union,
)
from cubinery.diagnostics import Error
from cubinery.isa import values
from cubinery.isa.encoder import Encoder
from cubinery.isa.layout import Layout, check_register, guard_text, resolve
from cubinery.isa.memo import Memo
from cubinery.isa.solver import Solution
from cubinery.isa.syntax import REUSE_SLOTS, parse_statement

TARGET = "\0"  # stands for a code address in a statement
_REFUSED = "\1"  # stands for a register that the encoder would refuse


class _Template(NamedTuple):
    text: str
    guards: tuple[str, ...]
    fields: tuple[tuple[int, int, Memo[int, str]], ...]  # for each hole: shift, mask, and the text of those bits


@dataclass(slots=True)
class _Entry:
    layout: Layout
    template: _Template | None = None  # stays None if each word must be worked out on its own


class _Reader(NamedTuple):
    form: Form
    fixed: int  # every bit that is not a value
    flags: tuple[tuple[int, int, Memo[int, int]], ...]
    entries: dict[int, _Entry | None]  # None: not of this form


def annotate(text: str, notes: list[str]) -> str:
    return f"{text} {{{', '.join(notes)}}}" if notes else text


def _window(field: Field) -> tuple[int, int]:
    low = min(low for low, _ in field.runs)
    return low, field.mask >> low


class Decoder:
    def __init__(self, encoder: Encoder) -> None:
        self.target, self._encoder = encoder.target, encoder
        self._readers = Memo(self._readers_of)
        self._texts = Memo(self._text_memo)
        self._flags = Memo(self._flag_memo)

    def _entry(self, word: int) -> _Entry | None:
        for form, fixed, flags, entries in self._readers[word & OPCODE_MASK]:
            point = word & fixed
            for low, mask, raised in flags:
                point |= raised[word >> low & mask]
            entry = entries.get(point, _UNSEEN)
            if entry is _UNSEEN:
                layout = resolve(form, point)
                entry = entries[point] = _Entry(layout) if layout else None
            if entry:
                return entry
        return None

    def layout(self, word: int) -> Layout | None:
        return entry.layout if (entry := self._entry(word)) else None

    def statement(self, word: int) -> str | None:
        """The statement for a word, with TARGET where it has a code address. None if the tables cannot give one."""
        entry = self._entry(word)
        if entry is None:
            return None
        if entry.template:
            pattern, guards, fields = entry.template
            text = pattern.format(*[shown[word >> low & mask] for low, mask, shown in fields])
            if _REFUSED not in text:
                return guards[word >> GUARD_LOW & 15] + text.rstrip().replace("  {", " {")
        statement, template = self._work_out(entry.layout, word & ~CONTROL_MASK)
        entry.template = entry.template or template
        return statement

    def with_texts(self, word: int, texts: dict[int, str]) -> str:
        """The statement with other texts for some fields; or nothing, if other values might change the rest of it."""
        entry = self._entry(word)
        if not entry or not (entry.template or self.statement(word)) or not entry.template:
            return ""
        pattern, guards, fields = entry.template
        shown = [texts.get(at) or known[word >> low & mask] for at, (low, mask, known) in enumerate(fields)]
        text = pattern.format(*shown)
        return "" if _REFUSED in shown else guards[word >> GUARD_LOW & 15] + text.rstrip().replace("  {", " {")

    def target_field(self, word: int) -> Field:
        """The field behind a statement's TARGET."""
        layout = self.layout(word)
        assert layout
        return next(field for field in layout.form.fields if field.kind == "relative")

    def _readers_of(self, bits: int) -> list[_Reader]:
        readers = []
        for form in self.target.forms_of_opcode(opcode_of(bits)):
            watched = [(field, flag_low(index), form.table_mask) for index, field in enumerate(form.fields)]
            flags = [
                (*_window(f), self._flags[f, mask & 15 << low, low]) for f, low, mask in watched if mask >> low & 15
            ]
            widths = union(table.mask for table in form.access)  # these may lie in a value, such as a channel mask
            fixed = (WORD & ~form.field_mask | widths) & ~CONTROL_MASK & ~(GUARD_MASK if form.guard else 0)
            readers.append(_Reader(form, fixed, tuple(flags), {}))
        return readers

    @staticmethod
    def _flag_memo(key: tuple[Field, int, int]) -> Memo[int, int]:
        field, watched, position = key
        return Memo(lambda bits: field.flag(field.extract(bits << _window(field)[0])) << position & watched)

    def _text_memo(self, key: tuple[Field, int]) -> Memo[int, str]:
        field, count = key
        low = _window(field)[0]

        def text(bits: int) -> str:
            raw = field.extract(bits << low)
            if field.kind in REGISTER_FILES:
                try:
                    check_register(field, raw, count, self.target)
                except Error:
                    return _REFUSED
            return values.spell(field, raw, 0, lossless=True)

        return Memo((lambda _: TARGET) if field.kind == "relative" else text)

    def _work_out(self, layout: Layout, word: int) -> tuple[str | None, _Template | None]:
        """Spell the word, encode that, and annotate the difference."""
        form, notes = layout.form, []
        if form.descriptor is not None:
            field = form.fields[form.descriptor]
            notes.append(f"desc={values.spell(field, field.extract(word), 0)}")
        try:
            solution = self._solve(layout, word, notes)
            if (solution.word ^ word) & form.field_mask and self._solve(layout.in_full(word), word, notes).word == word:
                layout, solution = layout.in_full(word), solution._replace(word=word, by_value=True)
            hidden = _hidden_bits(word, solution.word)
            if hidden and self._solve(layout, word, notes + hidden).word != word:
                return None, None
        except Error:
            return None, None
        shown = [TARGET if f.kind == "relative" else values.spell(f, f.extract(word), 0, True) for f in form.fields]
        try:
            layout.check(word, self.target)
        except Error:
            hidden = [*hidden, "unchecked"]
        text = annotate(guard_text(form.guard, word) + layout.template(word).format(*shown).rstrip(), notes + hidden)
        if solution.by_value or solution.layout.form is not form or (solution.word ^ word) & form.field_mask:
            return text, None
        notes = ([f"desc={{{form.descriptor}}}"] if notes else []) + [note for note in hidden if note != "unchecked"]
        return text, _Template(
            layout.template(word) + (f" {{{{{', '.join(notes)}}}}}" if notes else ""),
            _GUARDS[form.guard],
            tuple((*_window(f), self._texts[f, use.width]) for f, use in zip(form.fields, layout.access, strict=True)),
        )

    def _solve(self, layout: Layout, word: int, notes: list[str]) -> Solution:
        statement = parse_statement(annotate(layout.text(word, 0, lossless=True), notes))
        return self._encoder.solve(statement._replace(checked=False), 0)


def _hidden_bits(word: int, encoded: int) -> list[str]:
    differing = word ^ encoded
    slots = "".join(REUSE_SLOTS[bit - REUSE_LOW] for bit in bits_of(differing & word & REUSE_MASK))
    notes = [f"reuse={slots}"] if slots else []
    for low, width in runs_of(bits_of(differing & ~(word & REUSE_MASK))):
        value = word >> low & (1 << width) - 1
        notes.append(f"bits{spell_runs(((low, width),))}={value:#x}" if width > 1 else f"bit{low}={value}")
    return notes


_GUARDS = {file: tuple(guard_text(file, bits << GUARD_LOW) for bits in range(16)) for file in ("", "P", "UP")}
_UNSEEN: Any = object()
