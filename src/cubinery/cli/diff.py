from __future__ import annotations

import json
import sys
from collections.abc import Sequence

import click

from cubinery.binary.functions import functions_of
from cubinery.binary.names import brief, brief_symbol
from cubinery.cli.console import path_of, read_binary, reporting
from cubinery.diagnostics import Error, one_of, printable
from cubinery.source.comparing import IGNORABLE, Listed, listing
from cubinery.source.printer import Printer
from cubinery.toolchain.assembler import Options, build, read_text
from cubinery.toolchain.choosing import Choice, choose
from cubinery.toolchain.cubin import Cubin, elf_of, source_lines_of, target_of
from cubinery.toolchain.differ import Change, changes
from cubinery.toolchain.inputs import decode_source, is_source
from cubinery.toolchain.library import entries_in

FORMAT_VERSION = 1
_CONTEXT = 2


def _listings(file: str, choice: Choice) -> tuple[Cubin, dict[str, list[Listed]]]:
    with reporting(file, "reading") as reporter:
        data = read_binary(file)
        if is_source(data):
            options, quiet = Options(choice.arch), reporter._replace(warn=lambda _: None)
            data = bytes(build(read_text(decode_source(data), path_of(file), options), options, quiet).cubin)
        elf = elf_of(cubin := choose(entries_in(data, ""), choice, reporter).cubin)
        printer = Printer(elf, target_of(elf))
        return cubin, {
            each.name: listing(printer, each, source_lines_of(cubin, reporter.warn, elf))
            for each in functions_of(elf)
            if choice.matches(each.name)
        }


def _show(first: Sequence[Listed], second: Sequence[Listed], found: Sequence[Change]) -> None:
    shown = 0
    for change, following in zip(found, [*found[1:], None], strict=True):
        start = max(change.first.start - _CONTEXT, shown)
        if start > shown or change is found[0]:
            click.secho(f"@@ {16 * change.first.start:#x} {16 * change.second.start:#x} @@", fg="cyan")
        shown = min(change.first.stop + _CONTEXT, following.first.start if following else len(first))
        for mark, colour, lines in (
            (" ", None, first[start : change.first.start]),
            ("-", "red", first[change.first.start : change.first.stop]),
            ("+", "green", second[change.second.start : change.second.stop]),
            (" ", None, first[change.first.stop : shown]),
        ):
            for line in lines:
                remark = f"  // {line.source}" if line.source and colour else ""
                click.secho(f"{mark} {line}{remark}", fg=colour)


def _choices(archs: Sequence[str], kernels: Sequence[str], entries: Sequence[int]) -> list[Choice]:
    if max(len(archs), len(kernels), len(entries)) > 2:
        raise click.UsageError("give --arch, --kernel and --entry once for both files, or twice for one each")
    return [
        Choice(archs[at] if archs else None, kernels[at] if kernels else None, entries[at] if entries else None)
        for at in (0, -1)
    ]


def _prove(
    files: Sequence[str], cubins: Sequence[Cubin], pairs: Sequence[Sequence[str]], alone: list[list[str]], as_json: bool
) -> bool:
    from cubinery.toolchain.proving import proof_of

    proofs = [proof_of(cubins[0], one, cubins[1], other) for one, other in pairs]
    if as_json:
        kernels = [{"first": one, "second": other, **vars(it)} for (one, other), it in zip(pairs, proofs, strict=True)]
        rest = {"only_first": alone[0], "only_second": alone[1]}
        click.echo(json.dumps({"format": FORMAT_VERSION, "kernels": kernels, **rest}))
    else:
        for (_, other), proof in zip(pairs, proofs, strict=True):
            click.echo(f"{printable(brief(other))}: {proof}")
        for file, names in zip(files, alone, strict=True):
            for name in names:
                click.echo(printable(f"{brief(name)}: not proved: it is only in {file}"))
    return bool(proofs) and all(proofs) and not any(alone)


@click.command("diff")
@click.argument("first")
@click.argument("second")
@click.option("--arch", "archs", multiple=True, metavar="A", help="The target; given twice, one for each file.")
@click.option("--kernel", "kernels", multiple=True, metavar="GLOB", help="The kernels; given twice, one for each file.")
@click.option("--entry", "entries", multiple=True, type=int, metavar="N", help="The entry; given twice, one for each.")
@click.option("--ignore", multiple=True, type=click.Choice(IGNORABLE), help="What not to compare. It may be repeated.")
@click.option("--prove", is_flag=True, help="Prove that they compute the same, and that SECOND has no hazard.")
@click.option("--json", "as_json", is_flag=True, help="Print the differences as JSON.")
def command(
    first: str,
    second: str,
    archs: list[str],
    kernels: list[str],
    entries: list[int],
    ignore: list[str],
    prove: bool,
    as_json: bool,
) -> None:
    """Compare kernels, instruction by instruction.

    Each file is a cubin, a source or a file that holds cubins. Kernels are paired by name, unless each side has
    just one. The exit status is 1 if they differ; with --prove, if any pair is not proved.
    """
    if prove and ignore:
        raise click.UsageError("a proof ignores nothing")
    (old, ours), (new, theirs) = map(_listings, (first, second), _choices(archs, kernels, entries))
    pairs = [(*ours, *theirs)] if len(ours) == len(theirs) == 1 else [(name, name) for name in ours if name in theirs]
    if not pairs and (ours or theirs):
        raise Error(
            "the files have no kernel in common",
            f"choose one of each with --kernel twice: {one_of([*ours, *theirs], 4)}",
        )
    alone = [
        [name for name in side if all(name != pair[at] for pair in pairs)] for at, side in enumerate((ours, theirs))
    ]
    if prove:
        sys.exit(0 if _prove((first, second), (old, new), pairs, alone, as_json) else 1)
    results = [(one, other, changes(ours[one], theirs[other], ignore)) for one, other in pairs]
    if as_json:
        described = [
            {
                "first": one,
                "second": other,
                "changes": [
                    {"removed": [str(ours[one][at]) for at in a], "added": [str(theirs[other][at]) for at in b]}
                    | {
                        "sources": sorted(
                            {*(ours[one][at].source for at in a), *(theirs[other][at].source for at in b)} - {""}
                        )
                    }
                    for a, b in found
                ],
            }
            for one, other, found in results
        ]
        click.echo(
            json.dumps(
                {"format": FORMAT_VERSION, "kernels": described, "only_first": alone[0], "only_second": alone[1]}
            )
        )
    else:
        for one, other, found in (result for result in results if result[2]):
            for mark, file, name in ("---", first, one), ("+++", second, other):
                click.secho(printable(f"{mark} {file}: {brief_symbol(name)}"), bold=True)
            _show(ours[one], theirs[other], found)
        for file, names in zip((first, second), alone, strict=True):
            for name in names:
                click.echo(printable(f"only in {file}: {name}"))
    sys.exit(1 if any(alone) or any(found for _, _, found in results) else 0)
