"""Run-time checks of control codes, on the path that a warp really takes and for the threads that take it.

Stall counts: a warp's clock is their sum, which is the least time that can have passed. Each instruction is compared
with those issued just before it. The answer depends only on the path, so it is remembered for the last one.

Scoreboards: the events and proofs are those of `analysis.in_flight`, with a mask of threads for each event.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from cubinery.analysis.in_flight import tested_by
from cubinery.arch import timing
from cubinery.arch.target import Target
from cubinery.arch.units import SPACES, Operation, units
from cubinery.diagnostics import Error
from cubinery.emulator import clocks
from cubinery.emulator.state import INSTRUCTION, MOST_EVENTS, MOST_PORTS, RECENT, USE, Agent, Status, fail
from cubinery.isa.control import NO_SCOREBOARD, Control
from cubinery.isa.effects import FILES, FIRST, Effects
from cubinery.isa.waits import GROUPS, closes_group
from cubinery.native.code import NativeCode, Pointer, Routine, shape_of
from cubinery.native.values import U8, U32, U64, Traced, where

KINDS = (timing.RAW, timing.WAR, timing.WAW, timing.WAW_AFTER_GUARD, timing.WAW_UNDER_GUARD, timing.GAP)
_RAW, _WAR, _WAW, _WAW_AFTER_GUARD, _WAW_UNDER_GUARD, _GAP = range(len(KINDS))
_PREDICATES = 448  # where they start in a packed set, in the upper end of the room for uniform registers
_WORD = (1 << 64) - 1
_LEVELS = 0x0101010101010101  # of board 0 in a proof. There are 8, and the last stands for all that are higher.
_COPIES = 255  # the queue of the groups of LDGSTS
_CLOSES = {"closes_writes": Agent.COPIES, "closes_reads": Agent.BULK}
_BLOCKING, _ANY_BARRIER = 1, 2
_DRAINS = {"waits": _ANY_BARRIER, "blocks": _ANY_BARRIER | _BLOCKING}


def packed(registers: int) -> int:
    """A set of `isa.effects`, in 512 bits."""
    return registers & (1 << _PREDICATES) - 1 | registers >> FIRST["P"] << _PREDICATES


def unpacked_bit(bit: int) -> int:
    return bit if bit < _PREDICATES else bit - _PREDICATES + FIRST["P"]


@lru_cache(1 << 12)
def register_set(registers: int) -> tuple[int, ...]:
    bits = packed(registers)
    return tuple(bits >> low & _WORD for low in range(0, 512, 64))


def beyond(limit: int) -> tuple[int, ...]:
    """The registers from that one on, as a REGISTER_SET."""
    return register_set(FILES["R"] >> limit << limit)


def _counted(effects: Effects, word: int) -> int:
    """A count of more than 7 is taken as 7, which lets through a wait that is too weak rather than stop a good one."""
    bits = tested_by(effects, word)
    while bits > _WORD:
        bits = bits & _WORD | bits >> 64 << 56
    return bits


def _moment(port: str) -> str:
    """Every unit reads its guard at the same time."""
    return "guard" if port.endswith(":guard") else port


class Rules:
    """What the checks need to know of one program's instructions."""

    def __init__(self, machine: Target) -> None:
        self._target, self._timing = machine, timing.timing(machine)
        self._ports: dict[str, int] = {}
        self._queues, self._units, self._fences = {"": 0}, list(units(machine)), {"": 0}
        self._gaps = {unit: self._timing.longest_proven_gap(unit) for unit in self._units}
        self.latencies = np.zeros((len(KINDS), MOST_PORTS, MOST_PORTS), np.uint8)
        self._reaches: dict[str, int] = {}
        for (_, _, second), figure in self._timing.figures.items():
            self._reaches[_moment(second)] = max(self._reaches.get(_moment(second), 0), figure.needed)

    def _port(self, name: str) -> int:
        if name not in self._ports:
            if len(self._ports) == MOST_PORTS:
                raise Error("the cubin has more kinds of operand than the emulator can tell apart")
            self._ports[name] = len(self._ports)
            for other in self._ports:
                if other.partition(":")[0] == name.partition(":")[0]:  # only ports of one register file can meet
                    self._fill(name, other)
                    self._fill(other, name)
        return self._ports[name]

    def _fill(self, first: str, second: str) -> None:
        for number, kind in enumerate(KINDS[:_GAP]):
            if (kind, first, second) in self._timing.figures or _moment(second) == "guard":
                needed = self._timing.latency(kind, first, second).needed
                self.latencies[number, self._ports[first], self._ports[second]] = needed

    def _fence(self, operation: Operation) -> int:
        """Its row among the gaps, which has a column for each unit. Row 0 is for those that need none."""
        gaps = self._timing.gaps(operation) if operation.is_fence else {}
        if not any(each.needed for each in gaps.values()):
            return 0
        row = self._fences.setdefault(operation.name, len(self._fences))
        for column, unit in enumerate(self._units):
            self.latencies[_GAP, row, column] = gaps.get(unit, gaps[timing.ANY_UNIT]).needed
        return row

    def uses(self, effects: Effects) -> list[tuple[int, int, int, bool, bool]]:
        """Rows of USE."""
        return [
            (bits, index, self._port(port), writes, port.endswith(":guard"))
            for writes, side in ((False, effects.inputs), (True, effects.outputs))
            for registers, port in side
            for index, bits in enumerate(register_set(registers))
            if bits
        ]

    def facts(self, effects: Effects, word: int) -> dict[str, Any]:
        """Fields of INSTRUCTION."""
        control, operation = Control.of(word), effects.operation
        unit = operation.unit
        on_write, on_read = (0 if board == NO_SCOREBOARD else 1 << board for board in (control.write, control.read))
        if (accumulates := unit.name == "warpgroup_mma") and closes_group(effects):
            on_write = 1 << GROUPS
        is_variable = unit.variable and unit.name not in self._target.cautious_units and effects.runs
        counted = _counted(effects, word) if effects.layout else 0
        is_global = (operation.loads | operation.stores) & SPACES["global"]
        ports = (port for _, port in effects.inputs + effects.outputs)
        return {
            "touched": register_set(effects.touched),
            "writes": register_set(effects.writes),
            "reads": register_set(effects.reads),
            "late_reads": register_set(effects.late_reads),
            "stall": control.stall or timing.DRAIN,
            "waits": control.wait_mask,
            "reach": max([self._gaps[unit.name], *(self._reaches.get(_moment(port), 0) for port in ports)]),
            "fence": self._fence(operation),
            "unit": self._units.index(unit.name),
            "is_tracked": is_variable or counted != 0,
            "counted": counted,
            "is_guarded": effects.guard != 0,
            "is_variable": is_variable,
            "on_write": on_write,
            "on_read": on_read | on_write,
            "result_queue": self._queues.setdefault(unit.results, len(self._queues)) if is_variable else 0,
            "operand_queue": self._queues.setdefault(unit.operands, len(self._queues)) if is_variable else 0,
            "drains": _DRAINS.get(operation.barrier, 0),
            "drained_by": (_BLOCKING if is_global else _ANY_BARRIER) if unit.operands == "memory" else 0,
            "closes": _CLOSES.get(operation.rule, 0),
            "accumulates": accumulates,
            "has_early_predicate": "early_predicate" in operation.traits,
        }


def _each_use(code: NativeCode, instruction: Pointer) -> Iterator[Pointer]:
    uses = instruction.uses.follow(USE)
    return (uses[index] for index in code.count(instruction.use_count.get()))


@Routine
def _check_stalls(
    code: NativeCode, worker: Pointer, warp: Pointer, second: Pointer, lanes: Traced, path: Traced
) -> None:
    instructions = worker.instructions.follow(INSTRUCTION)
    latencies = worker.latencies.follow(shape_of(U8, len(KINDS), MOST_PORTS, MOST_PORTS))
    exposed = code.variable(second.touched.get())  # those that nothing in between has overwritten
    verdict, issued, age = code.variable(path), warp.issued.get(), code.variable(1)
    with code.loop() as leave_if:
        leave_if(age.get() > issued.min(RECENT))
        issue = warp.recent[issued - age.get() & RECENT - 1]
        distance = warp.clock.get() - issue.time.get()
        leave_if(distance >= second.reach.get().to(U64))
        first = instructions[issue.pc.get()]
        gap = latencies[_GAP][first.fence.get()][second.unit.get()].get().to(U64)
        with code.when(distance < gap):
            verdict.set(0)
            with code.when((threads := issue.lanes.get() & lanes) != 0):
                facts = {"had": distance, "needed": gap, "other": issue.pc.get(), "lane": threads.trailing_zeros()}
                fail(code, worker, Status.SHORT_STALL, register=0, kind=_GAP, **facts)
        common = first.writes.get() & second.touched.get() | first.touched.get() & second.writes.get()
        with code.when((common & exposed.get()).any()):
            overwrite = where(second.is_guarded.get() != 0, _WAW_UNDER_GUARD, _WAW)
            overwrite = where(first.is_guarded.get() != 0, _WAW_AFTER_GUARD, overwrite)
            for one in _each_use(code, first):
                for other in _each_use(code, second):
                    word, wrote, writes = one.word.get(), one.writes.get() != 0, other.writes.get() != 0
                    both = one.registers.get() & other.registers.get() & exposed[word].get()
                    kind = where(wrote, where(writes, overwrite, _RAW), _WAR)
                    # A result cannot land before its own operand was read.
                    both = where(wrote & writes, both & ~second.reads[word].get(), both)
                    needed = latencies[kind][one.port.get()][other.port.get()].get().to(U64)
                    with code.when((word == other.word.get()) & (both != 0) & (wrote | writes) & (distance < needed)):
                        verdict.set(0)  # with other threads, it may be a hazard
                        threads = issue.lanes.get() & where(other.is_guard.get() != 0, warp.active.get(), lanes)
                        with code.when(threads != 0):
                            register = word.to(U64) * 64 + both.trailing_zeros()
                            facts = {"register": register, "kind": kind, "had": distance, "needed": needed}
                            lane = threads.trailing_zeros()
                            fail(code, worker, Status.SHORT_STALL, lane=lane, other=issue.pc.get(), **facts)
            with code.when((first.is_guarded.get() == 0) | (issue.lanes.get() & lanes != 0)):
                exposed.set(exposed.get() & ~first.writes.get())
        age.add(1)
    second.cleared.set(verdict.get())
    worker.stretch.set(where(verdict.get() == 0, 0, worker.stretch.get()))


def copy_event(source: Pointer, target: Pointer) -> None:
    shape = shape_of(U64, 16)
    target.offset_by(0, shape).set(source.offset_by(0, shape).get())


@Routine
def _end_events(code: NativeCode, worker: Pointer, warp: Pointer, proof: Traced, drains: Traced, delay: Traced) -> None:
    """End the events that a wait proves to be over, if they are `delay` cycles old; and those that a barrier drains."""
    written, read = code.variable(warp.forbidden.get()), code.variable(code.constant(0, U64, 8))
    kept = code.variable(0)
    for index in code.count(warp.event_count.get()):
        event = warp.events[index]
        is_raised = warp.clock.get() - event.time.get() >= delay.to(U64)
        is_over = (event.proof.get() & proof != 0) & is_raised | (event.drained_by.get().to(U32) & drains != 0)
        registers, writes = event.registers.get(), event.writes.get() != 0
        with code.when(is_over & (event.closes.get() != 0)):
            finished = clocks.entry(worker, warp, event.closes.get().to(U32))
            finished.set(finished.get().max(event.lanes.get()))
            worker.stretch.set(0)
        with code.when(~is_over):
            written.set(written.get() | where(writes, registers, 0))
            read.set(read.get() | where(writes, 0, registers))
            copy_event(event, warp.events[kept.get()])
            kept.add(1)
    warp.event_count.set(kept.get())
    warp.being_written.set(written.get())
    warp.being_read.set(read.get())


@Routine
def _check_events(code: NativeCode, worker: Pointer, warp: Pointer, own: Pointer, lanes: Traced) -> None:
    with code.when((own.touched.get() & warp.forbidden.get()).any() & (lanes != 0)):
        fail(code, worker, Status.BEYOND_LIMIT, lane=lanes.trailing_zeros())
    for index in code.count(warp.event_count.get()):
        event = warp.events[index]
        writes, queue = event.writes.get() != 0, event.queue.get()
        is_behind = (queue != 0) & (queue == where(writes, own.result_queue.get(), own.operand_queue.get()))
        with code.when((event.registers.get() & own.touched.get()).any()):
            for use in _each_use(code, own):
                word, overwrites = use.word.get(), use.writes.get() != 0
                both = event.registers[word].get() & use.registers.get()
                both = where(is_behind & (own.accumulates.get() != 0), both & ~own.writes[word].get(), both)
                threads = event.lanes.get() & where(use.is_guard.get() != 0, warp.active.get(), lanes)
                with code.when((both != 0) & (threads != 0) & where(overwrites, ~is_behind, writes)):
                    facts = {"register": word.to(U64) * 64 + both.trailing_zeros(), "other": event.pc.get()}
                    kind = where(writes, where(overwrites, _WAW, _RAW), _WAR)
                    fail(code, worker, Status.MISSING_WAIT, lane=threads.trailing_zeros(), kind=kind, **facts)


@Routine
def _add_event(code: NativeCode, warp: Pointer, new: Pointer) -> None:
    """One that repeats an event replaces it. If there are too many even so, the oldest is forgotten."""
    count = warp.event_count.get()
    for index in code.count(count):
        old = warp.events[index]
        with code.when((old.pc.get() == new.pc.get()) & (old.closes.get() == 0)):
            is_same = (old.writes.get() == new.writes.get()) & ~(old.registers.get() ^ new.registers.get()).any()
            with code.when(is_same):
                new.lanes.set(new.lanes.get() | old.lanes.get())
                copy_event(new, old)
                code.give()
    with code.when(count == MOST_EVENTS - 1, rarely=True):
        for index in code.count(MOST_EVENTS - 1):
            copy_event(warp.events[index + 1], warp.events[index])
        code.give()
    warp.event_count.set(count + 1)


def _raise(code: NativeCode, warp: Pointer, **facts: Traced | int) -> None:
    event = warp.events[warp.event_count.get()]
    for name, fact in ({"pc": warp.pc.get(), "time": warp.clock.get(), "drained_by": 0, "closes": 0} | facts).items():
        getattr(event, name).set(fact)
    _add_event(code, warp, event)


@Routine
def _track(code: NativeCode, worker: Pointer, warp: Pointer, own: Pointer, lanes: Traced) -> None:
    counted, drains = own.counted.get(), own.drains.get().to(U32)
    with code.when(((counted != 0) | (drains != 0)) & (lanes != 0)):
        _end_events(
            code, worker, warp, counted, drains, code.constant(0)
        )  # ptxas puts a DEPBAR a cycle after LDGDEPBAR
    with code.when(own.is_variable.get() == 0):
        code.give()
    on_write, on_read = own.on_write.get().to(U64), own.on_read.get().to(U64)
    is_drained = (own.stall.get() == timing.DRAIN) & (own.accumulates.get() == 0)  # `nvcc -G` has no scoreboards
    closes = own.closes.get().to(U32)
    of_copies = closes == Agent.COPIES
    results, operands = where(of_copies, _COPIES, own.result_queue.get()), own.operand_queue.get()
    for index in code.count(where(on_read != 0, warp.event_count.get(), 0)):
        event = warp.events[index]
        writes, queue, proof = event.writes.get() != 0, event.queue.get(), event.proof.get()
        raised = where((queue != 0) & (queue == where(writes, results, operands)), where(writes, on_write, on_read), 0)
        event.proof.set(proof | (proof & raised * _LEVELS) << 8 | raised)
    with code.when(closes != 0):
        warp.groups[closes].add(1)
        group, finished = warp.groups[closes].get(), clocks.entry(worker, warp, closes)
        finished.set(where(is_drained, group, finished.get()))
        queue, proof = where(of_copies, results, operands), where(of_copies, on_write, on_read)
        _raise(code, warp, registers=0, lanes=group, writes=of_copies, queue=queue, proof=proof, closes=closes)
    with code.when((lanes == 0) | is_drained):
        code.give()
    written, read = own.writes.get(), own.late_reads.get()
    warp.being_written.set(warp.being_written.get() | written)
    warp.being_read.set(warp.being_read.get() | read)
    # ATOM's predicate is known from the address alone.
    early = where(own.has_early_predicate.get() != 0, written & code.vector([0] * 7 + [_WORD], U64), 0)
    with code.when(early.any()):
        _raise(code, warp, registers=early, lanes=lanes, writes=1, queue=0, proof=on_read)
    with code.when((written ^ early).any()):
        _raise(code, warp, registers=written ^ early, lanes=lanes, writes=1, queue=results, proof=on_write)
    with code.when(read.any()):
        drained_by = own.drained_by.get()
        _raise(code, warp, registers=read, lanes=lanes, writes=0, queue=operands, proof=on_read, drained_by=drained_by)


def check(code: NativeCode, worker: Pointer, warp: Pointer, own: Pointer, lanes: Traced) -> None:
    """Check the instruction at `warp.pc` and account for it; or return from the function with the fault."""

    def stop_on(status: Traced) -> None:
        with code.when(status != 0, rarely=True):
            code.give(status)

    now = warp.clock.get()
    path = where(now - warp.jumped_at.get() >= own.reach.get().to(U64), 1, warp.path.get() << 1 | 1 << 63)
    with code.when(own.cleared.get() != path, rarely=True):
        stop_on(_check_stalls(code, worker, warp, own, lanes, path))
    waits = own.waits.get()
    with code.when(waits != 0, rarely=True):
        _end_events(code, worker, warp, waits.to(U64), code.constant(0), code.constant(timing.SCOREBOARD_DELAY))
    in_the_way = own.touched.get() & warp.being_written.get() | own.writes.get() & warp.being_read.get()
    with code.when(in_the_way.any(), rarely=True):
        stop_on(_check_events(code, worker, warp, own, lanes))
    with code.when(own.is_tracked.get() != 0, rarely=True):
        _track(code, worker, warp, own, lanes)
    note_issue(warp, lanes)


def note_issue(warp: Pointer, lanes: Traced) -> None:
    issued = warp.issued.get()
    issue = warp.recent[issued & RECENT - 1]
    issue.time.set(warp.clock.get())
    issue.pc.set(warp.pc.get())
    issue.lanes.set(lanes)
    warp.issued.set(issued + 1)


def note_jump(warp: Pointer, origin: Traced) -> None:
    """The warp has gone from `origin` to `warp.pc`."""
    digest = (origin * 0x9E3779B1 ^ warp.pc.get() * 0x85EBCA6B) >> 12
    warp.path.set((warp.path.get() << 20 | digest.to(U64)) & (1 << 60) - 1)
    warp.jumped_at.set(warp.clock.get())
