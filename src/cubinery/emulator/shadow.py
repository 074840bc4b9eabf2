"""The optional checks: races, and reads of what nothing has written.

Each byte of shared memory remembers its last write and its last reads; the first of a word does so for all four, until
an access splits them.

Two accesses race if the first one's phase is not in the clock of the second (see `clocks`); unless both read,
both are atomic, both store the same value, or one reads and the other is a compare-and-swap. An asynchronous access is
made as it is issued, in a phase that ends only where someone waits for it. So it is held to every moment at which
it may happen.

Registers are followed for a warp as a whole. Compilers compute with ones that hold nothing and throw the result away,
so that is a fault only once it reaches global memory or decides where the warp goes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from cubinery.arch.units import SPACES
from cubinery.emulator import clocks
from cubinery.emulator.state import (
    ALLOCATOR_BYTES,
    BLOCK,
    INSTRUCTION,
    LANES,
    OFFSET_BITS,
    SHADOW,
    TOUCH,
    WARP,
    WORKER,
    AccessKind,
    Agent,
    Space,
    Status,
    block_of,
    fail,
    mask_of,
)
from cubinery.isa.effects import FILES, Effects
from cubinery.native.code import NativeCode, Pointer, Routine, shape_of
from cubinery.native.compiler import entry_point
from cubinery.native.values import U8, U32, U64, Traced, where

_SPLIT = 1 << 31  # in `group`
_SPREADS, _HIDES, _FAULTS = range(3)
# They may well leave an operand out of their result.
_CHOOSING = ("SEL", "PRMT", "LOP3", "SHF", "P2R", "UP2UR", "F2FP", "I2IP", "F2IP", "MMA", "HADD2", "HMUL2", "HFMA2")


def on_undefined(effects: Effects) -> int:
    """What an instruction does with an operand that holds nothing."""
    operation = effects.operation
    if operation.flow or (operation.loads | operation.stores) & SPACES["global"]:
        return _FAULTS
    is_joined = effects.reads & ~abs(effects.guard) & (FILES["P"] | FILES["UP"]) and "SETP" in operation.mnemonic
    return _HIDES if is_joined or operation.mnemonic.endswith(_CHOOSING) else _SPREADS


def check_registers(code: NativeCode, worker: Pointer, warp: Pointer, instruction: Pointer, lanes: Traced) -> None:
    """Returns from the function with the fault, if there is one."""
    with code.when(lanes != 0):
        defined, kind = warp.defined.get(), instruction.on_undefined.get()
        missing = instruction.reads.get() & ~defined
        with code.when(missing.any() & (kind == _FAULTS)):
            word = (missing != 0).view(U8).trailing_zeros()
            register = word.to(U64) * 64 + missing.lane(word).trailing_zeros()
            fail(code, worker, Status.UNDEFINED_REGISTER, register=register, lane=lanes.trailing_zeros())
        warp.defined.set(defined | where(missing.any() & (kind == _SPREADS), 0, instruction.writes.get()))


def _is_any(access: Traced, *kinds: AccessKind) -> Traced:
    return (1 << access.to(U32)) & sum(1 << kind for kind in kinds) != 0


def _is_atomic(access: Traced) -> Traced:
    return _is_any(access, AccessKind.ATOMIC, AccessKind.SWAP, AccessKind.ASYNC_ATOMIC, AccessKind.POLLED)


def _only_reads(access: Traced) -> Traced:
    return _is_any(access, AccessKind.READ, AccessKind.ASYNC_READ, AccessKind.SIGNAL)


def _known(worker: Pointer, agent: Traced) -> Traced:
    return worker.actor_knows.follow(shape_of(U32))[agent].get()


def _whole(touch: Pointer) -> Pointer:
    return touch.offset_by(0, shape_of(U8, TOUCH.itemsize))


def _copy(source: Pointer, target: Pointer) -> None:
    _whole(target).set(_whole(source).get())


def _is_unordered(worker: Pointer, warp: Pointer, earlier: Pointer) -> Traced:
    """In a cluster. Two threads of a warp race if they have not run together since, and the warp has not signalled."""
    own, agent, phase = worker.actor, earlier.agent.get(), earlier.phase.get()
    lane = earlier.lane.get().to(U32)
    is_apart = (warp.live.get() & ~warp.active.get()) >> lane & 1 != 0
    has_met = warp.met[own.lane.get() & LANES - 1][lane].get() >= earlier.time.get()
    in_warp = is_apart & ~has_met & (phase == own.phase.get()) & (agent.to(U32) == warp.member.get())
    return where(agent == own.agent.get(), in_warp, phase > _known(worker, agent))


def _is_unordered_globally(worker: Pointer, warp: Pointer, earlier: Pointer) -> Traced:
    """Flags are not told apart: any that its cluster wrote since, and any that this one read, may have ordered them."""
    cluster, time = earlier.cluster.get(), earlier.time.get()
    acquired = block_of(warp).first.follow(BLOCK).acquired_at.get()
    is_signalled = (worker.released_at.follow(shape_of(U32))[cluster].get() > time) & (acquired > time)
    is_near = cluster == worker.actor.cluster.get()
    return where(is_near, _is_unordered(worker, warp, earlier), earlier.phase.get() != 0) & ~is_signalled


def _check_order(code: NativeCode, worker: Pointer, warp: Pointer, byte: Pointer, space: Space) -> None:
    def stop_if(condition: Traced, status: Status, earlier: Pointer) -> None:
        with code.when(condition, rarely=True):
            _copy(earlier, worker.fault.earlier)
            code.give(status)

    is_unordered = _is_unordered if space == Space.SHARED else _is_unordered_globally
    write, access, warps = byte.write, worker.actor.access.get(), worker.cluster_warps.get()
    earlier, writer, reads = write.access.get(), write.agent.get().to(U32), _only_reads(access)
    with code.when((earlier == AccessKind.COPY) & reads):
        stop_if(
            byte.group.get() & _SPLIT - 1 > _known(worker, writer + warps * Agent.COPIES), Status.COPY_IN_FLIGHT, write
        )
    is_polled = (earlier == AccessKind.POLLED) & (access != AccessKind.WRITE)
    is_allowed = _is_atomic(earlier) & _is_atomic(access) | (earlier == AccessKind.SWAP) & (access == AccessKind.READ)
    is_allowed = is_allowed | is_polled
    is_repeat = (earlier == AccessKind.WRITE) & (access == AccessKind.WRITE) & (worker.changes_nothing.get() != 0)
    stop_if(is_unordered(worker, warp, write) & ~is_repeat & ~is_allowed, Status.RACE, write)
    with code.when((access == AccessKind.ASYNC_READ) & _is_any(earlier, AccessKind.WRITE, AccessKind.ATOMIC)):
        stop_if(write.phase.get() > _known(worker, writer + warps * Agent.FENCED), Status.UNFENCED, write)
    with code.when(~reads & ~_is_any(access, AccessKind.SWAP, AccessKind.POLLED) & ~is_polled):
        for read in (byte.reads[0], byte.reads[1]):
            stop_if(is_unordered(worker, warp, read), Status.RACE, read)


def _note_read(code: NativeCode, own: Pointer, byte: Pointer, touch: Traced) -> None:
    first = byte.reads[0]  # the last two agents to read are kept, so one of them is not the next writer
    with code.when((first.agent.get() != own.agent.get()) | (first.cluster.get() != own.cluster.get())):
        _copy(first, byte.reads[1])
    _whole(first).set(touch)


def _note_write(worker: Pointer, warp: Pointer, byte: Pointer, touch: Traced) -> None:
    _whole(byte.write).set(touch)
    group = where(worker.checks_hazards.get() != 0, warp.groups[Agent.COPIES].get() + 1, 0)
    byte.group.set(byte.group.get() & _SPLIT | group)


def _each_record(code: NativeCode, records: Pointer, offset: Traced, size: Traced) -> Iterator[Pointer]:
    at, whole = code.variable(offset), shape_of(U8, SHADOW.itemsize)
    with code.loop() as leave_if:
        leave_if((left := offset + size.to(offset.type) - at.get()) == 0)
        first = records[at.get() >> 2 << 2]
        with code.when((first.group.get() & _SPLIT == 0) & ((at.get() & 3 != 0) | (left < 4)), rarely=True):
            first.group.add(_SPLIT)
            for other in range(1, 4):
                first[other].offset_by(0, whole).set(first.offset_by(0, whole).get())
        yield records[at.get()]
        at.add(where(first.group.get() & _SPLIT != 0, 1, 4))


def _touch(
    code: NativeCode, worker: Pointer, warp: Pointer, records: Pointer, offset: Traced, size: Traced, space: Space
) -> None:
    own, written = worker.actor, code.variable(0)
    access = own.access.get()
    for byte in _each_record(code, records, offset, size):
        written.add(byte.write.phase.get() != 0)
        with code.when(worker.checks_races.get() != 0):
            _check_order(code, worker, warp, byte, space)
        with code.when(_is_any(access, AccessKind.READ, AccessKind.ASYNC_READ)):
            _note_read(code, own, byte, _whole(own).get())
        stays_polled = (byte.write.access.get() == AccessKind.POLLED) & (access == AccessKind.ATOMIC)
        with code.when(~_only_reads(access) & ~stays_polled):
            _note_write(worker, warp, byte, _whole(own).get())
            with code.when(access != AccessKind.SWAP):
                byte.reads.fill(0)
    is_checked = _is_any(access, AccessKind.READ, AccessKind.ATOMIC, AccessKind.SWAP) & (space == Space.SHARED)
    with code.when((worker.checks_uninitialised.get() != 0) & (written.get() == 0) & is_checked):
        code.give(Status.UNINITIALISED)


@Routine
def touch_shared(
    code: NativeCode, worker: Pointer, warp: Pointer, block: Pointer, offset: Traced, size: Traced
) -> None:
    """`worker.actor` accesses some bytes. A read of which any byte was written is no fault: compilers read padding."""
    with code.when((worker.allocator_at.get() != 0) & (offset - worker.allocator_at.get() < ALLOCATOR_BYTES)):
        code.give()
    _touch(code, worker, warp, block.shadow.follow(SHADOW), offset, size, Space.SHARED)


def _each_word(
    code: NativeCode, worker: Pointer, warp: Pointer, offsets: Pointer, lanes: Traced, size: Traced, access: Traced
) -> Iterator[tuple[Pointer, Traced]]:
    """The records of a whole warp's access to shared memory, each with the TOUCH of the last lane that reaches it."""
    assert TOUCH.fields
    with code.when((warp.active.get() != warp.live.get()) | (worker.allocator_at.get() != 0)):
        code.give(1)
    act_as(worker, warp, code.constant(0), access)
    own, records, rest = _whole(worker.actor).get(), block_of(warp).shadow.follow(SHADOW), code.variable(lanes)
    is_lane = code.vector(range(TOUCH.itemsize)) == TOUCH.fields["lane"][1]
    with code.loop() as leave_if:
        leave_if(rest.get() == 0)
        offset = offsets[rest.get().trailing_zeros()].get()
        alike = mask_of(offsets.get() == offset) & rest.get()
        rest.set(rest.get() ^ alike)
        touch = where(is_lane, (LANES - 1 - alike.leading_zeros()).to(U8), own)
        for index in code.count(size >> 2):
            yield records[offset + index * 4], touch


@Routine
def read_plainly(
    code: NativeCode, worker: Pointer, warp: Pointer, offsets: Pointer, lanes: Traced, size: Traced
) -> None:
    """The usual load from shared memory: by a whole warp, of words whose writes are over. Any other gives 1, to be
    done again."""
    knows, copies = warp.knows.follow(shape_of(U32)), worker.cluster_warps.get() * Agent.COPIES
    for word, touch in _each_word(code, worker, warp, offsets, lanes, size, code.constant(AccessKind.READ)):
        write, group = word.write, word.group.get()
        writer, access = write.agent.get().to(U32), write.access.get()
        is_over = write.phase.get() - 1 < knows[writer].get()
        with code.when(~is_over | (group >= _SPLIT), rarely=True):
            code.give(1)
        with code.when(access == AccessKind.COPY, rarely=True), code.when(group > knows[writer + copies].get()):
            code.give(1)
        _note_read(code, worker.actor, word, touch)


@Routine
def write_plainly(
    code: NativeCode, worker: Pointer, warp: Pointer, offsets: Pointer, lanes: Traced, size: Traced, access: Traced
) -> None:
    """The same for a store or a copy, to words whose reads are over too."""
    knows = warp.knows.follow(shape_of(U32))
    for word, touch in _each_word(code, worker, warp, offsets, lanes, size, access):
        is_doubtful = word.group.get() >= _SPLIT
        for earlier in (word.write, word.reads[0], word.reads[1]):
            is_doubtful = is_doubtful | (earlier.phase.get() > knows[earlier.agent.get()].get())
        with code.when(is_doubtful, rarely=True):
            code.give(1)
        _note_write(worker, warp, word, touch)
        word.reads.fill(0)


@Routine
def touch_global(code: NativeCode, worker: Pointer, warp: Pointer, address: Traced, size: Traced) -> None:
    """Strong accesses count as atomic. Those are the flags by which threads may order their other accesses."""
    own = worker.actor
    is_strong = worker.instructions.follow(INSTRUCTION)[own.pc.get()].is_strong.get() != 0
    access = own.access.get()
    with code.when(is_strong | _is_atomic(access)):
        worker.time.add(1)
        with code.when(access != AccessKind.WRITE):
            block_of(warp).first.follow(BLOCK).acquired_at.set(worker.time.get())
        with code.when(access != AccessKind.READ):
            worker.released_at.follow(shape_of(U32))[own.cluster.get()].set(worker.time.get())
        with code.when(~_is_atomic(access)):
            code.give()
    start = worker.global_shadows.follow(shape_of(U64))[address >> OFFSET_BITS].get()
    with code.when(start != 0):
        _touch(code, worker, warp, code.at(start, SHADOW), address & (1 << OFFSET_BITS) - 1, size, Space.GLOBAL)


def touch_local(code: NativeCode, worker: Pointer, pointer: Traced, size: Traced, access: Traced) -> Traced:
    written, reads = code.variable(0), access == AccessKind.READ
    for index in code.count(size):
        mark = code.at(pointer + worker.local_shadow.get(), shape_of(U8))[index]
        written.add(mark.get())
        mark.set(mark.get() | (~reads).to(U8))
    return where((written.get() == 0) & (reads | _is_atomic(access)), Status.UNINITIALISED, 0)


def act_as(worker: Pointer, warp: Pointer, lane: Traced, access: Traced) -> None:
    """Make a thread the `worker.actor`."""
    facts = {"phase": clocks.entry(worker, warp, Agent.THREADS).get(), "pc": warp.pc.get() - 1, "access": access}
    facts |= {"time": worker.time.get(), "cluster": block_of(warp).cluster.get(), "agent": warp.member.get()}
    for name, fact in (facts | {"lane": lane}).items():
        getattr(worker.actor, name).set(fact)
    worker.actor_knows.set(warp.knows.get())


def compare_stored(code: NativeCode, worker: Pointer, pointer: Traced, lane: Traced, size: Traced) -> None:
    old, new = code.at(pointer, shape_of(U8)), worker.stored.follow(shape_of(U8))
    worker.changes_nothing.set(1)
    for index in code.count(size):
        with code.when(old[index].get() != new[lane * size + index].get()):
            worker.changes_nothing.set(0)


def _touch_pieces(
    code: NativeCode, worker: Pointer, block: Pointer, offsets: Pointer, count: Traced, size: Traced
) -> None:
    worker.changes_nothing.set(0)
    for index in code.count(count):
        warp = worker.warps.follow(WARP)[worker.current.get()]
        status = touch_shared(code, worker, warp, block, offsets[index].get().to(U32), size)
        with code.when(status != 0):
            fail(code, worker, status, address=offsets[index].get())


@cache
def piece_toucher() -> Callable[[int, int, int, int, int], int]:
    """For Python: it takes the addresses of a WORKER, a BLOCK and some 64-bit offsets, their count, and a size."""
    return entry_point("touch_pieces", _touch_pieces, (WORKER, BLOCK, shape_of(U64), U32, U32))
