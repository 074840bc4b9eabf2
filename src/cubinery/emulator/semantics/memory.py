"""Loads, stores, atomics and copies. Each takes effect at once, in the order of the lanes."""

from __future__ import annotations

import operator
from collections.abc import Callable

from cubinery.emulator.addressing import locate, locate_part, space_of
from cubinery.emulator.numerics import BFLOAT, HALF, canonical, flushed, is_chosen, narrow, sum_to_odd, widen
from cubinery.emulator.operands import NotEmulated, Op, TracedOperand
from cubinery.emulator.semantics.registry import semantics
from cubinery.emulator.state import BANK_BYTES, LANES, RANK_SHIFT, AccessKind, Space, Status, mask_of
from cubinery.native.code import Pointer, shape_of
from cubinery.native.values import BOOL, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64, Traced, Type, where

# Caching, ordering and scope make no difference where every access takes effect at once.
_HINTS = (
    *("E", "EF", "EL", "LU", "EU", "NA", "U", "BYPASS", "LTC64B", "LTC128B", "LTC256B", "PRIVATE"),
    *("CONSTANT", "STRONG", "MMIO", "CTA", "SM", "GPU", "SYS", "VC", "EFL2", "ENL2", "ELL2"),
)
_SIZES = {"U8": (U8, 1), "S8": (S8, 1), "U16": (U16, 1), "S16": (S16, 1), "64": (U32, 2), "128": (U32, 4)}
_SPACES = {"G": Space.GLOBAL, "S": Space.SHARED, "L": Space.LOCAL}


def _space(op: Op) -> Space:
    op.ignore(*_HINTS)
    return _SPACES.get(op.mnemonic[-1], Space.GENERIC)


def _elements(op: Op) -> tuple[Type, int]:
    if op.has("256") and op.mnemonic in ("LDG", "STG"):  # its last operand is a mask of the eight words
        op.fail_where(op.sources.pop().bits() != 0xFF, Status.REFUSED)
        return U32, 8
    return op.choose(_SIZES, (U32, 1))


def _are_adjacent(op: Op, pointers: Pointer, size: int) -> Traced:
    """Whether each lane's piece starts where the last one's ends, so that one copy moves them all."""
    each = pointers.get()
    return ~(each != op.code.vector(range(0, LANES * size, size), U64) + each.lane(0)).any()


def _gather(op: Op, pointers: Pointer, type: Type, count: int, lanes: int = LANES) -> Traced:
    """All that the first lane points at, then the second, and so on."""
    rows, row = op.code.scratch(type, lanes * count), shape_of(type, count)
    are_adjacent = _are_adjacent(op, pointers, row.itemsize)
    with op.code.when(are_adjacent):
        rows.set(pointers[0].follow(shape_of(type, lanes * count)).get())
    for group in op.code.count(where(are_adjacent, 0, lanes // 8)):
        for lane in (group * 8 + index for index in range(8)):
            rows.offset_by(lane * row.itemsize, row).set(pointers[lane].follow(row).get())
    return rows.get()


def _scatter(op: Op, pointers: Pointer, rows: Pointer, type: Type, count: int, lanes: int = LANES) -> None:
    row, whole = shape_of(type, count), shape_of(type, lanes * count)
    are_adjacent = _are_adjacent(op, pointers, row.itemsize)
    with op.code.when(are_adjacent):
        pointers[0].follow(whole).set(rows.offset_by(0, whole).get())
    for lane in op.code.count(where(are_adjacent, 0, lanes)):
        pointers[lane].follow(row).set(rows.offset_by(lane * row.itemsize, row).get())


def _columns(rows: Traced, count: int) -> list[Traced]:
    return [rows.shuffled(range(index, rows.lanes, count)) for index in range(count)]


def _gather_columns(op: Op, pointers: Pointer, count: int) -> list[Traced]:
    """`_columns` of `_gather`, for several words. Eight lanes are transposed at a time, in halves of 128 bits: AVX2
    and NEON are slow to shuffle across those."""
    columns, evens = op.code.scratch(U32, count, LANES // 8, 8), (0, 2, 8, 10, 4, 6, 12, 14)
    for group in op.code.count(LANES // 8):
        rows = [pointers[group * 8 + index].follow(shape_of(U32, count)).get() for index in range(8)]
        while len(rows) > 2:
            rows = [a.shuffled(range(2 * a.lanes), b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
        halves = (0, 1, 2, 3, *range(4 * count, 4 * count + 4))
        parts = [rows[0].shuffled((4 * index + at for at in halves), rows[1]) for index in range(count)]
        for _ in range(count.bit_length() - 1):
            pairs = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [a.shuffled((at + odd for at in evens), b) for odd in (0, 1) for a, b in pairs]
        for index, part in enumerate(parts):
            columns[index][group].set(part)
    return [columns[index].get() for index in range(count)]


def _rows(op: Op, sources: list[TracedOperand], type: Type, count: int) -> Pointer:
    """Each lane's registers, side by side."""
    words = [each.word(index).spread(LANES) for each in sources for index in range(count // len(sources))]
    while len(words) > 1:
        order = [side * words[0].lanes + at for at in range(words[0].lanes) for side in (0, 1)]
        half = len(words) // 2
        words = [a.shuffled(order, b) for a, b in zip(words[:half], words[half:], strict=True)]
    return op.code.variable(words[0].to(type))


@semantics("LD LDG LDS LDL")
def load(op: Op) -> None:
    """A thread whose last predicate is false reads zeros."""
    type, count = _elements(op)
    lanes = op.lanes & mask_of(op.condition()) if op.conditions else op.lanes
    pointers = locate(op, op.sources[0].address(), type.bits // 8 * count, _space(op), AccessKind.READ, lanes)
    op.result(*_gather_columns(op, pointers, count) if count > 1 else [_gather(op, pointers, type, 1)])


@semantics("ST STG STS STL")
def store(op: Op) -> None:
    type, count = _elements(op)
    address, *data = op.sources
    rows = _rows(op, data, type, count)
    pointers = locate(op, address.address(), type.bits // 8 * count, _space(op), AccessKind.WRITE, stored=rows)
    _scatter(op, pointers, rows, type, count)


@semantics("LDC ULDC LDCU")
def load_constant(op: Op) -> None:
    """A uniform load may be speculative, so it can read past the end of what a bank holds, where it finds zeros."""
    (type, count), [source] = _elements(op), op.exactly(1)
    offset, size = source.address().to(U32), type.bits // 8 * count
    bank = source.bank()
    facts: dict[str, Traced | int] = {
        "address": offset,
        "space": Space.CONSTANT,
        "size": size,
        "register": bank,
        "kind": 0,
    }
    if op.mnemonic == "LDC":
        room = op.worker.bank_sizes[bank].get()
        op.fail_where((offset >= BANK_BYTES) | (offset + size > room), Status.OUT_OF_BOUNDS, **facts)
    op.fail_where(offset & min(size, 8) - 1 != 0, Status.MISALIGNED, **facts)
    if offset.lanes == 1:
        op.result(*(source.constant_at(offset, type)[index].get() for index in range(count)))
        return
    offsets, columns = op.code.variable(offset), op.code.scratch(type, count, LANES)
    for lane in op.code.count(LANES):
        for index in range(count):
            columns[index][lane].set(source.constant_at(offsets[lane].get(), type)[index].get())
    op.result(*(columns[index].get() for index in range(count)))


@semantics("LDGSTS")
def copy(op: Op) -> None:
    """With .ZFILL, the low bits of the global address say how many of the last bytes are zeros instead."""
    op.ignore(*_HINTS)
    code, (_, count), (target, source) = op.code, _elements(op), op.sources
    size, address = 4 * count, source.address().spread(LANES)
    lanes = op.lanes & mask_of(op.condition()) if op.conditions else op.lanes
    missing = address.to(U32) & (size - 1 if op.has("ZFILL") else 0)
    address, short = address - missing.to(U64), lanes & mask_of(missing != 0)
    whole = _gather(op, locate(op, address, size, Space.GLOBAL, AccessKind.READ, lanes & ~short), U32, count)
    rows = code.variable(whole)
    if op.has("ZFILL"):
        for lane in code.each_bit(short):
            present = size - missing.lane(lane)
            data = code.at(locate_part(op, address.lane(lane), present, lane), shape_of(U8))
            for index in code.count(present):
                rows.offset_by(lane * size + index, shape_of(U8)).set(data[index].get())
    pointers = locate(op, target.address(), size, Space.SHARED, AccessKind.COPY)
    _scatter(op, pointers, rows, U32, count)


def transposed(matrix: Traced) -> Traced:
    """An 8 x 8 matrix of 16-bit elements, two in each lane."""
    return matrix.view(U16).shuffled(at % 8 * 8 + at // 8 for at in range(64)).view(U32)


def _matrices(op: Op, access: AccessKind, count: int, stored: Pointer | None = None) -> Pointer:
    """The rows of 16 bytes that fill `count` registers: lanes 8i to 8i + 7 point at those of register i."""
    op.ignore("2", "4")
    op.need_whole_warp()
    return locate(op, op.sources[0].address(), 16, Space.SHARED, access, op.lanes & (1 << 8 * count) - 1, stored)


def _unpacked(matrix: Traced, bits: int) -> Traced:
    """Each row has 16 packed elements and then padding. A thread gets four of them, each in a byte."""
    starts = (lane // 4 * 16 + lane % 4 * bits // 2 for lane in range(LANES))
    word = matrix.view(U8).shuffled(start + at for start in starts for at in range(4)).view(U32)
    first, second, third, fourth = ((word >> bits * at & (1 << bits) - 1) << 8 * at for at in range(4))
    return first | second | third | fourth


@semantics("LDSM")
def load_matrices(op: Op) -> None:
    """.MT1616 transposes 16 x 16 bytes, which take two registers."""
    count, shape = op.targets[0].width, op.which("M88 MT88 M816 MT1616")
    bits = op.choose({"16": 16} if "88" in shape else {"8": 8, "U4x16P64TO8": 4, "U6x16P32TO8": 6})
    rows = _gather(op, _matrices(op, AccessKind.READ, count), U32, 4, 8 * count)
    matrices = [rows.shuffled(range(LANES * index, LANES * (index + 1))) for index in range(count)]
    matrices = [
        _unpacked(each, bits) if bits < 8 else transposed(each) if shape == "MT88" else each for each in matrices
    ]
    if shape == "MT1616":
        pairs = zip(matrices[::2], matrices[1::2], strict=False)
        matrices = [
            upper.view(U8).shuffled((at % 16 * 16 + at // 16 + half for at in range(128)), lower.view(U8)).view(U32)
            for upper, lower in pairs
            for half in (0, 8)
        ]
    op.result(*matrices)


@semantics("STSM")
def store_matrices(op: Op) -> None:
    """.MT168 transposes 16 x 8 bytes, of which a thread has what it would have of the sums of an MMA."""
    count, shape = op.sources[1].width, op.which("M88 MT88 MT168")
    op.which("8" if shape == "MT168" else "16")
    matrices = op.code.scratch(U32, count, LANES)
    for index in range(count):
        matrix = op.sources[1].word(index)
        if shape == "MT168":
            order = (
                row % 8 * 16 + column // 2 * 4 + row // 8 * 2 + column % 2 for column in range(8) for row in range(16)
            )
            matrix = matrix.view(U8).shuffled(order).view(U32)
        matrices[index].set(transposed(matrix) if shape == "MT88" else matrix)
    _scatter(op, _matrices(op, AccessKind.WRITE, count, matrices), matrices, U32, 4, 8 * count)


@semantics("QSPC")
def query_space(op: Op) -> None:
    op.ignore("E")
    address = op.sources[0].address()
    truth = space_of(address) == op.choose(_SPACES | {"D": Space.SHARED})  # .D is that of the whole cluster
    if op.has("S"):
        truth = truth & ((address.to(U32) ^ op.warp.shared_base.get()) >> RANK_SHIFT == 0)
    op.predicates(truth)
    op.result(where(truth, -1, 0))


_UPDATES: dict[str, Callable[[Traced, Traced], Traced]] = {
    "ADD": operator.add,
    "MIN": Traced.min,
    "MAX": Traced.max,
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "EXCH": lambda _, new: new,
    "INC": lambda old, limit: where(old >= limit, 0, old + 1),
    "DEC": lambda old, limit: where((old == 0) | (old > limit), limit, old - 1),
}
# The type of an element, and how many there are.
_ATOMS = {
    "32": (U32, 1),
    "S32": (S32, 1),
    "64": (U64, 1),
    "S64": (S64, 1),
    "128": (U64, 2),
    "F64": (F64, 1),
    "F32": (F32, 1),
    "F32x2": (F32, 2),
    "F32x4": (F32, 4),
    **{f"{name}x{count}": (U16, count) for name in ("F16", "BF16") for count in (2, 4, 8)},
}


def _updated(op: Op, old: Traced, operand: Traced) -> Traced:
    name = op.which(" ".join(_UPDATES))
    if old.type == U16:
        format = BFLOAT if "BF16" in op.layout.modifiers else HALF
        a, b = (widen(each, format).to(F64) for each in (old, operand))
        is_kept = is_chosen(a, b, op.code.constant(name == "MIN", BOOL))
        return narrow(sum_to_odd(a, b) if name == "ADD" else where(is_kept, a, b), format)
    if old.type == F32:
        flush = flushed if op.has("FTZ") else lambda value: value
        return canonical(flush(_UPDATES[name](flush(old), flush(operand)))).view(F32)
    return _UPDATES[name](old, operand)


@semantics("ATOM ATOMG ATOMS RED REDG")
def atomic(op: Op) -> None:
    """.CAST gives whether it stored, not the old value. .POPC.INC adds 1 for each thread."""
    op.ignore("RN", "SPIN")
    code, (type, count), (address, *data) = op.code, op.choose(_ATOMS, (U32, 1)), op.sources
    size, shape = type.bits // 8 * count, shape_of(type, count)
    if len(data) != (2 if op.has("CAS", "CAST") else 0 if op.has("POPC") and op.has("INC") else 1):
        raise NotEmulated("this atomic operation")
    pointers = locate(op, address.address(), size, _space(op), AccessKind.SWAP if len(data) == 2 else AccessKind.ATOMIC)
    rows = [_rows(op, [each], U32, size // 4) for each in data]
    olds, stored = code.variable(code.constant(0, U32, LANES * size // 4)), code.variable(0)
    for lane in code.each_bit(op.lanes):
        place = pointers[lane].follow(shape)
        old, operands = place.get(), [each.offset_by(lane * size, shape).get() for each in rows]
        olds.offset_by(lane * size, shape).set(old)
        if op.has("CAS", "CAST"):
            is_equal = ~(old != operands[0]).any()
            place.set(where(is_equal, operands[1], old))
            stored.add(is_equal.to(U32) << lane)
        else:
            place.set(_updated(op, old, *operands) if operands else old + 1)
    succeeded = stored.get().view(BOOL) if op.has("CAST") else code.constant(1, BOOL)
    op.predicates(succeeded)
    if op.targets and op.has("CAST"):
        op.result(succeeded.to(U64 if op.targets[0].width == 2 else U32))
    elif op.targets:
        op.result(*_columns(olds.get(), size // 4))
