import re
import time
from array import array
from contextlib import contextmanager

BARRIER = ("barrier", 0, 0, 0, "u8", "sum", 0)


@contextmanager
def raises(kind, pattern=""):
    try:
        yield
    except kind as error:
        if not re.search(pattern, str(error)):
            raise
    else:
        raise AssertionError(f"no {kind.__name__} with {pattern!r}")


def numbers(value, count=1):
    return array("q", [value]) * count


def summing(data):
    address, count = data.buffer_info()
    return "all_reduce", address, address, count, "i64", "sum", 0


def isend(comm, data, peer, tag=0):
    return comm.isend(data.buffer_info()[0], 8 * len(data), peer, tag, data)


def irecv(comm, data, peer, tag=0):
    return comm.irecv(data.buffer_info()[0], 8 * len(data), peer, tag, data)


def child_of(comm):
    """The private side of a new communicator of the same ranks, for a test to break."""
    child = comm._native.split(0, 0)
    child.open_post()
    return child


def until(condition):
    """Waits with no help to the work."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
