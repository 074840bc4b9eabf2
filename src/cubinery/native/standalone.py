"""Translated functions for commands that must start quickly: once cached, they need neither NumPy nor LLVM."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cubinery.native.kinds import NativeRecord
from cubinery.native.objects import ObjectCache
from cubinery.version import __version__

_mappings: list[mmap.mmap] = []


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class Room:
    """Zeros that a native function can be given. Only the pages that are touched take memory."""

    def __init__(self, count: int, item: Any = "B") -> None:
        self.bytes = mmap.mmap(-1, count * memoryview(b"").cast(item).itemsize, access=mmap.ACCESS_COPY)
        self.items: memoryview = memoryview(self.bytes).cast(item)
        self._as_parameter_ = address_of(self.bytes)  # the name is ctypes'


@cache
def _structure(*names: str) -> Any:
    return type("Record", (ctypes.Structure,), {"_fields_": [(name, ctypes.c_int64) for name in names]})


def record_of(kind: type[NativeRecord], **fields: Any) -> Any:
    """Of a record that has only ints and arrays. An array is a `Room`, `bytes`, or a writable buffer."""

    def number(field: Any) -> int:
        if isinstance(field, bytes):
            return ctypes.cast(field, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        return field if isinstance(field, int) else address_of(field.bytes if isinstance(field, Room) else field)

    record = _structure(*kind.__annotations__)(**{name: number(each) for name, each in fields.items()})
    record._as_parameter_, record.kept = ctypes.addressof(record), fields
    return record


def _mapped(code: bytes) -> int:
    """From a file, so that the system brings the CPU's cache of instructions in line."""
    with os.fdopen(os.memfd_create("cubinery"), "wb", 0) as file:
        file.write(code)
        access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        _mappings.append(mmap.mmap(file.fileno(), len(code), mmap.MAP_PRIVATE, access))
    return address_of(_mappings[-1])


def _address(function: Callable[..., int]) -> int:
    folder = Path(__file__).parent
    paths = (
        Path(function.__code__.co_filename),
        *(folder / f"{each}.py" for each in ("kinds", "records", "translation")),
    )
    key = (name := f"{function.__module__}.{function.__name__}") + "".join(each.read_text("utf-8") for each in paths)

    def compiled(_: str) -> bytes:
        from cubinery.native.compiler import compiler
        from cubinery.native.translation import text_of

        return compiler().bare_code(text_of(function))

    if hasattr(os, "memfd_create"):
        with suppress(OSError):
            if code := ObjectCache(f"{__version__} {os.uname().machine} {ctypes.sizeof(ctypes.c_void_p)}").get(
                key, compiled
            ):
                return _mapped(code)
    from cubinery.native.compiler import compiler
    from cubinery.native.translation import text_of

    return compiler().address_of(name, key, lambda: text_of(function))


@cache
def standalone(function: Callable[..., int]) -> Callable[..., int]:
    """It takes ints, `bytes`, a `Room` for an array and `record_of` a record. All that it uses is in its module."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * function.__code__.co_argcount)(_address(function))
