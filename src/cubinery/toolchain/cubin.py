"""A cubin as users hold it, and the reporting that all the jobs share."""

from __future__ import annotations

import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from cubinery.arch.target import Target, target
from cubinery.binary import reader
from cubinery.binary.attributes import Id
from cubinery.binary.functions import ElfFunction, functions_of, target_name, target_number
from cubinery.binary.model import Elf, Section
from cubinery.binary.names import demangle
from cubinery.binary.outline import arch_of
from cubinery.binary.source_lines import SourceLines
from cubinery.binary.writer import SIZE_LIMIT
from cubinery.cycles.occupancy import MOST_THREADS, Occupancy, occupancy
from cubinery.diagnostics import CubinWarning, Diagnostic, Error
from cubinery.toolchain.inputs import check_size, not_a_cubin, read_file

if TYPE_CHECKING:
    from cubinery.toolchain.editor import KernelEditor

_UNBOUNDED = 0xFFFFFFFF  # the stack size of recursive code


def _warn(diagnostic: Diagnostic) -> None:
    """At the line of the user's program that called us."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("cubinery."):
        frame, level = frame.f_back, level + 1
    warnings.warn(str(diagnostic), CubinWarning, stacklevel=level)


class Reporter(NamedTuple):
    """Where a job sends its warnings, and how far it has come, from 0 to 1."""

    warn: Callable[[Diagnostic], None] = _warn
    progress: Callable[[float], None] = lambda _: None


@contextmanager
def about(file: str) -> Iterator[None]:
    """Name `file` in the errors that name none."""
    try:
        yield
    except Error as error:
        error.diagnostics = [each._replace(file=each.file or file) for each in error.diagnostics]
        raise


def target_of(elf: Elf) -> Target:
    return target(f"sm_{target_number(elf.abi, elf.flags)}")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter. `offset` counts bytes from the first one."""

    offset: int
    size: int


class _OfCubin:
    __slots__ = ("_cubin",)  # no field, and not in `vars`: two kernels that ask for the same are equal
    _cubin: Cubin


@dataclass(frozen=True)
class Kernel(_OfCubin):
    """What a kernel asks of the GPU. Sizes are in bytes."""

    name: str
    arch: str
    registers: int
    barriers: int
    shared_bytes: int  # static; from sm_90, a size above zero includes 1,024 reserved bytes
    local_bytes: int  # for each thread, its stack included
    constant_bytes: dict[int, int]  # by bank, the cubin's common banks included
    parameters: tuple[Parameter, ...]
    code_bytes: int
    max_threads: int  # in a block

    def edit(self) -> KernelEditor:
        """Its instructions, to be looked at and changed. The cubin that it came from stays as it is."""
        from cubinery.toolchain.editor import KernelEditor

        if not hasattr(self, "_cubin"):
            raise Error("this Kernel is of no cubin", "take one from Cubin.kernels")
        return KernelEditor(self._cubin, self.name)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)  # a copy has the figures alone

    @property
    def demangled_name(self) -> str:
        return demangle(self.name)

    def occupancy(self, block_size: int, dynamic_shared_bytes: int = 0) -> Occupancy:
        """How many blocks of `block_size` threads one multiprocessor can hold, and what limits them."""
        machine = target(self.arch)
        shared = max(self.shared_bytes - machine.reserved_shared_bytes, 0)
        return occupancy(
            machine, block_size, self.max_threads, self.registers, shared, dynamic_shared_bytes, self.barriers
        )


def bank_sizes(sections: Iterable[Section]) -> dict[int, int]:
    found = ((re.match(r"\.nv\.constant(\d\d?)(?:\.|$)", section.name), section) for section in sections)
    return {int(match[1]): len(section.data) for match, section in found if match}


def common_banks_of(elf: Elf) -> dict[int, int]:
    return bank_sizes(each for each in elf.sections if not isinstance(each.info, Section))


def declared_threads(function: ElfFunction) -> int | None:
    """Of a block: the most, or just so many."""
    bounds = [each.values for each in function.attributes if each.id in (Id.MAX_THREADS, Id.REQNTID)]
    counts = [math.prod(side for side in sides if isinstance(side, int)) for sides in bounds]
    return min(MOST_THREADS, *counts) if counts else None


def kernel_of(function: ElfFunction, arch: str, common_banks: dict[int, int]) -> Kernel:
    local, stack = function.section(".nv.local."), function.value(Id.MIN_STACK_SIZE)
    return Kernel(
        function.name,
        arch,
        function.registers,
        function.barriers,
        function.shared_bytes,
        (local.size if local else 0)
        + (function.value(Id.FRAME_SIZE) or 0 if stack in (None, _UNBOUNDED) else stack or 0),
        dict(sorted((common_banks | bank_sizes(function.owned)).items())),
        tuple(Parameter(each.offset, each.size) for each in function.parameters),
        len(function.code.data),
        MOST_THREADS if (threads := declared_threads(function)) is None else threads,
    )


class SourceMap(NamedTuple):
    """What the assembler knows of a cubin's source. The functions take a kernel's name and an offset."""

    place: Callable[[str, int], str] = lambda kernel, offset: ""
    line: Callable[[str, int], str] = lambda kernel, offset: ""
    labels: dict[str, dict[str, int]] | None = None  # by kernel


class Cubin:
    """The contents of one cubin file. `bytes(cubin)` is that file."""

    def __init__(self, file: bytes | str | os.PathLike[str]) -> None:
        self._name = os.fspath(file) if isinstance(file, str | os.PathLike) else ""
        with about(self._name):
            data = read_file(file, SIZE_LIMIT) if isinstance(file, str | os.PathLike) else file
            self._data = data if isinstance(data, bytes) else bytes(memoryview(data))
            check_size(len(self._data), SIZE_LIMIT)
            if not reader.is_cubin(self._data):
                raise not_a_cubin(self._data)
        self._source_map, self._built_as = SourceMap(), self._name
        self._source_lines: SourceLines | None = None

    @cached_property
    def arch(self) -> str:
        """Its target, such as `sm_80` or `sm_90a`."""
        with about(self._name):
            return arch_of(self._data)

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        elf = elf_of(self)
        arch, common = target_name(elf), common_banks_of(elf)
        kernels = tuple(kernel_of(function, arch, common) for function in functions_of(elf) if function.is_kernel)
        for kernel in kernels:
            object.__setattr__(kernel, "_cubin", self)
        return kernels

    def __bytes__(self) -> bytes:
        return self._data

    def __reduce__(self) -> tuple[type[Cubin], tuple[bytes]]:
        return Cubin, (self._data,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cubin) and self._data == other._data

    def __hash__(self) -> int:
        return hash(self._data)

    def __repr__(self) -> str:
        return f"<Cubin of {len(self._data):,} bytes>"


def elf_of(cubin: Cubin) -> Elf:
    """A new model of it, free to be edited."""
    with about(cubin._name):
        return reader.read(cubin._data)


def file_of(cubin: Cubin) -> str:
    """Empty if it came from bytes."""
    return cubin._name


def source_map_of(cubin: Cubin) -> SourceMap:
    return cubin._source_map


def source_lines_of(cubin: Cubin, warn: Callable[[Diagnostic], None] = _warn, elf: Elf | None = None) -> SourceLines:
    """Only the first to ask hears of a damaged table."""
    if cubin._source_lines is None:
        cubin._source_lines = SourceLines(elf or elf_of(cubin), cubin._built_as, warn)
    return cubin._source_lines


def found_in(cubin: Cubin, file: str) -> Cubin:
    """Say which file holds it. A source that is newer than that has changed since the build."""
    cubin._built_as = file
    return cubin


def place_in(cubin: Cubin, function: str, offset: int) -> str:
    """Its line in the SASS source, and in the CUDA or Triton source, as far as those are known."""
    places = cubin._source_map.place(function, offset), source_lines_of(cubin, lambda _: None).spelled(function, offset)
    return ", ".join(filter(None, places))


def with_source_map(image: bytes, source_map: SourceMap) -> Cubin:
    cubin = Cubin(image)
    cubin._source_map = source_map
    return cubin
