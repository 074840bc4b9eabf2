from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Collection, Iterator

import click

from cubinery.binary.names import brief_symbol
from cubinery.checks.faults import NOTES
from cubinery.cli.console import choice_options, display_name, path_of, read_binary, reporting
from cubinery.diagnostics import Diagnostic
from cubinery.toolchain.checker import Finding, in_binary, in_source
from cubinery.toolchain.choosing import Choice, matches, nothing_matches
from cubinery.toolchain.cubin import Reporter
from cubinery.toolchain.inputs import decode_source, is_source
from cubinery.toolchain.library import entries_in


def _found(
    file: str, choice: Choice, notes: Collection[str], allow_python: bool, reporter: Reporter
) -> Iterator[tuple[Finding, Diagnostic]]:
    data = read_binary(file)
    if is_source(data):
        from cubinery.toolchain.assembler import Options, build, read_text

        options = Options(choice.arch, allow_python=allow_python)
        built = build(read_text(decode_source(data), path_of(file), options), options, reporter)
        yield from (each for each in in_source(built, notes, reporter, may_fork=True) if choice.matches(each[0].kernel))
        return
    entries = entries_in(data, "")
    if next(matches(entries, choice, Reporter(lambda _: None)), None) is None:
        raise nothing_matches(entries, choice)
    for entry, finding in in_binary(data, choice, notes, reporter, may_fork=True):
        within = f", entry {entry}" if len(entries) > 1 else ""
        place = f"{display_name(file)}{within}: {brief_symbol(finding.kernel)}+{finding.offset:#x}"
        place += f" ({finding.source})" if finding.source else ""
        yield finding, Diagnostic(finding.message, f"{finding.hint} [{finding.check}]", finding.severity, place)


@click.command("check")
@click.argument("file")
@choice_options
@click.option("--notes", is_flag=True, help="Also report bank conflicts and needless stalls.")
@click.option("--allow-python", is_flag=True, help="Run the Python in a turingas source.")
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON.")
def command(
    file: str, arch: str | None, kernel: str | None, entry: int | None, notes: bool, allow_python: bool, as_json: bool
) -> None:
    """Look for hazards in a source, a cubin or a library. The exit status is 1 if there is an error."""
    counts, listed, unchecked = Counter[str](), [], ""
    wanted = NOTES if notes else () if as_json else ("unchecked",)
    with reporting(file, "checking") as reporter:
        later = []  # errors are shown first: only so many findings are
        for finding, shown in _found(file, Choice(arch, kernel, entry), wanted, allow_python, reporter):
            if finding.check == "unchecked" and not as_json:
                unchecked = f"{finding.message}: {finding.hint}"
                continue
            counts[finding.severity] += 1
            if as_json:
                listed.append(vars(finding))
            elif finding.severity == "error":
                reporter.warn(shown)
            else:
                later.append(shown)
        for shown in later:
            reporter.warn(shown)
    if as_json:
        click.echo(json.dumps({"format": 1, "findings": listed}, indent=1))
    else:
        click.echo(
            ", ".join(
                f"{counts[each]} {each}{'s' if counts[each] != 1 else ''}"
                for each in ("error", "warning", "note")[: 2 + notes]
            )
        )
        if unchecked:
            click.echo(unchecked)
    sys.exit(1 if counts["error"] else 0)
