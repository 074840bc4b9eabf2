"""One function's code, once every line is read: its labels, its padding, and whether and how it has moved."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cached_property

from cubinery.analysis.labels import END, START
from cubinery.arch.forms import OPCODE_MASK, code_of, opcode_bits, words_of
from cubinery.arch.target import Target
from cubinery.binary.moves import Move
from cubinery.diagnostics import Error
from cubinery.source.directives import Token
from cubinery.source.parser import Block, Source
from cubinery.source.statements import LABEL, shift_of

_EXPRESSION = re.compile(LABEL, re.ASCII)
_PRINTED = re.compile(r"\.([LI])_([0-9a-f]{4,8})")


class LinkedCode:
    def __init__(self, source: Source, block: Block, old_size: int, machine: Target) -> None:
        self.source, self.block, self.old_size, self.target = source, block, old_size, machine
        self._written = block.count
        if 16 * self._written != self.old_size:
            from cubinery.ir.body import pad

            self._written = pad(words := words_of(block.code), machine)
            block.code = bytearray(code_of(words))
        count = block.count
        self._places = {name: 16 * (index if index < count else count) for name, (index, _) in block.labels.items()}
        self._places |= {START: 0, END: 16 * count}
        self._deleted: set[str] = set()
        self._follow_instructions()

    @cached_property
    def origins(self) -> list[int | None]:
        marks = map(self.source.origin, self.block.numbers[: self._written])
        found = [old if old is not None and old % 16 == 0 and old < self.old_size else None for old in marks]
        for index in self.block.added & set(range(len(found))) if self.block.added else ():
            found[index] = None
        return found + [None] * (self.block.count - len(found))

    def _follow_instructions(self) -> None:
        """An `.I_` label belongs to the instruction with its offset, wherever that is now."""
        homes: defaultdict[int | None, list[int]] = defaultdict(list)
        for name, (index, number) in self.block.labels.items():
            if not name.startswith(".I_") or not (match := _PRINTED.fullmatch(name)):
                continue
            old = int(match[2], 16)
            if (
                index < self._written
                and index not in self.block.added
                and self.source.origin(self.block.numbers[index]) == old
            ):
                continue
            if not homes:
                for at, each in enumerate(self.origins):
                    homes[each].append(at)
            if len(homes[old]) > 1:
                self.source.problems.found.append(
                    self.source.line(number).diagnostic(
                        f"several instructions are marked /*{old:04x}*/",
                        f"put {name} right above the one that it means",
                    )
                )
            elif homes[old]:
                self._places[name] = 16 * homes[old][0]
            elif index >= self._written or self.origins[index] is not None:
                self._deleted.add(name)

    def is_deleted(self, token: Token) -> bool:
        """Whether a label belongs to an instruction that is no longer there."""
        name = token.text.partition("+")[0].rstrip()
        if name in self._deleted or name in self._places:
            return name in self._deleted
        match = _PRINTED.fullmatch(name)
        if not match or match[1] != "I":
            return False
        old = int(match[2], 16)
        if self.origins.count(old) == 1:  # only the label went
            self._places[name] = 16 * self.origins.index(old)
        return old not in self.origins and any(self.origins) and self.has_moved

    def place(self, name: str) -> int:
        if name in self._deleted:
            raise Error(f"{name} belongs to an instruction that was deleted", "delete this too, or use another label")
        if name not in self._places:
            raise Error(
                f"undefined label {name}", self.source.speller.hint(name, self._places, f"define it with {name}:")
            )
        return self._places[name]

    def value(self, token: Token, bits: int = 32, signed: bool = False) -> int:
        """A number, or a label with an optional `+0x10`."""
        if token.text in self._places and token.text not in self._deleted:
            return self._places[token.text]
        match = _EXPRESSION.fullmatch(token.text)
        if not match:
            return token.number(bits, signed)
        try:
            return self.place(match[1]) + shift_of(match[2], match[3])
        except Error as error:
            raise token.line.locate(error, token.column) from None

    def link(self) -> None:
        """Give each waiting statement the address of its label."""
        code = self.block.code
        for index, reference in self.block.references:
            try:
                bits = reference.bits(self.place(reference.label) if reference.label else 0, at := 16 * index)
                code[at : at + 16] = (int.from_bytes(code[at : at + 16], "little") | bits).to_bytes(16, "little")
            except Error as error:
                line = self.source.line(self.block.numbers[index])
                with self.source.problems.at(line):
                    raise line.locate(error, line.text.rfind(reference.label or "0x") + 1) from None

    @cached_property
    def data(self) -> bytes:
        return bytes(self.block.code)

    @cached_property
    def words(self) -> list[int]:
        return words_of(self.data)

    def offsets_of(self, mnemonic: str) -> list[int]:
        found = []
        for opcode in self.target.opcodes.get(mnemonic, ()):
            candidates = (match.start() for match in re.finditer(re.escape(bytes([opcode & 0xFF])), self.data[::16]))
            words = ((16 * at, int.from_bytes(self.data[16 * at : 16 * at + 16], "little")) for at in candidates)
            found += [offset for offset, word in words if word & OPCODE_MASK == opcode_bits(opcode)]
        return sorted(found)

    @cached_property
    def anchors(self) -> dict[int, int]:
        """The places that `disasm` labelled: where each was, and where it is."""
        printed = ((_PRINTED.fullmatch(name), new) for name, new in self._places.items())
        return {int(match[2], 16): new for match, new in printed if match and match[1] == "L"}

    @cached_property
    def has_moved(self) -> bool:
        return (
            len(self.block.code) != self.old_size
            or any(old != new for old, new in self.anchors.items())
            or any(old not in (None, 16 * index) for index, old in enumerate(self.origins))
        )

    @property
    def move(self) -> Move:
        return Move(self.origins, self.anchors, self.old_size)
