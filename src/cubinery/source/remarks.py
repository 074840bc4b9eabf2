"""The comment lines of a disassembly: source lines, and where loops start and end."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from cubinery.binary.source_lines import SourceLines, SourcePlace

if TYPE_CHECKING:
    from cubinery.analysis.addresses import Addresses


def source_remarks(lines: SourceLines, function: str, with_calls: bool) -> Iterator[tuple[int, str]]:
    """By the index of the instruction that each goes before."""

    def remark(place: SourcePlace, lead: str = "") -> str:
        text = lines.text(place).replace("allow:", "allow :")  # the checker would take that for an order
        return f"    // {lead}{place}  {text}".rstrip() + "\n"

    before = ""
    for offset, place in lines.changes(function):
        if place:
            callers = list(place.chain())[1:] if with_calls else []
            if (text := remark(place) + "".join(remark(each, "  inlined at ") for each in callers)) != before:
                yield offset // 16, (before := text)


def loop_remarks(addresses: Addresses) -> Iterator[tuple[int, int, int]]:
    """The first and the last instruction of each loop, and its depth.

    A backward branch closes a loop if its target leads to it by going only forwards. So the way back from code that
    lies out of line does not, and nor does the branch to itself that ends a function.
    """
    backward = {at: it for at, it in addresses.branches.items() if it.distance < 0}
    heads = {at + it.distance // 16 for at, it in backward.items() if it.operation.flow == "jump"}
    arriving, lasts, reaching = {head: 1 << bit for bit, head in enumerate(heads)}, dict[int, int](), 0
    bits, waiting = dict(arriving), sorted(heads)
    places = list(addresses.branches)
    for at in places[bisect_left(places, min(heads, default=0)) : bisect_right(places, max(backward, default=-1))]:
        while waiting and waiting[0] <= at:
            reaching |= arriving.pop(heappop(waiting))
        if not reaching or (flow := (branch := addresses.branches[at]).operation.flow) in ("", "call"):
            continue
        to = at + branch.distance // 16
        if flow == "jump" and "DIV" not in branch.operation.modifiers:
            if to > at:
                if to not in arriving:
                    heappush(waiting, to)
                arriving[to] = arriving.get(to, 0) | reaching
            elif reaching & bits.get(to, 0):
                lasts[to] = at
        if not branch.may_go_on and flow != "table":
            reaching = 0
    ends: list[int] = []
    for head, last in sorted(lasts.items()):
        ends = [*(each for each in ends if each >= last), last]
        yield head, last, len(ends) - 1
