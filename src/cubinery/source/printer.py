"""A cubin as source: its functions first, for people; then the rest of its ELF, so that no byte is lost."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, NamedTuple

from cubinery.arch.forms import CONTROL_MASK
from cubinery.arch.target import Target
from cubinery.binary import writer
from cubinery.binary.functions import ElfFunction, functions_of, target_name
from cubinery.binary.model import Elf
from cubinery.binary.reader import corrupt
from cubinery.binary.source_lines import SourceLines
from cubinery.diagnostics import Diagnostic
from cubinery.isa.codec import codec
from cubinery.isa.control import Control
from cubinery.isa.decoder import TARGET
from cubinery.isa.memo import Memo
from cubinery.isa.raw import RAW, raw_statement
from cubinery.source import FORMAT_VERSION, WORTH_STENCILS
from cubinery.source.annotating import Annotations, Annotator
from cubinery.source.elf_printer import ElfPrinter
from cubinery.source.sharing import shared_map
from cubinery.source.spelling import checksum

if TYPE_CHECKING:
    from cubinery.isa.stencils import StencilPrinter

_TARGET, _RAW, _BANK_ZERO_TEXT = TARGET.encode(), RAW.encode(), b"c[0x0]"
_BANK_ZERO = re.compile(rb" ?\[(0x[0-9a-f]+)\]")  # what follows that
_AHEAD = 4  # functions whose stencils are learnt while the other processes start
_CODE_WIDTH = 84  # where a comment on an instruction starts, if there is room


def _control_text(bits: int) -> str:
    """Empty for a control code that cannot be written."""
    control = Control.of(bits)
    return f"    {control} " if control.in_range else ""


def _put_labels(lines: dict[int, bytes], operands: dict[int, bytes]) -> None:
    for index, label in operands.items():
        line = lines[index]
        lines[index] = line.replace(_TARGET, label)
        if len(lines[index]) == len(line) and _RAW not in line:  # it takes the place of a last number, if there is one
            statement, brace, annotations = line[:-2].partition(b" {")
            start, _, last = statement.rpartition(b" ")
            start = start if last.startswith((b"0x", b"-0x")) else statement
            lines[index] = b"%b %b%b%b ;" % (start, label, brace, annotations)


class _Decoded(NamedTuple):
    lines: dict[int, bytes]  # those of some instructions, in order
    others: list[bytes]  # the text before, between and after them
    readers: list[int]  # those that may read a parameter
    raw: list[int]


class Printer:
    def __init__(self, elf: Elf, machine: Target, lines: SourceLines | None = None, with_calls: bool = False) -> None:
        self.elf, self._target, self._annotator = elf, machine, Annotator(elf, machine, lines, with_calls)
        decoder = codec(machine).decoder
        self._statements, self._controls = (
            Memo[int, str](lambda word: decoder.statement(word) or ""),
            Memo(_control_text),
        )
        self._constants = Memo[bytes, int](lambda text: int(match[1], 16) if (match := _BANK_ZERO.match(text)) else -1)
        self._parameters = Memo(_parameter_names)

    @cached_property
    def _stencils(self) -> StencilPrinter | None:
        if sum(len(each.data) for each in self.elf.sections if each.is_code) < 16 * WORTH_STENCILS:
            return None
        from cubinery.isa.stencils import StencilPrinter

        return StencilPrinter(self._target, _BANK_ZERO_TEXT.decode())

    def chunks(
        self, original: bytes, warn: Callable[[Diagnostic], None], progress: Callable[[float], None], processes: int
    ) -> Iterator[bytes]:
        """In UTF-8. This process decodes the instructions, so that it alone learns their stencils; others do the
        rest."""
        functions, labels = functions_of(self.elf), {}
        rest, sizes = (
            ElfPrinter(self.elf, self._annotator.names, functions),
            [len(it.code.data) for it in functions],
        )
        jobs: list[Callable[[], Any]] = [partial(self._checksum, original)]
        jobs += [*(partial(self._annotator.of, each) for each in functions), rest.without_labels]
        ahead = functions[:_AHEAD] if processes > 1 else []
        results = shared_map(lambda job: job(), jobs, processes, partial(self._learn, ahead))
        whole, total = next(results), sum(sizes) or 1
        yield f".cubinery {FORMAT_VERSION}\n.target {target_name(self.elf)}\n".encode()
        for function, done in zip(functions, accumulate(sizes), strict=True):
            labels[function] = (annotations := next(results)).labels
            yield self._text(function, annotations, warn)
            progress(done / total)
        for printed in results:  # the last, after which the other processes are waited for
            yield from rest.chunks(labels, whole, printed)

    def _checksum(self, original: bytes) -> int:
        if writer.write(self.elf) != original:
            raise corrupt("its parts overlap or contradict each other")
        return checksum(original)

    def _learn(self, functions: list[ElfFunction]) -> None:
        if self._stencils:
            for function in functions:
                self._stencils.learn(function.code.data)

    def _decoded(self, function: ElfFunction, wanted: Iterable[int]) -> _Decoded:
        code, raw = function.code.data, []
        if self._stencils:
            lines, others, special = self._stencils.lines(code, wanted)
        else:
            special = list(range(len(code) // 16))
            lines, others = dict.fromkeys(special, b""), [b"", *[b"\n"] * len(special)]
        for index in [index for index in special if not lines[index]]:
            word = int.from_bytes(code[16 * index : 16 * index + 16], "little")
            control, statement = self._controls[word & CONTROL_MASK], self._statements[word & ~CONTROL_MASK]
            if not control or not statement:
                control, statement = "    ", raw_statement(word)
                raw.append(index)
            lines[index] = f"{control}/*{16 * index:04x}*/ {statement} ;".encode()
        return _Decoded(lines, others, special, raw)

    def decode(self, function: ElfFunction) -> list[tuple[str, str]]:
        """The control code of each instruction, and its statement with labels in place of addresses."""
        lines = self._decoded(function, range(len(function.code.data) // 16)).lines
        _put_labels(lines, self._annotator.operands(function)[0])
        texts = map(bytes.decode, lines.values())
        return [(it.partition("/*")[0].strip(), it.partition("*/ ")[2][:-2]) for it in texts]

    def _text(self, function: ElfFunction, annotations: Annotations, warn: Callable[[Diagnostic], None]) -> bytes:
        heading, operands, notes, before, after, _ = annotations
        notes = {at: note for at, note in notes.items() if at < len(function.code.data) // 16}
        lines, others, readers, raw = self._decoded(function, chain(operands, notes, before, after))
        _put_labels(lines, operands)
        if raw:
            heading += f'\n    .pinned "at {16 * raw[0]:#x}, a raw word may hold an address"'
            what = f"{len(raw)} words are" if len(raw) > 1 else "1 word is"
            message = f"{function.name}: {what} unknown on {self._target.name}, the first at {16 * raw[0]:#x}"
            warn(Diagnostic(message, f"each is kept as {RAW}", "warning"))
        names, constants = self._parameters[function.parameter_base or 0, *function.parameters], self._constants
        notes = {
            at: note for at in readers if (note := names[constants[lines[at].partition(_BANK_ZERO_TEXT)[2]]])
        } | notes
        for index, note in notes.items():
            lines[index] = lines[index].ljust(_CODE_WIDTH) + note
        for index, text in before.items():
            lines[index] = text + lines[index]
        for index, text in after.items():
            lines[index] += text
        pieces = [b""] * (len(others) + len(lines))
        pieces[::2], pieces[1::2] = others, lines.values()
        return b"".join([f"\n{heading}\n\n".encode(), *pieces, b".end\n"])


def _parameter_names(key: tuple[Any, ...]) -> Memo[int, bytes]:
    """The note for each address, given where the parameters start and their records."""
    base, *parameters = key

    def name(address: int) -> bytes:
        for position, (offset, size, _) in enumerate(parameters):
            if 0 <= (inside := address - base - offset) < size:
                return b" // param%d" % position + (b"+%#x" % inside if inside else b"")
        return b""

    return Memo(name)
