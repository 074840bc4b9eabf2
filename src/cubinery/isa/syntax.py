"""Take apart an instruction's text, knowing nothing of its forms. Case and spacing do not matter."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import NamedTuple

from cubinery.arch.forms import REGISTER_FILES, REUSE_LOW, WORD_BITS
from cubinery.diagnostics import Error, did_you_mean
from cubinery.isa.values import parse_integer

REUSE_SLOTS = "abcd"
NUMBER = "#"
DEFAULT_MASKS = {"R2P": "0xff", "UR2UP": "0xff"}  # a last operand that nvdisasm leaves out
_HEAD = re.compile(r"\s*(?:@\s*(!?)\s*(\w+)\s+)?(\w+)((?:\s*\.[A-Z_]\w*|\.\w+)*)", re.ASCII)
_PIECE = re.compile(r"(?:[^,{]|\{[^}]*\}?)*")
_ANNOTATIONS = re.compile(r"\{\s*([A-Z][^{}]*)\}\s*$")
_LEXEME = re.compile(
    r"""\s*(?:
      (?P<register>(?P<file>U?R(?=\d|Z)|U?P(?=\d|T)|B(?=\d))(?:\d+|Z|T)\b)
    | (?P<number>[-+]?\s*(?:0X[0-9A-F]+|0F[0-9A-F]{4,16}|(?:\d+(?:\.\d+|\.(?![A-Z]))?|\.\d+)(?:E[-+]?\d+)?
                           |INF|[QS]NAN(?:\(0X[0-9A-F]+\))?)(?!\w))
    | (?P<other>\w+|\S))""",
    re.ASCII | re.VERBOSE,
)
_SUFFIX = re.compile(r"\s*\.\w+", re.ASCII)
_PREFIX = re.compile(r"(?:\s*(?:[~!|]|-(?!\s*(?:[\d.]|INF|[QS]NAN))))*")
_LAST_HEX = re.compile(r"((?:[\w .\[\]]*[\[+])? ?-?0X)([0-9A-F]{2,})(\]?)")
_BITS = re.compile(r"BITS?(\d{1,3})(?:-(\d{1,3}))?", re.ASCII)


class OperandText(NamedTuple):
    """An operand as written: `-|R2|.reuse.H1_H1` has prefix `-|`, skeleton `R.H1_H1` and the one value `R2`."""

    prefix: str
    skeleton: str
    reuse: bool
    values: tuple[str, ...]


class Statement(NamedTuple):
    guard: str  # such as `P0`; empty if there is none
    negated: bool
    mnemonic: str
    modifiers: tuple[str, ...]
    operands: tuple[OperandText, ...]
    texts: tuple[str, ...]  # of the operands
    columns: tuple[int, ...]  # of the mnemonic, then each operand, then the annotations; from 1
    descriptor: str = ""
    forced_mask: int = 0  # the bits that the annotations set
    forced_bits: int = 0
    checked: bool = True


@lru_cache(1 << 14)
def parse_operand(text: str) -> OperandText:
    """`text` is in upper case."""
    if last := _LAST_HEX.fullmatch(text):  # thousands may differ in that number alone
        prefix, shape, reuse, (*others, zero) = parse_operand(f"{last[1]}0{last[3]}")
        return OperandText(prefix, shape, reuse, (*others, zero[:-1] + last[2]))
    start = _PREFIX.match(text)
    assert start
    prefix, at, end = "".join(start[0].split()), start.end(), len(text.rstrip())
    skeleton: list[str] = []
    values: list[str] = []
    reuse, bars, after_value = False, 0, False
    while at < end:
        if skeleton and (suffix := _SUFFIX.match(text, at)):
            at, name = suffix.end(), suffix[0].lstrip()
            reuse |= name == ".REUSE"
            skeleton += [name] if name != ".REUSE" else []
            continue
        lexeme = _LEXEME.match(text, at)
        assert lexeme
        at = lexeme.end()
        if lexeme["other"] == "|":
            bars += 1
        elif lexeme["other"] or text.lstrip().startswith("{"):
            word = lexeme[0].strip()
            skeleton.append(f" {word}" if skeleton and word[0].isalnum() and skeleton[-1][-1].isalnum() else word)
            after_value = False
        else:
            skeleton.append(("+" if after_value else "") + (lexeme["file"] or NUMBER))
            values.append("".join(lexeme[0].split()))
            after_value = True
    if bars != prefix.count("|") or not skeleton:
        raise Error("an operand is missing" if bars == prefix.count("|") else "unbalanced |", "write one as -|R2|")
    return OperandText(prefix, "".join(skeleton), reuse, tuple(values))


@cache
def template_skeleton(template: str, kinds: tuple[str, ...]) -> tuple[str, tuple[int | str, ...]]:
    """The skeleton that a table's operand has when written, and for each value its field, or its fixed text."""
    # Stand-ins that no table has as a fixed value, such as R1003 for field 3.
    stand_ins = [f"{kind if kind in REGISTER_FILES else ''}{1000 + at}" for at, kind in enumerate(kinds)]
    written = parse_operand(template.format(*stand_ins).upper())
    texts = (text.lstrip("+") for text in written.values)
    return written.skeleton, tuple(stand_ins.index(text) if text in stand_ins else text for text in texts)


def parse_statement(text: str) -> Statement:
    """An instruction without its control code, comments and `;`."""
    if not text.isascii():
        column = next(at for at, char in enumerate(text) if not char.isascii())
        raise Error(f"unexpected character {text[column]!a}", "retype it in ASCII", column=column + 1)
    upper = text.upper()
    head = _HEAD.match(upper)
    if not head:
        raise Error("expected an instruction", "such as @P0 FADD R0, R1, R2", column=len(text) - len(text.lstrip()) + 1)
    notes = _ANNOTATIONS.search(upper, head.end())
    at, end = head.end(), notes.start() if notes else len(text.rstrip())
    operands, texts, columns = [], [], [head.start(3) + 1]
    more = bool(upper[at:end].strip())
    while more:
        piece = _PIECE.match(upper, at, end)
        assert piece
        columns.append(piece.end() - len(piece[0].lstrip()) + 1)
        texts.append(text[at : piece.end()].strip())
        try:
            operands.append(parse_operand(piece[0]))
        except Error as error:
            raise at_column(error, columns[-1]) from None
        at, more = piece.end() + 1, piece.end() < end
    modifiers = tuple("".join(head[4].split()).split(".")[1:])
    columns.append(end + 1)
    found = Statement(head[2] or "", bool(head[1]), head[3], modifiers, tuple(operands), tuple(texts), tuple(columns))
    try:
        return _annotated(found, notes[1]) if notes else found
    except Error as error:
        raise at_column(error, end + 1) from None


def with_plain_addresses(statement: Statement) -> Statement:
    """`[RZ+0x10]` as `[0x10]`, and `[0x0]` as `[RZ]`: the tables may have only nvdisasm's spelling."""

    def shortened(operand: OperandText) -> OperandText:
        if operand.skeleton.endswith("[R+#]") and operand.values[-2] == "RZ":
            values = operand.values[:-2] + operand.values[-1:]
            operand = operand._replace(skeleton=operand.skeleton[:-4] + "#]", values=values)
        if operand.skeleton == "[#]" and re.fullmatch(r"[-+]?0(X0+)?", operand.values[0]):
            return operand._replace(skeleton="[R]", values=("RZ",))
        return operand

    return statement._replace(operands=tuple(map(shortened, statement.operands)))


def with_default_mask(statement: Statement) -> Statement:
    """`R2P PR, R2` as `R2P PR, R2, 0xff`."""
    mask = DEFAULT_MASKS.get(statement.mnemonic)
    if not mask or len(statement.operands) != 2:
        return statement
    return statement._replace(
        operands=(*statement.operands, parse_operand(mask.upper())),
        texts=(*statement.texts, mask),
        columns=(*statement.columns, statement.columns[-1]),
    )


def _annotated(statement: Statement, annotations: str) -> Statement:
    names = set()
    for annotation in "".join(annotations.split()).split(","):
        name, _, value = annotation.partition("=")
        mask = bits = 0
        if name in names:
            raise Error(f"{name.lower()} is given twice", "keep one")
        names.add(name)
        if annotation == "UNCHECKED":
            statement = statement._replace(checked=False)
        elif name == "DESC" and re.fullmatch(r"UR(\d+|Z)", value):
            statement = statement._replace(descriptor=value)
        elif name == "REUSE" and value and set(value.lower()) <= set(REUSE_SLOTS):
            mask = bits = sum(1 << REUSE_LOW + REUSE_SLOTS.index(slot) for slot in set(value.lower()))
        elif (match := _BITS.fullmatch(name)) and int(match[1]) <= int(match[2] or match[1]) < WORD_BITS:
            low, width, number = int(match[1]), int(match[2] or match[1]) - int(match[1]) + 1, parse_integer(value)
            if not 0 <= number < 1 << width:
                raise Error(f"{number:#x} does not fit {name.lower()}", f"use 0 to {(1 << width) - 1:#x}")
            mask, bits = (1 << width) - 1 << low, number << low
        else:
            examples = ("desc=UR4", "reuse=ab", "bit70=1", "bits81-83=0x7", "unchecked")
            hint = did_you_mean(annotation, examples, f"they look like {', '.join(examples)}")
            raise Error(f"unknown annotation {annotation.lower()}", hint)
        if mask & statement.forced_mask:
            raise Error(f"{name.lower()} overlaps another annotation", "give each bit once")
        statement = statement._replace(
            forced_mask=statement.forced_mask | mask, forced_bits=statement.forced_bits | bits
        )
    return statement


def at_column(error: Error, column: int) -> Error:
    """`error`, pointing at `column` of its line."""
    error.diagnostics = [diagnostic._replace(column=column) for diagnostic in error.diagnostics]
    return error


def printed_parts(line: str) -> tuple[str, ...]:
    """For showing them apart: its control code, its guard, its mnemonic with the modifiers, and the rest."""
    parts = re.fullmatch(r"(\[\S+\] )?(@\S+ )?(\S+)(.*)", line, re.DOTALL)
    assert parts
    return parts.groups("")
