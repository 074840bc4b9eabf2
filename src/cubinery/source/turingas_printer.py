"""One kernel in turingas's format."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from cubinery.analysis.labels import END, START
from cubinery.arch.target import Target
from cubinery.binary.attributes import Id
from cubinery.binary.functions import ElfFunction, target_name
from cubinery.binary.model import Elf
from cubinery.binary.moves import references
from cubinery.diagnostics import Diagnostic, printable
from cubinery.isa.control import NO_SCOREBOARD, Control
from cubinery.isa.raw import RAW
from cubinery.source.printer import Printer

_LABEL = re.compile(r"\.[LI]_([0-9a-f]+)(?:\+(0x\w+))?|\.start|\.end")
_PARAMETER = re.compile(r"c\[0x0\] ?\[(0x[0-9a-f]+)\]")
_LAUNCH = {Id.MAX_THREADS: ".launch_bounds", Id.REQNTID: ".block", Id.CTA_PER_CLUSTER: ".cluster"}


def _five_fields(code: Control) -> str:
    read, write = ("-" if board == NO_SCOREBOARD else board for board in (code.read, code.write))
    waits = f"{code.wait_mask:02}" if code.wait_mask else "--"
    return f"{waits}:{read}:{write}:{'Y' if code.yields else '-'}:{code.stall:x}"


def _header(elf: Elf, function: ElfFunction, machine: Target, sets_own_limit: bool) -> Iterator[str]:
    yield f"# target: {target_name(elf)}\n# kernel: {printable(function.name)}\n\n<params>"
    end = 0
    for position, (offset, size, _) in enumerate(function.parameters):
        yield f"param{position}, {size}" + (f", at={offset}" if offset != end else "")
        end = offset + size
    yield "</params>"
    if size := max(function.shared_bytes - machine.reserved_shared_bytes, 0):
        yield f"<smem>{size}</smem>"
    elif function.section(".nv.shared."):
        yield ".shared memory, dynamic"
    if sets_own_limit:
        yield f".registers {function.registers}"
    if stack := function.value(Id.MIN_STACK_SIZE):
        yield f".stack {stack + -stack % 8}" if stack < 1 << 19 else "# its stack has no bound"
    for attribute in (each for each in function.attributes if each.id in _LAUNCH):
        sides = [side for side in attribute.values if isinstance(side, int)]
        total = [sides[0] * sides[1] * sides[2]] if attribute.id == Id.MAX_THREADS and len(sides) == 3 else sides
        yield f"{_LAUNCH[Id(attribute.id)]} {', '.join(map(str, total))}"
    yield ""


def print_kernel(elf: Elf, function: ElfFunction, machine: Target, warn: Callable[[Diagnostic], None]) -> str:
    code, base, places = function.code.data, function.parameter_base or 0, set()
    statements = [statement for _, statement in Printer(elf, machine).decode(function)]

    def label(match: re.Match[str]) -> str:
        place = int(match[1], 16) + int(match[2] or "0", 16) if match[1] else {START: 0, END: len(code)}[match[0]]
        places.add(place)
        return f"L_{place:04x}"

    def parameter(match: re.Match[str]) -> str:
        for position, (offset, size, _) in enumerate(function.parameters):
            if 0 <= (inside := int(match[1], 16) - base - offset) < size and inside % 4 == 0:
                return f"param{position}" + (f"[{inside // 4}]" if size > 4 else "")
        return match[0]

    lines = []
    for index, statement in enumerate(statements):
        text = _PARAMETER.sub(parameter, _LABEL.sub(label, statement)).replace("{", "<").replace("}", ">")
        control = _five_fields(Control.of(int.from_bytes(code[16 * index : 16 * index + 16], "little")))
        lines.append(f"{text};" if text.startswith(RAW) else f"{control}    {re.sub(r'CS2R(?= )', 'CS2R.64', text)};")
    for place in sorted(places, reverse=True):
        lines.insert(place // 16, f"L_{place:04x}:")
    if any(references(elf, function.code)) or any(re.search(r"\bc\[0x[1-9a-f]", each) for each in statements):
        message = f"{function.name} uses constants or other functions, which this format leaves out"
        warn(Diagnostic(message, "to run it again, use `disasm` without --dialect", "warning"))
    return "\n".join([*_header(elf, function, machine, any("USETMAXREG" in each for each in statements)), *lines, ""])
