"""The sums of the floating-point tensor cores, for every instruction from HMMA to tcgen05.

Exact products are aligned with the accumulator to the largest exponent, cut short, and added as integers. An FP32
result is then cut short too, and an FP16 result is rounded to nearest.

A and B are FP32 arrays by tile of 8 rows (or columns), by k, and by row. The sums lie as registers do: for 16 rows and
each tile of columns there are four, in which lane 4g + t has columns 2t and 2t + 1 of row g, and then of row g + 8.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubinery.arch.target import TensorSums
from cubinery.emulator.numerics import HALF, SINGLE, canonical, narrow, power_of_two, widen
from cubinery.emulator.state import LANES, PRODUCT, WORKER
from cubinery.native.code import NativeCode, Pointer, Routine, shape_of
from cubinery.native.compiler import entry_point
from cubinery.native.values import F32, F64, S16, S32, U8, U16, U64, Traced, Type, where

TILE = 8
_PAIRS, _EVEN_FIRST = range(2 * LANES), (0, 2, 4, 6, 1, 3, 5, 7)
_NO_EXPONENT = -1000  # of a zero, which takes no part in aligning the terms
_MODERATE = 30  # factors with smaller exponents than this have products that FP32 holds, in any alignment
_FP4_BITS = 35
_JOB_START = dict[str, Any](WORKER.fields or {})["product"][1]
_JOB = slice(_JOB_START, _JOB_START + PRODUCT.itemsize)


def precision(sums: TensorSums, room: int, is_half: bool) -> tuple[int, int]:
    """The bits of fraction that the terms keep, and the result, where a factor takes `room` bits."""
    short = sums.fp8_bits if room == 8 else 0
    return _FP4_BITS if room == 4 else short or sums.bits, HALF.fraction if is_half else short or SINGLE.fraction


class IndexPlaces(NamedTuple):
    """For each element that a sparse row keeps: the bit of its index, and what that counts from and in."""

    bits: NDArray[np.int64]
    bases: NDArray[np.int64]
    scale: float


@cache
def index_places(room: int, kept: int) -> IndexPlaces:
    """Of every four elements two are kept; of TF32, halves count as elements, and of 4-bit numbers, pairs."""
    element = np.arange(kept)
    bits = {32: 4 * element, 4: element // 2 * 2}.get(room, 2 * element)
    bases = {32: 2 * element, 4: element // 4 * 8 + element % 2}.get(room, element // 2 * 4)
    return IndexPlaces(bits, bases, {32: 0.5, 4: 2}.get(room, 1))


@cache
def index_lanes(room: int, kept: int, selector: int) -> tuple[NDArray[np.int64], NDArray[np.uint32]]:
    """The lane and the bit of each index of 16 rows, in a register of metadata."""
    row, bit = np.broadcast_arrays(np.arange(16)[:, None], index_places(room, kept).bits)
    if room >= 16:  # a thread has 16 bits of two rows
        threads, shifts = bit // 16, bit % 16 + row // 8 * 16
    else:
        threads, shifts = row // 8 + bit // 32 * 2, bit % 32
    return row % 8 * 4 + (threads + selector * (threads.max() + 1)) % 4, shifts.astype(np.uint32)


def exponent_of(value: Traced, least: Traced | int) -> Traced:
    """As its own format stores it."""
    return where(value == 0, _NO_EXPONENT, ((value.view(S32) >> 23 & 0xFF) - 127).max(least))


def summed(
    code: NativeCode,
    start: Traced,
    exponents: Iterator[Traced],
    products: Iterator[Traced],
    type: Type,
    kept: Traced,
    fraction: Traced,
) -> Traced:
    """One step. `products` are of `type`; as FP32 they must be moderate, and no more than 16 for each `yield`."""
    is_half = fraction == HALF.fraction
    least = where(is_half, 1 - HALF.bias, code.constant(1 - SINGLE.bias, S32))
    largest = code.variable(exponent_of(start, least).to(S16))
    for each in exponents:
        largest.set(largest.get().max(each.to(S16)))
    unit = (largest.get().to(S32) - kept).max(-600)
    scale = power_of_two(-unit, F64)
    total = code.variable((start.to(F64) * scale).intrinsic("trunc") + 0.0)
    if type == F32:
        factor, parts = power_of_two((-unit).min(126), F32), [code.variable(unit.like(0)) for _ in range(2)]
        for index, each in enumerate(products):
            parts[index % 2].add((each * factor).to(S32))
        total.add(parts[0].get().to(F64) + parts[1].get().to(F64))
    else:
        for each in products:
            total.add((each * scale).intrinsic("trunc"))
    exact = total.get() * power_of_two(unit, F64)
    cut = (exact.view(U64) & code.constant(-1, U64) << 52 - fraction).view(F64)
    result = code.variable(cut.to(F32))
    with code.when(((abs(exact) < 2.0**-126) & (exact != 0)).any(), rarely=True):
        result.set(where(abs(exact) < 2.0**-126, (exact * 2.0**149).intrinsic("trunc") * 2.0**-149, cut))
    with code.when(is_half):
        result.set(widen(narrow(exact, HALF), HALF))
    return canonical(result.get()).view(F32)


def _over_rows(tile: Traced) -> Traced:
    return tile.shuffled(lane // 4 for lane in range(LANES))


def _over_columns(tile: Pointer) -> Traced:
    """From the even columns and then the odd, which the CPU can repeat as it loads them."""
    even, odd = (tile[half].get().shuffled(lane % 4 for lane in range(LANES)) for half in range(2))
    return even.shuffled(_PAIRS, odd)


def _twice(row: Pointer) -> Traced:
    return row.get().shuffled(at % LANES for at in _PAIRS)


@Routine
def multiply(code: NativeCode, worker: Pointer) -> None:
    """Do what `worker.product` asks for."""
    job = worker.product
    depth, length, tiles = job.depth.get(), job.length.get(), [job.tiles[side].get() for side in range(2)]
    values = [job.factors[side].follow(shape_of(F32, 1, TILE)) for side in range(2)]
    scales = [job.scales[side].follow(shape_of(F64, 1, TILE)) for side in range(2)]
    is_scaled, widest = job.scales[0].get() != 0, code.variable(code.constant(0, S32, TILE))
    rows, row_exponents = worker.rows, worker.row_exponents

    def exponents(side: int, at: Traced) -> Traced:
        value = values[side][at].get()
        exponent = code.variable(exponent_of(value, job.least[side].get()))
        widest.set(widest.get().max(where(value == 0, 0, abs(exponent.get()))))
        with code.when(is_scaled):
            exponent.add((scales[side][at].get().view(U64) >> 52 & 0x7FF).to(S32) - 1023)
        return exponent.get().to(S16)

    def exact(side: int, at: Traced) -> Traced:
        value = code.variable(values[side][at].get().to(F64))
        with code.when(is_scaled):
            value.set(value.get() * scales[side][at].get())
        return value.get().shuffled(at % 4 * 2 + at // LANES if side else at % LANES // 4 for at in _PAIRS)

    def terms(row: Traced, column: Traced, first: Traced, type: Type) -> Iterator[Traced]:
        """Their products as a type of float, or their exponents."""
        for pair in code.count(length >> 1):
            for k in (first + pair * 2, first + pair * 2 + 1):
                if type == S16:
                    yield _twice(row_exponents[k]) + _over_columns(worker.column_exponents[column * depth + k])
                elif type == F32:
                    yield _twice(rows[k]) * _over_columns(worker.columns[column * depth + k])
                else:
                    left, right = exact(0, row * depth + k), exact(1, column * depth + k)
                    yield where((left == 0) & (job.is_sparse.get() != 0), 0, left * right)

    for at in code.count(tiles[1] * depth):
        worker.columns[at].set(values[1][at].get().shuffled(_EVEN_FIRST))
        worker.column_exponents[at].set(exponents(1, at).shuffled(_EVEN_FIRST))
    for row in code.count(tiles[0]):
        for k in code.count(depth):
            rows[k].set(_over_rows(values[0][row * depth + k].get()))
            row_exponents[k].set(_over_rows(exponents(0, row * depth + k)))
        is_fast = ~(widest.get() > _MODERATE).any() & ~is_scaled & (length <= 32) & (job.kept.get() < _FP4_BITS)
        for type in (F32, F64):
            for column in code.count(where(is_fast == (type == F32), tiles[1], 0)):
                offset = (row >> 1).to(U64) * job.stride.get() + (column * 2 + (row & 1)).to(U64) * 8 * LANES
                sums = code.at(job.sums.get() + offset, shape_of(F32, 2 * LANES))
                for step in code.count(depth // length):
                    parts = (terms(row, column, step * length, each) for each in (S16, type))
                    sums.set(
                        summed(code, sums.get(), next(parts), next(parts), type, job.kept.get(), job.fraction.get())
                    )


def decode_and_multiply(code: NativeCode, worker: Pointer) -> None:
    job = worker.product
    for side in range(2):
        with code.when(job.indexes[side].get() != 0):
            indexes, table = job.indexes[side].follow(shape_of(U64)), job.tables[side].follow(shape_of(F32))
            values = worker.values[job.tiles[0].get() * job.depth.get() * (side * TILE)]
            for type in (U8, U16):
                count = where(job.code_bytes.get() == type.bits // 8, job.tiles[side].get() * job.depth.get(), 0)
                codes = job.factors[side].follow(shape_of(type))
                for line in code.count(count):
                    for at in (line * TILE + row for row in range(TILE)):
                        values[at].set(table[codes[indexes[at].get()].get()].get())
            job.factors[side].set(values.location())
    multiply(code, worker)


@cache
def _multiplier() -> Callable[[int], int]:
    return entry_point("multiply", decode_and_multiply, (WORKER,))


def job_of(**fields: object) -> bytes:
    job = np.zeros(1, PRODUCT)
    for name, value in fields.items():
        job[name] = value
    return job.tobytes()


def multiply_at(worker: memoryview, address: int, job: bytes) -> None:
    """From Python: the bytes of a WORKER, their address, and a PRODUCT."""
    worker[_JOB] = job
    _multiplier()(address)
