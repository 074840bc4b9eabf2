"""A function's lines, as `cubinery diff` compares them."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from cubinery.binary.functions import ElfFunction
from cubinery.binary.source_lines import SourceLines
from cubinery.source.printer import Printer

IGNORABLE = ("registers", "addresses", "control")
_LABEL = re.compile(r"\.[LI]_([0-9a-f]+)")
_REGISTER = re.compile(r"\b(U?[RP]|B)\d+\b")


class Listed(NamedTuple):
    offset: int
    control: str
    statement: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.control} /*{self.offset:04x}*/ {self.statement} ;".lstrip()


def listing(printer: Printer, function: ElfFunction, sources: SourceLines) -> list[Listed]:
    """Without the padding at its end."""
    lines = [
        Listed(16 * index, *pair, sources.spelled(function.name, 16 * index))
        for index, pair in enumerate(printer.decode(function))
    ]
    while lines and lines[-1].statement == "NOP":
        lines.pop()
    return lines


def key_of(line: Listed, ignored: Collection[str]) -> str:
    text = line.statement
    if "registers" in ignored:
        text = _REGISTER.sub(r"\1", text)
    if "addresses" in ignored:
        text = _LABEL.sub(".", text)
    return text.replace(".reuse", "") if "control" in ignored else f"{line.control} {text}"
