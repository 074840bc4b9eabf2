"""Cubin to source."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from cubinery.binary import writer
from cubinery.binary.functions import functions_of
from cubinery.diagnostics import Error, one_of
from cubinery.source.printer import Printer
from cubinery.toolchain.cubin import Cubin, Reporter, about, elf_of, file_of, source_lines_of, target_of


def subset(cubin: Cubin, names: Collection[str]) -> Cubin:
    """The cubin with only these kernels, and the functions that they need."""
    from cubinery.binary.subsets import keep_only

    elf = elf_of(cubin)
    return Cubin(writer.write(elf)) if keep_only(elf, names) else cubin


def source_chunks(cubin: Cubin, reporter: Reporter, processes: int = 1, with_calls: bool = False) -> Iterator[bytes]:
    """The source in UTF-8, a function at a time."""
    with about(file_of(cubin)):
        elf = elf_of(cubin)
        machine = target_of(elf)
        printer = Printer(elf, machine, source_lines_of(cubin, reporter.warn, elf), with_calls)
        yield from printer.chunks(bytes(cubin), reporter.warn, reporter.progress, processes)


def in_turingas(cubin: Cubin, names: Collection[str], reporter: Reporter) -> str:
    from cubinery.source.turingas_printer import print_kernel

    elf = elf_of(cubin)
    kernels = [each for each in functions_of(elf) if each.is_kernel and each.name in names]
    if len(kernels) != 1:
        hint = (
            f"choose it with --kernel: {one_of(each.name for each in kernels)}"
            if kernels
            else "it has no device functions"
        )
        raise Error(f"a turingas source holds one kernel, and this would have {len(kernels)}", hint)
    return print_kernel(elf, kernels[0], target_of(elf), reporter.warn)


def disassemble(cubin: bytes | str | os.PathLike[str] | Cubin, *, inlined: bool = False) -> str:
    """The source of a cubin, which is given as bytes, a path or a `Cubin`. It assembles to the same bytes.

    With `inlined`, each source line in the comments is followed by the calls that it was inlined at.
    """
    chunks = source_chunks(cubin if isinstance(cubin, Cubin) else Cubin(cubin), Reporter(), with_calls=inlined)
    return b"".join(chunks).decode()
