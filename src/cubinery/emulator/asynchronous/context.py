"""What an action sees: the warp that runs it, its cluster's memory, and what the units remember of the gang."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cubinery.arch.forms import bits_of
from cubinery.cycles.machine import RecordedKind
from cubinery.emulator.asynchronous.journal import Journal
from cubinery.emulator.memory import AddressSpace
from cubinery.emulator.shadow import piece_toucher
from cubinery.emulator.state import ALL_LANES, RANK_SHIFT, AccessKind, Agent, Space, Status
from cubinery.isa.operands import Address, Register

Clock = NDArray[np.uint32]
Offsets = NDArray[np.int64]
T = TypeVar("T")
_WORD = 0xFFFFFFFF


class Stop(Exception):
    """A fault of the kernel. `places` are the other instructions, each with the words that go before it.

    With a `status`, the facts are in the worker's FAULT instead.
    """

    def __init__(self, message: str = "", hint: str = "", *places: tuple[str, int], status: Status | None = None):
        self.message, self.hint, self.places, self.status = message, hint, places, status


class Poll(NamedTuple):
    pc: int
    what: Callable[[], str]


class Actor(NamedTuple):
    """An access is made in a phase of an agent, after all that `knows` has."""

    agent: int
    phase: int
    knows: Clock


class SharedPlace(NamedTuple):
    """In shared memory. The block is counted through the gang."""

    block: int
    offset: int


class Gang(NamedTuple):
    """A worker's arrays."""

    worker: NDArray[Any]
    blocks: NDArray[Any]
    warps: NDArray[Any]
    shared: NDArray[np.uint8]
    knows: list[Clock]
    memory: AddressSpace
    next_gang: NDArray[np.uint64]


class ActionContext:
    """Warps and blocks are numbered through the gang."""

    def __init__(self, gang: Gang) -> None:
        self.worker = gang.worker.view(np.uint8).data
        self.state, self.blocks, self.warps = gang.worker[0], gang.blocks, gang.warps
        self.shared, self.memory, self.clocks, self.address = (
            list(gang.shared),
            gang.memory,
            gang.knows,
            gang.worker.ctypes.data,
        )
        self.block_warps, self.cluster_blocks = int(self.state["block_warps"]), int(self.state["cluster_blocks"])
        self.cluster_warps, self.checks_races = int(self.state["cluster_warps"]), bool(self.state["checks_races"])
        self.has_shadow, self.next_gang = bool(self.state["has_shadow"]), gang.next_gang
        self.registers, self._uniforms, self._pcs = (
            self.warps["R"],
            [each.data for each in self.warps["UR"]],
            self.warps["pc"].data,
        )
        self._lanes = gang.worker["lanes"].data
        self._truths = {file: self.warps[file].data for file in ("P", "UP")}
        self.polls: dict[int, Poll] = {}  # by warp
        self.tensor_maps: dict[int, bytes] = {}  # TMA's cache of them, which outlives the gang
        self.products: dict[tuple[int, ...], Any] = {}  # prepared ones, which do too
        self.journal: Journal | None = None
        self._remembered: dict[object, Any] = {}
        self._gang = self.warp = self.block = self.pc = self.mask = -1

    def begin(self) -> None:
        self._gang = -1
        self.tensor_maps.clear()

    def enter(self, gang: int, warp: int) -> None:
        if gang != self._gang:
            self._gang, self._remembered, self.polls = gang, {}, {}
        self.warp, self.block, self.pc = warp, warp // self.block_warps, self._pcs[warp] - 1
        self.mask = self._lanes[0]

    def remembered(self, make: Callable[[], T], key: object = None) -> T:
        """What a unit keeps for as long as the gang runs."""
        if (known := self._remembered.get((make, key))) is None:
            known = self._remembered[make, key] = make()
        return known

    @property
    def lanes(self) -> list[int]:
        return bits_of(self.mask)

    def uniforms(self, register: Register) -> list[int]:
        if register.base is None:
            return [0] * register.width
        return list(self._uniforms[self.warp][register.base : register.base + register.width])

    def pair(self, register: Register) -> int:
        low, high, *_ = self.uniforms(register)
        return low | high << 32

    def set_uniform(self, register: Register, value: int) -> None:
        for index in range(0 if register.base is None else register.width):
            self._uniforms[self.warp][(register.base or 0) + index] = value >> 32 * index & _WORD

    def rows(self, register: Register, warps: int | slice | None = None) -> NDArray[np.uint32]:
        """The registers themselves, by number and lane. For RZ, zeros that nothing else sees."""
        base, rows = register.base or 0, self.registers[self.warp if warps is None else warps]
        own: NDArray[np.uint32] = rows[..., base : base + register.width, :]
        return np.zeros_like(own) if register.base is None else own

    def truth(self, predicate: Register) -> bool:
        """Of a uniform one."""
        return (predicate.base is None or bool(self._truths["UP"][self.warp, predicate.base])) != (
            "!" in predicate.modifiers
        )

    def set_truths(self, predicate: Register, truths: int) -> None:
        if predicate.base is not None:
            file, lanes = self._truths[predicate.file], ALL_LANES if predicate.file == "UP" else self.mask
            file[self.warp, predicate.base] = file[self.warp, predicate.base] & ~lanes | truths & lanes

    def location(self, address: Address) -> int:
        """Its uniform part."""
        return address.offset + sum(self.uniforms(each)[0] for each in address.registers if each.file == "UR") & _WORD

    def groups(self, address: Address) -> Iterable[tuple[int, int]]:
        """Each value that it has, with the threads for which it does."""
        common, first = self.location(address), address.registers[0]
        if first.file != "R" or first.base is None:
            return [(common, self.mask)]
        values, found = (self.rows(first)[0] + np.uint32(common)).tolist(), defaultdict[int, int](int)
        for lane in self.lanes:
            found[values[lane]] |= 1 << lane
        return found.items()

    def block_of_rank(self, rank: int) -> int:
        if rank >= self.cluster_blocks:
            raise Stop(f"the cluster has no block of rank {rank}", f"it has {self.cluster_blocks}")
        block = self.block - self.block % self.cluster_blocks + rank
        if block != self.block and not self.blocks["live_warps"][block] and self.state["checks_hazards"]:
            raise Stop(f"the cluster's block of rank {rank} has exited", "let it wait at the cluster's barrier first")
        return block

    def place(self, address: int, size: int, alignment: int, *, is_own: bool = False) -> SharedPlace:
        """An address that can only be the block's own may leave its rank out."""
        rank, offset = divmod(address, 1 << RANK_SHIFT)
        block = self.block if is_own and not rank else self.block_of_rank(rank)
        if is_own and block != self.block:
            raise Stop(f"{address:#x} is in another block's shared memory", "this instruction reaches only its own")
        if offset % alignment:
            raise Stop(f"misaligned access at {address:#x} of shared memory", f"use a multiple of {alignment}")
        self.check_room(offset + size)
        return SharedPlace(block, offset)

    def check_room(self, end: int) -> None:
        if end > len(self.shared[0]):
            raise Stop(
                f"out-of-bounds access: it reaches byte {end - 1:#x} of shared memory",
                f"the block has {len(self.shared[0]):,} bytes",
            )

    def in_global(self, address: int, size: int) -> NDArray[np.uint8]:
        if size > len(rest := self.memory.rest(address)):
            hint = self.memory.whereabouts(address + size - 1)
            raise Stop(f"out-of-bounds access: it reaches {address + size - 1:#x} of global memory", hint)
        return rest[:size]

    def fail_poll(self, what: Callable[[], str]) -> None:
        """The warp has asked in vain. It sleeps until its block has changed."""
        self.state["has_polled"], self.polls[self.warp] = 1, Poll(self.pc, what)
        self.note(RecordedKind.FAILED_POLL)

    def note(self, kind: RecordedKind, value: int = 0) -> None:
        if self.journal:
            self.journal.note(self.block, self.pc, kind, value)

    def note_copy(self, address: int, starts: Offsets, length: int, is_load: bool) -> None:
        """The address has not been checked yet."""
        if self.journal:
            self.journal.note_copy(self.block, self.pc, starts + address % (1 << 62), length, is_load)

    @property
    def skips_products(self) -> bool:
        return bool(self.journal and self.journal.skips_products)

    def note_change(self, block: int) -> None:
        self.blocks["changes"][block] += 1
        self.state["idle_rounds"] = 0

    @property
    def knows(self) -> Clock:
        return self.clocks[self.warp]

    def agent(self, kind: Agent, warp: int | None = None) -> int:
        return kind * self.cluster_warps + (self.warp if warp is None else warp) % self.cluster_warps

    def thread(self) -> Actor:
        agent = self.agent(Agent.THREADS)
        return Actor(agent, int(self.knows[agent]), self.knows)

    def in_group(self, kind: Agent) -> Actor:
        """For an access in the warp's open group of that kind."""
        return Actor(self.agent(kind), int(self.warps["groups"][self.warp, kind]) + 1, self.knows)

    def close_group(self, kind: Agent, warp: int | None = None) -> int:
        groups = self.warps["groups"][self.warp if warp is None else warp]
        groups[kind] += 1
        return int(groups[kind])

    def released(self, warp: int | None = None) -> Clock:
        """What a warp knows as it signals. What it does next is in a new phase."""
        knows = self.clocks[self.warp if warp is None else warp]
        before = knows.copy()
        knows[self.agent(Agent.THREADS, warp)] += 1
        return before

    def touch(self, block: int, offsets: Offsets | int, size: int, access: AccessKind, actor: Actor) -> None:
        """Check and note an access to `size` bytes of shared memory at each of the offsets."""
        pieces, state, lane = np.ascontiguousarray(offsets, np.int64), self.state, self.lanes[0]
        state["actor"] = actor.phase, self.pc, state["time"], self.blocks["cluster"][block], actor.agent, access, lane
        state["actor_knows"] = actor.knows.ctypes.data
        if status := piece_toucher()(
            self.address, self.blocks[block:].ctypes.data, pieces.ctypes.data, pieces.size, size
        ):
            self.stop(Status(status), space=Space.SHARED, size=size, kind=access)

    def stop(self, status: Status, **facts: object) -> None:
        for name, fact in facts.items():
            self.state["fault"][name] = fact
        raise Stop(status=status)
