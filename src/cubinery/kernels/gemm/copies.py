"""Bring tiles from global into shared memory, some steps before they are multiplied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cubinery import Builder, InstructionStream, Operand
from cubinery.kernels.arithmetic import add, bit_field, clear, log2, pad_copies, sized, staggered
from cubinery.kernels.gemm.design import GemmDesign, Side
from cubinery.kernels.gemm.loaders import Loader
from cubinery.kernels.gemm.tiles import Follow, SkewedTile, SwizzledTile
from cubinery.kernels.problems import WIDEST

_LAG = 2  # loads between an address and its use; a predicate takes 13 cycles to become a guard


class Copier:
    """One operand's copy: direct, by LDGSTS, or else by LDG into registers and a step later by STS."""

    def __init__(self, k: Builder, design: GemmDesign, side: Side, loader: Loader) -> None:
        self._k, self._design, self._side, self._loader = k, design, side, loader
        self._walk, self._bytes, self.is_direct = design.walk(side), side.width * design.size, design.is_direct(side)
        self._held = [] if self.is_direct else list(k.reg("held", len(self._walk.offsets), max(self._bytes // 4, 1)))

    def aim(
        self, thread: Operand, first: Operand, start: Operand, extent: Operand, member: Operand | None
    ) -> tuple[Operand, Operand]:
        """Give the thread its place in the tile, which begins at outer index `first` and at depth `start`."""
        k, across = self._k, log2(self._walk.across)
        row, column, outer, depth = map(k.reg, ("tile_row", "tile_column", "outer", "depth"))
        bit_field(k, column, thread, 0, across, to=log2(self._side.width))
        k.SHF.R.U32.HI(row, "RZ", across, thread)
        place = (row, column) if self._side.is_deep else (column, row)
        add(k, outer, first, place[0])
        add(k, depth, start, place[1])
        self._loader.aim(outer, depth, extent, member)
        return place

    def deliver_to(self, tile: SkewedTile | SwizzledTile, place: tuple[Operand, Operand], follow: Follow) -> None:
        self._is_scattered = tile.transposes
        parts = range(self._side.width if tile.transposes else 1)
        offsets = [(outer, depth + part) for outer, depth in self._walk.offsets for part in parts]
        self._targets = tile.addresses(*place, offsets, follow)

    def loads(self, is_wanted: Operand | None) -> InstructionStream:
        """The loads of the next step; of the first, if `is_wanted` is None."""
        code = InstructionStream() if is_wanted is None else self._loader.advance()
        return code + staggered(self._loads(is_wanted), _LAG)

    def _loads(self, is_wanted: Operand | None) -> Iterator[tuple[InstructionStream, InstructionStream]]:
        for index, (code, address, is_inside) in enumerate(self._loader.accesses(is_wanted)):
            load, reads = InstructionStream(), is_inside or is_wanted
            if self.is_direct:  # it writes zeros where it does not read
                caching = "BYPASS" if self._bytes == WIDEST else ""
                load.LDGSTS.E[caching].LTC128B[sized(self._bytes)]([self._targets[index]], [address], reads)
            else:
                if is_inside:
                    clear(code, self._held[index])
                load.LDG.E[sized(self._bytes)](self._held[index], [address], when=reads)
            yield code, load

    def stores(self) -> InstructionStream:
        code = InstructionStream()
        pieces = [word for vector in self._held for word in vector] if self._is_scattered else self._held
        for piece, target in zip(pieces, self._targets, strict=False):
            code.STS[sized(4 if self._is_scattered else self._bytes)]([target], piece)
        return code


class Pipeline:
    """Both operands' copies. `left` is one less than the depth that has not been multiplied yet."""

    def __init__(self, k: Builder, design: GemmDesign, copiers: Sequence[Copier], left: Operand) -> None:
        self._k, self._design, self._left = k, design, left
        self._direct = [each for each in copiers if each.is_direct]
        self._staged = [each for each in copiers if not each.is_direct]

    def begin(self) -> InstructionStream:
        """Registers are one more stage, so what goes through them keeps a step further ahead."""
        return self._loads(self._staged, 0)

    def refill(self, ahead: int) -> InstructionStream:
        """Fill a stage with the step that is so many ahead. All stores come first, or they would wait for new loads."""
        code = InstructionStream()
        for copier in self._staged:
            code += copier.stores()
        code += self._loads(self._staged, ahead + 1)
        if self._direct:
            if ahead == self._design.stages - 1:  # until the next barrier, only other stages are read
                pad_copies(code)
            code += self._loads(self._direct, ahead)
            code.LDGDEPBAR()
        return code

    def arrive(self, pending: int) -> InstructionStream:
        """Wait until every warp has filled all but the last so many stages, and has read the one to be filled next."""
        code = InstructionStream()
        if self._direct:
            code.DEPBAR.LE("SB0", pending)
        code.BAR.SYNC.DEFER_BLOCKING(0)
        return code

    def _loads(self, copiers: Sequence[Copier], ahead: int) -> InstructionStream:
        code, is_wanted = InstructionStream(), None
        if copiers and ahead:
            is_wanted = self._k.pred("is_wanted")
            code.ISETP.GE.AND(is_wanted, "PT", self._left, ahead * self._design.tile.k, "PT")
        for copier in copiers:
            code += copier.loads(is_wanted)
        return code
