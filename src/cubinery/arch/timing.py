"""How many cycles must part two instructions, and which keep their order. `tools/latencies` mines `latencies/`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from functools import cache
from typing import NamedTuple

from cubinery.arch.target import FOLDER, Target
from cubinery.arch.units import Operation, queue_classes, units

RAW, WAR = "raw", "war"
WAW, WAW_AFTER_GUARD, WAW_UNDER_GUARD = "waw", "waw-after-guard", "waw-under-guard"  # a guard on the first, the second
OVERWRITES = (WAW, WAW_AFTER_GUARD, WAW_UNDER_GUARD)
GAP = "gap"  # from a synchronising instruction, by its name, to any instruction of a unit
ANY_UNIT = "*"
_FOR_REGISTER = 4  # cycles. The tables go by names, and so do not tell `WARPSYNC R0` from `WARPSYNC 0xffffffff`
DRAIN = 64  # a stall count of 0 waits for every fixed-latency instruction: longer than any of them takes
SCOREBOARD_DELAY = 2  # a scoreboard is raised a cycle after its instruction is issued
UNOBSERVED = "never observed"
_ENOUGH = 3  # proven figures of a port, before they are taken to bound its others
_FLOORS = {"R": 6, "UR": 12, "P": 13, "UP": 12}
_UNKNOWN_FENCE, _UNKNOWN_READ, _QUICKEST = 6, 8, 2
_PLAIN_UNITS = ("alu", "select", "fma", "uniform")
_LATEST_READ = 2  # cycles after those, at which any other unit reads a register, or the high half of a pair
Key = tuple[str, str, str]  # a kind of dependence, the first port and the second


class Latency(NamedTuple):
    safe: int  # what the scheduler keeps: ptxas trusts this distance; or nothing is known, and it is generous
    usual: int  # a shorter one is a warning: ptxas would not have left it
    needed: int  # a shorter one is a proven hazard; 0 if there is no proof
    source: str


NO_GAP = Latency(0, 0, 0, UNOBSERVED)


class Trust(Enum):
    """Which instructions of one queue are taken to keep their order."""

    NONE = "none"
    PROVEN = "those that ptxas relies on"
    UNDOUBTED = "all but those that ptxas never relies on, though it often could"
    CLAIMED = "all"


class QueuePlace(NamedTuple):
    """Where an instruction stands in the queue of results, or in that of operands."""

    name: str  # empty if nothing follows it
    behind: frozenset[str]  # the names of the earlier ones that are done when it is


def _is_guard(key: Key) -> bool:
    return key[0] == RAW and key[2].endswith(":guard")


def _moment(port: str) -> str:
    """When a port reads: guards early, an MMA's sum late, and the rest about alike."""
    role = port.rpartition(":")[2]
    return role if role in ("guard", "sum") else ""


def _unit_of(port: str) -> str:
    return port.split(":")[1]


class TimingRules:
    def __init__(self, machine: Target, lines: Iterable[str]) -> None:
        self._units, self._classes = units(machine), queue_classes(machine)
        self.figures: dict[Key, Latency] = {}
        self._gaps: defaultdict[str, dict[str, Latency]] = defaultdict(dict)
        self._stalls: dict[str, tuple[int, int]] = {}
        self._awaited: set[str] = set()
        self._orders: dict[str, set[tuple[str, str, str]]] = {"ordered": set(), "unordered": set()}
        for line in lines:
            match line.split(None, 6):
                case ["#", *_]:
                    pass
                case ["stall", name, before, after, _]:
                    self._stalls[name] = int(before), int(after)
                case ["awaited", name, _]:
                    self._awaited.add(name)
                case ["ordered" | "unordered" as verdict, queue, earlier, later, _]:
                    self._orders[verdict].add((queue, earlier, later))
                case [kind, first, second, safe, usual, needed, source]:
                    figure = Latency(int(safe), int(usual), int(needed), source)
                    if kind == GAP:
                        self._gaps[first][second] = figure
                    else:
                        self.figures[kind, first, second] = figure
        self._by_first: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._by_second: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._soonest: dict[tuple[str, str], int] = {}  # by a port that is written, and the moment of its reading
        self._longest: dict[tuple[bool, str], int] = {}  # by whether the port is read, and that port
        self._usual: dict[tuple[bool, str], int] = {}
        for (kind, first, second), figure in self.figures.items():
            self._usual[kind == WAR, first] = max(self._usual.get((kind == WAR, first), 0), figure.usual)
            self._longest[kind == WAR, first] = max(self._longest.get((kind == WAR, first), 0), figure.safe)
            if kind == RAW and figure.needed and (_moment(second) or _unit_of(second) in _PLAIN_UNITS):
                read, cycles = (first, _moment(second)), figure.needed - (_LATEST_READ if not _moment(second) else 0)
                self._soonest[read] = min(self._soonest.get(read, DRAIN), cycles)
            if figure.needed:
                self._by_first[kind, first].append(figure.safe)
                if _unit_of(first) in _PLAIN_UNITS:
                    self._by_second[kind, second].append(figure.safe)
        self._known = {key: each for key, each in self.figures.items() if each.needed or not _is_guard(key)}
        # Every unit reads its guard at the same moment, so the least that is proven of any serves for the others.
        self._to_guards: dict[str, Latency] = {}
        for key, each in sorted(self._known.items(), key=lambda item: item[1].needed):
            if _is_guard(key):
                self._to_guards.setdefault(key[1], each)
        self._reaches: dict[tuple[str, str], int] = {}

    def has_fixed_latency(self, port: str) -> bool:
        """Whether stall counts protect what is written through a port, alone or beside a scoreboard."""
        unit = self._units[_unit_of(port)]
        return not unit.variable or unit.name.startswith(("double", "clmad", "mma"))

    def upper_bound(self, kind: str, first: str, second: str) -> int:
        """For a pair that was never seen close together: the slowest that is known of either port."""
        if kind == WAR:
            is_tensor = self._units[_unit_of(first)].pipe == "tensor" and first.startswith("R:")
            return max([_UNKNOWN_READ if is_tensor else 3, *self._by_first[WAR, first]])
        if not self.has_fixed_latency(first):
            return 1
        own, slowest = self._by_first[RAW, first], self._units[_unit_of(first)].slowest
        if len(own) < _ENOUGH:
            return max([slowest, *own])
        return max(_FLOORS[first.partition(":")[0]], *own, *self._by_second[RAW, second])

    def lower_bound(self, kind: str, first: str, second: str) -> int:
        """Likewise, the soonest that any other unit reads that result."""
        if kind != RAW or not self.has_fixed_latency(first) or first.startswith("UP"):
            return 0
        if _moment(second) == "guard" and (first, "guard") not in self._soonest:
            second = ""
        return self._soonest.get((first, _moment(second)), _QUICKEST if first.startswith(("R", "P")) else 0)

    def latency(self, kind: str, first: str, second: str) -> Latency:
        key = kind, first, second
        if key not in self._known:
            unproven = self.figures.get(key) or Latency(self.upper_bound(*key), self.lower_bound(*key), 0, UNOBSERVED)
            self._known[key] = self._to_guards.get(first, unproven) if _is_guard(key) else unproven
        return self._known[key]

    def reach(self, kind: str, first: str) -> int:
        """The longest distance that anything may need after a port is written (RAW) or read (WAR)."""
        if (kind, first) not in self._reaches:
            seconds = [second for known, second in self._by_second if known == RAW and second[:2] == first[:2]]
            bounds = (self.upper_bound(kind, first, each) for each in ["", *seconds])
            self._reaches[kind, first] = max(self._longest.get((kind == WAR, first), 1), *bounds)
        return self._reaches[kind, first]

    def usual_reach(self, kind: str, first: str) -> int:
        """The same, of the distances that ptxas usually keeps."""
        seen = self._usual.get((kind == WAR, first), 0)
        moments = (cycles for (port, _), cycles in self._soonest.items() if port == first)
        return seen if kind == WAR or not self.has_fixed_latency(first) else max(seen, _QUICKEST, *moments)

    def gaps(self, operation: Operation) -> dict[str, Latency]:
        """How soon an instruction of each unit may follow it. `ANY_UNIT` stands for those that are not named."""
        if operation.name not in self._gaps and self._gaps.get(operation.mnemonic):
            return self._gaps[operation.mnemonic]
        if operation.name not in self._gaps:
            kin = [
                each[ANY_UNIT]
                for name, each in self._gaps.items()
                if each and name.partition(".")[0] == operation.mnemonic
            ]
            safe = max((each.safe for each in kin), default=0)
            self._gaps[operation.name] = {ANY_UNIT: NO_GAP._replace(safe=safe)} if safe else {}
        return self._gaps[operation.name]

    def longest_proven_gap(self, unit: str) -> int:
        return max((each.get(unit, each[ANY_UNIT]).needed for each in self._gaps.values() if each), default=0)

    def stalls(self, operation: Operation, reads_register: bool) -> tuple[int, int]:
        """The least that ptxas usually stalls just before an instruction, and after it."""
        if not has_own_stall(operation):
            return 1, 1
        if not (usual := self._stalls.get(operation.name)):
            kin = [each for name, each in self._stalls.items() if name.partition(".")[0] == operation.mnemonic]
            befores, afters = zip(*kin or [(SCOREBOARD_DELAY, _UNKNOWN_FENCE)], strict=True)
            usual = max(befores), max(afters)
        holds = reads_register and "holds_for_register" in operation.traits
        return usual[0], max(usual[1], _FOR_REGISTER if holds else 1)

    def is_awaited(self, operation: Operation) -> bool:
        """Whether ptxas holds a scoreboard on it for an effect that is in no register."""
        return operation.rule == "waited_for" or operation.name in self._awaited

    def place(self, operation: Operation, writes: bool, trust: Trust) -> QueuePlace:
        side = "results" if writes else "operands"
        queue = getattr(operation.unit, side)
        if not queue or not operation.unit.variable or (trust is Trust.NONE and queue != "warpgroup"):
            return QueuePlace("", frozenset())
        if trust is Trust.CLAIMED or queue == "warpgroup":
            return QueuePlace(queue, frozenset([queue]))
        own = operation.queue_class
        mates = [name for name, unit in self._classes.items() if getattr(unit, side) == queue]
        if trust is Trust.PROVEN:
            return QueuePlace(own, frozenset(each for each in mates if (side, each, own) in self._orders["ordered"]))
        return QueuePlace(own, frozenset(each for each in mates if (side, each, own) not in self._orders["unordered"]))


def has_own_stall(operation: Operation) -> bool:
    return operation.is_fence and not operation.unit.name.startswith(("warpgroup_mma", "select", "special", "system"))


@cache
def timing(machine: Target) -> TimingRules:
    return TimingRules(machine, (FOLDER / "latencies" / f"{machine.name}.txt").read_text().splitlines())
