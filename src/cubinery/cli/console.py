"""What the commands share: messages, progress, input and output."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import click

from cubinery.binary.containers import Buffer
from cubinery.diagnostics import MOST_SHOWN, Diagnostic, Error
from cubinery.files import write_file
from cubinery.tables import aligned
from cubinery.toolchain.cubin import Reporter, about
from cubinery.toolchain.inputs import read_file, read_stream, reading
from cubinery.toolchain.library import STREAM_LIMIT, map_file

_Command = TypeVar("_Command", bound=Callable[..., None])
_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_PATIENCE = 0.5  # seconds before progress is shown


def show(diagnostic: Diagnostic) -> None:
    label = f"{diagnostic.severity}: "
    before, _, after = str(diagnostic._replace(file=diagnostic.file or "cubinery")).partition(f": {label}")
    colour = click.style(label, fg=_COLOURS.get(diagnostic.severity), bold=True)
    click.echo(f"{before}: {colour}{after}", err=True, color=False if os.environ.get("NO_COLOR") else None)


def show_error(error: Error) -> None:
    for diagnostic in error.diagnostics[:MOST_SHOWN]:
        show(diagnostic)
    if len(error.diagnostics) > MOST_SHOWN:
        click.echo(f"and {len(error.diagnostics) - MOST_SHOWN} more", err=True)


def show_table(rows: Sequence[Sequence[str]], left: int | None, indent: int = 0) -> None:
    """The first row is the titles. Only column `left` is set to the left; with None, all are."""
    for at, line in enumerate(aligned(rows, range(len(rows[0])) if left is None else [left])):
        click.secho(" " * indent + line, dim=at == 0 or None)


def display_name(path: str) -> str:
    return "<stdin>" if path == "-" else path


def path_of(file: str) -> Path | None:
    return None if file == "-" else Path(file)


@contextmanager
def reporting(path: str, activity: str) -> Iterator[Reporter]:
    """A reporter for work on one file. On a terminal, long work shows how far it has come."""
    start, shown, count = time.monotonic(), "", 0

    def draw(line: str) -> None:
        nonlocal shown
        if line != shown:
            click.echo(f"\r{' ' * len(shown)}\r{line}", err=True, nl=False)
            shown = line

    def progress(fraction: float) -> None:
        if time.monotonic() - start > _PATIENCE and sys.stderr.isatty():
            draw(f"{activity} {fraction:.0%}")

    def warn(diagnostic: Diagnostic) -> None:
        nonlocal count
        draw("")
        if (count := count + 1) <= MOST_SHOWN:
            show(diagnostic._replace(file=diagnostic.file or display_name(path)))

    try:
        with about(display_name(path)):
            yield Reporter(warn, progress)
    finally:
        draw("")
        if count > MOST_SHOWN:
            click.echo(f"and {count - MOST_SHOWN} more", err=True)


def read_input(path: str, limit: int) -> bytes:
    if path != "-":
        return read_file(path, limit)
    with reading():
        return read_stream(sys.stdin.buffer, limit)


def read_binary(path: str, limit: int | None = None) -> Buffer:
    return read_input(path, limit or STREAM_LIMIT) if path == "-" else map_file(path, limit)


def choice_options(command: _Command) -> _Command:
    """The options that choose among the cubins of a file."""
    command = click.option("--entry", type=int, metavar="N", help="Only this entry, as `info` numbers them.")(command)
    command = click.option("--kernel", metavar="GLOB", help="Only kernels of this name, mangled or not.")(command)
    return click.option("--arch", metavar="A", help="Only this target; sm_90 takes in sm_90a.")(command)


def check_distinct(output: str, *inputs: str) -> None:
    for path in inputs if output != "-" else ():
        with suppress(OSError, ValueError):  # a name that cannot be looked up is reported when it is opened
            if path != "-" and Path(output).is_file() and Path(output).samefile(path):
                raise Error("the output would overwrite the input", "choose another name", file=output)


def write_output(path: str | Path, chunks: Iterable[bytes | memoryview], mode: int | None = None) -> None:
    """A file takes its name only once it is whole. `-`, a pipe or a device is simply written to."""
    if path == "-":
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
    else:
        write_file(path, chunks, mode)
