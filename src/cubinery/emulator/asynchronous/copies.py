"""TMA: bulk copies and tensor copies; and the other writes that an mbarrier counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cubinery.arch import tensor_maps
from cubinery.arch.forms import bits_of
from cubinery.arch.tensor_maps import ELEMENTS, TensorMapFields
from cubinery.dtypes import dtype_named
from cubinery.emulator.asynchronous.boxes import BoxRows, box_of, im2col_rows, tiled_box
from cubinery.emulator.asynchronous.context import ActionContext, Actor, Offsets, SharedPlace, Stop
from cubinery.emulator.asynchronous.matrices import PIECE, swizzled
from cubinery.emulator.asynchronous.mbarriers import Mbarrier, mbarrier_at
from cubinery.emulator.asynchronous.registry import Action, ActionSource, action
from cubinery.emulator.operands import NotEmulated
from cubinery.emulator.state import RANK_SHIFT, AccessKind, Agent

Bytes = NDArray[np.uint8]
Combine = Callable[[Bytes, Bytes], Bytes]  # the old bytes and the new
_HINTS = ("LTC64B", "LTC128B", "LTC256B", "STRONG", "SM", "GPU", "SYS", "RN")
_RANKS = {f"{rank}D": rank for rank in range(1, 6)}
_NAN = np.frombuffer(b"\xf7\x7f", np.uint8)  # repeated, this is a NaN in every format
_TYPES = {"S32": "int32", "U64": "uint64", "64": "uint64", "S64": "int64", "BF16": "bfloat16"}
_TYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "ADD": np.add,
    "MIN": np.fmin,
    "MAX": np.fmax,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "INC": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "DEC": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _reduction(name: str, type_name: str, flushes: bool) -> Combine:
    def flushed(values: NDArray[Any]) -> NDArray[Any]:
        return np.where(abs(values) < 2.0**-126, values * 0, values) if flushes else values

    def combine(old: Bytes, new: Bytes) -> Bytes:
        if "int" not in type_name and (not type_name or name not in ("ADD", "MIN", "MAX")):
            raise Stop(f"there is no reduction .{name} of this type")
        dtype = dtype_named(type_name)
        with np.errstate(all="ignore"):
            result = flushed(_REDUCTIONS[name](flushed(old.view(dtype)), flushed(new.view(dtype))))
        return result.astype(dtype).view(np.uint8)

    return combine


def _typed_reduction(statement: ActionSource) -> Combine:
    return _reduction(statement.which(" ".join(_REDUCTIONS)), statement.choose(_TYPES, "uint32"), statement.has("FTZ"))


@lru_cache(1024)
def _pieces(start: int, size: int, swizzle: int = 0, atom: int = PIECE) -> Offsets:
    return swizzled(np.arange(start, start + size, PIECE), swizzle, atom)


def _receivers(
    context: ActionContext, place: SharedPlace, mbarrier: int, ranks: int | None, in_pairs: bool = False
) -> Iterator[tuple[int, Mbarrier]]:
    """Each block that gets the bytes, and the mbarrier that counts them. `ranks` is the mask of a multicast."""
    rank, offset = divmod(mbarrier, 1 << RANK_SHIFT)
    if ranks is None:
        barrier = mbarrier_at(context, mbarrier)
        if (barrier.place.block ^ place.block) > in_pairs:
            raise Stop("the mbarrier is not in the block that gets the data")
        yield place.block, barrier
    for each in bits_of(ranks or 0):
        yield (
            context.block_of_rank(each),
            mbarrier_at(context, (each & ~1 | rank & 1 if in_pairs else each) << RANK_SHIFT | offset),
        )


def _deliver(
    context: ActionContext,
    block: int,
    barrier: Mbarrier,
    pieces: Offsets,
    data: Bytes,
    counted: int,
    combine: Combine | None = None,
) -> None:
    """`data` is cut into as many pieces as there are offsets."""
    size = data.size // len(pieces)
    context.check_room(int(pieces.max()) + size)
    if context.has_shadow:
        context.touch(
            block, pieces, size, AccessKind.ASYNC_ATOMIC if combine else AccessKind.ASYNC_WRITE, barrier.actor()
        )
    shared = _in_pieces(context.shared[block], size)
    indexes = pieces >> size.bit_length() - 1
    data = combine(shared.take(indexes).view(np.uint8), data) if combine else data
    shared.put(indexes, data.reshape(-1).view(shared.dtype))
    barrier.update(0, -counted)
    if context.journal and block == context.journal.block:
        context.journal.landed += counted


def _in_pieces(memory: Bytes, size: int) -> NDArray[Any]:
    return memory[: len(memory) // size * size].view(f"V{size}")


def _fetch(context: ActionContext, pieces: Offsets, actor: Actor | None = None) -> Bytes:
    """From the block's shared memory, for a copy in the warp's open group, whose waits only `hazards` sees."""
    context.check_room(int(pieces.max()) + PIECE)
    if context.checks_races:
        actor = actor or (context.in_group(Agent.BULK) if context.state["checks_hazards"] else context.thread())
        context.touch(context.block, pieces, PIECE, AccessKind.ASYNC_READ, actor)
    return _in_pieces(context.shared[context.block], PIECE).take(pieces // PIECE).view(np.uint8)


def _aligned_global(context: ActionContext, address: int, size: int, alignment: int = PIECE) -> Bytes:
    if address % alignment:
        raise Stop(f"misaligned access at {address:#x} of global memory", f"use a multiple of {alignment}")
    return context.in_global(address, size)


@action("UBLKCP UBLKRED")
def bulk_copy(statement: ActionSource) -> Action:
    """The last operand has the size in pieces of 16 bytes, and from bit 16 the blocks of a multicast."""
    statement.ignore(*_HINTS)
    spaces, is_multicast = "".join(statement.each({"S": "S", "G": "G"})), statement.has("MULTICAST")
    if spaces not in ("SG", "GS", "SS"):
        raise NotEmulated("these spaces")
    combine = _typed_reduction(statement) if statement.mnemonic == "UBLKRED" else None
    (target, source), [amount] = (each.registers[0] for each in statement.addresses), statement.registers

    def run(context: ActionContext) -> None:
        ranks, count = divmod(context.uniforms(amount)[0], 1 << 16)
        if not (size := count * PIECE):
            return
        start = 0 if spaces == "SG" else context.place(context.uniforms(source)[0], size, PIECE, is_own=True).offset
        if spaces != "SS":
            context.note_copy(
                context.pair(source if spaces == "SG" else target), np.zeros(1, np.int64), size, spaces == "SG"
            )
        if spaces == "GS":
            data, memory = _fetch(context, _pieces(start, size)), _aligned_global(context, context.pair(target), size)
            memory[:] = combine(memory, data) if combine else data
            return
        address, mbarrier, *_ = context.uniforms(target)
        place = context.place(address, size, PIECE)
        for block, barrier in _receivers(context, place, mbarrier, ranks if is_multicast else None):
            if spaces == "SG":
                data = _aligned_global(context, context.pair(source), size)
            else:
                data = _fetch(context, _pieces(start, size), barrier.actor())
            _deliver(context, block, barrier, _pieces(place.offset, size), data, size, combine)

    return run


def _tensor_map(context: ActionContext, address: int, rank: int, is_im2col: bool) -> TensorMapFields:
    data = _aligned_global(context, address, tensor_maps.SIZE, tensor_maps.ALIGNMENT).tobytes()
    if context.tensor_maps.setdefault(address, data) != data and context.state["checks_hazards"]:
        raise Stop(
            "the tensor map has changed since TMA last read it",
            "acquire it first with fence.proxy.tensormap, which is UTMACCTL.IV",
        )
    fields = tensor_maps.fields_of(data)
    if len(fields.sizes) != rank or fields.element >= len(ELEMENTS) or bool(fields.im2col) < is_im2col:
        kind = "im2col" if is_im2col else "tiled"
        raise Stop(f"{address:#x} is no {kind} tensor map of rank {rank}", "make one with `device.tensor_map`")
    if fields.interleave or fields.atom > 1:
        raise Stop("a tensor map with this interleaving or kind of swizzle is not emulated")
    return fields


def _tile(context: ActionContext, fields: TensorMapFields, box: BoxRows, start: int) -> Offsets:
    element = ELEMENTS[fields.element]
    width = fields.box[0] if element.is_padded else box.shape[1]
    if fields.swizzle not in (0, width):
        raise Stop(f"rows of {width} bytes under a swizzle of {fields.swizzle} are not emulated", "make the two equal")
    return _pieces(start, box.shape[0] * width, fields.swizzle, PIECE << fields.atom)


def _box_finder(
    statement: ActionSource, rank: int
) -> Callable[[ActionContext, TensorMapFields, list[int], int], BoxRows]:
    """It takes the coordinates, and the offsets of im2col."""
    if statement.has("GATHER4", "SCATTER4"):
        return lambda context, fields, at, _: box_of(context, fields, at[0], [np.array(at[1:])])
    if not statement.has("IM2COL"):
        return lambda context, fields, at, _: tiled_box(context, fields, at[0], at[1:rank])
    if rank < 3:
        raise NotEmulated(".IM2COL of this rank")
    bits = 16 // (rank - 2)

    def of_pixels(context: ActionContext, fields: TensorMapFields, at: list[int], packed: int) -> BoxRows:
        offsets = [packed >> bits * axis & (1 << bits) - 1 for axis in range(rank - 2)]
        return box_of(context, fields, at[0], im2col_rows(fields, at[1:], offsets))

    return of_pixels


def _signed(words: list[int]) -> list[int]:
    return [(each ^ 1 << 31) - (1 << 31) for each in words]


def _rounded_to_tf32(data: Bytes) -> Bytes:
    bits = data.view(np.uint32)
    return np.where(np.isfinite(data.view(np.float32)), bits + 0xFFF + (bits >> 13 & 1) >> 13 << 13, bits).view(
        np.uint8
    )


@action("UTMALDG")
def load_tensor(statement: ActionSource) -> Action:
    """The whole box counts as bytes, with what lies beyond the edges."""
    rank, is_multicast, in_pairs = statement.choose(_RANKS), statement.has("MULTICAST"), statement.has("2CTA")
    find_box, is_im2col = _box_finder(statement, rank), statement.has("IM2COL")
    (operands, tensor_map), extra = (each.registers[0] for each in statement.addresses), statement.registers

    def run(context: ActionContext) -> None:
        address, mbarrier, *words = context.uniforms(operands)
        ranks, offsets = divmod(context.uniforms(extra[0])[0] if extra else 0, 1 << 16)
        fields = _tensor_map(context, context.pair(tensor_map), rank, is_im2col)
        box = find_box(context, fields, _signed(words), offsets)
        context.note_copy(box.address, box.starts, box.windows.shape[1], is_load=True)
        if (data := box.windows[box.starts]).shape != box.shape:
            inside, data = data, np.resize(_NAN, box.shape) if fields.fills_nan else np.zeros(box.shape, np.uint8)
            data[box.rows, box.columns] = inside
        data, counted, element = (
            _rounded_to_tf32(data) if fields.rounds_to_tf32 else data,
            data.size,
            ELEMENTS[fields.element],
        )
        if element.is_padded:
            data = np.pad(data.reshape(-1, 2 * element.bits), ((0, 0), (0, PIECE - 2 * element.bits)))
        place = context.place(address, data.size, 128)
        for block, barrier in _receivers(context, place, mbarrier, ranks if is_multicast else None, in_pairs):
            _deliver(context, block, barrier, _tile(context, fields, box, place.offset), data, counted)

    return run


@action("UTMASTG UTMAREDG")
def store_tensor(statement: ActionSource) -> Action:
    """What lies beyond the edges is dropped."""
    rank, reduction = statement.choose(_RANKS), statement.which(" ".join(_REDUCTIONS), "")
    find_box, is_im2col = _box_finder(statement, rank), statement.has("IM2COL")
    operands, tensor_map = (each.registers[0] for each in statement.addresses)

    def run(context: ActionContext) -> None:
        address, *words = context.uniforms(operands)
        fields, (column, *others) = _tensor_map(context, context.pair(tensor_map), rank, is_im2col), _signed(words)
        if column < 0 or (min(others, default=0) < 0 and not is_im2col):
            raise Stop(f"a tensor store cannot start at {(column, *others)}", "its coordinates must not be negative")
        box, element = find_box(context, fields, [column, *others], 0), ELEMENTS[fields.element]
        if element.is_padded:
            raise Stop("a store of padded elements is not emulated")
        start = context.place(address, 0, 128, is_own=True).offset
        data = _fetch(context, _tile(context, fields, box, start)).reshape(box.shape)[box.rows, box.columns]
        if reduction and data.size:
            data = _reduction(reduction, element.dtype, element.name.endswith("FTZ"))(box.windows[box.starts], data)
        box.windows[box.starts] = data
        context.note_copy(box.address, box.starts, box.windows.shape[1], is_load=False)

    return run


@action("UTMACCTL")
def control_tensor_maps(statement: ActionSource) -> Action:
    kind = statement.which("IV IVALL PF")

    def run(context: ActionContext) -> None:
        if kind == "IVALL":
            context.tensor_maps.clear()
        elif kind == "IV" and statement.addresses:
            context.tensor_maps.pop(context.pair(statement.addresses[0].registers[0]), None)

    return run


@action("STAS REDAS")
def store_remotely(statement: ActionSource) -> Action:
    """The register pair has the address, and that of the mbarrier."""
    combine = _typed_reduction(statement) if statement.mnemonic == "REDAS" else None
    statement.ignore("64", "128")
    [address], [source] = statement.addresses, statement.registers
    if [each.width for each in address.registers if each.base is not None] != [2] or address.registers[0].file != "R":
        raise NotEmulated("this kind of address")

    def run(context: ActionContext) -> None:
        for lane in context.lanes:
            (target, mbarrier), data = (
                context.rows(address.registers[0])[:, lane].tolist(),
                context.rows(source)[:, lane].copy(),
            )
            place = context.place(target + address.offset, data.nbytes, data.nbytes)
            for block, barrier in _receivers(context, place, mbarrier, None):
                _deliver(context, block, barrier, np.array([place.offset]), data.view(np.uint8), data.nbytes, combine)

    return run


@action("UMEMSETS")
def clear_shared(statement: ActionSource) -> Action:
    statement.which("64")

    def run(context: ActionContext) -> None:
        size = 8 * context.uniforms(statement.registers[-1])[0]
        block, offset = context.place(context.location(statement.addresses[0]), size, 8, is_own=True)
        if context.has_shadow:
            context.touch(block, offset, size, AccessKind.WRITE, context.thread())
        context.shared[block][offset : offset + size] = 0

    return run


@action("UGETNEXTWORKID")
def take_next_cluster(statement: ActionSource) -> Action:
    """Cancel the launch of a cluster that has not started. The answer is its first block, and whether there was one."""
    to_all = statement.which("SELFCAST BROADCAST") == "BROADCAST"

    def run(context: ActionContext) -> None:
        state, answer = context.state, [0, 0, 0, 0]
        if (number := int(context.next_gang[0])) < state["gang_count"]:
            context.next_gang[0] += 1
            x, y, z = np.unravel_index(number, state["grid"] // state["cluster"], "F") * state["cluster"]
            answer = [x, y | z << 16, 1, 0]
        address, mbarrier = map(context.location, statement.addresses)
        place, ranks = context.place(address, PIECE, PIECE), (1 << context.cluster_blocks) - 1 if to_all else None
        for block, barrier in _receivers(context, place, mbarrier, ranks):
            _deliver(context, block, barrier, np.array([place.offset]), np.array(answer, "<u4").view(np.uint8), PIECE)

    return run
