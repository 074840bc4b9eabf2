"""Which part of the product a block computes."""

from __future__ import annotations

from typing import NamedTuple

from cubinery import Builder, Operand
from cubinery.kernels.arithmetic import bit_field, least, log2, special
from cubinery.kernels.gemm.design import LANES, GemmDesign
from cubinery.kernels.problems import Sizes, ceiling
from cubinery.kernels.strips import Strips, TilePlace


class Division(NamedTuple):
    """A product cut into blocks.

    The ragged step of the depth comes first, starting below zero, so that the main loop needs no masks.
    """

    sizes: Sizes
    tile: Sizes
    split: int
    members: int = 1

    @property
    def steps(self) -> int:
        return ceiling(ceiling(self.sizes.k, self.tile.k), self.split)

    @property
    def grid(self) -> tuple[int, int, int]:
        rows, columns, steps = map(ceiling, self.sizes, self.tile)
        return rows * columns * self.members, 1, ceiling(steps, self.steps)

    @property
    def arguments(self) -> list[object]:
        rows, columns, steps = map(ceiling, self.sizes, self.tile)
        strips = Strips.arguments(rows, columns, self.members > 1)
        return [*self.sizes, self.sizes.k - steps * self.tile.k, self.steps * self.tile.k, *strips]


class Blocks:
    """The kernel's side of a `Division`."""

    def __init__(self, k: Builder, design: GemmDesign) -> None:
        self._k, self._design = k, design
        self.m, self.n, self._depth = (k.param(name, "s32") for name in "mnk")
        self._first_depth, self._span = k.param("first_depth", "s32"), k.param("span", "s32")
        self._strips = Strips(k, design.is_stacked)

    def corner(self) -> TilePlace:
        return self._strips.place(special(self._k, "index", "CTAID.X"), *self._design.tile[:2])

    def depths(self) -> tuple[Operand, Operand]:
        """The depth that the block starts at, and how far its last one is from there; 0 if it has none."""
        k, start, left = self._k, special(self._k, "start", "CTAID.Z"), self._k.reg("left")
        k.IMAD(start, start, self._span, self._first_depth)
        k.IADD3(left, -start, self._depth, "RZ")
        least(k, self._design.features, left, left, self._span)
        k.ISETP.GT.AND(has_any := k.pred("has_any"), "PT", left, "RZ", "PT")
        k.IADD3(left, left, -1, "RZ")
        k.SEL(left, left, "RZ", has_any)
        return start, left

    def warp_corner(self, thread: Operand) -> tuple[Operand, Operand]:
        """The first row and column of the warp's part of the tile."""
        k, tile, (height, width) = self._k, self._design.tile, self._design.warp
        row, column, across = k.reg("warp_row"), k.reg("warp_column"), log2(tile.n // width)
        bit_field(k, column, thread, log2(LANES), across, to=log2(width))
        bit_field(k, row, thread, log2(LANES) + across, log2(tile.m // height), to=log2(height))
        return row, column
