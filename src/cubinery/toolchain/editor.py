"""Look at a compiled kernel and change it, from Python."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from cubinery.analysis.dependences import dependences
from cubinery.analysis.flow import Flow
from cubinery.analysis.liveness import live_after, live_before
from cubinery.analysis.loops import Loops
from cubinery.arch.forms import bits_of, union
from cubinery.binary import reader, writer
from cubinery.diagnostics import Diagnostic, Error, gathered
from cubinery.ir.body import Body
from cubinery.ir.instruction import Instr
from cubinery.ir.registers import Registers
from cubinery.isa.control import Control
from cubinery.isa.effects import FILES, FIRST
from cubinery.isa.operands import Register
from cubinery.passes.arranging import check_owns_registers, unnamed_registers
from cubinery.passes.renaming import rename
from cubinery.source.locating import LineLocator
from cubinery.source.scope import HIDDEN
from cubinery.source.text import caller_outside
from cubinery.toolchain.checker import Finding, in_cubin
from cubinery.toolchain.cubin import Cubin, Reporter
from cubinery.toolchain.following import settle_mercury
from cubinery.toolchain.fragments import Fragments
from cubinery.toolchain.lifting import lift
from cubinery.toolchain.lowering import PassOptions, lower
from cubinery.toolchain.views import BasicBlock, EditableInstruction, Loop, instr_of, name_in

_Place = EditableInstruction | None


class KernelEditor:
    """`Kernel.edit()` makes one. An edit that is refused changes nothing."""

    def __init__(self, cubin: Cubin, name: str) -> None:
        self._cubin, self.name = cubin, name
        lifted = lift(self._cubin, self.name)
        if writer.write(lifted.elf) != bytes(cubin):
            raise reader.corrupt("its parts overlap or contradict each other")
        self._fragments = Fragments(lifted.function, cubin.arch)
        self._body = body = lifted.body(LineLocator(self._fragments.source, name))
        body.prologue, body.registers = self._fragments.translator.prologue, self._fragments.scope.registers
        self._fragments.labels.update(dict.fromkeys(body.places(), (0, 0)))
        self._mends = False
        self._regions = 0
        self._live: tuple[Flow, dict[int, int]] | None = None
        self._graph: tuple[Flow, dict[int, BasicBlock]] | None = None

    def _views(self, instructions: Iterable[Instr]) -> tuple[EditableInstruction, ...]:
        return tuple(EditableInstruction(self._body, each) for each in instructions)

    def _index(self, instruction: EditableInstruction) -> int:
        if not isinstance(instruction, EditableInstruction):
            raise Error(f"{instruction!r:.60} is not an instruction", "take one from the editor's .instructions")
        try:
            return self._body.index(instr_of(instruction))
        except ValueError:
            raise Error(
                f"`{instruction.text}` is not in this kernel", "it was removed, or is another editor's"
            ) from None

    def _position(self, before: _Place, after: _Place) -> int:
        if before is not None and after is None:
            return self._index(before)
        if after is not None and before is None:
            return self._index(after) + 1
        raise Error("the place is not clear", "give either before= or after=")

    @property
    def instructions(self) -> tuple[EditableInstruction, ...]:
        """As they stand now, without the NOPs at the end."""
        return self._views(self._body.instructions)

    def _blocks(self) -> dict[int, BasicBlock]:
        flow = self._body.flow
        if not self._graph or self._graph[0] is not flow:
            code = self._body.instructions
            blocks = {start: BasicBlock(self._views(code[start:end])) for start, end in flow.blocks.items()}
            for start, block in blocks.items():
                block.successors.extend(blocks[each] for each in flow.successors[start])
                block.predecessors.extend(blocks[each] for each in flow.predecessors[start])
            self._graph = flow, blocks
        return self._graph[1]

    @property
    def blocks(self) -> tuple[BasicBlock, ...]:
        return tuple(self._blocks().values())

    @property
    def loops(self) -> tuple[Loop, ...]:
        """In the order of the code, each before those inside it."""
        blocks, loops = self._blocks(), Loops(self._body.flow).outermost_first()
        return tuple(Loop(blocks[head], tuple(blocks[at] for at in sorted(body)), depth) for head, body, depth in loops)

    def _live_at(self, index: int, is_before: bool) -> int:
        flow = self._body.flow
        if not self._live or self._live[0] is not flow:
            self._live = flow, dict(live_after(flow, union(each.touched for each in flow.effects)))
        return live_before(flow.effects[index], self._live[1][index]) if is_before else self._live[1][index]

    def live(self, *, before: _Place = None, after: _Place = None) -> frozenset[str]:
        """The registers that hold a value there which may still be read."""
        registers = self._live_at(self._position(before, after) - (before is None), before is not None)
        return frozenset(name_in(self._body, bit) for bit in bits_of(registers))

    def dependences(self, block: BasicBlock) -> dict[EditableInstruction, tuple[EditableInstruction, ...]]:
        """For each of its instructions, the earlier ones that it must follow: for a register, for memory or a fence.

        What follows from other dependences may be left out.
        """
        views = block.instructions
        code = [self._body.effects(instr_of(each)) for each in views]
        found, last_fence = [set(each) for each in dependences(code)], list[int]()
        for index, effects in enumerate(code):
            found[index].update(last_fence)
            if effects.operation.is_fence:
                found[index].update(range(max(last_fence, default=0), index))
                last_fence = [index]
        return {view: tuple(views[at] for at in sorted(before)) for view, before in zip(views, found, strict=True)}

    def label(self, instruction: EditableInstruction) -> str:
        """A label of its place, for a branch that is to be inserted."""
        instr = self._body.instructions[self._index(instruction)]
        if not instr.labels:
            self._body.add_label(instr, name := f".label_{len(self._fragments.labels)}")
            self._fragments.labels[name] = 0, 0
        return instr.labels[0]

    def take_register(self, width: int = 1, file: str = "R", *, before: _Place = None) -> Register:
        """Aligned registers that the kernel never uses, and that no later call gives.

        With `before`, they are only free just there, and the next call may give them again.
        """
        if file not in FIRST or width not in (1, 2, 4) or (width > 1 and file.endswith("P")):
            raise Error(
                f"there is no register {file!r:.20} of width {width!r:.20}", "take R or UR of 1, 2 or 4, P or UP"
            )
        body, effects = self._body, self._body.flow.effects
        check_owns_registers(body, None)
        used = union(each.touched for each in effects)
        if before is not None:
            # A warp has one set of uniform registers for all its ways, and a warpgroup MMA reads long after its issue.
            running = union(each.touched for each in effects if each.operation.unit.name == "warpgroup_mma")
            used = used & (FILES["UR"] | FILES["UP"] | 0b10) | running | self._live_at(self._index(before), True)
        free = set(unnamed_registers(body, used)[file]) if body.target.registers["UR"] or file[0] != "U" else set()
        base = min((at for at in free if at % width == 0 and free.issuperset(range(at, at + width))), default=None)
        if base is None:
            hint = "look for one that is free at some place, with before=" if before is None else "save one first"
            raise Error(f"{self.name} has no free {file} of width {width}", hint)
        if before is None:
            self._fragments.scope.declare(
                f"{HIDDEN}{file}{base}", Registers(f"{file}{base}", file, (width,), base, True)
            )
        return Register(file, base, width)

    def _read(self, text: str) -> tuple[list[Instr], tuple[str, ...]]:
        if not isinstance(text, str):
            raise Error(f"{text!r:.60} is not text", "give lines of source")
        return self._fragments.read(text, *caller_outside(__name__))

    def insert(self, text: str, *, before: _Place = None, after: _Place = None) -> tuple[EditableInstruction, ...]:
        """Add lines of source. Those `before` an instruction also run when a branch goes to it."""
        index, (new, labels) = self._position(before, after), self._read(text)
        self._body.insert(index, new, takes_labels=before is not None)
        self._body.give_labels(index + len(new), labels)
        self._mends |= any(each.has_control_code for each in new)
        return self._views(new)

    def declare(self, text: str) -> None:
        """Lines such as `.reg sum` and `.param counter, ptr`, for what is inserted later."""
        if not isinstance(text, str) or not all(line.lstrip()[:1] in (".", "") for line in text.splitlines()):
            raise Error("this is not only declarations", "add instructions with insert()")
        self._read(text)

    def _take_out(self, index: int) -> Instr:
        """The next instruction inherits its waits, which may be for something that is in no register."""
        removed, code = self._body.remove(index), self._body.instructions
        waits = removed.waits | (Control.of(removed.word).wait_mask if removed.has_control_code else 0)
        if waits and index < len(code):
            self._body.add_waits(code[index], waits)
        self._mends = True
        return removed

    def remove(self, instruction: EditableInstruction) -> None:
        self._take_out(self._index(instruction))

    def replace(self, instruction: EditableInstruction, text: str) -> tuple[EditableInstruction, ...]:
        """The first new line with the same mnemonic takes over its relocation, its records and its source line."""
        index, (new, labels) = self._index(instruction), self._read(text)
        self._body.insert(index + 1, new)
        self._body.give_labels(index + 1 + len(new), labels)
        old = self._take_out(index)
        for heir in [each for each in self._views(new) if each.mnemonic == instruction.mnemonic][:1]:
            self._body.succeed(instr_of(heir), old)
        return self._views(new)

    def move(self, instruction: EditableInstruction, *, before: _Place = None, after: _Place = None) -> None:
        """Its control code is worked out afresh. That it may go there is for `dependences` to tell."""
        index = self._index(instruction)
        self._position(before, after)
        if instruction not in (before, after):
            moved = self._take_out(index)
            self._body.drop_control_code(moved)
            self._body.insert(self._position(before, after), [moved], takes_labels=before is not None)

    def rename(
        self, old: Register | str, new: Register | str, within: Iterable[EditableInstruction] | None = None
    ) -> None:
        """Put `new` wherever `old` is read or written: in all the kernel, or only in some instructions."""
        code = self._body.instructions
        chosen = code if within is None else [code[self._index(each)] for each in within]
        with self._fragments.located():
            rename(self._body, chosen, _register(old), _register(new))
        self._mends = True

    def schedule(self, instructions: Iterable[EditableInstruction]) -> None:
        """Let the scheduler reorder them, as in a `.schedule` block. Their control codes are worked out afresh."""
        chosen = [self._body.instructions[self._index(each)] for each in instructions]
        self._regions -= 1  # those of inserted text count upwards
        for instr in chosen:
            self._body.propose_control_code(instr)
            instr.region = self._regions

    def cubin(self, *, reschedule: bool = False, keep_mercury: bool = False, check: bool = True) -> Cubin:
        """The cubin with the kernel as it stands. With `check`, an edit that has brought an error is refused."""
        lifted, body, fragments = lift(self._cubin, self.name), self._body.copy(), self._fragments
        with fragments.located():
            if not body.instructions:
                raise body.error(None, "no instruction is left", "end it with EXIT")
            plan = PassOptions(fragments.converging, False, reschedule, self._mends, lifted.is_unedited)
            lower(body, fragments.translator, plan)
            lifted.write_back(body, list(fragments.parameters.values()))
            image = writer.write(lifted.elf)
            if image != bytes(self._cubin) and any(each.is_mercury for each in lifted.elf.sections):
                body.warnings.append(settle_mercury(lifted.elf, keep_mercury))
                image = writer.write(lifted.elf)
            result = Cubin(image)
            if check and result != self._cubin and (errors := list(self._new_errors(result, body))):
                raise gathered(errors)
        for warning in (each for each in body.warnings if each.severity != "note"):
            Reporter().warn(fragments.source.text.located(warning))
        return result

    def _errors(self, cubin: Cubin) -> list[Finding]:
        return [each for each in in_cubin(cubin, (), Reporter(), [self.name]) if each.severity == "error"]

    def _new_errors(self, result: Cubin, body: Body) -> Iterator[Diagnostic]:
        errors = self._errors(result)
        known = {(each.check, each.offset) for each in (self._errors(self._cubin) if errors else ())}
        for each in errors:
            instr = body.instructions[min(each.offset // 16, len(body.instructions) - 1)]
            if instr.origin is None or (each.check, instr.origin) not in known:
                yield body.locator.diagnostic(instr, each.message, f"{each.hint} [{each.check}]")

    def __repr__(self) -> str:
        return f"<KernelEditor of {self.name}>"


def _register(given: Register | str) -> Register:
    if isinstance(given, Register) and given.base is not None and given.file in FIRST:
        return given
    if isinstance(given, str) and (match := re.fullmatch(r"(U?[RP])([0-9]{1,3})", given)):
        return Register(match[1], int(match[2]))
    raise Error(f"{given!r:.60} is not a register with a number", "give one such as R4, UR8 or P0")
