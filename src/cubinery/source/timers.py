"""What a kernel with timed regions needs before it is translated."""

from __future__ import annotations

import re

from cubinery.arch.forms import CONTROL_MASK, words_of
from cubinery.isa.codec import codec
from cubinery.source.parser import Block, Source, Written
from cubinery.source.regions import RECORDING, Regions, name_of
from cubinery.source.scope import Scope

_EXIT = re.compile(r"(@\S.*?\s)?\s*EXIT\b(\.\S*)?(.*)", re.IGNORECASE)


def declare_timers(regions: Regions, scope: Scope) -> None:
    for name, shape in regions.registers().items():
        scope.declare(name, scope.virtual("the timers", "R", shape))
    scope.declare(name_of("wanted"), scope.virtual("the timers", "P", ()))


def redirect_exits(source: Source, block: Block) -> None:
    """Make each EXIT a branch to the code that records."""
    layout_of = codec(source.statements.target).decoder.layout
    for index, word in enumerate(words_of(block.code)):
        written = block.written.get(index)
        if not written and (layout := layout_of(word)) and layout.form.mnemonic == "EXIT":
            written = Written(layout.text(word, 0), 1, word & CONTROL_MASK, 0)
        if written and (match := _EXIT.fullmatch(written.text)):
            if match[2]:
                line = source.line(block.numbers[index])
                raise line.error(f"a kernel with EXIT{match[2]} cannot be timed", "use a plain EXIT")
            condition = f"{match[3].strip()}, " if match[3].strip() else ""
            text = f"{match[1] or ''}BRA {condition}{RECORDING}"
            block.written[index] = Written(text, written.column, written.bits, written.region)
