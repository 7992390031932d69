"""cupy.cuda.nccl, with three ranks in one process on GPU 0."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cupy
import numpy as np
import parts
from cupy.cuda import nccl
from parts import COUNTS, Array, expect, inputs, require

RANKS, ROOT = 3, 1
FLOAT, SUM = nccl.NCCL_FLOAT32, nccl.NCCL_SUM
Comms = list[nccl.NcclCommunicator]


@contextmanager
def session() -> Iterator[Comms]:
    comms = nccl.NcclCommunicator.initAll([0] * RANKS)
    yield comms
    for comm in comms:
        comm.check_async_error()
        comm.destroy()


def in_a_group(
    comms: Comms, data: Array, length: int, call: Callable[[nccl.NcclCommunicator, int, int, int], None]
) -> Array:
    """Makes `call(comm, source, target, stream)` for each rank, and returns the targets, of `length` elements each."""
    sources = [cupy.asarray(row) for row in data]
    targets = [cupy.asarray(np.zeros(length, np.float32)) for _ in comms]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
    cupy.cuda.runtime.deviceSynchronize()
    nccl.groupStart()
    for comm, source, target, stream in zip(comms, sources, targets, streams, strict=True):
        call(comm, source.data.ptr, target.data.ptr, stream.ptr)
    nccl.groupEnd()
    for stream in streams:
        stream.synchronize()
    return np.stack([target.get() for target in targets])


def everywhere(row: Array) -> Array:
    return np.tile(row.ravel(), (RANKS, 1))


def queries(comms: Comms) -> None:
    answers = [(comm.rank_id(), comm.size(), comm.device_id()) for comm in comms]
    require(answers == [(rank, RANKS, 0) for rank in range(RANKS)], f"rank, size and device are {answers}")


def collectives(comms: Comms) -> None:
    for count in COUNTS:
        collectives_of(comms, count)


def collectives_of(comms: Comms, n: int) -> None:
    data, wide = inputs(n, ranks=RANKS), inputs(RANKS, n, ranks=RANKS)
    got = in_a_group(comms, data, n, lambda comm, a, b, on: comm.allReduce(a, b, n, FLOAT, SUM, on))
    expect("allReduce", got, everywhere(data.sum(0)))
    got = in_a_group(comms, data, n, lambda comm, a, b, on: comm.reduce(a, b, n, FLOAT, nccl.NCCL_MAX, ROOT, on))
    expect("reduce", got[ROOT], data.max(0))
    got = in_a_group(comms, data, n, lambda comm, a, b, on: comm.broadcast(a, b, n, FLOAT, ROOT, on))
    expect("broadcast", got, everywhere(data[ROOT]))
    got = in_a_group(comms, data, n, lambda comm, a, b, on: comm.bcast(a if comm is comms[0] else b, n, FLOAT, 0, on))
    expect("bcast", got[1:], everywhere(data[0])[1:])
    got = in_a_group(comms, data, RANKS * n, lambda comm, a, b, on: comm.allGather(a, b, n, FLOAT, on))
    expect("allGather", got, everywhere(data))
    got = in_a_group(comms, wide, n, lambda comm, a, b, on: comm.reduceScatter(a, b, n, FLOAT, SUM, on))
    expect("reduceScatter", got, wide.sum(0))


def ring(comms: Comms) -> None:
    for count in COUNTS:

        def pass_on(comm: nccl.NcclCommunicator, source: int, target: int, stream: int, count: int = count) -> None:
            comm.recv(target, count, FLOAT, (comm.rank_id() - 1) % RANKS, stream)
            comm.send(source, count, FLOAT, (comm.rank_id() + 1) % RANKS, stream)

        data = inputs(count, ranks=RANKS)
        expect("recv", in_a_group(comms, data, count, pass_on), np.roll(data, 1, 0))


def join_split_abort(_: Comms) -> None:
    unique_id, n = nccl.get_unique_id(), COUNTS[0]

    def join_and_split(rank: int) -> tuple[nccl.NcclCommunicator, nccl.NcclCommunicator | None]:
        cupy.cuda.Device(0).use()
        parent = nccl.NcclCommunicator(RANKS, unique_id, rank)
        # Rank 0 stays out, and the keys put the others in reverse.
        return parent, parent.commSplit(0 if rank else -1, RANKS - rank)

    with ThreadPoolExecutor(RANKS) as threads:
        parents, children = zip(*threads.map(join_and_split, range(RANKS)), strict=True)
    require(children[0] is None, "a rank with no color got a communicator")
    pair, data = list(children[1:]), inputs(n, ranks=2)
    got = in_a_group(pair, data, 2 * n, lambda comm, a, b, on: comm.allGather(a, b, n, FLOAT, on))
    expect("allGather after commSplit", got, np.tile(data[::-1].ravel(), (2, 1)))
    for comm in *pair, *parents:
        comm.abort()


if __name__ == "__main__":
    parts.run(session(), [queries, collectives, ring, join_split_abort])
