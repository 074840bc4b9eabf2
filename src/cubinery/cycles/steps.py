"""What one instruction asks of a multiprocessor, in the form that the simulator runs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from cubinery.native.kinds import NativeRecord

SUB_CORES, LANES = 4, 32
SECTOR, LINE = 32, 128  # bytes
WARPGROUP_BOARD = 6  # HGMMA's `gsb0`, which is counted here as a seventh scoreboard

# A sub-core's pipes. The last three are queues in front of units that the sub-cores share; global and local memory
# have one of their own in front of the load/store unit.
_OWN_PIPES = ("none", "alu", "fma", "imad", "half", "double", "tensor", "tensor memory", "function", "uniform")
PIPES = (*_OWN_PIPES, "load/store", "shared double", "shared load/store")
TENSOR, FIRST_QUEUE, GLOBAL_QUEUE = PIPES.index("tensor"), PIPES.index("load/store"), len(PIPES) - 1
RESOURCES = ("issue", *PIPES[1:], "register banks", "L2", "DRAM", "stores to L2", "atomics", "TMA", "instruction fetch")
BANK_READS, L2, DRAM, STORES, ATOMICS, TMA, FETCH = range(len(PIPES), len(RESOURCES))


class Cause(IntEnum):
    """Why a scheduler issues nothing."""

    BUSY_PIPE = 0
    MEMORY_QUEUE = auto()
    STALL_COUNT = auto()
    BRANCH = auto()
    REGISTER_BANK = auto()
    GLOBAL_MEMORY = auto()
    SHARED_MEMORY = auto()
    OPERAND_READ = auto()
    OTHER_LATENCY = auto()
    BARRIER = auto()
    BLOCK_START = auto()
    MBARRIER = auto()
    TENSOR_PRODUCT = auto()
    INSTRUCTION_CACHE = auto()

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class WarpState(IntEnum):
    """What a warp does in a cycle, by Nsight Compute's names."""

    SELECTED = 0
    NOT_SELECTED = auto()
    WAIT = auto()
    BRANCH_RESOLVING = auto()
    MATH_PIPE_THROTTLE = auto()
    MIO_THROTTLE = auto()
    LG_THROTTLE = auto()
    TEX_THROTTLE = auto()
    DISPATCH_STALL = auto()
    SHORT_SCOREBOARD = auto()
    LONG_SCOREBOARD = auto()
    BARRIER = auto()
    MEMBAR = auto()
    GMMA = auto()
    NO_INSTRUCTION = auto()
    DRAIN = auto()


CAUSES, STATES = tuple(each.label for each in Cause), tuple(each.name.lower() for each in WarpState)


class IssueKind(IntEnum):
    PLAIN = 0  # its stall count says all
    VARIABLE = auto()
    QUEUED = auto()
    COPY = auto()  # LDGSTS
    COMMIT = auto()  # of a group of copies
    WARPGROUP = auto()
    COUNT = auto()  # DEPBAR
    BARRIER = auto()
    FENCE = auto()  # MEMBAR
    AFTER_COPIES = auto()  # an arrival on an mbarrier once they have landed
    BULK = auto()  # TMA. One thread of a block issues these three
    COMMAND = auto()  # tcgen05
    AFTER_COMMANDS = auto()


class Traffic(NamedTuple):
    """What one memory instruction moves, on average, each time that a warp issues it."""

    wavefronts: float = 0  # passes over the banks of shared memory,
    fewest_wavefronts: float = 0  # and how many there would be without conflicts
    lines: float = 0  # passes through the L1 cache
    sectors: float = 0
    fewest_sectors: float = 0  # that would hold the same bytes
    l2_sectors: float = 0
    dram_sectors: float = 0
    reaches_l2: float = 0  # how often, if it runs, it waits for L2 or beyond
    reaches_dram: float = 0


@dataclass(slots=True, eq=False)
class IssueStep(NativeRecord):
    place: int  # its index in the function
    stall: int  # cycles until its warp can issue again
    waits: int = 0  # a bit for each scoreboard
    read_board: int = -1
    write_board: int = -1
    kind: IssueKind = IssueKind.PLAIN
    pipe: int = 0
    occupies: float = 0  # cycles of its pipe, or of the unit behind its queue, if it needs only one pass there
    passes: float = 0  # over the banks of shared memory or L1, where no launch says how many
    usual_passes: int = 0  # that its latency allows for
    even: int = 0  # the registers that it reads from each bank,
    odd: int = 0
    cold_even: int = 0  # and when another warp has had the reuse cache
    cold_odd: int = 0
    latency: float = 0
    lingers: int = 0  # after it has left its queue, until it has read its last register
    cause: Cause = Cause.OTHER_LATENCY  # of waiting for its result,
    state: WarpState = WarpState.SHORT_SCOREBOARD  # and the state of a warp that does
    throttle: WarpState = WarpState.MATH_PIPE_THROTTLE
    stores: bool = False
    is_cached: bool = False  # L1 may answer it
    l2_sectors: float = 0  # these four are those of its `Traffic`
    dram_sectors: float = 0
    reaches_l2: float = 0
    reaches_dram: float = 0
    number: int = 0  # of its barrier, or of the scoreboard that it counts
    count: int = 0  # the warps that its barrier expects (0 for all), or the groups that it leaves pending
    arrives: bool = False  # at its barrier,
    blocks: bool = False  # and waits there
    operations: int = 0  # arithmetic, for the whole warp
