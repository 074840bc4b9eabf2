"""Runs the cycle model on a kernel, and gathers what it finds."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cubinery.analysis.flow import Flow
from cubinery.arch.chips import Chip
from cubinery.binary.names import brief
from cubinery.cycles import paths
from cubinery.cycles.costs import LEVELS, StepCosts
from cubinery.cycles.estimates import CycleEstimate
from cubinery.cycles.static import EFFORT, alone, once_through, static_costs, steady_state
from cubinery.cycles.steps import IssueKind
from cubinery.diagnostics import Error, one_of
from cubinery.profile.advice import advice_for, notes_for
from cubinery.profile.lines import ProfiledRegion, lines_of
from cubinery.profile.reports import Profile
from cubinery.profile.request import Request
from cubinery.profile.results import Line, Loop, Role
from cubinery.profile.sources import totals_of
from cubinery.profile.subject import Background, Subject, subject_of
from cubinery.runtime.geometry import Sides, dimensions, whole
from cubinery.toolchain.cubin import Cubin

if TYPE_CHECKING:
    from numpy.typing import NDArray

_BEHIND = (IssueKind.WARPGROUP, IssueKind.COMMAND)
_USUAL_BLOCK, USUAL_TRIPS = 256, 8
_LOOPS_IN_FULL = 4  # with more loops than this, they share the effort


def profile(
    cubin: Cubin | bytes | str | os.PathLike[str],
    kernel: str | None = None,
    *,
    chip: str | Chip | None = None,
    block: Sides | None = None,
    shared_bytes: int = 0,
    grid: Sides | None = None,
    arguments: Sequence[object] = (),
    variables: Mapping[str, NDArray[Any]] | None = None,
    memory: str | None = None,
    cluster: Sides | None = None,
    cooperative: bool = False,
    sampled: bool = True,
) -> Profile:
    """Estimate a kernel's cycles, and say where they go. `kernel` can be left out where there is only one.

    With a `grid`, some of its blocks are emulated, on copies of the `arguments`, for their paths and addresses;
    without `sampled`, all are.
    `memory` is where global memory is found: `l1`, `l2` or `dram`. The default is `l2`, but a launch starts in `dram`.
    """
    subject = subject_of(cubin, kernel, chip, "profile")
    return profile_of(
        subject, Request(grid, block, arguments, shared_bytes, variables, memory, cluster, cooperative, sampled)
    )


def _checked(request: Request) -> str:
    """Where global memory is found."""
    if not isinstance(request.arguments, list | tuple):
        raise Error("the arguments must be a list")
    variables = request.variables or {}
    if not isinstance(variables, Mapping) or not all(hasattr(each, "dtype") for each in variables.values()):
        raise Error("the variables must be a NumPy array for each name")
    if request.grid is None and (len(request.arguments) or request.variables):
        raise Error("arguments belong to a launch", "give its grid and block too")
    if request.grid is not None and request.block is None:
        raise Error("a launch needs the size of its blocks")
    levels = LEVELS if request.grid is None else LEVELS[1:]
    if request.memory not in (None, *levels):
        raise Error(f"memory cannot be {request.memory}", f"use {one_of(levels)}")
    return request.memory or ("l2" if request.grid is None else "dram")


def _block_size(subject: Subject, block: Sides | None) -> int:
    if block is not None:
        return math.prod(dimensions(block, "block"))
    # A bound of 1,024 threads may be more than its registers allow.
    is_usable = subject.declares_block and subject.kernel.occupancy(subject.kernel.max_threads).blocks
    return subject.kernel.max_threads if is_usable else min(_USUAL_BLOCK, subject.kernel.max_threads)


def _shares(estimate: CycleEstimate) -> dict[str, float]:
    return {name: busy / estimate.cycles for name, busy in sorted(estimate.busy.items(), key=lambda each: -each[1])}


def _issues(runs: Sequence[range]) -> dict[int, float]:
    return dict(Counter(index for run in runs for index in run))


def _ranges(flow: Flow, blocks: Collection[int]) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for block in sorted(blocks):
        start = found.pop()[0] if found and found[-1][1] == 16 * (block - 1) else 16 * block
        found.append((start, 16 * (flow.blocks[block] - 1)))
    return found


def _loop(costs: StepCosts, loop: paths.LoopPath, steady: CycleEstimate, iterations: float | None) -> Loop:
    places, ranges = [at for run in loop.runs for at in run], _ranges(costs.flow, loop.blocks)
    used = [each for each in ranges if any(each[0] <= 16 * run.start <= each[1] for run in loop.runs)]
    return Loop(
        used[0][0],
        used[-1][1],
        loop.depth,
        len(places),
        sum(costs.steps[at].operations for at in places),
        steady.cycles,
        alone(costs, loop.runs),
        steady.limit,
        _shares(steady),
        steady.causes,
        iterations,
        (steady.low, steady.high),
        tuple(ranges),
    )


def _main_loop(costs: StepCosts, loops: Sequence[Loop], lines: Sequence[Line], is_launch: bool) -> int | None:
    """The loop whose own instructions take the most time; without a launch, do the most arithmetic."""
    own: dict[int, list[Line]] = {}
    for line in lines:
        if line.loop is not None and line.issues:
            own.setdefault(line.loop, []).append(line)

    def weight(at: int) -> tuple[float, ...]:
        if is_launch:  # a product that runs behind its warp takes the time of whoever waits
            steps = ((line.issues, costs.steps[line.offset // 16]) for line in own[at])
            behind = sum(issues * step.operations for issues, step in steps if step.kind in _BEHIND)
            return behind, sum(line.cycles for line in own[at])
        trips = USUAL_TRIPS ** loops[at].depth
        return trips * sum(costs.steps[line.offset // 16].operations for line in own[at]), trips * len(own[at])

    return max(own, key=weight, default=None)


def profile_of(subject: Subject, request: Request) -> Profile:
    flow, memory = subject.flow, _checked(request)
    if not flow.words:
        raise Error(f"{brief(subject.kernel.name)} has no instructions")
    threads, shared = _block_size(subject, request.block), whole(request.shared_bytes, "the size of shared memory")
    occupancy = subject.occupancy(threads, shared)
    ways, warps = paths.Paths(flow), occupancy.warps // occupancy.blocks
    if request.grid is None:
        launch, costs, resident = None, static_costs(flow, subject.chip, memory), occupancy.blocks
        overall, issues, roles = once_through(costs, ways.through()), _issues(ways.through()), tuple[Role, ...]()
    else:
        from cubinery.profile.launching import launched

        launch, costs, resident, overall, issues, per_warp, roles = launched(subject, request, occupancy, memory)

    found = ways.loops()
    effort = EFFORT * _LOOPS_IN_FULL // max(len(found), _LOOPS_IN_FULL)
    steady = [steady_state(costs, each.runs, resident, warps, effort) for each in found]
    loops = tuple(
        _loop(costs, each, estimate, per_warp[each.head] if launch else None)
        for each, estimate in zip(found, steady, strict=True)
    )
    whole_way = ProfiledRegion(overall, issues)
    regions = [whole_way if launch else ProfiledRegion(steady[at], _issues(each.runs)) for at, each in enumerate(found)]
    lines = lines_of(subject, found, regions, whole_way, costs.traffic if launch else {})
    main = _main_loop(costs, loops, lines, launch is not None)
    focus = whole_way if main is None else regions[main]
    background = Background(subject, costs, *focus, None if main is None else steady[main], shared)
    return Profile(
        subject.kernel.name,
        subject.kernel.arch,
        subject.chip.name,
        memory,
        threads,
        occupancy,
        overall.cycles,
        overall.limit,
        _shares(overall),
        overall.causes,
        launch,
        loops,
        None if main is None else loops[main],
        advice_for(background, threads, launch, main is not None),
        notes_for(subject, costs, launch is not None, request.sampled),
        lines,
        background,
        cycles_range=(overall.low, overall.high),
        roles=roles,
        sources=totals_of(subject, lines, focus.issues),
    )
