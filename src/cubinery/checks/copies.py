"""Shared memory that is read while an asynchronous copy may be filling it.

Addresses are not known, and a pipeline reads one stage while it fills another. So only two cases are found: the
read has the very address of a pending copy, or nothing at all can have arrived yet. The first is certain only within
a basic block: a pipeline's branches often rule out the paths on which a wait is too weak.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from cubinery.analysis.flow import Flow, solve
from cubinery.analysis.in_flight import ALL_BOARDS, InFlight
from cubinery.arch.forms import bits_of, union
from cubinery.arch.target import Target
from cubinery.arch.timing import Trust
from cubinery.arch.units import SPACES
from cubinery.checks.faults import Violation
from cubinery.isa.control import NO_SCOREBOARD
from cubinery.isa.effects import FIRST, STATEMENT, effects_table
from cubinery.isa.memo import Memo
from cubinery.isa.operands import Address, first_of

_LEVELS = int("01" * 65, 16)  # the bits of a proof that belong to board 0
_WIDEST = 16  # access, in bytes
_CLOSELY = 32  # instructions


class _Address(NamedTuple):
    base: int  # its registers
    scale: int
    offset: int
    size: int

    def overlaps(self, other: _Address) -> bool:
        return (
            self[:2] == other[:2] and self.offset < other.offset + other.size and other.offset < self.offset + self.size
        )


class _Copies(NamedTuple):
    """Sets of copies, with a bit for each."""

    pending: int
    holding: int  # those whose address registers have not changed since


class _State(NamedTuple):
    copies: dict[int, _Copies]  # by their proof, as in `in_flight`: the waits that end them
    has_arrived: bool

    def join(self, other: _State) -> _State:
        return _State(_merged([*self.copies.items(), *other.copies.items()]), self.has_arrived or other.has_arrived)


def _merged(groups: Iterable[tuple[int, _Copies]]) -> dict[int, _Copies]:
    result: dict[int, _Copies] = {}
    for proof, (pending, holding) in groups:
        known = result.get(proof, _Copies(0, 0))
        result[proof] = _Copies(known.pending | pending, known.holding | holding)
    return result


@cache
def _addresses_on(machine: Target) -> Memo[int, _Address]:
    def address_of(word: int) -> _Address:
        effects = effects_table(machine).of[word]
        address = first_of(Address, effects.layout, word)
        assert address
        base = union(1 << FIRST[each.file] + each.base for each in address.registers if each.base is not None)
        size = _WIDEST if "matrix_access" in effects.operation.traits else effects.operation.access_bytes  # a row
        return _Address(base, address.scale, address.offset, size)

    return Memo(address_of)


def _address(flow: Flow, index: int) -> _Address:
    return _addresses_on(flow.target)[flow.words[index] & STATEMENT]


def _having(trait: str, flow: Flow) -> list[int]:
    return [at for at in flow.places_of(lambda each: trait in each.traits) if flow.effects[at].runs]


class _Pipeline:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._places = flow, _having("async_copy", flow)
        self._addresses = {at: _address(flow, at) for at in (*self._places, *_having("shared_load", flow))}
        self._numbers = {at: number for number, at in enumerate(self._places)}
        self._using: defaultdict[int, int] = defaultdict(int)  # the copies whose address has a register
        self._near: dict[tuple[int, int], defaultdict[_Address, int]] = {}  # the unguarded ones, by where they start
        for at, number in self._numbers.items():
            address = self._addresses[at]
            for register in bits_of(address.base):
                self._using[register] |= 1 << number
            if not flow.effects[at].guard:
                self._near.setdefault((address.base, address.offset // _WIDEST), defaultdict(int))[address] |= (
                    1 << number
                )
        self._bases = union(1 << register for register in self._using)
        self._has_other_stores = any(
            (each.stores & SPACES["shared"] and "async_copy" not in each.traits)
            or (each.unit.name in ("bulk", "other") and not each.rule)
            for each in flow.operations
        )
        self._found: dict[int, tuple[bool, int]] = {}

    def early_reads(self) -> dict[int, tuple[bool, int]]:
        """For each, whether it is in doubt, and the copy."""
        loads = self._addresses.keys() - self._numbers.keys()
        if self._has_other_stores and not any(map(self._copies_to, loads)):
            return {}
        self._flight = InFlight(self._flow, Trust.CLAIMED)
        self._levels = (1 << max(union(self._flight.counted.values()).bit_length(), 8)) - 1
        states = solve(self._flow.successors, {0: _State({}, False)}, self._block, _State.join)
        for start, state in states.items():
            self._block(start, state, is_final=True)
        return self._found

    def _block(self, start: int, state: _State, is_final: bool = False) -> _State:
        flow, flight, (copies, has_arrived) = self._flow, self._flight, state
        for index in range(start, flow.blocks[start]):
            if copies and (tested := flight.waits[index] | flight.counted.get(index, 0)):
                left = {proof: each for proof, each in copies.items() if not proof & tested}
                copies, has_arrived = left, has_arrived or len(left) < len(copies)
            effects = flow.effects[index]
            if effects.operation.rule == "closes_writes" and index in flight.complete:
                copies, has_arrived = {}, has_arrived or bool(copies)
            elif effects.operation.rule == "closes_writes" and (board := flight.write_boards[index]) != NO_SCOREBOARD:
                copies = _merged((self._raised(proof, board), each) for proof, each in copies.items())
            elif index in self._numbers:
                copy = 1 << self._numbers[index]
                copies = _merged([*copies.items(), (0, _Copies(copy, copy))])
            elif index in self._addresses and copies and is_final:
                self._read(start, index, _State(copies, has_arrived))
            if copies and effects.writes & self._bases:
                moved = union(self._using[register] for register in bits_of(effects.writes & self._bases))
                copies = {proof: _Copies(pending, holding & ~moved) for proof, (pending, holding) in copies.items()}
        return _State(copies, has_arrived or index in flow.leaves)

    def _raised(self, proof: int, board: int) -> int:
        """DEPBAR counts only the groups that raise the board which it names."""
        return (proof | (proof & _LEVELS << board) << 8 | 1 << board) & self._levels

    def _copies_to(self, load: int) -> int:
        """Those that have its very address, if neither has a guard."""
        address, same = self._addresses[load], 0
        for step in () if self._flow.effects[load].guard else (-1, 0, 1):
            if near := self._near.get((address.base, address.offset // _WIDEST + step)):
                same |= union(copies for each, copies in near.items() if each.overlaps(address))
        return same

    def _read(self, start: int, index: int, state: _State) -> None:
        certain = self._copies_to(index) & union(each.holding for each in state.copies.values())
        may_be_filled = state.has_arrived or self._has_other_stores
        if certain or not may_be_filled:
            first, last = bisect_left(self._places, start), bisect_left(self._places, index)
            is_in_block = certain & (1 << last) - (1 << first)
            suspects = certain or union(each.pending for each in state.copies.values())
            self._found[index] = may_be_filled and not is_in_block, self._places[suspects.bit_length() - 1]


def early_reads(flow: Flow) -> Iterator[Violation]:
    names = {each.mnemonic for each in flow.operations}
    if "LDGSTS" not in names or "ARRIVES" in names:  # that waits through a barrier in memory
        return
    found = _Pipeline(flow).early_reads()
    for (is_doubtful, copy), index in {each: index for index, each in sorted(found.items(), reverse=True)}.items():
        message = "{consumer} reads shared memory that {producer} may not have filled yet"
        hint = "close its group with an LDGDEPBAR that raises a scoreboard, and wait for that one with DEPBAR.LE"
        yield Violation("pending-copy", index, copy, message, hint, "warning" if is_doubtful else "")


def _overtaken(flow: Flow, copy: int) -> int | None:
    """A load of the copy's very target, shortly before it and with neither a wait nor padding between."""
    target, waits = _address(flow, copy), flow.codes[copy] >> 11 & ALL_BOARDS
    for index in reversed(range(max(copy - _CLOSELY, 0), copy)):
        effects, is_load = flow.effects[index], "shared_load" in flow.effects[index].operation.traits
        if index + 1 in flow.blocks or effects.writes & target.base or (is_load and not effects.runs):
            break
        if is_load:
            if waits >> (flow.codes[index] >> 5 & 7) & 1:  # and shared loads finish in order
                break
            if _address(flow, index).overlaps(target):
                return index
        waits |= flow.codes[index] >> 11 & ALL_BOARDS
    return None


def unpadded_copies(flow: Flow) -> Iterator[Violation]:
    for copy in _having("async_copy", flow):
        if (load := _overtaken(flow, copy)) is not None:
            message = "{consumer} may overwrite what {producer} has not read yet"
            hint = "wait for that load; or put three `@!PT LDS RZ, [RZ]` between them, as ptxas does"
            yield Violation("unpadded-copy", copy, load, message, hint)
