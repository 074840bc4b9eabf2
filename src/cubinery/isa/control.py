"""Control codes: the scheduling bits 105-121 of every word, written `[B0-2---:R-:W1:Y:S04]`."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import NamedTuple

from cubinery.arch.forms import CONTROL_LOW
from cubinery.diagnostics import Error

NO_SCOREBOARD = 7
SCOREBOARDS = 6
_EXAMPLE = "write one such as [B------:R-:W-:-:S01]"
_BRACKETED = re.compile(r"\[B([^:]*):R([^:]*):W([^:]*):([^:]*):S([^:]*)\]")
# A control code at the start of a line: in brackets, or turingas's five fields.
PATTERN = r"\[[^\]]*\]|[-\w]+(?::[-\w]+){4}"


_BOARD_TEXTS = "0123456-"


@cache
def _waits_text(mask: int) -> str:
    return "".join(str(index) if mask >> index & 1 else "-" for index in range(SCOREBOARDS))


class Control(NamedTuple):
    wait_mask: int
    read: int
    write: int
    yields: bool
    stall: int

    @classmethod
    def of(cls, word: int) -> Control:
        bits = word >> CONTROL_LOW
        return cls(bits >> 11 & 63, bits >> 8 & 7, bits >> 5 & 7, not bits & 16, bits & 15)

    @property
    def bits(self) -> int:
        return (
            self.wait_mask << 11 | self.read << 8 | self.write << 5 | (not self.yields) << 4 | self.stall
        ) << CONTROL_LOW

    @property
    def in_range(self) -> bool:
        return SCOREBOARDS not in (self.read, self.write)

    @property
    def is_legal(self) -> bool:
        """nvdisasm rejects a stall of 0, or one above 11, that does not yield."""
        return self.yields or 1 <= self.stall <= 11

    def __str__(self) -> str:
        waits, read, write = _waits_text(self.wait_mask), _BOARD_TEXTS[self.read], _BOARD_TEXTS[self.write]
        return f"[B{waits}:R{read}:W{write}:{'Y' if self.yields else '-'}:S{self.stall:02}]"


@lru_cache(1 << 12)
def parse_control(text: str) -> Control:
    """Read either notation."""
    compact = "".join(text.upper().split())
    if match := _BRACKETED.fullmatch(compact):
        waits, read, write, yields, stall = match.groups()
        if len(waits) != SCOREBOARDS or any(char not in ("-", str(index)) for index, char in enumerate(waits)):
            raise Error(
                f"B{waits} is not a wait mask", "each of its six places holds its own digit or -, as in B0-2---"
            )
        wait_mask, cycles = sum(1 << int(char) for char in waits if char != "-"), _number(stall, 10)
    elif len(fields := compact.split(":")) == 5 and "[" not in compact:
        waits, read, write, yields, stall = fields
        wait_mask, cycles = 0 if waits == "--" else _number(waits, 10), _number(stall, 16)
        if not 0 <= wait_mask < 64:
            raise Error(f"wait mask {waits} is out of range", "use --, or 0 to 63 in decimal")
    else:
        raise Error(f"{text} is not a control code", _EXAMPLE)
    if not 0 <= cycles <= 15:
        raise Error(f"stall count {stall} is out of range", "use S00 to S15" if match else "use one hex digit")
    if yields not in ("Y", "-"):
        raise Error(f"{yields} is not a yield flag", "use Y or -")
    return Control(wait_mask, _scoreboard(read), _scoreboard(write), yields == "Y", cycles)


def missing_control() -> Error:
    return Error("the instruction has no control code", _EXAMPLE)


def _number(text: str, base: int) -> int:
    """-1 for what is none."""
    return int(text, base) if re.fullmatch("[0-9]{1,4}" if base == 10 else "[0-9A-F]", text) else -1


def _scoreboard(text: str) -> int:
    if text == "-":
        return NO_SCOREBOARD
    if not 0 <= _number(text, 10) < SCOREBOARDS:
        raise Error(f"scoreboard {text} is out of range", "they count from 0 to 5; - means none")
    return int(text)
