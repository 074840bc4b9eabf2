"""Share work among forked processes, which start with everything that this one has already read."""

from __future__ import annotations

import os
import pickle
import signal
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from select import select
from typing import BinaryIO, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_PROCESSES = 16
_PIPE_BYTES = 1 << 20
_MOST_TICKETS = 2048  # any pipe holds them


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processes_for(size: int, least: int) -> int:
    """So that each has at least so much work."""
    return min(usable_cores(), _MOST_PROCESSES, size // least)


def _read(pipe: BinaryIO, size: int) -> bytearray:
    """Nothing if the pipe ends before that."""
    data, done = bytearray(size), 0
    while done < size and (count := pipe.readinto(memoryview(data)[done:])):  # type: ignore[attr-defined]
        done += count
    return data if done == size else bytearray()


class _Crew(Generic[Result]):
    """Whoever is free takes the next ticket from a pipe. Each child has a pipe for its results."""

    def __init__(self, work: Callable[[int], list[Result]], tickets: int, cleanup: ExitStack) -> None:
        self._work, self._cleanup, self._pipes = work, cleanup, list[BinaryIO]()
        self._done: dict[int, list[Result] | None] = {}  # None if it has failed
        self._tickets, giving = os.pipe()
        cleanup.callback(os.close, self._tickets)
        os.write(giving, array("H", range(tickets)).tobytes())
        os.close(giving)

    def _take(self) -> tuple[int, list[Result] | None] | None:
        if not (taken := os.read(self._tickets, 2)):
            return None
        try:
            return (ticket := array("H", taken)[0]), self._work(ticket)
        except Exception:
            return ticket, None

    def _serve(self, pipe: BinaryIO) -> None:
        while outcome := self._take():
            data = pickle.dumps(outcome)
            pipe.write(len(data).to_bytes(8, "little") + data)
            pipe.flush()

    def hire(self) -> None:
        import fcntl

        reading, writing = os.pipe()
        with suppress(OSError, AttributeError):  # so that the child seldom waits
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        pipe = self._cleanup.enter_context(os.fdopen(reading, "rb", buffering=0))
        with os.fdopen(writing, "wb") as results:
            if not (child := os.fork()):
                try:
                    for each in (pipe, *self._pipes):
                        each.close()
                    self._serve(results)
                finally:
                    os._exit(0)
        self._pipes.append(pipe)
        self._cleanup.callback(os.waitpid, child, 0)
        self._cleanup.callback(os.kill, child, signal.SIGKILL)

    def _receive(self, patience: float | None) -> bool:
        ready = select(self._pipes, [], [], patience)[0]
        for pipe in ready:
            if data := _read(pipe, int.from_bytes(_read(pipe, 8), "little")):
                self._done.update([pickle.loads(data)])
            else:
                self._pipes.remove(pipe)
        return bool(ready)

    def result(self, ticket: int) -> list[Result] | None:
        while ticket not in self._done:
            if self._receive(0):
                continue
            if outcome := self._take():
                self._done.update([outcome])
            elif not self._pipes or not self._receive(None):
                return None
        return self._done.pop(ticket)


def shared_map(
    work: Callable[[Item], Result], items: Sequence[Item], processes: int, meanwhile: Callable[[], object] = int
) -> Iterator[Result]:
    """`map(work, items)`. What has failed anywhere is done again here, so errors arise as they would alone.

    `meanwhile` is called before the first result, while the other processes are already at work.
    """
    if processes < 2 or len(items) < 2 or not hasattr(os, "fork"):
        meanwhile()
        yield from map(work, items)
        return
    step = -(-len(items) // _MOST_TICKETS)
    shares = [items[at : at + step] for at in range(0, len(items), step)]
    with ExitStack() as cleanup:
        crew = _Crew(lambda ticket: list(map(work, shares[ticket])), len(shares), cleanup)
        for _ in range(min(processes, len(shares)) - 1):
            with suppress(OSError):
                crew.hire()
        meanwhile()
        for ticket, share in enumerate(shares):
            yield from crew.result(ticket) or map(work, share)
