"""C++ names, demangled by LLVM's demangler."""

from __future__ import annotations

import re
import zlib
from itertools import accumulate

_LONGEST_NAME, _LONGEST_SHOWN = 1 << 14, 120
_PUNCTUATION = re.compile(r"[][()<>,]")


def demangle(name: str) -> str:
    """The name as C++ spells it; the name itself if it is not mangled."""
    if not name.startswith("_Z") or len(name) > _LONGEST_NAME or not name.isascii():
        return name
    import pycxxfilt

    try:
        return pycxxfilt.demangle(name) or name
    except ValueError:
        return name


def tag_of(name: str) -> str:
    """Tells apart long names that are shortened alike."""
    return f"#{zlib.crc32(name.encode(errors='replace')) & 0xFFFFFF:06x}"


def brief(name: str) -> str:
    """For people: demangled, and if that is long, without its deepest template arguments and with a tag."""
    spelled = demangle(name)
    if len(spelled) <= _LONGEST_SHOWN:
        return spelled
    pieces = re.split(r"([<>()])", spelled.removeprefix("void ").replace("(anonymous namespace)::", ""))
    depths = list(accumulate((each in ("<", "(")) - (each in (">", ")")) for each in pieces))
    for most in range(min(max(depths), 8), -1, -1):
        kept = (
            each if depth <= most else f"{each}..." if depth == most + 1 and each in ("<", "(") else ""
            for each, depth in zip(pieces, depths, strict=True)
        )
        if len(shown := "".join(kept)) <= _LONGEST_SHOWN:
            break
    return f"{shown if len(shown) <= _LONGEST_SHOWN else shown[:_LONGEST_SHOWN] + '...'} {tag_of(name)}"


def brief_symbol(name: str) -> str:
    """The symbol itself, unless it is long."""
    return name if len(name) <= _LONGEST_SHOWN else brief(name)


def parameter_types(demangled: str) -> list[str]:
    """The types in the last parentheses of a demangled function."""
    types: list[str] = []
    depth, end = 0, len(demangled) - 1
    for mark in _PUNCTUATION.finditer(demangled[::-1]) if demangled.endswith(")") else ():
        at = len(demangled) - mark.end()
        depth += (demangled[at] in ")>]") - (demangled[at] in "(<[")
        if depth == 0 or (depth == 1 and demangled[at] == ","):
            types.insert(0, demangled[at + 1 : end].strip())
            end = at
            if depth == 0:
                return [each for each in types if each]
    return []
