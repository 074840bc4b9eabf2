"""The lines that the parser reads, and where each came from: a file, an include, a listing, or Python."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cubinery.diagnostics import Diagnostic, Error, gathered

if TYPE_CHECKING:
    from cubinery.binary.containers import Buffer
    from cubinery.binary.fresh import DataSection

MOST_ADDED_LINES = 1_000_000  # by includes and by Python
MOST_ADDED_BYTES = 64 << 20
_WORD = re.compile(r"[\w.]+|\S")
Spelling = tuple[str, list[str]]  # a mnemonic with its modifiers, and the operands


class Place(NamedTuple):
    file: str  # empty for the source itself
    line: int
    text: str
    note: str = ""  # what made the line, if it is not there to be read


class Relocated(NamedTuple):
    """An operand of a listing that the driver fills in: a symbol's address, plus a number or a label's offset."""

    part: str  # `lo`, `hi`, or `call` for all of it
    symbol: str
    addend: int
    label: str


def error_at(place: Place, message: str, hint: str = "", column: int = 0) -> Error:
    column = column or len(place.text) - len(place.text.lstrip()) + 1
    message = f"{message} ({place.note})" if place.note else message
    return gathered([Diagnostic(message, hint, "error", place.file, place.line, column, place.text)])


def _as_latin_1(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("cubinery.latin-1", _as_latin_1)


def decode_text(data: Buffer) -> str:
    """UTF-8, UTF-16 or UTF-32. A byte that is none of those is Latin-1."""
    return str(data, json.detect_encoding(bytes(data[:4])), "cubinery.latin-1")


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def split_lines(text: str) -> list[str]:
    return _with_line_feeds(text).split("\n")


def too_much() -> Error:
    message = f"the source expands beyond the limit of {MOST_ADDED_LINES:,} lines or {MOST_ADDED_BYTES >> 20} MiB"
    return Error(message, "split it, or write a loop in the kernel")


class Text:
    def __init__(self, text: str = "", path: Path | None = None) -> None:
        self._whole = _with_line_feeds(text)
        self.path = path
        self.places: dict[int, Place] = {}  # for the lines that are not the source's own
        self.warnings: list[Diagnostic] = []  # from its translation; they have their places already
        self.spellings: Callable[[Spelling], Iterable[Spelling]] | None = None  # of a dialect
        self.is_draft = False  # an editor wants it quickly, so no loop is searched; and wants its names kept
        self.repairs_all = False  # whether the given control codes relied on others that were dropped
        self.data: list[DataSection] = []  # of a listing, as are the next two
        self.relocated: dict[int, Relocated] = {}  # by line
        self.externs: dict[str, list[str]] = {}  # the driver's functions that each kernel calls
        self._added = 0

    @cached_property
    def lines(self) -> list[str]:
        whole, self._whole = self._whole, ""
        return whole.split("\n") if whole else []

    @property
    def unsplit(self) -> str:
        """All of it, until `lines` is asked for; then nothing."""
        return self._whole

    def warn(self, place: Place, message: str, hint: str) -> None:
        self.warnings.append(error_at(place, message, hint).diagnostics[0]._replace(severity="warning"))

    def add(self, line: str, place: Place) -> int:
        self._added += len(line)
        if len(self.places) >= MOST_ADDED_LINES or self._added > MOST_ADDED_BYTES:
            raise too_much()
        self.lines.append(line)
        self.places[len(self.lines)] = place
        return len(self.lines)

    def place(self, number: int) -> Place:
        return self.places.get(number) or Place("", number, self.lines[number - 1])

    def describe(self, number: int) -> str:
        place = self.place(number)
        return f"{place.file}:{place.line}" if place.file else f"line {place.line}"

    def located(self, diagnostic: Diagnostic) -> Diagnostic:
        """The diagnostic as the user should see it."""
        place = self.places.get(diagnostic.line)
        if not place:
            return diagnostic
        column = diagnostic.column
        if place.text != diagnostic.source_line:
            word = _WORD.match(diagnostic.source_line, max(column - 1, 0))
            found = word and re.search(rf"(?<!\w){re.escape(word[0])}(?!\w)", place.text)
            column = 1 + (found.start() if found else len(place.text) - len(place.text.lstrip()))
        message = f"{diagnostic.message} ({place.note})" if place.note else diagnostic.message
        return diagnostic._replace(
            message=message, file=place.file, line=place.line, column=column, source_line=place.text
        )


def caller_outside(*modules: str) -> tuple[str, int]:
    """The file and the line of the user's Python that has called into these modules."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in modules:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
