"""Check a source, a cubin or a library, and say where each finding is."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cubinery.analysis.flow import Flow
from cubinery.analysis.function_flow import flow_of
from cubinery.binary.containers import Buffer
from cubinery.binary.functions import ElfFunction, functions_of, target_name
from cubinery.binary.model import FileType
from cubinery.binary.names import brief_symbol
from cubinery.checks.checker import faults_of
from cubinery.checks.faults import CHECKS, NOTES, Violation, text_of
from cubinery.diagnostics import Diagnostic, did_you_mean, printable
from cubinery.source.sharing import processes_for, shared_map
from cubinery.toolchain.choosing import Choice, among
from cubinery.toolchain.cubin import (
    Cubin,
    Reporter,
    about,
    bank_sizes,
    common_banks_of,
    elf_of,
    source_lines_of,
    target_of,
)
from cubinery.toolchain.inputs import is_source
from cubinery.toolchain.library import Entry, entries_in, found_of, located, map_file

if TYPE_CHECKING:
    from cubinery.source.parser import Block
    from cubinery.toolchain.assembler import Built

_BYTES_PER_PROCESS, _TYPICAL_MEMBER = 100_000, 100_000
_OF_ADDED_CODE = ("uninitialised", "needless-stall", "bank-conflict")  # the user could do nothing about these there
_ALLOW = re.compile(r"(?://|#).*?\ballow:\s*([-\w]+(?:\s*,\s*[-\w]+)*)")


@dataclass(frozen=True)
class Finding:
    """What a check found at an instruction. Offsets count bytes from the start of its function."""

    severity: str  # error, warning or note
    check: str
    message: str
    hint: str
    arch: str
    kernel: str
    offset: int
    producer: int | None  # the offset of the instruction that it depends on
    file: str = ""  # with `line`, its place in a source
    line: int = 0
    source: str = ""  # its CUDA or Triton line, such as `name.cu:12`

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}".lstrip(":") if self.line else f"{brief_symbol(self.kernel)}+{self.offset:#x}"
        place += f" ({self.source})" if self.source else ""
        return printable(f"{place}: {self.severity}: {self.message}: {self.hint} [{self.check}]")


def _faults(
    cubin: Cubin,
    notes: Collection[str],
    reporter: Reporter,
    describe: Callable[[Flow, int], str],
    processes: int,
    names: Collection[str] | None = None,
) -> Iterator[tuple[str, str, Violation, dict[int, str]]]:
    """Each with its target and its function; and its consumer and its producer described, by their indexes."""
    elf = elf_of(cubin)
    machine, arch, common = target_of(elf), target_name(elf), common_banks_of(elf)
    functions = [each for each in functions_of(elf) if names is None or each.name in names]

    def check(function: ElfFunction) -> list[tuple[Violation, dict[int, str]]]:
        flow, banks = flow_of(function, machine), common | bank_sizes(function.owned)
        return [
            (each, {at: describe(flow, at) for at in (each.consumer, each.producer) if at is not None})
            for each in faults_of(flow, function, banks if elf.type == FileType.EXEC else None, notes)
        ]

    for count, (function, found) in enumerate(zip(functions, shared_map(check, functions, processes), strict=True)):
        reporter.progress(count / len(functions))
        yield from ((arch, function.name, *each) for each in found)


def _mnemonic(flow: Flow, index: int) -> str:
    return flow.effects[index].operation.mnemonic


def _finding(fault: Violation, arch: str, kernel: str, consumer: str, producer: str) -> Finding:
    message = fault.message.replace("{consumer}", consumer).replace("{producer}", producer)
    offset = None if fault.producer is None else 16 * fault.producer
    return Finding(fault.severity, fault.check, message, fault.hint, arch, kernel, 16 * fault.consumer, offset)


def in_cubin(
    cubin: Cubin, notes: Collection[str], reporter: Reporter, names: Collection[str] | None = None, processes: int = 1
) -> Iterator[Finding]:
    for arch, kernel, fault, texts in _faults(cubin, notes, reporter, text_of, processes, names):
        producer = "" if fault.producer is None else f"`{texts[fault.producer]}` at {16 * fault.producer:#x}"
        finding = _finding(fault, arch, kernel, f"`{texts[fault.consumer]}`", producer)
        yield replace(finding, source=source_lines_of(cubin, reporter.warn).spelled(kernel, finding.offset))


def in_source(
    built: Built, notes: Collection[str], reporter: Reporter, may_fork: bool = False
) -> Iterator[tuple[Finding, Diagnostic]]:
    """Each finding that no comment allows, also as a diagnostic that shows its line."""
    source, blocks = built.source, built.blocks()

    def number_of(block: Block, index: int) -> int:
        return block.numbers[index] if index < len(block.numbers) else block.head.line.number

    def allowed(number: int) -> list[str]:
        match = _ALLOW.search(source.text.place(number).text) or _ALLOW.search(source.lines[number - 1])
        return re.findall(r"[-\w]+", match[1]) if match else []

    for number in (number for number, line in enumerate(source.lines, 1) if "allow:" in line):
        for name in set(allowed(number)) - CHECKS.keys():
            unknown = source.line(number).diagnostic(
                f"there is no check {name}", did_you_mean(name, CHECKS), severity="warning"
            )
            reporter.warn(source.text.located(unknown))
    processes = processes_for(len(bytes(built.cubin)), _BYTES_PER_PROCESS) if may_fork else 1
    for arch, kernel, fault, mnemonics in _faults(built.cubin, notes, reporter, _mnemonic, processes):
        block, names = blocks[kernel], list(mnemonics.values())
        numbers = [number_of(block, at) for at in mnemonics]
        is_ours = fault.check in _OF_ADDED_CODE and fault.consumer in block.added
        if not is_ours and not any(fault.check in allowed(number) for number in numbers):
            finding = _finding(
                fault, arch, kernel, f"this {names[0]}", f"the {names[-1]} on {source.text.describe(numbers[-1])}"
            )
            origin = source_lines_of(built.cubin, reporter.warn).spelled(kernel, finding.offset)
            message = f"{finding.message} ({origin})" if origin else finding.message
            shown = source.line(numbers[0]).diagnostic(
                message, f"{finding.hint} [{fault.check}]", severity=fault.severity
            )
            shown = source.text.located(shown)
            yield replace(finding, file=shown.file, line=shown.line, source=origin), shown


def report_findings(built: Built, reporter: Reporter) -> None:
    for _, shown in in_source(built, (), reporter, may_fork=True):
        reporter.warn(shown)


def in_binary(
    data: Buffer, choice: Choice, notes: Collection[str], reporter: Reporter, may_fork: bool = False
) -> Iterator[tuple[int, Finding]]:
    """The findings in every chosen cubin of a file, each with the number of its entry."""
    found = entries_in(data, "")
    chosen = choice.among(found)
    sizes = [found_of(each).payload.size if found_of(each).member_at is None else _TYPICAL_MEMBER for each in chosen]
    processes = processes_for(sum(sizes), _BYTES_PER_PROCESS) if may_fork else 1

    def of_entry(entry: Entry) -> tuple[list[Diagnostic], list[Finding]]:
        warnings, findings = list[Diagnostic](), list[Finding]()
        inner = Reporter(warnings.append, reporter.progress) if len(chosen) == 1 else Reporter(warnings.append)
        for match in among([entry], choice, Reporter(warnings.append), is_alone=len(found) == 1):
            with located(entry):
                findings += in_cubin(
                    match.cubin,
                    notes,
                    inner,
                    match.names if choice.kernel else None,
                    processes if len(chosen) == 1 else 1,
                )
        return warnings, findings

    results = shared_map(of_entry, chosen, processes)
    for count, (entry, (warnings, findings)) in enumerate(zip(chosen, results, strict=True), 1):
        reporter.progress(count / len(chosen))
        for each in warnings:
            reporter.warn(each)
        yield from ((entry.index, each) for each in findings)


def check(file: bytes | str | os.PathLike[str] | Cubin, arch: str | None = None) -> list[Finding]:
    """The findings in a `Cubin`, or in the bytes or the path of a cubin, a library or a source.

    A string with a line break or a `;` is the text of a source. `arch` is its target, or chooses among a library's.
    """
    from cubinery.toolchain.assembler import Options, from_argument

    reporter = Reporter()
    if isinstance(file, Cubin):
        return list(in_cubin(file, NOTES, reporter))
    source: bytes | str | Path
    if isinstance(file, str) and ("\n" in file or ";" in file):
        name, source = "", file
    else:
        name = os.fspath(file) if isinstance(file, str | os.PathLike) else ""
        with about(name):
            data = map_file(file) if isinstance(file, str | os.PathLike) else bytes(file)
            if not is_source(data):
                return [finding for _, finding in in_binary(data, Choice(arch), NOTES, reporter)]
        source = Path(name) if name else bytes(data)
    found = in_source(from_argument(source, Options(arch), reporter.warn), NOTES, reporter)
    return [replace(finding, file=finding.file or name) for finding, _ in found]
