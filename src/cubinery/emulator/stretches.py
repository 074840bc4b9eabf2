"""Straight code whose hazards are proved once.

A stretch has no guard, and nothing that can leave it but a fault. So its checks see no data: they depend only on the
path to it, the active threads, and the events in flight. A worker remembers these for each stretch that has passed,
with the events that it left. When they come again, it only calls the handlers.
"""

from __future__ import annotations

from collections.abc import Container

from cubinery.arch.timing import SCOREBOARD_DELAY
from cubinery.emulator import hazards
from cubinery.emulator.state import INSTRUCTION, STRETCH, STRETCH_BITS, STRETCH_EVENTS, Status
from cubinery.native.code import NativeCode, Pointer, Routine
from cubinery.native.values import U64, Traced, where

_SHORTEST, _LONGEST = 12, 255
_COMPARED = ("proof", "pc", "writes", "queue", "drained_by", "closes")


def spans(pcs: range, straight: Container[int]) -> list[int]:
    """The length of the stretch that starts at each pc, or 0."""
    lengths = [0]
    for pc in reversed(pcs):
        lengths.append(lengths[-1] % _LONGEST + 1 if pc in straight else 0)
    return [length * (length >= _SHORTEST) for length in lengths[:0:-1]]


def _relative(warp: Pointer, event: Pointer) -> tuple[Traced, Traced]:
    """Its age for its time, and the groups since for the number of its own. Applied twice, it gives them back."""
    return warp.clock.get() - event.time.get(), warp.groups[event.closes.get()].get() - event.lanes.get()


def _copy_events(code: NativeCode, warp: Pointer, source: Pointer, target: Pointer, count: Traced) -> None:
    for index in code.count(count):
        time, lanes = _relative(warp, source[index])
        hazards.copy_event(source[index], target[index])
        target[index].time.set(time)
        target[index].lanes.set(lanes)


def _circumstances(warp: Pointer) -> dict[str, Traced]:
    return {name: getattr(warp, name).get() for name in ("forbidden", "path", "pc", "active", "event_count")}


def _memo(worker: Pointer, warp: Pointer) -> Pointer:
    return worker.stretches[(warp.path.get() + warp.pc.get().to(U64)) * 0x9E3779B97F4A7C15 >> 64 - STRETCH_BITS]


@Routine
def is_new(code: NativeCode, worker: Pointer, warp: Pointer) -> None:
    """Whether the stretch at `warp.pc` has yet to pass in these circumstances."""
    memo = _memo(worker, warp)
    differs = memo.has_passed.get() == 0
    for name, fact in _circumstances(warp).items():
        differs = differs | (getattr(memo, name).get() != fact).any()
    for index in code.count(where(differs, 0, warp.event_count.get())):
        old, new = memo.before[index], warp.events[index]
        age, lanes = _relative(warp, new)
        changed = (old.registers.get() != new.registers.get()).any() | (old.lanes.get() != lanes)
        for name in _COMPARED:
            changed = changed | (getattr(old, name).get() != getattr(new, name).get())
        with code.when(changed | (old.time.get().min(SCOREBOARD_DELAY) != age.min(SCOREBOARD_DELAY))):
            code.give(1)
    code.give(differs)


@Routine
def note_start(code: NativeCode, worker: Pointer, warp: Pointer) -> None:
    memo, count = _memo(worker, warp), warp.event_count.get()
    worker.stretch.set(where(count <= STRETCH_EVENTS, memo.location(), 0))
    with code.when(count <= STRETCH_EVENTS):
        memo.has_passed.set(0)
        for name, fact in _circumstances(warp).items():
            getattr(memo, name).set(fact)
        _copy_events(code, warp, warp.events, memo.before, count)


@Routine
def note_end(code: NativeCode, worker: Pointer, warp: Pointer) -> None:
    count = warp.event_count.get()
    with code.when((worker.stretch.get() != 0) & (count <= STRETCH_EVENTS)):
        memo = worker.stretch.follow(STRETCH)
        worker.stretch.set(0)
        memo.has_passed.set(1)
        memo.events_left.set(count)
        memo.being_written.set(warp.being_written.get())
        memo.being_read.set(warp.being_read.get())
        _copy_events(code, warp, warp.events, memo.after, count)


@Routine
def run(code: NativeCode, worker: Pointer, warp: Pointer, span: Traced) -> None:
    """One that is not new. It leaves `warp.pc` after the last instruction that it began."""
    memo, start, lanes = _memo(worker, warp), warp.pc.get(), warp.active.get()
    instructions = worker.instructions.follow(INSTRUCTION)[start]
    for index in code.count(span):
        instruction = instructions[index]
        hazards.note_issue(warp, lanes)
        warp.clock.add(instruction.stall.get())
        warp.pc.set(start + index + 1)
        status = code.call(instruction.handler.get(), worker, warp, instruction, lanes)
        with code.when(status != Status.NEXT, rarely=True):
            code.give(status)
    with code.when(worker.checks_hazards.get() != 0):
        warp.event_count.set(memo.events_left.get())
        warp.being_written.set(memo.being_written.get())
        warp.being_read.set(memo.being_read.get())
        _copy_events(code, warp, memo.after, warp.events, memo.events_left.get())
