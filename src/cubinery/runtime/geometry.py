"""The sizes of a launch, held to the limits of the hardware and of the kernel."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, SupportsIndex

from cubinery.arch.target import target
from cubinery.binary.attributes import Id
from cubinery.binary.functions import ElfFunction
from cubinery.binary.names import brief
from cubinery.diagnostics import Error
from cubinery.runtime.backend import Dimensions
from cubinery.toolchain.cubin import Kernel

Sides = SupportsIndex | Sequence[SupportsIndex]
LARGEST = {"grid": (2**31 - 1, 65535, 65535), "block": (1024, 1024, 64), "cluster": (16, 16, 16)}


class Demands(NamedTuple):
    """What a kernel's attributes say of its launches."""

    block: Dimensions | None
    cluster: Dimensions | None
    needs_cluster: bool


def demands_of(function: ElfFunction) -> Demands:
    def sides(attribute_id: int) -> Dimensions | None:
        match next((each.values for each in function.attributes if each.id == attribute_id), None):
            case [int(x), int(y), int(z)]:
                return x, y, z
        return None

    is_explicit = any(each.id == Id.EXPLICIT_CLUSTER for each in function.attributes)
    return Demands(sides(Id.REQNTID), sides(Id.CTA_PER_CLUSTER), is_explicit)


def whole(value: SupportsIndex, what: str, least: int = 0) -> int:
    with suppress(TypeError):
        if operator.index(value) >= least:
            return operator.index(value)
    raise Error(f"{what} cannot be {value!r}", f"use an integer of {least} or more")


def triple(given: Sides, what: str, missing: int) -> Dimensions:
    try:
        sides = [operator.index(side) for side in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        sides = []
    if not 1 <= len(sides) <= 3:
        raise Error(f"the {what} cannot be {given!r}", "use an integer, or a tuple of up to three")
    x, y, z, *_ = *sides, missing, missing
    return x, y, z


def dimensions(given: Sides, what: str) -> Dimensions:
    sides = triple(given, what, 1)
    for axis, side, most in zip("xyz", sides, LARGEST[what], strict=True):
        if not 1 <= side <= most:
            raise Error(f"the {what}'s {axis} cannot be {side}", f"use 1 to {most}")
    return sides


def check_block(kernel: Kernel, demands: Demands, block: Dimensions) -> None:
    threads = math.prod(block)
    if demands.block not in (None, block):
        raise Error(f"{brief(kernel.name)} was built for a block of {demands.block}, not {block}")
    if threads > kernel.max_threads:
        raise Error(f"a block of {brief(kernel.name)} has at most {kernel.max_threads} threads, not {threads}")
    occupancy = kernel.occupancy(threads)
    if not occupancy.blocks and "registers" in occupancy.limited_by:
        most = max((count for count in range(32, threads, 32) if kernel.occupancy(count).blocks), default=0)
        raise Error(f"{threads} threads of {kernel.registers} registers do not fit in one block", f"use up to {most}")


def check_shared(kernel: Kernel, dynamic: int, limit: int) -> None:
    static = max(kernel.shared_bytes - target(kernel.arch).reserved_shared_bytes, 0)
    if static + dynamic > limit:
        raise Error(
            f"a block cannot have {static:,} static and {dynamic:,} dynamic bytes of shared memory",
            f"the limit for both is {limit:,}",
        )


def check_resident(kernel: Kernel, grid: Dimensions, block: Dimensions, dynamic: int, multiprocessors: int) -> None:
    most = multiprocessors * kernel.occupancy(math.prod(block), dynamic).blocks
    if math.prod(grid) > most:
        raise Error(
            f"a cooperative launch cannot have {math.prod(grid):,} blocks", f"the device holds {most:,} at once"
        )


def cluster_of(kernel: Kernel, demands: Demands, grid: Dimensions, given: Sides | None) -> Dimensions | None:
    cluster = demands.cluster if given is None else dimensions(given, "cluster")
    if demands.cluster not in (None, cluster):
        raise Error(f"{brief(kernel.name)} was built for a cluster of {demands.cluster}, not {cluster}")
    if cluster is None and demands.needs_cluster:
        raise Error(f"{brief(kernel.name)} must be launched in clusters", "give their size")
    if cluster and any(not side or blocks % side for blocks, side in zip(grid, cluster, strict=True)):
        raise Error(f"a grid of {grid} is not a whole number of clusters of {cluster}")
    return cluster
