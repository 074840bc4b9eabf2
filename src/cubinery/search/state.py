"""A loop while it is being searched: its order, its registers, its scoreboards, and how each instruction is spelled."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Annotated

from cubinery.native.kinds import Array, Int32, NativeRecord

TICK = 16  # parts of a cycle
REGISTERS = 528  # of all files, numbered as in `isa.effects`
BOARDS, GROUPS, QUEUE = 7, 8, 8  # the last board counts the groups of warpgroup MMAs
MOST_PIPES, MOST_UNITS, MOST_RENAMED, NO_SLOT = 16, 64, 8, 3


class Service(IntEnum):
    """What an instruction needs besides its pipe."""

    NONE = 0
    LATENCY = auto()
    QUEUE = auto()
    COPY = auto()
    COMMIT = auto()
    COUNT = auto()
    BARRIER = auto()
    WARPGROUP = auto()


class Freedom(IntEnum):
    """The kinds of change, as bits."""

    ORDER = 1
    SCOREBOARDS = 2
    REGISTERS = 4
    PIPES = 8


class ValueUse(NativeRecord):
    """One register that an instruction reads or writes."""

    value: Int32
    port: Int32
    is_late: Int32  # it is read some time after the issue
    slot: Int32  # of the reuse cache; or negative, if it takes no time of a bank


@dataclass(slots=True, eq=False)
class Spelling(NativeRecord):
    """An instruction in one of the forms that give the same bits. Times are ticks, but for stall counts."""

    first: int  # of its uses, which are its reads,
    first_write: int  # and then its writes
    end: int
    takes: int  # what orders instructions besides registers: it reads these,
    makes: int  # and writes these
    signals: int  # what is complete when its scoreboard falls,
    awaits: int  # and what must be before it is issued
    service: Service
    pipe: int
    occupies: int
    latency: int
    l2: int  # of its multiprocessor's way to L2
    lingers: int
    before: int  # the least stall counts round it
    after: int
    unit: int
    gaps: int  # where its row of those starts; negative if it has none
    reader: int  # its class in the queue of operands, as a bit,
    writer: int  # and in that of results
    behind_readers: int  # the classes that it cannot overtake there
    behind_writers: int
    slot0: int  # the first value in each slot of the reuse cache
    slot1: int
    slot2: int
    caches: bool
    counted: int  # the board that it counts,
    pending: int  # and the groups that it leaves there


class DraftNode(NativeRecord):
    """An instruction."""

    spelling: int
    other: int  # its other spelling; negative if it has none
    position: int
    low: int  # the positions that it may have
    high: int
    is_wide: bool  # a result must not newly overlap an operand
    read_board: int  # negative if it has none
    write_board: int
    chooses_read: bool
    chooses_write: bool
    kept_waits: int
    stall: int  # these two follow from the rest
    waits: int


class DraftValue(NativeRecord):
    """What one register holds, from a write to its last read in the same block."""

    web: int  # negative if it must stay in its register
    writer: int  # negative if it comes from before the block,
    start: int  # which starts here
    end: int  # where the block ends if it outlives that, and else -1
    first_user: int
    last_user: int
    following: int  # the next value in the same register


class Web(NativeRecord):
    """Values that wide operands tie together. They lie side by side in the array."""

    first: int
    end: int
    alignment: int
    lowest: int  # the shifts from its first place that keep it in its file
    highest: int
    shift: int


class Usage(NativeRecord):
    """What has lately been done to a register."""

    written: int  # by the clock of the stall counts
    write_port: Int32
    read_port: Int32
    read: int
    writing: Int32  # the boards that guard that
    reading: Int32
    writers: int  # the classes of those instructions
    readers: int


class Counter(NativeRecord):
    """A scoreboard."""

    falls: int
    signals: int
    raised: int
    groups: Annotated[Array[int], GROUPS]
    count: int
    registers: Annotated[Array[Int32], 2 * REGISTERS]


class Draft(NativeRecord):
    order: Array[Int32]
    length: int
    nodes: Array[DraftNode]
    spellings: Array[Spelling]
    uses: Array[ValueUse]
    values: Array[DraftValue]
    users: Array[Int32]
    webs: Array[Web]
    register_of: Array[Int32]
    is_free: Array[Int32]  # for each register, whether a web may move there
    tenants: Annotated[Array[int], REGISTERS]  # the first value in each
    distances: Array[Int32]  # three tables of ports by ports: read after write, write after write, write after read
    ports: int
    gaps: Array[Int32]
    freedom: int
    # One warp stands for all of its scheduler. The others fill its waits, so those count only in part.
    share: int  # in ticks to the cycle
    stretch: int  # the same for latencies
    queue_depth: int
    address_ticks: int
    release: int
    barrier: int
    branch: int
    # The state of that warp.
    clock: int  # the sum of its stall counts
    now: int
    usage: Annotated[Array[Usage], REGISTERS]
    counters: Annotated[Array[Counter], BOARDS]
    pipes: Annotated[Array[int], MOST_PIPES]
    queued: Annotated[Array[int], MOST_PIPES]
    queues: Annotated[Array[int], MOST_PIPES * QUEUE]
    not_before: Annotated[Array[int], MOST_UNITS]
    memory: int
    l2: int
    tensor: int
    drained: int
    copied: int
    # The search's own.
    random: int
    stamp: int
    read_marks: Array[int]
    write_marks: Array[int]
    saved: Array[Int32]  # the order, where the last move changed it
    dragged: Array[Int32]
    changed_low: int
    changed_high: int
    renamed: int
    renamed_webs: Annotated[Array[int], MOST_RENAMED]
    renamed_shifts: Annotated[Array[int], MOST_RENAMED]

    def below(self, limit: int) -> int:
        """A random number."""
        self.random = self.random * 6364136223846793005 + 1442695040888963407
        return (self.random >> 32 & 0xFFFFFFFF) * limit >> 32
