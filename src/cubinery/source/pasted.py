"""Code addresses that are written as numbers, as in a listing, in a kernel that is written from scratch.

An `/*offset*/` comment says which instruction a number means. Without those, only its position does, and an added
line shifts that. So each number is held against what ptxas always does: a call returns to the next instruction,
nothing runs on into a subroutine, a BSSY names the line after its BSYNC, and a function is padded to 128 bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from cubinery.analysis.flow import Flow
from cubinery.analysis.labels import START
from cubinery.arch.forms import union
from cubinery.diagnostics import Error, gathered
from cubinery.ir.body import Body
from cubinery.ir.instruction import Instr
from cubinery.isa import values
from cubinery.isa.effects import FILES

_REACH = 256  # how many instructions before its call a return address is looked for
_ALIGNMENT = 8  # of a function's size, in instructions
_USE_LABELS = "give each branch, call and return address a label, or start from `cubinery disasm`"


def _stale(body: Body, indexes: Iterable[int]) -> Error:
    message = "this {} relies on an address that is written as a number, and the code has moved"
    return gathered(
        body.locator.diagnostic(
            body.instructions[at], message.format(body.flow.effects[at].operation.mnemonic), _USE_LABELS
        )
        for at in indexes
    )


def _address(flow: Flow, index: int) -> int:
    """What an instruction's last operand points at."""
    layout = flow.effects[index].layout
    assert layout
    field = layout.form.fields[-1]
    return values.integer(field._replace(kind="relative"), field.extract(flow.words[index]), 16 * index)


def _is_indirect(flow: Flow, index: int) -> bool:
    """Whether it adds a register to its address."""
    effects = flow.effects[index]
    return effects.operation.flow in ("return", "call") and bool(effects.reads & (FILES["R"] | FILES["UR"]))


def _runs_on(flow: Flow, index: int) -> bool:
    return not flow.effects[index].operation.flow or flow.is_conditional(index)


def label_addresses(body: Body) -> dict[int, Instr]:
    """Give each branch to a number a label, so that code can be added. Returns the instructions by their offsets."""
    own = [instr for instr in body.instructions if not instr.is_added]
    marked = {instr.origin: instr for instr in reversed(own) if instr.origin is not None}
    origins, flow = marked or {16 * at: instr for at, instr in enumerate(own)}, body.flow
    places, numbered = {instr: at for at, instr in enumerate(body.instructions)}, dict[int, int]()
    for index, instr in enumerate(body.instructions):
        if instr.reference and not instr.reference.label:
            effects, address = flow.effects[index], _address(flow, index)
            label, shift = START, 0
            if address or not _is_indirect(flow, index):
                call = origins.get(address - 16) if "takes_address" in effects.operation.traits else None
                if call and flow.effects[places[call]].operation.flow == "call":
                    address, shift = address - 16, 16  # it returns to whatever is added after the call
                if address not in origins:
                    raise body.error(instr, f"no instruction here is at {address:#x}", "branch to a label")
                label, numbered[index] = f".at_{address:x}", places[origins[address]] + shift // 16
                body.add_label(origins[address], label)
            body.set_reference(instr, instr.reference._replace(label=label, shift=shift))
    if numbered and not marked:
        _check_positions(body, numbered)
    return origins


def _check_positions(body: Body, numbered: dict[int, int]) -> None:
    """`numbered` has where each number leads, if no line was added or removed."""
    instructions, flow = body.instructions, body.flow
    names = [each.operation.mnemonic for each in flow.effects]
    has_bsync, stale, doubts = "BSYNC" in names, list[int](), dict[int, str]()
    for index, place in numbered.items():
        holds = True
        if names[index] == "BSSY" and has_bsync and names[place - 1] != "BSYNC":
            holds, doubts[index] = names[place] == "BSYNC", "ptxas names the line after the BSYNC"
        elif names[index].endswith("LEPC"):
            holds = names[place - 1] == "CALL" or "CALL" not in names[index : index + _REACH]
        elif index in flow.calls:
            before = next((at for at in reversed(range(max(place - _REACH, 0), place)) if names[at] != "NOP"), None)
            holds = before is not None and (names[before] == "BPT" or not _runs_on(flow, before))
        if not holds:
            stale.append(index)
    if stale:
        raise _stale(body, stale)
    last = max(at for at, name in enumerate(names) if name != "NOP")
    is_closed = flow.after(last) == (last,) and last not in numbered
    is_padded = names[last] == "BRA" and len(flow.after(last)) == 1 and last + 1 < len(names)
    if (is_closed or is_padded) and sum(not instr.is_added for instr in instructions) % _ALIGNMENT:
        doubts[min(numbered)] = "by its padding, this listing has gained or lost lines"
    for index, reason in sorted(doubts.items())[:1]:
        message = f"the number in this {names[index]} may be stale, and so may others: {reason}"
        body.warnings.append(body.locator.diagnostic(instructions[index], message, _USE_LABELS, "warning"))


def _loaded_numbers(instructions: Sequence[Instr], flow: Flow) -> dict[int, int]:
    """By its place, the number that each move puts in a register."""
    return {
        index: field.extract(word)
        for index, (instr, word, effects) in enumerate(zip(instructions, flow.words, flow.effects, strict=True))
        if not instr.reference
        and effects.layout
        and "move" in effects.operation.traits
        and not effects.reads & FILES["R"]
        for field in effects.layout.form.fields
        if field.width >= 32
    }


def _stale_calls(instructions: Sequence[Instr], flow: Flow, numbers: dict[int, int]) -> Iterator[int]:
    """The calls whose return address is a number, and is not that of the next instruction."""
    links = union(flow.effects[at].reads & (FILES["R"] | FILES["UR"]) for at in flow.returns)
    start = 0
    for index, effects in enumerate(flow.effects):
        if effects.operation.flow == "call":
            before = range(max(start, index - _REACH), index)
            loaded = {at: numbers[at] for at in before if numbers.get(at, 0) > 0 and numbers[at] % 16 == 0}
            counters = [at for at in before if flow.effects[at].operation.mnemonic == "LEPC"]
            if counters and flow.relative_target(counters[-1]) is None:
                # Before sm_90, a return address is LEPC's result, plus one offset, less LEPC's own.
                offsets, distance = set(loaded.values()), 16 * (index + 1 - counters[-1])
                if len(offsets) > 1 and offsets.isdisjoint(each + distance for each in (0, *offsets)):
                    yield index
            elif "REL" in effects.operation.modifiers and 16 * index + 16 not in loaded.values():
                # ptxas also uses CALL as a plain jump, under a guard that the move does not have.
                # A subroutine may copy its return address to the register that RET reads.
                may_copy = (
                    links
                    and not effects.guard
                    and not counters
                    and not any(instructions[at].reference for at in before)
                )
                holders = FILES["R"] if may_copy else links
                for at in (at for at in loaded if flow.effects[at].guard == effects.guard):
                    if (
                        flow.effects[at].writes
                        & holders
                        & ~union(each.touched for each in flow.effects[at + 1 : index])
                    ):
                        yield index
        if effects.operation.flow:
            start = index + 1


def check_numbers_hold(body: Body, origins: dict[int, Instr]) -> None:
    """A return address, a function pointer or a jump table that is a number is right only while nothing has moved."""
    instructions, flow = body.instructions, body.flow
    places, numbers = {instr: 16 * at for at, instr in enumerate(instructions)}, _loaded_numbers(instructions, flow)
    origins = {old: instr for old, instr in origins.items() if instr in places}
    has_moved, loaded = any(places[instr] != old for old, instr in origins.items()), set(numbers.values())
    stale = set(_stale_calls(instructions, flow, numbers))
    for old, instr in origins.items():
        index = places[instr] // 16
        operation = flow.effects[index].operation
        if operation.flow == "table" and not instr.reference:
            is_stale = has_moved or (operation.mnemonic.startswith("BRX") and _counts_back_elsewhere(flow, index))
        elif operation.flow == "call":
            uses_pointer = "REL" in operation.modifiers and _is_indirect(flow, index) and instr.origin
            is_stale = bool(has_moved and uses_pointer) or (old + 16 in loaded and places[instr] != old)
        else:
            continue
        if is_stale:
            stale.add(index)
    if stale:
        raise _stale(body, sorted(stale))


def _counts_back_elsewhere(flow: Flow, index: int) -> bool:
    """ptxas's BRX adds its register to the function's start, which it gives as a negative distance."""
    return 0 != _address(flow, index) < 16 * index + 16
