"""A function's instructions with their effects, its control-flow graph, and the one dataflow solver."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, pairwise
from typing import TypeVar

from cubinery.arch.forms import CONTROL_LOW
from cubinery.arch.target import Target
from cubinery.arch.timing import DRAIN
from cubinery.arch.units import Operation
from cubinery.isa import values
from cubinery.isa.effects import STATEMENT, Effects, effects_table

State = TypeVar("State")


class Flow:
    """`tables` has the targets of each indirect branch. Places are indexes of instructions, not offsets."""

    def __init__(
        self,
        words: Sequence[int],
        machine: Target,
        tables: Mapping[int, Sequence[int]] | None = None,
        effects: Sequence[Effects] | None = None,
    ) -> None:
        self.words, self.target, self.tables = words, machine, tables or {}
        known = effects_table(machine).of
        self.effects = effects or [known[word & STATEMENT] for word in words]
        self.jumps: dict[int, tuple[int, ...]] = {}  # where an instruction goes, if not simply to the next
        self.calls: dict[int, int] = {}  # those that come back, and where each goes
        self.leaves: set[int] = set()  # those that go to code which is not here, or not known
        self.returns: list[int] = []
        self._find_jumps(self.tables)

    def with_code(self, words: Sequence[int], effects: Sequence[Effects]) -> Flow:
        """The same graph over other instructions."""
        other = copy(self)
        other.words, other.effects = words, effects
        for name in ("operations", "codes"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def operations(self) -> dict[Operation, list[int]]:
        """Where each is."""
        found = defaultdict[Operation, list[int]](list)
        for at, each in enumerate(self.effects):
            found[each.operation].append(at)
        return found

    @cached_property
    def codes(self) -> list[int]:
        """Each word's control code and reuse flags, shifted down."""
        return [word >> CONTROL_LOW for word in self.words]

    def places_of(self, test: Callable[[Operation], object]) -> list[int]:
        """In order. A function has few operations, so this is far quicker than to test each instruction."""
        return sorted(chain.from_iterable(places for each, places in self.operations.items() if test(each)))

    def relative_target(self, index: int) -> int | None:
        layout = self.effects[index].layout
        if not layout or "relative" not in layout.form.kinds:
            return None
        field = layout.form.fields[layout.form.kinds.index("relative")]
        return values.integer(field, field.extract(self.words[index]), 16 * index) // 16

    def is_conditional(self, index: int) -> bool:
        return self.effects[index].is_conditional

    @cached_property
    def _loaded_numbers(self) -> set[int]:
        return {
            field.extract(self.words[at])
            for at in self.places_of(lambda each: "move" in each.traits)
            if (layout := self.effects[at].layout)
            for field in layout.form.fields
            if field.width >= 32
        }

    def _comes_back(self, call: int) -> bool:
        """ptxas also uses CALL as a plain jump. A real one has its return address loaded, by a MOV or a LEPC."""
        before = self.effects[max(call - 4, 0) : call]
        return 16 * call + 16 in self._loaded_numbers or any(
            "takes_address" in each.operation.traits for each in before
        )

    def _find_jumps(self, tables: Mapping[int, Sequence[int]]) -> None:
        count = len(self.words)
        for index in self.places_of(lambda each: each.flow):
            if not (effects := self.effects[index]).runs:
                continue
            kind, target = effects.operation.flow, self.relative_target(index)
            places: Sequence[int] = ()
            if kind == "jump" and target is not None:
                places = [target]
            elif (
                kind == "call"
                and target is not None
                and not any(port[:2] in ("R:", "UR") for _, port in effects.inputs)
            ):
                places = [target]
                if self._comes_back(index):
                    self.calls[index] = target
            elif kind == "table" and index in tables:
                places = tables[index]
            elif kind == "return":
                self.returns.append(index)
            elif kind != "exit":
                self.leaves.add(index)
                places = [index + 1] if kind == "call" else []
            if effects.is_conditional:
                places = [*places, index + 1]
            self.jumps[index] = tuple({place: None for place in places if 0 <= place <= count})
        self._find_returns()

    def _find_returns(self) -> None:
        sites: dict[int, list[int]] = {}
        for call, callee in self.calls.items():
            sites.setdefault(callee, []).append(call + 1)
        backs: dict[int, list[int]] = {index: [] for index in self.returns}
        for callee, after in sites.items():
            for index in self.reachable([callee], over_calls=True) & backs.keys():
                backs[index] += after
        for index, places in backs.items():
            self.jumps[index] += tuple(places)
            if not places:
                self.leaves.add(index)

    def after(self, index: int) -> tuple[int, ...]:
        """Where an instruction can go. The place after the last one means that the code runs off its end."""
        return self.jumps.get(index, (index + 1,))

    def reachable(self, starts: Iterable[int], over_calls: bool = False) -> set[int]:
        seen: set[int] = set()
        waiting = list(starts)
        while waiting:
            index = waiting.pop()
            while index not in seen and index >= 0:
                seen.add(index)
                if index in self.jumps:
                    waiting += [index + 1] if over_calls and index in self.calls else self.jumps[index]
                elif index < len(self.words):
                    index += 1
        return seen

    @cached_property
    def blocks(self) -> dict[int, int]:
        """Where each basic block starts, and where it ends."""
        count = len(self.words)
        starts = {0, count, *(index + 1 for index in self.jumps), *(at for each in self.jumps.values() for at in each)}
        return dict(pairwise(sorted(starts)))

    @cached_property
    def successors(self) -> dict[int, tuple[int, ...]]:
        blocks = self.blocks
        return {start: tuple([at for at in self.after(end - 1) if at in blocks]) for start, end in self.blocks.items()}

    @cached_property
    def predecessors(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {start: [] for start in self.blocks}
        for start, places in self.successors.items():
            for place in places:
                found[place].append(start)
        return found

    @cached_property
    def roots(self) -> list[int]:
        """The start, and each place from which unreached code begins, such as a function called through a pointer."""
        found: list[int] = []
        seen: set[int] = set()
        for start in self.blocks:
            waiting = [start] if start not in seen else []
            found += waiting
            while waiting:
                if (block := waiting.pop()) not in seen:
                    seen.add(block)
                    waiting += self.successors[block]
        return found

    def stalls(self) -> list[int]:
        return [code & 15 or DRAIN for code in self.codes]

    def keeps(self, predicate: int, first: int, last: int) -> bool:
        """Whether every way to `last` leads through `first`, and leaves a predicate as it was there."""
        if not first < last or any(each.writes & predicate for each in self.effects[first:last]):
            return False
        inside = (start for start in range(first + 1, last + 1) if start in self.blocks)
        return all(first < self.blocks[source] <= last for start in inside for source in self.predecessors[start])


def solve(
    edges: Mapping[int, Iterable[int]],
    initial: Mapping[int, State],
    transfer: Callable[[int, State], State],
    join: Callable[[State, State], State],
    backward: bool = False,
    along: Callable[[int, int, State], State] | None = None,
) -> dict[int, State]:
    """The state on entering each block that `initial` reaches along `edges`, once nothing changes any more.

    `along` adapts the state that leaves a block to one of its edges.
    """
    sign, states = -1 if backward else 1, dict(initial)
    waiting = set(states)
    heap = sorted(sign * block for block in waiting)
    while heap:
        block = sign * heapq.heappop(heap)
        waiting.remove(block)
        result = transfer(block, states[block])
        for following in edges[block]:
            arriving = along(block, following, result) if along else result
            if following in states:
                arriving = join(old := states[following], arriving)
                if arriving is old or arriving == old:
                    continue
            states[following] = arriving
            if following not in waiting:
                waiting.add(following)
                heapq.heappush(heap, sign * following)
    return states
