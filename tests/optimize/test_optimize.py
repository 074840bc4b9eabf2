import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import built, errors_of, refusal, run

import cubinery
from cubinery import bench
from cubinery.arch.chips import chip_of
from cubinery.optimize import launches, optimize, prove
from cubinery.optimize.loops import LoopSearch
from cubinery.optimize.optimizing import Offsets
from cubinery.profile import profile
from cubinery.search import judging
from cubinery.search.rounds import Budget
from cubinery.selftest.plan import Context
from cubinery.selftest.steps.optimized import STEP
from cubinery.selftest.worker import run_here
from cubinery.toolchain.disassembler import subset
from cubinery.toolchain.lifting import lift
from cubinery.triton import saved_kernels
from tools import nvidia
from tools.optimizer import scheduled

WORDS = np.random.default_rng(0).integers(0x3E000000, 0x40000000, 4096, np.uint32)
# Each load waits for the one before, only because they all use one register.
CHAIN = "".join(f"LDS R4, [R0+{4 * at}]\nFFMA R5, R4, R4, R5\n" for at in range(8))
LOOP = """.param x, ptr
.shared tile, f32[256]
.launch_bounds 32
S2R R0, SR_TID.X
MOV R2, x[0]
MOV R3, x[1]
IMAD.WIDE R2, R0, 4, R2
LDG.E R5, [R2.64]
SHF.L.U32 R0, R0, 2, RZ
STS [R0], R5
STS [R0+128], R5
BAR.SYNC 0
MOV R6, 40
again:
{}
IADD3 R6, R6, -1, RZ
ISETP.NE.AND P0, PT, R6, RZ, PT
@P0 BRA again
STG.E [R2.64], R5
EXIT
"""
ALONE = {"block": 32, "shared_bytes": 100_000}


@cache
def slow():
    return cubinery.assemble(LOOP.format(CHAIN), "sm_80")


def output(cubin, name):
    cubinery.device("emulator", races=True).load(cubin)[name].launch(1, 128, WORDS, out := np.zeros((128, 8), "u4"), 7)
    return out.tobytes()


def test_a_false_dependence_goes():
    result = optimize(slow(), **ALONE, seconds=3)
    [loop], after = result.loops, profile(result.cubin, **ALONE)
    assert loop.after < 0.6 * loop.before and after.main_loop.cycles == loop.after
    assert loop.changes["renamed"] and next(iter(loop.saved)) == "shared memory"
    assert prove(slow(), result.cubin) and after.occupancy == profile(slow(), **ALONE).occupancy
    assert "by estimates" in str(result) and "proved" in str(result)
    assert (
        optimize(slow(), **ALONE, seconds=3).cubin == result.cubin != optimize(slow(), **ALONE, seconds=3, seed=1).cubin
    )


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["tiled", "tangled"])
def test_whatever_the_search_makes_is_right(name, arch):
    """Its proof is not asked, nor whether it is faster."""
    cubin = cubinery.Cubin(built("run/loops.cu", arch, "-lineinfo"))
    search = LoopSearch(lift(cubin, name).body(Offsets()), 0, judging.JudgedSite(chip_of(arch), 1, 4), 64)
    finalists = list(search.rounds(Budget(1), 1, 0))
    assert any(each.changes["moved"] and each.changes["renamed"] for each in finalists)
    for each in finalists:
        lifted = lift(cubin, name)
        lifted.write_back(each.body, lifted.function.parameters)
        image = cubinery.binary.writer.write(lifted.elf)
        assert output(image, name) == output(cubin, name) and not errors_of(image)
        assert str(prove(cubin, image, name)) == "proved"


def test_a_gain_that_rests_on_a_latency_is_dropped(monkeypatch):
    monkeypatch.setattr(judging.TimedLoop, "doubted", lambda _self, _site, doubt: 1.0)
    result = optimize(slow(), **ALONE, seconds=1)
    assert result.cubin == slow() and "is lost with other random delays" in result.loops[0].reason


def test_without_a_known_block_the_registers_stay_within_their_step():
    cubin = cubinery.assemble(LOOP.format(CHAIN).replace(".launch_bounds 32", ""), "sm_80")
    before, after = optimize(cubin, shared_bytes=100_000, seconds=1).registers
    assert -(-after // 8) == -(-before // 8)


def test_what_is_left_alone_says_why():
    image = built("run/loops.cu")
    result = optimize(image, "straight")
    assert (bytes(result.cubin), result.is_changed, result.reason) == (image, False, "it has no loop")
    assert "cannot be moved" in optimize(built("run/loops.cu", "sm_80", "-G"), "tiled").reason
    assert "seconds" in refusal(optimize, image, "tiled", seconds=0)
    assert "only time a launch" in refusal(optimize, image, "tiled", device="emulator")


def test_a_launch_is_emulated_and_timed_on_an_executor():
    x = np.ones(32, np.float32)
    with ThreadPoolExecutor(2) as pool:
        result = optimize(slow(), grid=1, arguments=[x], **ALONE, device="emulator", executor=pool, seconds=1)
    assert result.is_emulated and result.ratio.verdict == "faster" and result.ratio.estimated and (x == 1).all()


def test_the_device_has_the_last_word(monkeypatch):
    monkeypatch.setattr(launches, "compared", lambda *_: bench.Ratio("", "", 1.01, 0.99, 1.03, 0.95, False))
    result = optimize(slow(), grid=1, arguments=[np.ones(32, "f4")], **ALONE, device="emulator", seconds=1)
    assert result.cubin == slow() and "measured" in str(result)


def test_ctrl_c_keeps_the_best():
    cubin = cubinery.assemble(LOOP.format(CHAIN * 30), "sm_80")
    once = threading.Lock()

    def progress(fraction):
        if fraction and once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)

    result = optimize(cubin, **ALONE, progress=progress)
    assert result.stopped_by == "interrupt" and result.is_changed and prove(cubin, result.cubin)


def test_the_command(folder):
    Path("a.cubin").write_bytes(bytes(slow()))
    options = "--block=32", "--shared=100000", "--seconds=1"
    [found] = json.loads(run("optimize", "a.cubin", "-o", "b.cubin", "--json", *options).stdout)["kernels"]
    assert found["is_changed"] and run("diff", "--prove", "a.cubin", "b.cubin")
    assert "same bits" in run("optimize", "a.cubin", "-o", "b.cubin", *options, "f32[32]=1").output
    assert "overwrite" in run("optimize", "a.cubin", "-o", "a.cubin", status=1).output
    assert "does not exist" in run("optimize", "a.cubin", "-o", "no/b.cubin", status=1).output
    Path("c.cubin").write_bytes(built("run/loops.cu"))
    assert run("optimize", "c.cubin", "-o", "d.cubin", "--seconds=2").output.count("by estimates") == 3
    run("diff", "--prove", "c.cubin", "d.cubin")


def test_a_schedule_block_in_a_loop_is_searched():
    lines = "".join(
        f"LDS R{8 + at}, [R0+{4 * at}]\nMUFU.EX2 R{8 + at}, R{8 + at}\nFFMA R5, R{8 + at}, R5, R5\n" for at in range(24)
    )
    quick, searched = (
        cubinery.assemble(LOOP.format(f".schedule {it}\n{lines}.endschedule"), "sm_80") for it in ("quick", "")
    )
    assert prove(quick, searched) and bytes(searched) == bytes(
        cubinery.assemble(LOOP.format(f".schedule\n{lines}.endschedule"), "sm_80")
    )
    assert profile(searched, **ALONE).main_loop.cycles < profile(quick, **ALONE).main_loop.cycles


@pytest.mark.filterwarnings("ignore::cubinery.CubinWarning")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(("file", "block"), [("tiled.cu", 256), ("run/loops.cu", 128)])
def test_a_schedule_block_is_no_slower_than_ptxas(file, block, arch):
    (kernel,) = (each.name for each in cubinery.Cubin(built(file, arch)).kernels if each.name in ("product", "tiled"))
    cubin = subset(cubinery.Cubin(built(file, arch)), [kernel])
    before = profile(cubin, block=block).main_loop
    after = scheduled(cubin, before.start)
    assert prove(cubin, after) and profile(after, block=block).main_loop.cycles <= before.cycles_range[1]


@pytest.mark.filterwarnings("ignore::cubinery.CubinWarning")
@pytest.mark.parametrize("change", ["none", "in the source", "in the cubin"])
def test_a_loop_keeps_its_codes_only_if_its_function_is_sound_and_unedited(change, monkeypatch):
    monkeypatch.setattr("cubinery.passes.searching._fastest", lambda options, _: options[0])
    cubin = subset(cubinery.Cubin(built("tiled.cu", "sm_80")), ["product"])
    lines = cubinery.disassemble(cubin).splitlines()
    first, last = (next(at for at, each in enumerate(lines) if each.startswith(it)) for it in ("// loop", "// end of"))
    if change != "none":
        at = next(at for at in range(first, last) if "FFMA" in lines[at] and "[B------" not in lines[at])
        lines[at] = "[B------" + lines[at].partition("[B")[2][6:]
        cubin = cubinery.assemble("\n".join(lines))
        assert errors_of(cubin)
        lines = cubinery.disassemble(cubin).splitlines() if change == "in the cubin" else lines
    lines[first:last] = [".schedule afresh", *lines[first:last], ".endschedule"]
    result = cubinery.assemble("\n".join(lines))
    assert not errors_of(result) and (result == cubin) == (change == "none")


@pytest.mark.filterwarnings("ignore::cubinery.CubinWarning")
def test_afresh_drops_the_control_codes():
    coded = "[B------:R-:W-:-:S01] LDG.E R9, [R2.64]\n[B------:R-:W-:-:S01] FADD R10, R9, R9\n"
    kept = cubinery.assemble(LOOP.format(f".schedule\n{coded}.endschedule"), "sm_80")
    assert not errors_of(fresh := cubinery.assemble(LOOP.format(f".schedule afresh\n{coded}.endschedule"), "sm_80"))
    assert prove(kept, fresh) and bytes(kept) != bytes(fresh)
    assert "no option fresh" in refusal(cubinery.assemble, ".schedule fresh\n.endschedule\nEXIT\n", "sm_80")


@pytest.mark.slow
def test_triton_takes_a_replacement_until_the_kernel_changes(folder):
    script = """import sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
@triton.jit
def scale(x):
    tl.store(x, tl.load(x) * {})
kernel = triton.compile(triton.compiler.ASTSource(scale, {{"x": "*fp32"}}), target=GPUTarget("cuda", 80, 32))
open(sys.argv[1], "wb").write(kernel.kernel)
"""
    environment = os.environ | {"PYTHONPATH": str(nvidia.package("triton")), "TRITON_CACHE_DIR": "cache"}

    def loaded(factor, status=0):
        Path("script.py").write_text(script.format(factor))
        command = [sys.executable, "-m", "cubinery", "triton", "kernels", "script.py", "loaded"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else Path("loaded").read_bytes()

    original, [saved] = loaded(3), saved_kernels("kernels")
    assert (saved.name, saved.block, saved.path.read_bytes()) == ("scale", 128, original)
    edited = bytes(cubinery.assemble(cubinery.disassemble(original).replace("FMUL", "FMUL.RZ")))
    saved.replacement.write_bytes(edited)
    assert (
        loaded(3) == edited != loaded(5)
        and [each.read_bytes() for each in Path("cache").rglob("*.cubin")].count(original) == 1
    )
    assert run("info", "kernels").output.count("sm_80") == 3
    assert run("optimize", "kernels").output.count("it has no loop") == 2 and saved.replacement.read_bytes() == edited
    saved.replacement.write_bytes(built("saxpy.cu"))
    assert "are not the original's" in loaded(3, status=1)


def test_the_selftests_step(monkeypatch):
    monkeypatch.setenv("PATH", f"{nvidia.tool('ptxas').parent}{os.pathsep}{os.environ['PATH']}")
    [result] = run_here(STEP, Context("emulator", "sm_80", quick=True))
    assert result["status"] == "passed" and 0 < result["findings"]["estimated"] <= 1


@pytest.mark.filterwarnings("ignore::cubinery.CubinWarning")
@pytest.mark.parametrize(("start", "options"), [("MOV R10", "afresh"), ("IADD3 R11", "afresh, quick")])
def test_a_wait_on_a_way_round_is_not_lost_with_its_control_code(start, options):
    """The load is awaited at `out`, which does not lie between it and its use."""
    fill = "\n".join(f"[B------:R-:W-:-:S01] FFMA R{20 + at}, R{40 + at}, R{51 + at}, R{20 + at}" for at in range(8))
    tail = "\n".join(f"[B------:R-:W-:-:S01] IADD3 R{60 + at}, R{60 + at}, 0x1, RZ" for at in range(10))
    source = f"""[B------:R-:W-:Y:S15] ULDC.64 UR4, c[0x0][0x118]
    outer: [B------:R-:W-:Y:S06] MOV R10, RZ
    inner: [B------:R-:W-:Y:S05] @P0 BRA skip
    [B------:R-:W0:-:S02] LDG.E R4, [R2.64] {{desc=UR4}}
    [B------:R-:W-:Y:S05] @P1 BRA out
    [B0-----:R-:W-:-:S01] FADD R6, R4, R6
    skip: [B------:R-:W-:-:S01] FADD R5, R4, R5
    {fill}
    [B------:R-:W-:Y:S05] BRA inner
    out: [B0-----:R-:W-:-:S01] IADD3 R11, R11, 0x1, RZ
    {tail}
    [B------:R-:W-:Y:S05] @P2 BRA outer
    [B------:R-:W-:Y:S05] EXIT"""
    lines = cubinery.disassemble(cubin := cubinery.assemble(source, "sm_80")).splitlines()
    first, last = (next(at for at, each in enumerate(lines) if f"*/ {text}" in each) for text in (start, "EXIT"))
    lines[first:last] = [f".schedule {options}", *lines[first:last], ".endschedule"]
    assert not errors_of(cubin) and not errors_of(cubinery.assemble("\n".join(lines)))
