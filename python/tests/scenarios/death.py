"""Rank 2 is killed while the others wait for it in every way."""

import os
import signal
import time

import oxccl
from scenarios import BARRIER, child_of, irecv, isend, numbers, raises, until


def main(world):
    comms, death = [child_of(world) for _ in range(5)], numbers(time.monotonic_ns() + 300_000_000)
    works = world.rank != 2 and [
        comms[0].start([BARRIER], [], None),
        irecv(comms[1], numbers(0), 2),
        irecv(comms[2], numbers(0), None),
        isend(comms[3], numbers(0, 1000), 2),
    ]
    world.all_reduce(death, "max")
    if world.rank == 2:
        until(lambda: time.monotonic_ns() > death[0])
        os.kill(os.getpid(), signal.SIGKILL)
    with raises(oxccl.RemoteError, "rank 2, whose process has ended"):
        irecv(comms[4], numbers(0), 2).wait()
    for work in works:
        until(work.done)
        with raises(oxccl.RemoteError, "rank 2, whose process has ended"):
            work.wait()
    assert time.monotonic_ns() - death[0] < 1e9
    assert world.lost_ranks() == [2]
    world.shrink([2]).barrier()
