"""Read what users give us: within the size limits, in any common text encoding, and of the expected kind."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from cubinery.binary.model import MAGIC
from cubinery.binary.reader import is_cubin
from cubinery.binary.writer import SIZE_LIMIT
from cubinery.diagnostics import Error
from cubinery.source.text import decode_text

if TYPE_CHECKING:
    from cubinery.binary.containers import Buffer

SOURCE_LIMIT = 8 * SIZE_LIMIT
_PTX = re.compile(rb"^\s*\.(?:version\s+\d|address_size|visible\s|entry\s)", re.MULTILINE)
_FATBIN, _ZSTD = b"\x50\xed\x55\xba", b"\x28\xb5\x2f\xfd"


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Error(f"the input is larger than the limit of {limit >> 20:,} MiB", "is it the right file?")


def read_stream(stream: BinaryIO, limit: int) -> bytes:
    with suppress(OSError):  # one in memory has no descriptor
        check_size(os.fstat(stream.fileno()).st_size, limit)
    chunks, size = [], 0
    while chunk := stream.read(1 << 26):
        chunks.append(chunk)
        check_size(size := size + len(chunk), limit)
    return b"".join(chunks)


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Error(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None


def read_file(path: str | os.PathLike[str], limit: int) -> bytes:
    with reading(), Path(path).open("rb") as stream:
        return read_stream(stream, limit)


def not_a_cubin(data: bytes) -> Error:
    """Say what `data` is instead."""
    if _PTX.search(data[:4096]):
        return Error("this is PTX, not a cubin", "compile it with `ptxas -arch=sm_NN`")
    if data.lstrip().startswith(b".cubinery"):
        return Error("this is a source, not a cubin", "build it with `cubinery asm`")
    if len(data) < 20 and MAGIC.startswith(data[:4]):
        return Error("the cubin is truncated" if data else "the file is empty", "copy or build it again")
    if data.startswith((MAGIC, _FATBIN, b"MZ", b"!<arch>")):
        kind = "a fatbin" if data.startswith(_FATBIN) else "a host binary"
        return Error(f"this is {kind}, not a cubin", "take its cubins out with `cubinery extract`")
    return Error("this is not a cubin", "make one with `nvcc -cubin`")


def is_source(data: Buffer) -> bool:
    return not bytes(data[:8]).startswith((MAGIC, _FATBIN, b"MZ", b"!<arch>", _ZSTD))


def decode_source(data: Buffer) -> str:
    check_size(len(data), SOURCE_LIMIT)
    if (start := bytes(data[:20])).startswith((MAGIC, _FATBIN)):
        raise Error(
            f"this is {'a cubin' if is_cubin(start) else 'a binary'}, not a source", "read it with `cubinery disasm`"
        )
    return decode_text(data)


def check_is_sass(text: str) -> None:
    start = text[:4096].encode("ascii", "replace")
    if b"\0" in start:
        raise Error("the file is not text", "a source is text, such as `cubinery disasm` prints")
    if b".cubinery" not in start and _PTX.search(start):
        raise Error(
            "this is PTX, not a cubinery source", "compile it with `ptxas -arch=sm_NN`, and disassemble the cubin"
        )
