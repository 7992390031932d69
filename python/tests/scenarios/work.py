"""Collectives that do not block."""

import sys
import weakref
from datetime import timedelta

import oxccl
from scenarios import BARRIER, child_of, irecv, isend, numbers, raises, summing, until


def main(world):
    for test in (goes_on_alone, keeps_its_order, callbacks_make_calls, refusals, failures):
        test(child_of(world))


def goes_on_alone(comm):
    data, heard = numbers(comm.rank, 100_000), []
    if comm.rank != 0:
        irecv(comm, numbers(0), 0).wait()
    work = comm.start([summing(data)], [], keep := {1}, heard.append)
    keep = weakref.ref(keep)
    if comm.rank == 0:
        assert not work.wait(timedelta(seconds=0.06))
        assert (work.done(), work.exception(), heard, keep()) == (False, None, [], {1})
        for peer in (1, 2):
            isend(comm, numbers(0), peer)
    until(lambda: heard)
    work.add_done_callback(heard.append)
    assert (heard, data, keep()) == ([None, None], numbers(3, 100_000), None)


def keeps_its_order(comm):
    data, got = numbers(1), numbers(0)
    for turn in range(30):
        if (turn + comm.rank) % 4 == 0:
            comm.submit(*summing(data))
        else:
            comm.start([summing(data)], [], data)
    ring = [
        (True, data.buffer_info()[0], 8, (comm.rank + 1) % 3),
        (False, got.buffer_info()[0], 8, (comm.rank - 1) % 3),
    ]
    work = comm.start([summing(data), BARRIER], ring, data)
    comm.close()
    assert (work.done(), got[0]) == (True, 3**31)


def callbacks_make_calls(comm):
    for _ in range(50):
        first, inner, last = numbers(1), numbers(1, 2), numbers(1, 3)
        work = comm.start([summing(first)], [], first)
        work.add_done_callback(lambda _, inner=inner: comm.start([summing(inner)], [], inner).wait())
        comm.start([summing(last)], [], last).wait()
        assert first + inner + last == numbers(3, 6)
    printed = []
    sys.unraisablehook = lambda event: printed.append(event.exc_type)
    comm.start([BARRIER], [], None, lambda _: 1 / 0)
    comm.flush()
    sys.unraisablehook = sys.__unraisablehook__
    assert printed == [ZeroDivisionError]


def refusals(comm):
    data = numbers(comm.rank + 1)
    for make in (comm.run, lambda calls, transfers: comm.start(calls, transfers, None)):
        with raises(oxccl.InvalidArgumentError, "peer 3 is out of range"):
            make([summing(data)], [(True, 0, 0, 3)])
    comm.run([summing(data)], scale=numbers(10).tobytes())
    assert data[0] == 60


def failures(comm):
    data, heard = numbers(0, 1 + (comm.rank == 2)), []
    works = [comm.start([summing(data)], [], data, heard.append)]
    with raises(oxccl.MismatchError, "with count 2"):
        works[0].wait()
    until(lambda: heard)
    assert str(heard[0]) == str(works[0].exception())
    with raises(oxccl.MismatchError):
        comm.start([BARRIER], [], None)
