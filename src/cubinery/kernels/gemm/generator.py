"""The kernel as a whole: set up, fill the pipeline, run the main loop, and write the results."""

from __future__ import annotations

from cubinery import Builder, InstructionStream, Operand
from cubinery.kernels.arithmetic import special
from cubinery.kernels.gemm.blocks import Blocks
from cubinery.kernels.gemm.copies import Copier, Pipeline
from cubinery.kernels.gemm.cores import Core, FloatCore, TensorCore
from cubinery.kernels.gemm.design import GemmDesign
from cubinery.kernels.gemm.loaders import Matrix, Windows
from cubinery.kernels.gemm.results import Results


def gemm(design: GemmDesign) -> Builder:
    k = Builder(design.name)
    k.directive("block", design.threads)
    k.directive("max_registers", design.registers)
    k.directive("yield", design.yields)
    shared = k.shared("tiles", "dynamic") if design.dynamic_bytes else k.shared("tiles", "u8", design.shared_bytes)
    blocks = Blocks(k, design)
    loaders = [(Windows if side.windows else Matrix)(k, design, side, name) for name, side in design.sides.items()]
    copiers = [Copier(k, design, side, loader) for side, loader in zip(design.sides.values(), loaders, strict=True)]
    results = Results(k, design, shared)

    k.comment("Find the block's tile, and each thread's addresses.")
    with k.schedule(quick=True):
        core = (TensorCore if design.uses_tensor_cores else FloatCore)(k, design, shared)
        thread, corner, (start, left) = special(k, "thread", "TID.X"), blocks.corner(), blocks.depths()
        for index, (copier, extent) in enumerate(zip(copiers, (blocks.m, blocks.n), strict=True)):
            place = copier.aim(thread, (corner.row, corner.column)[index], start, extent, corner.member)
            copier.deliver_to(core.tiles[index], place, core.stages.filling)
        core.aim(thread, blocks.warp_corner(thread))

    k.comment("Fill all the stages but one.")
    pipeline = Pipeline(k, design, copiers, left)
    fills = [pipeline.begin(), *(pipeline.refill(ahead) + core.stages.turn() for ahead in range(design.stages - 1))]
    first, *rest = filter(len, fills)
    k += first
    core.clear()  # while the first loads are on their way
    k += sum(rest, InstructionStream())

    k.comment("One step of the depth. It multiplies the last slice of the step before while it reads its own first.")
    again, goes_on = k.label("main_loop"), k.pred("goes_on")
    k.place(again)
    k += _step(design, core, pipeline, left, goes_on)
    k.BRA(again, when=goes_on)
    k += core.multiply(-1)

    k.comment("Write the results.")
    if design.rearranges:
        k += pipeline.arrive(0)
    results.write(blocks, core)
    k.EXIT()
    return k


def _step(design: GemmDesign, core: Core, pipeline: Pipeline, left: Operand, goes_on: Operand) -> InstructionStream:
    """The multiplications never pause: all else goes between them."""
    slices = [core.multiply(index - 1) for index in range(core.slices)]
    arrival, reads = pipeline.arrive(design.stages - 2), len(core.read(0))
    gap = max(len(slices[0]) // (2 * reads), 1)  # so that a slice's fragments are on their way by its middle
    # An HMMA is long enough to cover some of the wait for the branch and the barrier. An FFMA is not.
    early = min(2 * len(arrival), len(slices[0]) - gap * reads) if design.uses_tensor_cores else 0
    opening, slices[0] = slices[0][:early].interleave(arrival), slices[0][early:]
    work = InstructionStream()
    for index, products in enumerate(slices):
        work += products.interleave(core.read(index), every=gap)

    closing = InstructionStream()
    closing.IADD3(left, goes_on, left, -design.tile.k, "RZ")  # it carries unless that goes below zero
    closing += core.stages.turn()
    last_read = len(work) - (len(slices[-1]) - gap * reads)

    span = min(_span_of_copies(design, len(work), len(slices[-1]) / (len(slices[-1]) + reads)), last_read)
    refill = pipeline.refill(design.stages - 1)
    return opening + work[:span].interleave(refill) + work[span:last_read] + work[last_read:].interleave(closing)


def _span_of_copies(design: GemmDesign, instructions: int, multiplying_share: float) -> int:
    """How many instructions to spread the copies over. Bunched, they fill the memory queue and hold up the warp."""
    sides = design.sides.values()
    if design.spacing:
        return round(design.spacing * sum(len(design.walk(side).offsets) for side in sides) / multiplying_share)
    if design.stages > 2 and all(map(design.is_direct, sides)):
        return instructions
    return 2 * instructions // 3 if design.uses_tensor_cores else instructions // 2  # the next step needs them
