"""Warp-wide instructions that a part of a warp may run without the rest.

ptxas knows more than its output shows. PTX has the programmer promise that a warp reaches a `bar.sync` or an `mma`
together, from which it concludes that the branches around one are uniform. So compiled code is given more credit.
"""

from __future__ import annotations

from collections.abc import Iterator

from cubinery.analysis.divergence import REJOIN, Divergence, Split
from cubinery.analysis.flow import Flow
from cubinery.arch.units import Operation
from cubinery.checks.faults import Violation

_NAME_LANES = "move it to where the warp has rejoined, or name its lanes with WARPSYNC just before it"


def _is_compiled(flow: Flow, is_kernel: bool) -> bool:
    """ptxas starts every kernel by loading the stack pointer, and only it makes other functions."""
    start = len(flow.target.abi.prologue.splitlines())
    return not is_kernel or any(each.writes == 1 << 1 for each in flow.effects[start : start + 1])


def _is_promised(operation: Operation) -> bool:
    return "never_promised" not in operation.traits


def _has_lost_a_barrier(flow: Flow) -> bool:
    signs = {"BSSY": 1, "BSYNC": -1}
    return sum(signs.get(each.mnemonic, 0) * len(places) for each, places in flow.operations.items()) != 0


def diverged_warps(flow: Flow, is_kernel: bool) -> Iterator[Violation]:
    """One finding for each branch and kind of instruction."""
    is_compiled, firsts = _is_compiled(flow, is_kernel), dict[tuple[int, bool, str], Split]()
    divergence, is_trusted = Divergence(flow), is_compiled and not _has_lost_a_barrier(flow)
    if is_trusted and not divergence.may_be_on_both_sides(_is_promised):
        return
    for split in divergence.splits():
        mnemonic = flow.effects[split.instruction].operation.mnemonic
        firsts.setdefault((split.cause, split.on_both_sides, mnemonic), split)
    for index, cause, on_both_sides, is_by_lane in firsts.values():
        if on_both_sides and (is_by_lane or not _is_promised(flow.effects[index].operation) or not is_trusted):
            verb, severity = ("splits", "error") if is_by_lane and not is_compiled else ("may split", "warning")
            message = f"{{consumer}} works across the warp, which {{producer}} {verb} and nothing rejoins"
            yield Violation("diverged-warp", index, cause, message, REJOIN, severity)
        elif not is_compiled and cause == index:
            message = "{consumer} works across the warp, whose lanes may disagree on its guard"
            yield Violation("diverged-warp", index, None, message, "run it in every lane, and guard its use", "warning")
        elif not is_compiled:
            message = "{consumer} works across the warp, and {producer} may send some lanes elsewhere"
            yield Violation("diverged-warp", index, cause, message, _NAME_LANES, "warning")
