"""How the source spells the parts of an ELF that both its halves mention: references, attributes, relocation types."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from cubinery.binary.attributes import BYTE, FLAG, HALF, WORDS, name_of
from cubinery.binary.model import Attribute, Elf, Section, Symbol
from cubinery.source.directives import spell_name, spell_number

FORMAT_OPTIONS = {FLAG: "flag", BYTE: "u8", HALF: "u16"}
RELOCATION_TYPES = {  # as nvdisasm and cuobjdump name them
    "R_CUDA_32": 1,
    "R_CUDA_64": 2,
    "R_CUDA_G32": 3,
    "R_CUDA_G64": 4,
    "R_CUDA_ABS32_32": 55,
    "R_CUDA_ABS32_LO_32": 56,
    "R_CUDA_ABS32_HI_32": 57,
    "R_CUDA_ABS47_34": 58,
    "R_CUDA_CONST_FIELD19_40": 64,
    "R_CUDA_CONST_FIELD21_38": 66,
    "R_CUDA_UNUSED_CLEAR64": 73,
    "R_CUDA_ABS24_40": 74,
    "R_CUDA_ABS55_16_34": 75,
    "R_CUDA_CONST_FIELD22_37": 115,
}
_RELOCATION_NAMES = {number: name for name, number in RELOCATION_TYPES.items()}


def relocation_name(number: int) -> str:
    return _RELOCATION_NAMES.get(number) or hex(number)


def checksum(code: bytes, *counts: int) -> int:
    """Tells whether a function, or a whole cubin, has been edited."""
    return zlib.crc32(repr(counts).encode() if counts else b"", zlib.crc32(code))


def reference_names(elf: Elf) -> dict[Section | Symbol, str]:
    """Each section's and symbol's name; or `@` and its number, if the name is empty or shared."""
    names: dict[Section | Symbol, str] = {}
    groups: tuple[Sequence[Section | Symbol], ...] = elf.sections, elf.symbols
    for group in groups:
        counts = Counter(each.name for each in group)
        names |= {
            each: spell_name(each.name) if each.name and counts[each.name] == 1 else f"@{number}"
            for number, each in enumerate(group)
        }
    return names


def attribute_line(
    attribute: Attribute, names: Mapping[Section | Symbol, str], spelled: Mapping[int, str], named: bool = True
) -> str:
    """`spelled` has the text for those of its values that are labels, or `auto`."""
    values = [
        spelled.get(at) or (spell_number(value) if isinstance(value, int) else names[value])
        for at, value in enumerate(attribute.values)
    ]
    if attribute.format == WORDS:
        text = ", ".join(values) or "words=0"
    else:
        text = f"{FORMAT_OPTIONS[attribute.format]}={values[0]}".removeprefix("flag=0" if values == ["0"] else "")
    return f"    .attribute {name_of(attribute.id) if named else hex(attribute.id)} {text}".rstrip()
