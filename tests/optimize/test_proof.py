"""The proof, against the emulator: nothing that changes a result may be proved."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support import SWEEP, built, refusal, replaced, run, sections, source_of

import cubinery
from cubinery.arch.forms import CONTROL_LOW, CONTROL_MASK, GUARD_LOW, REUSE_MASK
from cubinery.arch.target import target
from cubinery.binary.functions import functions_of
from cubinery.isa.effects import STATEMENT, effects_table
from cubinery.optimize import prove
from cubinery.proof.equivalence import check_equivalent
from cubinery.proof.programs import NotProved
from cubinery.search.respelling import respelled
from cubinery.search.webs import named_registers
from cubinery.toolchain.cubin import elf_of
from tools.tables.recipe import code_words

WORDS = np.random.default_rng(0).integers(0x3E000000, 0x40000000, 4096, np.uint32)
HEAD = ".param x, ptr\n.shared tile, u32[64]\nS2R R0, SR_TID.X\nMOV R2, x[0]\nMOV R3, x[1]\nLDG.E R4, [R2.64]\n"


def result(cubin, name, hazards):
    out = np.zeros((64, 8), np.uint32)
    try:
        device = cubinery.device("emulator", hazards=hazards, budget=100_000)
        device.load(cubin)[name].launch(1, 64, WORDS.copy(), out, 5)
    except cubinery.Error as error:
        return str(error)
    return out.tobytes()


def mutate(words, rng, machine):
    at, effects = rng.randrange(len(words)), effects_table(machine).of

    def fields(index):
        known = effects[words[index] & STATEMENT]
        return list(named_registers(known, words[index])) if known.layout else []

    kind = rng.choice(["move", "move", "register", "rename", "bit", "drop", "copy", "guard", "respell"])
    near = min(max(at + rng.randint(-6, 6), 0), len(words) - 1)
    if kind == "move":
        words.insert(near, words.pop(at))
    elif kind == "register" and fields(at):
        field = rng.choice(fields(at)).field
        words[at] = words[at] & ~field.mask | field.place(rng.randrange(min(field.ones, 24)))
    elif kind == "rename" and (own := [each for each in fields(at) if each.field.kind == "R"]):
        old, new = rng.choice(own).first, rng.randrange(2, 28)
        for index in range(at, min(at + rng.randint(1, 12), len(words))):
            for field in (each.field for each in fields(index) if each.first == old):
                words[index] = words[index] & ~field.mask | field.place(new)
    elif kind == "respell":
        words[at] = (respelled(words[at], machine) or words[at]) & STATEMENT | words[at] & CONTROL_MASK
        words[at] ^= rng.choice([0, 1 << rng.randrange(32, 80)])
    elif kind == "bit":
        words[at] ^= 1 << rng.randrange(CONTROL_LOW)
    elif kind == "guard":
        words[at] = words[at] & ~(15 << GUARD_LOW) | rng.choice([0, 1, 7, 8, 9]) << GUARD_LOW
    else:
        words[at] = words[near] if kind == "copy" else words[at] & CONTROL_MASK | 0x7918


def mutants(image, name, rng, count, change):
    code = sections(image)[f".text.{name}"]
    original = [int.from_bytes(code[at : at + 16], "little") for at in range(0, len(code), 16)]
    used = max(at for at, word in enumerate(original) if word & 0xFFF != 0x918)
    while count:
        words = original[:used]
        change(words, rng)
        if words != original[:used]:
            count -= 1
            yield cubinery.Cubin(
                image.replace(code, b"".join(it.to_bytes(16, "little") for it in words + original[used:]))
            )


def difference(*cubins):
    one, other = ({*cubinery.disassemble(each).replace(".reuse", "").splitlines()} for each in cubins)
    return sorted(each[26:70] for each in one ^ other if "[B" in each)


def function(cubin, name):
    elf = elf_of(cubin)
    return elf, next(each for each in functions_of(elf) if each.name == name)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("name", ["tiled", "tangled"])
def test_no_mutant_that_changes_a_result_is_proved(name, arch):
    """Without the checker, which would turn down most of them for their control codes."""
    image, machine = built("run/loops.cu", arch), target(arch)
    original, expected, proved = function(cubinery.Cubin(image), name), result(image, name, True), 0
    assert isinstance(expected, bytes)

    def change(words, rng):
        words[:] = [each & ~REUSE_MASK for each in words]
        mutate(words, rng, machine)

    for mutant in mutants(image, name, random.Random(arch), 4000 if SWEEP else 340, change):
        try:
            check_equivalent(original, function(mutant, name), machine)
        except NotProved:
            continue
        found, proved = result(mutant, name, False), proved + 1
        assert found == expected or not prove(image, mutant, name), (difference(image, mutant), str(found)[:300])
        assert found == expected or isinstance(found, str), difference(image, mutant)
    assert proved > 20


@pytest.mark.parametrize("name", ["tiled", "tangled"])
def test_no_control_code_that_faults_is_proved(name):
    image, outcomes = built("run/loops.cu"), set()
    expected = result(image, name, True)

    def change(words, rng):
        words[rng.randrange(len(words))] ^= 1 << CONTROL_LOW + rng.randrange(21)

    for mutant in mutants(image, name, random.Random(0), 1000 if SWEEP else 80, change):
        outcomes.add(is_proved := bool(prove(image, mutant, name)))
        assert not is_proved or result(mutant, name, True) == expected
    assert outcomes == {False, True}


def kernel(text):
    return cubinery.assemble(HEAD + text.replace("|", "\n") + "\nSTG.E [R2.64], R5\nEXIT\n", "sm_80")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("FADD R5, R4, R0", "FADD R7, R0, R4|MOV R5, R7"),
        ("LEA R5, R4, R0, 3", "IMAD.SHL.U32 R6, R4, 8, RZ|IADD3 R5, R0, R6, RZ"),
        ("LDS R6, [R0]|LDS R7, [R0+4]|FMUL R5, R6, R7", "LDS R6, [R0+4]|LDS R7, [R0]|FMUL R5, R7, R6"),
        ("BAR.SYNC 0|FMUL R5, R4, R4", "FMUL R5, R4, R4|BAR.SYNC 0"),
        (
            "ISETP.LT.AND P0, PT, R0, 9, PT|@P0 MOV R5, 1|@!P0 MOV R5, 2",
            "ISETP.LT.AND P3, PT, R0, 9, PT|MOV R5, 2|@P3 MOV R5, 1",
        ),
        (
            "MOV R5, R0|a:|FMUL R6, R4, R4|FADD R5, R5, R6|FSETP.LT.AND P0, PT, R5, 9, PT|@P0 BRA a",
            "MOV R8, R0|FMUL R6, R4, R4|a:|FADD R8, R8, R6|FSETP.LT.AND P1, PT, R8, 9, PT|@P1 BRA a|MOV R5, R8",
        ),
    ],
)
def test_edits_that_are_proved(first, second):
    assert str(prove(kernel(first), kernel(second))) == "proved"


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ("FADD R6, R4, R0|FADD R5, R6, R2", "FADD R6, R0, R2|FADD R5, R6, R4", "FADD R6, R0, R2"),
        ("FMUL R6, R4, R0|FADD R5, R6, R4", "FFMA R5, R4, R0, R4", "FFMA"),
        ("STS [R0], R4|LDS R5, [R0+4]", "LDS R5, [R0+4]|STS [R0], R4", "LDS"),
        ("STS [R0], R4|BAR.SYNC 0|MOV R5, R4", "BAR.SYNC 0|STS [R0], R4|MOV R5, R4", "STS"),
        ("MOV R5, R4", "LDG.E R6, [R2.64+0x10000]|MOV R5, R4", "0x10000"),
        ("STS [R0], R4|MOV R5, R4", "MOV R5, R4", "STS"),
        ("LDG.E R5, [R2.64+8]", "LDG.E P6, R5, [R2.64+8]", "LDG"),
        (
            "LDS R5, [R0]|a:|LDS R5, [R0]|ISETP.EQ.AND P0, PT, R5, RZ, PT|@P0 BRA a",
            "LDS R5, [R0]|a:|ISETP.EQ.AND P0, PT, R5, RZ, PT|@P0 BRA a",
            "ISETP",
        ),
        (  # they agree for two iterations
            "MOV R5, R0|MOV R6, R0|MOV R7, R0|a:|MOV R5, R6|MOV R6, R7|FADD R7, R7, R4|"
            "FSETP.LT.AND P0, PT, R7, 9, PT|@P0 BRA a",
            "MOV R5, R0|MOV R6, R0|MOV R7, R0|a:|MOV R6, R7|FADD R7, R7, R4|FSETP.LT.AND P0, PT, R7, 9, PT|@P0 BRA a",
            "STG",
        ),
        ("MOV R5, R4", "ISETP.LT.AND P0, PT, R0, 9, PT|@P0 EXIT|MOV R5, R4", "branches differ"),
        ("LDS.64 R6, [R0]|MOV R5, R7", "LDS.64 R7, [R0] {unchecked}|MOV R5, R8", "R7 is misaligned"),
        ("MOV R5, R4", ".param y, u32|MOV R5, R4", "parameters differ"),
    ],
)
def test_edits_that_are_not(first, second, named):
    proof = prove(kernel(first), kernel(second))
    assert not proof and str(proof).startswith("not proved: ") and named in proof.reason


def test_a_wait_for_copies_is_part_of_the_meaning():
    copy = "LDGSTS.E [R0], [R2.64]|[B------:R-:W0:-:S02] LDGDEPBAR|[B{}-----:R-:W-:-:S02] BAR.SYNC 0|MOV R5, R4"
    assert "does not wait" in prove(kernel(copy.format(0)), kernel(copy.format("-"))).reason


@pytest.mark.parametrize("file", ["divide.cu", "tabled.cu", "divergent.cu", "run/loops.cu"])
def test_new_control_codes_are_proved(file):
    again = cubinery.assemble(source_of(file), reschedule=True)
    assert [str(prove(built(file), again, each.name)) for each in again.kernels] == ["proved"] * len(again.kernels)


def test_calls_follow_moved_code():
    image = built("run/loops.cu")
    editor = next(each for each in cubinery.Cubin(image).kernels if each.name == "tangled").edit()
    editor.insert("NOP", before=editor.instructions[2])
    assert prove(image, editor.cubin(), "tangled")


def test_the_command(folder):
    source = source_of("saxpy.cu")
    Path("a.cubin").write_bytes(built("saxpy.cu"))
    Path("wrong.sass").write_text(replaced(source, "FFMA", "FFMA.RZ"))
    Path("hasty.sass").write_text(re.sub(r"\[B--2---(.*FFMA)", r"[B------\1", source))
    Path("raw.sass").write_text(
        replaced(source, r"\[B[^\]]*\] (/\*\w+\*/) FFMA.*", r".raw 0x000fc000000000000000000000007fff ;")
    )
    assert run("diff", "--prove", "a.cubin", "a.cubin").output == "saxpy: proved\n"
    output = run("diff", "--prove", "a.cubin", "wrong.sass", status=1).output
    assert output.startswith("saxpy: not proved: nothing in the first matches `FFMA.RZ R7,")
    [found] = json.loads(run("diff", "--prove", "--json", "a.cubin", "hasty.sass", status=1).stdout)["kernels"]
    assert (found["is_proved"], found["offset"], "missing-wait" in found["reason"]) == (False, 0xC0, True)
    assert "no table knows" in run("diff", "--prove", "raw.sass", "raw.sass", status=1).output
    assert "3 kernels match" in refusal(prove, built("run/loops.cu"), built("run/loops.cu"))


def test_a_branch_into_the_middle_of_an_instruction_is_not_proved():
    right = kernel("ISETP.LT.AND P0, PT, R0, 9, PT|MOV R5, R4|@P0 BRA a|MOV R5, R0|a:")
    isa, image = cubinery.instruction_set(right.arch), bytes(right)
    word = next(each.word for each in map(isa.decode, code_words(image)) if each.mnemonic == "BRA" and each.guard)
    wrong = image.replace(word.to_bytes(16, "little"), (word | 1 << 34).to_bytes(16, "little"))
    assert wrong != image and "names no instruction" in prove(right, wrong).reason
