"""Each mistake stops a run with its own message, and the nearest correct code does not."""

import contextlib
import os
import random
import signal
import threading

import numpy as np
import pytest
from emulator_support import fault, ptx, run, sass, with_words
from support import built

import cubinery
from cubinery.binary.reader import read
from cubinery.emulator import launch
from cubinery.emulator.linking import words_of

LOAD = "[B------:R-:W1:-:S02] LDG.E R4, [R2.64]"
ODD = "LOP3.LUT P0, RZ, R0, 0x1, RZ, 0xc0, !PT"
COPY = "[B------:R-:W-:-:S01] LDGSTS.E [R5+{}], [R2.64]; [B------:R-:W0:-:S01] LDGDEPBAR"
# The code with a hole; what makes it wrong, and right; and the message.
HAZARDS = {
    "stall": (
        "[B------:R-:W-:-:S0{}] FADD R4, R0, R0; FMUL R5, R4, R4",
        3,
        4,
        "R4 is read 3 cycles after it was written",
    ),
    "stall across a branch": (
        "[B------:R-:W-:-:S01] ISETP.EQ.AND P0, PT, R0, 0x1, PT; [B------:R-:W-:Y:S{:02}] BRA on; EXIT; on:; @P0 EXIT",
        11,
        12,
        "P0 is read 12 cycles after it was written, and needs 13",
    ),
    "stall round a loop": (
        "MOV R5, RZ; again:; @P1 MOV R4, RZ; IADD3 R5, R5, 0x1, RZ; ISETP.LT.AND P0, PT, R5, 0x3, PT;"
        "[B------:R-:W-:-:S0{}] ISETP.EQ.AND P1, PT, R0, RZ, PT; [B------:R-:W-:-:S05] @P0 BRA again",
        7,
        8,
        "P1 is read 12 cycles",
    ),
    "stall in other threads": (
        f"{ODD}; [B------:R-:W-:-:S01] @P0 FADD R4, R0, R0; @{{}}P0 FMUL R5, R4, R4",
        "",
        "!",
        "thread (1, 0, 0)",
    ),
    "stall in a later round's threads": (
        "MOV R5, RZ; again:; ISETP.EQ.AND P0, PT, R5, {}, PT; [B------:R-:W-:-:S01] @P0 FADD R4, R0, R0;"
        "FMUL R6, R4, R4; IADD3 R5, R5, 0x1, RZ; ISETP.LT.AND P1, PT, R5, 0x9, PT; @P1 BRA again",
        8,
        9,
        "R4 is read 1 cycle after",
    ),
    "wait": (f"{LOAD}; [B{{}}:R-:W-:Y:S15] MOV R5, R4", "0-2345", "-1----", "wait for scoreboard 1"),
    "wait too soon": (
        "[B------:R-:W1:-:S0{}] LDG.E R4, [R2.64]; [B-1----:R-:W-:Y:S15] MOV R5, R4",
        1,
        2,
        "R4 is read while it may still be being written",
    ),
    "upper half": ("[B------:R-:W1:-:S02] LDS.64 R4, [RZ]; MOV R7, R{}", 5, 6, "R5 is read while"),
    "overwriting a result": (f"{LOAD}; MOV R{{}}, RZ", 4, 5, "R4 is overwritten while it may still be being written"),
    "overwriting a source": (
        "[B------:R{}:W-:-:S02] STG.E [R2.64], R0; [B--2---:R-:W-:Y:S15] MOV R0, RZ",
        "-",
        2,
        "give that instruction a read scoreboard",
    ),
    "only shared loads keep their order": (
        "{0} R5, {1}; [B------:R-:W1:-:S02] {0} R4, {1}; [B-1----:R-:W-:Y:S15] MOV R6, R5",
        ("LDG.E", "[R2.64]"),
        ("LDS", "[RZ]"),
        "R5 is read while",
    ),
    "counted wait": (
        "[B------:R-:W1:-:S02] LDS R4, [RZ]; [B------:R-:W1:-:S02] LDS R5, [RZ]; DEPBAR.LE SB1, 0x1; MOV R6, R{}",
        5,
        4,
        "R5 is read while",
    ),
    "load in other threads": (f"{ODD}; {LOAD.replace('LDG', '@P0 LDG')}; @{{}}P0 MOV R4, RZ", "", "!", "lane 1)"),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name):
    text, *fillings, message = HAZARDS[name]
    wrong, right = (sass(text.format(*each if isinstance(each, tuple) else [each]) + "; EXIT") for each in fillings)
    assert message in fault(wrong)
    run(right)
    run(wrong, hazards=False)


def test_a_fault_names_everything():
    assert fault(sass(f"ISETP.LT.AND P0, PT, R0, 0x25, PT; @P0 EXIT; {LOAD}; MOV R5, R4; EXIT"), 64).splitlines() == [
        "R4 is read while it may still be being written: wait for scoreboard 1, at least 2 cycles after it is raised",
        "  at k+0x0060 (line 7): MOV R5, R4",
        "  in block (0, 0, 0), thread (37, 0, 0) (warp 1, lane 5)",
        "  written by k+0x0050 (line 6): LDG.E R4, [R2.64]",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("STG.E [R2.64+0x4], R0", "byte 128 of an allocation of 128 bytes"),
        ("STG.E [R2.64+-0x4], R0", "byte -4 of an allocation of 128 bytes"),
        ("STG.E.U8 [R2.64+0x4], R0", "thread (31, 0, 0)"),
        ("CS2R R2, SRZ; LD.E R4, [R2.64]", "reads 4 bytes at 0x0 of global memory: no allocation is near it"),
        ("MOV R3, 0xffffffff; RED.E.ADD [R2.64], R0", "out-of-bounds access: the thread updates 4 bytes"),
        ("LDG.E.64 R4, [R2.64]", "misaligned access: the thread reads 8 bytes"),
        ("STS [0x3fc], R0; STS.U8 [0x400], R0", "writes 1 byte at 0x400 of shared memory: the block has 1,024 bytes"),
        ("LDS R4, [R0.X4+-0x4]", "at 0xfffffffc of shared memory"),
        ("LDS.128 R4, [R0.X8]", "misaligned access: the thread reads 16 bytes at 0x8 of shared"),
        ("SHF.L.U32 R4, R0, 0x4, RZ; LDSM.16.M88.2 R4, [R4+0x310]", "thread (15, 0, 0)"),
        ("MOV R1, c[0x0][0x28]; STL [R1+-0x4], R0; STL [R1], R0", "STL [R1], R0"),
        ("SHF.L.U32 R4, R0, 0x8, RZ; LDC R4, c[0x0][R4]", "at 0x200 of constant memory: bank 0 has"),
        ("MOV R40, RZ", "R40 is beyond the 32 registers that the kernel declares"),
        ("BPT.TRAP 0x1", "the kernel trapped"),
        ("BRA 0x100000", "where no instruction is"),
        ("BRA 0x50", "the thread ran out of the code"),
        ("MOV R4, 0x4; MOV R5, RZ; RET.ABS.NODEC R4 0x0", "a jump to 0x4"),
        (f"{ODD}; @P0 HMMA.1688.F32 R4, R8, R10, R4", "needs the whole warp, but lanes 0x55555555"),
        ("MOV R4, 0x21; MOV R5, RZ; BAR.SYNC 0x0, R4", "a barrier for 33 threads"),
        ("FSWZADD R4, R0, R0, PPPPPPPP", "FSWZADD is not emulated"),
        ("ATOMG.E.SAFEADD.64.STRONG.GPU PT, R4, [R2.64], R4", "ATOMG with this set of modifiers is not emulated"),
        ("BRA.INC 0x40", "BRA with .INC is not emulated"),
        ("FLO.U32 R4, P1, R0", "P1 in that place is not emulated"),
        ("MOV R4, c[0x0][0xf0]", "the driver's constant c[0x0][0xf0] is not emulated"),
        ("S2R R4, SR_AFFINITY", "S2R with SR_AFFINITY is not emulated"),
        ("BAR.SYNC 0x1, 0x40", "32 threads from thread 0 on: waiting for barrier 1 at k+0x0030"),
        (f"{ODD}; @P0 BRA on; BAR.SYNC 0x0; on:; WARPSYNC 0xffffffff", "waiting for lanes 0xffffffff"),
        (f"{ODD}; @P0 BAR.SYNC 0x1; BAR.SYNC 0x0", "other threads of the warp are waiting at barrier 1"),
        ("again:; BRA again", "used up its budget of 10,000 warp-instructions"),
    ],
)
def test_fault(text, message):
    assert message in fault(sass(f"{text}; EXIT"), budget=10_000)


def test_what_is_not_emulated_matters_only_if_it_is_reached():
    assert run(sass("STG.E [R2.64], R0; EXIT; FSWZADD R4, R0, R0, PPPPPPPP")).tolist() == list(range(32))


@pytest.mark.parametrize(
    ("first", "between", "second", "message"),
    [
        ("STS [R0.X4], R0", "NOP", "LDS R4, [R5.X4]", "race: the thread"),
        ("STS [R0.X4], R0", "BAR.SYNC 0x0", "LDS R4, [R5.X4]", ""),
        ("LDS R4, [R5.X4]", "NOP", "STS [R0.X4], R0", "race: the thread"),
        ("LDS R4, [R5.X4]", "BAR.SYNC 0x0", "STS [R0.X4], R0", ""),
        ("STS [R0.X4], R0", "ISETP.LT.AND P0, PT, R0, 0x20, PT; @P0 EXIT; BAR.SYNC 0x0", "LDS R4, [R5.X4]", ""),
        ("STS [RZ], R0", "NOP", "NOP", "warp 0 writes there"),
        ("LDS R4, [RZ]", "ISETP.LT.AND P0, PT, R0, 0x20, PT; @P0 EXIT", "STS [RZ], R0", "warp 0 reads there"),
        ("STS.U8 [R0], R0", "NOP", "LDS.U8 R4, [R0]", ""),
        ("STS [R0.X4], R0", "BAR.SYNC 0x1, 0x20", "LDS R4, [R5.X4]", "warp 0 reads there at k+0x0060"),
        ("ATOMS.ADD RZ, [RZ], R0", "NOP", "ATOMS.MAX RZ, [RZ], R0", ""),
        ("ATOMS.ADD RZ, [RZ], R0", "NOP", "LDS R4, [RZ]", "race: the thread updates"),
    ],
)
def test_races(first, between, second, message):
    cubin = sass(f"LOP3.LUT R5, R0, 0x20, RZ, 0x3c, !PT; {first}; {between}; {second}; EXIT")
    run(cubin, 64)
    if message:
        assert message in fault(cubin, 64, races=True)
    else:
        run(cubin, 64, races=True)


def test_reading_a_copy_before_its_group_is_waited_for():
    text = f"SHF.L.U32 R5, R0, 0x2, RZ; {COPY.format('0x0')}; {COPY.format('0x80')}; DEPBAR.LE SB0, 0x1;"
    run(sass(f"{text} LDS R4, [R5]; EXIT"), races=True)
    assert "race with a copy" in fault(sass(f"{text} LDS R4, [R5+0x80]; EXIT"), races=True)


@pytest.mark.parametrize(("kind", "base"), [("S", "0x100"), ("L", "c[0x0][0x28]")])
def test_uninitialised_reads(kind, base):
    text = f"MOV R1, {base}; ST{kind} [R1+-0x4], R0; LD{kind} R4, [R1+-{{}}]; EXIT"
    run(sass(text.format("0x4")), blocks=2, uninitialised=True)
    run(sass(text.format("0x8")))
    assert "uninitialised read" in fault(sass(text.format("0x8")), uninitialised=True)


def test_a_register_that_holds_nothing_matters_once_it_is_stored():
    text = "ULDC.64 UR4, c[0x0][0x118]; FADD R4, R0, R{}; FMUL R5, R9, R9; STG.E [R2.64], R4 {{desc=UR4}}; EXIT"
    run(sass(text.format(0)), uninitialised=True)
    assert "uninitialised read: R4" in fault(sass(text.format(8)), uninitialised=True)


def test_the_fault_is_that_of_the_first_block_whichever_core_finds_one(monkeypatch):
    """Block 1 takes far longer to reach its fault than the later ones."""
    monkeypatch.setattr(launch, "cores", lambda: 4)
    cubin = sass(
        "[B------:R-:W0:-:S02] S2R R4, SR_CTAID.X; [B0-----:R-:W-:Y:S15] ISETP.LT.AND P0, PT, R4, 0x2, PT;"
        "SEL R5, RZ, 0x100000, !P0; again:; IADD3 R5, R5, -0x1, RZ; ISETP.GT.AND P0, PT, R5, RZ, PT; @P0 BRA again;"
        "ISETP.EQ.AND P0, PT, R4, RZ, PT; @P0 EXIT; BPT.TRAP 0x1"
    )
    assert "in block (1, 0, 0)" in fault(cubin, blocks=50)


@pytest.mark.parametrize("blocks", [1, 8])
def test_ctrl_c_stops_a_kernel_that_never_ends(blocks):
    cubin, before = sass("again:; BRA again"), threading.active_count()
    fault(cubin, budget=1)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            run(cubin, blocks=blocks, budget=1 << 32)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert threading.active_count() == before


@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
def test_damaged_code_can_only_raise_an_error(target):
    rng, elf = random.Random(target), read(built("several.cu", target))
    scan = "ld.global.u32 r0, [buffer]; bar.sync 0; shfl.sync.idx.b32 r0, r0, i, 31, -1; atom.add.u32 r1, [buffer], r0;"
    start = words_of(read(ptx(scan, target)).named(".text.k").data)[:12]
    pool = start + [word for section in elf.sections if section.is_code for word in words_of(section.data)]
    finished = 0
    for _ in range(int(os.environ.get("CUBINERY_MUTANTS", 60))):
        words = [*start, *rng.choices(pool, k=4)]
        for index in rng.sample(range(len(words)), 2):
            words[index] ^= 1 << rng.randrange(128) | 1 << rng.randrange(16, 72)
        checks = {name: rng.random() < 0.3 for name in ("hazards", "races", "uninitialised")}
        with contextlib.suppress(cubinery.Error):
            run(with_words(words, target, 255), 70, 2, np.arange(99, dtype=np.uint32), budget=5000, **checks)
            finished += 1
    assert finished
