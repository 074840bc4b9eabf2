"""Long code by stencils, against one word at a time."""

import random
import re
from itertools import chain

import pytest
from support import PLAIN, SWEEP, built, refusal, targets

import cubinery
from cubinery.arch.forms import code_of, words_of
from cubinery.arch.target import target
from cubinery.isa import stencil_loops, stencils
from cubinery.isa.codec import codec
from cubinery.isa.control import Control
from cubinery.native import standalone
from cubinery.native.compiler import compiler
from cubinery.native.translation import text_of
from cubinery.source.statements import Statements
from tools.tables import verify

NUMBERS = (0, 1, 2, 3, 0x100, 0x7FFFFF, 0x800000, 0xFFFFFE, 0xFFFFFF, 0x12345678, 0x80000001, 0xFFFFFFFF)


def variations(arch):
    """Words of every form, with other bytes where registers and numbers can be: RZ, odd and high ones, the samples."""
    chance = random.Random(3)
    for word in verify.sample(arch, per_form=2, seed=3)[:: 1 if SWEEP else 5]:
        data = bytearray(word.to_bytes(16, "little"))
        for place in chance.sample((2, 3, 4, 5, 8), 2):
            data[place] = chance.choice((0, 3, 8, 16, 24, 32, 37, 48, 62, 63, 79, 80, 200, 252, 254, 255))
        low = chance.choice((32, 40))
        numbered = word & ~((1 << 64) - (1 << low)) | chance.choice(NUMBERS) << low & (1 << 64) - 1
        yield from (word, int.from_bytes(data, "little"), numbered)


@pytest.mark.parametrize("arch", targets("sm_75", "sm_80", "sm_90", "sm_120"))
def test_a_stencil_gives_what_the_decoder_and_the_encoder_give_or_nothing(arch):
    machine, words = target(arch), list(variations(arch))
    printer, wanted = stencils.StencilPrinter(machine, "c[0x0]"), range(0, len(words), 5)
    cut, others, special = printer.lines(code_of(words), wanted)
    lines = b"".join(chain(*zip(others, [*cut.values(), b""], strict=True))).splitlines()
    assert special == [at for at, line in enumerate(lines) if not line or b"c[0x0]" in line]
    assert cut == {at: lines[at] for at in {*wanted, *special}}
    texts = [codec(machine).decoder.statement(word) for word in words]
    for at, (line, word, text) in enumerate(zip(lines, words, texts, strict=True)):
        assert line.decode() in ("", f"    {Control.of(word)} /*{16 * at:04x}*/ {text} ;")
    assert sum(map(bool, lines)) > len(lines) // 3

    texts = [each for text in filter(None, texts) for each in (text, re.sub(r"R\d+", "R9", text, count=1))]
    source = "".join(f"    {PLAIN} /*0000*/ {each} ;\n" for each in texts)
    assembler, isa, count = Statements(machine).stencils(), cubinery.instruction_set(arch), 0
    for start, end, number in stencils.batches_of(source, 0, 0):
        for run in assembler.runs(source[start:end], number):
            assert words_of(run.code) == [isa.encode(f"{PLAIN} {each}") for each in texts[run.start : run.stop]]
            count += run.stop - run.start
    assert count > len(texts) // 3


def both_ways(monkeypatch, work):
    """What it gives with stencils, which must be what it gives without."""
    results = []
    for least in (1 << 30, 0):
        for module in ("printer", "parser"):
            monkeypatch.setattr(f"cubinery.source.{module}.WORTH_STENCILS", least)
        results.append(work())
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
@pytest.mark.parametrize("file", ["tiled.cu", "run/loops.cu"])
def test_a_cubin_goes_to_source_and_back_alike_either_way(monkeypatch, file, arch):
    monkeypatch.setattr(stencils, "_BATCH_TEXT", 3000)
    monkeypatch.setattr(stencils, "_MOST_KNOWN", 100)
    cubin = cubinery.Cubin(built(file, arch, "-lineinfo"))
    source = both_ways(monkeypatch, lambda: cubinery.disassemble(cubin))
    for saved in (source, source.replace("\n", "\r\n"), source.rstrip(), source.replace(" ;", "\xa0; // é")):
        assert both_ways(monkeypatch, lambda saved=saved: cubinery.assemble(saved)) == cubin


@pytest.mark.filterwarnings("ignore::cubinery.CubinWarning")
def test_an_edited_source_ends_alike_either_way(monkeypatch):
    def outcome(text):
        try:
            return cubinery.assemble(text)
        except cubinery.Error as error:
            return error.diagnostics

    lines, chance = cubinery.disassemble(built("tiled.cu", "sm_80")).splitlines(), random.Random(5)
    others = ["/*", "*/", ".L_0000:", ".end", "NOP", "    [B", '    .bytes "00000000"', ".target sm_90", "\n" * 9000]
    for _ in range(60):
        edited, at = lines[:], chance.randrange(len(lines))
        place = chance.randrange(len(lines[at]) + 1)
        changed = lines[at][:place] + chance.choice(["", "0", "R", "99", ";", "/", "%", "\1"]) + lines[at][place + 1 :]
        edited[at] = chance.choice([changed, changed, f"{chance.choice(others + lines)}\n{lines[at]}"])
        both_ways(monkeypatch, lambda edited=edited: outcome("\n".join(edited)))
    assert "R999" in both_ways(
        monkeypatch, lambda: refusal(cubinery.assemble, "\n".join(lines).replace(" R2,", " R999,"))
    )


@pytest.mark.parametrize("name", ["read_words", "write_lines", "read_lines", "write_words"])
def test_the_loops_need_no_linking(name):
    assert compiler().bare_code(text_of(getattr(stencil_loops, name)))


def test_where_code_cannot_be_mapped_it_is_linked(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(standalone, "_mapped", refuse)
    monkeypatch.setattr(stencils, "standalone", standalone.standalone.__wrapped__)
    word = cubinery.instruction_set("sm_80").encode(f"{PLAIN} MOV R7, 0x1234")
    lines = stencils.StencilPrinter(target("sm_80"), "?").lines(code_of([word]), [0])[0]
    assert lines == {0: f"    {PLAIN} /*0000*/ MOV R7, 0x1234 ;".encode()}
