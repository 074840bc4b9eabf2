"""Which bytes of global memory the box of a tensor map covers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cubinery.arch.tensor_maps import ELEMENTS, TensorMapFields
from cubinery.emulator.asynchronous.context import ActionContext, Offsets, Stop
from cubinery.emulator.asynchronous.matrices import PIECE

Coordinates = list[NDArray[np.int64]]  # of each row of a box, for each dimension but the first


@lru_cache(256)
def _box_rows(box: tuple[int, ...], steps: tuple[int, ...]) -> Coordinates:
    ranges = [np.arange(0, side, step) for side, step in zip(box, steps, strict=True)]
    return [each.ravel() for each in np.meshgrid(*ranges[::-1], indexing="ij")][::-1]


def _tiled_rows(fields: TensorMapFields, corner: Sequence[int]) -> Coordinates:
    return [each + start for each, start in zip(_box_rows(fields.box[1:], fields.steps[1:]), corner, strict=True)]


def im2col_rows(fields: TensorMapFields, first: Sequence[int], offsets: Sequence[int]) -> Coordinates:
    """The pixels run through the bounding box, row by row and image by image. `offsets` is the place in the filter."""
    assert fields.im2col
    count, rows = np.arange(fields.im2col.pixels), []
    for axis, (lower, upper) in enumerate(zip(*fields.im2col[1:], strict=True)):
        last, step, start = fields.sizes[axis + 1] - 1 + upper, fields.steps[axis + 1], first[axis]
        before_end, whole = max((last - start) // step + 1, 1), max((last - lower) // step + 1, 1)
        wraps, rest = np.divmod(count - before_end, whole)
        rows.append(np.where(count < before_end, start + count * step, lower + rest * step) + offsets[axis])
        count = np.maximum(wraps + 1, 0)
    return [*rows, first[-1] + count]


class BoxRows(NamedTuple):
    """Where the rows of a box are in global memory, as far as they lie inside the tensor."""

    shape: tuple[int, int]  # rows, and their bytes
    rows: NDArray[np.bool_]
    columns: slice
    windows: NDArray[np.uint8]  # as long as that part of a row, at every byte of the memory
    starts: Offsets
    address: int  # that those count from


class _Rows(NamedTuple):
    is_inside: NDArray[np.bool_]
    starts: Offsets  # of those that are
    last: int


def _rows(fields: TensorMapFields, rows: Coordinates) -> _Rows:
    is_inside, starts = np.ones(1, bool), np.zeros(1, np.int64)
    for coordinates, size, stride in zip(rows, fields.sizes[1:], fields.strides, strict=True):
        is_inside, starts = is_inside & (coordinates.view(np.uint64) < size), starts + coordinates * stride
    return _Rows(is_inside, starts[is_inside], int(starts.max(initial=0, where=is_inside)))


@lru_cache(256)
def _rows_at_origin(fields: TensorMapFields) -> _Rows:
    return _rows(fields, _box_rows(fields.box[1:], fields.steps[1:]))


def _box(context: ActionContext, fields: TensorMapFields, column: int, rows: _Rows, shift: int = 0) -> BoxRows:
    bits = ELEMENTS[fields.element].bits
    first, width, end = column * bits // 8, fields.box[0] * bits // 8, fields.sizes[0] * bits // 8
    if column * bits % (8 * PIECE) or width % PIECE:
        raise Stop(f"the box has {width} bytes from byte {first} of a row", f"both must be multiples of {PIECE}")
    low, length = max(first, 0), max(min(first + width, end) - max(first, 0), 0)
    is_inside, starts = rows[:2] if length else (np.zeros_like(rows.is_inside), rows.starts[:0])
    address, columns = fields.address + low + shift, slice(low - first, low - first + length)
    memory = context.in_global(address, rows.last + length) if len(starts) else np.zeros(length, np.uint8)
    windows = np.ndarray((len(memory) - length + 1, length), np.uint8, memory, strides=(1, 1))
    return BoxRows((len(is_inside), width), is_inside, columns, windows, starts, address)


def box_of(context: ActionContext, fields: TensorMapFields, column: int, rows: Coordinates) -> BoxRows:
    return _box(context, fields, column, _rows(fields, rows))


def tiled_box(context: ActionContext, fields: TensorMapFields, column: int, corner: Sequence[int]) -> BoxRows:
    """Away from the edges, all boxes have their rows alike."""
    if all(0 <= at <= size - side for at, size, side in zip(corner, fields.sizes[1:], fields.box[1:], strict=True)):
        return _box(context, fields, column, _rows_at_origin(fields), sum(map(mul, corner, fields.strides)))
    return box_of(context, fields, column, _tiled_rows(fields, corner))
