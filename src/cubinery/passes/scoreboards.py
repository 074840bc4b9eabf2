"""Give variable-latency instructions scoreboards, and make what depends on them wait.

First every event is followed as if it had a board to itself, which shows who needs it first. Then the six real
boards are allocated so that sharing delays the fewest, and a second run adds each wait that is still needed.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from cubinery.analysis.flow import Flow
from cubinery.analysis.in_flight import BEFORE_NEXT, EventKind, InFlight
from cubinery.arch.forms import bits_of
from cubinery.arch.timing import Trust, timing
from cubinery.isa.control import NO_SCOREBOARD, SCOREBOARDS, Control
from cubinery.isa.effects import SIDE_EFFECTS
from cubinery.passes.scoreboard_allocation import ScoreboardAllocator

_LONG = 100  # cycles: events that take longer keep to boards of their own
_READING = 12
Event = tuple[int, bool]  # an instruction, and whether this is its writing or its reading


def _reached(start: int, edges: Mapping[int, Sequence[int]], end: int) -> set[int]:
    """The blocks that come after one, up to and with another."""
    seen, waiting = set[int](), list(edges[start])
    while waiting:
        if (block := waiting.pop()) not in seen:
            seen.add(block)
            waiting += edges[block] if block != end else ()
    return seen


class Scoreboards:
    """`free` has the instructions without a control code, each with the boards that it must wait for in any case.

    Others change only where a free one needs that; or, if it `mends`, wherever they lack a wait.
    """

    def __init__(
        self,
        flow: Flow,
        free: Mapping[int, int],
        drains: Collection[int],
        mends: bool,
        proposals: Mapping[int, Control],
    ) -> None:
        self.flow, self.free, self._mends, self._proposed = flow, free, mends, proposals
        self.flight = flight = InFlight(flow, Trust.PROVEN, trusts_ptxas=len(free) < len(flow.words) - 1)
        flight.complete.difference_update(free)
        self._sorted, self._starts, self._detours = sorted(free), list(flow.blocks), dict[tuple[int, int], list[int]]()
        self.causes: dict[int, int] = {}  # for each changed instruction that is not free: the one that needed it
        self._waiters: defaultdict[Event, set[int]] = defaultdict(set)
        rules = timing(flow.target)
        for index in free:
            flight.waits[index] = free[index]
            flight.read_boards[index] = flight.write_boards[index] = NO_SCOREBOARD
            operation = flow.effects[index].operation
            # ptxas sets mbarriers up in a row, and their effect is awaited before the barrier in any case.
            is_in_row = operation.unit.name == "mbarrier_uniform" and [operation] == [
                each.operation for each in flow.effects[index + 1 : index + 2]
            ]
            is_awaited = rules.is_awaited(operation) and not (is_in_row and operation.effect)
            effect = operation.effect << SIDE_EFFECTS | (BEFORE_NEXT if is_awaited else 0)
            if effect and flow.effects[index].runs:
                flight.side_effects[index] = effect
        flight.drains, flight.tracked = set(drains), free
        for index, code in proposals.items():
            flight.waits[index] |= code.wait_mask
            forbidden = flow.effects[index].operation.forbidden
            flight.read_boards[index] = NO_SCOREBOARD if "read" in forbidden else code.read
            flight.write_boards[index] = NO_SCOREBOARD if "write" in forbidden else code.write
        reserved = self._close_groups()
        if len(proposals) < len(free):
            flight.run(self._record)
            self._allocate([board for board in range(SCOREBOARDS) if board not in reserved] or [0])
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            flight.run(self._wait)

    def _close_groups(self) -> set[int]:
        """LDGDEPBAR and its kin must raise the board that DEPBAR counts."""
        flight = self.flight
        rules = {
            at: each.operation.rule
            for at, each in enumerate(self.flow.effects)
            if each.operation.rule.startswith("closes")
        }
        sides = {
            at: flight.write_boards if rule == "closes_writes" else flight.read_boards for at, rule in rules.items()
        }
        given = [side[at] for at, side in sides.items() if side[at] != NO_SCOREBOARD]
        counted = sorted(bit % 8 for bits in flight.counted.values() for bit in bits_of(bits) if bit % 8 < SCOREBOARDS)
        for index in sides.keys() & self.free.keys():
            if sides[index][index] == NO_SCOREBOARD:
                sides[index][index] = [*given, *counted, 0][0]
        return {side[at] for at, side in sides.items()}

    def _between(self, event: int, index: int) -> list[int]:
        """The first and the last free instruction on the way from one to the other, as far as their positions tell.

        If those show none, it is any that lies on a way round.
        """
        free, low, high = self._sorted, bisect_right(self._sorted, event), bisect_left(self._sorted, index)
        count = high - low if event < index else len(free) - low + high
        return [free[low % len(free)], free[high - 1]] if count > 0 else self._on_a_detour(event, index)

    def _on_a_detour(self, event: int, index: int) -> list[int]:
        flow = self.flow
        first, last = (self._starts[bisect_right(self._starts, at) - 1] for at in (event, index))
        if not self._sorted or (first == last and event < index):
            return []
        if (first, last) not in self._detours:
            inside = _reached(first, flow.successors, last) & _reached(last, flow.predecessors, first)
            found = (at for start in sorted(inside - {first, last}) for at in self._free_in(start, flow.blocks[start]))
            self._detours[first, last] = list(islice(found, 1))
        return self._free_in(event + 1, flow.blocks[first]) or self._detours[first, last] or self._free_in(last, index)

    def _free_in(self, start: int, end: int) -> list[int]:
        """The first, if there is any."""
        at = bisect_left(self._sorted, start)
        return [each for each in self._sorted[at : at + 1] if each < end]

    def _concerns_us(self, index: int, event: int) -> bool:
        """A free line between two others may stand where their wait, or the board that served them, once was."""
        unit = self.flow.effects[event].operation.unit.name
        if index in self.free or event in self.free or unit == "warpgroup_mma":
            return unit != "warpgroup_mma"
        return unit not in self.flow.target.cautious_units and (self._mends or bool(self._between(event, index)))

    def _waiter(self, index: int, event: int) -> int:
        """The instruction that needs an event; but a free one just before it, if that spares a given code."""
        if index in self.free or event in self.free:
            return index
        last = [index, *self._between(event, index)][-1]
        return last if self.flow.keeps(0, last, index) else index

    def _cause(self, index: int, event: int) -> int:
        own = [at for at in (event, index) if at in self.free]
        return (own or self._between(event, index) or [event])[0]

    def _record(self, index: int, kind: EventKind, events: list[int]) -> None:
        for event in events:
            if self._concerns_us(index, event):
                self._waiters[event, kind.writes].add(index)

    def _board_of(self, event: int, writes: bool) -> int:
        is_result = writes and "write" not in self.flow.effects[event].operation.forbidden
        board = NO_SCOREBOARD if is_result else self.flight.read_boards[event]
        return self.flight.write_boards[event] if board == NO_SCOREBOARD else board

    def _set(self, event: int, writes: bool, board: int, cause: int) -> None:
        forbidden = self.flow.effects[event].operation.forbidden
        is_write = "write" not in forbidden if writes else "read" in forbidden
        (self.flight.write_boards if is_write else self.flight.read_boards)[event] = board
        if event not in self.free:
            self.causes.setdefault(event, cause)

    def _allocate(self, available: list[int]) -> None:
        effects, count = self.flow.effects, len(self.flow.effects)
        for index in self.free:
            operation = effects[index].operation
            if operation.unit.variable and effects[index].writes and "write" not in operation.forbidden:
                self._waiters.setdefault((index, True), set())
        events = [
            each
            for each in sorted(self._waiters)
            if (each[0] in self.free and each[0] not in self._proposed) or self._board_of(*each) == NO_SCOREBOARD
        ]
        cycles = {(at, writes): effects[at].operation.unit.cycles if writes else _READING for at, writes in events}
        taken = {
            board
            for at in range(count)
            if at not in self.free
            for board in (self.flight.read_boards[at], self.flight.write_boards[at])
        }
        if len(unused := [board for board in available if board not in taken]) >= min(len(events), 2):
            available = unused
        pools = {False: available, True: available}
        if len({each > _LONG for each in cycles.values()}) > 1 and len(available) > 1:
            pools = {False: available[: len(available) * 2 // 3], True: available[len(available) * 2 // 3 :]}
        slow = [event[0] for event in events if cycles[event] > _LONG]
        allocator = ScoreboardAllocator(self.flow, set().union(*self._waiters.values()), slow)
        # Loops choose first, and in them results, since a wait for operands is short and seldom pressing.
        for event in sorted(events, key=lambda each: (not allocator.is_in_loop(each[0]), not each[1])):
            index, waiters = event[0], self._waiters[event]
            number = allocator.allocate(index, cycles[event], waiters, pools[cycles[event] > _LONG])
            self._set(*event, number, self._cause(min(waiters, default=index), index))

    def _add_wait(self, index: int, board: int, cause: int) -> None:
        if not self.flight.waits[index] >> board & 1:
            self.flight.waits[index] |= 1 << board
            if index not in self.free:
                self.causes.setdefault(index, cause)

    def _wait(self, index: int, kind: EventKind, events: list[int]) -> int:
        waits = 0
        for event in (event for event in events if self._concerns_us(index, event)):
            if self._board_of(event, kind.writes) == NO_SCOREBOARD:
                self._set(event, kind.writes, SCOREBOARDS - 1, self._cause(index, event))
                self._is_settled = False
            self._add_wait(self._waiter(index, event), self._board_of(event, kind.writes), self._cause(index, event))
            waits |= 1 << self._board_of(event, kind.writes)
        return waits
