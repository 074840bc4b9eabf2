"""Dependences that only scoreboards protect: which variable-latency instructions may still be at work.

Such an instruction makes two *events*: it reads its registers, and it writes its results. An event is over once a
scoreboard that it raised has been waited for, or one that a later instruction of the same in-order queue raised.

An event's *proof* says which waits end it. Bit `board + 8 * n` is set once the board has been raised more than n
times by the event and those behind it in its queue. So a plain wait tests bit `board`, and `DEPBAR.LE SBb, n`, which
lets n stay pending, tests bit `b + 8 * n`. Board 6 stands for the groups of warpgroup MMAs.

A scoreboard can also guard an effect that is in no register, such as a fence's. That counts as one more result.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from itertools import compress
from typing import NamedTuple

from cubinery.analysis.flow import Flow, solve
from cubinery.arch.forms import union
from cubinery.arch.timing import QueuePlace, Trust, timing
from cubinery.arch.units import SPACES, Operation, checked_effects
from cubinery.isa.control import NO_SCOREBOARD
from cubinery.isa.effects import FILES, SIDE_EFFECTS, VIRTUAL, Effects
from cubinery.isa.memo import Memo
from cubinery.isa.waits import GROUPS, closes_group, counted_wait

ALL_BOARDS = 0x3F
_LANE = int("01" * 65, 16)  # every level of board 0
_RISING = 1 << 7  # in a proof: the instruction just before has raised the board, which the next wait will not see
BEFORE_NEXT = 1 << VIRTUAL - 1  # one more side effect than `units.toml` has, which any instruction awaits
_FIRST_SIDE_EFFECT = 1 << SIDE_EFFECTS
ALL_SIDE_EFFECTS = (1 << VIRTUAL) - (1 << SIDE_EFFECTS)
_MOST_EVENTS = 320  # of one kind. There is room for one for each register, and the work stays linear.


class EventKind(NamedTuple):
    """Events that end together."""

    writes: bool
    queue: str  # the name of their place in it
    proof: int


_KINDS = Memo[tuple[bool, str, int], EventKind](EventKind._make)
Pending = dict[EventKind, tuple[frozenset[int], int]]  # their instructions, and all their registers
# Called with an instruction, the kind of events that it does not wait for, and their instructions.
# It answers with the boards that the instruction is to wait for after all, or None to have just those events end.
Listener = Callable[[int, EventKind, list[int]], int | None]


def tested_by(effects: Effects, word: int) -> int:
    """The bits of a proof that a DEPBAR tests."""
    if "counted_wait" not in effects.operation.traits or not effects.runs or effects.guard:
        return 0
    scoreboard, pending, listed = counted_wait(effects, word)
    return union(1 << each for each in listed) | (0 if scoreboard is None else 1 << scoreboard + 8 * pending)


def hasty_in(flow: Flow) -> set[int]:
    """The instructions whose board the next one waits for, a cycle before it rises."""
    codes = flow.codes
    raised = {it: ALL_BOARDS & (1 << (it >> 8 & 7) | 1 << (it >> 5 & 7)) for it in set(codes) if it & 15 == 1}
    places = compress(range(len(codes) - 1), map(raised.get, codes))
    return {at for at in places if codes[at + 1] >> 11 & raised[codes[at]]}


def joined(one: Pending, other: Pending) -> Pending:
    if not other or one == other:
        return one
    result = dict(one)
    for kind, (events, registers) in other.items():
        _add(result, kind, events, registers)
    return result


def _add(pending: Pending, kind: EventKind, events: frozenset[int], registers: int) -> None:
    known = pending.get(kind)
    if not known or known[0] <= events:
        pending[kind] = events, registers | (known[1] if known else 0)
    else:
        pending[kind] = known[0] | events, known[1] | registers


def _awaited_by(effects: Effects) -> int:
    return effects.operation.awaits << SIDE_EFFECTS | BEFORE_NEXT if effects.runs else BEFORE_NEXT


class InFlight:
    """The boards start as the control codes have them. A scheduler may change them before `run`."""

    def __init__(self, flow: Flow, trust: Trust, trusts_ptxas: bool = True) -> None:
        self.flow, self.trusts_ptxas = flow, trusts_ptxas
        self._timing, self._trust = timing(flow.target), trust
        self._places: dict[str, tuple[QueuePlace, QueuePlace]] = {}
        codes = flow.codes
        # `nvcc -G` uses no scoreboards: a stall count of 0 holds the warp until the instruction is complete.
        self.complete = {at for at, code in enumerate(codes) if not code & 0x1F and trusts_ptxas}
        self.waits = [code >> 11 & ALL_BOARDS for code in codes]
        self.read_boards = [code >> 8 & 7 for code in codes]
        self.write_boards = [code >> 5 & 7 for code in codes]
        self.hasty = hasty_in(flow)
        self.counted: dict[int, int] = {}
        self.side_effects: dict[int, int] = {}
        for index in flow.places_of(lambda each: each.is_fence and (each.effect or "counted_wait" in each.traits)):
            if (effects := flow.effects[index]).runs:
                if "counted_wait" in effects.operation.traits:
                    self.counted[index] = tested_by(effects, flow.words[index])
                if effect := effects.operation.effect & sum(checked_effects()):
                    self.side_effects[index] = effect << SIDE_EFFECTS
        self.drains: set[int] = set()  # the instructions that conflict with everything in flight
        self.tracked: Container[int] = ()  # those whose events the listener hears of when too many are pending
        self._levels = 0x7F
        for bits in self.counted.values():
            while bits > 0xFF:
                self._levels, bits = self._levels | bits, bits >> 8

    def registers(self, index: int, writes: bool) -> int:
        effects = self.flow.effects[index]
        return effects.writes | self.side_effects.get(index, 0) if writes else effects.late_reads

    def places(self, operation: Operation) -> tuple[QueuePlace, QueuePlace]:
        """Among those that read their operands, and among those that write results."""
        if operation.name not in self._places:
            operands, results = (self._timing.place(operation, writes, self._trust) for writes in (False, True))
            self._places[operation.name] = operands, results
        return self._places[operation.name]

    def run(self, listener: Listener) -> None:
        flow, self._with_guards = self.flow, set[int]()  # the blocks that issue something under a guard
        variable = flow.places_of(lambda each: each.unit.variable)
        self._issuing = {
            at
            for at in (*variable, *self.side_effects)
            if at not in self.complete or flow.effects[at].operation.unit.results == "warpgroup"
        }
        self._marked = self._issuing | self.counted.keys() | self.drains
        initial: dict[int, Pending] = {start: {} for start in self.flow.roots}
        solve(self.flow.successors, initial, partial(self._block, listener=listener), joined, along=self._along)

    def _along(self, start: int, following: int, pending: Pending) -> Pending:
        """The threads that go one way at a guarded branch did not run what has the guard of the other way."""
        if start not in self._with_guards:
            return pending
        flow, last = self.flow, self.flow.blocks[start] - 1
        branch = flow.effects[last]
        if not branch.guard or not pending or branch.operation.flow not in ("jump", "exit"):
            return pending
        if following == last + 1 and (branch.reads != abs(branch.guard) or flow.relative_target(last) == following):
            return pending
        modifiers = branch.operation.modifiers
        if "U" in modifiers and abs(branch.guard) & FILES["P"] and (following == last + 1) != ("ANY" in modifiers):
            return pending  # the warp stays together, so this way has threads of both kinds
        guard = branch.guard if following == last + 1 else -branch.guard
        events = (at for group in pending.values() for at in group[0] if at >= start)
        skipped = frozenset(at for at in events if flow.effects[at].guard == guard and flow.keeps(abs(guard), at, last))
        return self._without(pending, skipped, True) if skipped else pending

    def _block(self, start: int, entering: Pending, listener: Listener) -> Pending:
        effects, waits, marked = self.flow.effects, self.waits, self._marked
        pending, written, read, count = _after_wait(entering, None)
        if count > _MOST_EVENTS:
            pending, written, read, count = _after_wait(self._bounded(start, pending, listener), None)
        for index in range(start, self.flow.blocks[start]):
            own = effects[index]
            if pending:
                if wait := waits[index]:
                    pending, written, read, count = _after_wait(pending, wait)
                is_early = written >= _FIRST_SIDE_EFFECT and written & _awaited_by(own)
                if own.touched & written or own.writes & read or is_early or (index in marked and index in self.drains):
                    pending, written, read, count = _after_wait(self._conflicts(index, pending, listener), None)
            if index not in marked:
                continue
            if pending and index in self.counted:
                pending, written, read, count = _after_wait(pending, self.counted[index])
            if index in self._issuing:
                if pending and own.operation.barrier:
                    pending, written, read, count = _after_wait(self._after_barrier(own, pending), None)
                if own.guard:
                    self._with_guards.add(start)
                pending = self._issue(
                    index, own, self._bounded(index, pending, listener) if count > _MOST_EVENTS else pending
                )
                written |= own.writes | self.side_effects.get(index, 0)
                read, count = read | own.late_reads, count + 3
        return {} if index in self.flow.leaves else pending

    def _conflicts(self, index: int, pending: Pending, listener: Listener) -> Pending:
        flow, own = self.flow, self.flow.effects[index]
        places, awaited = self.places(own.operation), _awaited_by(own)
        for kind in sorted(pending, reverse=True):  # a wait for results also ends the reading
            if kind not in pending:
                continue
            is_behind = kind.queue in places[kind.writes].behind
            if index in self.drains:
                used = -1
            elif not kind.writes:
                used = 0 if is_behind else own.writes
            elif not is_behind:
                used = own.touched | awaited
            else:
                used = 0 if kind.queue == "warpgroup" else own.reads | awaited & ~BEFORE_NEXT
            events, registers = pending[kind]
            if not (used := used & registers):
                continue
            hit = [
                at
                for at in sorted(events)
                if self.registers(at, kind.writes) & used
                and not (own.guard and own.guard == -flow.effects[at].guard and flow.keeps(abs(own.guard), at, index))
            ]
            if hit:
                pending = self._report(index, kind, hit, pending, listener)
        return pending

    def _report(self, index: int, kind: EventKind, events: list[int], pending: Pending, listener: Listener) -> Pending:
        if (wait := listener(index, kind, events)) is None:
            return self._without(pending, frozenset(events), kind.writes)
        return _after_wait(pending, wait)[0] if wait else pending

    def _bounded(self, index: int, pending: Pending, listener: Listener) -> Pending:
        """Where a kind has too many events, keep for each register only the last of those that are not tracked."""
        for kind in [kind for kind, (events, _) in pending.items() if len(events) > _MOST_EVENTS] if pending else ():
            if kind in pending and (tracked := sorted(at for at in pending[kind][0] if at in self.tracked)):
                pending = self._report(index, kind, tracked, pending, listener)
            if kind in pending:
                (events, registers), kept, covered = pending[kind], [], 0
                for at in sorted(events, reverse=True):
                    if at in self.tracked or self.registers(at, kind.writes) & ~covered:
                        kept.append(at)
                        covered |= self.registers(at, kind.writes)
                pending[kind] = frozenset(kept), registers
        return pending

    def _after_barrier(self, barrier: Effects, pending: Pending) -> Pending:
        """ptxas trusts a barrier to wait until earlier accesses have read their operands; global ones, if it blocks."""
        if barrier.guard or barrier.operation.barrier == "arrives" or not self.trusts_ptxas:
            return pending
        reading = (at for kind, group in pending.items() if not kind.writes for at in group[0])
        operations = ((at, self.flow.effects[at].operation) for at in reading)
        excepted = SPACES["global"] if barrier.operation.barrier == "waits" else 0
        over = frozenset(
            at
            for at, each in operations
            if each.unit.operands == "memory" and not (each.loads | each.stores) & excepted
        )
        return self._without(pending, over, False) if over else pending

    def _without(self, pending: Pending, over: frozenset[int], writes: bool) -> Pending:
        result = {}
        for kind, (events, registers) in pending.items():
            if (writes or not kind.writes) and not over.isdisjoint(events):
                events -= over
                registers &= union(self.registers(at, kind.writes) for at in events)
            if events:
                result[kind] = events, registers
        return result

    def _issue(self, index: int, own: Effects, pending: Pending) -> Pending:
        unit, read_board, write_board = own.operation.unit, self.read_boards[index], self.write_boards[index]
        if unit.name == "warpgroup_mma" and closes_group(own):
            write_board = GROUPS
        on_write = 0 if write_board == NO_SCOREBOARD else 1 << write_board
        on_read = on_write | (0 if read_board == NO_SCOREBOARD else 1 << read_board)
        places = operands, results = self.places(own.operation)
        early_wait = self.waits[index + 1] if index in self.hasty else 0
        if early_wait:  # it ends what was pending before, and nothing that this instruction adds
            pending = _after_wait(pending, early_wait)[0]
        if on_read and pending:
            before, pending = pending, {}
            for kind, group in before.items():
                writes, queue, proof = kind
                raised = on_write if writes else on_read
                if raised and queue in places[writes].behind:
                    kind = _KINDS[writes, queue, (proof | (proof & _LANE * raised) << 8 | raised) & self._levels]
                if kind in pending:
                    _add(pending, kind, *group)
                else:
                    pending[kind] = group
        event, written = frozenset((index,)), self.registers(index, True)
        early = written & FILES["P"] if "early_predicate" in own.operation.traits else 0
        if early:
            _add(pending, _KINDS[True, "", on_read], event, early)
        if written != early:
            proof = on_read if "write" in own.operation.forbidden and not own.writes else on_write
            _add(pending, _KINDS[True, results.name, proof], event, written & ~early)
        if own.late_reads:
            _add(pending, _KINDS[False, operands.name, on_read], event, own.late_reads)
        if early_wait:
            return {
                kind._replace(proof=kind.proof | _RISING) if kind.proof & early_wait else kind: group
                for kind, group in pending.items()
            }
        return pending


def _after_wait(pending: Pending, tested: int | None) -> tuple[Pending, int, int, int]:
    """A copy, if there is no wait; the registers that are still being written, and read; and the count of events."""
    result: Pending = {}
    written = read = count = 0
    for kind, group in pending.items():
        writes, _, proof = kind
        if tested is not None and proof & _RISING:
            kind = kind._replace(proof=proof ^ _RISING)
        elif tested and proof & tested:
            continue
        if result.setdefault(kind, group) is not group:
            _add(result, kind, *group)
        count += len(group[0])
        if writes:
            written |= group[1]
        else:
            read |= group[1]
    return result, written, read, count
