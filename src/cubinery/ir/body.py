"""A function's instructions, with their labels. Its control flow is worked out once, and kept until an edit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple, Protocol

from cubinery.analysis.flow import Flow
from cubinery.analysis.labels import END, START
from cubinery.arch.forms import CONTROL_MASK
from cubinery.arch.target import Target
from cubinery.diagnostics import Diagnostic, Error, gathered
from cubinery.ir.instruction import DESCRIPTOR, Instr, LabelRef
from cubinery.ir.registers import Registers
from cubinery.isa.control import Control
from cubinery.isa.effects import STATEMENT, Effects, effects_table

NOP = 0x7918
_PADDING = 0x000FC000 << 96 | NOP  # as ptxas writes it
_LOOK_BACK = 16
_ALIGNMENT = 8  # of a function's size, in instructions


class Locator(Protocol):
    """Tells the user where an instruction comes from. None stands for the whole function."""

    def diagnostic(self, instr: Instr | None, message: str, hint: str = "", severity: str = "error") -> Diagnostic: ...

    def describe(self, instr: Instr) -> str: ...


class Emitter(Protocol):
    """Makes the instructions that a pass adds, in the form that the target wants."""

    def added(self, text: str, line: int) -> list[Instr]: ...

    def descriptor(self, line: int) -> tuple[Registers, list[Instr]]:
        """A new pair of uniform registers, and the code that loads the memory descriptor into it."""


USUAL_THREADS = 128


class Convention(NamedTuple):
    """What a function has declared, as far as the passes need it."""

    is_kernel: bool = True
    register_limit: int = 255
    stack_bytes: int = 0
    yields: int | None = None  # the most instructions between two yields; 0 for as few as can be; None at long stalls
    threads: int = USUAL_THREADS  # of a block, where a compiled kernel says


class Body:
    def __init__(self, machine: Target, instructions: list[Instr], locator: Locator) -> None:
        self.target, self.instructions, self.locator = machine, instructions, locator
        self.last_labels: tuple[str, ...] = ()  # those after the last instruction
        self.tables: dict[int, list[str]] = {}  # by its origin, where an indirect branch can go, if that is known
        self.prologue: list[Instr] = []  # what is to run once at the start, and has not been put there yet
        self.convention = Convention()
        self.roles: Sequence[tuple[str, str]] = ()  # the labels round stretches that different warps run
        self.registers: Callable[[], Iterable[Registers]] = tuple  # all that have a name
        self.warnings: list[Diagnostic] = []
        self._table, self._virtual_effects = effects_table(machine), dict[object, Effects]()
        self._flow: Flow | None = None
        self._last_found = 0

    def copy(self) -> Body:
        other = copy(self)
        other.instructions, other.prologue = (
            [copy(each) for each in old] for old in (self.instructions, self.prologue)
        )
        other.warnings = []
        return other

    def error(self, instr: Instr | None, message: str, hint: str = "") -> Error:
        return gathered([self.locator.diagnostic(instr, message, hint)])

    def index(self, instr: Instr) -> int:
        """Edits come in the order of the code as a rule, so the search starts where the last one ended."""
        try:
            self._last_found = self.instructions.index(instr, max(self._last_found - _LOOK_BACK, 0))
        except ValueError:
            self._last_found = self.instructions.index(instr)
        return self._last_found

    def __contains__(self, instr: Instr) -> bool:
        with suppress(ValueError):
            return self.index(instr) >= 0
        return False

    def places(self) -> dict[str, int]:
        """The index of each label."""
        found = {name: at for at, each in enumerate(self.instructions) for name in each.labels + each.own_labels}
        return found | dict.fromkeys(self.last_labels, len(self.instructions))

    def effects(self, instr: Instr, word: int | None = None) -> Effects:
        word = (instr.word if word is None else word) & STATEMENT
        if not instr.virtuals:
            return self._table.of[word]
        named = {each.position: each.bit for each in instr.virtuals if each.bit != DESCRIPTOR}
        if (key := (word, *named.items())) not in self._virtual_effects:
            self._virtual_effects[key] = self._table.effects(word, named)
        return self._virtual_effects[key]

    @property
    def flow(self) -> Flow:
        """An indirect branch whose table is not known is taken to reach every label."""
        if self._flow is None:
            places, words = self.places(), [each.word for each in self.instructions]
            addresses = places | {START: 0, END: len(words)}
            for index, instr in enumerate(self.instructions):
                if instr.reference:
                    with suppress(Error):  # it is reported when the function is linked
                        words[index] |= instr.reference.bits(16 * addresses.get(instr.reference.label, 0), 16 * index)
            effects = list(map(self.effects, self.instructions, words))
            anywhere, tables = sorted({at for at in places.values() if at < len(words)}), {}
            for index in (at for at, each in enumerate(effects) if each.operation.flow == "table" and anywhere):
                known = self.tables.get(origin) if (origin := self.instructions[index].origin) is not None else None
                tables[index] = [addresses.get(name, -1) for name in known] if known else anywhere
            self._flow = Flow(words, self.target, tables, effects)
        return self._flow

    def set_word(self, instr: Instr, word: int) -> None:
        instr.word, self._flow = word, None

    def set_reference(self, instr: Instr, reference: LabelRef) -> None:
        instr.reference, self._flow = reference, None

    def add_label(self, instr: Instr, name: str) -> None:
        if name not in instr.labels:
            instr.labels, self._flow = (*instr.labels, name), None

    def set_control_code(self, instr: Instr, word: int) -> None:
        """`word` differs from its own only in that code and the reuse flags."""
        instr.has_control_code = True
        self.set_word(instr, word)

    def drop_control_code(self, instr: Instr) -> None:
        instr.has_control_code, instr.dropped_bits = False, 0
        self.set_word(instr, instr.bare_word)

    def propose_control_code(self, instr: Instr) -> None:
        """Drop it, but let it be where a search starts."""
        if self.effects(instr).layout:
            code = Control.of(instr.word)
            instr.proposal = code if instr.has_control_code and code.in_range and code.stall else None
            bits = instr.word ^ instr.bare_word
            self.drop_control_code(instr)
            instr.dropped_bits = bits

    def add_waits(self, instr: Instr, scoreboards: int) -> None:
        instr.waits |= scoreboards
        if instr.has_control_code:
            code = Control.of(instr.word)
            self.set_word(instr, instr.word | code._replace(wait_mask=scoreboards).bits)

    def succeed(self, heir: Instr, old: Instr) -> None:
        """Let one stand for another that has been removed."""
        heir.origin, heir.own_labels, self._flow = old.origin, old.own_labels, None

    def number_registers(self, instr: Instr, numbers: Mapping[int, int]) -> None:
        """`numbers` has those of some virtual registers."""
        for virtual in (each for each in instr.virtuals if each.bit in numbers):
            self.set_word(instr, virtual.filled(instr.word, numbers[virtual.bit]))
        instr.virtuals = tuple(each for each in instr.virtuals if each.bit not in numbers)

    def rename_virtual(self, instr: Instr, old: int, new: int) -> None:
        instr.virtuals = tuple(each._replace(bit=new) if each.bit == old else each for each in instr.virtuals)
        self._flow = None

    def insert(self, index: int, new: Sequence[Instr], takes_labels: bool = False) -> None:
        """If it `takes_labels`, the new code also runs on a branch to the instruction that was at `index`."""
        if takes_labels and new:
            new[0].labels = self._take_labels(index) + new[0].labels
        self.instructions[index:index] = new
        self._flow = None

    def insert_around(self, before: Mapping[Instr, Sequence[Instr]], after: Mapping[Instr, Sequence[Instr]]) -> None:
        """At many places at once. What goes before an instruction takes its labels."""
        for instr, (first, *_) in before.items():
            first.labels, instr.labels = instr.labels + first.labels, ()
        groups = ((*before.get(each, ()), each, *after.get(each, ())) for each in self.instructions)
        self.instructions = [each for group in groups for each in group]
        self._flow = None

    def remove(self, index: int) -> Instr:
        """The labels of its place go to the next instruction."""
        labels, removed = self._take_labels(index), self.instructions.pop(index)
        self.give_labels(index, labels)
        return removed

    def permute(self, start: int, order: Iterable[int]) -> None:
        """Reorder the instructions from `start`. A label at that place stays there."""
        labels, moved = self._take_labels(start), [self.instructions[start + at] for at in order]
        self.instructions[start : start + len(moved)] = moved
        self.give_labels(start, labels)

    def give_labels(self, index: int, labels: tuple[str, ...]) -> None:
        if index < len(self.instructions):
            self.instructions[index].labels += labels
        else:
            self.last_labels += labels
        self._flow = None

    def _take_labels(self, index: int) -> tuple[str, ...]:
        if index < len(self.instructions):
            labels, self.instructions[index].labels = self.instructions[index].labels, ()
        else:
            labels, self.last_labels = self.last_labels, ()
        return labels


def pad(words: list[int], machine: Target) -> int:
    """Replace the NOPs at the end of a function with as many as ptxas would put there. Returns where they start."""
    while words and words[-1] & ~CONTROL_MASK == NOP:
        words.pop()
    start = len(words)
    words += [_PADDING] * (machine.code_padding // 16)
    words += [_PADDING] * (-len(words) % _ALIGNMENT)
    return start
