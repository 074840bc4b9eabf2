"""What `stencils` does for each instruction. This is translated code.

A first loop finds each one's control code and stencil in a table. Python then gives a template to those that are new,
and a second loop fills the templates in. A template starts with its `Kind`. A byte from HOLE up stands for a
value: its low four bits are the value's place in the word, and the next three are one less than a register's width or
a number's bytes. The byte after it is the index of its kind in FIELD_KINDS.
"""

from __future__ import annotations

from cubinery.native.kinds import Array, Byte, Int32, NativeRecord

SLOTS, LONGEST = 1 << 18, 250  # of the table; and the bytes of a key or a template
HOLE, TAKEN_OUT, MOST_HOLES = 0x80, 1, 5
FIELD_KINDS, _UNSIGNED = ("R", "UR", "unsigned", "signed"), 2
MASK_BYTES, _REGISTERS, SOME_NUMBER = 34, 256, 3
CONTROL_BYTES, CONTROL_TEXT = 3, len("    [B------:R-:W-:-:S01] /*")
_NEWLINE, _SPACE, _STAR, _MINUS, _DOT, _SLASH, _COLON, _SEMICOLON, _BRACKET, _UNDERSCORE = b"\n *-./:;[_"
_ZERO, _A, _X, _I, _L, _R, _U = b"0axILRU"


class Kind:
    """Of a template, and of a line. They are letters, so that Python can search a row of them."""

    PLAIN, NOTED, BRANCH, LABEL, BLANK, LEFT = b"pnbl x"


class Table(NativeRecord):
    heap: Array[Byte]  # templates; and keys, each after its length
    end: int
    keys: Array[Int32]  # by slot, where its key is in the heap, or 0
    templates: Array[Int32]
    taken: Array[Int32]  # the slots, as they were taken
    count: int
    misfits: Array[Byte]  # by file and register, a bit for each width of which it cannot be the first
    uniform_mask: int  # the bits of its byte that a uniform register takes
    controls: Array[Int32]  # the rest is by line: the slots of its control code and its stencil,
    stencils: Array[Int32]
    kinds: Array[Byte]
    registers: Array[Byte]  # and the MOST_HOLES that were taken out of its text


def _slot(table: Table, length: int) -> int:
    """Of the key that has been written just beyond the end of the heap."""
    heap, key, digest = table.heap, table.end, 0
    heap[key] = length
    for at in range(key + 1, key + length + 1):
        digest = (digest << 7 ^ digest >> 57 & 127) + heap[at]
    slot = digest * 0x2545F4914F6CDD1D >> 40 & SLOTS - 1
    while table.keys[slot]:
        other, same = table.keys[slot], 0
        while same <= length and heap[other + same] == heap[key + same]:
            same += 1
        if same > length:
            return slot
        slot = slot + 1 & SLOTS - 1
    table.keys[slot], table.taken[table.count] = key, slot
    table.end, table.count = key + length + 1, table.count + 1
    return slot


def _fits(table: Table, register: int, hole: int) -> bool:
    return table.misfits[_REGISTERS * table.heap[hole + 1] + register] >> (table.heap[hole] >> 4 & 7) & 1 == 0


def _number(code: Array[Byte], at: int, size: int) -> int:
    number = 0
    for place in range(size):
        number |= code[at + place] << 8 * place
    return number


def read_words(table: Table, code: Array[Byte], start: int, count: int, masks: Array[Byte]) -> int:
    """For each opcode, `masks` has the bits that the text can show, those of the free registers, and the place and the
    bytes of a free number. It stops at an opcode that has none yet.
    """
    heap = table.heap
    for line in range(start, count):
        at, key = 16 * line, table.end + 1
        own = MASK_BYTES * (code[at] | (code[at + 1] & 15) << 8 | (code[at + 11] & 8) << 9)
        if not masks[own]:
            return line
        for place in range(16):
            byte, free = code[at + place], masks[own + 16 + place]
            heap[key + place] = byte & masks[own + place] & ~(free * (byte & free != free))  # RZ and URZ stay
        first, size = masks[own + 32], masks[own + 33]
        number = _number(code, at + first, size)
        for place in range(size if number & number - 1 and number + 1 != 1 << 8 * size else 0):  # others raise flags
            heap[key + first + place] = 0 if place else SOME_NUMBER
        table.stencils[line] = _slot(table, 16)
        key = table.end + 1
        heap[key], heap[key + 1], heap[key + 2] = code[at + 13] & 0xFE, code[at + 14], code[at + 15] & 3
        table.controls[line] = _slot(table, CONTROL_BYTES)
    return count


def _print_hex(number: int, digits: int, text: Array[Byte], end: int) -> int:
    """With at least so many digits."""
    while number >> 4 * digits:
        digits += 1
    for place in range(digits):
        digit = number >> 4 * (digits - 1 - place) & 15
        text[end + place] = _ZERO + digit + (digit > 9) * (_A - 10 - _ZERO)
    return end + digits


def _print(table: Table, template: int, code: Array[Byte], word: int, text: Array[Byte], end: int) -> int:
    """The new end of the text; or -1."""
    heap, at = table.heap, template + 1
    while heap[at] != _NEWLINE:
        byte, at = heap[at], at + 1
        if byte >= HOLE:
            if heap[at] >= _UNSIGNED:
                size = (byte >> 4 & 7) + 1
                number = _number(code, word + (byte & 15), size)
                if heap[at] > _UNSIGNED and number >> 8 * size - 1:
                    text[end], end, number = _MINUS, end + 1, (1 << 8 * size) - number
                text[end], text[end + 1] = _ZERO, _X
                end, at = _print_hex(number, 1, text, end + 2), at + 1
                continue
            register, at = code[word + (byte & 15)] & (table.uniform_mask if heap[at] else 255), at + 1
            if not _fits(table, register, at - 2):
                return -1
            text[end] = _ZERO + (register >= 100) + (register >= 200)
            end += register >= 100
            text[end] = _ZERO + register // 10 % 10
            end += register >= 10
            byte = _ZERO + register % 10
        text[end] = byte
        end += 1
    return -1 if heap[template] == Kind.LEFT else end


def write_lines(table: Table, code: Array[Byte], first: int, count: int, text: Array[Byte]) -> int:
    """Gives the length of the text. `first` is the offset of the code. A line that is left is empty."""
    end = 0
    for line in range(count):
        stencil = table.templates[table.stencils[line]]
        at = _print(table, table.templates[table.controls[line]], code, 0, text, end)
        if at >= 0:
            at = _print(table, stencil, code, 16 * line, text, _print_hex(first + 16 * line, 4, text, at))
        table.kinds[line], end = Kind.LEFT if at < 0 else table.heap[stencil], max(at, end) + 1
        text[end - 1] = _NEWLINE
    return end - 1


def _is_digit(byte: int) -> bool:
    return byte >= _ZERO and byte < _ZERO + 10


def _is_of_name(byte: int) -> bool:
    is_letter = byte | 32 >= _A and byte | 32 < _A + 26
    return is_letter | _is_digit(byte) | (byte == _UNDERSCORE) | (byte == _DOT)


def _after_hex(text: Array[Byte], at: int) -> int:
    while _is_digit(text[at]) or (text[at] >= _A and text[at] < _A + 6):
        at += 1
    return at


def _after_label(text: Array[Byte], at: int) -> int:
    """Of one as it is printed; otherwise `at`."""
    if text[at] != _DOT or (text[at + 1] != _L and text[at + 1] != _I) or text[at + 2] != _UNDERSCORE:
        return at
    end = _after_hex(text, at + 3)
    return end if end >= at + 7 and end <= at + 11 else at


def _is_comment(text: Array[Byte], at: int) -> bool:
    """Whether the rest of the line has no more than a comment after //."""
    while text[at] == _SPACE:
        at += 1
    return text[at] == _NEWLINE or (text[at] == _SLASH and text[at + 1] == _SLASH)


def _is_register(text: Array[Byte], at: int) -> bool:
    """At an R, which may also be a part of R2P or of a label."""
    end = at + 1
    while _is_digit(text[end]):
        end += 1
    is_alone = not _is_of_name(text[at - 1 - (text[at - 1] == _U)]) and (
        text[end] == _DOT or not _is_of_name(text[end])
    )
    return is_alone and end > at + 1


def _read_statement(table: Table, line: int, text: Array[Byte], at: int) -> int:
    """Its registers and the number of its label are taken out. Gives its slot, or -1."""
    heap, key, holes = table.heap, table.end + 1, 0
    end = key
    while text[at] != _SEMICOLON:
        byte = text[at]
        if byte < _SPACE or end == key + LONGEST:
            return -1
        if byte == _R and _is_register(text, at):
            register, at = text[at + 1] - _ZERO, at + 2
            while _is_digit(text[at]) and register and register < _REGISTERS:
                register, at = 10 * register + text[at] - _ZERO, at + 1
            if _is_digit(text[at]) or register >= _REGISTERS or holes == MOST_HOLES:
                return -1
            table.registers[MOST_HOLES * line + holes] = register
            byte, holes = TAKEN_OUT, holes + 1
        elif byte == _DOT and text[at - 1] == _SPACE and _after_label(text, at) > at:
            at = _after_label(text, at)
            if text[at] != _SPACE or text[at + 1] != _SEMICOLON:
                return -1
            byte, at = _NEWLINE, at + 1
        else:
            at += 1
        heap[end] = byte
        end += 1
    return _slot(table, end - key) if _is_comment(text, at + 1) else -1


def _read_instruction(table: Table, line: int, text: Array[Byte], start: int) -> int:
    heap, key, at = table.heap, table.end + 1, _after_hex(text, start + CONTROL_TEXT)
    if text[at] != _STAR or text[at + 1] != _SLASH:
        return Kind.LEFT
    heap[key] = _NEWLINE  # no statement starts so and goes on
    for place in range(CONTROL_TEXT):
        heap[key + 1 + place] = text[start + place]
    table.controls[line] = _slot(table, CONTROL_TEXT + 1)
    table.stencils[line] = _read_statement(table, line, text, at + 2)
    return Kind.LEFT if table.stencils[line] < 0 else Kind.PLAIN


def read_lines(table: Table, text: Array[Byte], count: int) -> int:
    """Each ends in a line break."""
    start = 0
    for line in range(count):
        end, kind = start, Kind.LEFT
        while text[end] != _NEWLINE:
            end += 1
        if end > start + CONTROL_TEXT and text[start + 4] == _BRACKET:
            kind = _read_instruction(table, line, text, start)
        elif end > start + 1 and _after_label(text, start) == end - 1 and text[end - 1] == _COLON:
            kind = Kind.LABEL
        elif _is_comment(text, start):
            kind = Kind.BLANK
        table.kinds[line], start = kind, end + 1
    return count


def _assemble(table: Table, line: int, code: Array[Byte], word: int) -> int:
    """A template has 16 bytes of a word, and a stencil's then its holes."""
    heap, control, stencil = table.heap, table.templates[table.controls[line]], table.templates[table.stencils[line]]
    if heap[control] == Kind.LEFT or heap[stencil] == Kind.LEFT:
        return Kind.LEFT
    for place in range(16):
        code[word + place] = heap[control + 1 + place] | heap[stencil + 1 + place]
    hole, at = stencil + 17, MOST_HOLES * line
    while heap[hole] >= HOLE:
        if not _fits(table, table.registers[at], hole):
            return Kind.LEFT
        code[word + (heap[hole] & 15)] |= table.registers[at]
        hole, at = hole + 2, at + 1
    return heap[stencil]


def write_words(
    table: Table, count: int, first: int, code: Array[Byte], numbers: Array[Int32], before: Array[Int32]
) -> int:
    """Also the number of each word's line, from `first`; and how many words come before each line, and the end."""
    words = 0
    for line in range(count):
        before[line] = words
        if table.kinds[line] == Kind.PLAIN:
            table.kinds[line], numbers[words] = _assemble(table, line, code, 16 * words), first + line
            words += table.kinds[line] != Kind.LEFT
    before[count] = words
    return words
