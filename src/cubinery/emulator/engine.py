"""The native loop: it takes gangs one by one, gives their warps turns, and calls each instruction's handler."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from cubinery.emulator import clocks, hazards, recording, shadow, stretches, threads
from cubinery.emulator.state import (
    ALLOCATOR_BYTES,
    BLOCK,
    FIRST_WARP_CLOCK,
    INSTRUCTION,
    LANES,
    SHADOW,
    WARP,
    WORKER,
    Agent,
    Status,
    block_of,
    fail,
    mask_of,
    set_lanes,
)
from cubinery.native.code import NativeCode, Pointer, Routine, shape_of
from cubinery.native.compiler import entry_point
from cubinery.native.values import U8, U32, U64, Traced, where

_TURN = 4096  # instructions, after which a warp lets the next one run: it may be spinning on what that one does
_NAP = 64  # turns
MOST_IDLE_ROUNDS = 1000  # after which polling counts as a deadlock
_GARBAGE = 0xCD  # what memory holds at the start of a block. Zeros would hide a missing initialisation.
_BYTE = shape_of(U8)


def _start_warp(code: NativeCode, worker: Pointer, warp: Pointer) -> None:
    assert WARP.fields
    warp.R.fill(0, worker.registers.get() * 4 * LANES)
    warp.UR.fill(0)
    for predicates in (warp.P, warp.UP):
        predicates.offset_by(0, shape_of(U32, 7)).fill(0)
    warp.pcs.fill(0, code.constant(WARP.fields["recent"][1] - WARP.fields["pcs"][1]))
    warp.forbidden.set(worker.forbidden.get())
    warp.being_written.set(worker.forbidden.get())
    warp.pc.set(worker.entry.get())
    live = mask_of(code.vector(range(LANES)) + warp.number.get() * LANES < worker.threads.get())
    warp.live.set(live)
    warp.active.set(live)
    local, size, frame = warp.local.get(), worker.local_size.get(), worker.frame_size.get()
    for lane in code.count(where(frame != 0, LANES, 0)):
        code.at(local + (lane * size + size - frame).to(U64), _BYTE).fill(_GARBAGE, frame)
    with code.when(worker.has_shadow.get() != 0):
        clocks.entry(worker, warp, Agent.THREADS).set(1)
        warp.met.fill(0)
    with code.when(worker.checks_uninitialised.get() != 0):
        code.at(local + worker.local_shadow.get(), _BYTE).fill(0, size * LANES)


def _start_block(code: NativeCode, worker: Pointer, block: Pointer, cluster: Traced) -> None:
    assert BLOCK.fields
    block.fill(0, code.constant(BLOCK.fields["index"][1]))
    block.cluster.set(cluster)
    grid, sides = ([each[axis].get().to(U64) for axis in range(3)] for each in (worker.grid, worker.cluster))
    width, height = grid[0] // sides[0], grid[1] // sides[1]
    corner = cluster % width, cluster // width % height, cluster // width // height
    x, y, z = (corner[axis] * sides[axis] + block.place[axis].get().to(U64) for axis in range(3))
    for axis, index in enumerate((x, y, z)):
        block.index[axis].set(index)
    block.number.set(x + grid[0] * (y + grid[1] * z))
    block.live_warps.set(worker.block_warps.get())
    shared = block.shared.follow(_BYTE)
    shared.fill(_GARBAGE, worker.shared_size.get())
    with code.when(worker.allocator_at.get() != 0):
        shared.offset_by(worker.allocator_at.get(), shape_of(U8, ALLOCATOR_BYTES)).set(
            worker.allocator[block.rank.get() & 1].get()
        )
    with code.when(worker.has_shadow.get() != 0):
        block.shadow.follow(_BYTE).fill(0, (worker.shared_size.get() + 3 & ~3) * SHADOW.itemsize)
        block.clocks.follow(_BYTE).fill(
            0, (worker.block_warps.get() + FIRST_WARP_CLOCK) * worker.clock_length.get() * 4
        )


def _start_gang(code: NativeCode, worker: Pointer) -> None:
    number = worker.next_gang.follow(shape_of(U64)).take_next()
    with code.when(number >= worker.gang_count.get()):
        code.give(Status.FINISHED)
    worker.gang.set(number)
    worker.gang_started_at.set(worker.executed.get())
    worker.live_warps.set(worker.gang_warps.get())
    worker.current.set(0)
    worker.idle_rounds.set(0)
    worker.turn.set(_TURN)
    for index in code.count(worker.gang_blocks.get()):
        cluster = number + (index // worker.cluster_blocks.get()).to(U64)  # a gang of several is the only one
        _start_block(code, worker, worker.blocks.follow(BLOCK)[index], cluster)
    for index in code.count(worker.gang_warps.get()):
        _start_warp(code, worker, worker.warps.follow(WARP)[index])


@Routine
def _run_warp(code: NativeCode, worker: Pointer, warp: Pointer, limit: Traced) -> None:
    """Run the active threads for up to `limit` instructions, while they stay together."""
    instructions, checks = worker.instructions.follow(INSTRUCTION), worker.checks_hazards.get() != 0
    checks_registers = worker.checks_uninitialised.get() != 0
    active, done, status = warp.active.get(), code.variable(0), code.variable(0)
    following = code.variable(warp.pc.get())
    start = code.variable(warp.pc.get())  # of the instructions since the last jump
    checked_until = code.variable(0)  # the end of a stretch that is new
    with code.loop() as leave_if:
        with code.when(following.get() == checked_until.get(), rarely=True):
            stretches.note_end(code, worker, warp)
            checked_until.set(0)
        span = instructions[following.get()].span.get().to(U32)
        with code.when((span != 0) & (checked_until.get() == 0) & (done.get() + span < limit) & ~checks_registers):
            with code.when(checks), code.when(stretches.is_new(code, worker, warp) != 0):
                stretches.note_start(code, worker, warp)
                checked_until.set(following.get() + span)
            with code.when(checked_until.get() == 0):
                status.set(stretches.run(code, worker, warp, span))
                done.add(warp.pc.get() - following.get())
                following.set(warp.pc.get())
                leave_if(status.get() != Status.NEXT)
        pc = following.get()
        instruction = instructions[pc]
        handler = instruction.handler.get()
        with code.when(handler == 0, rarely=True):
            fail(code, worker, Status.REFUSED, lane=active.trailing_zeros())
        guard = warp.offset_by(instruction.guard.get(), shape_of(U32)).get()
        lanes = active & (guard ^ instruction.negation.get())
        with code.when(checks):
            hazards.check(code, worker, warp, instruction, lanes)
        with code.when(checks_registers, rarely=True):
            shadow.check_registers(code, worker, warp, instruction, lanes)
        warp.clock.add(instruction.stall.get())
        warp.pc.set(pc + 1)
        following.set(pc + 1)
        done.add(1)
        with code.when(lanes != 0):
            result = code.call(handler, worker, warp, instruction, lanes)
            with code.when(result != Status.NEXT, rarely=True):
                with code.when(result == Status.JUMPED):
                    hazards.note_jump(warp, pc)
                    recording.note_run(code, worker, warp, start.get(), pc + 1)
                    start.set(warp.pc.get())
                    following.set(warp.pc.get())
                with code.when(result != Status.JUMPED):
                    status.set(result)
                    leave_if(code.constant(1) != 0)
        leave_if(done.get() == limit)
    recording.note_run(code, worker, warp, start.get(), following.get())
    worker.executed.add(done.get())
    worker.turn.add(-done.get())
    with code.when(status.get() >= Status.REFUSED):
        warp.pc.set(following.get() - 1)
    code.give(status.get())


def _wake(warp: Pointer) -> None:
    warp.slept_at.set(0)
    warp.polled.set(0)


def _choose_warp(code: NativeCode, worker: Pointer) -> Pointer:
    """A warp that polls sleeps until its block changes. It looks again now and then, as it may not mean to wait."""
    warps, count = worker.warps.follow(WARP), worker.gang_warps.get()
    with code.when((worker.turn.get() == 0) | (warps[worker.current.get()].active.get() == 0)):
        tried, has_sleepers = code.variable(0), code.variable(0)
        with code.loop() as leave_if:
            with code.when(tried.get() == count, rarely=True):
                worker.idle_rounds.add(1)
                with code.when((has_sleepers.get() == 0) | (worker.idle_rounds.get() > MOST_IDLE_ROUNDS)):
                    code.give(Status.DEADLOCK)
                for index in code.count(count):
                    _wake(warps[index])
            tried.add(1)
            following = worker.current.get() + 1
            worker.current.set(where(following == count, 0, following))
            warp = warps[worker.current.get()]
            with code.when(warp.slept_at.get() != 0, rarely=True):
                has_sleepers.set(1)
                warp.patience.add(-1)
                with code.when((warp.slept_at.get() != block_of(warp).changes.get() + 1) | (warp.patience.get() == 0)):
                    _wake(warp)
            leave_if((warp.active.get() != 0) & (warp.slept_at.get() == 0))
        worker.turn.set(_TURN)
    return warps[worker.current.get()]


@Routine
def _regroup(code: NativeCode, worker: Pointer, warp: Pointer, yields: Traced) -> None:
    origin = warp.pc.get() - 1
    threads.regroup(code, worker, warp, where(yields != 0, warp.active.get(), 0))
    hazards.note_jump(warp, origin)
    worker.turn.set(where(yields != 0, 0, worker.turn.get()))
    with code.when(warp.active.get() == 0):
        status = threads.settle(code, worker, warp)
        with code.when(status != 0):
            warp.pc.set(origin)
            code.give(status)


def _sleep(code: NativeCode, worker: Pointer) -> None:
    warp = worker.warps.follow(WARP)[worker.current.get()]
    worker.has_polled.set(0)
    warp.polled.set(warp.polled.get() | warp.active.get())
    set_lanes(warp.pcs, warp.active.get(), warp.pc.get())
    _regroup(code, worker, warp, code.constant(1))
    with code.when(threads.runnable(warp) & ~warp.polled.get() == 0):
        warp.slept_at.set(block_of(warp).changes.get() + 1)
        warp.patience.set(_NAP)


def _run(code: NativeCode, worker: Pointer, fuel: Traced) -> None:
    """Go on from where the worker was, for about `fuel` instructions. Starting a gang takes fuel too."""
    stop = code.variable(worker.executed.get() + fuel)
    with code.when(worker.has_polled.get() != 0):
        _sleep(code, worker)
    with code.loop():
        with code.when(worker.executed.get() >= stop.get()):
            code.give(Status.OUT_OF_FUEL)
        with code.when(worker.live_warps.get() == 0):
            _start_gang(code, worker)
            stop.set(stop.get() - stop.get().min(1000))
        warp = _choose_warp(code, worker)
        left = worker.budget.get() - (worker.executed.get() - worker.gang_started_at.get())
        with code.when(left == 0):
            fail(code, worker, Status.OVER_BUDGET, lane=warp.active.get().trailing_zeros())
        is_watched = (worker.gang.get() == worker.watched_gang.get()) & (
            worker.current.get() == worker.watched_warp.get()
        )
        with code.when(is_watched):
            worker.is_announced.set(worker.is_announced.get() ^ 1)
            with code.when(worker.is_announced.get() != 0):
                code.give(Status.BEFORE_STEP)
        status = _run_warp(code, worker, warp, where(is_watched, 1, left.min(worker.turn.get().to(U64)).to(U32)))
        with code.when(status > Status.YIELDED):
            code.give(status)
        with code.when(status != Status.NEXT):
            outcome = _regroup(code, worker, warp, (status == Status.YIELDED).to(U32))
            with code.when(outcome != 0, rarely=True):
                code.give(outcome)
        with code.when(is_watched):
            code.give(Status.AFTER_STEP)


@cache
def engine() -> Callable[[int, int], int]:
    """It takes the address of a WORKER and fuel, and gives a Status."""
    return entry_point("run", _run, (WORKER, U64))
