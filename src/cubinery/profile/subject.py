"""The kernel that is profiled, and what the reports need to know beyond a profile's public figures."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cubinery.analysis.flow import Flow
from cubinery.analysis.function_flow import flow_of
from cubinery.arch.chips import Chip, chip_named, chip_of
from cubinery.arch.compatibility import check_suits
from cubinery.arch.target import target
from cubinery.binary.attributes import Id
from cubinery.binary.functions import functions_of
from cubinery.binary.names import brief
from cubinery.cycles.costs import StepCosts
from cubinery.cycles.estimates import CycleEstimate
from cubinery.cycles.occupancy import Occupancy
from cubinery.diagnostics import Error, did_you_mean, one_of
from cubinery.toolchain.choosing import Choice
from cubinery.toolchain.cubin import Cubin, Kernel, elf_of, source_map_of


class Subject(NamedTuple):
    cubin: Cubin
    kernel: Kernel
    chip: Chip
    flow: Flow
    declares_block: bool

    def source(self, offset: int) -> str:
        """The line that an instruction was assembled from, if the cubin knows it."""
        return source_map_of(self.cubin).line(self.kernel.name, offset).strip()

    def occupancy(self, threads: int, shared_bytes: int) -> Occupancy:
        """On the chip, whose limits may not be those of the cubin's target."""
        is_stand_in = self.chip.target == chip_of(self.kernel.arch).target
        kernel = self.kernel if is_stand_in else replace(self.kernel, arch=self.chip.target)
        found = kernel.occupancy(threads, shared_bytes)
        if not found.blocks:
            raise Error(
                f"a block of {threads} threads of {brief(kernel.name)} does not fit on the {self.chip.name}",
                f"it has too many {' and '.join(found.limited_by)}".replace("many shared", "much shared"),
            )
        return found


class Background(NamedTuple):
    subject: Subject
    costs: StepCosts
    focus: CycleEstimate  # of the launch, or else of the main loop, or else of the way through
    issues: dict[int, float]  # of each instruction in that
    loop: CycleEstimate | None  # the main loop in its steady state
    shared_bytes: int


def _kernel_called(name: str | None, cubin: Cubin) -> Kernel:
    if name is not None and not isinstance(name, str):
        raise Error(f"a kernel is found by its name, not by {name!r}")
    names = [each.name for each in cubin.kernels]
    found = [each for each in cubin.kernels if each.name == name]
    found = found or [each for each in cubin.kernels if Choice(kernel=name).matches(each.name)]
    if len(found) > 1:
        raise Error(f"{len(found)} kernels match", f"name one: {one_of(brief(each.name) for each in found)}")
    if not found:
        hint = did_you_mean(name or "", names, f"use {one_of(map(brief, names))}" if names else "")
        raise Error(f"the cubin has no kernel {name or ''}".rstrip(), hint)
    return found[0]


def chip_for(arch: str, name: str | Chip | None) -> Chip:
    if name is None:
        return chip_of(arch)
    chip = chip_named(name)
    try:
        check_suits(arch, chip.target)
    except Error:
        if chip.target != chip_of(arch).target:
            hint = f"build it for {chip.target}, or use the {chip_of(arch).name}"
            raise Error(f"code for {arch} does not run on the {chip.name}", hint) from None
    return chip


def subjects(cubin: Cubin, names: Sequence[str | None], chip: str | Chip | None) -> Iterator[Subject]:
    kernels = [_kernel_called(name, cubin) for name in names]
    functions = {each.name: each for each in functions_of(elf_of(cubin))}
    found, machine = chip_for(cubin.arch, chip), target(cubin.arch)
    for kernel in kernels:
        function = functions[kernel.name]
        declares_block = any(each.id in (Id.MAX_THREADS, Id.REQNTID) for each in function.attributes)
        yield Subject(cubin, kernel, found, flow_of(function, machine), declares_block)


def subject_of(cubin: object, name: str | None, chip: str | Chip | None, verb: str) -> Subject:
    """From a user's arguments."""
    if not isinstance(cubin, Cubin | bytes | bytearray | memoryview | str | os.PathLike):
        raise Error(f"cannot {verb} a {type(cubin).__name__}", "give a Cubin, its bytes or its path")
    return next(subjects(cubin if isinstance(cubin, Cubin) else Cubin(cubin), [name], chip))  # type: ignore[arg-type]
