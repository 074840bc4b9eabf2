"""What only stall counts protect: pairs of instructions that are few cycles apart, on any path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cubinery.analysis.flow import Flow
from cubinery.arch.timing import (
    ANY_UNIT,
    GAP,
    RAW,
    WAR,
    WAW,
    WAW_AFTER_GUARD,
    WAW_UNDER_GUARD,
    Key,
    Latency,
    TimingRules,
    timing,
)
from cubinery.isa.effects import Effects
from cubinery.isa.memo import Memo


class Pair(NamedTuple):
    kind: str
    first_port: str
    second_port: str
    registers: int
    distance: int  # the sum of the stall counts from the first up to, but without, the second
    first: int
    second: int
    detours: tuple[tuple[int, int], ...]  # the branches between them: from where, and to where

    def path(self) -> list[int]:
        """The instructions whose stall counts make up the distance."""
        found, start = list[int](), self.first
        for branch, target in self.detours:
            found += range(start, branch + 1)
            start = target
        return [*found, *range(start, self.second)]


def close_pairs(flow: Flow, stalls: Sequence[int], first: int, reach: int, reach_of_reads: int) -> Iterator[Pair]:
    """What depends on `first` within `reach` cycles, or overwrites its operands within `reach_of_reads`."""
    effects, jumps, count = flow.effects, flow.jumps, len(stalls)
    own = effects[first]
    written = own.writes
    reach = max(reach if written else 0, reach_of_reads)
    waiting: list[tuple[int, int, int, int, tuple[tuple[int, int], ...]]] = [(first, 0, written, own.reads, ())]
    seen: dict[tuple[int, int], int] = {}
    while waiting:
        index, distance, written, read, detours = waiting.pop()
        places: Sequence[int] = (index + 1,)
        while (distance := distance + stalls[index]) < reach:
            if index in jumps:
                places = jumps[index]
                break
            index += 1
            if index == count:
                break
            other = effects[index]
            if other.touched & written or (other.writes & read and distance < reach_of_reads):
                yield from _pairs(
                    flow, first, index, distance, written, read if distance < reach_of_reads else 0, detours
                )
                if not other.guard or other.guard == own.guard:
                    written, read = written & ~other.writes, read & ~other.writes
        else:
            continue
        for place in places if index in jumps else ():
            if place < count and seen.get((place, written), reach) > distance:
                seen[place, written] = distance
                other, way = effects[place], (*detours, (index, place))
                yield from _pairs(flow, first, place, distance, written, read if distance < reach_of_reads else 0, way)
                kept = ~other.writes if not other.guard or other.guard == own.guard else -1
                waiting.append((place, distance, written & kept, read & kept, way))


def followers(flow: Flow, stalls: Sequence[int], first: int, reach: int) -> Iterator[Pair]:
    """Everything that can be issued within `reach` cycles of `first`."""
    name, seen = flow.effects[first].operation.name, dict[int, int]()
    waiting: list[tuple[int, int, tuple[tuple[int, int], ...]]] = [(first, 0, ())]
    while waiting:
        index, distance, detours = waiting.pop()
        distance += stalls[index]
        for place in flow.after(index):
            if place < len(stalls) and distance < seen.get(place, reach):
                seen[place] = distance
                way = (*detours, (index, place)) if index in flow.jumps else detours
                if flow.effects[place].runs:
                    yield Pair(GAP, name, flow.effects[place].operation.unit.name, 0, distance, first, place, way)
                waiting.append((place, distance, way))


class Distances:
    """Finds the pairs of a function that are closer than is known to be safe."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.timing = flow, timing(flow.target)
        self._reaches = _REACHES[self.timing]

    def too_close(self, stalls: Sequence[int], first: int) -> Iterator[tuple[Pair, Latency]]:
        own = self.flow.effects[first]
        if own.touched:
            for pair in close_pairs(self.flow, stalls, first, *self.reach(own)):
                latency = self.timing.latency(pair.kind, pair.first_port, pair.second_port)
                if pair.distance < latency.safe:
                    yield pair, latency
        if own.operation.is_fence and own.runs and (gaps := self.timing.gaps(own.operation)):
            for pair in followers(self.flow, stalls, first, gaps[ANY_UNIT].safe):
                latency = gaps.get(pair.second_port, gaps[ANY_UNIT])
                if pair.distance < latency.safe:
                    yield pair, latency

    def suspects(self, stalls: Sequence[int]) -> list[int]:
        """Those that may start a pair which is closer than ptxas leaves it. It rules out nearly all, far sooner
        than `too_close`."""
        effects, jumps, count, usual = self.flow.effects, self.flow.jumps, len(stalls), _USUAL[self.timing]
        reaches: dict[int, tuple[int, int]] = {}
        found = self.flow.places_of(lambda each: each.is_fence and self.timing.gaps(each))
        for first, own in enumerate(effects):
            if (known := reaches.get(id(own.ports))) is None:
                known = reaches[id(own.ports)] = _USUAL_REACHES[self.timing][own.ports]
            (reach, of_reads), distance = known, stalls[first]
            if distance >= reach:
                continue
            index, writes, forks = first, own.writes, None
            reads = own.reads if distance < of_reads else 0
            while True:
                if distance < reach and index in jumps:
                    forks = [*(forks or ()), *((place, distance) for place in jumps[index])]
                    if len(forks) > _MOST_FORKS:
                        found.append(first)
                        break
                    distance = reach
                index += 1
                if distance >= reach or index == count:
                    if not forks:
                        break
                    index, distance = forks.pop()
                    if index == count:
                        distance = reach
                        continue
                other = effects[index]
                if (other.touched & writes or other.writes & reads) and _is_unusual(own, other, distance, usual):
                    found.append(first)
                    break
                distance += stalls[index]
        return sorted(set(found))

    def reach(self, effects: Effects) -> tuple[int, int]:
        """How far its results, and its reading of its operands, can matter."""
        return self._reaches[effects.ports]


def _reaches_on(known: TimingRules) -> Memo[tuple[tuple[str, ...], tuple[str, ...]], tuple[int, int]]:
    return Memo(
        lambda ports: (
            max((known.reach(RAW, port) for port in ports[0]), default=0),
            max((known.reach(WAR, port) for port in ports[1]), default=0),
        )
    )


def _usual_reaches_on(known: TimingRules) -> Memo[tuple[tuple[str, ...], tuple[str, ...]], tuple[int, int]]:
    def reaches(ports: tuple[tuple[str, ...], tuple[str, ...]]) -> tuple[int, int]:
        """Of anything, and of its reading."""
        of_reads = max((known.usual_reach(WAR, port) for port in ports[1]), default=0)
        return max([of_reads, *(known.usual_reach(RAW, port) for port in ports[0])]), of_reads

    return Memo(reaches)


_REACHES, _USUAL_REACHES = Memo(_reaches_on), Memo(_usual_reaches_on)
_USUAL = Memo[TimingRules, Memo[Key, int]](lambda known: Memo(lambda key: known.latency(*key).usual))
_MOST_FORKS = 8


def _is_unusual(one: Effects, other: Effects, distance: int, usual: Memo[Key, int]) -> bool:
    for registers, port in one.outputs:
        for others, second in other.inputs:
            if registers & others and distance < usual[RAW, port, second]:
                return True
    if written := other.writes:
        if one.writes & written & ~other.reads:
            kind = WAW_AFTER_GUARD if one.guard else WAW_UNDER_GUARD if other.guard else WAW
            for registers, port in one.outputs:
                for others, second in other.outputs:
                    if registers & others and distance < usual[kind, port, second]:
                        return True
        if one.reads & written:
            for registers, port in one.inputs:
                for others, second in other.outputs:
                    if registers & others and distance < usual[WAR, port, second]:
                        return True
    return False


def _pairs(
    flow: Flow, first: int, second: int, distance: int, written: int, read: int, detours: tuple[tuple[int, int], ...]
) -> Iterator[Pair]:
    one, other = flow.effects[first], flow.effects[second]
    if one.guard and one.guard == -other.guard and flow.keeps(abs(one.guard), first, second):
        return  # no thread runs both
    for kind, live, firsts, seconds in (
        (RAW, written & other.reads, one.outputs, other.inputs),
        (
            WAW_AFTER_GUARD if one.guard else WAW_UNDER_GUARD if other.guard else WAW,
            written & other.writes,
            one.outputs,
            other.outputs,
        ),
        (WAR, read & other.writes, one.inputs, other.outputs),
    ):
        if live:
            for registers, first_port in firsts:
                for others, second_port in seconds:
                    if both := registers & others & live:
                        yield Pair(kind, first_port, second_port, both, distance, first, second, detours)
