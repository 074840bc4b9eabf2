"""The common kind of wgmma: FP16, BF16 or FP8 in shared memory, added to FP32 sums.

Its loop repeats it with the same few descriptors. So each is prepared once, and the native code then runs it alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from cubinery.arch.target import TensorSums
from cubinery.emulator import products
from cubinery.emulator.asynchronous import matrices
from cubinery.emulator.asynchronous.context import ActionContext, Actor
from cubinery.emulator.asynchronous.matrices import PIECE, MatrixPlaces, Number
from cubinery.emulator.state import PREPARED_SETS, PREPARED_WAYS, PRODUCT, WARPGROUP, AccessKind, offset_in_warp
from cubinery.isa.operands import Register
from cubinery.native.code import NativeCode, Pointer, shape_of
from cubinery.native.values import U8, U32, Traced

Index = TypeVar("Index", int, Traced)
_MOST_PREPARED = 4096


def _set_of(pc: Index, first_warp: Index) -> Index:
    return (pc + first_warp * 5) % PREPARED_SETS


class PreparedProduct:
    def __init__(
        self,
        context: ActionContext,
        sums: NDArray[np.uint32],
        places: Sequence[MatrixPlaces],
        numbers: Sequence[Number],
        rule: TensorSums,
    ) -> None:
        context.check_room(max(each.end for each in places))
        self._places = places  # the job points into these
        self._job = matrices.job_in_shared(context, sums, places, numbers, rule)

    def keep(self, context: ActionContext, key: tuple[int, ...]) -> None:
        if len(context.products) == _MOST_PREPARED:
            context.products.clear()
            context.state["prepared"]["pc"] = 0
        context.products[key] = self

    def hand_over(self, context: ActionContext, first_warp: int, descriptors: Register, adds: Register) -> None:
        """To `repeat`, in place of the oldest of its set."""
        ways = context.state["prepared"][_set_of(context.pc, first_warp)]
        ways[1:] = ways[:-1].copy()
        place, condition = (offset_in_warp(each.file, each.base) for each in (descriptors, adds))
        truth = context.warps[context.warp : context.warp + 1].view(np.uint32)[condition // 4]
        job = np.frombuffer(self._job, PRODUCT)[0]
        ways[0] = job, context.uniforms(descriptors), place, condition, truth, context.pc, first_warp, 0

    def add(self, context: ActionContext, actor: Actor | None) -> None:
        if actor:
            for place in self._places:
                context.touch(context.block, place.pieces, PIECE, AccessKind.ASYNC_READ, actor)
        products.multiply_at(context.worker, context.address, self._job)


def repeat(code: NativeCode, worker: Pointer, warp: Pointer) -> None:
    """End the instruction here, if this warpgroup has run it with the same operands before."""
    pc, first_warp = warp.pc.get() - 1, worker.current.get() - warp.number.get() % WARPGROUP
    for way in code.count(PREPARED_WAYS):
        known = worker.prepared[_set_of(pc, first_warp)][way]
        descriptors = warp.offset_by(known.place.get(), shape_of(U32, 4)).get()
        truth = warp.offset_by(known.condition.get(), shape_of(U32)).get()
        is_same = (known.pc.get() == pc) & (known.first_warp.get() == first_warp) & (known.truth.get() == truth)
        with code.when(is_same & ~(descriptors != known.descriptors.get()).any()):
            job = shape_of(U8, PRODUCT.itemsize)
            worker.product.offset_by(0, job).set(known.job.offset_by(0, job).get())
            products.decode_and_multiply(code, worker)
            code.give()
