"""Searches the loops that have schedule blocks, as the optimiser does, but for their order and scoreboards alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod
from operator import le
from typing import TYPE_CHECKING, NamedTuple

from cubinery.analysis.loops import Loops
from cubinery.arch.forms import union
from cubinery.ir.body import USUAL_THREADS, Body
from cubinery.isa.effects import FILES
from cubinery.passes.control import assign_control
from cubinery.passes.ordering import reorder_blocks

if TYPE_CHECKING:
    from cubinery.search.drafting import Drafted, DraftScope, LoopDraft

_FEWEST, _MOST = 8, 4000  # instructions of a loop that may move
_MOVES_EACH, _MOST_MOVES = 150, 100_000
_SATURATED = 0.995


def searched_blocks(body: Body) -> set[int]:
    """The numbers of those that are in a loop, and are not marked as quick."""
    code = body.instructions
    if not any(each.region and not each.is_quick for each in code):
        return set()
    flow = body.flow
    if any(each.layout is None for each in flow.effects):
        return set()
    blocks = {block for _, own, _ in Loops(flow).outermost_first() for block in own}
    return {each.region for at in blocks for each in code[at : flow.blocks[at]] if each.region and not each.is_quick}


class _Option(NamedTuple):
    cycles: tuple[float, ...]  # at each site
    is_reordered: bool  # by list scheduling, before anything else
    outcomes: list[Drafted] | None
    is_restored: bool = False  # it has the control codes that `afresh` dropped


def _restore(body: Body, scope: DraftScope) -> None:
    for instr in (body.instructions[at] for run in scope.runs for at in run if at in scope.named):
        body.set_control_code(instr, instr.bare_word | instr.dropped_bits)


def _fastest(options: Sequence[_Option], was_scheduled: bool) -> _Option:
    """If the loop came with control codes, it must be nowhere slower than the first."""
    sound = (each for each in options if not was_scheduled or all(map(le, each.cycles, options[0].cycles)))
    return min(sound, key=lambda each: prod(each.cycles))


class _LoopSearch:
    """The launch is not known, so a loop is timed with one block on a multiprocessor, with two, and with all that
    fit."""

    def __init__(self, body: Body, number: int, blocks: Collection[int], mends: bool) -> None:
        from cubinery.arch.chips import chip_of
        from cubinery.cycles.occupancy import occupancy
        from cubinery.search.judging import JudgedSite

        self._body, self._number, self._blocks, self._mends = body, number, blocks, mends
        registers = (union(each.touched for each in body.flow.effects) & FILES["R"]).bit_length() + 2
        threads = -(-body.convention.threads // 32) * 32
        most = occupancy(body.target, threads, threads, registers, 0, 0, 1).blocks
        counts = {1, 2, most} if threads == USUAL_THREADS else {1, min(most, 2), most}
        self._sites = [JudgedSite(chip_of(body.target.name), count, threads // 32) for count in sorted(counts - {0})]

    def _started(self, is_reordered: bool) -> Body:
        body = self._body.copy()
        if is_reordered:
            reorder_blocks(body, self._blocks)
        return body

    def _time(self, body: Body) -> tuple[tuple[float, ...], bool]:
        """Also whether one resource is always busy. It gives the body its control codes."""
        from cubinery.search.judging import TimedLoop

        assign_control(body, self._mends)
        loop = TimedLoop(body.flow, self._number)
        found = [loop.estimate(each) for each in self._sites]
        is_saturated = all(max(each.busy.values()) >= _SATURATED * each.cycles for each in found)
        return tuple(each.cycles for each in found), is_saturated

    def apply(self, body: Body, option: _Option, scope: DraftScope) -> Body:
        from cubinery.passes.revising import revise

        if option.is_restored:
            _restore(body, scope)
        if option.is_reordered:
            reorder_blocks(body, self._blocks)
        if option.outcomes:
            revise(body, scope, option.outcomes)
        return body

    def best(self, scope: DraftScope, starts: Collection[bool], may_restore: bool) -> _Option:
        from cubinery.search.drafting import LoopDraft
        from cubinery.search.rounds import Budget, Round
        from cubinery.search.state import Freedom

        given, options, drafts = list[_Option](), list[_Option](), list["LoopDraft"]()
        if may_restore:
            restored = _Option((), False, None, is_restored=True)
            given.append(restored._replace(cycles=self._time(self.apply(self._body.copy(), restored, scope))[0]))
        was_scheduled = any(self._body.instructions[at].proposal for run in scope.runs for at in run)
        for is_reordered in starts:
            coded, hinted = self._started(is_reordered), self._started(is_reordered)
            own = list(coded.instructions)
            cycles, is_saturated = self._time(coded)
            options.append(_Option(cycles, is_reordered, None))
            if is_saturated:
                return _fastest(given + options, was_scheduled)
            for instr, model in zip(hinted.instructions, own, strict=True):
                hinted.set_word(instr, model.word)
            drafts.append(LoopDraft(hinted.flow, self._sites[0].chip, scope))
        best = min(range(len(drafts)), key=lambda at: prod(options[at].cycles))
        moves = min(_MOVES_EACH * sum(map(len, scope.runs)), _MOST_MOVES)
        for draft in Round(0, 0, moves, Freedom.ORDER | Freedom.SCOREBOARDS, 2).run([drafts[best]] * 2, Budget(None)):
            option = options[best]._replace(outcomes=draft.outcomes())
            options.append(option._replace(cycles=self._time(self.apply(self._body.copy(), option, scope))[0]))
        return _fastest(given + options, was_scheduled)


def search_blocks(body: Body, blocks: Collection[int], unordered: Collection[int], mends: bool, is_sound: bool) -> None:
    """Those that are `unordered` are still as they were written, and list scheduling gives them a second start.

    If the function `is_sound` with its dropped control codes, a loop keeps those unless something faster is found.
    """
    from cubinery.cycles.paths import Paths
    from cubinery.search.drafting import DraftScope

    waiting, loops = set(unordered), Paths(body.flow).loops()
    for number, loop in enumerate(loops):
        code, inner = body.instructions, {at for each in loops if each.blocks < loop.blocks for at in each.blocks}
        runs = [run for run in loop.runs if run.start in loop.blocks]
        places = (at for run in runs if run.start not in inner for at in run)
        movable = {at for at in places if code[at].region in blocks and not code[at].has_control_code}
        if len(movable) < _FEWEST or sum(map(len, runs)) > _MOST:
            continue
        own = {code[at].region for at in movable} & waiting
        splits = {*body.places().values(), *(at for at in movable if code[at].region != code[at - 1].region)}
        splits |= {at + step for at in movable if body.flow.effects[at].operation.is_fence for step in (0, 1)}
        fixed = {at for at in movable if not body.flow.effects[at].runs}
        scope = DraftScope(runs, loop.blocks, movable - fixed, splits, movable, 0, False)
        search = _LoopSearch(body, number, own, mends)
        may_restore = is_sound and all(code[at].proposal and not code[at].waits for at in movable)
        search.apply(body, search.best(scope, [False, True][: 1 + bool(own)], may_restore), scope)
        waiting -= own
    reorder_blocks(body, waiting)
