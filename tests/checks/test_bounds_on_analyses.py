"""The quick bounds clear no function in which the whole analysis finds something. The code is ptxas's, with damage."""

import random
from collections import Counter

import pytest
from support import SWEEP, built

import cubinery
from cubinery.analysis.all_awaited import is_all_awaited
from cubinery.analysis.distances import Distances
from cubinery.analysis.divergence import Divergence
from cubinery.analysis.flow import Flow
from cubinery.analysis.function_flow import flow_of
from cubinery.analysis.in_flight import InFlight
from cubinery.analysis.reuse import cache_hits, may_go_stale
from cubinery.arch.forms import CONTROL_LOW, CONTROL_MASK, REUSE_LOW
from cubinery.arch.target import target
from cubinery.arch.timing import OVERWRITES, Trust
from cubinery.binary import reader
from cubinery.binary.functions import functions_of
from cubinery.ir.body import NOP

FILES = ["divergent.cu", "divide.cu", "mixed.cu", "tiled.cu", "run/loops.cu", "run/control.cu"]
BY_LANE = """S2R R0, SR_TID.X
LOP3.LUT R2, R0, 0x1f, RZ, 0xc0, !PT
again: ISETP.GE.AND P0, PT, R2, 0x10, PT
BSSY B0, joined
@P0 BRA inner
IADD3 R3, R3, 0x1, RZ
inner: BSYNC B0
joined: BAR.SYNC 0x0
ISETP.GE.AND P1, PT, R3, R4, PT
@P1 BRA again
EXIT
"""


def damaged(arch):
    chance = random.Random(7)
    for cubin in (*(built(file, arch) for file in FILES), *[bytes(cubinery.assemble(BY_LANE, arch))] * 5):
        for function in functions_of(reader.read(cubin)):
            flow = flow_of(function, target(arch))
            regrouping = flow.places_of(lambda each: each.mnemonic in ("BSSY", "BSYNC", "WARPSYNC", "BAR", "DEPBAR"))
            waiting = [at for at, code in enumerate(flow.codes) if code >> 11 & 63]
            yield flow
            for _ in range((40 if SWEEP else 4) * (len(flow.words) < 1500)):
                words = list(flow.words)
                for at in chance.choices(regrouping, k=bool(regrouping) * chance.randrange(3)):
                    words[at] = words[at] & CONTROL_MASK | NOP
                for at in chance.choices(waiting, k=bool(waiting) * chance.randrange(2)):
                    words[at] &= ~(63 << CONTROL_LOW + 11)
                for at in chance.choices(range(len(words)), k=chance.randrange(8)):
                    words[at] ^= 1 << chance.choice([*range(CONTROL_LOW, REUSE_LOW + 3), *[REUSE_LOW] * 9, 12, 15, 17])
                yield Flow(words, flow.target, flow.tables)


def waits(flow):
    found = []
    InFlight(flow, Trust.UNDOUBTED).run(lambda *each: found.append(each))
    return not is_all_awaited(flow, Trust.UNDOUBTED), bool(found)


def both_sides(flow):
    return Divergence(flow).may_be_on_both_sides(lambda _: False), any(
        it.on_both_sides for it in Divergence(flow).splits()
    )


def by_lane(flow):
    found = any(each.on_both_sides and each.is_by_lane for each in Divergence(flow).splits())
    return Divergence(flow).may_be_on_both_sides(lambda _: True), found


def reuse(flow):
    return may_go_stale(flow), any(writer >= 0 for *_, writer in cache_hits(flow))


def stalls(flow):
    distances, counts = Distances(flow), flow.stalls()
    suspects = distances.suspects(counts)
    found = {
        first
        for first in range(len(counts))
        for pair, latency in distances.too_close(counts, first)
        if pair.distance < latency.usual
        and (pair.kind not in OVERWRITES or pair.registers & ~flow.effects[pair.second].reads)
    }
    return found <= set(suspects) and bool(found), bool(found)


@pytest.mark.parametrize("verdicts", [waits, both_sides, by_lane, reuse, stalls])
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_a_bound_doubts_whatever_its_analysis_finds(arch, verdicts):
    counts = Counter(map(verdicts, damaged(arch)))
    assert not counts[False, True] and counts[True, True] and counts[False, False]


@pytest.mark.parametrize(("file", "arch"), [("generic.cu", "sm_120"), ("asynchronous.cu", "sm_90a")])
def test_the_bound_on_waits_agrees_on_early_predicates_and_warpgroup_mmas_without_any_one_wait(file, arch):
    counts = Counter()
    for function in functions_of(reader.read(built(file, arch))):
        flow = flow_of(function, target(arch))
        counts[waits(flow)] += 1
        for at, word in enumerate(flow.words):
            mutants = [word & ~(1 << CONTROL_LOW + 11 + board) for board in range(6)]
            mutants += [word & CONTROL_MASK | NOP] * ("DEPBAR" in flow.effects[at].operation.name)
            for each in set(mutants) - {word}:
                counts[waits(Flow([*flow.words[:at], each, *flow.words[at + 1 :]], flow.target, flow.tables))] += 1
    assert counts.keys() == {(True, True), (False, False)}
