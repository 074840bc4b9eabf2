"""Checks of the code by itself that have nothing to do with time."""

from __future__ import annotations

from collections.abc import Iterator
from operator import or_

from cubinery.analysis.flow import Flow, solve
from cubinery.analysis.reuse import bank_conflicts
from cubinery.analysis.uniformity import sources_of, through_table
from cubinery.arch.forms import bits_of, union
from cubinery.checks.faults import Violation, spelled
from cubinery.isa.effects import FILES, FIRST

_MOVE_FLAGS = ("R2P", "STL")  # as moves do
_LOOKAHEAD = 32
_WORD, _ALL_REGISTERS = 0xFFFFFFFF, union(FILES.values())
_SYSTEMS_UNIFORM = 0xF << FIRST["UR"]  # a target's prologue reads these


def unknown_words(flow: Flow) -> Iterator[Violation]:
    for index in flow.places_of(lambda each: each.name == "?")[:1]:
        yield Violation(
            "unknown-instruction", index, None, "no table knows this word", "hazards around it go unnoticed"
        )


def _may_reach_end(flow: Flow) -> bool:
    """Compiled code does not: only padding follows its last branch."""
    last = max(flow.jumps, default=-1)
    return last < 0 or any(place > last for places in flow.jumps.values() for place in places)


def open_end(flow: Flow) -> Iterator[Violation]:
    count = len(flow.words)
    if (
        count
        and _may_reach_end(flow)
        and count in (reached := flow.reachable([0]))
        and all(each.layout for each in flow.effects)
    ):
        last = max((at for at in reached if at < count and flow.effects[at].operation.mnemonic != "NOP"), default=0)
        yield Violation("runs-off-end", last, None, "the code can run on past its last instruction", "end it with EXIT")


def _bits_used(flow: Flow, index: int, register: int) -> int:
    """The bits of a register that can reach an instruction's result."""
    effects = flow.effects[index]
    if effects.operation.mnemonic != "LOP3":
        return _WORD
    a, b, c, table = sources_of(effects, flow.words[index], register, {})
    return _WORD if table.number is None else through_table(a, b, c, table.number)


def _is_dead_move(flow: Flow, index: int) -> bool:
    """ptxas may copy both halves of a pair of which it has set one, and then overwrite the other."""
    move = flow.effects[index]
    following = flow.effects[index + 1 : index + _LOOKAHEAD] if "move" in move.operation.traits else ()
    use = next((each for each in following if each.touched & move.writes or each.operation.flow), None)
    return use is not None and not use.guard and use.writes & ~use.reads & move.writes == move.writes


def _flag_updates(flow: Flow) -> dict[int, int]:
    """The instructions that set or clear one bit of a register and keep the rest, each with that bit.

    ptxas spills predicates that way, into a register that it never clears.
    """
    in_place = (
        (at, _WORD & ~_bits_used(flow, at, each.writes))
        for at in flow.places_of(lambda each: each.mnemonic == "LOP3")
        if (each := flow.effects[at]).writes and each.reads & ~abs(each.guard) == each.writes
    )
    return {at: bits for at, bits in in_place if bits.bit_count() == 1}


def uninitialised(flow: Flow) -> Iterator[Violation]:
    """Registers that a kernel reads, although no way there has written them."""
    updates, flags = _flag_updates(flow), dict[int, int]()
    writes = [each.writes if each.layout else -1 for each in flow.effects]
    for index, bits in updates.items():
        flags[writes[index]] = flags.get(writes[index], 0) | bits
        writes[index] = 0

    of_blocks = {
        start: -1 if end - 1 in flow.leaves else union(writes[start:end]) for start, end in flow.blocks.items()
    }

    def transfer(start: int, written: int) -> int:
        return written | of_blocks[start]

    def is_harmless(index: int, register: int) -> bool:
        if register not in flags:
            return _is_dead_move(flow, index)
        operation = flow.effects[index].operation
        is_flag_move = "move" in operation.traits or operation.mnemonic in _MOVE_FLAGS
        return index in updates or is_flag_move or not _bits_used(flow, index, register) & ~flags[register]

    reported, given = 0, _SYSTEMS_UNIFORM if flow.target.abi.prologue else 0
    for start, written in sorted(solve(flow.successors, {0: given} if flow.words else {}, transfer, or_).items()):
        unwritten = _ALL_REGISTERS & ~written
        for index in range(start, flow.blocks[start]):
            effects = flow.effects[index]
            if (
                (unset := effects.reads & unwritten)
                and (unset := unset & ~reported)
                and "reads_in_part" not in effects.operation.traits
            ):
                unset = union(1 << bit for bit in bits_of(unset) if not is_harmless(index, 1 << bit))
                reported |= unset
                if unset:
                    message = f"{{consumer}} reads {spelled(unset)}, which nothing has written"
                    yield Violation("uninitialised", index, None, message, "set it first")
            if fresh := writes[index] & unwritten:
                unwritten ^= fresh


def banks(flow: Flow) -> Iterator[Violation]:
    for index, registers in bank_conflicts(flow):
        message = f"{{consumer}} reads {spelled(registers)} from one bank, which costs a cycle"
        yield Violation("bank-conflict", index, None, message, "mix odd and even registers, or reuse one")
