"""The statement for a word that no table can spell."""

from __future__ import annotations

import re

from cubinery.diagnostics import Error

RAW = ".raw"
_RAW = re.compile(r"\.raw\s+0x([0-9a-f]{1,32})", re.IGNORECASE)


def raw_statement(word: int) -> str:
    return f"{RAW} {word:#034x}"


def parse_raw(statement: str) -> int | None:
    """The word of a `.raw` statement; None if it is another kind."""
    if statement[: len(RAW)].lower() != RAW:
        return None
    if not (match := _RAW.fullmatch(statement)):
        raise Error(f"{RAW} takes one word", "write 0x and up to 32 hex digits")
    return int(match[1], 16)
