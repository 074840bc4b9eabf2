"""mbarriers, and the fences that go with them.

The state is the 64-bit word in shared memory, as ptxas's code sets it up and reads it: 2^20 less the count of arrivals
in bits 1-20, the bytes that are pending in bits 21-41, 2^20 less the arrivals that are pending in bits 43-62, and the
phase in bit 63. A phase ends when nothing is pending.

Before sm_90 it is 2^30 less the count in the low half, and in the high half 2^31 less the pending arrivals, which
carries into the phase. Threads poll that with plain loads.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from cubinery.arch.forms import bits_of
from cubinery.cycles.machine import RecordedKind
from cubinery.emulator.asynchronous.context import ActionContext, Actor, Clock, SharedPlace, Stop
from cubinery.emulator.asynchronous.registry import Action, ActionSource, Handover, action
from cubinery.emulator.operands import NotEmulated, Op
from cubinery.emulator.state import (
    ALLOCATOR_BYTES,
    MOST_MBARRIERS,
    PHASE_ENDS,
    RANK_SHIFT,
    AccessKind,
    Agent,
    block_of,
    mask_of,
)
from cubinery.native.code import shape_of
from cubinery.native.values import U32, where

_RANGE = 1 << 20
_SIZE = 8
# The arrivals and the bytes that each kind adds: a number, and a multiple of its register.
_ARRIVALS = {
    "A1T0": (1, 0, 0, 0),
    "ART0": (0, 1, 0, 0),
    "A0T1": (0, 0, 1, 0),
    "A0TR": (0, 0, 0, 1),
    "A0TX": (0, 0, 0, -1),
}


def _fields(word: int) -> tuple[int, int, int, int]:
    """The phase, the count, and the arrivals and bytes that are pending."""
    return word >> 63, -(word >> 1) % _RANGE, -(word >> 43) % _RANGE, ((word >> 21) + _RANGE) % (2 * _RANGE) - _RANGE


class Mbarrier:
    def __init__(self, context: ActionContext, place: SharedPlace, agent: int) -> None:
        self._context, self.place, self._agent = context, place, agent
        self._word = context.shared[place.block][place.offset : place.offset + _SIZE].data.cast("Q")
        self._phases = 0  # that have ended
        self._gathered, self.passed = np.zeros((2, len(context.knows) if context.has_shadow else 0), np.uint32)
        self._end = context.blocks["phase_ends"][place.block, place.offset // _SIZE % PHASE_ENDS, None].view("u8").data
        self.is_valid, self.ended_by = False, -1  # the warp that ended the last phase
        self.invalidated_at: int | None = None

    @property
    def word(self) -> int:
        return int(self._word[0])

    def set_up(self, word: int) -> None:
        self._word[0], self.is_valid = word, True
        self.passed[:] = self._gathered[:] = 0
        self._context.note_change(self.place.block)

    def invalidate(self) -> None:
        self.is_valid, self.invalidated_at, self._end[0] = False, self._context.pc, 0

    def actor(self) -> Actor:
        """For an access that is over when the current phase is."""
        return Actor(self._agent, self._phases + 1, self._context.knows)

    def note(self, kind: RecordedKind) -> None:
        """A signal is for the current phase, and a wait was for the one before."""
        if journal := self._context.journal:
            self._context.note(kind, journal.phase(self.place.offset, self._phases - (kind == RecordedKind.WAIT)))

    def update(self, arrivals: int, size: int, knows: Clock | None = None, *, drops: bool = False) -> None:
        """Expect `size` more bytes, or fewer, and then arrive."""
        phase, count, pending, waiting = _fields(self.word)
        if arrivals > pending:
            raise Stop(f"more arrivals than expected at {self}", "check its count, and who arrives in each phase")
        count, pending, waiting = count - (arrivals if drops else 0), pending - arrivals, waiting + size
        if abs(waiting) >= _RANGE:
            raise Stop(f"{self} cannot count {waiting:,} bytes", f"the limit is {_RANGE - 1:,}")
        self.note(RecordedKind.SIGNAL if self.place.block == self._context.block else RecordedKind.REMOTE_SIGNAL)
        if knows is not None and self._context.has_shadow:
            np.maximum(self._gathered, knows, out=self._gathered)
        if not pending and not waiting:
            phase, pending, self._phases = phase ^ 1, count, self._phases + 1
            self._context.note_change(self.place.block)
            self.ended_by = self._context.warp
            self._end[0] = self.ended_by << 32 | self.place.offset + 1
            if self._context.has_shadow:
                self._gathered[self._agent] = self._phases
                self.passed[:] = self._gathered
        self._word[0] = phase << 63 | -pending % _RANGE << 43 | waiting % (2 * _RANGE) << 21 | -count % _RANGE << 1

    def __str__(self) -> str:
        phase, count, pending, waiting = _fields(self.word)
        rank = self.place.block % self._context.cluster_blocks
        size = f"{waiting:,} bytes pending" if waiting >= 0 else f"{-waiting:,} more bytes than expected"
        state = f"in phase {self._phases}, of parity {phase}, with {pending} of {count} arrivals and {size}"
        return f"the mbarrier at {rank << RANK_SHIFT | self.place.offset:#x} ({state})"


class _Mbarriers(dict[SharedPlace, Mbarrier]):
    """Those of one cluster."""


class _Addresses(dict[int, Mbarrier]):
    """Those of one block that it has used."""


def _slot(context: ActionContext, place: SharedPlace) -> Mbarrier:
    known = context.remembered(_Mbarriers, place.block // context.cluster_blocks)
    if place not in known:
        if context.has_shadow and len(known) == MOST_MBARRIERS * context.cluster_blocks:
            raise Stop(f"races are checked for up to {MOST_MBARRIERS} mbarriers in a block")
        known[place] = Mbarrier(context, place, len(Agent) * context.cluster_warps + len(known))
        start = int(context.state["allocator_at"])
        known[place].is_valid = 0 < start <= place.offset < start + ALLOCATOR_BYTES
    return known[place]


def mbarrier_at(context: ActionContext, address: int, *, is_own: bool = False) -> Mbarrier:
    """One that has been set up, and that the warp knows to be."""
    own = context.remembered(_Addresses, context.block)
    if not (found := own.get(address)):
        found = _slot(context, context.place(address, _SIZE, _SIZE, is_own=is_own))
        if address >> RANK_SHIFT == context.block % context.cluster_blocks:
            own[address] = found
    if not found.is_valid:
        places = [] if found.invalidated_at is None else [("invalidated by", found.invalidated_at)]
        raise Stop(f"no mbarrier is set up at {address:#x}", "set it up, and pass a barrier before it is used", *places)
    if context.checks_races:
        context.touch(*found.place, _SIZE, AccessKind.SIGNAL, context.thread())
    return found


def _set_up(statement: ActionSource) -> Action:
    statement.which("64")
    [address], (result, value) = statement.addresses, statement.registers

    def run(context: ActionContext) -> None:
        barrier = _slot(context, context.place(context.location(address), _SIZE, _SIZE, is_own=True))
        if context.has_shadow:
            context.touch(*barrier.place, _SIZE, AccessKind.WRITE, context.thread())
        old, word = barrier.word, context.pair(value)
        barrier.set_up(word)
        context.set_uniform(result, old)

    return run


def _invalidate(statement: ActionSource) -> Action:
    statement.which("IV")

    def run(context: ActionContext) -> None:
        for address, _ in context.groups(statement.addresses[0]):
            _slot(context, context.place(address, _SIZE, _SIZE, is_own=True)).invalidate()

    return run


def _arrive(statement: ActionSource) -> Action:
    """Each thread gets the word as it was before. With .TMASK, the low half says which threads came with it."""
    statement.ignore("TRANS64")
    [address], (result, operand) = statement.addresses, statement.registers
    arrivals, more_arrivals, size, more_size = statement.choose(_ARRIVALS, (1, 0, 0, 1))
    is_own, drops, gives_mask = not statement.has("RED"), statement.has("OPTOUT"), statement.has("TMASK")

    def run(context: ActionContext) -> None:
        values, results = context.rows(operand)[0].tolist(), context.rows(result)
        for location, lanes in context.groups(address):
            barrier = mbarrier_at(context, location, is_own=is_own)
            first, knows = barrier.word, context.released() if context.has_shadow else None
            for lane in bits_of(lanes):
                if result.base is not None:
                    low = lanes if gives_mask else barrier.word & 0xFFFFFFFF
                    results[:, lane] = low, (first if gives_mask else barrier.word) >> 32
                barrier.update(
                    arrivals + more_arrivals * values[lane], size + more_size * values[lane], knows, drops=drops
                )

    return run


@lru_cache(64)
def _top_bits(data: bytes) -> int:
    return sum(byte >> 7 << at for at, byte in enumerate(data))


@action("SYNCS.PHASECHK", Handover.POLL)
def check_phase(statement: ActionSource) -> Action:
    """True if the phase with the parity in bit 31 has ended: that is, if the current one has the other."""
    statement.ignore("PHASECHK", "TRANS64", "TRYWAIT")
    statement.need(addresses=1, registers=2)
    [address], (result, operand) = statement.addresses, statement.registers

    def run(context: ActionContext) -> None:
        odd, passed = _top_bits(context.rows(operand).tobytes()[3::4]), 0
        for location, lanes in context.groups(address):
            barrier = mbarrier_at(context, location, is_own=True)
            if own := lanes & (~odd if barrier.word >> 63 else odd):
                passed |= own
                barrier.note(RecordedKind.WAIT)
                if barrier.ended_by == context.warp:  # on a GPU that took time, in which the others would see it too
                    context.state["turn"] = 0
                if context.has_shadow:
                    np.maximum(context.knows, barrier.passed, out=context.knows)
        context.set_truths(result, passed)
        if passed:
            context.warps["yields"][context.warp] = 0
        else:
            context.fail_poll(lambda: f"a phase of parity {barrier.word >> 63} to end on {barrier}")

    return run


def pass_ended_phase(op: Op) -> None:
    """The usual poll needs no Python: all threads ask for a phase that another warp has ended, and nothing keeps
    account."""
    op.ignore("PHASECHK", "TRANS64", "TRYWAIT")
    code, worker, (address, parity) = op.code, op.worker, op.exactly(2)
    addresses = address.address().to(U32)
    location = op.first_lane(addresses)
    offset = where(location >> RANK_SHIFT == 0, location, location - op.warp.shared_base.get())
    end = block_of(op.warp).phase_ends[offset // _SIZE % PHASE_ENDS]
    is_known = (end.place.get() != 0) & (end.place.get() == offset + 1) & (end.warp.get() != worker.current.get())
    with code.when(is_known & (worker.has_shadow.get() == 0) & (worker.log.get() == 0)):
        phase = op.warp.shared.follow(shape_of(U32))[offset // 4 + 1].get()
        with code.when(mask_of((addresses != location) | ((parity.bits() ^ phase) >> 31 == 0)) & op.lanes == 0):
            op.warp.yields.set(0)
            op.predicates(code.constant(1) != 0)
            op.finish()
            code.give()


@action("SYNCS")
def synchronise(statement: ActionSource) -> Action:
    make = statement.choose({"EXCH": _set_up, "CCTL": _invalidate, "ARRIVE": _arrive})
    if not statement.addresses:
        raise NotEmulated("no address")
    return make(statement)


class _Gathered(dict[int, Clock]):
    """What those that have arrived at each of a block's older mbarriers knew."""


@action("ATOMS.ARRIVE")
def arrive_at_older(statement: ActionSource) -> Action:
    """ATOMS.ARRIVE, and ARRIVES there. A poll cannot be told from another load, so a phase's end orders the whole
    block."""
    statement.ignore("ARRIVE", "LDGSTSBAR", "64")
    results = statement.registers[:1]

    def run(context: ActionContext) -> None:
        knows, gathered = context.released(), context.remembered(_Gathered, context.block)
        if not results:
            knows[context.agent(Agent.COPIES)] = context.close_group(Agent.COPIES)
        for location, lanes in context.groups(statement.addresses[0]):
            block, offset = context.place(location, _SIZE, _SIZE, is_own=True)
            halves = context.shared[block][offset : offset + _SIZE].view(np.uint32)
            if context.has_shadow:
                context.touch(block, offset, _SIZE, AccessKind.POLLED, context.thread())
            gathered[offset] = np.maximum(gathered.get(offset, knows), knows)
            for lane in bits_of(lanes):
                for each in results:
                    context.rows(each)[:, lane] = halves
                low, high = int(halves[0]), int(halves[1]) + 1
                halves[1] = (high if high % (1 << 31) else high + (1 << 30) + low) % (1 << 32)
                for warp in (
                    ()
                    if high % (1 << 31)
                    else range(block * context.cluster_warps, (block + 1) * context.cluster_warps)
                ):
                    np.maximum(context.clocks[warp], gathered[offset], out=context.clocks[warp])

    return run


@action("ARRIVES")
def arrive_after_copies(statement: ActionSource) -> Action:
    """Once the warp's LDGSTS have landed, each thread arrives; or takes back the one byte that it had announced."""
    if "SYNCS" not in statement.target.opcodes:
        return arrive_at_older.make(statement)
    statement.ignore("LDGSTSBAR", "64")
    arrivals, size = statement.choose({"ARVCNT": (1, 0), "TRANSCNT": (0, -1)})

    def run(context: ActionContext) -> None:
        knows = context.released()
        knows[context.agent(Agent.COPIES)] = context.close_group(Agent.COPIES)
        for location, lanes in context.groups(statement.addresses[0]):
            barrier = mbarrier_at(context, location, is_own=True)
            for _ in range(lanes.bit_count()):
                barrier.update(arrivals, size, knows)

    return run


@action("FENCE", Handover.FOR_RACES)
def fence(statement: ActionSource) -> Action:
    """.T waits for the warp's stores to tensor memory. .S shows TMA and the tensor cores the writes that it knows."""
    statement.ignore("VIEW", "ASYNC")
    space = statement.which("S G T")

    def run(context: ActionContext) -> None:
        knows, count = context.knows, context.cluster_warps
        if space == "T":
            knows[context.agent(Agent.STORES)] = context.close_group(Agent.STORES)
        elif space == "S":
            knows[Agent.FENCED * count : (Agent.FENCED + 1) * count] = context.released()[:count]

    return run
