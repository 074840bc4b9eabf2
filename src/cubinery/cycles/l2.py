"""What the L2 cache holds from one piece of work to the next: the ranges of addresses that were used last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_MOST_RANGES = 512


class Footprint(NamedTuple):
    start: int
    stop: int
    density: float = 1  # the share of its bytes that is meant

    @property
    def size(self) -> float:
        return (self.stop - self.start) * self.density


class L2:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: list[Footprint] = []  # the oldest first

    def use(self, extents: Sequence[Footprint]) -> list[float]:
        """The share of each that was there already. Work that does not fit evicts its own data before it gets there."""
        fits = sum(each.size for each in extents) <= self.capacity
        shares = [(self._share(each) if fits else 0.0) for each in extents]
        self.hold(extents)
        return shares

    def hold(self, extents: Sequence[Footprint]) -> None:
        for extent in extents:
            self.forget(extent.start, extent.stop)
            self._held += [extent] if extent.size > 0 else []
        self._evict()

    def forget(self, start: int, stop: int) -> None:
        kept = []
        for held in self._held:
            if held.stop <= start or stop <= held.start:
                kept.append(held)
            elif held.start < start or stop < held.stop:
                kept += [each for each in (held._replace(stop=start), held._replace(start=stop)) if each.size > 0]
        self._held = kept

    def _share(self, extent: Footprint) -> float:
        found = 0.0
        for held in self._held:
            overlap = min(held.stop, extent.stop) - max(held.start, extent.start)
            found += max(overlap, 0) * min(held.density, extent.density)
        return found / extent.size if extent.size else 1

    def _evict(self) -> None:
        del self._held[:-_MOST_RANGES]
        excess = sum(each.size for each in self._held) - self.capacity
        while excess > 0:
            oldest = self._held.pop(0)
            if oldest.size > excess:
                self._held.insert(0, oldest._replace(start=oldest.start + int(excess / oldest.density)))
            excess -= oldest.size
