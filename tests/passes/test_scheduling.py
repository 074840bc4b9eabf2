"""Control codes, order and registers that the assembler works out.

Order and allocation are judged by `trace`, which knows nothing of how they were chosen: it follows a program from
its start, naming each value by the instruction that made it, and lists what every instruction received. Two programs
that give the same list compute the same.
"""

import random
import re
from itertools import pairwise, product

import pytest
from support import (
    ask,
    assembled,
    built,
    errors_of,
    lines_of,
    refusal,
    replaced,
    run,
    source_of,
    statements_of,
    targets,
    words_of,
)

import cubinery
from cubinery.isa.control import Control
from tools.latencies.probes import probe_cubins
from tools.tables.recipe import Recipe

NAMES = ".shared tile, u32[4096]\n.reg s[10]\n.reg.64 d[3]\n.reg.128 q[2]\n.pred p[3]\n"
PINNED = ".shared tile, u32[4096]\n.reg s[10] = R0\n.reg.64 d[3] = R10\n.reg.128 q[2] = R16\n.pred p[3] = P0\n"
# Each has a number of its own, by which it is recognised afterwards.
TEMPLATES = [
    "FFMA {s}, {s}, {id}, {s}",
    "FFMA {s}, {s}, {id}, {s}",
    "IADD3 {s}, {s}, {id}, {s}",
    "@{p} IMAD {s}, {s}, {id}, {s}",
    "@!{p} MOV {s}, {id}",
    "IMAD.WIDE {d}, {s}, {id}, {d}",
    "DADD {d}, {d}, {id}",
    "ISETP.LT.AND {p}, PT, {s}, {id}, {p}",
    "SEL {s}, {s}, {id}, {p}",
    "LDS {s}, [{s} + {id}]",
    "LDS.128 {q}, [{s} + {id}]",
    "STS.64 [{s} + {id}], {d}",
    "LDL {s}, [{s} + {id}]",
    "STL [{s} + {id}], {s}",
    "SHFL.IDX PT, {s}, {s}, {s}, {id}",
]


def program(rng, length, branches):
    singles = [f"s[{at}]" for at in range(10)] + [f"d[{a}][{b}]" for a, b in product(range(3), range(2))]
    singles += [f"q[{a}][{b}]" for a, b in product(range(2), range(4))]
    pools = {
        "s": singles,
        "d": ["d[0]", "d[1]", "d[2]", "q[1][2]"],
        "q": ["q[0]", "q[1]"],
        "p": ["p[0]", "p[1]", "p[2]"],
    }
    lines = [f"MOV {name}, {{id}}" for name in singles] + [f"ISETP.NE.AND {p}, PT, RZ, {{id}}, PT" for p in pools["p"]]
    lines += [rng.choice(TEMPLATES) for _ in range(length)]
    for label in range(branches):
        lines.insert(rng.randint(27, len(lines)), f"l{label}:")
        lines.insert(rng.randint(27, len(lines)), f"@{{p}} BRA l{label}")
    lines.insert(rng.randint(27, len(lines)), "BAR.SYNC 0")
    filled = (
        re.sub(r"\{(\w+)\}", lambda m, at=at: str(16 * at + 48) if m[1] == "id" else rng.choice(pools[m[1]]), line)
        for at, line in enumerate(lines)
    )
    return "\n".join(filled)


def trace(cubin, seed):
    """Guards and branches go by chance, but alike for the same instruction and the same value of its predicate."""
    isa, words = cubinery.instruction_set(cubin.arch), words_of(cubin)
    state, found, at, visits = {}, [], 0, {}
    while visits.get("BRA", 0) < 12 and (instruction := isa.decode(words[at], 16 * at)).mnemonic != "EXIT":
        name, at = instruction.mnemonic, at + 1
        text = re.sub(r"\.reuse|\.MOV|\.SHL|\.IADD|\.U32", "", instruction.text)
        key = name if name in ("BRA", "BAR", "NOP") else re.sub(r"\b[RP]\d+", "", text)
        visits[key] = visits.get(key, 0) + 1
        inputs = {state.get(each) for each in instruction.reads}
        named = [
            state.get(each)
            for each in re.findall(r"\b[RP]\d+", text)
            if each in instruction.reads and each not in instruction.writes
        ]
        space = {"LDS": "shared", "STS": "shared", "LDL": "local", "STL": "local"}.get(name)
        guard = re.match(r"@(!?)(P\d)", text)
        runs = not guard or bool(guard[1]) != (
            random.Random(
                f"{seed}{state.get(guard[2])}{visits.get('BRA')}" if name == "BRA" else f"{seed}{state.get(guard[2])}"
            ).random()
            < 0.5
        )
        if name != "NOP" and runs:
            found.append(
                (
                    key,
                    visits[key],
                    sorted(map(str, inputs)),
                    bool(set(named) <= inputs),
                    state.get(space),
                    visits.get("BAR"),
                )
            )
            state |= {each: (key, visits[key], part) for part, each in enumerate(instruction.writes)}
            state |= {space: (key, visits[key])} if name in ("STS", "STL") else {}
            at = int(text.split()[-1], 16) // 16 if name == "BRA" else at
    return sorted(found, key=str)


@pytest.mark.parametrize("seed", range(24))
def test_order_and_registers_keep_every_dependence(seed):
    rng, target = random.Random(seed), ["sm_75", "sm_80", "sm_90", "sm_120"][seed % 4]
    code = program(rng, 80, branches=seed % 3 * 2)
    plain = cubinery.assemble(f"{PINNED}{code}\nEXIT", target)
    for names, body in (
        (NAMES, code),
        (PINNED, f".schedule\n{code}\n.endschedule"),
        (NAMES, f".schedule\n{code}\n.endschedule"),
    ):
        cubin = cubinery.assemble(f"{names}{body}\nEXIT", target)
        assert statements_of(cubin) != statements_of(plain)
        assert [trace(cubin, way) for way in range(3)] == [trace(plain, way) for way in range(3)]
        assert [
            each for each in cubinery.check(cubin) if each.severity != "note" and each.check != "uninitialised"
        ] == []
        assert cubinery.assemble(f"{names}{body}\nEXIT", target) == cubin


def test_the_trace_notices_a_swap_and_a_shared_register():
    code = ["MOV R0, 1", "MOV R1, 2", "STS [R0 + 16], R1", "LDS R2, [R0 + 32]", "IADD3 R3, R0, 3, R2", "EXIT"]
    swapped, shared = [*code[:2], code[3], code[2], *code[4:]], [line.replace("R2", "R0") for line in code]
    traces = [trace(cubinery.assemble("\n".join(each), "sm_80"), 0) for each in (code, swapped, shared)]
    assert traces[1] != traces[0] != traces[2]


@pytest.mark.parametrize("seed", range(8))
def test_bare_lines_among_given_ones_are_safe(seed):
    rng, target = random.Random(seed), ["sm_80", "sm_120"][seed % 2]
    lines = cubinery.disassemble(cubinery.assemble(f"{PINNED}{program(rng, 60, 2)}\nEXIT", target)).split("\n")
    extra = statements_of(cubinery.assemble(f"{PINNED}{program(rng, 12, 0)}\nEXIT", target))[27:-1]
    for line in extra:
        lines.insert(rng.choice([at for at, each in enumerate(lines) if "*/" in each][:60]), line)
    assert errors_of(assembled("\n".join(lines))[0]) == []


def test_a_neighbour_changes_only_where_a_bare_line_needs_it():
    source = replaced(
        source_of("saxpy.cu"), r"\[B--2---:R-:W-:Y:S05\](.*\n)", r"[B--2---:R-:W-:-:S01]\1MUFU.EX2 R7, R7\n"
    )
    cubin, notes = assembled(replaced(source, r"Y:S13", "Y:S02"))
    assert re.findall(r"(\d+):5: note: changed this control code to (\S+), which line 36 needs", notes) == [
        ("35", "[B--2---:R-:W-:-:S06]"),
        ("37", "[B-1----:R-:W-:-:S01]"),
    ]
    assert [error.split(":")[0] for error in errors_of(cubin)] == ["saxpy+0x50"]  # that hazard was given


@pytest.mark.parametrize("target", ["sm_75", "sm_120"])
def test_any_one_control_code_can_be_left_out(target):
    source = run(
        "disasm",
        "-",
        "--kernel",
        cubinery.Cubin(built("several.cu", target)).kernels[0].name,
        stdin=built("several.cu", target),
    ).stdout
    codes = list(re.finditer(r"\[B[-0-5]{6}:.*?\](?=.*\*/ (?!NOP))", source))
    assert len(codes) > 20
    for code in codes[:80]:
        assert errors_of(assembled(source[: code.start()] + source[code.end() :])[0]) == [], code


def test_uniform_registers_are_not_shared_across_a_divergent_branch():
    code = ".ureg u, v\nUMOV v, 1\n@P0 BRA other\nUMOV u, 7\nMOV R0, u\nEXIT\nother: MOV R0, v\nEXIT"
    found = statements_of(cubinery.assemble(code, "sm_80"))
    assert found[0].split()[1] != found[2].split()[1]


def stall_cycles(cubin):
    return sum(
        Control.of(word).stall or 16
        for kernel in cubinery.Cubin(cubin).kernels
        for word in words_of(cubin, kernel.name)
    )


@pytest.mark.parametrize("target", targets())
def test_rescheduled_compiler_code_is_safe(target):
    originals = [built(name, target) for name in ("saxpy.cu", "several.cu", "offsets.cu", "pointers.cu")]
    rebuilt = [assembled(cubinery.disassemble(each), reschedule=True)[0] for each in originals]
    assert [error for each in rebuilt for error in errors_of(each)] == []
    assert originals != rebuilt
    # This guards against needless stalls. It is no measure of speed: ptxas also writes issue intervals into its counts.
    assert sum(map(stall_cycles, rebuilt)) <= 1.03 * sum(map(stall_cycles, originals))


@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
def test_a_dependent_chain_gets_ptxass_own_distances(target):
    """With nothing to put between its instructions, ptxas shows the latencies themselves: ours must not be shorter."""
    recipe = Recipe.of(target)
    original = next(probe_cubins(recipe.variant, recipe.ptxas))
    rebuilt = assembled(cubinery.disassemble(original), reschedule=True)[0]
    isa, pairs = cubinery.instruction_set(target), []
    for name in ("k0", "k4", "k13"):
        theirs, ours = words_of(original, name), words_of(rebuilt, name)
        for at, (one, other) in enumerate(zip(theirs[:-1], ours, strict=False)):
            first, second = isa.decode(one), isa.decode(theirs[at + 1])
            if first.mnemonic in ("LOP3", "FFMA", "HFMA2") and set(first.writes) & set(second.reads):
                pairs.append((Control.of(one).stall, Control.of(other).stall))
    assert len(pairs) > 40
    assert sum(theirs == ours for theirs, ours in pairs) > 0.8 * len(pairs)


def test_a_long_latency_is_bridged_with_nops():
    code = "CS2R R0, SRZ\nCS2R R2, SRZ\nHMMA.16816.F32 R4, R0, R2, RZ\nFADD R8, R4, R4\nEXIT"
    assert lines_of(cubinery.assemble(code, "sm_80"))[2:4] == [
        "[B------:R-:W-:Y:S15] HMMA.16816.F32 R4, R0, R2, RZ",
        "[B------:R-:W-:Y:S09] NOP",
    ]


def outer_product(declarations, block=False, depth=1):
    loads = "".join(f"LDS.128 {name}[{at}], [{16 * at}]\n" for name in "ab" for at in (0, 4))
    body = "".join(f"FFMA c[{8 * i + j}], a[{i}], b[{j}], c[{8 * i + j}]\n" for i, j in product(range(8), repeat=2))
    zeros = "".join(f"MOV c[{at}], RZ\n" for at in range(64))
    stores = "".join(f"STS{'.128' * block} [{16 * at}], c[{at}]\n" for at in range(0, 64, 4 if block else 1))
    inner = f".schedule\n{(loads + body) * depth}.endschedule\n" if block else loads + body
    return f".shared tile, f32[512]\n.reg a[8], b[8], c[64]\n{declarations}{zeros}{inner}{stores}EXIT"


@pytest.mark.parametrize("block", [False, True])
def test_an_outer_product_has_no_bank_conflict(block):
    cubin = cubinery.assemble(outer_product("", block), "sm_80")
    products = [line for line in lines_of(cubin) if "FFMA" in line]
    previous = [""] * 3
    for line in products:
        sources = line.split(", ")[1:]
        fetched = {
            int(re.search(r"\d+", each)[0])
            for each, kept in zip(sources, previous, strict=True)
            if kept != each.split(".")[0] + ".reuse"
        }
        assert len(fetched) < 3 or len({each % 2 for each in fetched}) == 2, line
        previous = sources
    assert sum(".reuse" in line for line in products) >= 56
    assert cubin.kernels[0].registers <= 88


def test_loads_go_early_and_are_spread():
    arithmetic = "".join(f"FFMA R{at}, R64, R65, R{at}\n" for at in range(64))
    loads = "".join(f"LDS R{70 + at}, [R66 + {4 * at}]\n" for at in range(6))
    found = statements_of(cubinery.assemble(f".schedule\n{arithmetic}{loads}.endschedule\nEXIT", "sm_80"))
    places = [at for at, line in enumerate(found) if line.startswith("LDS")]
    assert places[0] == 0
    assert places[-1] < 40
    assert all(later - earlier > 2 for earlier, later in pairwise(places))


def test_nothing_crosses_a_clock_read():
    code = ["FADD R0, R1, R1", "CS2R.32 R2, SR_CLOCKLO", "LDS R3, [R1]", "CS2R R4, SR_CLOCKLO", "LDL R6, [R1]", "EXIT"]
    assert statements_of(cubinery.assemble(".schedule\n" + "\n".join(code) + "\n.endschedule", "sm_80")) == code


@pytest.mark.parametrize(("policy", "expected"), [("never", "--------"), ("3", "--Y--Y--"), ("stalls", "------Y-")])
def test_yield_policies(policy, expected):
    code = "".join(f"FADD R{at}, R{at + 20}, R{at + 40}\n" for at in range(7)) + "FADD R9, R6, R6\nEXIT"
    assert (
        "".join(line[15] for line in lines_of(cubinery.assemble(f".yield {policy}\n{code}", "sm_80"))[:8]) == expected
    )


def test_over_the_cap_it_says_what_is_live():
    text = refusal(cubinery.assemble, outer_product(".max_registers 72\n"), "sm_80")
    assert "error: too many registers: 80 are live here, and 70 are free of the 72 that it may declare" in text
    assert "they are a (8), b (8), c (64)" in text
    assert cubinery.assemble(outer_product(".max_registers 82\n", True, 2), "sm_80").kernels[0].registers == 82
    compares = "".join(f"ISETP.NE.AND p[{at}], PT, R0, {at}, PT\n" for at in range(8))
    uses = "".join(f"@p[{at}] EXIT\n" for at in range(8))
    assert "too many predicates: 8 are live here" in refusal(
        cubinery.assemble, f".pred p[8]\n{compares}{uses}EXIT", "sm_80"
    )


def test_uniform_registers_and_predicates():
    code = ".ureg n\n.ureg.64 wide\n.upred more\nUMOV n, 4\nUIMAD.WIDE wide, n, n, URZ\n"
    code += "UISETP.NE.AND more, UPT, wide[1], n, UPT\n@more UMOV n, 5\nMOV R0, n\nEXIT"
    assert statements_of(cubinery.assemble(code, "sm_90"))[1:4] == [
        *("UIMAD.WIDE UR4, UR6, UR6, URZ", "UISETP.NE.AND UP0, UPT, UR5, UR6, UPT", "@UP0 UMOV UR6, 0x5")
    ]


def distance(lines, first, second):
    start = next(at for at, line in enumerate(lines) if first in line)
    end = next(at for at, line in enumerate(lines) if second in line and at > start)
    return sum(int(line[18:20]) for line in lines[start:end])


@pytest.mark.parametrize(("target", "cycles"), [("sm_75", 5), ("sm_80", 6), ("sm_90", 6), ("sm_120", 6)])
@pytest.mark.parametrize("between", ["", "IADD3 R5, R0, 1, RZ"])
@pytest.mark.parametrize("after", ["LDS R4, [R0]", "STS [R0], R0", "LDG.E R4, [R2.64]", "S2R R4, SR_TID.X", "EXIT"])
def test_the_gap_after_a_barrier(target, cycles, between, after):
    """The figures are NAK's."""
    lines = lines_of(
        assembled(f"BAR.SYNC{'.DEFER_BLOCKING' * (target != 'sm_75')} 0\n{between}\n{after}\nEXIT", target)[0]
    )
    assert cycles <= distance(lines, "BAR", after.split()[0]) <= cycles + bool(between)


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_120"])
def test_an_mbarrier_is_waited_for_before_the_barrier_that_publishes_it(target):
    lines = lines_of(assembled("SYNCS.EXCH.64 URZ, [UR4], UR6\nBAR.SYNC 0\nEXIT", target)[0])
    start, barrier = (Control.of(word) for word in map(cubinery.instruction_set(target).encode, lines[-3:-1]))
    assert barrier.wait_mask == 1 << start.write


@pytest.mark.parametrize(
    ("target", "code", "waits"),
    [
        ("sm_80", "LDG.E R4, [R2.64]\nLDG.E R2, [R6.64]", True),
        ("sm_90", "LDG.E R4, [R2.64]\nLDG.E R2, [R6.64]", False),
        ("sm_90", "LDC R4, c[0x0][R0]\nLDC R4, c[0x0][R1]", True),
        ("sm_90", "LDS R4, [R0]\nLDS R4, [R1]", False),
    ],
)
def test_a_queue_keeps_its_order_only_where_ptxas_relies_on_that(target, code, waits):
    assert ("[B------" not in lines_of(assembled(f"{code}\nEXIT", target)[0])[-2]) == waits


PADS = "@!PT LDS RZ, [RZ]\n" * 3
COPY = "LDGSTS.E [R1], [R2.64]\n"


@pytest.mark.parametrize(
    ("code", "pads"),
    [
        (COPY * 2, 0),
        (f"LDS R8, [R1]\n{COPY * 2}", 3),
        (f"BAR.SYNC 0\n{COPY}STS [R1+4], R1\n{COPY}", 6),
        (f"again: {COPY}LDS R8, [R1+64]\n@P0 BRA again\n", 3),
        (f"BAR.SYNC 0\n{PADS}{COPY}LDS R8, [R1+64]\n{COPY}", 3),
        (f"{PADS}BAR.SYNC 0\n{COPY}", 6),
        (f"[B------:R-:W0:-:S04] LDS R8, [R1+64]\n[B------:R-:W-:-:S04] {COPY}", 0),
    ],
)
def test_a_copy_is_padded_as_ptxas_pads_it(code, pads):
    texts = statements_of(assembled(f"{code}EXIT", "sm_80")[0])
    assert texts.count("@!PT LDS RZ, [RZ]") == pads
    assert all(texts[int(text.split()[-1], 16) // 16].startswith("@!PT") for text in texts if "BRA" in text)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86"])
def test_a_warpsync_with_its_mask_in_a_register_stalls_as_long_as_under_ptxas(arch):
    theirs = cubinery.disassemble(built("divergent.cu", arch))
    ours = cubinery.disassemble(cubinery.assemble(theirs, reschedule=True))
    least = [min(map(int, re.findall(r":S(\d\d)\] \S+ WARPSYNC R", source))) for source in (theirs, ours)]
    assert least == [4, 4]


@pytest.mark.parametrize("target", targets("sm_80", "sm_90", "sm_120"))
@pytest.mark.parametrize("flags", ["a", "b", "c", "ac"])
def test_a_bare_line_yields_where_its_written_flags_need_that(target, flags):
    """cuBLASLt has such a DEPBAR."""
    lines = [f"{each} {{reuse={flags}}}" for each in ("DEPBAR.LE SB5, 0x4", "NOP", "VOTE.ALL P0, PT")]
    cubin = assembled("\n".join([*lines, "EXIT"]), target)[0]
    assert "DEPBAR.LE SB5, 0x4" in ask("nvdisasm", cubin, target=target)
    assert cubinery.disassemble(cubin).count(f"{{reuse={flags}}}") == len(lines)
