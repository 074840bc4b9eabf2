"""A program's code as one array of INSTRUCTION, in which a function is decoded when a launch first needs it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from cubinery.analysis.divergence import for_any_lanes, only_leaving
from cubinery.arch.forms import REGISTER_FILES
from cubinery.arch.target import Target
from cubinery.binary.functions import ElfFunction
from cubinery.diagnostics import Error
from cubinery.emulator import driver, handlers, shadow, stretches
from cubinery.emulator.asynchronous import Action, action_of, maker_of
from cubinery.emulator.hazards import Rules
from cubinery.emulator.operands import NotEmulated, slot_count
from cubinery.emulator.state import (
    ALL_LANES,
    FILE_SIZES,
    INSTRUCTION,
    INSTRUCTION_BYTES,
    OPERAND_SLOTS,
    USE,
    WIDEST,
    aligned,
    offset_in_warp,
)
from cubinery.isa import values
from cubinery.isa.effects import FILES, STATEMENT, Effects, effects_table
from cubinery.isa.floats import FORMATS
from cubinery.isa.layout import GUARD, NEGATED, Layout, check_register
from cubinery.native.code import NativeModule
from cubinery.native.compiler import compiler

_FIRST_PC = 256  # so that a null function pointer points at nothing


class Site(NamedTuple):
    function: str
    offset: int
    text: str


class RuntimeNeeds(NamedTuple):
    registers: int
    meets_other_blocks: bool  # it has atomics or strong accesses, so the order of the blocks can show
    calls: bool
    swaps: bool
    uses_scratch: bool  # the shared memory that the driver reserves for cooperative groups
    has_actions: bool
    sets_register_limit: bool
    awaits_other_blocks: bool  # what it does may depend on them
    takes_work: bool  # of clusters that have not started


def _slots(layout: Layout, word: int, address: int) -> Iterator[int]:
    for field, access in zip(layout.form.fields, layout.access, strict=True):
        raw = field.extract(word)
        if field.kind in FORMATS:
            number = raw << 64 - field.width if field.kind == "f64" else raw
        elif field.kind not in FILE_SIZES:
            number = values.integer(field, raw, address)
        elif values.register_names(field)[raw] == values.CONSTANT_REGISTERS[field.kind]:
            number = offset_in_warp(field.kind, FILE_SIZES[field.kind] + (WIDEST if access.writes else 0))
        else:
            number = offset_in_warp(field.kind, values.integer(field, raw, 0))
        yield from (number >> 32 * index & 0xFFFFFFFF for index in range(slot_count(field)))


class Forms:
    """Finds the handler of a word, or why it has none."""

    def __init__(self, machine: Target) -> None:
        self.target = machine
        self.effects = effects_table(machine).of
        self._constants: set[int] = set()  # the offsets of the driver's that the words so far read
        self.actions: dict[int, Action] = {}  # by word
        self._known: dict[tuple[int, bool], tuple[Layout, handlers.Handler]] = {}

    def find(self, module: NativeModule, word: int) -> tuple[Layout, handlers.Handler] | str:
        """The layout with all its operands and the handler; or the reason."""
        shown = self.effects[word & STATEMENT].layout
        if shown is None:
            return f"this word is no instruction that is known on {self.target.name}"
        key = id(shown), handlers.multiplies_zeros(shown, word)
        if key not in self._known:
            layout = shown.in_full(word)
            self._known[key] = layout, handlers.handler(module, layout, self.target.tensor_sums, key[1])
        layout, handler = self._known[key]
        if part := handler.refusal_of(layout, word):
            return f"{part} is not emulated"
        if (offset := driver.constant_of(self.target, layout, word)) is not None:
            if offset not in driver.filled(self.target):
                return f"the driver's constant c[0x0][{offset:#x}] is not emulated"
            self._constants.add(offset)
        try:
            for index, (field, access) in enumerate(zip(layout.form.fields, layout.access, strict=True)):
                if field.kind in REGISTER_FILES and index != layout.form.descriptor:  # ptxas itself misaligns that
                    check_register(field, field.extract(word), access.width, self.target)
        except Error as error:
            return str(error)
        if maker_of(layout):
            try:
                self.actions[word] = action_of(layout, word, self.target)
            except NotEmulated as part:
                return f"{layout.form.mnemonic} with {part} is not emulated"
        return layout, handler

    def reads_scratch(self, words: list[int]) -> bool:
        """Ask once they have been found. `nvcc -G` reads a constant by putting its offset in a register first."""
        pointer = driver.scratch_pointer(self.target)
        return pointer in self._constants or any(
            [self.effects[each & STATEMENT].operation.mnemonic for each in pair] == ["MOV", "LDC"]
            for pair in pairwise(words)
            if pair[0] >> 32 & 0xFFFFFFFF == pointer
        )


class CodeSegment:
    """A pc is an index of `instructions`, and 16 times that is a code address. Those of `externals` come last."""

    def __init__(self, machine: Target, functions: list[ElfFunction], externals: list[str]) -> None:
        self.target, self.rules = machine, Rules(machine)
        sizes = [len(each.code.data) // INSTRUCTION_BYTES + 1 for each in functions]  # one more, to run into
        *starts, end = accumulate(sizes, initial=_FIRST_PC)
        self.starts = dict(zip(functions, starts, strict=True))
        self.externals = dict(enumerate(externals, end))
        self.instructions = aligned(end + len(externals) + 1, INSTRUCTION)
        self.words: dict[int, int] = {}
        self.actions: dict[int, Action] = {}
        self.refusals: dict[int, str] = {}
        self._needs: dict[ElfFunction, RuntimeNeeds] = {}
        self._uses: list[np.ndarray[Any, Any]] = []  # instructions point into these

    def effects(self, pc: int) -> Effects:
        return effects_table(self.target).of[self.words[pc] & STATEMENT]

    def site(self, pc: int) -> Site:
        if pc in self.externals:
            return Site(self.externals[pc], 0, "a call to the driver")
        function, start = max(self.starts.items(), key=lambda each: each[1] if each[1] <= pc else -1)
        offset = (pc - start) * INSTRUCTION_BYTES
        if pc not in self.words:
            return Site(function.name, offset, "no instruction")
        layout, word = self.effects(pc).layout, self.words[pc]
        return Site(function.name, offset, layout.text(word, offset) if layout else f"{word:#034x}")

    def prepare(self, code: Mapping[ElfFunction, list[int]]) -> None:
        """Decode functions, given their words after relocation."""
        forms = Forms(self.target)
        with compiler().module() as module:
            handlers.define_system_call(module)
            decoded = {function: self._decode(module, forms, function, words) for function, words in code.items()}
        addresses = compiler().addresses
        for function, (names, needs) in decoded.items():
            start = self.starts[function]
            self.instructions["handler"][start : start + len(names)] = [addresses.get(name, 0) for name in names]
            self._needs[function] = needs
        for pc in self.externals:
            self.instructions["guard"][pc] = offset_in_warp("P", None)
            self.instructions["handler"][pc] = addresses[handlers.SYSTEM_CALL]

    def needs(self, function: ElfFunction) -> RuntimeNeeds | None:
        """None until it is prepared."""
        return self._needs.get(function)

    def _decode(
        self, module: NativeModule, forms: Forms, function: ElfFunction, words: list[int]
    ) -> tuple[list[str], RuntimeNeeds]:
        start, names, rows, straight = self.starts[function], [], {}, set()
        uses: list[tuple[int, int, int, bool, bool]] = []
        registers, meets, awaits, calls, swaps = 0, False, False, False, False
        code = [forms.effects[word & STATEMENT] for word in words]
        sets_limit = any("sets_register_limit" in each.operation.traits for each in code)
        for pc, word in enumerate(words, start):
            self.words[pc] = word
            found, effects = forms.find(module, word), self.effects(pc)
            highest = (effects.touched & FILES["R"]).bit_length()
            if function.is_kernel and 0 < function.registers < highest and not sets_limit:
                found = f"R{highest - 1} is beyond the {function.registers} registers that the kernel declares"
            if isinstance(found, str):
                self.refusals[pc] = found
                names.append("")
                continue
            (layout, handler), operation, own = found, effects.operation, self.rules.uses(effects)
            file, number = layout.form.guard, GUARD.extract(word)
            if word in forms.actions:
                self.actions[pc] = forms.actions[word]
            slots = list(_slots(layout, word, pc * INSTRUCTION_BYTES))[:OPERAND_SLOTS]  # only an action has more
            is_strong = not {"STRONG", "MMIO"}.isdisjoint(operation.modifiers)
            rows[pc] = self.rules.facts(effects, word) | {
                "guard": offset_in_warp(file or "P", number if file and number != GUARD.ones else None),
                "negation": ALL_LANES if file and word & NEGATED else 0,
                "operands": slots + [0] * (OPERAND_SLOTS - len(slots)),
                "uses": len(uses) * USE.itemsize,
                "on_undefined": shadow.on_undefined(effects),
                "use_count": len(own),
                "is_strong": is_strong,
            }
            names.append(handler.name)
            if handler.goes_on and not (effects.guard or rows[pc]["negation"] or rows[pc]["closes"]):
                straight.add(pc)
            uses += own
            registers, calls = max(registers, highest), calls or operation.flow == "call"
            meets = meets or is_strong or not {"global_atomic", "meets_other_blocks"}.isdisjoint(operation.traits)
            is_global = (is_strong or "global_atomic" in operation.traits) and operation.unit.name == "global"
            awaits = awaits or bool(is_global and effects.writes & FILES["R"])
            swaps = swaps or "CAS" in operation.modifiers or "CAST" in operation.modifiers
        self._uses.append(np.array(uses, USE))
        for field, places in (("takes_any_lanes", for_any_lanes(code)), ("only_leaves", only_leaving(code))):
            self.instructions[field][[start + at for at in places]] = 1
        self.instructions["span"][start : start + len(words)] = stretches.spans(
            range(start, start + len(words)), straight
        )
        pcs = np.array(list(rows), np.intp)
        for field in next(iter(rows.values()), ()):
            column = self.instructions[field]
            column[pcs] = np.array([row[field] for row in rows.values()], column.dtype)
        self.instructions["uses"][pcs] += self._uses[-1].ctypes.data
        takes_work = any("takes_work" in each.operation.traits for each in code)
        facts = forms.reads_scratch(words), bool(forms.actions), sets_limit, awaits, takes_work
        return names, RuntimeNeeds(registers, meets, calls, swaps, *facts)
