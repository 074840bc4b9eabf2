"""A quick bound on `in_flight`, for long code: it clears most compiled functions, and doubts the rest."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from cubinery.analysis import event_walks
from cubinery.analysis.event_walks import CELLS, CLOSES_GROUP, EVENTS_EACH, GIVEN_UP, MOST_MET, Walks
from cubinery.analysis.flow import Flow
from cubinery.analysis.in_flight import BEFORE_NEXT, hasty_in, tested_by
from cubinery.arch.forms import union
from cubinery.arch.timing import Trust, timing
from cubinery.arch.units import SPACES, Operation, checked_effects
from cubinery.isa.effects import FILES, SIDE_EFFECTS
from cubinery.isa.memo import Memo
from cubinery.isa.waits import closes_group
from cubinery.native.standalone import record_of, standalone

_AS_CELLS = Memo[int, bytes](lambda registers: registers.to_bytes(8 * CELLS, "little"))
_LAST_CELL = 64 * (CELLS - 1)
_ANY_ACCESS, _NOT_GLOBAL = 1, 2


def _kind(flow: Flow, operation: Operation, trust: Trust, queues: dict[str, int]) -> Iterable[int]:
    """The fields of an `event_walks.WalkedOperation`."""
    places = [timing(flow.target).place(operation, writes, trust) for writes in (False, True)]
    yield from (queues.get(each.name, 0) for each in places)
    yield from (union(queues.get(name, 0) for name in each.behind) for each in places)
    yield operation.unit.variable
    yield places[True].name == "warpgroup"
    yield (operation.effect & sum(checked_effects()) if operation.is_fence else 0) << SIDE_EFFECTS - _LAST_CELL
    yield (operation.awaits << SIDE_EFFECTS | BEFORE_NEXT) >> _LAST_CELL
    yield FILES["P"] >> _LAST_CELL if "early_predicate" in operation.traits else 0
    yield {"": 0, "arrives": 0, "waits": _NOT_GLOBAL}.get(operation.barrier, _ANY_ACCESS)
    is_global = (operation.loads | operation.stores) & SPACES["global"]
    yield (_ANY_ACCESS if is_global else _ANY_ACCESS | _NOT_GLOBAL) if operation.unit.operands == "memory" else 0


def _is_unusual(flow: Flow) -> bool:
    """Whether it has something that the walks do not know."""
    effects = flow.effects
    return (
        any(not flow.codes[at] & 0x1F for at in flow.places_of(lambda each: each.unit.results == "warpgroup"))
        or any(not effects[at].runs for at in flow.places_of(lambda each: each.effect and not each.unit.variable))
        or bool(hasty_in(flow))
    )


def _columns(flow: Flow, trust: Trust) -> dict[str, Any]:
    count, effects, rules = len(flow.words), flow.effects, timing(flow.target)
    names = {rules.place(each, writes, trust).name for each in flow.operations for writes in (False, True)}
    queues = {name: 1 << bit for bit, name in enumerate(sorted(names)[:63])}  # any more are taken to keep no order
    kinds, kind_of, tested = array("q"), array("i", bytes(4 * count)), array("Q", bytes(8 * count))
    for operation, places in flow.operations.items():
        number = len(kinds) // (size := len(event_walks.WalkedOperation.__annotations__))
        kinds.extend(_kind(flow, operation, trust, queues))
        kinds.extend([*kinds[-size:-2], 0, kinds[-1]])  # under a guard, a barrier drains nothing
        for at in places:
            kind_of[at] = number
        for at in places if operation.barrier or "counted_wait" in operation.traits else ():
            kind_of[at] += bool(effects[at].guard)
            tested[at] = tested_by(effects[at], flow.words[at]) % (1 << 64) if operation.is_fence else 0
    jumps, targets = array("i", bytes(4 * count)), array("i", [-1])
    for index, following in flow.jumps.items():
        jumps[index] = len(targets)
        targets.extend((-1,) if index in flow.leaves else (*following, -1))
    sets = {
        name: b"".join(map(_AS_CELLS.__getitem__, map(attrgetter(name), effects)))
        for name in ("reads", "writes", "late_reads")
    }
    columns = {"kinds": kinds, "kind_of": kind_of, "tested": tested, "jumps": jumps, "targets": targets}
    rooms = {name: bytearray(16 * count + 16) for name in ("seen_by", "seen_with", "stack")}
    codes = array("i", flow.codes)
    for at in flow.places_of(lambda each: each.unit.name == "warpgroup_mma"):
        codes[at] |= CLOSES_GROUP * closes_group(effects[at])
    return sets | columns | rooms | {"codes": codes}


def is_all_awaited(flow: Flow, trust: Trust) -> bool:
    """If so, `InFlight.run` would tell its listener nothing."""
    if _is_unusual(flow):
        return False
    columns, met, effects = _columns(flow, trust), array("i", bytes(8 * MOST_MET)), flow.effects
    if (
        found := standalone(event_walks.walk_all)(record_of(Walks, count=len(effects), met=met, **columns))
    ) == GIVEN_UP:
        return False
    pairs = ((met[2 * at] // EVENTS_EACH, met[2 * at + 1]) for at in range(found))
    return all(
        (guard := effects[index].guard) and guard == -effects[event].guard and flow.keeps(abs(guard), event, index)
        for event, index in pairs
    )
