"""How long the emulator's work would take on its chip. Every figure is an estimate, in seconds."""

from __future__ import annotations

import math
import struct
from bisect import bisect_right, insort
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from cubinery.analysis.flow import Flow
from cubinery.arch.chips import Chip, chip_of
from cubinery.arch.pipelines import pipelines
from cubinery.arch.target import target
from cubinery.cycles import launches
from cubinery.cycles.l2 import L2, Footprint
from cubinery.emulator.options import Outcome, Probe
from cubinery.runtime.backend import PackedLaunch
from cubinery.toolchain.cubin import Cubin

_REMEMBERED = 64  # launches


@lru_cache(_REMEMBERED)
def _flow(words: tuple[int, ...], arch: str) -> Flow:
    return Flow(words, target(arch))


class Duration(NamedTuple):
    seconds: float
    doubt: float  # how far the range of the estimate reaches from that


def placement_of(launch: PackedLaunch, chip: Chip) -> launches.Placement:
    kernel = (
        launch.kernel if chip.target == chip_of(launch.kernel.arch).target else replace(launch.kernel, arch=chip.target)
    )
    resident = max(kernel.occupancy(math.prod(launch.block), launch.dynamic_shared).blocks, 1)
    shared = kernel.shared_bytes + launch.dynamic_shared + target(kernel.arch).multiprocessor.shared_overhead
    return launches.Placement(math.prod(launch.grid), resident, shared, math.prod(launch.cluster or ()))


class WorkCosts:
    """All work passes through one L2, so what it costs depends on the work before it."""

    def __init__(self, chip: Chip) -> None:
        self._chip, self._facts, self._l2 = chip, pipelines(chip.target), L2(chip.l2_bytes)
        self._starts: list[int] = []  # of the allocations, in order
        self._sizes: dict[int, int] = {}
        self._known: dict[object, Duration] = {}

    def launch(self, cubin: Cubin, launch: PackedLaunch, run: Callable[[Probe | None], Outcome]) -> Duration:
        """Paths can depend on data, so each launch is recorded, and only its simulation is remembered."""
        placement = placement_of(launch, self._chip)
        is_large = 2 * sum(each.size for each in self._pointed_at(launch)) > self._chip.l2_bytes
        recording = run(Probe(records=True, running=placement.running(self._chip), glimpses=is_large)).recording
        assert recording
        flow = _flow(recording.words, launch.kernel.arch)
        model = launches.ModelledLaunch(flow, recording, self._chip, placement, self._l2)
        if model.key not in self._known:
            if len(self._known) == _REMEMBERED:
                del self._known[next(iter(self._known))]
            found = model.estimate()
            self._known[model.key] = Duration(found.seconds, max(found.high - found.seconds, found.seconds - found.low))
        return self._known[model.key]

    def _pointed_at(self, launch: PackedLaunch) -> list[Footprint]:
        extents = []
        for (address,) in struct.iter_unpack("<Q", launch.parameters[: len(launch.parameters) // 8 * 8]):
            if at := bisect_right(self._starts, address):
                stop = self._starts[at - 1] + self._sizes[self._starts[at - 1]]
                extents += [Footprint(address, stop)] if address < stop else []
        return extents

    def pass_over(self, cubin: Cubin, launch: PackedLaunch) -> None:
        """A launch that is not recorded is taken to use all that its parameters point at."""
        self._l2.hold(self._pointed_at(launch))

    def _moved(self, *extents: Footprint) -> float:
        chip, shares = self._chip, self._l2.use(extents)
        absent = sum(each.size * (1 - share) for each, share in zip(extents, shares, strict=True))
        in_l2 = sum(each.size for each in extents) / chip.l2_bandwidth
        return self._facts.launch_seconds + max(in_l2, absent / (chip.dram_bandwidth * chip.dram_share))

    def fill(self, address: int, size: int) -> float:
        return self._moved(Footprint(address, address + size))

    def copy(self, destination: int, source: int, size: int) -> float:
        return self._moved(Footprint(source, source + size), Footprint(destination, destination + size))

    def upload(self, address: int, size: int) -> float:
        self._l2.hold([Footprint(address, address + size)])
        return self._facts.launch_seconds + size / self._facts.host_bandwidth

    download = upload

    def allocated(self, address: int, size: int) -> None:
        insort(self._starts, address)
        self._sizes[address] = size

    def freed(self, address: int) -> None:
        if address in self._sizes:
            del self._starts[bisect_right(self._starts, address) - 1]
            self._l2.forget(address, address + self._sizes.pop(address))
