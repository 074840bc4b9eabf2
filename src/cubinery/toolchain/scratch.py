"""Assemble kernels that are written from scratch: no cubin is around them, so the target's ABI supplies one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from cubinery.analysis.needs import needs_of
from cubinery.arch.forms import CONTROL_MASK, words_of
from cubinery.arch.target import Target
from cubinery.binary import fresh
from cubinery.binary.attributes import BYTE, FLAG, HALF, WORDS, Id, parameter_attribute
from cubinery.binary.fresh import NewKernel, NewRelocation
from cubinery.binary.model import OLDER_ABI, Attribute
from cubinery.diagnostics import Diagnostic, Error, did_you_mean
from cubinery.isa.codec import codec
from cubinery.isa.effects import STATEMENT, effects_table
from cubinery.isa.layout import Layout
from cubinery.isa.operands import specials_of
from cubinery.source.code import LinkedCode
from cubinery.source.declarations import SMALL_PARAMETERS, FileDeclarations, KernelDeclarations
from cubinery.source.directives import SourceLine, Token, parse_directive
from cubinery.source.elf_parser import parse_attribute
from cubinery.source.heading import Limits, declarations_of
from cubinery.source.parser import ANYWHERE, OF_FILE, Block, Source
from cubinery.source.spelling import RELOCATION_TYPES
from cubinery.toolchain.lowering import lower_block

_FEWEST_REGISTERS, _MOST_REGISTERS, _MOST_BARRIERS = 4, 255, 16
_WORKED_OUT = (
    Id.PARAM_CBANK,
    Id.CBANK_PARAM_SIZE,
    Id.KPARAM_INFO,
    Id.KPARAM_INFO_V2,
    Id.NUM_BARRIERS,
    Id.EXIT_INSTR_OFFSETS,
)
_RELOCATIONS: dict[tuple[str, tuple[tuple[int, int], ...]], str] = {  # by the part of the address, and where it goes
    ("lo", ((32, 32),)): "R_CUDA_ABS32_LO_32",
    ("hi", ((32, 32),)): "R_CUDA_ABS32_HI_32",
    ("call", ((34, 47),)): "R_CUDA_ABS47_34",
    ("call", ((16, 8), (34, 47))): "R_CUDA_ABS55_16_34",
}


def _listed(text: str) -> Attribute:
    """An attribute as a target's file spells it."""
    return parse_attribute(
        parse_directive(f".attribute {text}", SourceLine(0, "")), lambda token, bits: token.number(bits)
    )


def _layouts(words: Iterable[int], machine: Target) -> list[Layout]:
    return list(filter(None, map(codec(machine).decoder.layout, {word & ~CONTROL_MASK for word in words})))


def _called_for(rules: dict[str, list[str]] | None, words: Iterable[int], machine: Target) -> list[Attribute]:
    table = effects_table(machine).of
    names = {table[word].operation.name for word in {word & STATEMENT for word in words}} if rules else ()
    met = (texts for starts, texts in (rules or {}).items() if any(it.startswith((*starts.split(),)) for it in names))
    return list({each.id: each for texts in met for each in map(_listed, texts)}.values())


def _count(block: Block, name: str, needed: int, most: int, may_be_less: bool = False) -> int:
    """What the code needs, unless the source says more."""
    given = [directive for directive in block.directives if directive.name == name]
    for directive in given:
        directive.expect(1)
        token = directive.arguments[0]
        if directive is not given[0]:
            raise directive.line.error(f"{name} is given twice", "keep one")
        if not (needed if not may_be_less else 0) <= token.number() <= most:
            raise token.error(
                f"{token.text} is out of range: the code needs {needed}", f"use up to {most}, or leave it out"
            )
    return given[0].arguments[0].number() if given else needed


def _own_attributes(code: LinkedCode, declared: KernelDeclarations, barriers: int) -> Iterator[Attribute]:
    """The attributes that depend on the kernel."""
    machine, numbers = code.target, declared.numbers
    kind = Id.KPARAM_INFO if declared.parameter_bytes <= SMALL_PARAMETERS else Id.KPARAM_INFO_V2
    yield from (parameter_attribute(kind, *each) for each in reversed(list(enumerate(declared.parameters.values()))))
    yield from (Attribute(FLAG, key, [0]) for key in (Id.PARAM_CBANK, Id.CBANK_PARAM_SIZE))
    yield Attribute(HALF, Id.MAXREG_COUNT, [declared.register_limit])
    if barriers and machine.abi.version > OLDER_ABI:
        yield Attribute(BYTE, Id.NUM_BARRIERS, [barriers])
    if exits := code.offsets_of("EXIT"):
        yield Attribute(WORDS, Id.EXIT_INSTR_OFFSETS, list(exits))
    if ".launch_bounds" in numbers:
        yield Attribute(WORDS, Id.MAX_THREADS, [declared.number(".launch_bounds"), 1, 1])
    if ".cluster" in numbers:
        yield Attribute(FLAG, Id.EXPLICIT_CLUSTER, [0])
    for name, key in ((".block", Id.REQNTID), (".cluster", Id.CTA_PER_CLUSTER)):
        if name in numbers:
            yield Attribute(WORDS, key, [*(*numbers[name][0], 1, 1)[:3]])
    layouts = _layouts(code.words, machine)
    mnemonics, traits = {each.form.mnemonic for each in layouts}, needs_of(code.words, machine).traits
    if machine.abi.marks_block_z and any("SR_CTAID.Z" in specials_of(each) for each in layouts):
        yield Attribute(FLAG, Id.CTAIDZ_USED, [0])
    if "needs_call_stack" in traits:
        yield Attribute(WORDS, Id.CRS_STACK_SIZE, [0])
    if "sets_register_limit" in traits:
        yield Attribute(FLAG, Id.REG_RECONFIG, [0])
    if "SYNCS" in mnemonics:
        effects = (effects_table(machine).of[word & STATEMENT] for word in code.words)
        yield Attribute(HALF, Id.NUM_MBARRIERS, [sum(each.operation.name == "SYNCS.EXCH.64" for each in effects)])
    yield from _called_for(machine.abi.attributes_if, code.words, machine)
    if "PREEXIT" in mnemonics:
        yield Attribute(BYTE, Id.PREEXIT_USED, [1])


def _given_attributes(code: LinkedCode) -> Iterator[Attribute]:
    def value(token: Token, bits: int) -> int:
        return token.number(bits) if token.is_number else code.value(token)

    for directive in (each for each in code.block.directives if each.name == ".attribute"):
        with code.source.problems.at(directive.line):
            if parse_attribute(directive, lambda *_: 0).id not in _WORKED_OUT:
                yield parse_attribute(directive, value)


def _references(code: LinkedCode) -> Iterator[NewRelocation]:
    """The relocations for the operands that a listing gives by a symbol."""
    relocated, block = code.source.text.relocated, code.block
    for index, number in enumerate(block.numbers if relocated else ()):
        if number in relocated and index not in block.added:
            part, symbol, addend, label = relocated[number]
            layout = codec(code.target).decoder.layout(code.words[index])
            fields = layout.form.fields if layout else ()
            keys = [(part, each.runs) for each in fields if each.kind in ("signed", "unsigned")]
            with code.source.problems.at(code.source.line(number)):
                if not (kind := next(filter(None, map(_RELOCATIONS.get, keys)), None)):
                    raise Error("this instruction cannot take that relocation", "load the address with a MOV")
                yield NewRelocation(16 * index, RELOCATION_TYPES[kind], symbol, code.place(label) if label else addend)


def _in_order(machine: Target, *layers: Iterable[Attribute]) -> list[Attribute]:
    """The target's attributes, each replaced by those of a later layer with its id, and then the rest."""
    groups: dict[int, list[Attribute]] = {}
    for text in machine.abi.attributes:
        attribute = _listed(text)
        groups[attribute.id] = [attribute] if " " in text else []
    for layer in map(list, layers):
        groups |= {
            each.id: [other for other in layer if other.id == each.id]
            for each in {each.id: each for each in layer}.values()
        }
    return [attribute for group in groups.values() for attribute in group]


def _kernel(source: Source, block: Block, shared: FileDeclarations, reschedule: bool) -> NewKernel | None:
    block.head.expect(1)
    if block.head.name != ".kernel" or any(each.name == ".pinned" for each in block.directives):
        raise Error(
            "a function with no .origin must be a plain .kernel", "write a subroutine in the kernel, under a label"
        )
    errors, machine = len(source.problems.found), source.statements.target
    declared, base = declarations_of(source, block, shared.scope, Limits())
    lower_block(source, block, declared, Limits(), reschedule)
    code = LinkedCode(source, block, 0, machine)
    code.link()
    if len(source.problems.found) > errors:
        return None
    needs, limit = needs_of(code.words, machine), declared.register_limit
    needed = limit if block.warps.trades_registers else max(min(needs.registers, _MOST_REGISTERS), _FEWEST_REGISTERS)
    registers = _count(block, ".registers", needed, _MOST_REGISTERS, needs.sets_own_limit)
    if registers > limit:
        hint = (
            "use fewer, or loosen .max_registers, .launch_bounds or .block"
            if not needs.sets_own_limit
            else "say how many it starts with, with .registers"
        )
        raise Error(
            f"too many registers: the kernel needs {registers}, two spare ones included, and may have {limit}", hint
        )
    if needs.registers > _MOST_REGISTERS:
        hint = "ptxas leaves the last two registers alone"
        source.warnings.append(block.head.line.diagnostic("R253 or R254 is used", hint, severity="warning"))
    barriers = _count(block, ".barriers", needs.barriers, _MOST_BARRIERS, needs.barriers == _MOST_BARRIERS)
    return NewKernel(
        *(block.head.arguments[0].name(), code.data, registers, barriers, base, declared.parameter_bytes),
        *(declared.shared_bytes, declared.shared_alignment, declared.number(".stack")),
        _in_order(machine, _own_attributes(code, declared, barriers), _given_attributes(code)),
        list(_references(code)),
        source.text.externs.get(block.head.arguments[0].name(), []),
    )


def build_new(source: Source, shared: FileDeclarations, reschedule: bool) -> bytes:
    problems, kernels = source.problems, dict[str, NewKernel]()
    for directive in source.directives:
        hint = did_you_mean(directive.name, (".kernel", *OF_FILE, *ANYWHERE), "it may belong inside a kernel")
        problems.found.append(directive.line.diagnostic(f"unknown directive {directive.name}", hint))
    if not source.blocks and not problems.found:
        problems.found.append(Diagnostic("the source has no kernel", "write one between .kernel NAME and .end"))
    taken, data = {each.name for each in (*shared.constants, *shared.globals)}, source.text.data
    data = [each for each in data if each.size]
    if (data and taken) or len({each.name for each in data}) < len(data):
        message = "the listing's data is given twice, or beside a .constant or a .global"
        problems.found.append(Diagnostic(message, "keep each variable in the listing's one section for it"))
    for block in source.blocks:
        with problems.at(block.head.line):
            kernel = _kernel(source, block, shared, reschedule)
            if kernel and (kernel.name in ("", *taken) or kernels.setdefault(kernel.name, kernel) is not kernel):
                raise block.head.arguments[0].error("this name is empty or taken", "choose another")
    problems.report()
    abi, variant = source.statements.target.abi, "a:" if source.arch.endswith("a") else "-:"
    compat = [
        _listed(text.removeprefix(variant)) for text in abi.compat or () if text.startswith(variant) or ":" not in text
    ]
    words = (word for block in source.blocks for word in words_of(block.code))
    raised = {each.id: each for each in _called_for(abi.compat_if, words, source.statements.target)}
    compat = [raised.get(each.id, each) for each in compat]
    return fresh.build(source.arch, abi, list(kernels.values()), shared.constants, shared.globals, data, compat)
