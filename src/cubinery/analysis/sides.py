"""A quick bound on `divergence`, which rules out most compiled functions."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from cubinery.analysis.flow import Flow
from cubinery.isa.effects import Effects


def gathers(effects: Effects) -> bool:
    return "gathers_warp" in effects.operation.traits and not effects.guard


class SidesBefore:
    """Searches backwards for the branches whose sides may get to an instruction, were all branches to split."""

    def __init__(
        self, flow: Flow, sources: Mapping[int, Sequence[int]], regrouping: list[int], barrier: Callable[[int], int]
    ) -> None:
        self._flow, self._regrouping, self._barrier = flow, regrouping, barrier
        self._sources = sources
        self._starts, self._fuel = list(flow.blocks), 4 * len(flow.words)
        self._marks, self._openings = set(regrouping), cache(self._openings_of)

    @property
    def is_spent(self) -> bool:
        return self._fuel < 0

    def stretch_of(self, index: int) -> tuple[int, int]:
        """The start of its block, and the last instruction before it there that regroups the lanes, or -1."""
        start, count = self._starts[bisect_left(self._starts, index + 1) - 1], bisect_left(self._regrouping, index)
        return start, self._regrouping[count - 1] if count and self._regrouping[count - 1] >= start else -1

    def _search(self, index: int, going_on: Callable[[int], Iterable[int]]) -> set[tuple[int, int]]:
        """The edges on the way. `going_on` says where to go on from an instruction that regroups."""
        flow, edges, seen = self._flow, set[tuple[int, int]](), set[tuple[int, int]]()
        waiting = [self.stretch_of(index)]
        while waiting and not self.is_spent:
            if (stretch := waiting.pop()) in seen:
                continue
            seen.add(stretch)
            self._fuel -= 1
            start, mark = stretch
            if mark >= 0:
                waiting += map(self.stretch_of, going_on(mark))
                continue
            for source in self._sources[start]:
                edges.add((last := flow.blocks[source] - 1, start))
                waiting.append((source, last) if last in self._marks else self.stretch_of(last))
        return edges

    def _openings_of(self, closing: int) -> list[int]:
        """The BSSYs whose state a BSYNC may bring back."""
        found, barrier = [], self._barrier(closing)

        def going_on(mark: int) -> list[int]:
            if self._flow.effects[mark].operation.mnemonic != "BSSY" or self._barrier(mark) != barrier:
                return [mark]
            found.append(mark)
            return []

        self._search(closing, going_on)
        return found

    def sides(self, index: int) -> set[tuple[int, int]]:
        def going_on(mark: int) -> list[int]:
            effects = self._flow.effects[mark]
            if effects.operation.mnemonic == "BSYNC":
                return self._openings(mark)
            return [] if effects.operation.mnemonic == "WARPSYNC" or gathers(effects) else [mark]

        return self._search(index, going_on)
