"""Checks of scoreboards: every use of a result, and every overwrite of an operand, must wait for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from cubinery.analysis.flow import Flow
from cubinery.analysis.in_flight import EventKind, InFlight
from cubinery.arch.timing import Trust
from cubinery.arch.units import checked_effects
from cubinery.checks.faults import Violation, spelled
from cubinery.isa.control import NO_SCOREBOARD

_LONG_WAY, _WORTH_NATIVE_CODE = 64, 20_000  # instructions
_SEARCHED = 200_000  # steps, in all the searches of one function for ways past a wait


class _Waits:
    def __init__(self, flow: Flow, trust: Trust) -> None:
        self.flow, self.flight = flow, InFlight(flow, trust)
        self.unprotected: dict[tuple[int, bool], int] = {}  # for each event, the first instruction that it harms
        self._fuel = _SEARCHED + 8 * len(flow.words)
        self.flight.run(self._note)

    def _note(self, index: int, kind: EventKind, events: list[int]) -> None:
        for event in events:
            known = self.unprotected.get((event, kind.writes), index)
            self.unprotected[event, kind.writes] = min(known, index, key=lambda at: (at <= event, at))

    def boards(self, event: int, writes: bool) -> list[int]:
        own = [self.flight.write_boards[event]]
        return [
            board for board in (own if writes else [self.flight.read_boards[event], *own]) if board != NO_SCOREBOARD
        ]

    def _harm(self, event: int, writes: bool, index: int) -> str:
        one, other = self.flow.effects[event], self.flow.effects[index]
        if not writes:
            names = spelled(one.late_reads & other.writes)
            return f"{{consumer}} overwrites {names}, which {{producer}} may not have read yet"
        if registers := one.writes & other.reads or one.writes & other.writes:
            verb = "reads" if registers & other.reads else "overwrites"
            return f"{{consumer}} {verb} {spelled(registers)}, which {{producer}} may not have written yet"
        what = next(text for bit, text in checked_effects().items() if bit & one.operation.effect)
        return f"{{consumer}} does not wait until {{producer}} has {what}"

    def fault(self, event: int, writes: bool, index: int, rests_on_order: bool) -> Violation | None:
        """It `rests_on_order` if all is well provided that a queue keeps an order which ptxas never relies on."""
        one, other = self.flow.effects[event], self.flow.effects[index]
        unit, boards = one.operation.unit, self.boards(event, writes)
        if unit.name in self.flow.target.cautious_units:
            return None
        message = self._harm(event, writes, index)
        if unit.name == "warpgroup_mma":
            hint = "end its group with gsb0, and wait with WARPGROUP.DEPBAR"
            return Violation("pending-mma", index, event, message, hint)
        # NVIDIA's own kernels let one global load overwrite the result of another.
        is_overwrite = writes and one.writes & other.writes and not one.writes & other.reads
        is_doubtful = unit.name == "other" or (is_overwrite and unit.name == other.operation.unit.name)
        if rests_on_order:
            message, is_doubtful = f"{message}: ptxas never relies on their order", True
        elif self._shares_guard_with_vote(event) and event + 1 < index:
            message, is_doubtful = f"{message}, if the lanes disagree at the BRA.U", True
        severity = "warning" if is_doubtful else ""
        if not boards:
            hint = f"give that a {'write' if writes else 'read'} scoreboard, and wait for it here"
            return Violation("missing-scoreboard", index, event, message, hint, severity)
        if event in self.flight.hasty and (early := [at for at in boards if self.flight.waits[event + 1] >> at & 1]):
            message = f"{{consumer}} waits for scoreboard {early[0]} before {{producer}} has raised it"
            return Violation("early-wait", event + 1, event, message, "give that a stall of 2", severity)
        if not is_doubtful and self._may_be_impossible(event, index, sum(1 << board for board in set(boards))):
            message, severity = f"{message}, if a branch skips the wait", "warning"
        return Violation("missing-wait", index, event, message, f"wait for scoreboard {boards[0]} here", severity)

    def _shares_guard_with_vote(self, event: int) -> bool:
        """NVIDIA's assembly kernels poll a lock with `@P LDG` and `@P BRA.U`, and know that the lanes agree."""
        one, following = (*self.flow.effects[event : event + 2], None)[:2]
        if not one or not following or not one.guard or following.guard != one.guard:
            return False
        operation = following.operation
        return operation.flow == "jump" and "U" in operation.modifiers and "ANY" not in operation.modifiers

    def _may_be_impossible(self, event: int, index: int, boards: int) -> bool:
        """Whether only a long way, or one through a barrier, escapes the wait, and only by taking a branch.

        The predicates may rule that way out, which is not for us to know. NVIDIA's assembly kernels have such ways.
        """
        flow, waits = self.flow, self.flight.waits
        queue, seen, is_protected = deque([(event, 0, False, False)]), set(), False
        while queue:
            if (fuel := self._fuel) <= 0:
                return False
            self._fuel = fuel - 1
            at, length, branched, waited = queue.popleft()
            places = flow.after(at)
            for place in (place for place in places if place < len(waits)):
                state = place, branched or (len(places) > 1 and place != at + 1), waited or bool(waits[place] & boards)
                further = length + (_LONG_WAY if flow.effects[place].operation.barrier else 1)
                if place == index:
                    if not state[2] and not (state[1] and further >= _LONG_WAY):
                        return False
                    is_protected |= state[2]
                elif (key := (*state, further >= _LONG_WAY)) not in seen:
                    seen.add(key)
                    queue.append((place, further, *state[1:]))
        return is_protected


class _Workload:
    """Native code takes longer to load than a short function takes to check."""

    instructions = 0


def missing_waits(flow: Flow) -> Iterator[Violation]:
    _Workload.instructions += len(flow.words)
    if _Workload.instructions > _WORTH_NATIVE_CODE:
        from cubinery.analysis.all_awaited import is_all_awaited

        if is_all_awaited(flow, Trust.UNDOUBTED):
            return iter(())
    waits = _Waits(flow, Trust.UNDOUBTED)
    certain = _Waits(flow, Trust.CLAIMED).unprotected if waits.unprotected else {}
    found: dict[tuple[str, int, int | None], Violation] = {}
    for (event, writes), index in (waits.unprotected | certain).items():
        is_repeat = not writes and certain.get((event, True)) == index
        if not is_repeat and (fault := waits.fault(event, writes, index, (event, writes) not in certain)):
            found.setdefault((fault.check, fault.consumer, fault.producer), fault)
    return iter(found.values())
