"""Checks of stall counts, reuse flags and the control codes themselves."""

from __future__ import annotations

from collections.abc import Iterator

from cubinery.analysis.distances import Distances, Pair
from cubinery.analysis.flow import Flow
from cubinery.analysis.reuse import cache_hits, may_go_stale
from cubinery.arch.forms import CONTROL_LOW, CONTROL_MASK, REUSE_MASK
from cubinery.arch.timing import GAP, OVERWRITES, RAW, SCOREBOARD_DELAY, UNOBSERVED, WAR, Latency
from cubinery.checks.faults import Violation, spelled
from cubinery.isa import values
from cubinery.isa.control import NO_SCOREBOARD, Control
from cubinery.isa.effects import FIRST, Effects
from cubinery.isa.memo import Memo
from cubinery.isa.reuse_flags import reuse_fault

_CODES = Memo(Control.of)
_IS_PLAIN = Memo[int, bool](lambda top: (code := Control.of(top << CONTROL_LOW)).in_range and code.is_legal)
_WORTH_A_NOTE = 4  # cycles
_LOOK_BACK = 32


def _cycles(count: int) -> str:
    return f"{count} cycle{'s' if count != 1 else ''}"


def _is_beyond_odd_descriptor(flow: Flow, pair: Pair) -> bool:
    """Some of NVIDIA's assembly kernels have an odd register there, and do not treat the next as its other half."""
    layout = flow.effects[pair.second].layout
    if pair.kind != RAW or not layout or layout.form.descriptor is None:
        return False
    field = layout.form.fields[layout.form.descriptor]
    number = values.integer(field, field.extract(flow.words[pair.second]), 0)
    return number % 2 == 1 and pair.registers == 2 << FIRST["UR"] + number


def _stall_fault(flow: Flow, pair: Pair, latency: Latency) -> Violation:
    apart = _cycles(pair.distance)
    if pair.kind == GAP:
        start = f"{{consumer}} is issued {apart} after {{producer}}"
    else:
        first, second = "reads" if pair.kind == WAR else "writes", "reads" if pair.kind == RAW else "overwrites"
        start = f"{{consumer}} {second} {spelled(pair.registers)} {apart} after {{producer}} {first} it"
    hint = f"stall {_cycles(latency.safe - pair.distance)} more between them"
    if pair.distance < latency.needed and not _is_beyond_odd_descriptor(flow, pair):
        return Violation("short-stall", pair.second, pair.first, f"{start}, and needs {latency.safe}", hint)
    doubt = "no other unit may read it so soon" if latency.source == UNOBSERVED else f"ptxas allows {latency.usual}"
    return Violation("tight-stall", pair.second, pair.first, f"{start}; {doubt}", hint)


def short_stalls(flow: Flow) -> Iterator[Violation]:
    """The worst between each two instructions; and after a synchronising one, only the first."""
    distances, stalls = Distances(flow), flow.stalls()
    for first in distances.suspects(stalls):
        worst: dict[int | None, tuple[tuple[bool, int], Pair, Latency]] = {}
        for pair, latency in distances.too_close(stalls, first):
            if pair.distance >= latency.usual:
                continue
            if pair.kind in OVERWRITES and not pair.registers & ~flow.effects[pair.second].reads:
                continue  # a result cannot land before its own operand was read
            key = None if pair.kind == GAP else pair.second
            gravity = pair.distance < latency.needed, latency.safe - pair.distance
            if key not in worst or gravity > worst[key][0]:
                worst[key] = gravity, pair, latency
        yield from (_stall_fault(flow, pair, latency) for _, pair, latency in worst.values())


def needless_stalls(flow: Flow) -> Iterator[Violation]:
    """Only where everything that the stall could be for is in view: well inside a block, or at the very start."""
    distances, stalls = Distances(flow), flow.stalls()
    for start, end in flow.blocks.items():
        for index in range(start, end - 1):
            stall, here = stalls[index], flow.effects[index]
            if not SCOREBOARD_DELAY + _WORTH_A_NOTE <= stall < 16 or here.operation.is_fence or not here.touched:
                continue
            if (
                here.operation.unit.variable
                or here.operation.unit.pipe == "tensor"
                or flow.effects[index + 1].operation.is_fence
            ):
                continue
            first, elapsed = index, 0
            while first > start and elapsed < _LOOK_BACK:
                first -= 1
                elapsed += stalls[first]
            if elapsed < _LOOK_BACK // 2 and flow.predecessors[start]:
                continue
            stalls[index] = needed = SCOREBOARD_DELAY
            for producer in range(index, first - 1, -1):
                for pair, latency in distances.too_close(stalls, producer):
                    if pair.second > index or pair.detours:
                        needed = max(needed, SCOREBOARD_DELAY + latency.safe - pair.distance)
                if stall - needed < _WORTH_A_NOTE:
                    break
            else:
                yield Violation(
                    "needless-stall", index, None, f"{{consumer}} stalls for {stall} cycles", f"{needed} would do"
                )
            stalls[index] = stall


def illegal_codes(flow: Flow) -> Iterator[Violation]:
    def is_doubtful(code: int, effects: Effects) -> bool:
        word = code << CONTROL_LOW
        return not _IS_PLAIN[code] or bool(effects.layout and reuse_fault(word, effects.layout, effects.operation))

    codes, effects_at = flow.codes, flow.effects
    odd = {code for code in set(codes) if not _IS_PLAIN[code] or code << CONTROL_LOW & REUSE_MASK}
    kinds = {(code, id(each.layout)): each for code, each in zip(codes, effects_at, strict=True) if code in odd}
    odd = {code for (code, _), each in kinds.items() if is_doubtful(code, each)}
    doubtful = [at for at, code in enumerate(codes) if code in odd] if odd else []
    for index in sorted({*flow.places_of(lambda each: each.forbidden), *doubtful}):
        word = flow.words[index]
        code, effects = _CODES[word & CONTROL_MASK], flow.effects[index]
        if not code.in_range:
            yield Violation("illegal-control", index, None, "there is no scoreboard 6", "they count from 0 to 5")
        elif not code.is_legal and effects.layout:
            message = f"nvdisasm rejects a stall of {code.stall} that does not yield"
            yield Violation("illegal-control", index, None, message, "write Y in the control code")
        elif word & REUSE_MASK and effects.layout and (fault := reuse_fault(word, effects.layout, effects.operation)):
            yield Violation("illegal-control", index, None, *fault)
        elif forbidden := effects.operation.forbidden:
            for side, board in (("read", code.read), ("write", code.write)):
                if board != NO_SCOREBOARD and side in forbidden:
                    message = f"{effects.operation.mnemonic} cannot have a {side} scoreboard"
                    yield Violation(
                        "illegal-control", index, None, message, f"write {side[0].upper()}- in the control code"
                    )


def stale_reuse(flow: Flow) -> Iterator[Violation]:
    for index, registers, setter, writer in cache_hits(flow) if may_go_stale(flow) else ():
        if writer >= 0:
            message = (
                f"{{consumer}} would take the old {spelled(registers)} from the reuse cache, where {{producer}} left it"
            )
            yield Violation("stale-reuse", index, setter, message, "remove that .reuse")
