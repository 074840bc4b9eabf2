"""Makes a draft of a loop, anneals it, and says what has become of each instruction."""

from __future__ import annotations

from collections.abc import Container, Sequence
from copy import copy
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from cubinery.analysis.flow import Flow
from cubinery.analysis.reuse import uses_cache
from cubinery.arch.chips import Chip
from cubinery.arch.forms import bits_of, union
from cubinery.arch.pipelines import pipelines
from cubinery.arch.timing import ANY_UNIT, RAW, WAR, WAW, Trust, timing
from cubinery.cycles.costs import StepCosts
from cubinery.cycles.simulation import timings_of
from cubinery.cycles.static import static_costs
from cubinery.cycles.steps import FIRST_QUEUE, SUB_CORES, IssueKind, IssueStep
from cubinery.isa.control import NO_SCOREBOARD, SCOREBOARDS, Control
from cubinery.isa.effects import FILES, FIRST, Effects
from cubinery.native.records import packed, records
from cubinery.native.translation import translated
from cubinery.search import annealing, pacing
from cubinery.search.constraints import (
    STACK_POINTER,
    Constraint,
    constraints,
    counted_boards,
    is_immovable,
    warpgroup_registers,
)
from cubinery.search.respelling import respelled
from cubinery.search.state import (
    GROUPS,
    MOST_UNITS,
    NO_SLOT,
    REGISTERS,
    TICK,
    Draft,
    DraftNode,
    DraftValue,
    Service,
    Spelling,
    ValueUse,
    Web,
)
from cubinery.search.webs import Held, Webs, named_registers

_SERVICES = {
    IssueKind.COPY: Service.COPY,
    IssueKind.COMMIT: Service.COMMIT,
    IssueKind.COUNT: Service.COUNT,
    IssueKind.BARRIER: Service.BARRIER,
    IssueKind.WARPGROUP: Service.WARPGROUP,
}
_FIRST_REUSE = 122
_SYSTEMS_UNIFORM = 0xF << FIRST["UR"]


class DraftScope(NamedTuple):
    """What may be changed."""

    runs: Sequence[range]  # the blocks of one way round the loop
    blocks: frozenset[int]  # where each of its blocks starts
    movable: Container[int]  # the other instructions keep their places, registers and scoreboards
    splits: Container[int]  # nothing moves across these places
    named: Container[int]  # instructions whose registers and spelling something else depends on
    registers: int  # how many of the general ones there are
    is_compiled: bool


class Drafted(NamedTuple):
    """An instruction at its new place."""

    origin: int  # its old index
    word: int
    control: Control


class _Tables:
    """The arrays of a draft that no move changes."""

    def __init__(self, flow: Flow, chip: Chip, numbers: dict[Held, int]) -> None:
        self._rules, self._numbers = timing(flow.target), numbers
        self._timings, self._facts = timings_of(chip, chip.multiprocessors)[0], pipelines(chip.target)
        self.spellings: list[Spelling] = []
        self.uses: list[tuple[int, int, int, int]] = []
        self.ports, self._units, self._classes = {"": 0}, dict[str, int](), dict[str, int]()
        self._fences: list[Effects] = []

    def _class(self, name: str) -> int:
        return 1 << self._classes.setdefault(name, len(self._classes))

    def _add_uses(self, effects: Effects, held: dict[int, Held], is_write: bool) -> int:
        ports = {bit: port for used, port in (effects.outputs if is_write else effects.inputs) for bit in bits_of(used)}
        slots = {bit: flag.bit_length() - 1 - _FIRST_REUSE for flag, used in effects.slots for bit in bits_of(used)}
        for bit, value in held.items():
            slot = min(slots.get(bit, NO_SLOT), NO_SLOT) if uses_cache(effects) and FILES["R"] >> bit & 1 else -1
            port = self.ports.setdefault(ports.get(bit, ""), len(self.ports))
            self.uses.append((self._numbers[value], port, effects.late_reads >> bit & 1, slot))
        return len(self.uses)

    def add(self, effects: Effects, step: IssueStep, rule: Constraint, *held: dict[int, Held]) -> int:
        operation, own = effects.operation, len(self.spellings)
        uses = len(self.uses), self._add_uses(effects, held[0], False), self._add_uses(effects, held[1], True)
        is_queued = step.pipe >= FIRST_QUEUE
        is_variable = effects.runs and (operation.unit.variable or rule.signals)
        service = Service.QUEUE if is_queued else Service.LATENCY if is_variable else Service.NONE
        passes = max(step.occupies, step.passes * self._facts.wavefront_cycles) * SUB_CORES
        times = (
            passes if is_queued else step.occupies,
            step.latency + step.reaches_l2 * self._timings["l2_latency"],
            step.l2_sectors * self._timings["l2_cycles"] * SUB_CORES,
            max(step.lingers, 0),
        )
        has_gaps = effects.runs and operation.is_fence and self._rules.gaps(operation)
        self._fences += [effects] if has_gaps else []
        places = [self._rules.place(operation, writes, Trust.PROVEN) for writes in (False, True)]
        heads = {
            flag: self._numbers[held[0][next(iter(bits_of(used)))]] for flag, used in effects.slots if not effects.guard
        }
        before, after = self._rules.stalls(operation, bool(effects.reads & FILES["R"])) if effects.runs else (1, 1)
        columns: tuple[Any, ...] = (
            *uses,
            *rule,
            _SERVICES.get(step.kind, service),
            step.pipe,
            *(round(TICK * each) for each in times),
            before,
            after,
            self._units.setdefault(operation.unit.name, len(self._units)),
            (len(self._fences) - 1) * MOST_UNITS if has_gaps else -1,
            *(self._class(each.name) for each in places),
            *(union(map(self._class, sorted(each.behind))) for each in places),
            *(heads.get(1 << _FIRST_REUSE + slot, -1 - own) for slot in range(NO_SLOT)),
            uses_cache(effects),
            step.number,
            min(step.count, GROUPS - 1),
        )
        self.spellings.append(Spelling(*columns))
        return own

    def distances(self) -> list[int]:
        def safe(kind: str, first: str, second: str) -> int:
            is_pair = first and first.partition(":")[0] == second.partition(":")[0]
            return self._rules.latency(kind, first, second).safe if is_pair else 0

        return [safe(kind, first, second) for kind in (RAW, WAW, WAR) for first in self.ports for second in self.ports]

    def gaps(self) -> list[int]:
        units = [*self._units, *[ANY_UNIT] * (MOST_UNITS - len(self._units))]
        rows = (self._rules.gaps(each.operation) for each in self._fences)
        return [row.get(unit, row[ANY_UNIT]).safe for row in rows for unit in units]


def _web(web: Sequence[Held], first: int) -> tuple[int, ...]:
    alignment, registers = max(each.alignment for each in web), [each.register for each in web]
    file = next(each for each in FILES.values() if each >> registers[0] & 1)
    below, above = min(registers) - (file & -file).bit_length() + 1, file.bit_length() - 1 - max(registers)
    return first, first + len(web), alignment, -(below - below % alignment), above - above % alignment, 0


def _free_registers(flow: Flow, scope: DraftScope) -> int:
    """A warp has one set of uniform registers for all its ways, so the loop takes none that is used only elsewhere."""
    counts, used = flow.target.registers | {"R": scope.registers}, union(each.touched for each in flow.effects)
    own = union(flow.effects[at].writes for run in scope.runs for at in run)
    barred = STACK_POINTER | _SYSTEMS_UNIFORM | warpgroup_registers(flow) | used & ~own & (FILES["UR"] | FILES["UP"])
    return union((1 << counts[file]) - 1 << first for file, first in FIRST.items()) & ~barred


class LoopDraft:
    def __init__(self, flow: Flow, chip: Chip, scope: DraftScope) -> None:
        self._flow, self._scope, self._path = flow, scope, [at for run in scope.runs for at in run]
        self._counted, running = counted_boards(flow), warpgroup_registers(flow) | STACK_POINTER
        is_named = {at: at in scope.named or at not in scope.movable for at in self._path}
        self._webs = webs = Webs(flow, scope.runs, {at: -1 if named else running for at, named in is_named.items()})
        held = [*(each for web in webs.movable for each in web), *webs.fixed]
        self._numbers = {each: number for number, each in enumerate(held)}
        tables, nodes = _Tables(flow, chip, self._numbers), records(DraftNode, len(self._path), other=-1)
        others = {
            at: word for at in self._path if not is_named[at] and (word := respelled(flow.words[at], flow.target))
        }
        second = Flow([others.get(at, word) for at, word in enumerate(flow.words)], flow.target, flow.tables)
        costs = [static_costs(each, chip, "l2") for each in (flow, second)]
        for at, (index, rule) in enumerate(
            zip(self._path, constraints(flow, self._path, scope.is_compiled), strict=True)
        ):
            for name, each in zip(("spelling", "other")[: 1 + (index in others)], costs, strict=False):
                step = each.steps[index]
                nodes[name][at] = tables.add(each.flow.effects[index], step, rule, webs.reads[at], webs.writes[at])
        self._bound(nodes)
        self._give_boards(nodes, costs[0], tables.spellings)
        self._first = nodes["spelling"].copy()
        self._arrays = {"nodes": nodes, "spellings": packed(Spelling, tables.spellings)} | self._value_arrays(held)
        self._arrays["uses"] = np.array(tables.uses, records(ValueUse).dtype)
        count, free = len(self._path), _free_registers(flow, scope)
        numbers = {"distances": tables.distances(), "gaps": tables.gaps(), "order": range(count), "saved": range(count)}
        numbers |= {"is_free": [free >> at & 1 for at in range(REGISTERS)], "dragged": range(count + GROUPS)}
        self._arrays |= {name: np.array(each, np.int32) for name, each in numbers.items()}
        self._arrays |= {name: np.zeros(REGISTERS + len(held), np.int64) for name in ("read_marks", "write_marks")}
        self._facts = pipelines(chip.target)
        self._record = records(Draft, length=count, ports=len(tables.ports), tenants=-1)
        for number, value in enumerate(held):
            tenants = self._record["tenants"][0]
            self._arrays["values"]["following"][number], tenants[value.register] = tenants[value.register], number
        self._link()

    def _link(self) -> None:
        for name, array in self._arrays.items():
            self._record[name] = array.ctypes.data

    def copy(self) -> LoopDraft:
        other = copy(self)
        other._record, other._arrays = self._record.copy(), {name: each.copy() for name, each in self._arrays.items()}
        other._link()
        return other

    def _value_arrays(self, held: Sequence[Held]) -> dict[str, Any]:
        movable, ends = self._webs.movable, list(accumulate(len(each.users) for each in held))
        columns = {name: [getattr(each, name) for each in held] for name in ("writer", "start", "end")}
        webs = [number for number, web in enumerate(movable) for _ in web] + [-1] * len(self._webs.fixed)
        return {
            "values": records(DraftValue, len(held), web=webs, first_user=[0, *ends][:-1], last_user=ends, **columns),
            "users": np.array([user for each in held for user in each.users], np.int32),
            "webs": np.array([_web(web, self._numbers[web[0]]) for web in movable], records(Web).dtype),
            "register_of": np.array([each.register for each in held], np.int32),
        }

    def _bound(self, nodes: Any) -> None:
        flow, scope, path = self._flow, self._scope, self._path
        stays = [at not in scope.movable or is_immovable(flow.effects[at].operation) for at in path]
        starts = [
            at
            for at, index in enumerate(path)
            if not at or stays[at] or stays[at - 1] or index in flow.blocks or index in scope.splits
        ]
        for start, end in zip(starts, [*starts[1:], len(path)], strict=True):
            nodes["low"][start:end], nodes["high"][start:end] = start, end - 1
        nodes["position"] = range(len(path))
        named = (named_registers(flow.effects[at], flow.words[at]) for at in path)
        nodes["is_wide"] = [any(each.access.width > 1 for each in fields) for fields in named]

    def _give_boards(self, nodes: Any, costs: StepCosts, spellings: Sequence[Spelling]) -> None:
        """Start from the given ones. An instruction without one takes that of the next of its unit."""
        usual = next(at for at in reversed(range(SCOREBOARDS)) if not self._counted >> at & 1)
        later: dict[tuple[str, str], int] = {}
        for node, index in reversed(list(zip(nodes, self._path, strict=True))):
            effects, step, own = self._flow.effects[index], costs.steps[index], spellings[node["spelling"]]
            operation, code = effects.operation, Control.of(self._flow.words[index])
            node["read_board"], node["write_board"] = step.read_board, step.write_board
            node["kept_waits"] = code.wait_mask & self._counted
            if not own.service or index not in self._scope.movable or own.service == Service.WARPGROUP:
                continue
            if operation.rule.startswith("closes"):
                side = "write_board" if operation.rule == "closes_writes" else "read_board"
                node[side] = node[side] if node[side] >= 0 else next(iter(bits_of(self._counted)), 0)
                continue
            needs = {"write": bool(effects.writes or own.signals), "read": bool(effects.late_reads)}
            needs["read"] |= needs["write"] and "write" in operation.forbidden
            for side in ("write", "read"):
                board, key = node[f"{side}_board"], (operation.unit.name, side)
                node[f"chooses_{side}"] = chooses = needs[side] and side not in operation.forbidden
                if chooses and (board < 0 or self._counted >> board & 1):
                    board = -1 if side == "read" and node["chooses_write"] else later.get(key, usual)
                node[f"{side}_board"] = board if chooses else -1
                later |= {key: board} if chooses and board >= 0 else {}

    def set_up(self, seed: int, freedom: int, share: float, stretch: float) -> None:
        """`share` is the part of a warp's waits that other warps leave unfilled."""
        facts, late = self._facts, share * stretch * TICK
        settings = {"random": seed, "freedom": freedom, "share": round(share * TICK), "stretch": round(late)}
        settings |= {"queue_depth": max(round(facts.memory_queue * share), 2), "barrier": round(facts.barrier * late)}
        settings |= {"release": round(facts.operand_release * late), "branch": round(facts.taken_branch * late)}
        for name, setting in (settings | {"address_ticks": facts.address_cycles * TICK}).items():
            self._record[name] = setting

    def anneal(self, moves: int, heat: float) -> None:
        """`heat` is in cycles."""
        translated(annealing.anneal)(self._record, moves, round(heat * TICK), self._counted)

    def cycles(self) -> float:
        return float(translated(pacing.pace)(self._record, 0, len(self._path), len(self._path)) / TICK)

    def outcomes(self) -> list[Drafted]:
        """In the new order."""
        self.cycles()
        return list(map(self._outcome, self._arrays["order"].tolist()))

    def _outcome(self, at: int) -> Drafted:
        index, node, registers = self._path[at], self._arrays["nodes"][at], self._arrays["register_of"]
        word = old = self._flow.words[index]
        for field, first, access in named_registers(self._flow.effects[index], old):
            value = (self._webs.writes if access.writes else self._webs.reads)[at].get(first)
            if value and (register := int(registers[self._numbers[value]])) != first:
                word = word & ~field.mask | field.place(register - FIRST[field.kind])
        if node["spelling"] != self._first[at]:
            word = respelled(word, self._flow.target) or word
        read, write = (int(node[side]) for side in ("read_board", "write_board"))
        read, write = (each if 0 <= each < SCOREBOARDS else NO_SCOREBOARD for each in (read, write))
        return Drafted(index, word, Control(int(node["waits"]), read, write, False, int(node["stall"])))
