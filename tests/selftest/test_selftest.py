"""`cubinery selftest`: its frame under every kind of failure, and that its checks can fail."""

import itertools
import json
import os
import re
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, SWEEP, refusal, run, sweep

import cubinery
from cubinery.arch.target import target_names
from cubinery.selftest import compilers, edges, recordings, runner
from cubinery.selftest.plan import Context, SelftestStep
from cubinery.selftest.steps import compiled, orders, scratch, stalls, vectors
from cubinery.selftest.worker import run_here
from tools import nvidia
from tools.selftest.__main__ import OUTPUT, SOURCES, ptx_for

RECORDINGS = sorted((ROOT / "tests/recordings").glob("*.json"))
OWN_STEPS = ("device", "scratch", "edits", "examples", "compiled", "orders", "stalls", "vectors", "timing", "model")


@pytest.fixture
def with_ptxas(monkeypatch):
    monkeypatch.setenv("PATH", str(nvidia.tool("ptxas").parent), prepend=os.pathsep)


@pytest.fixture
def steps(folder, monkeypatch):
    """Makes steps of the cases that are given as source, and registers them in place of the real ones."""

    def make(name, cases, seconds=10, case_seconds=30):
        head = "import os, time\nfrom cubinery.selftest.plan import *\n"
        tail = "STEP = SelftestStep('', '', lambda c: [Case(f.__name__, lambda f=f: f(c)) for f in CASES], 0, 0)"
        Path(f"{name}.py").write_text(f"{head}CASES = []\ncase = CASES.append\n{textwrap.dedent(cases)}\n{tail}")
        made[name] = SelftestStep(name, "", None, 0, seconds, case_seconds)

    made = {}
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr(runner, "registered", lambda: made)
    monkeypatch.setattr(runner, "identify", lambda *_: {"device": {"kind": "emulator", "name": "e", "arch": "sm_90"}})
    return make


def outcomes(report):
    return {case["name"]: (case["status"], case["message"]) for step in report["steps"] for case in step["cases"]}


@pytest.mark.slow
def test_nothing_stops_the_next_case(steps):
    cases = """
        @case
        def raises(_): 1 / 0
        @case
        def crashes(_): os.abort()
        @case
        def hangs(_): time.sleep(99)
        @case
        def skips(_): raise Skip("not here")
        @case
        def differs(_): raise Failure("wrong \\x1b[2J", {"kept": float("nan")})
        @case
        def prints(_): os.write(1, b"{not the report")
        """
    steps("rough", cases, seconds=100, case_seconds=3)
    steps("broken", "import no_such_module")
    steps("last", "@case\ndef sees(_): return {'before': open('out.json').read()}")
    printed = run("selftest", "--device", "emulator", "-o", "out.json", status=1).stdout
    found = outcomes(report := json.loads(Path("out.json").read_text()))
    assert [status for status, _ in found.values()] == [
        *["failed"] * 3,
        "skipped",
        "failed",
        "passed",
        "failed",
        "passed",
    ]
    assert "ZeroDivisionError" in found["raises"][1] and "in crashes" in found["crashes"][1]
    assert "taken to hang" in found["hangs"][1] and "no_such_module" in found["start"][1]
    assert report["steps"][0]["cases"][4]["findings"] == {"kept": "nan"} and "\x1b" not in printed
    assert (report["format"], report["hardware"], report["finished"]) == (1, False, True)
    earlier = json.loads(report["steps"][2]["cases"][0]["findings"]["before"])
    assert [step["status"] for step in earlier["steps"]] == ["failed", "failed", "not run"] and not earlier["finished"]


@pytest.mark.slow
def test_the_time_is_shared_and_then_it_ends(steps):
    cases = "@case\ndef early(_): pass\n@case\ndef endless(_): time.sleep(99)\n@case\ndef behind(_): pass"
    steps("greedy", cases, case_seconds=99)
    steps("modest", "@case\ndef short(_): pass")
    report = json.loads(run("selftest", "--device", "emulator", "--seconds", 10, "-o", "-", status=1).stdout)
    assert outcomes(report) == {"endless": ("not run", "")} | dict.fromkeys(
        ["early", "behind", "short"], ("passed", "")
    )
    assert 9.5 < report["seconds"] < 15 and report["steps"][0]["seconds"] > 5.2


def test_a_poisoned_device_gets_a_new_process(steps):
    cases = """
        from cubinery import Error
        @case
        def poisons(context):
            def refuse(): raise Error("CUDA_ERROR_ILLEGAL_ADDRESS")
            context.device.synchronize = refuse
        @case
        def recovers(context): context.device.synchronize()
        """
    steps("faulty", cases)
    report = json.loads(run("selftest", "--device", "emulator", "-o", "-", status=1).stdout)
    assert outcomes(report) == {"poisons": ("failed", "it left the device in a fault"), "recovers": ("passed", "")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", "stall"], "did you mean stalls?"),
        (["--seconds", "0"], "--seconds cannot be 0"),
        (["--arch", "sm_61"], "older than Volta"),
        (["--device", "gpu"], "unknown device gpu"),
        (["--device", "emulator", "-o", "no/such/folder.json"], "cannot write it"),
        (["--replay", "none.json"], "cannot read it"),
    ],
)
def test_bad_input(folder, arguments, message):
    assert message in run("selftest", *arguments, status=1).stderr and not list(folder.iterdir())


def test_a_gpus_report_is_not_overwritten(steps):
    Path("selftest.json").write_text(kept := '{"hardware": true}')
    assert "would be overwritten" in run("selftest", "--device", "emulator", status=1).stderr
    assert Path("selftest.json").read_text() == kept


def test_every_step_is_listed():
    found = list(runner.registered().values())
    assert all(step.question and step.seconds > 0 for step in found)
    assert len({step.name for step in found}) == len(found) == len(run("selftest", "--list").stdout.splitlines())
    assert f"[default: {sum(step.seconds for step in found)}]" in " ".join(run("selftest", "--help").stdout.split())
    manual = (ROOT / "docs/selftest.md").read_text()
    assert re.findall(r"^\| `(\w+)` \| .*\?", manual, re.MULTILINE) == [step.name for step in found]


def test_it_needs_no_demangler(monkeypatch, with_ptxas):
    """The manual does not ask for one."""
    monkeypatch.setitem(sys.modules, "pycxxfilt", None)
    cubinery.disassemble(compilers.compiled(Context("emulator"), "ptxas", "ordinary.ptx"))


@pytest.mark.slow
def test_the_whole_of_it_on_the_emulator(folder, with_ptxas):
    arguments = [] if SWEEP else [f"--step={name}" for name in OWN_STEPS]  # the others have tests of their own
    assert "shows nothing about hardware" in run("selftest", "--device", "emulator", *arguments).stdout
    report = json.loads(Path("selftest.json").read_text())
    assert all(step["status"] == "passed" for step in report["steps"] if step["name"] in OWN_STEPS)
    assert report["counts"]["passed"] > 50 and report["device"]["name"] == "emulated H100"
    assert "was not made on a GPU" in run("selftest", "--replay", "selftest.json", status=1).stderr


@sweep
def test_the_whole_of_it_on_a_fake_driver(folder, monkeypatch):
    lines = [
        "import fake_driver, fake_graphs",
        "from cubinery.arch.chips import chip_named",
        "from cubinery.runtime.costs import WorkCosts",
        "fake_driver.pytest_configure()",
        "fake_driver.state.costs = WorkCosts(chip_named('H100'))",
    ]
    Path("sitecustomize.py").write_text("\n".join(lines))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [folder, ROOT, ROOT / "tests/helpers"])))
    printed = run("selftest", "--quick", *(f"--step={name}" for name in OWN_STEPS)).stdout
    report = json.loads(Path("selftest.json").read_text())
    assert [name for name, (status, _) in outcomes(report).items() if status == "failed"] == [], printed
    assert (report["device"]["name"], report["software"]["driver"]) == ("Fake GPU", "13.0")
    run("selftest", "--replay", "selftest.json")


@sweep
@pytest.mark.parametrize("arch", target_names())
@pytest.mark.parametrize("name", OWN_STEPS)
def test_every_case_on_every_target(name, arch, with_ptxas):
    [step] = [each for each in runner.registered().values() if each.name == name]
    results = run_here(step, Context("emulator", arch))
    assert [(each["name"], each["message"]) for each in results if each["status"] == "failed"] == []


def test_the_ptx_is_that_of_its_sources():
    assert {each.name: each.read_text() for each in OUTPUT.iterdir()} == {
        f"{each.stem}.ptx": ptx_for(each) for each in SOURCES.glob("*.cu")
    }


def failures(step, **options):
    results = run_here(step, Context("emulator", **options))
    return {each["name"]: each for each in results if each["status"] == "failed"}


def test_a_wrong_result_from_scratch_is_found(monkeypatch):
    wrong = {name: text.replace("11, 22", "11, 23") for name, text in scratch.sources().items()}
    monkeypatch.setattr(scratch, "sources", lambda: wrong)
    [failure] = failures(scratch.STEP, quick=True).values()
    assert failure["findings"]["differences"][0] == {"index": 4, "found": "00000017", "expected": "00000016"}


def test_a_wrong_rework_is_found(monkeypatch, with_ptxas):
    def spoil(editor):
        for each in (each for each in editor.instructions if "SUM" in each.modifiers):
            editor.replace(each, each.text.replace("SUM", "MAX"))

    reworks = {"spoilt": spoil}
    monkeypatch.setattr(compiled, "_REWORKS", reworks)
    [(name, failure)] = failures(compiled.STEP, quick=True).items()
    assert name == "ptxas: matrices, spoilt" and "differ in 128 of 1,024" in failure["message"]


@pytest.mark.parametrize(("needed", "message"), [(4, ""), (5, "the device needs 5 cycles, and we trust 4")])
def test_a_gpu_that_needs_a_longer_stall_is_found(monkeypatch, needed, message):
    def with_one_stale_lane(*arguments):
        results = real(*arguments)
        results[needed - 1, 2, 17] = results[0, 2, 17]
        return results

    real = stalls.results_of
    monkeypatch.setattr(stalls, "results_of", with_one_stale_lane)
    [result] = run_here(stalls.STEP._replace(cases=lambda it: [next(stalls.cases(it))]), Context("emulator", "sm_80"))
    assert (result["name"], result["message"]) == ("IADD3 R8, R12, R17, RZ -> IADD3 R24, R8, R13, RZ", message)


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("sm_80", ["short-stall", "short-stall", "missing-wait", "", "missing-wait", "", "unpadded-copy"]),
        ("sm_90", ["short-stall", "short-stall", "", "", "missing-wait", "", "unpadded-copy", "missing-wait"]),
    ],
)
def test_the_checker_objects_to_the_bold_forms_that_ptxas_avoids(arch, expected):
    probes = orders.PROBES[: len(expected)]
    assert [orders.objections(each.source(is_bold=False), arch) for each in probes] == [[]] * len(expected)
    assert [" ".join(orders.objections(each.source(is_bold=True), arch)) for each in probes] == expected


def test_an_order_that_is_lost_fails_only_if_we_rely_on_it(monkeypatch):
    real, forms = orders.wrong_results, itertools.cycle([0, 3])
    monkeypatch.setattr(orders, "wrong_results", lambda *arguments: real(*arguments) + next(forms))
    results = run_here(orders.STEP, Context("emulator", "sm_80"))
    assert [each["status"] for each in results] == [*["passed"] * 3, "failed", "passed", "failed", "passed", "skipped"]
    assert results[5]["message"] == "the bold form is wrong 3 times, and the checker passes it"


def test_a_probe_that_shows_nothing_is_no_pass():
    with pytest.raises(Exception, match="shows nothing"):
        stalls.least_safe(np.ones((3, 4, 32, 2), np.uint32), [0, 1, 75])


@pytest.mark.parametrize(("kind", "dtype"), [("f16", np.float16), ("f32", np.float32), ("f64", np.float64)])
def test_the_edges_are_numpys(kind, dtype):
    facts, rows = np.finfo(dtype), edges.inputs_of([kind, kind])
    a, b = (rows[:, at : at + 4].copy().view(dtype)[:, 0] for at in (0, 4))
    wanted = [0, facts.smallest_subnormal, facts.tiny, 1, 1 + facts.eps, facts.eps / 2, 2.5, -facts.max, -np.inf]
    assert all(((a == one) & (b == other)).any() for one in wanted for other in wanted)
    assert np.isnan(a).any() and (np.abs(a[576:]) >= 2.0**-5).all() and (np.abs(a[576:]) < 2.0**7).all()


def test_every_listed_instruction_exists():
    entries = [entry.instruction for entry in vectors.catalogue()]
    assert len(set(entries)) == len(entries)
    assert [it for it in entries if not any(vectors.exists(it, arch) for arch in ("sm_90", "sm_80", "sm_100"))] == []


def invented(instruction, outputs_of, **changes):
    """A report in a GPU's form, with results that NumPy worked out."""
    inputs, outputs = edges.inputs_of(["i32", "i32"]), np.zeros((edges.ROWS, recordings.RESULTS), np.uint32)
    outputs[:, 0] = outputs_of(inputs[:, 0], inputs[:, 4])
    facts = {"format": 1, "kinds": "k", "instruction": instruction, "units": 0, "absolute": 0} | changes
    cases = [
        {"findings": facts | each}
        for each in ({"inputs": recordings.packed(inputs)}, {"outputs": recordings.packed(outputs)})
    ]
    device = {"kind": "cuda", "name": "invented GPU", "arch": "sm_80"}
    return json.dumps({"hardware": True, "device": device, "steps": [{"name": "vectors", "cases": cases}]})


def test_replay():
    def replay(*arguments, status, **changes):
        return run("selftest", "--replay", "-", stdin=invented(*arguments, **changes), status=status).output

    product = "IMAD R8, R12, R16, RZ"
    assert "agrees with the invented GPU on 1 of 1" in replay(product, np.multiply, status=0)
    one_bit_off = replay(product, lambda a, b: a * b ^ (a == 127) * (b == 2), status=1)
    assert "rows differ: for a, b, c, p = 0x7f, 0x2, 0x0" in one_bit_off and "gives 0xfe, not 0xff" in one_bit_off
    replay(product, lambda a, b: a * b ^ 1, units=1, status=0)
    assert "0 of 1" in replay(f'{product}\n.include "other.sass"', np.multiply, status=1)
    assert "in format 2" in replay(product, np.multiply, format=2, status=1)
    whole = invented(product, np.multiply)
    for damaged in whole[:-9], "[]", whole.replace('"outputs": "', '"outputs": "AAAA'), whole.replace("units", "x"):
        assert "not a whole report" in refusal(recordings.RecordedVectors.of_report, damaged.encode())


@pytest.mark.skipif(not RECORDINGS, reason="no GPU's report is in tests/recordings")
@pytest.mark.parametrize("path", RECORDINGS or [None], ids=str)
def test_the_emulator_gives_what_gpus_gave(path):
    run("selftest", "--replay", path)
