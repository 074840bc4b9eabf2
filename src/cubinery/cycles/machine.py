"""What the simulator is given, what it keeps, and what it counts. Times are cycles of the multiprocessor."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Annotated

from cubinery.cycles.steps import CAUSES, PIPES, RESOURCES, STATES, SUB_CORES, WARPGROUP_BOARD, IssueStep
from cubinery.native.kinds import Array, Int32, NativeRecord

MOST_WARPS, MOST_BLOCKS, MOST_QUEUED, MOST_GROUPS = 64, 32, 16, 64
CLUSTER_BARRIER = 16  # after the block's own
# An element of a path is the index of a step, with these flags.
TAKEN, INERT, STEP_BITS = 1 << 30, 1 << 29, (1 << 29) - 1
# A line of memory is its region, its number there, and a bit for each sector.
REGION_LOW, SECTOR_BITS = 44, 4


class RecordedKind(IntEnum):
    ACCESS = 0
    ATOMIC = auto()
    SIGNAL = auto()  # of a phase of an mbarrier
    REMOTE_SIGNAL = auto()
    WAIT = auto()
    BARRIER = auto()  # its number and size, where those are in registers
    COMMAND = auto()  # a tcgen05 instruction has run, with this descriptor
    FAILED_POLL = auto()  # the simulator never sees these


class RecordedEvent(NativeRecord):
    """What the emulator saw an instruction do."""

    position: Int32  # in the path of its warp
    kind: Int32
    value: Int32  # the passes of an access, the rows of a box, a phase, or a barrier
    first: Int32  # of its lines
    count: Int32  # of its lines, or of a barrier's warps


class WarpWork(NativeRecord):
    path: Array[Int32]
    length: int
    events: Array[RecordedEvent]  # the last lies beyond the path. Without any, the steps' own figures count
    role: int


class BlockWork(NativeRecord):
    warps: Array[WarpWork]
    warp_count: int
    lines: Array[int]
    signals: Array[int]  # that each phase of an mbarrier needs
    phase_count: int
    fetched: float  # the bytes that TMA fetches for a block of its cluster, for each that it asks for,
    landed: float  # and those that arrive in it


class MemoryRegion(NativeRecord):
    """An allocation. The shares are of the sectors that are new to this multiprocessor."""

    is_private: bool  # blocks do not use the same parts of it
    fetched: float  # from DRAM by this one, and not by another or before the launch
    awaited: float  # from DRAM, whoever fetches them
    written: float  # to DRAM before the launch ends
    distinct: float  # that no other multiprocessor uses at the time


class CacheEntry(NativeRecord):
    """Both caches take a line for present while less than their size has been filled since its last use."""

    key: int
    l1_stamp: int
    l2_stamp: float
    l1_counted: int  # when it last counted as a fill
    l2_counted: float
    arrives: float
    in_l1: Int32
    in_l2: Int32
    dirty: Int32
    was_evicted: Int32


class CodeLine(NativeRecord):
    stamp: int
    arrives: float


class Tally(NativeRecord):
    """Of one instruction."""

    issues: float
    lost: Annotated[Array[float], len(CAUSES)]  # cycles of its scheduler
    awaited: Annotated[Array[float], len(CAUSES)]  # the same, where others waited for it
    states: Annotated[Array[float], len(STATES)]  # cycles of the warps that were to issue it next
    l2_sectors: float
    dram_sectors: float
    requests: float
    reaches_l2: float
    reaches_dram: float


class Issued(NativeRecord):
    time: float
    sub_core: int
    warp: int
    place: int
    done: float


class Hold(NativeRecord):
    """Something that a warp waits for."""

    time: float
    cause: int
    state: int
    by: int  # the step, or -1

    def raise_to(self, time: float, cause: int, state: int, by: int) -> None:
        if time > self.time:
            self.time, self.cause, self.state, self.by = time, cause, state, by


class Scoreboard(NativeRecord):
    hold: Annotated[Hold, 1]
    phase: int  # of an mbarrier that it also waits for, or -1
    raised: int
    groups: Annotated[Array[float], MOST_GROUPS]  # when each of the latest is done


class MbarrierPhase(NativeRecord):
    missing: int
    ends: float


class SimulatedWarp(NativeRecord):
    work: WarpWork
    team: Team
    core: SubCore
    number: int
    slot: int
    is_live: bool
    is_first: bool  # of its block
    at: int
    next_event: int
    step: IssueStep
    index: int  # of that step,
    previous: int  # and of the one before
    issued: float
    stalled: float  # until its stall count ends,
    resumes: float  # and a branch is resolved
    ready: float
    held: Annotated[Hold, 1]  # by anything but the scoreboards of its step
    last: Annotated[Hold, 1]  # what makes it as late as it is
    barrier: int  # that it waits at, or -1
    throttled: float  # what its pipe had refused when it last issued
    copied: float  # when its copies have landed,
    drained: float  # its accesses have left the queue,
    stored: float  # and its stores are in L2
    passed: Annotated[Array[int], CLUSTER_BARRIER + 1]
    boards: Annotated[Array[Scoreboard], WARPGROUP_BOARD + 1]


class BarrierState(NativeRecord):
    arrived: int
    opens: float
    openings: int


class Team(NativeRecord):
    """A place for a block."""

    work: BlockWork
    warps: Array[SimulatedWarp]
    phases: Array[MbarrierPhase]
    number: int
    live: int
    ends: float
    barriers: Annotated[Array[BarrierState], CLUSTER_BARRIER + 1]


class SubCore(NativeRecord):
    number: int
    count: int
    warps: Annotated[Array[SimulatedWarp | None], MOST_WARPS]  # the youngest first
    last: SimulatedWarp | None
    chosen: SimulatedWarp | None
    now: float  # its first free cycle,
    time: float  # and when the chosen warp can issue
    even: float
    odd: float
    tensor: float
    operands: float  # the passes over shared memory that its products have made room for
    pipes: Annotated[Array[float], len(PIPES)]
    throttled: Annotated[Array[float], len(PIPES)]  # the cycles in which each has refused
    queued: Annotated[Array[int], len(PIPES)]
    queues: Annotated[Array[float], len(PIPES) * MOST_QUEUED]  # when the latest instructions leave


class Timings(NativeRecord):
    """Those of `Pipelines` and of the chip, for one multiprocessor's share of it."""

    taken_branch: float
    barrier: float
    block_start: float
    memory_queue: int
    address_cycles: float
    operand_release: float
    wavefront_cycles: float
    store_cycles: float
    port_cycles: float  # for a sector, as are the next two
    l2_cycles: float
    dram_cycles: float
    atomic_cycles: float
    row_cycles: float
    fetch_cycles: float
    queueing: float
    l2_latency: float  # beyond L1's,
    dram_latency: float  # and beyond L2's
    remote_latency: float
    l1_lines: int
    l2_sectors: float
    code_lines: int
    stretch: float  # of every variable latency
    jitter: float
    stagger: float  # the most by which a warp starts late


class SimulatedMachine(NativeRecord):
    timings: Timings
    steps: Array[IssueStep]
    tallies: Array[Tally]
    role_states: Array[float]
    blocks: Array[BlockWork | None]  # in the order in which they start
    block_count: int
    finished: Array[float]  # when each has ended
    regions: Array[MemoryRegion]
    cache: Array[CacheEntry]
    cache_mask: int
    code: Array[CodeLine]  # only where the instruction cache is too small
    timeline: Array[Issued]
    timeline_room: int
    copies: float  # each sub-core stands for so many, and its use of what they share counts as often
    bulk_copies: float  # the same for what a block does once
    repeats: bool
    core_count: int
    team_count: int
    random: int
    started: int  # blocks,
    ended: int
    warps_started: int
    laps: int
    issues: int
    timeline_count: int
    now: float
    l1_fills: int
    l2_fills: float
    code_fills: int
    product_passes: float  # over shared memory
    dram_load: float
    loaded_at: float
    busy: Annotated[Array[float], len(RESOURCES)]
    free: Annotated[Array[float], len(RESOURCES)]  # when each that the sub-cores share is
    even: float
    odd: float
    cores: Annotated[Array[SubCore], SUB_CORES]
    teams: Annotated[Array[Team], MOST_BLOCKS]

    def occupy(self, resource: int, time: float, cycles: float) -> float:
        """When it starts on this work."""
        start = max(time, self.free[resource])
        self.free[resource] = start + cycles
        self.busy[resource] += cycles
        return start

    def chance(self) -> float:
        """From 0 to 1."""
        self.random = self.random * 6364136223846793005 + 1442695040888963407
        return (self.random >> 40 & 0xFFFFFF) / 0x1000000
