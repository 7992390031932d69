"""Ctrl-C, and other signals, in waits for a rank that makes no call."""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import oxccl
from scenarios import BARRIER, irecv, isend, numbers, raises, until


def pair():
    comms = [comm._native for comm in oxccl.Communicator.local(2, timeout=60)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda comm: comm.open_post(), comms))
    return comms


def interrupt(wait, *arguments, after=0.08):
    with raises(KeyboardInterrupt):
        threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait(*arguments)


def main(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupt(lambda: oxccl.Communicator(oxccl.unique_id(), 0, 2, timeout=60))
    for method, arguments in [("submit", BARRIER), ("split", (0, 0)), ("allocate", (1,))]:
        comm, peer = pair()
        interrupt(getattr(comm, method), *arguments)
        with raises(oxccl.AbortedError, "rank 0 has waited .* for rank 1 in .*, and was interrupted"):
            comm.check()
        assert peer.lost_ranks() == [0]

    # A call that had yet to get its turn aborts too.
    comm, peer = pair()
    assert not comm.start([BARRIER], [], None).wait(timedelta(seconds=0.1))
    interrupt(comm.submit, *BARRIER)
    assert peer.lost_ranks() == [0]

    # Work goes on.
    comm, peer = pair()
    work, message = comm.start([BARRIER], [], None), irecv(comm, numbers(0), 1)
    interrupt(lambda: work.wait(timedelta(seconds=60)))
    for wait in (work.wait, message.wait):
        interrupt(wait)
    interrupt(time.sleep, 60, after=0.15)
    time.sleep(0.4)
    peer.submit(*BARRIER)
    isend(peer, numbers(0), 0).wait()
    until(lambda: work.done() and message.done())
    assert (work.exception(), message.exception()) == (None, None)

    # A handler that raises nothing lets the call go on, and cannot begin another.
    def handle(*_):
        with raises(oxccl.InvalidUsageError, "signal handler"):
            comm.submit(*BARRIER)
        peer.start([BARRIER], [], None)

    signal.signal(signal.SIGALRM, handle)
    comm.flush()
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    comm.submit(*BARRIER)

    comm.start([BARRIER], [], None)
    interrupt(comm.close)
    assert peer.lost_ranks() == [0]

    # The main thread waits where no signal can reach it, as it does for a future of PyTorch's.
    (comm, peer), libc, mutex = pair(), ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    work = comm.start([BARRIER], [], None, lambda _: libc.pthread_mutex_unlock(mutex))
    interrupt(lambda: (libc.pthread_mutex_lock(mutex), time.sleep(60)), after=0.5)
    with raises(oxccl.AbortedError, "was interrupted"):
        work.wait()
