"""A native function for each form of instruction, traced from its semantics the first time that it is needed."""

from __future__ import annotations

from hashlib import sha256
from typing import Any, NamedTuple

from cubinery.arch.target import TensorSums
from cubinery.emulator.asynchronous.mbarriers import pass_ended_phase
from cubinery.emulator.asynchronous.prepared import repeat
from cubinery.emulator.asynchronous.registry import Handover, maker_of
from cubinery.emulator.operands import NotEmulated, Op, slot_count
from cubinery.emulator.semantics import SEMANTICS
from cubinery.emulator.semantics.control import gather_warpgroup
from cubinery.emulator.state import INSTRUCTION, OPERAND_SLOTS, WARP, WORKER, Status
from cubinery.isa import values
from cubinery.isa.layout import Layout
from cubinery.native.code import NativeCode, NativeModule
from cubinery.native.values import U32

PARAMETERS = (WORKER, WARP, INSTRUCTION, U32)
SYSTEM_CALL = "system_call"


class Handler(NamedTuple):
    name: str
    refusal: str  # what is not emulated, if anything
    idle_fields: tuple[int, ...] = ()  # predicates that it neither reads nor writes
    goes_on: bool = False  # to the next instruction, unless it has a fault

    def refusal_of(self, layout: Layout, word: int) -> str:
        for index in self.idle_fields:
            field = layout.form.fields[index]
            if (name := values.spell(field, field.extract(word), 0)) not in ("PT", "UPT"):
                return f"{name} in that place"
        return self.refusal


_KNOWN: dict[object, Handler] = {}


def multiplies_zeros(layout: Layout, word: int) -> bool:
    """Whether it is an HFMA2 of RZ and RZ, which ptxas uses as a move, and which gets a handler of its own."""
    fields = layout.form.fields[1:3]
    return layout.form.mnemonic == "HFMA2" and all(
        each.kind == "R" and each.extract(word) == each.ones for each in fields
    )


def handler(module: NativeModule, layout: Layout, sums: TensorSums, is_move: bool) -> Handler:
    """Defines it in `module` if it is not compiled yet. `layout` has no operand left out."""
    form, maker = layout.form, maker_of(layout)
    key: tuple[object, ...] = (
        *(form.mnemonic, layout.modifiers, layout.access, is_move, tuple(each[:3] for each in layout.operands)),
        tuple((field.kind, slot_count(field)) for field in form.fields),
        sums if "MMA" in form.mnemonic else (),
    )
    key = ("gate", maker.gate.name) if maker and maker.gate is not Handover.POLL else key
    known = _KNOWN.get(key)
    if not known or not (known.refusal or known.name in module):
        name = f"{key[0]}_{sha256(repr(key).encode()).hexdigest()[:16]}"  # the same in every process
        known = _KNOWN[key] = _trace(module, name, layout, sums, is_move)
    return known


def _trace(module: NativeModule, name: str, layout: Layout, sums: TensorSums, is_move: bool) -> Handler:
    mnemonic, maker, idle = layout.form.mnemonic, maker_of(layout), []
    given: set[int] = set()
    if not maker and (mnemonic not in SEMANTICS or sum(map(slot_count, layout.form.fields)) > OPERAND_SLOTS):
        return Handler(name, mnemonic)

    def body(code: NativeCode, *arguments: Any) -> None:
        op = Op(layout, sums, is_move, code, *arguments)
        if maker:
            _gate(op, maker.gate)
        else:
            SEMANTICS[mnemonic](op)
            idle.extend(op.finish())
        given.update(code.given)

    try:
        module.define(name, body, PARAMETERS)
    except NotEmulated as part:
        return Handler(name, f"{mnemonic} with {part}")
    return Handler(name, "", tuple(idle), not any(Status.NEXT < each < Status.REFUSED for each in given))


def _gate(op: Op, kind: Handover) -> None:
    """Leave an instruction to its action."""
    if kind is Handover.WARPGROUP:
        gather_warpgroup(op)
        repeat(op.code, op.worker, op.warp)
    elif kind is Handover.POLL:
        pass_ended_phase(op)
    elif kind is Handover.FOR_RACES:
        with op.code.when(op.worker.checks_races.get() == 0):
            op.code.give()
    op.worker.lanes.set(op.lanes)
    op.code.give(Status.ACTION)


def define_system_call(module: NativeModule) -> None:
    if SYSTEM_CALL not in module:
        module.define(SYSTEM_CALL, lambda code, *_: code.give(Status.SYSTEM_CALL), PARAMETERS)
