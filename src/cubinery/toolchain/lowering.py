"""The passes, in their order; and a function of a source on its way through them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cubinery.arch.forms import code_of
from cubinery.ir.body import USUAL_THREADS, Body, Convention, Emitter
from cubinery.passes.arranging import arrange
from cubinery.passes.control import assign_control
from cubinery.passes.converging import choose_barriers
from cubinery.passes.descriptors import find_descriptors
from cubinery.passes.framing import add_workarounds, close, place_prologue
from cubinery.passes.padding import pad_copies
from cubinery.passes.searching import search_blocks, searched_blocks
from cubinery.passes.timers import add_timers
from cubinery.source import warps
from cubinery.source.declarations import KernelDeclarations
from cubinery.source.directives import SourceLine
from cubinery.source.heading import Limits
from cubinery.source.parser import Block, Source
from cubinery.source.pasted import check_numbers_hold, label_addresses
from cubinery.source.regions import RECORDING, Regions
from cubinery.source.timers import declare_timers, redirect_exits
from cubinery.source.translator import Translator


class PassOptions(NamedTuple):
    converging: Sequence[tuple[SourceLine, SourceLine]] = ()  # where each `.converge` block opens and closes
    is_new: bool = False  # no compiler made the function
    reschedules: bool = False  # every control code is worked out afresh
    mends: bool = False  # given control codes may no longer suit each other
    is_unedited: Callable[[bytes], bool] = lambda code: False  # whether a cubin came with just that code


def _numbers(spans: Sequence[tuple[SourceLine, SourceLine]]) -> list[tuple[int, int]]:
    return [(opening.number, closing.number) for opening, closing in spans]


def _is_sound(body: Body, plan: PassOptions) -> bool:
    """Whether its dropped control codes are those of its cubin, with the same code, and no check doubts them."""
    from cubinery.checks.checker import doubts_control_codes

    words = [word | instr.dropped_bits for word, instr in zip(body.flow.words, body.instructions, strict=True)]
    return plan.is_unedited(code_of(words)) and not doubts_control_codes(body.flow.with_code(words, body.flow.effects))


def lower(body: Body, emitter: Emitter, plan: PassOptions) -> None:
    """Afterwards each instruction has its place, its registers' numbers and its control code."""
    choose_barriers(body, _numbers(plan.converging))
    new = {each for each in body.instructions if not each.has_control_code and each.origin is None}
    for instr in (each for each in body.instructions if each.is_afresh and each.has_control_code):
        body.propose_control_code(instr)
    for instr in body.instructions if plan.reschedules else ():
        if body.effects(instr).layout:
            body.drop_control_code(instr)
    is_written = not all(each.has_control_code or each.is_added for each in body.instructions)
    is_written &= all(each.origin is None for each in body.instructions)
    origins = label_addresses(body) if plan.is_new else {}
    find_descriptors(body, emitter)
    place_prologue(body, emitter)
    if plan.is_new:
        close(body, emitter)
    searched = searched_blocks(body)
    is_sound = bool(searched) and _is_sound(body, plan)
    for instr in (each for each in body.instructions if each.region not in searched):
        instr.proposal = None
    unordered = searched - {each.region for each in body.instructions if each.virtuals}
    arrange(body, {each.region for each in body.instructions} - {0} - unordered)
    if new:
        pad_copies(body, new, emitter)
    if plan.is_new and is_written:
        add_workarounds(body)
    if searched:
        search_blocks(body, searched, unordered, plan.mends, is_sound)
    assign_control(body, plan.mends)
    if plan.is_new:
        check_numbers_hold(body, origins)


def _time(body: Body, translator: Translator, regions: Regions) -> None:
    clearing, recording = (
        [instr for text in texts for instr in translator.added(text, regions.spans[0][0].number)]
        for texts in (regions.clearing(), regions.recording())
    )
    recording[0].labels = (RECORDING,)
    add_timers(body, clearing, recording, _numbers(regions.spans))


def _set_up_mbarriers(body: Body, translator: Translator, declared: KernelDeclarations, line: int) -> None:
    writing, publishing = (
        [instr for text in texts for instr in translator.added(text, line)]
        for texts in (warps.setting_up(declared.mbarriers), warps.publishing(".cluster" in declared.numbers))
    )
    publishing[0].labels = (warps.READY,)
    body.insert(0, writing + publishing)


def _store(body: Body, block: Block) -> None:
    head = block.head.line.number
    block.code = bytearray(code_of(each.word for each in body.instructions))
    block.numbers = array("i", (each.line or head for each in body.instructions))
    block.names = [each.names for each in body.instructions]
    block.added = {at for at, each in enumerate(body.instructions) if each.is_added}
    block.references = [(at, each.reference) for at, each in enumerate(body.instructions) if each.reference]
    block.labels = {name: (index, block.labels.get(name, (0, head))[1]) for name, index in body.places().items()}


def lower_block(source: Source, block: Block, declared: KernelDeclarations, limits: Limits, reschedule: bool) -> None:
    problems = source.problems
    errors, translator = len(problems.found), Translator(source, block, declared.scope)
    if block.regions:
        declare_timers(block.regions, declared.scope)
        redirect_exits(source, block)
    if block.warps.is_used or declared.mbarriers:
        warps.declare_hidden(declared.scope)
    body = translator.body()
    limit = min(limits.registers, declared.register_limit)
    stack, threads = declared.number(".stack"), limits.threads or USUAL_THREADS
    body.convention = Convention(block.head.name == ".kernel", limit, stack, declared.yields, threads)
    body.roles = block.warps.outermost
    if len(problems.found) == errors:
        if declared.mbarriers:
            _set_up_mbarriers(body, translator, declared, block.head.line.number)
        if block.regions and block.regions.spans:
            _time(body, translator, block.regions)
        with problems.at(block.head.line):
            reschedules = reschedule or source.text.repairs_all
            plan = PassOptions(block.converging.spans, block.is_new, reschedules, is_unedited=limits.is_unedited)
            lower(body, translator, plan)
    _store(body, block)
