"""Whole-process time and memory, beside NVIDIA's tools on the same files. docs/performance.md has the results."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from math import inf
from pathlib import Path

import click

import cubinery
from tools import nvidia
from tools.compiler import compile_cuda

CUBINERY = Path(sys.executable).with_name("cubinery")
Command = Sequence[str | Path]


def measure(command: Command) -> tuple[float, float]:
    """Seconds, and the most private memory in MB. Pages of a mapped file are not private."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(peak, int(status.partition("RssAnon:")[2].partition("kB")[0] or 0))
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, peak / 1000


def row(title: str, commands: Sequence[Command], rounds: int) -> None:
    """The first command is the peer. Rounds alternate, so that a busy moment slows all alike."""
    runs = [[measure(command) for command in commands] for _ in range(rounds)]
    best = [min(column) for column in zip(*runs, strict=True)]
    cells = [f"{seconds:.2f} s, {megabytes:,.0f} MB" for seconds, megabytes in best]
    cells[1:] = [
        f"{cell} ({best[0][0] / seconds:.1f}x)" for cell, (seconds, _) in zip(cells[1:], best[1:], strict=True)
    ]
    click.echo(f"| {title} | {' | '.join(cells)} |")


def cubin_row(name: str, cubin: bytes, rounds: int) -> None:
    count = sum(kernel.code_bytes for kernel in cubinery.Cubin(cubin).kernels) // 16
    Path("in.cubin").write_bytes(cubin)
    commands: list[Command] = [
        [nvidia.tool("nvdisasm"), "in.cubin"],
        [CUBINERY, "disasm", "in.cubin", "-o", "out.sass"],
        [CUBINERY, "asm", "out.sass", "-o", "out.cubin", "--no-check"],
        [CUBINERY, "check", "in.cubin"],
    ]
    row(f"{name}: {len(cubin) / 1e6:.3g} MB, {count:,} instructions", commands, rounds)
    if Path("out.cubin").read_bytes() != cubin:
        raise SystemExit(f"{name} did not come back the same")


def kernel_row(cubin: cubinery.Cubin, name: str, rounds: int) -> None:
    """Whole processes again, on one kernel with all its control codes left to the assembler."""
    Path("in.cubin").write_bytes(bytes(cubin))
    subprocess.run([CUBINERY, "disasm", "in.cubin", "--kernel", name, "-o", "one.sass"], check=True)
    subprocess.run(
        [CUBINERY, "asm", "one.sass", "-o", "one.cubin", "--no-check"], check=True, stderr=subprocess.DEVNULL
    )
    bare = re.sub(r"\[B[-0-5]{6}:.*?\]|\.reuse", "", Path("one.sass").read_text())
    Path("bare.sass").write_text(bare)
    Path("block.sass").write_text(
        re.sub(r"(?m)^\.end$", ".endschedule\n.end", re.sub(r"(?m)^.*/\*0000\*/", r".schedule\n\g<0>", bare))
    )
    commands: list[Command] = [[CUBINERY, "check", "one.cubin"]]
    commands += [[CUBINERY, "asm", each, "-o", "out.cubin", "--no-check"] for each in ("bare.sass", "block.sass")]
    count = next(each.code_bytes for each in cubin.kernels if each.name == name) // 16
    seconds = [min(measure(command)[0] for _ in range(rounds)) for command in commands]
    click.echo(f"| {count:,} | {' | '.join(f'{each:.2f} s' for each in seconds)} |")


def scheduling(cublas: Path, rounds: int) -> None:
    click.echo(
        "\n| Instructions in the kernel | `check` | Control codes | The same, and reordering |\n|---|---|---|---|"
    )
    files = (cublas, *nvidia.package("curand-12").rglob("libcurand.so.*"))
    cubins = [
        each.cubin()
        for file in files
        for each in cubinery.entries(file)
        if (each.kind, each.arch) == ("cubin", "sm_80")
    ]
    kernels = [(each, kernel) for each in cubins for kernel in each.kernels]
    for size in (1_000, 5_000, 50_000):
        cubin, kernel = min(kernels, key=lambda each: abs(each[1].code_bytes // 16 - size))
        kernel_row(cubin, kernel.name, rounds)


def largest(library: Path, arch: str | None, limit: float) -> cubinery.Entry:
    found = (each for each in cubinery.entries(library) if each.kind == "cubin" and arch in (None, each.arch))
    return max(found, key=lambda each: (size := len(each.read())) * (size < limit))


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True, help="The best of so many runs counts.")
def main(rounds: int) -> None:
    cublas, cublas_lt = (next(nvidia.package("cublas").rglob(f"{name}.so.*")) for name in ("libcublas", "libcublasLt"))
    saxpy = compile_cuda(Path(__file__).parent.parent / "tests/cuda/saxpy.cu", "sm_80").read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        click.echo("| Cubin | nvdisasm | `disasm` | `asm` | `check` |\n|---|---|---|---|---|")
        cubin_row("saxpy, sm_80", saxpy, rounds)
        for name, library, arch, limit in [
            ("cuBLAS", cublas, "sm_80", 7e6),
            ("cuBLAS", cublas, "sm_120", 7e6),
            ("cuBLASLt", cublas_lt, "sm_120", 7e6),
            ("cuBLASLt", cublas_lt, "sm_90", 7e6),
            ("cuBLASLt", cublas_lt, None, inf),
        ]:
            entry = largest(library, arch, limit)
            cubin_row(f"{name}, {entry.arch}", entry.read(), rounds if arch else 1)
        click.echo("\n| Library | `cuobjdump -lelf` | `info` |\n|---|---|---|")
        for library in (cublas, cublas_lt):
            commands: list[Command] = [[nvidia.tool("cuobjdump"), "-lelf", library], [CUBINERY, "info", library]]
            row(f"{library.name}: {library.stat().st_size / 1e6:.0f} MB", commands, rounds)
        scheduling(cublas, rounds)


if __name__ == "__main__":
    main()
