from __future__ import annotations

import click

from cubinery.cli.console import check_distinct, choice_options, read_binary, reporting, write_output
from cubinery.source.sharing import processes_for
from cubinery.toolchain.choosing import Choice, choose
from cubinery.toolchain.cubin import found_in
from cubinery.toolchain.disassembler import in_turingas, source_chunks, subset
from cubinery.toolchain.library import entries_in

_BYTES_PER_PROCESS = 300_000


@click.command("disasm")
@click.argument("file")
@click.option("-o", "--output", default="-", metavar="OUT", help="The source to write. The default is standard output.")
@click.option("--dialect", type=click.Choice(["turingas"]), help="Print one kernel in that assembler's format.")
@click.option("--inlined", is_flag=True, help="After each source line, show the calls that it was inlined at.")
@choice_options
def command(
    file: str, output: str, dialect: str | None, inlined: bool, arch: str | None, kernel: str | None, entry: int | None
) -> None:
    """Print a cubin as a source that assembles to the same bytes.

    FILE is a cubin, or a file that holds some. With --kernel, the source has only those kernels.
    """
    check_distinct(output, file)
    with reporting(file, "disassembling") as reporter:
        match = choose(entries_in(read_binary(file), ""), Choice(arch, kernel, entry), reporter)
        if dialect:
            write_output(output, [in_turingas(match.cubin, match.names, reporter).encode()])
            return
        cubin = match.cubin if kernel is None else subset(match.cubin, match.names)
        processes = processes_for(len(bytes(cubin)), _BYTES_PER_PROCESS)
        write_output(output, source_chunks(found_in(cubin, file), reporter, processes, inlined))
