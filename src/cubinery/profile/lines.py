"""The listing: each instruction with its share of the estimates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cubinery.analysis.flow import Flow
from cubinery.analysis.liveness import live_after
from cubinery.cycles.estimates import CycleEstimate
from cubinery.cycles.paths import LoopPath
from cubinery.cycles.steps import Traffic
from cubinery.isa.control import Control
from cubinery.isa.effects import FILES
from cubinery.isa.raw import raw_statement
from cubinery.profile.results import Access, Line
from cubinery.profile.subject import Subject
from cubinery.toolchain.cubin import source_lines_of


class ProfiledRegion(NamedTuple):
    estimate: CycleEstimate
    issues: dict[int, float]


def _text(flow: Flow, index: int) -> str:
    word, layout = flow.words[index], flow.effects[index].layout
    return f"{Control.of(word)} {layout.text(word, 16 * index)}" if layout else raw_statement(word)


def _length(flow: Flow) -> int:
    """Without the padding, and the branch to itself before that."""
    count = len(flow.words)
    while count > 1 and flow.effects[count - 1].operation.mnemonic == "NOP":
        count -= 1
    return count - (count > 1 and flow.after(count - 1) == (count - 1,))


def _access(traffic: Traffic) -> Access:
    return Access(*traffic[:2], traffic.sectors, traffic.fewest_sectors, traffic.l2_sectors, traffic.dram_sectors)


def lines_of(
    subject: Subject,
    loops: Sequence[LoopPath],
    regions: Sequence[ProfiledRegion],
    rest: ProfiledRegion,
    traffic: Mapping[int, Traffic],
) -> tuple[Line, ...]:
    """An instruction takes its figures from the region of its innermost loop, or from `rest`."""
    flow, innermost = subject.flow, dict[int, int]()
    for at in sorted(range(len(loops)), key=lambda at: loops[at].depth):
        innermost |= {index: at for block in loops[at].blocks for index in range(block, flow.blocks[block])}
    stalls, states = (defaultdict[tuple[int, int], dict[str, float]](dict) for _ in range(2))
    for region in {id(each): each for each in (rest, *regions)}.values():
        for found, figures in ((stalls, region.estimate.lost), (states, region.estimate.states)):
            for (index, name), cycles in figures.items():
                found[id(region), index][name] = cycles
    live, sources, lines = dict(live_after(flow, FILES["R"])), source_lines_of(subject.cubin), []
    for index in range(_length(flow)):
        region = regions[innermost[index]] if index in innermost else rest
        place = sources.at(subject.kernel.name, 16 * index)
        lines.append(
            Line(
                16 * index,
                _text(flow, index),
                subject.source(16 * index),
                innermost.get(index),
                region.issues.get(index, 0),
                stalls[id(region), index],
                live[index].bit_count(),
                _access(traffic[index]) if index in traffic else None,
                states[id(region), index],
                place.file.path if place else None,
                place.line if place else None,
            )
        )
    return tuple(lines)
