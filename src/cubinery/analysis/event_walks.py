"""Follows each event of `in_flight` until a wait ends it, and notes what it meets. This is translated code."""

from __future__ import annotations

from cubinery.native.kinds import Array, Int32, NativeRecord

CELLS, MOST_MET = 9, 512  # of a set of registers; and the most pairs that are noted
GIVEN_UP = -1
CLOSES_GROUP = 1 << 24  # in a code, in place of a write board
_READING, _WRITING, _EARLY_PREDICATE, EVENTS_EACH = 0, 1, 2, 4
_LANE, _LEVELS, _GROUPS = 0x0101010101010101, 0x7F7F7F7F7F7F7F7F, 0x40
_STEPS_EACH = 400


class WalkedOperation(NativeRecord):
    """A queue is a bit, as in `timing.QueuePlace`."""

    operands_queue: int
    results_queue: int
    behind_operands: int
    behind_results: int
    is_variable: int
    accumulates: int  # the next in its queue may read its results at once
    effect: int  # as the last cell of a set of registers has these three
    awaits: int
    early: int  # the predicates, if it has written them once it has read its operands
    drains: int  # a barrier ends the reading of those whose `drained_by` has one of these bits
    drained_by: int


class Walks(NativeRecord):
    count: int
    kinds: Array[WalkedOperation]
    kind_of: Array[Int32]  # the rest is by instruction
    codes: Array[Int32]
    tested: Array[int]  # the bits of a proof that its DEPBAR tests
    reads: Array[int]
    writes: Array[int]
    late_reads: Array[int]
    jumps: Array[Int32]  # 0, or where its targets start. They end with -1
    targets: Array[Int32]
    seen_by: Array[Int32]  # the last walk that has jumped there,
    seen_with: Array[int]  # and with what proof
    stack: Array[int]
    met: Array[Int32]  # pairs of an event, of which each instruction has EVENTS_EACH, and an instruction
    found: int
    steps: int


def _raised(code: int, writes: int) -> int:
    """The boards of a control code that hold until an instruction has written, or has read."""
    on_write = _GROUPS if code & CLOSES_GROUP else 1 << (code >> 5 & 7) & 0x3F
    return on_write | (1 - writes) << (code >> 8 & 7) & 0x3F


def _is_issuing(walks: Walks, index: int) -> bool:
    kind = walks.kinds[walks.kind_of[index]]
    return walks.codes[index] & 0x1F != 0 and (kind.is_variable != 0 or kind.effect != 0)


def _overlap(one: Array[int], first: int, other: Array[int], second: int, skipped: int) -> int:
    """`skipped` is of the last cell."""
    both = one[CELLS * first + CELLS - 1] & other[CELLS * second + CELLS - 1] & ~skipped
    for cell in range(CELLS - 1):
        both |= one[CELLS * first + cell] & other[CELLS * second + cell]
    return both


def _meets(walks: Walks, event: int, part: int, index: int, is_behind: int) -> int:
    own, last = walks.kinds[walks.kind_of[event]], CELLS * index + CELLS - 1
    if part == _EARLY_PREDICATE:
        return own.early & walks.writes[CELLS * event + CELLS - 1] & (walks.reads[last] | walks.writes[last])
    if part == _READING:
        return 0 if is_behind else _overlap(walks.late_reads, event, walks.writes, index, 0)
    if is_behind and own.accumulates:
        return 0
    effect = own.effect & walks.kinds[walks.kind_of[index]].awaits
    overwritten = 0 if is_behind else _overlap(walks.writes, event, walks.writes, index, own.early)
    return effect | overwritten | _overlap(walks.writes, event, walks.reads, index, own.early)


def _walk(walks: Walks, event: int, part: int) -> bool:
    """False if it has given up."""
    own, stack, number = walks.kinds[walks.kind_of[event]], walks.stack, EVENTS_EACH * event + part
    writes, drained_by = part & _WRITING, own.drained_by if part == _READING else 0
    queue = own.results_queue if writes else own.operands_queue if part == _READING else 0
    index, proof, depth, goes_on = event, _raised(walks.codes[event], writes), 0, True
    while goes_on or depth:
        if goes_on and walks.jumps[index]:
            at = walks.jumps[index]
            while walks.targets[at] >= 0:
                place, at = walks.targets[at], at + 1
                is_new = walks.seen_by[place] != number + 1
                if is_new or walks.seen_with[place] & ~proof:
                    if depth == 2 * walks.count:
                        return False
                    walks.seen_by[place] = number + 1
                    walks.seen_with[place] = proof if is_new else proof & walks.seen_with[place]
                    stack[depth], stack[depth + 1], depth = place, walks.seen_with[place], depth + 2
            goes_on = False
            continue
        if goes_on:
            index += 1
        else:
            index, proof, depth = stack[depth - 2], stack[depth - 1], depth - 2
        walks.steps -= 1
        if walks.steps < 0 or walks.found == MOST_MET:
            return False
        goes_on = index < walks.count and walks.codes[index] >> 11 & 0x3F & proof == 0
        if goes_on:
            other = walks.kinds[walks.kind_of[index]]
            is_behind = queue & (other.behind_results if writes else other.behind_operands)
            if _meets(walks, event, part, index, is_behind):
                walks.met[2 * walks.found], walks.met[2 * walks.found + 1] = number, index
                walks.found += 1
            goes_on = walks.tested[index] & proof == 0
            if _is_issuing(walks, index):
                raised = _raised(walks.codes[index], writes) if is_behind else 0
                proof = (proof | (proof & _LANE * raised) << 8 | raised) & _LEVELS
                goes_on &= other.drains & drained_by == 0
    return True


def walk_all(walks: Walks) -> int:
    """How many pairs have been noted; or GIVEN_UP."""
    walks.steps, walks.found = _STEPS_EACH * walks.count, 0
    for index in range(walks.count + 1):
        walks.seen_by[index] = 0
    for index in range(walks.count):
        if _is_issuing(walks, index):
            kind = walks.kinds[walks.kind_of[index]]
            has_result = _overlap(walks.writes, index, walks.writes, index, kind.early) | kind.effect
            if has_result and not _walk(walks, index, _WRITING):
                return GIVEN_UP
            if _overlap(walks.late_reads, index, walks.late_reads, index, 0) and not _walk(walks, index, _READING):
                return GIVEN_UP
            if kind.early and not _walk(walks, index, _EARLY_PREDICATE):
                return GIVEN_UP
    return walks.found
