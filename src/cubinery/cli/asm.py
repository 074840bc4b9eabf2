from __future__ import annotations

import sys

import click

from cubinery.cli.console import check_distinct, path_of, read_binary, reporting, write_output
from cubinery.source.sharing import processes_for
from cubinery.toolchain.assembler import Options, build, read_text
from cubinery.toolchain.inputs import SOURCE_LIMIT, decode_source

_BYTES_PER_PROCESS = 4_000_000


@click.command("asm")
@click.argument("file")
@click.option("-o", "--output", required=True, metavar="OUT", help="The cubin to write, or - for standard output.")
@click.option("--arch", metavar="A", help="The target, where the source names none.")
@click.option("--no-check", is_flag=True, help="Do not look for hazards.")
@click.option("--reschedule", is_flag=True, help="Work out every control code, the given ones too.")
@click.option("--allow-python", is_flag=True, help="Run the Python in a turingas source.")
@click.option("--keep-mercury", is_flag=True, help="Keep the Mercury sections of an edited cubin (sm_100 and later).")
def command(
    file: str, output: str, arch: str | None, no_check: bool, reschedule: bool, allow_python: bool, keep_mercury: bool
) -> None:
    """Build a cubin from a source. Hazards are reported, but the cubin is still written."""
    if output == "-" and sys.stdout.isatty():
        raise click.UsageError("a cubin cannot be written to a terminal")
    check_distinct(output, file)
    options = Options(arch, keep_mercury, reschedule, allow_python)
    with reporting(file, "assembling") as reporter:
        data = read_binary(file, SOURCE_LIMIT)
        text = read_text(decode_source(data), path_of(file), options)
        processes, data = processes_for(len(data), _BYTES_PER_PROCESS), b""
        built = build(text, options, reporter, processes)
        check_distinct(output, *{place.file for place in built.source.text.places.values()} - {""})
        if not no_check:
            from cubinery.toolchain.checker import report_findings

            report_findings(built, reporter)
    write_output(output, [bytes(built.cubin)])
    sys.exit(0)  # so that nothing is freed first
