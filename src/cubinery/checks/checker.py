"""Every check, on one function."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import chain

from cubinery.analysis.flow import Flow
from cubinery.binary.functions import ElfFunction
from cubinery.checks import advice, asynchrony, convergence, copies, declarations, stalls, waits
from cubinery.checks.faults import CHECKS, Violation


def _of_control_codes(flow: Flow) -> Iterator[Violation]:
    for check in (
        stalls.illegal_codes,
        stalls.short_stalls,
        stalls.stale_reuse,
        waits.missing_waits,
        copies.early_reads,
    ):
        yield from check(flow)


def doubts_control_codes(flow: Flow) -> bool:
    return any(_of_control_codes(flow))


def faults_of(
    flow: Flow, function: ElfFunction, banks: Mapping[int, int] | None, notes: Collection[str]
) -> list[Violation]:
    """`notes` names those of NOTES that are wanted."""
    if not flow.words:
        return []
    found = chain(
        _of_control_codes(flow),
        copies.unpadded_copies(flow),
        convergence.diverged_warps(flow, function.is_kernel),
        declarations.counts(flow, function),
        declarations.offsets(flow, function),
        declarations.memory(flow, function, banks),
        advice.unknown_words(flow),
        advice.open_end(flow),
        advice.uninitialised(flow) if function.is_kernel else (),
        asynchrony.unmatched(flow, function.is_kernel, "unchecked" in notes),
        advice.banks(flow) if "bank-conflict" in notes else (),
        stalls.needless_stalls(flow) if "needless-stall" in notes else (),
    )
    graded = (fault._replace(severity=fault.severity or CHECKS[fault.check]) for fault in found)
    return sorted(graded, key=lambda fault: fault.consumer)
