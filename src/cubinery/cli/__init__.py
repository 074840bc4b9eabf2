"""The `cubinery` command: the only code that prints. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import sys
from typing import Any

import click

from cubinery import __version__
from cubinery.cli.streams import standard_streams
from cubinery.diagnostics import Error

_JOBS = {
    "Read": ("info", "extract", "disasm", "diff", "explain"),
    "Edit and write": ("asm", "patch", "kernel", "lsp"),
    "Run, and find bugs": ("check", "run", "exec", "selftest"),
    "Measure, and make faster": ("bench", "profile", "optimize", "triton", "tune"),
}
_QUICK = ("disasm", "asm", "check")  # unless they run a user's Python, the interpreter need not take itself apart
_COMMANDS = [name for names in _JOBS.values() for name in names]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"cubinery.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for job, names in _JOBS.items():
            commands = ((name, self.get_command(ctx, name)) for name in names)
            with formatter.section(job):
                formatter.write_dl(
                    [(name.ljust(width), each.get_short_help_str(200)) for name, each in commands if each]
                )

    def invoke(self, ctx: click.Context) -> Any:
        from cubinery.cli.console import show_error

        try:
            return super().invoke(ctx)
        except Error as error:
            show_error(error)
            sys.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="cubinery %(version)s")
def cubinery() -> None:
    """A workbench for NVIDIA machine code (SASS), Volta to Blackwell."""


def main() -> None:
    if sys.argv[1:2] != ["triton"]:  # which runs a user's script
        gc.set_threshold(1_000_000, 100, 100)  # a job makes millions of objects, and keeps them
        atexit.register(gc.freeze)  # or a tenth of the time goes on collecting them
    try:
        with standard_streams():
            cubinery(prog_name="cubinery")
    except SystemExit as end:
        if sys.argv[1:2] and sys.argv[1] in _QUICK and "--allow-python" not in sys.argv and isinstance(end.code, int):
            os._exit(end.code)
        raise
