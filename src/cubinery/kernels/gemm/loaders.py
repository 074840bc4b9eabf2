"""Where an operand's elements lie in global memory: in a matrix, or in the windows of a batch of images.

A thread past the outer edge reads the last row again, since what it computes is never stored. So only the depth, and
an image's padding, need masks.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from cubinery import Builder, InstructionStream, Operand
from cubinery.kernels.arithmetic import Divisor, add, below, least, log2
from cubinery.kernels.gemm.design import GemmDesign, Side
from cubinery.kernels.problems import Convolution


class TileAccess(NamedTuple):
    code: InstructionStream  # which works out the rest
    address: Operand
    is_inside: Operand | None  # where it is false, the elements are zeros


def _last(k: Builder, side: Side, extent: Operand) -> Operand:
    """The last outer index at which a load can start."""
    add(k, last := k.reg("last"), extent, -1)
    if not side.is_deep:
        k.LOP3.LUT(last, last, -side.width, "RZ", 0xC0, "!PT")
    return last


def _add_scaled(k: Builder, code: InstructionStream, result: Operand, base: Operand, index: Operand, by: int) -> None:
    """IMAD.WIDE would take the FFMAs' pipe for two turns, and cannot read a parameter beside a number."""
    code.LEA(result[0], carry := k.pred("carry"), index, base[0], log2(by))
    code.LEA.HI.X(result[1], index, base[1], "RZ", log2(by), carry)


class Matrix:
    """Rows that lie `pitch` bytes apart. A thread keeps to one column of the tile."""

    def __init__(self, k: Builder, design: GemmDesign, side: Side, name: str) -> None:
        self._k, self._design, self._side, self._walk = k, design, side, design.walk(side)
        self._base, self._pitch = k.param(f"{name}_data", "ptr"), k.param(f"{name}_pitch", "s32")
        self._apart = k.param(f"{name}_apart", "u32") if design.is_stacked else None  # elements between two members
        self._pointer, self._stride = k.reg(f"{name}_pointer", 2), k.reg(f"{name}_stride")
        self._rows = {offset: k.reg(f"{name}_row") for offset in self._walk.outers[1:]}

    def aim(self, outer: Operand, depth: Operand, extent: Operand, member: Operand | None) -> None:
        """Start at the thread's first element. The operand has `extent` elements along its outer axis."""
        k, side, spare = self._k, self._side, _last(self._k, self._side, extent)
        self._first_depth = depth
        least(k, self._design.features, outer, outer, spare)
        add(k, spare, spare, -outer)
        for offset, row in self._rows.items():
            least(k, self._design.features, row, spare, offset)
        row, column = (outer, depth) if side.is_deep else (depth, outer)
        k.IMAD.WIDE(self._pointer, column, self._design.size, self._base)
        k.IMAD.WIDE(self._pointer, row, self._pitch, self._pointer)
        if member:
            k.IMAD(scaled := k.reg("scaled"), member, self._design.size, "RZ")
            k.IMAD.WIDE.U32(self._pointer, scaled, self._apart, self._pointer)
        k.MOV(self._stride, self._design.size if side.is_deep else self._pitch)

    def advance(self) -> InstructionStream:
        code = InstructionStream()
        if self._design.uses_tensor_cores:  # they leave the multiplier free
            code.IMAD.WIDE.U32(self._pointer, self._stride, self._design.tile.k, self._pointer)
        else:
            _add_scaled(self._k, code, self._pointer, self._pointer, self._stride, self._design.tile.k)
        return code

    def accesses(self, is_wanted: Operand | None) -> Iterator[TileAccess]:
        """One for each offset of the walk. `is_wanted` is None in the first step, which may start below zero."""
        for outer, depth in self._walk.offsets:
            code, is_inside = InstructionStream(), None
            address = self._k.reg("address", 2) if outer or depth else self._pointer
            if outer:
                code.IMAD.WIDE(address, self._rows[outer], self._pitch, self._pointer)
            elif depth:
                code.IMAD.WIDE(address, self._stride, depth, self._pointer)
            if is_wanted is None:
                is_inside, reach = self._k.pred("is_inside"), self._side.width if self._side.is_deep else 1
                code.ISETP.GT.AND(is_inside, "PT", self._first_depth, -depth - reach, "PT")
            yield TileAccess(code, address, is_inside)


class Windows:
    """The matrix of every window of every image, which is never built. Its outer axis is the result's pixels.

    The depth runs as the filters lie: (channel, row, column) for NCHW, and (row, column, channel) for NHWC, whose
    channels are loaded several at a time. An element's address is the sum of its pixel's part and its depth's.
    """

    def __init__(self, k: Builder, design: GemmDesign, side: Side, name: str) -> None:
        self._k, self._design, self._side, self._walk = k, design, side, design.walk(side)
        self._base, self._image = k.param("images", "ptr"), k.param("image", "u32", 2)
        self._stride, self._origin, self._dilation = (k.param(each, "s32", 2) for each in ("stride", "origin", "gap"))
        self._pitches = k.param("pitches", "s32", 4)  # of an image, a row, a column and a channel
        self._output = Divisor(k, "output_height"), Divisor(k, "output_width")
        self._taps = Divisor(k, "middle_taps"), Divisor(k, "inner_taps")
        self._apart = k.param("images_apart", "u32") if design.is_stacked else None
        self._pixels = k.reg("pixels", len(self._walk.outers), 3)  # each one's offset, and its window's top and left

    @staticmethod
    def arguments(problem: Convolution) -> list[object]:
        """The arguments after the address."""
        (height, width), (rows, columns), channels = problem.image, problem.window, problem.channels
        is_planar = problem.layout == "NCHW"
        pitches = (width, 1, height * width) if is_planar else (width * channels, channels, 1)
        counts = *problem.output, *((rows, columns) if is_planar else (columns, channels // problem.groups))
        origin = [-each for each in problem.padding]
        arrays = problem.image, problem.stride, origin, problem.dilation, (channels * height * width, *pitches)
        return [*(struct.pack(f"<{len(each)}i", *each) for each in arrays), *map(Divisor.argument, counts)]

    def _digits(self, code: InstructionStream, number: Operand, bases: tuple[Divisor, Divisor]) -> Operand:
        digits, rest = self._k.reg("digits", 3), self._k.reg("rest")
        bases[1].divide(code, rest, digits[2], number)
        bases[0].divide(code, digits[0], digits[1], rest)
        return digits

    def aim(self, outer: Operand, depth: Operand, extent: Operand, member: Operand | None) -> None:
        k, last, self._depth = self._k, _last(self._k, self._side, extent), depth
        for step, (offset, *corner) in zip(self._walk.outers, self._pixels, strict=True):
            add(k, pixel := k.reg("pixel"), outer, step)
            least(k, self._design.features, pixel, pixel, last)
            image, *place = self._digits(k, pixel, self._output)
            k.IMAD(offset, image, self._pitches[0], "RZ")
            if member:
                k.IMAD(offset, member, self._apart, offset)
            for axis in range(2):
                k.IMAD(corner[axis], place[axis], self._stride[axis], self._origin[axis])
                k.IMAD(offset, corner[axis], self._pitches[1 + axis], offset)

    def advance(self) -> InstructionStream:
        code = InstructionStream()
        add(code, self._depth, self._depth, self._design.tile.k)
        return code

    def accesses(self, is_wanted: Operand | None) -> Iterator[TileAccess]:
        k = self._k
        for step in self._walk.depths:
            code, depth, pointer, exists = InstructionStream(), self._depth, k.reg("tap", 2), is_wanted
            if step:
                add(code, depth := k.reg("depth"), self._depth, step)
            if exists is None:
                code.ISETP.GE.AND(exists := k.pred("exists"), "PT", depth, "RZ", "PT")
            tap = self._tap(code, pointer, depth)
            for offset, *corner in self._pixels:
                place, address, is_inside = k.reg("place", 2), k.reg("address", 2), k.pred("is_inside")
                for axis in range(2):
                    add(code, place[axis], corner[axis], tap[axis])
                code.IMAD.WIDE(address, offset, self._design.size, pointer)
                below(code, is_inside, place[0], self._image[0], exists)
                below(code, is_inside, place[1], self._image[1], is_inside)
                yield TileAccess(code, address, is_inside)
                code = InstructionStream()

    def _tap(self, code: InstructionStream, pointer: Operand, depth: Operand) -> tuple[Operand, Operand]:
        """Point at a depth's element of the window at offset 0, and give its place in that window."""
        first, second, third = self._digits(code, depth, self._taps)
        channel, row, column = (third, first, second) if self._side.is_deep else (first, second, third)
        offset = self._k.reg("offset")
        code.IMAD(offset, channel, self._pitches[3], "RZ")
        for axis, digit in enumerate((row, column)):
            code.IMAD(digit, digit, self._dilation[axis], "RZ")
        for axis, digit in enumerate((row, column)):
            code.IMAD(offset, digit, self._pitches[1 + axis], offset)
        _add_scaled(self._k, code, pointer, self._base, offset, self._design.size)
        return row, column


Loader = Matrix | Windows
