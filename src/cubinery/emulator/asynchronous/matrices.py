"""The operands of wgmma and tcgen05: matrices in shared memory, their number formats, and their product.

A matrix is an array by tile of 8 rows, by k, and by row in the tile, as `products` takes it. B's rows are its columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubinery.arch.target import TensorSums
from cubinery.dtypes import dtype_named
from cubinery.emulator import products
from cubinery.emulator.asynchronous.context import ActionContext, Actor, Offsets, Stop
from cubinery.emulator.state import AccessKind

PIECE = 16  # bytes, which a swizzle keeps together
TILE = 8
Matrix = NDArray[Any]


class Number(NamedTuple):
    """A format of the factors."""

    dtype: str
    bits: int  # that one has
    room: int  # and that it takes, on average
    least: int = 0  # the exponent of its subnormal numbers
    shift: int = 0  # of its bits, where it has a byte to itself

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype


F16, BF16, TF32 = Number("float16", 16, 16, -14), Number("bfloat16", 16, 16, -126), Number("float32", 32, 32, -126)
E4M3, E5M2 = Number("float8_e4m3fn", 8, 8, -6), Number("float8_e5m2", 8, 8, -14)
E2M3, E3M2 = Number("float6_e2m3fn", 6, 8), Number("float6_e3m2fn", 6, 8, -2)
E2M1, PACKED_E2M1 = Number("float4_e2m1fn", 4, 8, shift=2), Number("float4_e2m1fn", 4, 4)
U8, S8, BIT = Number("uint8", 8, 8), Number("int8", 8, 8), Number("uint8", 1, 1)
E8M0 = Number("float8_e8m0fnu", 8, 8)


@cache
def _values(number: Number) -> NDArray[np.float32]:
    dtype = dtype_named(number.dtype)
    codes = np.arange(1 << number.bits, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return np.asarray(codes.view(dtype), np.float32)


def values_of(codes: Matrix, number: Number) -> Matrix:
    return (codes & 0xFFFFE000).view(np.float32) if number is TF32 else _values(number).take(codes)


def unpacked(data: NDArray[np.uint8], bits: int, room: int) -> NDArray[np.uint8]:
    """Codes of less than 8 bits, from bytes along the second axis. With a `room` of 8, every 16 start a new piece."""
    pieces = np.moveaxis(data, 1, -1).reshape(-1, PIECE)
    each = np.unpackbits(pieces, axis=1, count=8 * PIECE * bits // room, bitorder="little").reshape(-1, bits)
    codes = np.packbits(each, axis=1, bitorder="little").reshape(data.shape[0], *data.shape[2:], -1)
    return np.moveaxis(codes, -1, 1)


def swizzled(offsets: Offsets, swizzle: int, atom: int = PIECE, phase: int = 0) -> Offsets:
    """Within each `swizzle` bytes, the atoms change places by the number of their line of 128 bytes."""
    return offsets ^ ((offsets >> 7) - phase & swizzle // atom - 1) * atom if swizzle else offsets


class MatrixPlaces(NamedTuple):
    elements: Offsets  # the index of each in shared memory, as an array of them
    pieces: Offsets
    end: int


_SWIZZLES = {0: (0, PIECE), 2: (128, PIECE), 4: (64, PIECE), 6: (32, PIECE), 1: (128, 32)}


@lru_cache(2048)
def placement(descriptor: int, rows: int, row_bytes: int, size: int, is_transposed: bool) -> MatrixPlaces:
    """Where a descriptor puts a matrix of elements of `size` bytes. Transposed, its rows run along memory."""
    start, leading, stride = ((descriptor >> low & 0x3FFF) << 4 for low in (0, 16, 32))
    if descriptor >> 61 not in _SWIZZLES or descriptor >> 52 & 1:
        raise Stop(f"the matrix descriptor {descriptor:#018x} has a mode that is not emulated")
    swizzle, atom = _SWIZZLES[descriptor >> 61]
    row, k, width = np.arange(rows).reshape(-1, 1, TILE), np.arange(row_bytes // size)[:, None], swizzle or PIECE
    along, across = (row * size, k) if is_transposed else (k * size, row)
    if is_transposed and not swizzle:
        leading, stride = stride, leading
    lines = TILE * PIECE // atom
    offsets = start + along // width * leading + along % width + across // lines * stride + across % lines * width
    offsets = swizzled(offsets, swizzle, atom, descriptor >> 49 & 7)
    return MatrixPlaces(
        np.ascontiguousarray(offsets // size), np.unique(offsets // PIECE) * PIECE, int(offsets.max()) + size
    )


def read(context: ActionContext, block: int, place: MatrixPlaces, size: int, actor: Actor | None) -> Matrix:
    context.check_room(place.end)
    if actor:
        context.touch(block, place.pieces, PIECE, AccessKind.ASYNC_READ, actor)
    return np.asarray(context.shared[block][: place.end].view(f"u{size}").take(place.elements))


def in_shared(
    context: ActionContext,
    block: int,
    descriptor: int,
    rows: int,
    depth: int,
    number: Number,
    is_transposed: bool,
    actor: Actor | None,
) -> Matrix:
    if is_transposed and number.bits < 8:
        raise Stop("a transposed matrix of elements of less than 8 bits is not emulated")
    size = max(number.room // 8, 1)
    codes = read(
        context, block, placement(descriptor, rows, depth * number.room // 8, size, is_transposed), size, actor
    )
    return values_of(unpacked(codes, number.bits, number.room) if number.bits < 8 else codes, number)


def in_words(words: NDArray[np.uint32], number: Number) -> Matrix:
    """From the words of each row, as registers and tensor memory hold them."""
    codes = np.ascontiguousarray(words).view(f"u{max(number.room // 8, 1)}")
    if number.room < 8:
        codes = unpacked(codes, number.bits, number.room)
    elif number.bits < 8:
        codes = codes >> number.shift & (1 << number.bits) - 1
    return tiled(values_of(codes, number))


def tiled(rows: NDArray[Any]) -> Matrix:
    return rows.reshape(-1, TILE, rows.shape[1]).swapaxes(1, 2)


def with_zeros(kept: Matrix, indexes: NDArray[Any], places: products.IndexPlaces) -> Matrix:
    """A sparse matrix, from the index of each element of each row."""
    whole = np.zeros((len(kept), 2 * kept.shape[1], TILE), np.float32)
    np.put_along_axis(whole, tiled(places.bases + (indexes * places.scale).astype(np.int64)), kept, 1)
    return whole


class Factor(NamedTuple):
    values: Matrix
    number: Number
    scales: Matrix | None = None


@cache
def _rule(a: Number, b: Number, sums: TensorSums, is_half: bool) -> dict[str, Any]:
    kept, fraction = products.precision(sums, a.room, is_half)
    return {"least": (a.least, b.least), "kept": kept, "fraction": fraction}


def _job(sums: NDArray[np.uint32], a: Matrix, b: Matrix, **fields: Any) -> bytes:
    sides = {"tiles": (len(a), len(b)), "depth": a.shape[1], "length": a.shape[1]}
    return products.job_of(sums=sums.ctypes.data, stride=sums.strides[0], **sides, **fields)


def job_in_shared(
    context: ActionContext,
    sums: NDArray[np.uint32],
    places: Sequence[MatrixPlaces],
    numbers: Sequence[Number],
    rule: TensorSums,
) -> bytes:
    """A PRODUCT that decodes its factors from the block's shared memory, whenever it is run."""
    return _job(
        sums,
        *(each.elements for each in places),
        factors=context.shared[context.block].ctypes.data,
        indexes=[each.elements.ctypes.data for each in places],
        tables=[_values(each).ctypes.data for each in numbers],
        code_bytes=numbers[0].room // 8,
        **_rule(numbers[0], numbers[1], rule, False),
    )


def add_product(
    context: ActionContext,
    sums: NDArray[np.uint32],
    a: Factor,
    b: Factor,
    rule: TensorSums,
    *,
    is_half: bool,
    saturates: bool = False,
    is_sparse: bool = False,
) -> None:
    """`sums` is by warp, register and lane, as wgmma has them. Those of FP16 are held as FP32 here."""
    if a.number.is_integer:
        product = np.einsum(
            "whkg,jkte->wjhegt",
            a.values.reshape(len(sums), 2, -1, TILE),
            b.values.reshape(len(b.values), -1, 4, 2),
            optimize=True,
        )
        total = sums.view(np.int32) + product.astype(np.int64).reshape(sums.shape)
        sums[...] = total.clip(-(1 << 31), (1 << 31) - 1) if saturates else total
        return
    left, right = np.ascontiguousarray(a.values), np.ascontiguousarray(b.values)
    scales = [None if each.scales is None else np.ascontiguousarray(each.scales, np.float64) for each in (a, b)]
    addresses = [0 if each is None else each.ctypes.data for each in (left, right, *scales)]
    fields = _rule(a.number, b.number, rule, is_half) | {"factors": addresses[:2], "scales": addresses[2:]}
    products.multiply_at(context.worker, context.address, _job(sums, left, right, is_sparse=is_sparse, **fields))
