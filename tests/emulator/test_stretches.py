"""Hazards that are proved once: a run must end as it does when each instruction is checked every time."""

import random

import pytest
from emulator_support import fault, run, sass
from support import SWEEP

from cubinery.emulator import stretches
from cubinery.emulator.machine import Fault

FILLER = "[B------:R-:W-:-:S01] NOP;" * 12
WAIT = "[B-1----:R-:W-:Y:S15] NOP"
COPY = "[B------:R-:W-:-:S01] LDGSTS.E [R0], [R2.64]; [B------:R-:W0:-:S02] LDGDEPBAR"
# P0 is true in the eighth round alone, and P2 in the odd threads. A guard ends a stretch.
LOOP = """LOP3.LUT P2, RZ, R0, 0x1, RZ, 0xc0, !PT; SHF.L.U32 R0, R0, 0x2, RZ; MOV R1, RZ; again:;
ISETP.EQ.AND P0, PT, R1, 0x7, PT; IADD3 R1, R1, 0x1, RZ; ISETP.LT.AND P1, PT, R1, 0xa, PT; {}; @P1 BRA again; EXIT"""
LATE = {
    "a load before it": (f"[B------:R-:W1:-:S02] @P0 LDS R4, [RZ]; {FILLER} MOV R5, R4", "R4 is read while"),
    "a load within it": (f"{FILLER} [B------:R-:W1:-:S02] LDS R4, [RZ]; @P0 MOV R5, R4", "R4 is read while"),
    "a stall before it": (f"[B------:R-:W-:-:S01] @P0 MOV R4, RZ; MOV R5, R4; {FILLER}", "R4 is read 1 cycle"),
    "a stall within it": (f"{FILLER} [B------:R-:W-:-:S01] MOV R4, RZ; @P0 MOV R5, R4", "R4 is read 1 cycle"),
    "a shorter way to it": (
        f"[B------:R-:W-:-:S01] ISETP.EQ.AND P3, PT, R0, RZ, PT; [B------:R-:W-:-:S01] @P0 BRA on; NOP; @P4 NOP; on:;"
        f"SEL R5, RZ, RZ, P3; {FILLER}",
        "P3 is read 2 cycles",
    ),
    "a load before it in other threads": (
        f"PLOP3.LUT P3, PT, P0, P2, PT, 0xc3, 0x0; [B------:R-:W1:-:S02] @P3 LDS R4, [RZ]; {FILLER} @P2 MOV R5, R4;"
        f"{WAIT}",
        "R4 is read while",
    ),
    "a store within it": (
        f"{FILLER} [B------:R1:W-:-:S02] STS [R0], R4; @P0 MOV R4, RZ; {WAIT}",
        "R4 is overwritten while",
    ),
    "a load fewer, long before it": (
        "[B------:R-:W1:-:S02] LDS R4, [RZ]; @P0 BRA on; [B------:R-:W1:-:S02] @P4 LDS R6, [RZ]; on:;"
        f"BRA a; NOP; a:; BRA b; NOP; b:; BRA c; NOP; c:; {FILLER} DEPBAR.LE SB1, 0x1; MOV R5, R4",
        "R4 is read while",
    ),
    "an access within it": (
        f"SEL R4, RZ, 0x1000, !P0; {FILLER} [B------:R0:W-:-:S02] STS [R4], RZ; [B0-----:R-:W-:Y:S15] NOP",
        "at k+0x0160 (line 23): STS [R4], RZ",
    ),
}


@pytest.mark.parametrize("name", LATE)
def test_a_fault_of_a_late_round_is_found(name):
    body, message = LATE[name]
    assert message in fault(sass(LOOP.format(body)))
    run(sass(LOOP.replace("0x7", "0x77").format(body)))


def test_a_load_of_earlier_rounds_does_not_come_back():
    run(sass(LOOP.format(f"[B------:R-:W1:-:S02] @!P0 LDS R4, [RZ]; {FILLER} @P0 MOV R5, R4; {WAIT}")))


def test_a_warp_with_more_threads_is_checked_again():
    first = "ISETP.GT.AND P3, PT, R0, 0x0, PT; ISETP.LT.AND P3, PT, R0, 0x20, P3; @P3 EXIT;"
    body = (
        f"PLOP3.LUT P3, PT, P0, P2, PT, 0x80, 0x0; {FILLER} [B------:R-:W1:-:S02] LDS R4, [RZ]; @P3 MOV R5, R4; {WAIT}"
    )
    assert "(warp 1, lane 1)" in fault(sass(first + LOOP.format(body)), 64)


@pytest.mark.parametrize("wait", ["DEPBAR.LE SB0, 0x0", "[B0-----:R-:W-:Y:S15] NOP"])
def test_a_wait_within_it_ends_the_copies_of_every_round(wait):
    run(sass(LOOP.format(f"{COPY}; {FILLER} {wait}; [B------:R-:W1:-:S02] LDS R4, [R0]")), races=True)


def test_a_group_of_copies_that_outlasts_it_keeps_its_number():
    read = "[B0-----:R-:W-:Y:S15] @P0 NOP; [B------:R-:W1:-:S02] @P0 LDS R4, [R0]"
    run(sass(LOOP.format(f"{COPY}; {FILLER} {read}")), races=True)


def random_line(rng):
    a, b = rng.sample(range(4, 16), 2)
    text = rng.choice([f"IADD3 R{a}, R{b}, R1, RZ", f"LDS R{a}, [R0]", f"STS [R0], R{a}", "DEPBAR.LE SB1, 0x1", "NOP"])
    guard = rng.choice(["", "", "", "@P0 ", "@P0 ", "@P2 ", "@!P2 "])
    waits = "".join(rng.choice(f"{board}-") for board in range(2))
    boards = f"R{rng.choice('01-')}:W{rng.choice('01')}" if "LDS" in text else "R0:W-" if "STS" in text else "R-:W-"
    return f"[B{waits}----:{boards}:-:S0{rng.choice('1126')}] {guard}{text}"


def outcome(cubin):
    try:
        return run(cubin, 48).tolist()
    except Fault as error:
        return str(error)


@pytest.mark.parametrize("seed", range(40 if SWEEP else 2))
def test_random_loops_end_the_same(seed, monkeypatch):
    rng, faults = random.Random(seed), []
    for _ in range(100):
        lines = [random_line(rng) for _ in range(8)]
        lines[rng.randrange(8)] += ";[B------:R-:W-:-:S01] @P0 BRA on" * rng.randrange(2)
        lines[rng.randrange(8)] += ";on:"
        text = LOOP.format(";".join(lines)).replace("EXIT", "[B01----:R-:W-:Y:S15] STG.E [R2.64], R4; EXIT")
        if text.find("on:") < text.find("BRA on"):
            continue
        outcomes = []
        for shortest in (1, 1000):
            monkeypatch.setattr(stretches, "_SHORTEST", shortest)
            outcomes.append(outcome(sass(text)))
        assert outcomes[0] == outcomes[1], text
        faults.append(isinstance(outcomes[0], str))
    assert any(faults) and not all(faults)
