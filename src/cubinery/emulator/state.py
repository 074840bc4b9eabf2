"""The memory that Python and the native code share: decoded instructions, warps, blocks, and their worker.

A worker runs one *gang* at a time: the blocks that must be there together. That is a block, a cluster, or the whole
grid of a cooperative launch.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubinery.diagnostics import Error
from cubinery.native.code import NativeCode, Pointer, Shape
from cubinery.native.values import BOOL, U32, Operand, Traced, where

LANES, ALL_LANES = 32, 0xFFFFFFFF
MOST_WARPS = 32
INSTRUCTION_BYTES = 16

# A device address is the number of an allocation and an offset in it. Two of the numbers are windows instead.
OFFSET_BITS, ALLOCATIONS = 34, 1 << 17
SHARED_WINDOW, LOCAL_WINDOW, FIRST_ALLOCATION = 1, 2, 4
BANKS, BANK_BYTES = 32, 1 << 16

# Each register file goes on past its last register: first with what RZ or PT reads, then with where writes to it go.
WIDEST = 16
FILE_SIZES = {"R": 256, "UR": 128, "P": 8, "UP": 8}
CONVERGENCE_BARRIERS = 16
AT_WARPSYNC, AT_EXCLUSIVE, AT_COLLECTIVE = 16, 17, 18  # three more, that stand for WARPSYNC's masks
BLOCK_BARRIERS = 16
AT_CLUSTER, AT_WARPGROUP = 16, 17  # two more places where a warp waits for others
MOST_MBARRIERS = 256  # for each block, where races are checked
WARPGROUP = 4  # warps
RANK_SHIFT = 24  # a shared address has its block's rank in the cluster from this bit
ALLOCATOR_BYTES = 0x20  # of shared memory, in which ptxas keeps account of tensor memory
OPERAND_SLOTS = 12
RECENT, MOST_EVENTS, MOST_PORTS = 64, 128, 256


class Status(IntEnum):
    """What a handler, or the engine, ends with."""

    NEXT = 0
    JUMPED = auto()  # all the active threads, to `warp.pc`
    REGROUP = auto()  # each thread goes on at its own entry of `warp.pcs`, if it is not blocked
    YIELDED = auto()  # the same, and others should have a turn
    FINISHED = auto()
    OUT_OF_FUEL = auto()
    BEFORE_STEP = auto()  # of the watched warp
    AFTER_STEP = auto()
    SYSTEM_CALL = auto()
    ACTION = auto()  # the instruction is one of `asynchronous`, for the threads in `worker.lanes`
    REFUSED = auto()  # the instruction is not emulated, or there is none
    TRAP = auto()
    BAD_JUMP = auto()
    OUT_OF_BOUNDS = auto()
    MISALIGNED = auto()
    PARTIAL_WARP = auto()
    ABSENT_SOURCE = auto()  # of a shuffle
    RUN_APART = auto()  # by two parts of a warp, one after the other
    BAD_BARRIER = auto()
    SPLIT_BARRIER = auto()
    DEADLOCK = auto()
    OVER_BUDGET = auto()
    SHORT_STALL = auto()
    MISSING_WAIT = auto()
    RACE = auto()
    UNINITIALISED = auto()
    UNDEFINED_REGISTER = auto()
    COPY_IN_FLIGHT = auto()
    UNFENCED = auto()
    BEYOND_LIMIT = auto()  # that USETMAXREG has set
    SPLIT_WARPGROUP = auto()
    BLOCK_GONE = auto()
    VISIT_UNAWAITED = auto()  # a block exits, and another may still be using its shared memory
    TENSOR_MEMORY_LEFT = auto()
    ASSERTION = auto()


class Space(IntEnum):
    GLOBAL = 0
    SHARED = auto()
    LOCAL = auto()
    CONSTANT = auto()
    GENERIC = auto()
    TENSOR = auto()


class AccessKind(IntEnum):
    READ = 0
    WRITE = auto()
    ATOMIC = auto()
    SWAP = auto()  # a compare-and-swap, whose loop may start with a plain read
    COPY = auto()  # by LDGSTS
    ASYNC_READ = auto()  # through the asynchronous proxy: by TMA or a tensor core
    ASYNC_WRITE = auto()
    ASYNC_ATOMIC = auto()
    SIGNAL = auto()  # a use of an mbarrier, which must only follow its set-up
    POLLED = auto()  # an arrival at one of Ampere's, with which only a plain store can race


class Agent(IntEnum):
    """Each warp of a cluster has an entry of each kind in a vector clock. Those of the mbarriers follow."""

    THREADS = 0  # counts its phases, which end where it signals others
    FENCED = auto()  # the last of those whose writes a proxy fence has followed
    COPIES = auto()  # groups of LDGSTS
    BULK = auto()  # groups of bulk stores
    TENSOR = auto()  # groups of wgmma, in a warpgroup's first warp; or commits of tcgen05
    STORES = auto()  # waits for its stores to tensor memory


# A block's vector clocks: one for each barrier, then these, then one for each warp.
CLUSTER_ARRIVED, CLUSTER_PASSED, DEPARTED, VISITS, FIRST_WARP_CLOCK = range(BLOCK_BARRIERS, BLOCK_BARRIERS + 5)
CLOCK_STEP = 16  # their length is a multiple of this


def _record(**fields: Any) -> Shape:
    """Padded to whole cache lines if it is longer than one, so that an array of them keeps its vectors aligned."""
    packed = np.dtype(list(fields.items()), align=True)
    padding = -packed.itemsize % 64 if packed.itemsize > 64 else 0
    return np.dtype([*fields.items(), ("padding", "u1", padding)], align=True) if padding else packed


_EACH_LANE = ("u4", LANES)
REGISTER_SET = np.dtype(("u8", 8))  # a bit for each register: see `hazards.packed`

USE = _record(registers="u8", word="u1", port="u1", writes="u1", is_guard="u1")
INSTRUCTION = _record(
    touched=REGISTER_SET,
    writes=REGISTER_SET,
    handler="u8",
    cleared="u8",  # the path by which its stall counts were last found to be enough
    guard="u4",  # where its predicate is in a warp
    negation="u4",
    stall="u1",
    waits="u1",
    reach="u1",  # in cycles: nothing that was issued earlier can be too close
    is_tracked="u1",  # it raises scoreboards, or counts them
    span="u1",  # see `stretches`
    operands=("u4", OPERAND_SLOTS),
    reads=REGISTER_SET,
    late_reads=REGISTER_SET,
    uses="u8",
    counted="u8",  # the bits of a proof that it tests
    use_count="u1",
    fence="u1",  # its row among the gaps that synchronising instructions need,
    unit="u1",  # and its column
    is_guarded="u1",
    is_variable="u1",
    on_write="u1",  # the scoreboards that are raised until it has written, as a mask
    on_read="u1",
    result_queue="u1",
    operand_queue="u1",
    drains="u1",  # a barrier waits until the accesses whose `drained_by` has one of these bits have read their operands
    drained_by="u1",
    closes="u1",  # a group of this Agent, or 0
    accumulates="u1",  # a wgmma, which may follow another on the same accumulator
    is_strong="u1",
    has_early_predicate="u1",
    on_undefined="u1",
    takes_any_lanes="u1",  # see `analysis.divergence` for these two
    only_leaves="u1",
)
EVENT = _record(
    registers=REGISTER_SET,
    proof="u8",
    time="u8",
    pc="u4",
    lanes="u4",  # or, if it closes a group, that group's number
    writes="u1",
    queue="u1",
    drained_by="u1",
    closes="u1",
)
STRETCH_BITS, STRETCH_EVENTS = 6, 32
STRETCH = _record(  # see `stretches`
    before=(EVENT, STRETCH_EVENTS),
    after=(EVENT, STRETCH_EVENTS),
    being_written=REGISTER_SET,  # at its end
    being_read=REGISTER_SET,
    forbidden=REGISTER_SET,  # from here on, as its warp had them at its start
    path="u8",
    pc="u4",
    active="u4",
    event_count="u4",
    events_left="u4",
    has_passed="u4",
)
ISSUE = _record(time="u8", pc="u4", lanes="u4")
# Votes and reductions that a part of a warp has run, each at the entry that the low bits of its pc choose.
APART = _record(pc=_EACH_LANE, present=_EACH_LANE, absent=_EACH_LANE)
WARP = _record(
    R=("u4", (FILE_SIZES["R"] + 2 * WIDEST, LANES)),
    UR=("u4", FILE_SIZES["UR"] + 2 * WIDEST),
    P=("u4", FILE_SIZES["P"] + 2 * WIDEST),  # a mask of lanes for each; a uniform one has all or none
    UP=("u4", FILE_SIZES["UP"] + 2 * WIDEST),
    thread=("u4", (3, LANES)),
    pcs=_EACH_LANE,  # of the threads that are not active. A pc counts instructions.
    awaited=_EACH_LANE,  # the convergence barrier that a thread waits at
    resume=_EACH_LANE,  # where it goes on after a collective
    members=("u4", (AT_COLLECTIVE + 1, LANES)),  # of each convergence barrier, as each thread knows them
    split_at=_EACH_LANE,  # see `convergence`
    split_before=("u4", (CONVERGENCE_BARRIERS, LANES)),  # the same, at each barrier's BSSY
    apart=APART,
    cluster_arrivals=_EACH_LANE,
    cluster_waits=_EACH_LANE,
    spare=("u4", (2, LANES)),  # Rpc, in which ptxas parks values
    forbidden=REGISTER_SET,  # those beyond its limit. They count as being written, so the usual test finds them
    being_written=REGISTER_SET,
    being_read=REGISTER_SET,
    defined=REGISTER_SET,
    clock="u8",
    path="u8",  # a digest of the last three jumps
    jumped_at="u8",
    groups=("u4", len(Agent)),  # how many it has closed
    pc="u4",
    active="u4",
    live="u4",
    converging="u4",  # the threads that wait at a convergence barrier,
    synchronising="u4",  # and at one of the block's
    barrier="u4",
    barrier_threads="u4",  # 0 for all
    only_arrives="u4",
    votes="u4",
    tally="u4",  # of the last barrier: how many threads voted true,
    voters="u4",  # out of how many
    reduction="u4",
    yields="u4",
    is_impatient="u4",
    polled="u4",  # the threads that have asked for something in vain,
    slept_at="u4",  # and, once none can do more, one more than the block's `changes`
    patience="u4",  # the turns that it will let pass before it looks again even so
    issued="u4",
    event_count="u4",
    recent=(ISSUE, RECENT),
    events=(EVENT, MOST_EVENTS),
    met=("u4", (LANES, LANES)),  # for each thread, the time up to which it follows what each other one did
    local="u8",  # these stay the same from block to block
    block="u8",
    shared="u8",
    knows="u8",  # its vector clock
    shared_base="u4",  # the address of its block's shared memory
    number="u4",  # in its block,
    member="u4",  # and in its cluster
)
BARRIER = _record(arrived="u4", waiting="u4", threads="u4", tally="u4", voters="u4")
PHASE_ENDS = 32
PHASE_END = _record(place="u4", warp="u4")  # one more than an mbarrier's offset, and the warp that ended its last phase
BLOCK = _record(
    phase_ends=(PHASE_END, PHASE_ENDS),  # each at the entry that its offset chooses
    barriers=(BARRIER, BLOCK_BARRIERS),
    changes="u4",  # of what its warps may be polling for
    tensor_columns="u4",  # a bit for each 32 that it has allocated,
    allocated_by="u4",  # and the last pc that did
    visited_by="u4",  # the last pc at which another block reached its shared memory
    cluster_passes="u4",  # in the first block of a cluster: how often its barrier has opened,
    acquired_at="u4",  # and when one of its threads last read a flag in global memory
    live_warps="u4",
    index=("u4", 3),
    number="u8",
    cluster="u8",  # that one's number
    shared="u8",  # these stay the same
    shadow="u8",
    warps="u8",
    clocks="u8",
    first="u8",  # of its cluster
    rank="u4",
    place=("u4", 3),  # in its cluster
)
TOUCH = _record(phase="u4", pc="u4", time="u4", cluster="u4", agent="u2", access="u1", lane="u1")
SHADOW = _record(write=TOUCH, reads=(TOUCH, 2), group="u4")  # of one byte of memory
ALLOCATION = _record(host="u8", size="u8")
FAULT = _record(
    address="u8",
    lane="u4",
    space="u4",
    size="u4",
    other="u4",
    register="u4",
    kind="u4",
    had="u4",
    needed="u4",
    earlier=TOUCH,
)
MOST_DEPTH = 256  # of one MMA
PRODUCT = _record(  # see `products`
    factors=("u8", 2),  # the addresses of A and B,
    scales=("u8", 2),  # and of an FP64 for each of their elements, or 0
    indexes=("u8", 2),  # with these, `factors` are codes: the address of the index of each element, or 0,
    tables=("u8", 2),  # and that of the value of each code
    sums="u8",
    stride="u8",  # in bytes, from the sums of one warp to those of the next
    tiles=("u4", 2),  # of 8 rows, and of 8 columns
    least=("i4", 2),  # the exponent of their subnormal numbers
    depth="u4",
    length="u4",  # the terms that are added before each rounding
    kept="i4",  # the bits of fraction that each term keeps,
    fraction="u4",  # and the result. 10 stands for FP16
    is_sparse="u4",
    code_bytes="u4",
)
PREPARED_SETS, PREPARED_WAYS = 64, 8
PREPARED = _record(  # see `asynchronous.prepared`
    job=PRODUCT,
    descriptors=("u4", 4),
    place="u4",  # where those are in a warp,
    condition="u4",  # and the predicate that says whether it adds
    truth="u4",
    pc="u4",
    first_warp="u4",
)
WORKER = _record(
    zeros=("u1", 64),  # what the threads that do not run a load read,
    sink=("u1", 64),  # and where they store
    stretches=(STRETCH, 1 << STRETCH_BITS),
    stretch="u8",  # the address of the one that is being checked; 0 if it cannot be remembered
    instructions="u8",
    latencies="u8",
    allocations="u8",
    constants="u8",
    warps="u8",
    blocks="u8",
    global_shadows="u8",  # an address for each allocation, or 0
    released_at="u8",  # for each cluster, when one of its threads last wrote a flag in global memory
    local_shadow="u8",  # the distance from a byte of local memory to the byte that says whether it was written
    log="u8",  # of the block that is being recorded for the cycle model, or 0
    logged_block="u8",
    counts="u8",  # the address of how much more often each instruction has run than the one before it, or 0
    next_gang="u8",  # the address of a counter that all workers share
    gang_count="u8",
    gang="u8",
    watched_gang="u8",
    actor_knows="u8",
    stored="u8",  # the address of what a store writes, lane after lane
    budget="u8",
    executed="u8",
    gang_started_at="u8",
    forbidden=REGISTER_SET,
    bank_sizes=("u4", BANKS),
    grid=("u4", 3),
    cluster=("u4", 3),
    threads="u4",
    block_warps="u4",
    cluster_warps="u4",
    gang_warps="u4",
    cluster_blocks="u4",
    gang_blocks="u4",
    clock_length="u4",
    instruction_count="u4",
    entry="u4",
    registers="u4",  # that its code names,
    declared_registers="u4",  # and that each thread starts with
    shared_size="u4",
    local_size="u4",
    frame_size="u4",
    has_swaps="u4",
    allocator_at="u4",  # 0 if the kernel has none
    allocator=("u1", (2, ALLOCATOR_BYTES)),  # what the driver's entry code puts there, in even and in odd blocks
    has_shadow="u4",
    checks_hazards="u4",
    checks_races="u4",
    checks_uninitialised="u4",
    watched_warp="u4",
    is_announced="u4",  # the watched warp's next step
    live_warps="u4",
    current="u4",
    turn="u4",  # the instructions that the current warp may still run
    lanes="u4",
    changes_nothing="u4",  # the store that is being checked
    has_polled="u4",  # the last action asked for something in vain
    idle_rounds="u4",  # in which no warp did more than that
    time="u4",  # for the order of a warp's threads, and of flags in global memory
    actor=TOUCH,  # the access that is being checked
    fault=FAULT,
    product=PRODUCT,
    prepared=(PREPARED, (PREPARED_SETS, PREPARED_WAYS)),
    columns=("f4", (32 * MOST_DEPTH, 2, 4)),  # room for its B in another order,
    column_exponents=("i2", (32 * MOST_DEPTH, 2, 4)),
    rows=("f4", (MOST_DEPTH, LANES)),  # for one tile of its A,
    row_exponents=("i2", (MOST_DEPTH, LANES)),
    values=("f4", (64 + 256) * 32),  # and for the factors that it has decoded
)


def aligned(count: int, shape: Any = np.uint8) -> NDArray[Any]:
    """Zeros that start at a cache line."""
    size = count * np.dtype(shape).itemsize
    try:
        raw = np.zeros(size + 128, np.uint8)
    except (MemoryError, ValueError):
        raise Error(f"this machine has no room for {size:,} bytes") from None
    start = -raw.ctypes.data % 64
    array: NDArray[Any] = raw[start : start + size].view(shape)
    return array


def offset_in_warp(file: str, number: int | None) -> int:
    """Without a number, where RZ or PT is read."""
    assert WARP.fields
    return int(WARP.fields[file][1]) + (FILE_SIZES[file] if number is None else number) * (
        4 * LANES if file == "R" else 4
    )


def block_of(warp: Pointer) -> Pointer:
    return warp.block.follow(BLOCK)


def mask_of(truths: Traced) -> Traced:
    return truths.spread(LANES).view(U32)


def set_lanes(place: Pointer, lanes: Traced, value: Operand) -> None:
    old = place.get()
    place.set(where(lanes.view(BOOL), value.to(old.type) if isinstance(value, Traced) else value, old))


def fail(code: NativeCode, worker: Pointer, status: Status | Traced, **facts: Traced | int) -> None:
    for name, fact in facts.items():
        getattr(worker.fault, name).set(fact)
    code.give(status)
