"""The labels of a disassembly.

`.L_0120` is a place, such as a branch target: what is inserted after the label is executed on arriving there.
`.I_0120` is an instruction, and stays with it. A return address is its call's label plus 0x10.
"""

from __future__ import annotations

from cubinery.isa.memo import Memo

START, END = ".start", ".end"
JUMP_TABLE_BANK = ".nv.constant2"
PLACES = Memo[int, str](".L_{:04x}".format)


class Labels:
    """Spells the offsets in a function of `size` bytes, and remembers which labels that takes."""

    def __init__(self, size: int, calls: set[int]) -> None:
        self.size, self.calls = size, calls
        self.places: set[int] = set()
        self.instructions: set[int] = set()
        self.pins: dict[str, None] = {}  # why the code cannot move
        self.tables: dict[str, dict[int, str]] = {}  # jump tables: the label at each offset of a constant bank

    def pin(self, offset: int, reason: str) -> None:
        self.pins[f"at {offset:#x}, {reason}"] = None

    def place(self, offset: int) -> str:
        """The label of a branch target."""
        if offset % 16 or not 0 <= offset <= self.size:
            self.pin(offset, "there is no instruction, but something points there")
            return hex(offset)
        if offset == self.size:
            return END
        self.places.add(offset)
        return PLACES[offset]

    def boundary(self, offset: int) -> str:
        """The label of a function's start or end."""
        return self.place(offset) if offset else START

    def instruction(self, offset: int) -> str:
        if not 0 <= offset < self.size:
            return self.place(offset)
        if offset & 15:
            return f"{self.instruction(offset & ~15)}+{offset & 15:#x}"
        self.instructions.add(offset)
        return f".I_{offset:04x}"

    def return_address(self, offset: int) -> str:
        """The label of an address that is taken; after a call, one that stays right behind it."""
        if offset - 16 in self.calls:
            return f"{self.instruction(offset - 16)}+0x10"
        return self.boundary(offset)
