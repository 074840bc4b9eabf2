"""What `stencils` does for each instruction. This is translated code.

A first loop finds each one's control code and stencil in a table. Python then gives a template to those that are new,
and a second loop fills the templates in. A template starts with its `LineKind`. A byte from HOLE up stands for a
value: its low four bits are the value's place in the word, and the next three are one less than a register's width or
a number's bytes. The byte after it is the index of its kind in FIELD_KINDS.
"""

from __future__ import annotations

from cubinery.native.kinds import BLOCK, Array, Byte, Int32, NativeRecord, copy_block

BATCH = 8192  # lines. Any more in a batch of text are left
SLOTS, LONGEST = 1 << 18, 250  # of the table; and the bytes of a key or a template
HOLE, TAKEN_OUT, CUT, MOST_HOLES = 0x80, 1, 2, 5
FIELD_KINDS, _UNSIGNED = ("R", "UR", "unsigned", "signed"), 2
SOME_NUMBER, _REGISTERS, _EACH_BYTE = 3, 256, 0x0101010101010101
_CONTROL, CONTROL_TEXT = 0x1FFFF << 41, len("    [B------:R-:W-:-:S01] /*")
_NEWLINE, _SPACE, _STAR, _MINUS, _DOT, _SLASH, _COLON, _SEMICOLON, _BRACKET, _UNDERSCORE = b"\n *-./:;[_"
_ZERO, _A, _X, _I, _L, _R, _U = b"0axILRU"


class LineKind:
    """Of a template, and of a line. They are letters, so that Python can search a row of them."""

    PLAIN, NOTED, BRANCH, LABEL, BLANK, LEFT = b"pnbl x"


class StencilTable(NativeRecord):
    heap: Array[Byte]  # templates; and keys, each after a cell with its length
    cells: Array[int]  # the same memory, 8 bytes at a time
    end: int  # in cells
    keys: Array[Int32]  # by slot, the cell of its key, or 0,
    templates: Array[Int32]  # and the byte of its template
    taken: Array[Int32]  # the slots, as they were taken
    count: int
    misfits: Array[Byte]  # by file and register, a bit for each width of which it cannot be the first
    uniform_mask: int  # the bits of its byte that a uniform register takes
    position: int  # how far the line of text has been read
    cut: Array[Int32]  # the printed lines that stand between CUTs,
    cut_count: int
    special: Array[Int32]  # and those of them that are noted or left
    special_count: int
    controls: Array[Int32]  # the rest is by line: the slots of its control code and its stencil,
    stencils: Array[Int32]
    kinds: Array[Byte]
    registers: Array[Byte]  # and the MOST_HOLES that were taken out of its text


def _slot(table: StencilTable, length: int) -> int:
    """Of the key that has been written just beyond the end of the heap, and filled up with zeros."""
    cells, key, size, digest = table.cells, table.end, (length + 15) // 8, 0
    cells[key] = length
    for at in range(key, key + size):
        digest = (digest ^ digest >> 29 ^ cells[at]) * 0x2545F4914F6CDD1D
    slot = digest >> 46 & SLOTS - 1
    while table.keys[slot]:
        other, same = table.keys[slot], 0
        while same < size and cells[other + same] == cells[key + same]:
            same += 1
        if same == size:
            return slot
        slot = slot + 1 & SLOTS - 1
    table.keys[slot], table.taken[table.count] = key, slot
    table.end, table.count = key + size, table.count + 1
    return slot


def _slot_of_text(table: StencilTable, end: int) -> int:
    for at in range(end, end + 7 & ~7):
        table.heap[at] = 0
    return _slot(table, end - 8 * table.end - 8)


def _fits(table: StencilTable, register: int, hole: int) -> bool:
    return table.misfits[_REGISTERS * table.heap[hole + 1] + register] >> (table.heap[hole] >> 4 & 7) & 1 == 0


def _without_registers(half: int, free: int) -> int:
    """Clear the free bits of each byte, unless they are all ones: RZ and URZ stay."""
    zeros = ~half & free
    return half & ~(free & (((zeros & 127 * _EACH_BYTE) + 127 * _EACH_BYTE | zeros) >> 7 & _EACH_BYTE) * 255)


def read_words(table: StencilTable, halves: Array[int], start: int, count: int, masks: Array[int]) -> int:
    """For each opcode, `masks` has three words: the bits that the text can show, those of the free registers, and
    those of a free number. It stops at an opcode that has none yet."""
    cells = table.cells
    for line in range(start, count):
        low, high = halves[2 * line], halves[2 * line + 1]
        own = 6 * (low & 0xFFF | high >> 15 & 0x1000)
        if not masks[own]:
            return line
        field, number = masks[own + 4], low & masks[own + 4]
        if number & number - 1 and number != field:  # others raise flags
            low = low & ~field | (field & -field) * SOME_NUMBER
        cells[table.end + 1] = _without_registers(low & masks[own], masks[own + 2])
        cells[table.end + 2] = _without_registers(high & masks[own + 1], masks[own + 3])
        table.stencils[line] = _slot(table, 16)
        cells[table.end + 1] = high & _CONTROL
        table.controls[line] = _slot(table, 8)
    return count


def _print_hex(number: int, digits: int, text: Array[Byte], end: int) -> int:
    """With at least so many digits."""
    while number >> 4 * digits:
        digits += 1
    for place in range(digits):
        digit = number >> 4 * (digits - 1 - place) & 15
        text[end + place] = _ZERO + digit + (digit > 9) * (_A - 10 - _ZERO)
    return end + digits


def _print(table: StencilTable, template: int, code: Array[Byte], word: int, text: Array[Byte], end: int) -> int:
    """The new end of the text; or -1."""
    heap, at = table.heap, template + 1
    while heap[at] != _NEWLINE:
        byte, at = heap[at], at + 1
        if byte >= HOLE:
            if heap[at] >= _UNSIGNED:
                size, number = (byte >> 4 & 7) + 1, 0
                for place in range(size):
                    number |= code[word + (byte & 15) + place] << 8 * place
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
    return -1 if heap[template] == LineKind.LEFT else end


def write_lines(
    table: StencilTable, code: Array[Byte], first: int, count: int, wanted: Array[Byte], text: Array[Byte]
) -> int:
    """Gives the length of the text. `first` is the index of its first line in `wanted`. A line that is wanted, noted or
    left has a CUT on each side, and one that is left is empty."""
    end = table.cut_count = table.special_count = 0
    for line in range(count):
        control, stencil, at = table.templates[table.controls[line]], table.templates[table.stencils[line]], -1
        is_cut = wanted[first + line] | (table.heap[stencil] != LineKind.PLAIN)
        start = end + is_cut
        if table.heap[control] != LineKind.LEFT:
            copy_block(text, start, table.heap, control + 1)
            copy_block(text, start + BLOCK, table.heap, control + 1 + BLOCK)
            at = _print_hex(16 * (first + line), 4, text, start + CONTROL_TEXT)
            at = _print(table, stencil, code, 16 * line, text, at)
        if at < 0 or table.heap[stencil] != LineKind.PLAIN:
            table.special[table.special_count], table.special_count = first + line, table.special_count + 1
        if at < 0 or is_cut:
            at = max(at, end + 1)
            text[end], text[at], at = CUT, CUT, at + 1
            table.cut[table.cut_count], table.cut_count = first + line, table.cut_count + 1
        text[at], end = _NEWLINE, at + 1
    return end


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


def _read_statement(table: StencilTable, line: int, text: Array[Byte], at: int) -> int:
    """Its registers and the number of its label are taken out. Gives its slot, or -1."""
    heap, key, holes = table.heap, 8 * table.end + 8, 0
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
    table.position = at
    return _slot_of_text(table, end) if _is_comment(text, at + 1) else -1


def _read_instruction(table: StencilTable, line: int, text: Array[Byte], start: int) -> int:
    heap, key = table.heap, 8 * table.end + 8
    heap[key] = _NEWLINE  # no statement starts so and goes on
    for place in range(CONTROL_TEXT):
        heap[key + 1 + place] = text[start + place]
        if text[start + place] == _NEWLINE:
            return LineKind.LEFT
    at = _after_hex(text, start + CONTROL_TEXT)
    if text[at] != _STAR or text[at + 1] != _SLASH:
        return LineKind.LEFT
    table.controls[line] = _slot_of_text(table, key + 1 + CONTROL_TEXT)
    table.stencils[line] = _read_statement(table, line, text, at + 2)
    return LineKind.LEFT if table.stencils[line] < 0 else LineKind.PLAIN


def read_lines(table: StencilTable, text: Array[Byte], length: int, starts: Array[Int32]) -> int:
    """Gives how many, and where each starts and the last ends. Each ends in a line break."""
    start = line = 0
    while start < length and line < BATCH:
        table.position, kind, first = start, LineKind.LEFT, start
        while text[first] == _SPACE:
            first += 1
        if text[first] == _BRACKET:
            kind = _read_instruction(table, line, text, start)
        elif _is_comment(text, first):
            kind = LineKind.BLANK
        elif _after_label(text, start) > start:
            end = _after_label(text, start)
            kind = LineKind.LABEL if text[end] == _COLON and text[end + 1] == _NEWLINE else kind
        starts[line], table.kinds[line], start, line = start, kind, table.position, line + 1
        while text[start] != _NEWLINE:
            start += 1
        start += 1
    starts[line] = start
    return line


def _assemble(table: StencilTable, line: int, code: Array[Byte], word: int) -> int:
    """A template has 16 bytes of a word, and a stencil's then its holes."""
    heap, control, stencil = table.heap, table.templates[table.controls[line]], table.templates[table.stencils[line]]
    if heap[control] == LineKind.LEFT or heap[stencil] == LineKind.LEFT:
        return LineKind.LEFT
    for place in range(16):
        code[word + place] = heap[control + 1 + place] | heap[stencil + 1 + place]
    hole, at = stencil + 17, MOST_HOLES * line
    while heap[hole] >= HOLE:
        if not _fits(table, table.registers[at], hole):
            return LineKind.LEFT
        code[word + (heap[hole] & 15)] |= table.registers[at]
        hole, at = hole + 2, at + 1
    return heap[stencil]


def write_words(
    table: StencilTable, count: int, first: int, code: Array[Byte], numbers: Array[Int32], before: Array[Int32]
) -> int:
    """Also the number of each word's line, from `first`; and how many words come before each line, and the end."""
    words = 0
    for line in range(count):
        before[line] = words
        if table.kinds[line] == LineKind.PLAIN:
            table.kinds[line], numbers[words] = _assemble(table, line, code, 16 * words), first + line
            words += table.kinds[line] != LineKind.LEFT
    before[count] = words
    return words
