"""Read all that one function declares, whether as a person writes it or as `disasm` prints it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cubinery.binary.attributes import ParameterRecord
from cubinery.binary.layout import align_up
from cubinery.diagnostics import Error
from cubinery.source.declarations import KernelDeclarations
from cubinery.source.directives import Directive, Token
from cubinery.source.parser import LAUNCH, Block, Declaration, Source
from cubinery.source.regions import PARAMETER
from cubinery.source.scope import Scope


class Limits(NamedTuple):
    """What the cubin around a disassembled function says."""

    parameter_base: int | None = None
    registers: int = 255
    threads: int | None = None
    is_unedited: Callable[[bytes], bool] = lambda code: False


def declarations_of(source: Source, block: Block, outer: Scope, limits: Limits) -> tuple[KernelDeclarations, int]:
    """What a function declares, and where its parameters start."""
    machine, problems, is_new = source.statements.target, source.problems, block.is_new
    declared = KernelDeclarations(outer, machine, source.text.describe)
    printed = [each for each in block.directives if each.name == ".param" or (each.name == ".shared" and is_new)]
    matrices = [each for each in block.declarations if each.name == ".matrix"]
    everything: list[Declaration | Directive] = [*(it for it in block.declarations if it.name != ".matrix"), *printed]
    for each in sorted(everything, key=lambda each: source.order(each.line.number)):
        with problems.at(each.line):
            if isinstance(each, Directive):
                _read_printed(each, declared, is_new)
            elif not is_new and each.name in (*LAUNCH, ".shared"):
                raise Error(
                    f"a disassembled function cannot have this {each.name}", "edit its attributes and its counts"
                )
            else:
                declared.read(each)
                if each.name == ".param" and not is_new:
                    block.directives.append(_as_printed(each, *next(reversed(declared.parameters.items()))))
    base = declared.finish(limits.parameter_base)
    for each in matrices:  # only now has dynamic shared memory its address
        with problems.at(each.line):
            declared.read(each)
    if block.regions and [*declared.parameters][-1:] != [PARAMETER] and not problems.found:
        problems.found.append(block.head.line.diagnostic("a .param follows a .time", "declare the parameters first"))
    block.directives.sort(key=lambda each: source.order(each.line.number))
    source.warnings += [line.diagnostic(message, hint, severity="warning") for line, message, hint in declared.advice]
    for name, (_, number) in block.labels.items():
        if name in declared.scope.names:
            problems.found.append(
                source.line(number).diagnostic(f"{name} is already declared", "give the label another name")
            )
    return declared, base


def _read_printed(directive: Directive, declared: KernelDeclarations, is_new: bool) -> None:
    if directive.name == ".shared":
        size, reserved = directive.arguments[0].number(32), declared.target.reserved_shared_bytes
        if 0 < size < reserved:
            raise Error(
                f"on {declared.target.name}, this size includes {reserved} reserved bytes",
                "or declare it with a name and a type",
            )
        declared.set_shared_bytes(max(size, declared.shared_bytes), directive.line)
        return
    directive.expect(1, options=("offset", "align", "flags"), required=["size"])
    name, size = directive.arguments[0].name(), directive.number("size", 15)
    offset = directive.number(
        "offset", 16, align_up(declared.parameter_bytes, directive.number("align", 15) or min(size & -size, 8))
    )
    if is_new:
        declared.scope.check_new(name)
        if offset < declared.parameter_bytes or not size:
            raise Error(f"{name} is empty, or overlaps an earlier parameter", "leave out offset= to have it placed")
    declared.add_parameter(name, ParameterRecord(offset, size, directive.number("flags", 18)))


def _as_printed(declaration: Declaration, name: str, parameter: ParameterRecord) -> Directive:
    def token(value: object) -> Token:
        return Token(str(value), declaration.line, declaration.column)

    return Directive(
        ".param", [token(name)], {key: token(value) for key, value in parameter._asdict().items()}, declaration.line
    )
