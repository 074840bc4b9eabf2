"""Sharing the six scoreboards must not make a pipelined loop wait for loads that it has only just issued."""

import re

import pytest
from support import built, errors_of, lines_of

import cubinery


def shortest_wait(k, mnemonic):
    """The fewest instructions, going round the loop, between such a load and a wait for its board."""
    cubin = k.assemble("sm_80")
    assert errors_of(cubin) == []
    lines = lines_of(cubin)
    end = next(at for at, line in enumerate(lines) if " BRA " in line)
    loop = lines[int(lines[end].split()[-1], 16) // 16 : end + 1]
    loads = [(at, re.search(r":W(.)", line)[1]) for at, line in enumerate(loop) if mnemonic in line]
    return min(
        next(step for step, line in enumerate((loop * 2)[at + 1 :], 1) if board in line[:8])
        for at, board in loads
        if board != "-"
    )


@pytest.mark.parametrize(("mnemonic", "products"), [("LDS", 8), ("LDG.E", 40)])
def test_two_batches_in_turn(mnemonic, products):
    """While one batch is used, a load at a time, the other is loaded in the first half of that time."""
    k = cubinery.Builder("k")
    values, sums, address, goes_on = k.reg("values", 2, 8), k.reg("sums", 8), k.reg("address", 2), k.pred("goes_on")
    k.CS2R(address, "SRZ")
    k.place(top := k.label())
    for batch in range(2):
        work, loads = cubinery.InstructionStream(), cubinery.InstructionStream()
        for index, (used, loaded) in enumerate(zip(values[batch], values[1 - batch], strict=True)):
            getattr(loads, mnemonic)(loaded, [(address[0] if mnemonic == "LDS" else address) + 4 * index])
            for step in range(products):
                work.FFMA(sums[step % 8], used, used, sums[step % 8])
        k += work.interleave(loads, every=products // 2)
    k.BRA(top, when=goes_on)
    k.EXIT()
    assert shortest_wait(k, mnemonic) > 4 * products


@pytest.mark.filterwarnings("ignore::cubinery.CubinWarning")
@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_a_collective_ends_only_once_its_shuffle_has(arch):
    theirs = cubinery.disassemble(built("divergent.cu", arch))
    for source in (theirs, cubinery.disassemble(cubinery.assemble(theirs, reschedule=True))):
        pairs = re.findall(r":W(.):.*SHFL.*\n(?:\..*\n)*.*\[B(.{6}):.*ENDCOLLECTIVE", source)
        assert pairs and all(board != "-" and board in waits for board, waits in pairs)
