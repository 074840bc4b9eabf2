"""Which registers may hold different values in the lanes of a warp.

Values start to differ at the lane's number. While only moves, shifts, masks and sums have touched that, the bits
that differ are known, so `tid / 32` and `tid < 64` are the same in every lane.

In doubt a value is taken to be uniform: a block's rows are whole warps, what is added to a thread's number is a
multiple of 32, a load from one address gives one value, and a write under a uniform guard leaves nothing of what was
there. So this finds mistakes, and proves nothing about their absence. Do not optimise by it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from cubinery.analysis.flow import Flow
from cubinery.arch.forms import bits_of, union
from cubinery.arch.units import Operation
from cubinery.isa.effects import FILES, FIRST, STATEMENT, Effects
from cubinery.isa.memo import Memo
from cubinery.isa.operands import plain_sources, specials_of

_WORD = 0xFFFFFFFF
_OWN_TO_A_LANE = FILES["R"] | FILES["P"]
_LANE_NUMBERS = ("SR_LANEID", "SR_TID.X", "SR_TID")
_LANE_MASKS = ("SR_EQMASK", "SR_LTMASK", "SR_LEMASK", "SR_GEMASK", "SR_GTMASK")
_ACROSS_LANES = ("MATCH", "S2R", "SHFL")
_OF_LANES = frozenset(("differs_by_lane", "agrees_across_lanes"))
_IS_SPECIAL = Memo[Operation, bool](lambda each: each.mnemonic in _ACROSS_LANES or bool(each.traits & _OF_LANES))
_FOLLOWED = frozenset(("MOV", "IABS", "IADD3", "IADD", "VIADD", "IMAD", "LEA", "SHF", "LOP3", "ISETP"))
_MOST_TRACED = 500
_BEYOND_GENERAL = FILES["R"] + 1


class Varying(NamedTuple):
    registers: int
    # Some of those, each with its bits that differ. A predicate is here if it compares one with a number.
    bits: Mapping[int, int]

    def join(self, other: Varying) -> Varying:
        if self == other:
            return self
        if self.bits == other.bits:
            return Varying(self.registers | other.registers, self.bits)
        wholly = self.registers & ~union(self.bits) | other.registers & ~union(other.bits)
        known = (each for each in self.bits.keys() | other.bits.keys() if not each & wholly)
        bits = {each: self.bits.get(each, 0) | other.bits.get(each, 0) for each in known}
        return Varying(self.registers | other.registers, bits)

    def including(self, registers: int) -> Varying:
        return Varying(self.registers | registers & _OWN_TO_A_LANE, self.without(registers).bits)

    def without(self, registers: int) -> Varying:
        return Varying(self.registers & ~registers, {key: bits for key, bits in self.bits.items() if key & ~registers})


class LaneSource(NamedTuple):
    bits: int  # that differ between lanes
    number: int | None  # if it is an immediate or RZ


_VARYING = Memo[int, LaneSource](lambda bits: LaneSource(bits, None))


@lru_cache(1 << 14)
def _operands(effects: Effects, word: int) -> list[tuple[int, bool, LaneSource]]:
    """For each: its general register as a set, whether that has modifiers, and what it is if it does not vary."""
    found = []
    for register, has_modifiers, number in plain_sources(effects.layout, word):
        found.append(
            (
                0 if register is None else 1 << FIRST["R"] + register,
                has_modifiers,
                LaneSource(0, number if number is None else number & _WORD),
            )
        )
    return found


def sources_of(effects: Effects, word: int, registers: int, bits: Mapping[int, int]) -> list[LaneSource]:
    """Its operands that are read, but for predicates. The last two arguments are the parts of a `Varying`."""
    return [
        _VARYING[_WORD if has_modifiers else bits.get(register, _WORD)] if register & registers else fixed
        for register, has_modifiers, fixed in _operands(effects, word & STATEMENT)
    ]


def _sum(*terms: LaneSource) -> int:
    varying = [term.bits for term in terms if term.bits]
    if len(varying) != 1:
        return _WORD if varying else 0
    carries = any((term.number or 0) & varying[0] for term in terms)
    return _WORD if carries else varying[0]


def through_table(a: LaneSource, b: LaneSource, c: LaneSource, table: int) -> int:
    """A bit differs if two rows of the table that the operands can choose give different results."""
    operands, can_be = (c, b, a), [0, 0]
    for row in range(8):
        possible = _WORD
        for at, each in enumerate(operands):
            if each.number is not None:
                possible &= each.number if row >> at & 1 else ~each.number
        can_be[table >> row & 1] |= possible
    return (a.bits | b.bits | c.bits) & can_be[0] & can_be[1]


def _comparison(modifiers: tuple[str, ...], a: LaneSource, b: LaneSource) -> int:
    """No bits if the limit lies between two warps, and one if it parts the lanes of the first warp."""
    if b.number is None or a.bits == _WORD:
        return _WORD
    if {"EQ", "NE"} & set(modifiers):
        return _WORD if b.number & ~a.bits else 1
    limit = b.number + 1 if {"GT", "LE"} & set(modifiers) else b.number
    if limit % (1 << a.bits.bit_length()) == 0:
        return 0
    return 1 if limit <= a.bits else _WORD


def _bits_of_result(effects: Effects, sources: list[LaneSource]) -> int:
    modifiers = effects.operation.modifiers
    match effects.operation.mnemonic, sources:
        case "MOV" | "IABS", [a, *_]:
            return a.bits
        case "IADD3" | "IADD" | "VIADD", _:
            return _sum(*sources)
        case "IMAD", [a, b, c] if "HI" not in modifiers and not b.bits:
            factor = b.number or 0
            if a.bits and factor.bit_count() != 1:
                return _WORD
            return _sum(LaneSource(a.bits * factor & _WORD, None), c)
        case "LEA", [a, b, *_, LaneSource(number=int(count))]:
            shifted = a.bits >> 32 - count % 32 if "HI" in modifiers else a.bits << count % 32 & _WORD
            return _sum(LaneSource(shifted, None), b) if not any(each.bits for each in sources[2:]) else _WORD
        case "SHF", [low, LaneSource(number=int(count)), high] if count < 32 and _WORD not in (low.bits, high.bits):
            pair = high.bits << 32 | low.bits
            pair = pair << count if "L" in modifiers else pair >> count
            return (pair >> 32 if "HI" in modifiers else pair) & _WORD
        case "LOP3", [a, b, c, LaneSource(number=int(table))]:
            return through_table(a, b, c, table) if _WORD not in (a.bits, b.bits, c.bits) else _WORD
        case "ISETP", [a, b]:
            return _comparison(modifiers, a, b)
    return _WORD


def _bits_of_special(effects: Effects, sources: list[LaneSource]) -> int:
    mnemonic, modifiers = effects.operation.mnemonic, effects.operation.modifiers
    if mnemonic == "S2R":
        name = specials_of(effects.layout)[-1]
        return 31 if name in _LANE_NUMBERS else _WORD if name in _LANE_MASKS else 0
    if mnemonic == "SHFL":
        value, lane, bounds = sources
        is_broadcast = "IDX" in modifiers and not lane.bits and (bounds.number or 0) >> 8 == 0
        return _WORD if value.bits and not is_broadcast else 0
    if mnemonic == "MATCH":
        return _WORD if "ANY" in modifiers and sources[0].bits else 0
    return _WORD if "differs_by_lane" in effects.operation.traits else 0


def advance(flow: Flow, start: int, end: int, before: Varying) -> Varying:
    """Over some instructions in a row, for the lanes that run them together."""
    registers, bits, known = before.registers, dict(before.bits), union(before.bits)
    for index, effects in enumerate(flow.effects[start:end], start):
        if not (writes := effects.writes & _OWN_TO_A_LANE):
            continue
        reads, operation = effects.reads & registers, effects.operation
        if reads and effects.guard and abs(effects.guard) & registers:
            result = _WORD
        elif _IS_SPECIAL[operation]:
            result = _bits_of_special(effects, sources_of(effects, flow.words[index], registers, bits))
        elif not reads:
            result = 0
        elif reads & known == reads and reads < _BEYOND_GENERAL and operation.mnemonic in _FOLLOWED:
            result = _bits_of_result(effects, sources_of(effects, flow.words[index], registers, bits))
        else:
            result = _WORD
        if writes & known:
            for bit in bits_of(writes & known) if bits.pop(writes, None) is None else ():
                del bits[1 << bit]
            known &= ~writes
        registers = registers | writes if result else registers ^ registers & writes
        if result and result != _WORD and writes.bit_count() == 1:
            bits[writes] = result
            known |= writes
    return Varying(registers, bits)


def may_hold_lane_bits(flow: Flow, sources: Mapping[int, Sequence[int]], index: int, register: int) -> bool:
    """False if a register cannot be among `Varying.bits` before an instruction: no lane's number leads to it."""
    waiting, seen, effects = [(index, register)], set[tuple[int, int]](), flow.effects
    while waiting:
        at, wanted = waiting.pop()
        while at not in flow.blocks and not effects[at - 1].writes & wanted:
            at -= 1
        if (at, wanted) in seen:
            continue
        seen.add((at, wanted))
        if len(seen) > len(flow.blocks) + _MOST_TRACED:
            return True
        for last in [flow.blocks[each] - 1 for each in sources[at]] if at in flow.blocks else [at - 1]:
            own, mnemonic = effects[last], effects[last].operation.mnemonic
            if not own.writes & wanted:
                waiting.append((last, wanted))
            elif mnemonic == "S2R" and specials_of(own.layout)[-1] in _LANE_NUMBERS:
                return True
            elif mnemonic in _FOLLOWED:
                operands = _operands(own, flow.words[last] & STATEMENT)
                if mnemonic != "ISETP" or operands[-1][2].number is not None:
                    waiting += [(last, 1 << bit) for bit in bits_of(own.reads & FILES["R"])]
    return False
