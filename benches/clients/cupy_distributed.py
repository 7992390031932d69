"""cupyx.distributed's NCCL backend, as two processes on GPU 0."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import cupy
import numpy as np
import parts
from parts import ADDRESS, COUNTS, PORT, RANK, RANKS, expect, inputs

if TYPE_CHECKING:
    from cupyx.distributed import NCCLBackend


@contextmanager
def session() -> Iterator["NCCLBackend"]:
    # CuPy would start MPI on import, though its own store does the rendezvous here.
    sys.modules["mpi4py"] = None  # type: ignore[assignment]
    from cupyx.distributed import init_process_group

    cupy.cuda.Device(0).use()
    backend = init_process_group(RANKS, RANK, host=ADDRESS, port=PORT)
    # The store is a child process, which Python would wait for at exit.
    backend.stop()
    yield backend


def zeros(*shape: int) -> cupy.ndarray:
    return cupy.asarray(np.zeros(shape, np.float32))


def collectives(backend: "NCCLBackend") -> None:
    for root, count in enumerate(COUNTS):
        data = inputs(RANKS, count)
        given, whole, share = cupy.asarray(data[RANK]), zeros(RANKS, count), zeros(count)
        backend.all_reduce(given, whole, "prod")
        expect("all_reduce", whole.get(), data.prod(0))
        backend.reduce(given, whole, root)
        expect("reduce", whole.get(), data.sum(0) if root == RANK else data.prod(0))
        backend.reduce_scatter(given, share, count)
        expect("reduce_scatter", share.get(), data.sum(0)[RANK])
        backend.all_gather(given[0], whole, count)
        expect("all_gather", whole.get(), data[:, 0])
        backend.broadcast(given, root)
        expect("broadcast", given.get(), data[root])


def p2p(backend: "NCCLBackend") -> None:
    """CuPy makes all of these of sends and receives, some to the rank itself."""
    for root, count in enumerate(COUNTS):
        data = inputs(RANKS, count)
        given, whole, share = cupy.asarray(data[RANK]), zeros(RANKS, count), zeros(count)
        backend.gather(given[0], whole, root)
        expect("gather", whole.get(), data[:, 0] * (root == RANK))
        backend.scatter(given, share, root)
        expect("scatter", share.get(), data[root, RANK])
        backend.all_to_all(given, whole)
        expect("all_to_all", whole.get(), data[:, RANK])
        backend.send_recv(given, whole, 1 - RANK)
        expect("send_recv", whole.get(), data[1 - RANK])


if __name__ == "__main__":
    parts.run(session(), [collectives, p2p])
