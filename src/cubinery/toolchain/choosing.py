"""Choose among the entries of a file, by target, kernel name or number."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from cubinery.binary.names import brief, demangle, tag_of
from cubinery.binary.outline import function_names
from cubinery.diagnostics import Diagnostic, Error, did_you_mean, one_of
from cubinery.source.sharing import usable_cores
from cubinery.toolchain.cubin import Cubin, Reporter
from cubinery.toolchain.library import Entry, arch_in, found_of, located

_MOST_LISTED = 12
_MOST_SEARCHED_FOR_A_HINT = 300
_BYTES_AHEAD = 16 << 20


class Choice(NamedTuple):
    """Which entries are meant. `sm_90` takes in `sm_90a`; a pattern is for the mangled or the demangled name."""

    arch: str | None = None
    kernel: str | None = None
    entry: int | None = None

    def among(self, found: Sequence[Entry]) -> list[Entry]:
        """The entries that suit, as far as their headers tell. Damaged ones stay, so that they are reported."""
        if self.entry is not None and not 0 < self.entry <= len(found):
            raise Error(f"there is no entry {self.entry}", f"use 1 to {len(found)}")
        found = found if self.entry is None else [found[self.entry - 1]]
        if self.arch is None:
            return list(found)
        if not (match := re.fullmatch(r"sm_(\d{2,3})([af]?)", self.arch.lower())):
            raise Error(f"{self.arch} is not a target", "write one such as sm_80 or sm_90a")
        suits = (each for each in found if each.kind == "damaged" or found_of(each).number == int(match[1]))
        chosen = [
            each
            for each in suits
            if not match[2] or found_of(each).variant in (None, match[2]) or each.kind == "damaged"
        ]
        if all(each.kind == "damaged" for each in chosen):
            numbers = sorted({found_of(each).number for each in found if each.kind != "damaged"})
            raise Error(
                f"it has nothing for {self.arch}",
                f"it has code for {one_of(f'sm_{each}' for each in numbers) or 'no target'}",
            )
        return chosen

    def has_variant(self, arch: str) -> bool:
        return not self.arch or self.arch[-1].isdigit() or arch == self.arch.lower()

    def matches(self, name: str) -> bool:
        if self.kernel is None or name == self.kernel or fnmatchcase(name, self.kernel):
            return True
        if "#" in self.kernel and self.kernel.endswith(tag_of(name)):
            return True
        spelled = demangle(name)
        return spelled != name and any(
            text == self.kernel or fnmatchcase(text, self.kernel) for text in (spelled, _plain_name(spelled))
        )


def _plain_name(demangled: str) -> str:
    """`ns::gemm` for `void ns::gemm<float>(float*)`."""
    return re.split(r"[<(]", demangled.replace("(anonymous namespace)::", "").removeprefix("void "), maxsplit=1)[0]


class ChosenCubin(NamedTuple):
    entry: Entry
    cubin: Cubin
    names: list[str]  # the chosen kernels; in a cubin that has none, its functions
    arch: str
    kernel_count: int


def _unpacking(found: Sequence[Entry]) -> Iterator[tuple[Entry, Callable[[], Cubin]]]:
    """Each entry, and how to get its cubin. Other threads unpack the next ones meanwhile."""
    if len(found) < 2:
        yield from ((entry, entry.cubin) for entry in found)
        return
    from concurrent.futures import ThreadPoolExecutor

    ahead: deque[tuple[Entry, Callable[[], Cubin]]] = deque()
    size = 0
    with ThreadPoolExecutor(min(usable_cores(), 4)) as pool:
        for entry in found:
            ahead.append((entry, entry.cubin if entry.compression == "none" else pool.submit(entry.cubin).result))
            size += found_of(entry).payload.size
            while size > _BYTES_AHEAD:
                size -= found_of(ahead[0][0]).payload.size
                yield ahead.popleft()
        while ahead:
            yield ahead.popleft()


def matches(
    found: Sequence[Entry], choice: Choice, reporter: Reporter, with_empty: bool = False
) -> Iterator[ChosenCubin]:
    """The chosen cubins, one at a time. One that is damaged is reported, and the rest go on."""
    return among(choice.among(found), choice, reporter, with_empty, is_alone=len(found) == 1)


def among(
    chosen: Sequence[Entry], choice: Choice, reporter: Reporter, with_empty: bool = False, *, is_alone: bool
) -> Iterator[ChosenCubin]:
    """The same, of entries whose headers suit."""
    candidates = [entry for entry in chosen if entry.kind in ("cubin", "damaged")]
    for count, (entry, unpack) in enumerate(_unpacking(candidates)):
        reporter.progress(count / len(candidates))
        try:
            cubin = unpack()
            with located(entry):
                kernels, others = function_names(bytes(cubin))
            names = list(filter(choice.matches, kernels))
            match = ChosenCubin(
                entry, cubin, names or list(filter(choice.matches, others)), arch_in(entry, cubin), len(names)
            )
            if (match.names or (with_empty and choice.kernel is None)) and choice.has_variant(match.arch):
                yield match
        except Error as error:
            if is_alone or choice.entry:
                raise
            reporter.warn(error.diagnostics[0]._replace(severity="warning"))


def nothing_matches(found: Sequence[Entry], choice: Choice) -> Error:
    candidates = choice.among(found)
    if choice.kernel is None:
        hint = "it has PTX: see `cubinery extract --ptx`" if any(entry.kind == "ptx" for entry in candidates) else ""
        return Error("it has no cubin with code" + (f" for {choice.arch}" if choice.arch else ""), hint)
    everything = matches(found, choice._replace(kernel=None), Reporter(warn=lambda _: None))
    is_small = len(candidates) <= _MOST_SEARCHED_FOR_A_HINT
    names = {_plain_name(demangle(name)) for each in (everything if is_small else ()) for name in each.names}
    hint = did_you_mean(choice.kernel, names, "list them with `cubinery info --kernel '*'`")
    return Error(f"no kernel matches {choice.kernel}", hint)


def several(choices: Sequence[tuple[Entry, list[str]]], how: str) -> Error:
    error = Error(f"{len(choices)} cubins match", how)
    notes = [
        f"entry {entry.index}, {entry.arch}: {', '.join(map(brief, names[:2]))}"
        + (f" and {len(names) - 2} more" if len(names) > 2 else "")
        for entry, names in choices[:_MOST_LISTED]
    ]
    notes += (
        [f"and {len(choices) - _MOST_LISTED} more: `cubinery info` lists them"] if len(choices) > _MOST_LISTED else []
    )
    error.diagnostics = [*error.diagnostics, *(Diagnostic(note, severity="note") for note in notes)]
    return error


def choose(found: Sequence[Entry], choice: Choice, reporter: Reporter) -> ChosenCubin:
    """The one cubin that is meant."""
    chosen: list[tuple[Entry, list[str]]] = []
    for match in matches(found, choice, reporter, with_empty=len(found) == 1 or bool(choice.entry)):
        chosen.append((match.entry, match.names))
    if not chosen:
        raise nothing_matches(found, choice)
    if len(chosen) > 1:
        raise several(chosen, "choose one with --arch, --kernel or --entry")
    return match
