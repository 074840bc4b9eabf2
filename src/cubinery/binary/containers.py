"""Find the device code in any file. docs/cubins.md describes the formats.

Executables, libraries, archives and object files keep it in all sorts of sections, so the whole file is
searched: for fatbins first, then between them for bare cubins, and for zstd frames that hold one.
"""

from __future__ import annotations

import mmap
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cubinery.binary.compression import LZ4, STORED, ZSTD, ZSTD_MAGIC, peek_frame
from cubinery.binary.functions import target_number
from cubinery.binary.model import HEADER, MAGIC
from cubinery.binary.outline import length_of
from cubinery.binary.reader import is_cubin
from cubinery.diagnostics import Error

Buffer = bytes | mmap.mmap
FATBIN_MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"
FATBIN_HEADER = 16
ENTRY = struct.Struct("<HHIQIIHHIIIQQQ")
CODEC_FLAGS = {STORED: 0, LZ4: 0x2000, ZSTD: 0x8000}
MERCURY_FLAG = 1 << 24
MEMBERS_AT = 0x48  # in the header of a concatenated entry; their count is the word before
_CONCATENATED = 0x100
_MAGICS = {each: re.compile(re.escape(each)) for each in (FATBIN_MAGIC, MAGIC, ZSTD_MAGIC)}
_KINDS = {1: "ptx", 2: "cubin"}
_VARIANT_FLAGS = {"a": 1 << 20, "f": 1 << 21}


class EntryHeader(NamedTuple):
    kind: int
    version: int
    header_size: int  # for a member of a concatenated entry: its offset in the unpacked data
    room: int
    packed_size: int
    options_at: int
    minor: int
    major: int
    target: int
    name_at: int
    name_size: int
    flags: int
    reserved: int
    size: int


class Payload(NamedTuple):
    """Packed bytes in the file."""

    offset: int
    packed_size: int
    room: int  # up to whatever comes next
    codec: str
    size: int
    header_at: int | None = None  # of its fatbin entry
    fatbin_at: int | None = None


class Found(NamedTuple):
    kind: str  # "cubin", "ptx", "other" or "damaged"
    number: int  # of its target, such as 90
    variant: str | None  # None if only the cubin itself can tell
    payload: Payload
    member_at: int | None = None  # of its own header, if it shares its payload with others
    problem: str = ""


def header_at(data: Buffer | bytearray, offset: int) -> EntryHeader:
    return EntryHeader(*ENTRY.unpack_from(data, offset))


def _find(data: Buffer, magic: bytes, start: int, end: int) -> int:
    """Twice as quick as `mmap.find`."""
    return match.start() if (match := _MAGICS[magic].search(data, start, end)) else -1


def _damaged(offset: int, problem: str) -> Found:
    return Found("damaged", 0, "", Payload(offset, 0, 0, STORED, 0), problem=problem)


def _described(header: EntryHeader, payload: Payload, member_at: int | None = None) -> Found:
    variant = "".join(name for name, flag in _VARIANT_FLAGS.items() if header.flags & flag)[:1]
    return Found(_KINDS.get(header.kind, "other"), header.target, variant, payload, member_at)


def _is_entry(data: Buffer, at: int, end: int) -> bool:
    if at + ENTRY.size > end:
        return False
    header = header_at(data, at)
    is_sound = header.header_size >= ENTRY.size and header.packed_size <= header.room
    return is_sound and header.version == 0x0101 and at + header.header_size + header.room <= end


def _fatbin(data: Buffer, start: int, end: int) -> Iterator[Found]:
    at = start + FATBIN_HEADER
    while at < end:
        if not _is_entry(data, at, end):
            yield _damaged(at, "its fatbin header is damaged, or the file is cut short")
            while (mark := data.find(b"\x01\x01", at + 3, end)) >= 0:  # the entries after it are still good
                at = mark - 2
                if (
                    (at - start) % 8 == 0
                    and _is_entry(data, at, end)
                    and header_at(data, at).kind in (*_KINDS, _CONCATENATED)
                ):
                    break
            else:
                return
        header = header_at(data, at)
        codec = next((name for name, flag in CODEC_FLAGS.items() if header.flags & flag and header.packed_size), STORED)
        sizes = (header.room, header.room) if codec == STORED else (header.packed_size, header.size)
        payload = Payload(at + header.header_size, sizes[0], header.room, codec, sizes[1], at, start)
        if header.kind == _CONCATENATED:
            count = int.from_bytes(data[at + ENTRY.size : at + ENTRY.size + 4], "little")
            if MEMBERS_AT + count * ENTRY.size > header.header_size:
                yield _damaged(at, "it has more members than its header holds")
            else:
                members = range(at + MEMBERS_AT, at + MEMBERS_AT + count * ENTRY.size, ENTRY.size)
                yield from (_described(header_at(data, member), payload, member) for member in members)
        else:
            yield _described(header, payload)
        at = payload.offset + header.room


def _number(head: bytes | memoryview) -> int:
    return target_number(head[8], HEADER.unpack_from(head)[7])


def _bare(data: Buffer, start: int, end: int) -> Iterator[Found]:
    view = memoryview(data)
    ahead = {magic: _find(data, magic, start, end) for magic in (MAGIC, ZSTD_MAGIC)}
    while hits := [(at, magic) for magic, at in ahead.items() if at >= 0]:
        (at, magic), length = min(hits), 1
        if magic == MAGIC and is_cubin(view[at:end]) and at + HEADER.size <= end and data[at + 4 : at + 7] == b"\2\1\1":
            try:
                length = length_of(view[at:end])
                yield Found("cubin", _number(view[at:end]), None, Payload(at, length, length, STORED, length))
            except Error as error:
                yield _damaged(at, error.diagnostics[0].message)
        elif magic == ZSTD_MAGIC and (frame := peek_frame(view[at:end], HEADER.size)):
            head, packed_size, size = frame
            if len(head) == HEADER.size and is_cubin(head):
                length = packed_size
                yield Found("cubin", _number(head), None, Payload(at, length, length, ZSTD, size))
        ahead = {
            each: _find(data, each, at + length, end) if 0 <= hit < at + length else hit for each, hit in ahead.items()
        }


def scan(data: Buffer) -> Iterator[Found]:
    """Everything, in the order of the file. Nothing is unpacked but the first bytes of a bare frame."""
    if is_cubin(data[: HEADER.size]) and len(data) >= HEADER.size:
        yield Found("cubin", _number(data[: HEADER.size]), None, Payload(0, len(data), len(data), STORED, len(data)))
        return
    done = at = 0
    while (start := _find(data, FATBIN_MAGIC, at, len(data))) >= 0:
        end = start + FATBIN_HEADER + int.from_bytes(data[start + 8 : start + FATBIN_HEADER], "little")
        at = start + 1
        has_entry = data[start + FATBIN_HEADER + 2 : start + FATBIN_HEADER + 4] == b"\1\1"
        if not has_entry and (end > len(data) or (end - start) % 8 or end - start < FATBIN_HEADER + ENTRY.size):
            continue  # code that reads fatbins holds their magic number too
        if end > len(data):
            following = _find(data, FATBIN_MAGIC, at, len(data))
            end = following if following >= 0 else len(data)
            yield _damaged(start, "its fatbin reaches beyond the end of the file")
        yield from _bare(data, done, start)
        yield from _fatbin(data, start, end)
        done = at = end
    yield from _bare(data, done, len(data))
