"""Waits that can never end, and others that only look so."""

import threading
import time
from datetime import timedelta

import oxccl
from scenarios import BARRIER, child_of, irecv, isend, numbers, raises

# Longer than a proof takes.
WHILE = 1.2


def main(world):
    rank, peer = world.rank, 1 - world.rank
    plain, tagged, mixed, first, second = (child_of(world) for _ in range(5))
    with raises(oxccl.Error, "deadlock: rank 0 waits in recv #1 for rank 1"):
        plain.run([], [(False, 0, 0, peer)])
    with raises(oxccl.Error, "deadlock: rank 0 waits in recv with tag 1 for rank 1; rank 1 waits in recv with tag 1"):
        irecv(tagged, numbers(0), peer, 1).wait()
    with raises(oxccl.Error, "deadlock: rank 0 waits in barrier #1 for rank 1; rank 1 waits in send with tag 0"):
        (isend(mixed, numbers(0, 1000), 0) if rank else mixed.start([BARRIER], [], None)).wait()

    # Rank 0's main thread sleeps, but a callback that is yet to come makes the call that rank 1 waits in.
    if rank == 0:
        has_ended = threading.Event()
        work = first.start([BARRIER], [], None)
        message = irecv(second, numbers(0), 1)
        message.add_done_callback(lambda _: (time.sleep(WHILE), second.submit(*BARRIER), has_ended.set()))
        work.wait()
        has_ended.wait()
    else:
        isend(second, numbers(0), 0).wait()
        second.submit(*BARRIER)
        first.submit(*BARRIER)

    # A wait with a limit ends by itself.
    work = irecv(first, numbers(0), peer)
    assert work.wait(timedelta(seconds=WHILE) if rank == 0 else None) == (rank == 1)
    isend(first, numbers(0), peer).wait()
    work.wait()
