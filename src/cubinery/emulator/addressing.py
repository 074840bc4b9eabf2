"""From a kernel's addresses to this process's. Every access to memory passes through here, and is checked."""

from __future__ import annotations

from cubinery.emulator import clocks, recording, shadow
from cubinery.emulator.operands import Op
from cubinery.emulator.state import (
    ALL_LANES,
    ALLOCATION,
    ALLOCATIONS,
    BLOCK,
    LANES,
    LOCAL_WINDOW,
    OFFSET_BITS,
    RANK_SHIFT,
    SHARED_WINDOW,
    VISITS,
    AccessKind,
    Space,
    Status,
    block_of,
    fail,
    mask_of,
)
from cubinery.native.code import NativeCode, Pointer, Routine, shape_of
from cubinery.native.values import BOOL, U32, U64, Traced, where


def space_of(address: Traced) -> Traced:
    window = address >> OFFSET_BITS
    return where(window == SHARED_WINDOW, Space.SHARED, where(window == LOCAL_WINDOW, Space.LOCAL, Space.GLOBAL))


@Routine
def _locate(
    code: NativeCode,
    worker: Pointer,
    warp: Pointer,
    addresses: Pointer,
    lanes: Traced,
    size: Traced,
    named: Traced,
    access: Traced,
) -> None:
    """Replace the addresses of `lanes` by pointers."""
    own = block_of(warp)
    for lane in code.each_bit(lanes):
        address = addresses[lane].get()
        space = where(named == Space.GENERIC, space_of(address), named)
        is_shared, is_local = space == Space.SHARED, space == Space.LOCAL
        whole, number = address & (1 << OFFSET_BITS) - 1, address >> OFFSET_BITS
        # Only generic addresses reach other blocks. LDS and its kin may leave the rank out.
        rank = where(is_shared, (whole >> RANK_SHIFT).to(U32), 0)
        rank = where((named == Space.SHARED) & (rank == 0), own.rank.get(), rank)
        is_reached = where(named == Space.SHARED, rank == own.rank.get(), rank < worker.cluster_blocks.get())
        block = own.first.follow(BLOCK)[where(is_reached, rank, 0)]
        offset = where(is_shared & is_reached, whole & (1 << RANK_SHIFT) - 1, whole)
        allocation = worker.allocations.follow(ALLOCATION)[where(number < ALLOCATIONS, number, 0)]
        stack = worker.local_size.get().to(U64)
        start = where(is_local, warp.local.get() + lane.to(U64) * stack, allocation.host.get())
        start = where(is_shared, block.shared.get(), start)
        room = where(is_shared, worker.shared_size.get().to(U64), where(is_local, stack, allocation.size.get()))
        # ptxas widens a load of the last words of shared memory, say of three floats, and drops what lies beyond.
        # It makes an atomic of 8 or 16 bits from a load and a compare-and-swap of the word around them.
        is_read, may_be_narrow = access == AccessKind.READ, (size == 4) & (worker.has_swaps.get() != 0)
        may_overhang = is_shared & is_read | may_be_narrow & (is_read | (access == AccessKind.SWAP))
        is_outside = offset + where(may_overhang, 1, size).to(U64) > room
        facts = {"address": where(space == Space.GLOBAL, address, whole), "space": space, "size": size}
        facts |= {"lane": lane, "kind": access}
        with code.when(is_outside | (offset.to(U32) & size - 1 != 0) & (size & size - 1 == 0), rarely=True):
            fail(code, worker, where(is_outside, Status.OUT_OF_BOUNDS, Status.MISALIGNED), **facts)
        addresses[lane].set(start + offset)
        status, is_remote = code.variable(0), is_shared & (rank != own.rank.get())
        with code.when(is_remote & (block.live_warps.get() == 0), rarely=True):
            fail(code, worker, Status.BLOCK_GONE, **facts)
        with code.when(worker.has_shadow.get() != 0, rarely=True):
            shadow.act_as(worker, warp, lane, access)
            with code.when(access == AccessKind.WRITE):
                shadow.compare_stored(code, worker, start + offset, lane, size)
            with code.when(is_remote):
                block.visited_by.set(warp.pc.get() - 1)
                visits = code.at(clocks.of_block(worker, block, VISITS), shape_of(U32))
                visits[warp.member.get()].set(worker.actor.phase.get())
            with code.when(is_shared):
                status.set(shadow.touch_shared(code, worker, warp, block, offset.to(U32), size))
            with code.when(is_local & (worker.checks_uninitialised.get() != 0)):
                status.set(shadow.touch_local(code, worker, start + offset, size, access))
            with code.when((space == Space.GLOBAL) & (worker.global_shadows.get() != 0)):
                status.set(shadow.touch_global(code, worker, warp, address, size))
            with code.when(status.get() != 0):
                fail(code, worker, status.get(), **facts)


def _locate_or_stop(op: Op, pointers: Pointer, lanes: Traced, size: Traced, space: Space, access: AccessKind) -> None:
    code = op.code
    status = _locate(code, op.worker, op.warp, pointers, lanes, size, code.constant(space), code.constant(access))
    with code.when(status != 0, rarely=True):
        code.give(status)


def _region(op: Op, address: Traced, space: Space) -> tuple[Traced, Traced, Traced]:
    """What the first thread's address lies in: the pointer to it, its size, and each thread's offset from its start."""
    worker = op.worker
    if space == Space.SHARED:
        return op.warp.shared.get(), worker.shared_size.get(), address - op.warp.shared_base.get()
    if space == Space.LOCAL:
        size = worker.local_size.get()
        return op.warp.local.get() + (op.lane_numbers() * size).to(U64), size, address
    number = op.first_lane(address) >> OFFSET_BITS & ALLOCATIONS - 1
    allocation = worker.allocations.follow(ALLOCATION)[number]
    return allocation.host.get(), allocation.size.get(), address - (number << OFFSET_BITS)


def locate(
    op: Op,
    address: Traced,
    size: int,
    space: Space,
    access: AccessKind,
    lanes: Traced | None = None,
    stored: Pointer | None = None,
) -> Pointer:
    """A pointer for every lane. Those that are not in `lanes` point at zeros, or at a sink.

    Usually all lanes are inside one region, which is checked at once. Otherwise they are taken one by one.
    """
    code, worker, lanes = op.code, op.worker, op.lanes if lanes is None else lanes
    address = address.to(U32) if space in (Space.SHARED, Space.LOCAL) else address
    recording.note_access(op, address, lanes, size, space, access)
    idle = (worker.zeros if access == AccessKind.READ else worker.sink).location()
    start, room, offset = _region(op, address.spread(LANES), space)
    is_bad = (mask_of((offset > room - size) | (offset & size - 1 != 0)) & lanes != 0) | (room < size)
    pointers = code.variable(start + offset.to(U64))
    if space in (Space.SHARED, Space.LOCAL):
        is_watched = code.variable(worker.has_shadow.get())
        if space == Space.SHARED and access in (AccessKind.READ, AccessKind.WRITE, AccessKind.COPY) and size >= 4:
            with code.when((is_watched.get() != 0) & ~is_bad, rarely=True):
                facts = worker, op.warp, code.variable(offset), lanes, code.constant(size)
                if access == AccessKind.READ:
                    is_watched.set(shadow.read_plainly(code, *facts))
                else:
                    is_watched.set(shadow.write_plainly(code, *facts, code.constant(access)))
        is_bad = is_bad | (is_watched.get() != 0)
    else:
        is_bad = is_bad | (worker.global_shadows.get() != 0)
    with code.when(is_bad, rarely=True):
        pointers.set(address)
        if stored:
            worker.stored.set(stored.location())
        _locate_or_stop(op, pointers, lanes, code.constant(size), space, access)
    with code.when(lanes != ALL_LANES, rarely=True):
        pointers.set(where(lanes.view(BOOL), pointers.get(), idle))
    return pointers


def locate_part(op: Op, address: Traced, size: Traced, lane: Traced) -> Traced:
    """A pointer to as many bytes of global memory as one lane reads."""
    pointers = op.code.scratch(U64, LANES)
    pointers[lane].set(address)
    _locate_or_stop(op, pointers, 1 << lane, size, Space.GLOBAL, AccessKind.READ)
    return pointers[lane].get()
