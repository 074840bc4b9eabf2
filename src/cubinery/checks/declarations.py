"""Checks of the code against what its cubin declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache

from cubinery.analysis.flow import Flow
from cubinery.analysis.register_limits import register_limits
from cubinery.arch.units import SPACES
from cubinery.binary.attributes import Id, name_of, records
from cubinery.binary.functions import ElfFunction
from cubinery.checks.faults import Violation, spelled
from cubinery.isa.effects import FILES, STATEMENT, Effects
from cubinery.isa.operands import Constant, operands_of, specials_of
from cubinery.isa.waits import rendezvous

_LISTED = {Id.EXIT_INSTR_OFFSETS: ("EXIT",), Id.INDIRECT_BRANCH_TARGETS: ("BRX", "BRXU", "JMX", "JMXU")}


def counts(flow: Flow, function: ElfFunction) -> Iterator[Violation]:
    declared, reported = function.registers, 0
    limits = register_limits(flow, declared, max)
    beyond = FILES["R"] & -1 << min(limits)
    for index, limit in [(at, limits[at]) for at, each in enumerate(flow.effects) if each.touched & beyond]:
        if (flow.effects[index].touched & FILES["R"]) >> limit and (
            registers := (flow.effects[index].touched & FILES["R"] & ~reported) >> limit << limit
        ):
            reported |= registers
            origin = "that the kernel declares" if limit == declared else "that USETMAXREG leaves"
            message = f"{{consumer}} uses {spelled(registers)}, beyond the {limit} registers {origin}"
            yield Violation("register-count", index, None, message, "raise that count")
    for index in flow.places_of(lambda each: each.barrier and function.is_kernel):
        number = rendezvous(flow.effects[index], flow.words[index]).number
        if number is not None and number >= function.barriers:
            message = f"{{consumer}} uses barrier {number}, and the kernel declares {function.barriers}"
            yield Violation("barrier-count", index, None, message, f"declare {number + 1}")


def offsets(flow: Flow, function: ElfFunction) -> Iterator[Violation]:
    count, exits = len(flow.words), set()
    for attribute in function.attributes:
        name, expected = name_of(attribute.id), _LISTED.get(Id(attribute.id)) if attribute.id in _LISTED else None
        for record in records(attribute) or ():
            for at in (record.instruction, *record.targets):
                offset = attribute.values[at]
                if not isinstance(offset, int):
                    continue
                if offset % 16 or offset // 16 >= count + (at in record.targets):
                    problem = "where there is no instruction"
                elif (
                    expected
                    and at == record.instruction
                    and flow.effects[offset // 16].operation.mnemonic not in expected
                ):
                    problem = f"which is no {expected[0]}"
                else:
                    exits |= {offset // 16} if attribute.id == Id.EXIT_INSTR_OFFSETS else set()
                    continue
                message = f"attribute {name} lists offset {offset:#x}, {problem}"
                yield Violation(
                    "stale-offset", min(offset // 16, count - 1), None, message, "give it a label in the source"
                )
    for index in flow.jumps if exits else ():
        if flow.effects[index].operation.mnemonic == "EXIT" and index not in exits:
            message = "attribute EXIT_INSTR_OFFSETS does not list {consumer}"
            yield Violation("stale-offset", index, None, message, "write auto for its values", "warning")


def _without_space_test(flow: Flow) -> set[int]:
    """The instructions that can run although no generic address has turned out to be in shared memory.

    For a generic atomic, ptxas adds a path with LDS and ATOMS behind such a test.
    """
    found: set[int] = set()
    waiting = [(0, 0)]  # each with the predicates that hold a test, and so are false
    while waiting:
        index, tests = waiting.pop()
        if index in found or index >= len(flow.words):
            continue
        effects = flow.effects[index]
        if effects.guard > 0 and effects.guard & tests:
            waiting.append((index + 1, tests))
            continue
        found.add(index)
        places = flow.after(index)
        if effects.guard < 0 and effects.reads == -effects.guard & tests and effects.operation.flow in ("jump", "exit"):
            places = tuple(place for place in places if place != index + 1)
        is_test = effects.operation.mnemonic == "QSPC" and "S" in effects.operation.modifiers
        waiting += [(place, tests | effects.writes if is_test else tests & ~effects.writes) for place in places]
    return found


def memory(flow: Flow, function: ElfFunction, banks: Mapping[int, int] | None) -> Iterator[Violation]:
    """`banks` has the size of each constant bank; None in relocatable code, where the linker sets them."""
    if banks is None or not function.is_kernel:
        return
    accesses = flow.places_of(lambda each: each.unit.pipe == "memory" and SPACES["shared"] in (each.loads, each.stores))
    shared = [at for at in accesses if flow.effects[at].runs]
    is_declared = bool(function.section(".nv.shared."))
    is_in_cluster = any(each.id == Id.CTA_PER_CLUSTER for each in function.attributes)
    if shared and (is_in_cluster or not is_declared) and any(each.mnemonic == "QSPC" for each in flow.operations):
        shared = sorted(_without_space_test(flow).intersection(shared))
    if shared and not is_declared:
        message = "{consumer} uses shared memory, and the kernel declares none"
        yield Violation("undeclared-shared", shared[0], None, message, "add .shared, with a size or as dynamic")
    if shared and is_in_cluster and not any("SR_CgaCtaId" in specials_of(each.layout) for each in flow.effects):
        message = "{consumer} is in a cluster, and the kernel never reads SR_CgaCtaId"
        yield Violation(
            "cluster-shared", shared[0], None, message, "ptxas adds SR_CgaCtaId << 24 to each shared address"
        )
    reported, seen = set(), set()
    for index, effects in [(at, each) for at, each in enumerate(flow.effects) if each.has_constant]:
        if effects in seen:
            continue
        seen.add(effects)
        for bank, offset, is_wide in _constants(effects, flow.words[index] & STATEMENT):
            if offset % 8 and is_wide:
                message = f"{{consumer}} reads 64 bits from {offset:#x}, which is no multiple of 8"
                yield Violation("misaligned-constant", index, None, message, "align it, or load each word alone")
            if bank in (0, 2, 3, 4) and offset >= banks.get(bank, 0) and bank not in reported:
                reported.add(bank)
                message = f"{{consumer}} reads beyond the {banks.get(bank, 0):#x} bytes of constant bank {bank}"
                hint = "declare it with .param" if bank == 0 else "declare it with .constant or .global"
                yield Violation("undeclared-constant", index, None, message, hint)


@lru_cache(1 << 14)
def _constants(effects: Effects, word: int) -> list[tuple[int, int, bool]]:
    """The bank and the offset of each, and whether it has 64 bits."""
    modifiers, found = effects.operation.modifiers, []
    for position, operand in enumerate(operands_of(effects.layout, word)):
        if isinstance(operand, Constant) and isinstance(operand.bank, int):
            is_wide = (
                ("WIDE" in modifiers and position > 2) or "64" in modifiers or effects.operation.unit.name == "double"
            )
            found.append((operand.bank, 0 if operand.index else operand.offset, is_wide))
    return found
