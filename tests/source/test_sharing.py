"""Work that is spread over processes ends as it would in one."""

import os
import signal
import time

import pytest

from cubinery.source.sharing import shared_map

ITEMS = list(range(40))


@pytest.mark.parametrize("count", [40, 5000])
@pytest.mark.parametrize("processes", [2, 3, 7])
def test_results_come_in_order_from_several_processes(processes, count):
    started, telling = os.pipe()

    def work(item):
        os.write(telling, b"." * (item == 0))
        return item, os.getpid(), bytes(300_000 * (item < 9))

    results = list(shared_map(work, range(count), processes, meanwhile=lambda: os.read(started, 1)))
    assert [each[0] for each in results] == list(range(count)) and results[0][1] != os.getpid()
    assert all(len(each[2]) == 300_000 for each in results[:9])
    os.close(started)
    os.close(telling)


def test_what_a_dead_process_leaves_is_done_here():
    parent = os.getpid()

    def work(item):
        return os._exit(1) if item == 30 and os.getpid() != parent else item

    assert list(shared_map(work, ITEMS, 2, lambda: os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT))) == ITEMS


def test_an_error_arises_here_after_the_results_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(shared_map(lambda item: item // (item - 33), ITEMS, 2))
    assert len(seen) == 33


def test_a_child_that_is_stopped_while_it_writes_goes_on_where_it_was():
    started, telling = os.pipe()

    def work(item):
        os.write(telling, os.getpid().to_bytes(4, "little") * (item == 0))
        return bytes([item]) * (3 << 20)

    def stop_and_go_on():
        child = int.from_bytes(os.read(started, 4), "little")
        time.sleep(0.2)  # it fills its pipe
        os.kill(child, signal.SIGSTOP)
        os.waitpid(child, os.WUNTRACED)
        os.kill(child, signal.SIGCONT)

    assert list(shared_map(work, range(4), 2, stop_and_go_on)) == [bytes([item]) * (3 << 20) for item in range(4)]
    os.close(started)
    os.close(telling)
