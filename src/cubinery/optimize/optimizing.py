"""Optimises the hot loops of a kernel, one after the other. Each result must pass every test before the next starts."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from cubinery.arch.chips import Chip
from cubinery.arch.target import SPARE_REGISTERS
from cubinery.bench.settings import amount
from cubinery.bench.workers import WorkerAddress, result_of, whereabouts
from cubinery.binary import writer
from cubinery.diagnostics import Diagnostic, Error
from cubinery.ir.body import Body
from cubinery.ir.instruction import Instr
from cubinery.optimize import launches
from cubinery.optimize.loops import Finalist, LoopSearch
from cubinery.optimize.results import Optimization, OptimizedLoop
from cubinery.profile import Profile
from cubinery.profile.profiling import USUAL_TRIPS, profile_of
from cubinery.profile.request import Request
from cubinery.profile.subject import Subject, subject_of, subjects
from cubinery.runtime.devices import Device
from cubinery.runtime.geometry import Sides, whole
from cubinery.search.judging import JudgedSite
from cubinery.search.rounds import Budget
from cubinery.toolchain.cubin import Cubin, Reporter
from cubinery.toolchain.following import obstacles, settle_mercury
from cubinery.toolchain.lifting import lift
from cubinery.toolchain.proving import proof_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_LOOPS, _MOST_TRIED, _HOT = 4, 3, 0.2  # a hot loop has this much of the hottest's time
_REGISTER_STEP, _MOST_REGISTERS = 8, 255


class Offsets:
    def diagnostic(self, instr: Instr | None, message: str, hint: str = "", severity: str = "error") -> Diagnostic:
        return Diagnostic(message, hint, severity)

    def describe(self, instr: Instr) -> str:
        return f"offset {instr.origin or 0:#x}"


class _Version(NamedTuple):
    """The kernel, with some of its loops changed."""

    cubin: Cubin
    body: Body
    profile: Profile
    loops: tuple[OptimizedLoop, ...]


def _hot_loops(profile: Profile) -> dict[int, float]:
    """By their numbers, with their own cycles. The main loop comes first."""
    cycles = dict.fromkeys(range(len(profile.loops)), 0.0)
    for line in profile.lines:
        if line.loop is not None:
            cycles[line.loop] += line.cycles * (1 if profile.launch else USUAL_TRIPS ** profile.loops[line.loop].depth)
    if not profile.main_loop:
        return {}
    main = profile.loops.index(profile.main_loop)
    others = sorted(
        (at for at in cycles if at != main and cycles[at] > _HOT * cycles[main]), key=lambda at: -cycles[at]
    )
    return {main: max(cycles.values()) or 1} | {at: min(cycles[at], cycles[main]) for at in others[: _MOST_LOOPS - 1]}


def _slower_elsewhere(old: Profile, new: Profile, number: int) -> str:
    """What is round a loop has it once in its figure, though it runs many times."""
    if old.launch and new.launch and new.launch.seconds > old.launch.seconds:
        return "the whole launch would be slower"
    own = old.loops[number]
    spare = (USUAL_TRIPS - 1) * (own.cycles - new.loops[number].cycles)
    for before, after in zip(old.loops, new.loops, strict=True):
        is_round = before.depth < own.depth and before.start <= own.start <= before.end
        most = before.cycles if before is old.main_loop else before.cycles_range[1] + (spare if is_round else 0)
        if after.cycles > most:
            return f"the loop at {before.start:#x} would be slower"
    return "the code round it would lose more" if not old.launch and new.cycles > old.cycles_range[1] + spare else ""


class _Optimizer:
    def __init__(self, subject: Subject, request: Request, budget: Budget, seed: int) -> None:
        self._subject, self._request, self._budget, self._seed = subject, request, budget, seed
        self._name, profile = subject.kernel.name, profile_of(subject, request)
        body = lift(subject.cubin, self._name).body(Offsets())
        self.given = self.best = _Version(subject.cubin, body, profile, ())
        self.rivals: list[_Version] = []  # other forms of the main loop, for a device to choose among
        self.warnings: dict[Diagnostic, None] = {}
        self._expected: list[bytes] | None = None
        occupancy = profile.occupancy
        self._site = JudgedSite(subject.chip, occupancy.blocks, occupancy.warps // occupancy.blocks)

    def obstacle(self) -> str:
        cubin, lifted = self.given.cubin, lift(self.given.cubin, self._name)
        if not self.given.profile.main_loop:
            return "it has no loop"
        if reasons := [*lifted.addresses.pins, *(reason for reason, _ in obstacles(lifted.elf, lifted.function))]:
            return f"its code cannot be moved: {reasons[0]}"
        if writer.write(lifted.elf) != bytes(cubin):
            return "the parts of its cubin overlap or contradict each other"
        proof = proof_of(cubin, self._name, cubin, self._name)
        return (
            ""
            if proof
            else f"no proof is possible: {proof.reason.replace('the first', 'it').replace('the second', 'it')}"
        )

    def _registers(self) -> int:
        """Without a known block, those that the hardware gives it anyway."""
        subject, profile = self._subject, self.given.profile
        own, limit = subject.kernel.registers, max(self.given.body.convention.register_limit, subject.kernel.registers)
        most = min(math.ceil(own / _REGISTER_STEP) * _REGISTER_STEP, limit, _MOST_REGISTERS)
        sizes = {profile.block_size, *([subject.kernel.max_threads] if subject.declares_block else [])}
        while (self._request.block is not None or subject.declares_block) and most < min(limit, _MOST_REGISTERS):
            more = min(most + _REGISTER_STEP, limit, _MOST_REGISTERS)
            kernels = (replace(subject.kernel, registers=each) for each in (own, more))
            if (
                len({tuple(it.occupancy(size, self._request.shared_bytes).blocks for size in sizes) for it in kernels})
                > 1
            ):
                break
            most = more
        return max(most, SPARE_REGISTERS)

    def _version(self, body: Body, loops: tuple[OptimizedLoop, ...]) -> _Version:
        """Raises an Error unless it is proved, and with a launch gives the same bits."""
        lifted, given = lift(self.given.cubin, self._name), self.given.cubin
        lifted.write_back(body.copy(), lifted.function.parameters)
        if any(each.is_mercury for each in lifted.elf.sections):
            self.warnings[settle_mercury(lifted.elf, False)._replace(hint=f"use the result on {given.arch} only")] = (
                None
            )
        cubin = Cubin(writer.write(lifted.elf))
        if not (proof := proof_of(given, self._name, cubin, self._name)):
            raise Error(f"its best form is {proof}")
        if self._request.grid is not None:
            self._expected = self._expected or launches.emulated(given, self._name, self._request)
            launches.check_same_bits(self._expected, cubin, self._name, self._request)
        profile = profile_of(next(subjects(cubin, [self._name], self._subject.chip)), self._request)
        if profile.occupancy.blocks < self.given.profile.occupancy.blocks:
            raise Error("it would lower the occupancy")
        return _Version(cubin, body, profile, loops)

    def _choose(self, search: LoopSearch, finalists: Sequence[Finalist], number: int) -> _Version:
        reason = finalists[0].objection if finalists else ""
        for each in (each for each in finalists[:_MOST_TRIED] if not each.objection):
            try:
                version = self._version(each.body, (*self.best.loops, search.summary(each)))
            except Error as error:
                reason = reason or error.diagnostics[0].message
                continue
            if not (slower := _slower_elsewhere(self.best.profile, version.profile, number)):
                return version
            reason = reason or slower
        return self.best._replace(loops=(*self.best.loops, search.summary(None, reason)))

    def _rivals(self, search: LoopSearch, finalists: Sequence[Finalist]) -> Iterator[_Version]:
        """The model knows little of yields, so both policies are offered."""
        for each in [*finalists[:_MOST_TRIED], *(search.finalist(it.draft, 0) for it in finalists[:1])]:
            try:
                yield self._version(each.body, (search.summary(each),))
            except Error:
                continue

    def run(self, keeps_rivals: bool) -> None:
        weights, budget, registers = _hot_loops(self.given.profile), self._budget, self._registers()
        for count, number in enumerate(weights):
            search, finalists = LoopSearch(self.best.body, number, self._site, registers), list[Finalist]()
            try:
                finalists += search.rounds(budget, weights[number] / sum(list(weights.values())[count:]), self._seed)
            except KeyboardInterrupt:
                budget.stopped_by = "interrupt"
            finalists.sort(key=lambda each: each.rank)
            self.best = self._choose(search, finalists, number)
            self.rivals += self._rivals(search, finalists) if keeps_rivals and not count else ()
            if budget.stopped_by or budget.moves <= 0:
                return


class Stopwatch(NamedTuple):
    """Who times the candidates, where there is a launch."""

    device: Device | str | None = None
    executor: Executor | None = None

    def place(self, arch: str) -> Device | WorkerAddress | None:
        """The emulator only where it is named."""
        where = whereabouts(self.device, self.executor)
        where = where._replace(arch=where.arch or arch) if isinstance(where, WorkerAddress) else where
        is_gpu = result_of(self.executor.submit(launches.is_gpu, where)) if self.executor else launches.is_gpu(where)
        return where if is_gpu or self.device is not None else None


def optimization_of(
    subject: Subject, request: Request, timer: Stopwatch, seconds: float, seed: int, reporter: Reporter
) -> Optimization:
    if request.grid is None and timer != Stopwatch():
        raise Error("a device can only time a launch", "give its grid, block and arguments")
    where, name = None if request.grid is None else timer.place(subject.kernel.arch), subject.kernel.name
    budget = Budget(amount(seconds, "seconds", is_positive=True, below=1e6), reporter.progress)
    optimizer, ratio = _Optimizer(subject, request, budget, whole(seed, "the seed")), None
    if not (reason := optimizer.obstacle()):
        try:
            optimizer.run(keeps_rivals=where is not None)
        except KeyboardInterrupt:
            budget.stopped_by = "interrupt"
    chosen, reason = optimizer.best, reason or "nothing was gained"
    rivals = {each.cubin: each for each in (*optimizer.rivals, chosen) if each.cubin != subject.cubin}
    if where and rivals and budget.stopped_by != "interrupt":
        ratios = launches.ratios(where, timer.executor, [subject.cubin, *rivals], name, request)
        ratio, chosen = min(
            zip(ratios, rivals.values(), strict=True), key=lambda each: (each[0].high >= 1, each[0].ratio)
        )
        if ratio.verdict != "faster":
            chosen, reason = chosen._replace(cubin=subject.cubin), "the device found no candidate to be faster"
    is_changed = chosen.cubin != subject.cubin
    for warning in optimizer.warnings if is_changed else ():
        reporter.warn(warning)
    registers = subject.kernel.registers, next(each.registers for each in chosen.cubin.kernels if each.name == name)
    return Optimization(
        *(chosen.cubin, name, subject.chip.name, chosen.loops, is_changed, "" if is_changed else reason, registers),
        *(is_changed and request.grid is not None, ratio, budget.stopped_by),
    )


def optimize(
    cubin: Cubin | bytes | str | os.PathLike[str],
    kernel: str | None = None,
    *,
    chip: str | Chip | None = None,
    block: Sides | None = None,
    shared_bytes: int = 0,
    grid: Sides | None = None,
    arguments: Sequence[object] = (),
    variables: Mapping[str, NDArray[Any]] | None = None,
    cluster: Sides | None = None,
    cooperative: bool = False,
    device: Device | str | None = None,
    executor: Executor | None = None,
    seconds: float = 60,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Optimization:
    """Search for faster forms of a kernel's hot loops, and prove that the best computes the same.

    With a `grid` and `arguments` it is emulated too, and a GPU, if there is one, chooses among the best by their times.
    """
    subject = subject_of(cubin, kernel, chip, "optimise")
    if not callable(progress or print):
        raise Error("progress cannot be called", "give a function of a fraction")
    request = Request(grid, block, arguments, shared_bytes, variables, None, cluster, cooperative)
    reporter = Reporter(progress=progress) if progress else Reporter()
    return optimization_of(subject, request, Stopwatch(device, executor), seconds, seed, reporter)
