"""Split a source into its functions and its directives. Instructions that are exact are encoded on the way."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from cubinery.arch.forms import CONTROL_MASK, Field, code_of
from cubinery.arch.target import Target, target
from cubinery.diagnostics import Diagnostic, Error, Speller, did_you_mean, gathered
from cubinery.ir.instruction import LabelRef
from cubinery.isa import control
from cubinery.isa.raw import parse_raw
from cubinery.source import FORMAT_VERSION, WORTH_STENCILS
from cubinery.source.converging import Converging
from cubinery.source.directives import STRING, Directive, SourceLine, Token, parse_directive
from cubinery.source.includes import Includes
from cubinery.source.notations import ANNOTATIONS, UNANNOTATED, annotation_bits, control_bits
from cubinery.source.printed import printed_directives
from cubinery.source.sharing import shared_map
from cubinery.source.statements import CONTROLS, PLAIN, PRINTED_LABEL, Pending, Statements, check_label
from cubinery.source.text import Text
from cubinery.source.warps import DIRECTIVES, WarpDirectives

if TYPE_CHECKING:
    from cubinery.isa.stencils import PrintedRun
    from cubinery.source.regions import Regions

MOST_ERRORS = 1000
IN_FUNCTION = (".origin", ".registers", ".barriers", ".shared", ".param", ".attribute", ".pinned")
REGISTERS = (".reg", ".reg.64", ".reg.128", ".ureg", ".ureg.64", ".ureg.128", ".pred", ".upred")
LAUNCH = (".launch_bounds", ".block", ".cluster", ".stack")
OF_KERNEL = (*REGISTERS, *LAUNCH, ".param", ".shared", ".max_registers", ".yield", ".define", ".matrix")
OF_FILE = (".define", ".constant", ".global", ".data")
ANYWHERE = (".cubinery", ".target", ".include")
_SCHEDULE_OPTIONS = ("afresh", "quick")
_BRACKETS = (".schedule", ".endschedule", ".time", ".endtime", ".converge", ".endconverge", ".end")
ALL_DIRECTIVES = (*IN_FUNCTION, *OF_KERNEL, *OF_FILE, *ANYWHERE, *_BRACKETS, *DIRECTIVES)
UNNAMED = "kernel"  # the name of the kernel in a source that is only instructions
_LINE_BYTES = 64  # of an instruction, about
_PRINTED_START = re.compile(r"(?://[ -~]*\n|\n|\.cubinery \d+\n)*\.target \w+\n", re.ASCII)
_COMMENT = re.compile(rf"({STRING})|//.*|/\*.*?(?:\*/|$)|\(\*.*?\*\)|^\s*\.CUASM_OFFSET_LABEL\S*")
_DIVISION = re.compile(r"[\w)]//[\w(]")
_HALF_WORD = re.compile(r"/\*\s*0x([0-9a-fA-F]{16})\s*\*/")
_AS_PRINTED = re.compile(r"\.param\b.*\bsize\s*=.*|\.shared\s+\d\w*", re.IGNORECASE)
_LABEL = re.compile(r"\s*([A-Za-z_.$][\w.$]*)\s*:(?![-\w]+:[-\w]+:)", re.ASCII)
_LONGEST = 2000  # characters of an instruction, apart from its longest name, which may be a mangled one
_NAME = re.compile(r"[A-Za-z_.$][\w.$]*")
_UNUSUAL = re.compile(r"[\0-\x08]|\d\d@(?:lo|hi|fn)\(")
_INSTRUCTION = re.compile(rf"\s*+({control.PATTERN})?\s*+([^;]*+)(?:;\s*+(.*))?", re.ASCII)
_ORIGIN = re.compile(r"(?:(?!//)[^;])*?/\*\s*([0-9a-fA-F]{1,8})\s*\*/\s*[^\s;/]")


class Declaration(NamedTuple):
    """A directive whose arguments may be expressions."""

    name: str
    rest: str
    column: int  # of the rest
    line: SourceLine


@dataclass(slots=True)
class Written:
    """An instruction that can only be encoded once all names are known."""

    text: str
    column: int
    bits: int | None  # of its control code
    region: int  # the schedule block that it is in, from 1
    halves: tuple[int, ...] = ()  # of the word in a listing's comments


@dataclass(eq=False)
class Block:
    """A function, from `.kernel` or `.function` to `.end`."""

    head: Directive
    directives: list[Directive] = field(default_factory=list)
    code: bytearray = field(default_factory=bytearray)
    numbers: array[int] = field(default_factory=lambda: array("i"))  # the line of each word
    labels: dict[str, tuple[int, int]] = field(default_factory=dict)  # the next word's index, and the label's line
    references: list[tuple[int, LabelRef]] = field(default_factory=list)  # of the words that wait for a label
    written: dict[int, Written] = field(default_factory=dict)
    declarations: list[Declaration] = field(default_factory=list)
    added: set[int] = field(default_factory=set)  # the words that the assembler put there
    names: list[tuple[tuple[int, str, Field], ...]] = field(default_factory=list)  # of each word, as in `Instr`
    regions: Regions | None = None  # those that are timed
    converging: Converging = field(default_factory=Converging)
    warps: WarpDirectives = field(default_factory=WarpDirectives)
    is_implied: bool = False  # it has no .kernel line
    is_annotated: bool = False  # its control codes are written as nvdisasm 12.8 writes them

    @property
    def count(self) -> int:
        return len(self.code) // 16

    def add(self, word: int, number: int) -> None:
        self.code += word.to_bytes(16, "little")
        self.numbers.append(number)

    @property
    def is_new(self) -> bool:
        """Whether it is written from scratch, and is not part of a disassembled cubin."""
        return not any(directive.name == ".origin" for directive in self.directives)


class Problems:
    """Collects errors, so that all those of a file are reported at once: `with problems.at(line):`."""

    def __init__(self) -> None:
        self.found: list[Diagnostic] = []
        self._lines: list[SourceLine] = []

    def at(self, line: SourceLine) -> Problems:
        self._lines.append(line)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        line = self._lines.pop()
        if not isinstance(error, Error):
            return False
        self.found += line.locate(error).diagnostics
        if len(self.found) >= MOST_ERRORS:
            self.report()
        return True

    def report(self) -> None:
        if self.found:
            unplaced = {each.message for each in self.found if not each.line}  # `at` may have given it a line as well
            found = [each for each in dict.fromkeys(self.found) if not each.line or each.message not in unplaced]
            raise gathered(sorted(found, key=lambda each: (each.line, each.column)))


class Source:
    def __init__(self, text: Text, arch: str | None, progress: Callable[[float], None], processes: int = 1) -> None:
        self.text = text
        self.blocks: list[Block] = []
        self.directives: list[Directive] = []  # those outside any function
        self.declarations: list[Declaration] = []
        self.problems = Problems()
        self.speller = Speller()  # for labels
        self.warnings: list[Diagnostic] = []
        self.target: Target | None = target(arch) if arch else None
        self.arch = arch.strip().lower() if arch else ""  # with its variant
        self.target_line = SourceLine(0, "")
        self._includes = Includes(text)
        self._schedule: SourceLine | None = None  # the start of the schedule block that is open
        self._regions = 0
        self.schedules: dict[int, list[str]] = {}  # the options of each
        self._is_careful = False  # whether the lines of this function may have names, or be in a schedule block
        self._progress = progress
        self._statements: Statements | None = None
        self._block: Block | None = None
        self._comment_start: SourceLine | None = None  # of a /* comment that is still open
        self._of_elf: dict[int, tuple[Directive, int]] = {}
        self._read(processes)

    @property
    def lines(self) -> list[str]:
        return self.text.lines

    def line(self, number: int) -> SourceLine:
        return SourceLine(number, self.lines[number - 1])

    def order(self, number: int) -> tuple[int, ...]:
        """Sorts lines as they are read: an included one takes the place of its .include."""
        return (*self.order(self._includes.hosts[number]), number) if number in self._includes.hosts else (number,)

    def origin(self, number: int) -> int | None:
        """Where the instruction on a line was, by its /*offset*/ comment."""
        text = self.lines[number - 1]
        match = _ORIGIN.match(text, PLAIN - 2 if CONTROLS[text[:PLAIN]] >= 0 else 0)
        return int(match[1], 16) if match else None

    @property
    def statements(self) -> Statements:
        if self._statements is None:
            if self.target is None:
                self.problems.found.append(
                    Diagnostic("the source names no target", "start it with .target sm_80, or give --arch")
                )
                self.problems.report()
            assert self.target
            self._statements = Statements(self.target)
        return self._statements

    def _read(self, processes: int) -> None:
        self._read_all(processes)
        if self._comment_start:
            self.problems.found.append(self._comment_start.diagnostic("this /* comment never ends", "close it with */"))
        elif self._block and not self._block.is_implied:
            self.problems.found.append(
                self._block.head.line.diagnostic("this function has no .end", "is the file cut short?")
            )
        self._close()
        if self._includes.has_overflowed:
            self.problems.report()

    def fragment(self, head: Directive, first: int) -> Block:
        """Read the lines that have been added to the text from number `first` on, as a part of some function."""
        self._block = block = Block(head)
        self._is_careful = True
        self._read_lines(enumerate(self.lines[first - 1 :], first))
        if self._comment_start:
            self.problems.found.append(self._comment_start.diagnostic("this /* comment never ends", "close it with */"))
        if self._block is not block:
            self.problems.found.append(self.line(first).diagnostic("this text ends its function", "leave that out"))
        self._close()
        self._comment_start = None
        return block

    def _read_lines(self, numbered: Iterator[tuple[int, str]]) -> None:
        for number, text in numbered:
            self._read_line(SourceLine(number, text))

    def _read_all(self, processes: int) -> None:
        """A long disassembly is encoded many lines at a time, and its first lines say for what."""
        whole, at = self.text.unsplit, 1
        if len(whole) >= _LINE_BYTES * WORTH_STENCILS and (start := _PRINTED_START.match(whole)):
            self._read_lines(enumerate(first := start[0].splitlines(), 1))
            at = len(first) + 1
            for run in self._runs(whole, start.end(), at, processes) if self.target else ():
                self._read_others(range(at, run.start))
                self._take(run)
                self._progress((at := run.stop) / len(self.lines))
        self._read_others(range(at, len(self.lines) - len(self._includes.hosts) + 1))

    def _runs(self, whole: str, start: int, number: int, processes: int) -> Iterator[PrintedRun]:
        from cubinery.isa.stencils import batches_of

        stencils = self.statements.stencils()

        def runs_of(batch: tuple[int, int, int]) -> list[PrintedRun]:
            return list(stencils.runs(whole[batch[0] : batch[1]], batch[2]))

        def read_ahead() -> None:
            self._of_elf = printed_directives(self.lines)

        return chain.from_iterable(shared_map(runs_of, batches_of(whole, start, number), processes, read_ahead))

    def _take(self, run: PrintedRun) -> None:
        block = self._block
        count = block.count if block else 0
        labels = {name: (count + index, number) for name, index, number in run.labels}
        is_plain = not self._comment_start and not self._is_careful and len(labels) == len(run.labels)
        if not block or not is_plain or block.written or not block.labels.keys().isdisjoint(labels):
            self._read_others(range(run.start, run.stop))
            return
        block.code += run.code
        block.numbers.frombytes(run.numbers)
        block.labels |= labels
        block.references += [(count + index, LabelRef(label, 0, field)) for index, label, field in run.branches]

    def _read_others(self, numbers: range) -> None:
        at = numbers.start
        while at < numbers.stop:
            if at in self._of_elf and not self._block and not self._comment_start:
                directive, at = self._of_elf.pop(at)
                self.directives.append(directive)
            else:
                self._read_other(at)
                at += 1

    def _read_other(self, number: int) -> None:
        block, text = self._block, self.lines[number - 1]
        if block and self.target and not self._comment_start and not self._is_careful:
            bits = CONTROLS[text[:PLAIN]]
            if bits >= 0 and (found := self.statements.encoded[text[PLAIN:].partition("*/")[2]]) is not None:
                if isinstance(found, Pending):
                    block.references.append((block.count, found.reference))
                block.add(bits | (found.word if isinstance(found, Pending) else found), number)
                return
            if bits == PRINTED_LABEL and text[:-1] not in block.labels:
                block.labels[text[:-1]] = block.count, number
                return
        self._read_line(SourceLine(number, text))

    def _blanked(self, line: SourceLine) -> str:
        """The line with spaces in place of its comments."""
        code = line.text.replace("\xa0", " ").replace("\ufeff", " ")
        if self._comment_start:
            inside, end, code = code.partition("*/")
            code = " " * len(inside + end) + code
            self._comment_start = None if end else self._comment_start

        def blank(match: re.Match[str]) -> str:
            if match[0].startswith("/*") and not match[0][2:].endswith("*/"):
                self._comment_start = line
            return match[1] or " " * len(match[0])

        return _COMMENT.sub(blank, code) if "/" in code or "(*" in code or "#" in code else code

    def _read_line(self, line: SourceLine) -> None:
        code = self._blanked(line).rstrip()
        if code and _DIVISION.match(line.text, len(code) - 1):
            hint = "divide with div(a, b), or put a space before the comment"
            self.warnings.append(line.diagnostic("this // starts a comment", hint, len(code) + 1, "warning"))
        if code:
            with self.problems.at(line):
                self._read_code(code, line)
        written = self._block.written.get(self._block.count - 1) if self._block and "/*" in line.text else None
        if self._block and written and line.number - self._block.numbers[-1] <= 1:
            written.halves += tuple(int(half, 16) for half in _HALF_WORD.findall(line.text))

    def _read_code(self, code: str, line: SourceLine) -> None:
        while ":" in code and (label := _LABEL.match(code)):
            self._define(label[1], line)
            code = " " * label.end() + code[label.end() :]
        start = code.lstrip()
        if not start.startswith(".") or start[:4].lower() == ".raw":
            if start:
                self._instruction(code, line)
            return
        code = code.removesuffix(";").rstrip()
        name = start.split(None, 1)[0].lower().removesuffix(";")
        rest = code.lstrip()[len(name) :].lstrip()
        if name in DIRECTIVES:
            block, self._is_careful = self._function(f"{name} is outside any kernel", line), True
            self._expand(block.warps.read(name, rest, line, self.statements.target), line)
            return
        if name not in (*OF_KERNEL, *OF_FILE) or _AS_PRINTED.fullmatch(code.lstrip()):
            self._directive(parse_directive(code, line))
            return
        declaration = Declaration(name, rest, len(code) - len(rest) + 1, line)
        if name in OF_FILE and (name not in OF_KERNEL or not self._block or self._block.is_implied):
            self.declarations.append(declaration)
        else:
            self._function(f"{name} is outside any kernel", line).declarations.append(declaration)
            self._is_careful |= name in REGISTERS

    def _function(self, otherwise: str, line: SourceLine) -> Block:
        """The one that is open. A source that has no .kernel is one kernel."""
        if not self._block and (self.blocks or self.directives):
            raise Error(otherwise, "put it between .kernel and .end")
        if not self._block:
            self._block = Block(Directive(".kernel", [Token(UNNAMED, line, 0)], {}, line), is_implied=True)
            self.blocks.append(self._block)
        return self._block

    def _define(self, name: str, line: SourceLine) -> None:
        labels = (block := self._function(f"label {name} is outside any function", line)).labels
        check_label(name)
        if name in labels:
            raise Error(f"label {name} is already on {self.text.describe(labels[name][1])}", "give one another name")
        labels[name] = block.count, line.number

    def _close(self) -> None:
        if self._schedule:
            self.problems.found.append(self._schedule.diagnostic("this .schedule has no .endschedule", "add one"))
        for _, line in self._block.regions.open if self._block and self._block.regions else ():
            self.problems.found.append(line.diagnostic("this .time has no .endtime", "add one"))
        for line in self._block.converging.open if self._block else ():
            self.problems.found.append(line.diagnostic("this .converge has no .endconverge", "add one"))
        for _, line in self._block.warps.open if self._block else ():
            self.problems.found.append(line.diagnostic("this .role has no .endrole", "add one"))
        self._block = self._schedule = None
        self._is_careful = False

    def _directive(self, directive: Directive) -> None:
        name, block = directive.name, self._block
        if name in (".kernel", ".function"):
            self._close()
            self._block = Block(directive)
            self.blocks.append(self._block)
            if block and block.is_implied:
                self.blocks.remove(block)
                raise block.head.line.error("this line is outside any function", "put it between .kernel and .end")
            if block:
                raise block.head.line.error(
                    "this function has no .end", f"put one before {self.text.describe(directive.line.number)}"
                )
        elif name == ".end":
            self._close()
            if not block:
                raise Error(".end ends no function", "remove it")
            directive.expect(0)
        elif name in (".schedule", ".endschedule"):
            self._function(f"{name} is outside any function", directive.line)
            if bool(self._schedule) == (name == ".schedule"):
                raise Error(
                    "schedule blocks do not nest" if self._schedule else ".endschedule ends no block", "remove it"
                )
            self._schedule, self._is_careful = None if self._schedule else directive.line, True
            self._regions += 1
            directive.expect(0, len(_SCHEDULE_OPTIONS) if self._schedule else 0)
            for each in (each for each in directive.arguments if each.text not in _SCHEDULE_OPTIONS):
                raise each.error(f".schedule has no option {each.text}", "use afresh or quick")
            self.schedules[self._regions] = [each.text for each in directive.arguments]
        elif name in (".time", ".endtime"):
            self._time(self._function(f"{name} is outside any kernel", directive.line), directive)
        elif name in (".converge", ".endconverge"):
            block = self._function(f"{name} is outside any kernel", directive.line)
            self._expand(block.converging.read(directive, self.statements.target), directive.line)
            directive.expect(0)
        elif name == ".include":
            with self._includes.opened(directive) as numbered:
                self._read_lines(numbered)
        elif name == ".cubinery":
            directive.expect(1)
            if (version := directive.arguments[0].number()) != FORMAT_VERSION:
                hint = f"this cubinery reads format {FORMAT_VERSION}" + (
                    "; upgrade it" if version > FORMAT_VERSION else ""
                )
                self.problems.found = [directive.line.diagnostic(f"the source is in format {version}", hint)]
                self.problems.report()
        elif name == ".target":
            self._set_target(directive)
        elif block and name not in IN_FUNCTION:
            raise Error(f"a function cannot hold {name}", did_you_mean(name, ALL_DIRECTIVES, "is its .end missing?"))
        elif block or (name in IN_FUNCTION and name != ".attribute" and not self.blocks):
            self._function(f"{name} is outside any function", directive.line).directives.append(directive)
        else:
            self.directives.append(directive)

    def _time(self, block: Block, directive: Directive) -> None:
        from cubinery.source.regions import PARAMETER, Regions

        if block.head.name != ".kernel":
            raise Error("only a kernel can have timed regions", "time the call")
        if not block.regions:
            block.regions = Regions()
            block.declarations.append(Declaration(".param", f"{PARAMETER}, ptr", 1, directive.line))
        self._expand(block.regions.read(directive), directive.line)

    def _expand(self, texts: list[str], line: SourceLine) -> None:
        for text in texts:
            if text.endswith(":"):
                self._define(text[:-1], line)
            else:
                self._instruction(text, line)

    def _set_target(self, directive: Directive) -> None:
        directive.expect(1)
        token = directive.arguments[0]
        try:
            named = target(token.text)
        except Error as error:
            raise directive.line.locate(error, token.column) from None
        if self.target not in (None, named):
            assert self.target
            raise token.error(f"the source is for {named.name}, not {self.target.name}", "give one target")
        self.target, self.target_line = named, directive.line
        self.arch = max(self.arch, token.text.lower(), key=len)

    def _instruction(self, code: str, line: SourceLine) -> None:
        block, match = (
            self._function("this line is outside any function, and is no directive", line),
            _INSTRUCTION.fullmatch(code),
        )
        assert match
        block.add(0, line.number)
        if match[3]:
            raise line.error("unexpected text after the ;", "write one instruction a line", match.start(3) + 1)
        bits, text = None, match[2].rstrip()
        if match[1]:
            bits = 0
            with self.problems.at(line):
                bits = control_bits(match[1])
        try:
            _check_text(text)
            if not match[1] and (start := ANNOTATIONS.search(text)):
                block.is_annotated = True
                bits, text = (
                    annotation_bits(" " * start.start() + text[start.start() :]),
                    text[: start.start()].rstrip(),
                )
            elif not match[1] and block.is_annotated and self.origin(line.number) is not None:
                bits = UNANNOTATED.bits
            if text[:6].upper() == "UNDEF ":  # CuAssembler's name for a raw word
                word = parse_raw(f".raw {text[6:].strip()}") or 0
                block.code[-16:] = code_of([word if bits is None else word & ~CONTROL_MASK | bits])
            elif bits is None and (raw := parse_raw(text)) is not None:
                block.code[-16:] = code_of([raw])
            else:
                region = self._regions if self._schedule else 0
                block.written[block.count - 1] = Written(text, match.start(2) + 1, bits, region)
        except Error as error:
            raise line.locate(error, match.start(2) + 1) from None


def _check_text(text: str) -> None:
    if len(text) > _LONGEST and len(text) - max(map(len, _NAME.findall(text)), default=0) > _LONGEST:
        raise Error(f"this instruction is longer than the limit of {_LONGEST:,} characters", "shorten it, with .define")
    if match := _UNUSUAL.search(text):
        if "@" not in match[0]:
            raise Error(f"unexpected character {match[0]!a}", "remove it", column=match.start() + 1)
        hint = "assemble the whole listing, or name a .global; a disassembly has 0x0 here, and a .relocation"
        raise Error("this operand is a relocation, and its symbol is not known", hint, column=match.start() + 1)
