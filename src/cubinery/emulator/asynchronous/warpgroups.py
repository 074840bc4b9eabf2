"""wgmma, which four warps issue together, and the trade in registers between warps."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from cubinery.emulator import products
from cubinery.emulator.asynchronous import matrices
from cubinery.emulator.asynchronous.context import ActionContext, Actor, Clock, Stop
from cubinery.emulator.asynchronous.matrices import Factor, Matrix, Number
from cubinery.emulator.asynchronous.prepared import PreparedProduct
from cubinery.emulator.asynchronous.registry import Action, ActionSource, Handover, action
from cubinery.emulator.hazards import beyond
from cubinery.emulator.operands import NotEmulated
from cubinery.emulator.state import WARPGROUP, Agent
from cubinery.isa.operands import Immediate, Special

_ROWS = 64
_NUMBERS = {name: getattr(matrices, name) for name in ("BF16", "TF32", "E4M3", "E5M2", "U8", "S8")}
_REGISTER_STEP = 8


class _Groups(list[Clock]):
    """What a warpgroup knew at the end of each of its groups."""


def _begin(context: ActionContext, first: int, closes: bool) -> Actor:
    """The four warps work as one: a wait in any of them covers what all four did before."""
    knows = np.max([context.released(warp) for warp in range(first, first + WARPGROUP)], 0)
    groups, agent = context.remembered(_Groups, first), context.agent(Agent.TENSOR, first)
    actor = Actor(agent, len(groups) + 1, knows)
    if closes:
        groups.append(knows.copy())
        groups[-1][agent] = actor.phase
    return actor


def _expanded(a: Matrix, metadata: NDArray[np.uint32], selector: int, number: Number) -> Matrix:
    lanes, shifts = products.index_lanes(number.room, a.shape[1], selector)
    indexes = (metadata[:, lanes] >> shifts & 3).reshape(_ROWS, -1)
    return matrices.with_zeros(a, indexes, products.index_places(number.room, a.shape[1]))


@action("HGMMA IGMMA QGMMA BGMMA", Handover.WARPGROUP)
def multiply(statement: ActionSource) -> Action:
    """The descriptor of A is in the first pair of uniform registers, unless A is in registers; B's is in the second."""
    shape = next((each for each in statement.modifiers if each.startswith(f"{_ROWS}x")), "")
    _, columns, depth = map(int, statement.which(shape).split("x"))
    statement.ignore("F32", *(("AND", "POPC") if statement.mnemonic == "BGMMA" else ()))
    numbers = statement.each(_NUMBERS) or [matrices.BIT if statement.mnemonic == "BGMMA" else matrices.F16]
    a_number, b_number = numbers[0], numbers[-1]
    is_half, saturates, is_sparse = statement.has("F16"), statement.has("SAT"), statement.has("SP")
    (result, *others), [descriptors], [adds] = statement.file("R"), statement.addresses, statement.file("UP")
    metadata = others.pop() if is_sparse else None
    in_registers, start, marks = others[0] if len(others) > 1 else None, others[-1], descriptors.modifiers
    negates = ("negA" in marks or bool(in_registers and "-" in in_registers.modifiers)) != ("negB" in marks)
    closes, a_depth = Special("gsb0") in statement.operands, depth // 2 if is_sparse else depth
    selector = int(statement.of(Immediate)[0].value) if is_sparse else 0
    if (
        a_depth * a_number.room != 256
        or result.width * (4 if is_half else 2) != columns
        or selector > (a_number.room > 8)
    ):
        raise NotEmulated("this shape")

    is_common = a_number.room < 32 and not (in_registers or is_sparse or is_half or negates or a_number.is_integer)
    rule = statement.target.tensor_sums

    def run(context: ActionContext) -> None:
        first = context.warp - context.warp % context.block_warps % WARPGROUP
        warps, actor = slice(first, first + WARPGROUP), _begin(context, first, closes) if context.checks_races else None
        if result.base is None or (
            context.skips_products and not a_number.is_integer
        ):  # ptxas closes an empty group so
            return
        words = context.uniforms(descriptors.registers[0])
        if not is_common or start.base != result.base or not context.truth(adds):
            in_general(context, warps, words, actor)
            return
        if not (known := context.products.get(key := (context.pc, first, *words))):
            sides = (words[:2], _ROWS, "tnspA" in marks), (words[2:], columns, "tnspB" in marks)
            places = [
                matrices.placement(_descriptor(*own), rows, 32, a_number.room // 8, turned)
                for own, rows, turned in sides
            ]
            known = PreparedProduct(context, context.rows(result, warps), places, (a_number, b_number), rule)
            known.keep(context, key)
        if not actor:
            known.hand_over(context, first, descriptors.registers[0], adds)
        known.add(context, actor)

    def in_general(context: ActionContext, warps: slice, words: list[int], actor: Actor | None) -> None:
        if in_registers:  # by warp, half of k, half of the rows, row and quarter of k
            rows = context.rows(in_registers, warps).reshape(WARPGROUP, 2, 2, 8, 4).transpose(0, 2, 3, 1, 4)
            a = matrices.in_words(rows.reshape(_ROWS, -1), a_number)
        else:
            a = matrices.in_shared(
                context, context.block, _descriptor(*words[:2]), _ROWS, a_depth, a_number, "tnspA" in marks, actor
            )
        b = matrices.in_shared(
            context, context.block, _descriptor(*words[2:]), columns, depth, b_number, "tnspB" in marks, actor
        )
        if metadata:
            a = _expanded(a, context.rows(metadata, warps)[:, 0], selector, a_number)
        sums = registers = context.rows(result, warps)
        if not context.truth(adds):
            registers[...] = 0
        elif start.base != result.base:
            registers[...] = context.rows(start, warps)
        if is_half:
            halves = registers.view(np.float16).reshape(WARPGROUP, -1, 32, 2).swapaxes(2, 3)
            sums = np.ascontiguousarray(halves, np.float32).view(np.uint32).reshape(WARPGROUP, -1, 32)
        factors = Factor(-a if negates else a, a_number), Factor(b, b_number)
        matrices.add_product(
            context,
            sums,
            *factors,
            rule,
            is_half=is_half,
            saturates=saturates,
            is_sparse=is_sparse,
        )
        if is_half:
            halves[...] = sums.view(np.float32).reshape(halves.shape)

    return run


def _descriptor(low: int, high: int) -> int:
    """Hopper has no use for bits 52 to 61."""
    return low | (high & 0xC00FFFFF) << 32


@action("WARPGROUP", Handover.FOR_RACES)
def wait_for_products(statement: ActionSource) -> Action:
    """`hazards` sees to the registers."""
    statement.ignore("LE")
    pending = int(statement.of(Immediate)[0].value) if statement.which("ARRIVE DEPBAR") == "DEPBAR" else None

    def run(context: ActionContext) -> None:
        groups = context.remembered(_Groups, context.warp - context.warp % context.block_warps % WARPGROUP)
        if pending is not None and len(groups) > pending:
            np.maximum(context.knows, groups[-1 - pending], out=context.knows)

    return run


class _Limits(dict[int, int]):
    """The registers that each warp of a block has, where that is not what it started with."""


@action("USETMAXREG")
def set_register_limit(statement: ActionSource) -> Action:
    """A block has what its warps started with, and no more."""
    statement.which("CTAPOOL")
    grows = statement.which("TRY_ALLOC DEALLOC") == "TRY_ALLOC"

    def run(context: ActionContext) -> None:
        given = statement.operands[-1]
        wanted = int(given.value) if isinstance(given, Immediate) else context.uniforms(statement.registers[-1])[0]
        first = -(-int(context.state["declared_registers"]) // _REGISTER_STEP) * _REGISTER_STEP
        limits = context.remembered(_Limits, context.block)
        own, free = limits.get(context.warp, first), sum(first - each for each in limits.values())
        if wanted != own and (wanted > own) != grows:
            raise Stop(f"the warp has {own} registers, and cannot {'raise' if grows else 'lower'} that to {wanted}")
        if grows:
            context.set_truths(statement.registers[0], -(wanted - own <= free))
        if wanted - own > free:
            context.fail_poll(lambda: f"{wanted - own} more registers, of which the block has {free} to spare")
            return
        warp, limits[context.warp] = context.warps[context.warp], wanted
        warp["being_written"] &= ~warp["forbidden"]
        warp["forbidden"] = beyond(wanted)
        warp["being_written"] |= warp["forbidden"]
        context.note_change(context.block)

    return run
