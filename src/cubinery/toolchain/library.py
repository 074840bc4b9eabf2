"""The cubins and PTX in any file, read on demand."""

from __future__ import annotations

import mmap
import os
import stat
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from cubinery.binary.compression import decompress
from cubinery.binary.containers import FATBIN_MAGIC, Buffer, Found, header_at, scan
from cubinery.binary.model import MAGIC
from cubinery.binary.outline import length_of
from cubinery.binary.reader import is_cubin
from cubinery.binary.writer import SIZE_LIMIT
from cubinery.diagnostics import Error
from cubinery.toolchain.cubin import Cubin, about
from cubinery.toolchain.inputs import SOURCE_LIMIT, check_size, is_source, not_a_cubin, read_stream, reading

FILE_LIMIT = 16 << 30
STREAM_LIMIT = 2 << 30  # for what cannot be mapped, such as a pipe
_HOSTS = (MAGIC, FATBIN_MAGIC[:4], b"MZ", b"!<arch>")


class Entry:
    """A cubin or a PTX module in a file. Nothing is unpacked until it is asked for. Only `entries` makes these."""

    def __init__(self, data: Buffer, found: Found, index: int, file: str) -> None:
        self._data, self._found, self._file = data, found, file
        self.index = index  # counted from 1, in the order of the file
        self.kind = found.kind  # "cubin", "ptx", "other" or "damaged"
        self.offset = found.payload.offset
        self.compression = found.payload.codec  # "none", "lz4" or "zstd"

    @cached_property
    def arch(self) -> str:
        """Its target, such as `sm_90a`."""
        return arch_in(self, None)

    def read(self) -> bytes:
        """The bytes of the cubin, or the text of the PTX."""
        payload = self._found.payload
        with located(self):
            if self.kind == "damaged":
                raise Error(self._found.problem)
            packed = memoryview(self._data)[payload.offset : payload.offset + payload.packed_size]
            content = decompress(payload.codec, packed, payload.size)
            if self._found.member_at is not None:
                member = header_at(self._data, self._found.member_at)
                content = content[member.header_size : member.header_size + member.room]
            if self.kind == "cubin" and not is_whole_file(self):
                length = length_of(content)
                return content if content[length:].strip(b"\0") else content[:length]
            return content.rstrip(b"\0") if self.kind == "ptx" else content

    def cubin(self) -> Cubin:
        content = self.read()
        with located(self):
            return Cubin(content)

    def __repr__(self) -> str:
        return f"<Entry {self.index}: {self.kind} for sm_{self._found.number}>"


def found_of(entry: Entry) -> Found:
    return entry._found


def arch_in(entry: Entry, cubin: Cubin | None) -> str:
    if entry._found.variant is not None:
        return f"sm_{entry._found.number}{entry._found.variant}"
    with located(entry):
        return (cubin or entry.cubin()).arch


@contextmanager
def located(entry: Entry) -> Iterator[None]:
    try:
        yield
    except Error as error:
        start = "" if is_whole_file(entry) else f"entry {entry.index} at {entry.offset:#x}: "
        error.diagnostics = [
            each._replace(message=start + each.message.removeprefix(start), file=entry._file)
            for each in error.diagnostics
        ]
        raise


def is_whole_file(entry: Entry) -> bool:
    return entry.offset == 0 and entry._found.payload.room == len(entry._data)


def _limit_for(head: bytes) -> int:
    """Any binary may hold a fatbin and is worth searching, but text is not."""
    if is_cubin(head):
        return SIZE_LIMIT
    is_text = b"\0" not in head.rstrip(b"\0") or head.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    return SOURCE_LIMIT if is_text and is_source(head) else FILE_LIMIT


def map_file(path: str | os.PathLike[str], limit: int | None = None) -> Buffer:
    """Without a `limit`, it is that for its kind of file."""
    with reading(), Path(path).open("rb") as stream:
        status = os.fstat(stream.fileno())
        check_size(status.st_size, limit or _limit_for(stream.peek()))
        if stat.S_ISREG(status.st_mode) and status.st_size:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return read_stream(stream, limit or STREAM_LIMIT)


def entries_in(data: Buffer, file: str) -> list[Entry]:
    found = [Entry(data, each, index, file) for index, each in enumerate(scan(data), 1)]
    if not found and data[:7].startswith(_HOSTS) and len(data) >= 64:
        raise Error("this is a host binary with no device code in it", "is it in a library that this one loads?")
    if not found:
        raise not_a_cubin(data[:4096])
    return found


def entries(file: bytes | str | os.PathLike[str]) -> list[Entry]:
    """Every cubin and PTX module in a cubin, fatbin, executable, library or object file."""
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else ""
    with about(name):
        return entries_in(map_file(file) if isinstance(file, str | os.PathLike) else bytes(file), name)
