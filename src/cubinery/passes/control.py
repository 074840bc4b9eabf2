"""Work out the control codes that a source leaves open, keeping the order of the instructions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from cubinery.analysis.distances import Distances, Pair
from cubinery.analysis.flow import Flow
from cubinery.analysis.in_flight import ALL_BOARDS
from cubinery.analysis.reuse import cache_hits, uses_cache
from cubinery.arch.forms import CONTROL_MASK, REUSE_MASK, STAY, union
from cubinery.arch.timing import DRAIN, RAW, SCOREBOARD_DELAY, timing
from cubinery.ir.body import NOP, Body
from cubinery.ir.instruction import Instr
from cubinery.isa.codec import codec
from cubinery.isa.control import NO_SCOREBOARD, Control
from cubinery.isa.effects import FILES
from cubinery.isa.reuse_flags import reuse_fault
from cubinery.passes.scoreboards import Scoreboards

LONGEST_STALL, LONGEST_STAY = 15, 11
_IDLE = 3  # with a stall this long, another warp may as well run
_THIRD_SLOT = 1 << 124


class _Assigned(NamedTuple):
    words: list[int]
    pauses: dict[int, list[int]]  # the NOPs that go after an instruction, where one stall count is not enough
    causes: dict[int, int]  # for each given control code that had to change: the instruction that needed it


def assign_control(body: Body, mends: bool = False) -> None:
    """Give each instruction a control code. If it `mends`, it also tightens given codes that do not suit each other."""
    instructions, flow = body.instructions, body.flow
    free = {at for at, each in enumerate(instructions) if not each.has_control_code}
    if not free and not mends:
        return
    if unknown := next((instructions[at] for at, each in enumerate(flow.effects) if each.layout is None), None):
        message = f"no control code can be worked out: the word on {body.locator.describe(unknown)} is unknown"
        raise body.error(
            instructions[min(free)] if free else None, message, "give every line of this function a control code"
        )
    words, pauses, causes = _assigned(body, free, mends)
    for index, cause in sorted(causes.items()):
        if index not in free and (changed := flow.words[index] ^ words[index]) and not instructions[index].is_added:
            what = (
                f"this control code to {Control.of(words[index])}"
                if changed & CONTROL_MASK
                else "this line to have no .reuse"
            )
            message = f"changed {what}, which {body.locator.describe(instructions[cause])} needs"
            body.warnings.append(body.locator.diagnostic(instructions[index], message, severity="note"))
    for instr, word in zip(instructions, words, strict=True):
        body.set_word(instr, instr.bare_word | word & (CONTROL_MASK | REUSE_MASK))
    lines = {instructions[at]: nops for at, nops in pauses.items()}
    body.insert_around(
        {}, {each: [Instr(nop, each.line, True, is_added=True) for nop in nops] for each, nops in lines.items()}
    )


def _assigned(body: Body, free: Collection[int], mends: bool) -> _Assigned:
    flow, is_kernel, yields = body.flow, body.convention.is_kernel, body.convention.yields
    drains = {
        at for at in free if body.instructions[at].drains or "sets_register_limit" in flow.effects[at].operation.traits
    }
    drains |= flow.leaves
    live = flow.reachable(root for root in flow.roots if not _is_closing(flow, root))
    idle = {at for at in free if at not in live}
    entries = {*flow.roots[is_kernel:], *(at + 1 for at in flow.leaves if flow.effects[at].operation.flow == "call")}
    waits = {at: ALL_BOARDS if at in entries and at not in idle else body.instructions[at].waits for at in free}
    proposals = {at: code for at in free if (code := body.instructions[at].proposal)}
    collectives = flow.places_of(lambda each: "bounds_collective" in each.traits)
    boards = Scoreboards(flow, waits, {*drains, *collectives}, mends, proposals)
    flight, causes = boards.flight, boards.causes
    stalls = _Stalls(flow, free, causes, mends)
    for index, code in proposals.items():
        stalls.counts[index] = max(stalls.counts[index], min(code.stall, LONGEST_STALL))
    for index in range(len(flow.words)):
        raised = union(1 << each[index] for each in (flight.read_boards, flight.write_boards)) & ~(1 << NO_SCOREBOARD)
        for place in flow.after(index) if raised else ():
            if place < len(flow.words) and (flight.waits[place] & raised or place in flight.counted):
                stalls.let_rise(index, place)
    stalls.separate(drains)
    for index in idle:
        stalls.counts[index] = DRAIN

    words, pauses, run = _with_reuse(flow, free, stalls.counts), {}, 0
    for index, stall in enumerate(stalls.counts):
        if index not in free and index not in causes:
            continue
        if stall == DRAIN and index not in stalls.raised:
            stall = 0
        elif stall > LONGEST_STALL:
            rest, stall = stall - LONGEST_STALL, LONGEST_STALL
            counts = [LONGEST_STALL] * (rest // LONGEST_STALL) + (
                [rest % LONGEST_STALL] if rest % LONGEST_STALL > 0 else []
            )
            pauses[index] = [NOP | Control(0, NO_SCOREBOARD, NO_SCOREBOARD, True, each).bits for each in counts]
        if not 0 < stall <= LONGEST_STAY:
            does_yield = True
            words[index] &= ~REUSE_MASK
        elif index not in free:
            does_yield = Control.of(words[index]).yields
        elif _needs_yield(flow, index):
            does_yield, words[index] = True, flow.words[index]
        else:
            is_due = (
                stall >= _IDLE and not flow.effects[index].operation.is_fence
                if yields is None
                else 0 < yields <= run + 1
            )
            does_yield = is_due and not (flow.words if yields else words)[index] & REUSE_MASK
            words[index] &= ~(REUSE_MASK if does_yield else 0)
        run = 0 if does_yield else run + 1
        code = Control(flight.waits[index], flight.read_boards[index], flight.write_boards[index], does_yield, stall)
        words[index] = words[index] & ~CONTROL_MASK | code.bits
    _drop_stale_reuse(flow.with_code(words, flow.effects), words, range(len(words)) if mends else free, causes)
    return _Assigned(words, pauses, causes)


def _needs_yield(flow: Flow, index: int) -> bool:
    """Whether its written flags are a number, which most instructions can have only if they yield."""
    word, effects = flow.words[index], flow.effects[index]
    if not word & REUSE_MASK or not effects.layout:
        return False
    staying, yielding = (reuse_fault(each, effects.layout, effects.operation) for each in (word | STAY, word & ~STAY))
    return bool(staying and not yielding)


def _is_closing(flow: Flow, index: int) -> bool:
    """Whether unreached code is the branch to itself that ends a function, or the NOPs after that."""
    end = flow.blocks[index]
    is_padding = end == len(flow.words) and all(each.operation.mnemonic == "NOP" for each in flow.effects[index:end])
    return index > 0 and (is_padding or flow.after(index) == (index,))


class _Stalls:
    def __init__(self, flow: Flow, free: Collection[int], causes: dict[int, int], mends: bool) -> None:
        self.flow, self.free, self.causes, self.mends = flow, free, causes, mends
        self.counts = flow.stalls()
        self.raised: set[int] = set()
        rules = timing(flow.target)
        usual = {at: rules.stalls((it := flow.effects[at]).operation, bool(it.reads & FILES["R"])) for at in free}
        for index, (_, after) in usual.items():
            self.counts[index] = after if flow.effects[index].runs else 1
        for index, (before, _) in usual.items():
            if before > 1 and index - 1 in free:
                self.counts[index - 1] = max(self.counts[index - 1], before)

    def require(self, path: Sequence[int], cycles: int, second: int) -> None:
        """Lengthen a path as late as can be, so that the extra cycles also serve what is issued after its start."""
        lacking = cycles - sum(self.counts[at] for at in path)
        cause = second if second in self.free else path[0]
        if (
            cause not in self.free and not self.mends
        ):  # between two given codes, only what lies between them is ours to set
            path = [at for at in path if at in self.free]
        if lacking <= 0 or not path:
            return
        for index in sorted(path, key=lambda at: at in self.free)[::-1]:
            if (more := min(lacking, LONGEST_STALL - self.counts[index])) > 0:
                self._raise(index, more, cause)
                lacking -= more
        if lacking:  # NOPs follow it, so it must not be a branch
            self._raise(next(at for at in reversed(path) if at not in self.flow.jumps or at == path[0]), lacking, cause)

    def let_rise(self, index: int, waiter: int) -> None:
        """A scoreboard must have risen before it is waited for, also between given codes that have had to change."""
        cause = next(
            (self.causes.get(at, at) for at in (waiter, index) if at in self.free or at in self.causes or self.mends),
            None,
        )
        if cause is not None and self.counts[index] < SCOREBOARD_DELAY:
            self._raise(index, SCOREBOARD_DELAY - self.counts[index], cause)

    def _raise(self, index: int, cycles: int, cause: int) -> None:
        self.counts[index] += cycles
        self.raised.add(index)
        if index not in self.free:
            self.causes.setdefault(index, cause)

    def separate(self, drains: Collection[int]) -> None:
        """Part every two instructions by the distance that they need. A drain needs all earlier results."""
        flow = self.flow
        if drains:
            effects, everything = list(flow.effects), union(FILES.values())
            for index in drains:
                inputs = (
                    *effects[index].inputs,
                    *((registers, f"{file}:branch:drain") for file, registers in FILES.items()),
                )
                effects[index] = replace(effects[index], reads=everything, touched=everything, inputs=inputs, guard=0)
            flow = flow.with_code(flow.words, effects)
        distances = Distances(flow)
        wanted: dict[object, tuple[int, Pair]] = {}
        for first in range(len(flow.words)):
            for pair, latency in distances.too_close(self.counts, first):
                is_drain = pair.kind == RAW and pair.second_port.endswith(":drain")
                key = pair.second, pair.first, pair.detours
                cycles = latency.safe - (self.counts[pair.second] if is_drain else 0)
                if key not in wanted or wanted[key][0] < cycles:
                    wanted[key] = cycles, pair
        paths = sorted(
            ((path := pair.path())[-1], len(path), cycles, path, pair.second) for cycles, pair in wanted.values()
        )
        for _, _, cycles, path, second in paths:
            self.require(path, cycles, second)


def _with_reuse(flow: Flow, free: Collection[int], stalls: Sequence[int]) -> list[int]:
    """Flag each operand that the next arithmetic instruction reads in the same slot."""
    words, effects, layout = list(flow.words), flow.effects, codec(flow.target).decoder.layout
    for index in free:
        own = effects[index]
        if not uses_cache(own) or own.guard or own.operation.unit.variable or stalls[index] >= LONGEST_STAY:
            continue
        written, following = own.writes, index + 1
        if following < len(words) and effects[following].operation.unit.pipe == "memory" and stalls[following] < _IDLE:
            if following in flow.blocks or effects[following].operation.is_fence:
                continue
            written, following = written | effects[following].writes, following + 1
        if following >= len(words) or following in flow.blocks:
            continue
        other, is_mma = effects[following], own.operation.unit.pipe == "tensor"
        if (
            not uses_cache(other)
            or other.guard
            or other.operation.unit.variable
            or is_mma != (other.operation.unit.pipe == "tensor")
        ):
            continue
        for slot in own.slots:
            flag, registers = slot
            if slot in other.slots and not registers & written and not (is_mma and flag == _THIRD_SLOT):
                words[index] |= flag if layout(words[index] | flag) is not None else 0
    return words


def _drop_stale_reuse(flow: Flow, words: list[int], free: Collection[int], causes: dict[int, int]) -> None:
    for index, registers, setter, writer in list(cache_hits(flow)):
        if writer >= 0 and (cause := next((at for at in (writer, index, setter) if at in free), None)) is not None:
            words[setter] &= ~union(flag for flag, held in flow.effects[setter].slots if held & registers)
            causes.setdefault(setter, cause)
