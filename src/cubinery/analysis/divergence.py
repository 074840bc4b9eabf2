"""Where a warp may be split, and by which branch.

A warp's lanes part at a branch that they do not agree on, and nothing but these brings them together again:

- BSYNC, which leaves the warp as it was at its BSSY;
- WARPSYNC, which waits for the lanes of a mask.

Where ptxas runs a warp-wide instruction in a part of a warp, it first names that part with WARPSYNC, tests it with
BRA.DIV or BRA.CONV, or reads the mask of active lanes. Code that has done so is taken to know which lanes it has.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from cubinery.analysis.flow import Flow, solve
from cubinery.analysis.sides import SidesBefore, gathers
from cubinery.analysis.uniformity import Varying, advance, may_hold_lane_bits
from cubinery.arch.forms import union
from cubinery.arch.units import Operation
from cubinery.isa.effects import FILES, Effects

REJOIN = "put the branch between .converge and .endconverge, or BSSY and BSYNC"
_WARP_WIDE = frozenset(("of_active_lanes", "of_whole_warp"))
_REGROUPING = ("BMOV", "BSSY", "BSYNC", "WARPSYNC")
_NAMING = ("BRA", "VOTE", "VOTEU", "WARPSYNC")
_UNIFORM = FILES["UR"] | FILES["UP"]
_MOST_SIDES = 16  # that are followed at once: those of the last branches, so that the work stays linear

_Sides = frozenset[tuple[int, int]]  # each a branch, and where it went


class Split(NamedTuple):
    """A warp-wide instruction that may run in a part of the warp."""

    instruction: int
    cause: int  # the branch; or the instruction itself, if the lanes disagree on its guard
    on_both_sides: bool  # the other lanes can get there too
    is_by_lane: bool  # the branch compares bits of the lane's number with a constant


class _Parting(NamedTuple):
    sides: _Sides = frozenset()  # of the branches that have split the warp
    written: int = 0  # since then, or since the last BSSY: these registers will differ once the lanes meet

    def join(self, other: _Parting) -> _Parting:
        if self == other:
            return self
        sides = self.sides | other.sides
        latest = sides if len(sides) <= _MOST_SIDES else frozenset(sorted(sides)[-_MOST_SIDES:])
        return _Parting(latest, self.written | other.written)


class _State(NamedTuple):
    varying: Varying
    parting: _Parting
    saved: dict[int, _Parting]  # as it was at each convergence barrier's BSSY, if the warp was split by then

    def join(self, other: _State) -> _State:
        if self == other:
            return self
        saved = self.saved | {key: each.join(self.saved.get(key, each)) for key, each in other.saved.items()}
        return _State(self.varying.join(other.varying), self.parting.join(other.parting), saved)


def names_its_lanes(effects: Effects) -> bool:
    operation = effects.operation
    if operation.mnemonic in ("VOTE", "VOTEU"):
        return effects.reads == abs(effects.guard)  # a vote on PT gives the active lanes
    if operation.mnemonic == "BRA":
        return "DIV" in operation.modifiers or "CONV" in operation.modifiers
    return operation.mnemonic == "WARPSYNC"


def for_any_lanes(code: Sequence[Effects]) -> set[int]:
    """The instructions that name their lanes, and the reductions and matches just before one that does not wait.

    ptxas compares masks with those before a BRA.DIV, and may sum up an atomic before it reads the active lanes.
    """
    found, is_ahead = set(), False
    for index in reversed(range(len(code))):
        operation = code[index].operation
        if operation.mnemonic in _NAMING and names_its_lanes(code[index]):
            found.add(index)
            is_ahead = operation.mnemonic != "WARPSYNC"
        elif operation.flow or operation.mnemonic == "BSYNC":
            is_ahead = False
        elif is_ahead and "of_active_lanes" in operation.traits and operation.mnemonic not in _NAMING:
            found.add(index)
    return found


def only_leaving(code: Sequence[Effects]) -> set[int]:
    """The places from which lanes go straight to an EXIT, and use nothing that they had. They count as exited."""
    found, needed, is_straight = set(), 0, False
    for index in reversed(range(len(code))):
        effects, operation = code[index], code[index].operation
        if operation.flow == "exit":
            needed, is_straight = effects.reads, True
        elif not is_straight or operation.is_fence or operation.stores or operation.traits & _WARP_WIDE:
            is_straight = False
            continue
        else:
            needed = needed & ~effects.writes | effects.reads
        if not needed:
            found.add(index)
    return found


class Divergence:
    """A call is stepped over, so that one caller's split does not come back to another."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        marked = flow.places_of(lambda each: each.traits & _WARP_WIDE or each.mnemonic in _REGROUPING)
        self._marks = {at for at in marked if flow.effects[at].runs}
        self._by_lane: set[int] = set()
        self._found: dict[int, tuple[_Sides, bool]] = {}  # with whether the lanes may disagree on its guard
        self._callee = cache(self._summary)
        self._wide = [at for at in self._marks if flow.effects[at].operation.traits & _WARP_WIDE]

    def may_be_on_both_sides(self, needs_lane: Callable[[Operation], bool]) -> bool:
        """False if no split is `on_both_sides`, not counting those that are not `is_by_lane` at an operation which
        `needs_lane`. It is far quicker than `splits`."""
        flow, wide = self._flow, set(self._wide)
        if not wide:
            return False
        regrouping = sorted(at for at in self._marks if at not in wide or gathers(flow.effects[at]))
        search, forks = SidesBefore(flow, self._sources, regrouping, self._barrier), set[int]()
        places = {(search.stretch_of(at), needs_lane(flow.effects[at].operation)): at for at in wide}
        for (_, by_lane), index in places.items():
            counts = Counter(branch for branch, _ in search.sides(index))
            own = {branch for branch, count in counts.items() if count > 1 and flow.effects[branch].reads & ~_UNIFORM}
            if own and not by_lane:
                return True
            forks |= own
        return search.is_spent or any(
            may_hold_lane_bits(flow, self._sources, at, flow.effects[at].reads) for at in forks
        )

    def splits(self) -> Iterator[Split]:
        flow, wide = self._flow, self._wide
        has_forks = any(len(places) > 1 for places in flow.jumps.values())
        if not any(has_forks or flow.effects[at].guard for at in wide):
            return
        self._exempt, self._leaving = for_any_lanes(flow.effects), only_leaving(flow.effects)
        self._marks |= self._exempt
        self._in_order = sorted(self._marks)
        edges = self._edges_towards(wide)
        whole = _State(Varying(0, {}), _Parting(), {})
        solve(edges, dict.fromkeys(edges.keys() & flow.roots, whole), self._block, _State.join, along=self._along)
        for index, (sides, is_guarded) in sorted(self._found.items()):
            if split := self._worst(index, sides):
                yield split
            elif is_guarded:
                yield Split(index, index, False, False)

    @cached_property
    def _edges(self) -> Mapping[int, Sequence[int]]:
        flow = self._flow
        if not flow.calls and not flow.returns:
            return flow.successors
        return {start: self._after(end - 1) for start, end in flow.blocks.items()}

    @cached_property
    def _sources(self) -> dict[int, list[int]]:
        sources = defaultdict[int, list[int]](list)
        for start, following in self._edges.items():
            for each in following:
                sources[each].append(start)
        return sources

    def _edges_towards(self, places: Sequence[int]) -> dict[int, list[int]]:
        """Those of the blocks that lead to one of these. What comes after the last cannot matter."""
        starts = list(self._flow.blocks)
        kept, waiting = set[int](), [starts[bisect_left(starts, at + 1) - 1] for at in places]
        while waiting:
            if (start := waiting.pop()) not in kept:
                kept.add(start)
                waiting += self._sources[start]
        return {start: [each for each in self._edges[start] if each in kept] for start in kept}

    def _after(self, index: int) -> list[int]:
        flow = self._flow
        places = flow.after(index)
        if index in flow.calls:
            places = (*places, index + 1)
        elif flow.effects[index].operation.flow == "return":
            places = (index + 1,) if flow.is_conditional(index) else ()
        return [place for place in places if place in flow.blocks]

    def _worst(self, index: int, sides: _Sides) -> Split | None:
        found = []
        for branch in {branch for branch, _ in sides}:
            missing = [place for place in self._flow.after(branch) if (branch, place) not in sides]
            on_both_sides = len(self._flow.after(branch)) - len(missing) > 1
            is_partial = "of_whole_warp" in self._flow.effects[index].operation.traits
            if on_both_sides or (is_partial and not self._leaving.issuperset(missing)):
                found.append(Split(index, branch, on_both_sides, branch in self._by_lane))
        return max(found, key=lambda each: (each.on_both_sides, each.is_by_lane, -each.cause), default=None)

    def _block(self, start: int, state: _State) -> _State:
        flow, done, end = self._flow, start, self._flow.blocks[start]
        for index in self._in_order[bisect_left(self._in_order, start) : bisect_left(self._in_order, end)]:
            effects = flow.effects[index]
            traits = effects.operation.traits
            if effects.guard or not traits & _WARP_WIDE or index in self._exempt:
                state, done = self._advance(done, index, state), index
            if traits & _WARP_WIDE and index not in self._exempt:
                is_guarded = "of_whole_warp" in traits and bool(abs(effects.guard) & state.varying.registers)
                self._found[index] = state.parting.sides, is_guarded
                if gathers(effects):  # a split is reported here, and not again
                    state = state._replace(parting=_Parting())
            else:
                state = self._regrouped(index, state)
        return self._advance(done, end, state)

    def _advance(self, start: int, end: int, state: _State) -> _State:
        if start == end:
            return state
        sides, written = state.parting
        if sides:
            written |= union([each.writes for each in self._flow.effects[start:end]])
        return _State(advance(self._flow, start, end, state.varying), _Parting(sides, written), state.saved)

    def _regrouped(self, index: int, state: _State) -> _State:
        effects, (varying, (sides, written), saved) = self._flow.effects[index], state
        match effects.operation.mnemonic:
            case "BSSY":
                return _State(varying, _Parting(sides), saved | {self._barrier(index): state.parting} if sides else {})
            case "BSYNC":
                outer = saved.get(self._barrier(index), _Parting())
                varying = varying if sides <= outer.sides else varying.including(written)
                if not outer.sides:
                    return _State(varying, outer, {})
                return _State(varying, _Parting(outer.sides, outer.written | written), saved)
            case "BMOV":  # barriers that are kept in registers are not followed
                return state._replace(saved={key: each for key, each in saved.items() if key != self._barrier(index)})
        if not names_its_lanes(effects):
            return state
        meets = len({branch for branch, _ in sides}) < len(sides)
        return _State(varying.including(written) if meets else varying, _Parting(), saved)

    def _barrier(self, index: int) -> int:
        layout = self._flow.effects[index].layout
        assert layout
        return next((each.extract(self._flow.words[index]) for each in layout.form.fields if each.kind == "B"), -1)

    def _along(self, start: int, following: int, state: _State) -> _State:
        flow = self._flow
        last = flow.blocks[start] - 1
        effects = flow.effects[last]
        if last in flow.calls and following == last + 1:
            writes, names_lanes = self._callee(flow.calls[last])
            return _State(state.varying.without(writes), _Parting() if names_lanes else state.parting, state.saved)
        if last in flow.leaves:
            return state._replace(varying=Varying(0, {}))
        is_fork = effects.operation.flow in ("jump", "table", "call") and len(flow.after(last)) > 1
        if not is_fork or not effects.reads & state.varying.registers or last in self._exempt:
            return state
        if not {"U", "ANY"}.isdisjoint(effects.operation.modifiers):  # all the lanes go one way
            return state
        if effects.reads in state.varying.bits:
            self._by_lane.add(last)
        return state._replace(parting=state.parting.join(_Parting(frozenset([(last, following)]))))

    def _summary(self, callee: int) -> tuple[int, bool]:
        """What a subroutine writes, and whether it names its lanes."""
        flow = self._flow
        inside, waiting = {callee}, [callee]
        while waiting:
            start = waiting.pop()
            following = set(self._after(flow.blocks[start] - 1)) - inside if start in flow.blocks else set()
            inside |= following
            waiting += following
        places = [at for start in inside for at in range(start, flow.blocks.get(start, start))]
        return union(flow.effects[at].writes for at in places), not self._exempt.isdisjoint(places)
