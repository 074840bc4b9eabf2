"""Read the second half of a long source ahead of its turn, as far as it is just as it was printed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from cubinery.diagnostics import Error
from cubinery.source.directives import Directive, SourceLine, Token, parse_directive

_BYTES = "    .bytes "
_ROW = re.compile(rf'{re.escape(_BYTES)}"(?:[0-9a-f]{{8}} ?)++"')
_PLAIN = re.compile(r"(?:\.section|    \.(?:symbol|string|attribute|relocation|zero)) [\w .,=|@$+]*[\w$]", re.ASCII)


def printed_directives(lines: Sequence[str]) -> dict[int, tuple[Directive, int]]:
    """By its line, each with the number of the next. Rows of `.bytes` become one directive."""
    found, number = {}, next((at for at in reversed(range(len(lines))) if lines[at].startswith(".end")), len(lines)) + 1
    for is_data, group in groupby(lines[number - 1 :], lambda text: bool(_ROW.fullmatch(text))):
        texts = list(group)
        if is_data:
            line, digits = SourceLine(number, texts[0]), "".join([each[len(_BYTES) + 1 : -1] for each in texts])
            token = Token(f'"{digits}"', line, len(_BYTES) + 1)
            found[number] = Directive(".bytes", [token], {}, line), number + len(texts)
        for at, text in enumerate(() if is_data else texts, number):
            if _PLAIN.fullmatch(text):
                with suppress(Error):
                    found[at] = parse_directive(text, SourceLine(at, text)), at + 1
        number += len(texts)
    return found
