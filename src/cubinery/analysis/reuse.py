"""The operand reuse cache, and the register banks behind it.

Registers lie in two banks, by the parity of their numbers. The cache has an entry for each operand slot and bank.
A reuse flag fills it, and the next read of that slot and bank uses it, if it is of the same register, and drops it.
"""

from __future__ import annotations

from collections.abc import Iterator

from cubinery.analysis.flow import Flow
from cubinery.arch.forms import CONTROL_LOW, REUSE_LOW, REUSE_MASK, STAY
from cubinery.isa.effects import Effects

BANKS = (int("01" * 128, 2), int("10" * 128, 2))  # the even registers, and the odd ones
_FLAGGED, _FOLLOWED = 1 << REUSE_LOW - CONTROL_LOW, 64
_CACHING_PIPES = ("alu", "fma", "half", "double", "tensor")


def uses_cache(effects: Effects) -> bool:
    return bool(effects.slots) and effects.operation.unit.pipe in _CACHING_PIPES


def banks_of(registers: int) -> int:
    """All the registers that share a bank with one of these."""
    return (BANKS[0] if registers & BANKS[0] else 0) | (BANKS[1] if registers & BANKS[1] else 0)


def cache_hits(flow: Flow) -> Iterator[tuple[int, int, int, int]]:
    """For each operand that comes from the cache: its instruction, its registers, the instruction with the flag,
    and the one that has overwritten it since, or -1. Nothing stays in the cache across a branch or a yield."""
    words, index = flow.words, -1
    for start in [at for at, word in enumerate(words) if word & REUSE_MASK]:
        if start <= index:
            continue
        cache: dict[int, list[list[int]]] = {}  # by slot: registers, who set it, who overwrote it
        for index in range(start, len(words)):
            word, effects = words[index], flow.effects[index]
            for flag, registers in effects.slots if uses_cache(effects) else ():
                if flag not in cache:
                    if word & flag:
                        cache[flag] = [[registers, index, -1]]
                    continue
                entries = cache.pop(flag)
                for held, setter, writer in entries:
                    if held & registers:
                        yield index, held & registers, setter, writer
                entries = [entry for entry in entries if not entry[0] & banks_of(registers)]
                if entries := entries + ([[registers, index, -1]] if word & flag else []):
                    cache[flag] = entries
            if not cache or not word & STAY or index + 1 in flow.blocks:
                break
            for entries in cache.values():
                for entry in entries:
                    if entry[0] & effects.writes:
                        entry[2] = index


def may_go_stale(flow: Flow) -> bool:
    """False if each flagged operand leaves the cache before anything writes it. It is far quicker than `cache_hits`."""
    words, effects = flow.words, flow.effects
    for start in [at for at, code in enumerate(flow.codes) if code >= _FLAGGED]:
        for slot in effects[start].slots:
            index, (flag, held) = start, slot
            while words[start] & flag and words[index] & STAY and index + 1 < len(words):
                if effects[index].writes & held or index > start + _FOLLOWED:
                    return True
                other = effects[index := index + 1]
                is_taken = slot in other.slots or any(it == flag and banks_of(used) & held for it, used in other.slots)
                if is_taken and uses_cache(other):
                    break
    return False


def bank_conflicts(flow: Flow) -> Iterator[tuple[int, int]]:
    """The instructions that read three registers from one bank, which takes an extra cycle, and those registers."""
    cached: dict[int, int] = {}
    for index, registers, _, _ in cache_hits(flow):
        cached[index] = cached.get(index, 0) | registers
    for index, effects in enumerate(flow.effects):
        if len(effects.slots) > 2 and effects.operation.unit.pipe in ("alu", "fma", "half"):
            read = effects.reads & ~cached.get(index, 0)
            for bank in BANKS:
                if (read & bank).bit_count() > 2:
                    yield index, read & bank
