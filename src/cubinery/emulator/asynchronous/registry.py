"""For each mnemonic, the function that makes an action of one instruction."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from cubinery.arch.target import Target
from cubinery.emulator.asynchronous.context import ActionContext
from cubinery.emulator.operands import Modifiers, NotEmulated
from cubinery.isa.layout import Layout
from cubinery.isa.operands import Address, Register, operands_of

Action = Callable[[ActionContext], None]
T = TypeVar("T")


class Handover(Enum):
    """When the native code hands over."""

    ALWAYS = auto()
    FOR_RACES = auto()  # it only orders
    POLL = auto()  # unless it passes at once
    WARPGROUP = auto()  # once for the four warps


class ActionSource(Modifiers):
    """One instruction, with all its operands."""

    def __init__(self, layout: Layout, word: int, target: Target) -> None:
        super().__init__(layout)
        self.target, self.operands = target, operands_of(layout, word)
        self.addresses = [each for each in self.of(Address) if each.kind != "desc"]  # that one is a hint for L2
        self.registers = self.of(Register)

    def of(self, kind: type[T]) -> list[T]:
        return [each for each in self.operands if isinstance(each, kind)]

    def need(self, addresses: int, registers: int) -> None:
        if (len(self.addresses), len(self.registers)) != (addresses, registers):
            raise NotEmulated("these operands")

    def file(self, name: str) -> list[Register]:
        return [each for each in self.registers if each.file == name]


class Maker(NamedTuple):
    make: Callable[[ActionSource], Action]
    gate: Handover


ACTIONS: dict[str, Maker] = {}
OF_FORMS: dict[str, Maker] = {}  # by a mnemonic and its first modifier, where its other forms differ


def action(mnemonics: str, gate: Handover = Handover.ALWAYS) -> Callable[[Callable[[ActionSource], Action]], Maker]:
    def register(make: Callable[[ActionSource], Action]) -> Maker:
        (OF_FORMS if "." in mnemonics else ACTIONS).update(dict.fromkeys(mnemonics.split(), maker := Maker(make, gate)))
        return maker

    return register


def maker_of(layout: Layout) -> Maker | None:
    mnemonic = layout.form.mnemonic
    return OF_FORMS.get(".".join([mnemonic, *layout.modifiers.split(".")[1:2]])) or ACTIONS.get(mnemonic)


def action_of(layout: Layout, word: int, target: Target) -> Action:
    statement, maker = ActionSource(layout, word, target), maker_of(layout)
    assert maker
    made = maker.make(statement)
    if unasked := statement.unasked():
        raise NotEmulated(unasked[0])
    return made
