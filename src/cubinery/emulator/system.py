"""The functions that the driver supplies to kernels: printf, assert, malloc, free, and a barrier for the grid."""

from __future__ import annotations

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from cubinery.arch.forms import bits_of
from cubinery.arch.timing import DRAIN
from cubinery.diagnostics import Error
from cubinery.emulator.linking import OF_THE_DEVICE_RUNTIME
from cubinery.emulator.state import INSTRUCTION_BYTES, LOCAL_WINDOW, OFFSET_BITS, Agent
from cubinery.emulator.worker import Worker

_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t|L)?([diouxXcpsfFeEgGaA%])")
_INTEGER_BITS = {"hh": 8, "h": 16, None: 32}
_LONGEST = 1 << 16  # of a string, a width or a precision
_FIRST_ARGUMENT, _RETURN_ADDRESS = 4, 20  # registers
MOST_OUTPUT = 1 << 24  # characters. Like the driver's buffer, it drops what does not fit.


class FailedAssertion(Error):
    pass


def _integer(flags: str, precision: int | None, kind: str, value: int) -> tuple[str, str]:
    """What goes before any zeros that pad it, and the digits."""
    digits = format(abs(value), kind if kind in "oxX" else "d") if value != 0 or precision != 0 else ""
    digits = digits.rjust(precision or 0, "0")
    if kind in "di":
        return "-" if value < 0 else "+" if "+" in flags else (" " if " " in flags else ""), digits
    if "#" in flags and kind == "o":
        return "", digits if digits.startswith("0") else f"0{digits}"
    return f"0{kind}" if "#" in flags and kind in "xX" and value != 0 else "", digits


def _real(flags: str, precision: int | None, kind: str, value: float) -> tuple[str, str]:
    sign = "-" if math.copysign(1, value) < 0 else "+" if "+" in flags else (" " if " " in flags else "")
    if kind in "aA":
        digits = re.sub(r"\.?0*p", "p", abs(value).hex()) if value else "0x0p+0"
        return sign, digits.upper() if kind == "A" else digits
    return sign, f"%{'#' if '#' in flags else ''}.{6 if precision is None else precision}{kind}" % abs(value)


def formatted(template: str, take: Callable[[str], int | float], string_at: Callable[[int], str]) -> str:
    """C's printf. `take` gives the next argument, of a type that it is told in `struct`'s notation."""

    def convert(match: re.Match[str]) -> str:
        flags, width_text, precision_text, length, kind = match.groups()
        if kind == "%":
            return "%"
        width = int(take("i") if width_text == "*" else width_text[:9] or 0)
        precision = (
            None if precision_text is None else int(take("i") if precision_text == "*" else precision_text[:9] or 0)
        )
        precision = None if precision is None or precision < 0 else min(precision, _LONGEST)
        head, pads_with_zeros = "", False
        if kind in "diouxX":
            bits = _INTEGER_BITS.get(length, 64)
            value = int(take("Q" if bits == 64 else "I")) % (1 << bits)
            value -= value >> bits - 1 << bits if kind in "di" else 0
            (head, body), pads_with_zeros = _integer(flags, precision, kind, value), precision is None
        elif kind == "c":
            body = chr(int(take("I")) & 0xFF)
        elif kind in "ps":
            address = int(take("Q"))
            body = (hex(address) if address else "(nil)") if kind == "p" else string_at(address)[:precision]
        else:
            number = take("d")
            (head, body), pads_with_zeros = _real(flags, precision, kind, number), math.isfinite(number)
        room = min(abs(width), _LONGEST)
        if "-" in flags or width < 0:
            return (head + body).ljust(room)
        return (
            head + body.rjust(room - len(head), "0") if "0" in flags and pads_with_zeros else (head + body).rjust(room)
        )

    return _CONVERSION.sub(convert, template)


class System:
    """Text is kept as Latin-1, a character for each byte, until `output` is asked for."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        self._waiting: dict[int, int] = defaultdict(int)  # masks of threads at the grid's barrier, by warp
        self._released: dict[int, int] = defaultdict(int)

    @property
    def output(self) -> str:
        return "".join(self._pieces).encode("latin-1").decode(errors="replace")

    def call(self, worker: Worker) -> None:
        """Do it for each active thread, and return. After an Error, the worker's fault has the lane."""
        warp, text = worker.warp, worker.grid.image.text
        name, lanes = text.externals[own := int(warp["pc"]) - 1], bits_of(int(warp["active"]))
        if name.startswith("cudaCGSynchronize") and not self._passes_barrier(worker):
            warp["pc"], worker.state["has_polled"] = own, 1
            return
        low, high = warp["R"][_RETURN_ADDRESS : _RETURN_ADDRESS + 2].tolist()
        returns = {low[lane] | high[lane] << 32 for lane in lanes}
        pc = min(returns) // INSTRUCTION_BYTES
        worker.state["fault"]["lane"] = lanes[0]
        warp["pc"] = pc - 1 if pc - 1 in text.words else warp["pc"] - 1  # a fault names the call
        if len(returns) > 1 or pc - 1 not in text.words:
            raise Error(f"{name} has no one place to return to", "put the return address in R20 and R21")
        if name in OF_THE_DEVICE_RUNTIME:  # there is one grid, so its handle says nothing
            warp["R"][_FIRST_ARGUMENT : _FIRST_ARGUMENT + 2, lanes] = 0
        for lane in () if name in OF_THE_DEVICE_RUNTIME else lanes:
            worker.state["fault"]["lane"] = lane
            result = self._result(name, _Thread(worker, lane))
            warp["R"][_FIRST_ARGUMENT : _FIRST_ARGUMENT + 2, lane] = result & 0xFFFFFFFF, result >> 32
        warp["pc"], warp["clock"] = pc, warp["clock"] + DRAIN
        warp["event_count"], warp["being_written"], warp["being_read"] = 0, warp["forbidden"], 0
        warp["defined"][0] |= 3 << _FIRST_ARGUMENT
        for agent in (Agent.COPIES, Agent.BULK):
            worker.knows[worker.current][worker.agent(agent)] = warp["groups"][agent]

    def _passes_barrier(self, worker: Worker) -> bool:
        if not worker.grid.shape.is_cooperative:
            raise Error("the grid's barrier needs a cooperative launch")
        own, active = worker.current, int(worker.warp["active"])
        if new := active & ~self._released[own] & ~self._waiting[own]:
            self._waiting[own] |= new
            worker.state["idle_rounds"] = 0
        live = worker.warps["live"]
        if len(self._waiting) >= np.count_nonzero(live) and all(
            self._waiting[at] == it for at, it in enumerate(live.tolist())
        ):
            self._waiting, self._released = defaultdict(int), self._waiting
            known = worker.clocks.max(axis=(0, 1))
            for warp, knows in enumerate(worker.knows if worker.has_shadow else ()):
                knows[:] = known
                knows[worker.agent(Agent.THREADS, warp)] += 1
        if active & ~self._released[own]:
            return False
        self._released[own] ^= active
        return True

    def _result(self, name: str, thread: _Thread) -> int:
        memory, first = thread.worker.grid.image.memory, thread.pair(_FIRST_ARGUMENT)
        match name:
            case "vprintf":
                return self._print(thread)
            case "__assertfail":
                line = thread.pair(8) & 0xFFFFFFFF
                raise FailedAssertion(
                    f"{thread.string(thread.pair(6))}:{line}: the assertion `{thread.string(first)}` failed"
                )
            case "malloc":
                try:
                    return memory.allocate(first)
                except Error:
                    return 0
            case "free":
                if first:
                    memory.free(first)
                return 0
        raise Error(f"{name} is neither in the cubin nor emulated")

    def _print(self, thread: _Thread) -> int:
        start, offset, count = thread.pair(6), 0, 0

        def take(kind: str) -> int | float:
            nonlocal offset, count
            size = struct.calcsize(kind)
            offset, count = offset + -offset % size + size, count + 1
            value: int | float = struct.unpack(kind, thread.read(start + offset - size, size, size))[0]
            return value

        text = formatted(thread.string(thread.pair(_FIRST_ARGUMENT)), take, thread.string)
        if self._length < MOST_OUTPUT:
            self._pieces.append(text)
            self._length += len(text)
        return count


class _Thread:
    def __init__(self, worker: Worker, lane: int) -> None:
        self.worker, self._lane = worker, lane

    def pair(self, register: int) -> int:
        low, high = self.worker.warp["R"][register : register + 2, self._lane]
        return int(low) | int(high) << 32

    def read(self, address: int, least: int, most: int) -> bytes:
        window, offset = divmod(address, 1 << OFFSET_BITS)
        stack = self.worker.stacks[self.worker.current, self._lane]
        rest = stack[offset:] if window == LOCAL_WINDOW else self.worker.readable(address)
        if len(rest) < least:
            raise Error(f"out-of-bounds access: the call reads {address:#x}")
        return rest[:most].tobytes()

    def string(self, address: int) -> str:
        return self.read(address, 1, _LONGEST).partition(b"\0")[0].decode("latin-1") if address else "(null)"
