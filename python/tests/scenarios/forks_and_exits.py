"""A child leaves its parent's work alone, and an exit finishes the work that was started."""

import os
import sys
import threading
import time
import warnings
from contextlib import suppress

import oxccl
from scenarios import BARRIER, child_of, irecv, numbers, raises, summing

KEPT = []


def main(world):
    comm, stuck, data = child_of(world), child_of(world), numbers(1)
    memory = world.allocate(8)
    KEPT.extend([comm, stuck])
    if world.rank == 1:
        world.barrier()
        time.sleep(0.3)
        comm.submit(*summing(data))
        assert data[0] == 2
        with raises(oxccl.RemoteError, "rank 0"):
            irecv(stuck, data, 0).wait()
        return

    works = [comm.start([summing(data)], [], data, lambda _: time.sleep(0.05)), irecv(comm, numbers(0), 1)]
    warnings.simplefilter("ignore", DeprecationWarning)
    child = os.fork()
    if child == 0:
        for call in (world.barrier, works[0].wait, works[1].wait, lambda: irecv(comm, data, 1)):
            with raises(oxccl.InvalidUsageError, "a forked process cannot"):
                call()
        comm.abort()
        comm.close()
        del memory
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

    def wait_for_ever():
        with suppress(oxccl.AbortedError):
            stuck.submit(*BARRIER)

    threading.Thread(target=wait_for_ever, daemon=True).start()
    world.barrier()
