"""vLLM's PyNcclCommunicator, as two processes on GPU 0. It finds oxccl through VLLM_NCCL_SO_PATH alone."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import parts
import torch
from parts import ADDRESS, COUNTS, PORT, RANK, RANKS, inputs, require
from torch.distributed import ReduceOp
from torch_arrays import DEVICE, check, on_gpu, zeros
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.utils import StatelessProcessGroup

PEER = 1 - RANK


@dataclass
class Job:
    group: StatelessProcessGroup
    comm: PyNcclCommunicator


@contextmanager
def session() -> Iterator[Job]:
    torch.cuda.set_device(DEVICE)
    # Otherwise vLLM changes the current stream at its first call, and only if it has detected the GPU through NVML.
    torch.cuda.set_stream(torch.cuda.Stream())
    group = StatelessProcessGroup.create(ADDRESS, PORT, RANK, RANKS)
    job = Job(group, connect(group))
    yield job
    group.barrier()
    job.comm.destroy()


def connect(group: StatelessProcessGroup) -> PyNcclCommunicator:
    comm = PyNcclCommunicator(group, DEVICE)
    if comm.disabled:
        raise RuntimeError("vLLM could not load the library, and disabled the communicator")
    return comm


class Step:
    """A captured all-reduce and all-gather, as in a layer that is tensor parallel."""

    def __init__(self, comm: PyNcclCommunicator, count: int) -> None:
        self.given, self.gathered, self.graph = zeros(count), zeros(RANKS, count), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.total = comm.all_reduce(self.given)
            comm.all_gather(self.gathered, self.given)

    def replay(self, seed: int) -> None:
        data = inputs(len(self.given), seed=seed)
        self.given.copy_(on_gpu(data[RANK]))
        self.graph.replay()
        check(f"all_reduce in replay {seed}", self.total, data.sum(0))
        check(f"all_gather in replay {seed}", self.gathered, data)


def collectives(job: Job) -> None:
    comm = job.comm
    for root, count in enumerate(COUNTS):
        data = inputs(RANKS, count)
        given, gathered, share = on_gpu(data[RANK]), zeros(RANKS, count), zeros(count)
        check("all_reduce", comm.all_reduce(given.bfloat16()), data.sum(0))
        check("max", comm.all_reduce(given, op=ReduceOp.MAX), data.max(0))
        comm.all_gather(gathered, given[0])
        check("all_gather", gathered, data[:, 0])
        comm.reduce_scatter(share, given)
        check("reduce_scatter", share, data.sum(0)[RANK])
        comm.broadcast(given, root)
        check("broadcast", given, data[root])


def uneven(job: Job) -> None:
    """vLLM makes these of groups of broadcasts and of reduces."""
    sizes, data = list(COUNTS), inputs(sum(COUNTS))
    shares = [np.split(row, sizes[:1]) for row in data]
    gathered, share = zeros(sum(sizes)), zeros(sizes[RANK])
    job.comm.all_gatherv(gathered, on_gpu(shares[RANK][RANK]), sizes)
    check("all_gatherv", gathered, np.concatenate([shares[rank][rank] for rank in range(RANKS)]))
    job.comm.reduce_scatterv(share, on_gpu(data[RANK]), sizes)
    check("reduce_scatterv", share, shares[0][RANK] + shares[1][RANK])


def p2p(job: Job) -> None:
    for count in COUNTS:
        data, received, exchanged = inputs(RANKS, count), zeros(RANKS, count), zeros(RANKS, count)
        given = on_gpu(data[RANK])
        for sender in range(RANKS):
            if sender == RANK:
                job.comm.send(given, PEER)
            else:
                job.comm.recv(received, PEER)
        check("recv", received, data[PEER])
        job.comm.all_to_all_single(exchanged, given, [1] * RANKS, [1] * RANKS)
        check("all_to_all_single", exchanged, data[:, RANK])


def graph_replay(job: Job) -> None:
    steps = [Step(job.comm, count) for count in COUNTS]
    for seed in range(3):
        for step in steps:
            step.replay(seed)
        data = inputs(COUNTS[0], seed=seed)
        check("all_reduce between replays", job.comm.all_reduce(on_gpu(data[RANK])), data.sum(0))


def suspend_resume(job: Job) -> None:
    """As in vLLM's sleep mode, whose graphs outlive the sleep."""
    require(job.comm.nccl.has_symbol("ncclCommSuspend"), "vLLM found no ncclCommSuspend")
    step = Step(job.comm, COUNTS[1])
    step.replay(0)
    for seed in 1, 2:
        job.comm.suspend()
        job.comm.resume()
        data = inputs(COUNTS[1], seed=seed)
        check("all_reduce after resume", job.comm.all_reduce(on_gpu(data[RANK])), data.sum(0))
        step.replay(seed)


def abort_with_live_graph(job: Job) -> None:
    comm = connect(job.group)
    step = Step(comm, COUNTS[1])
    step.replay(0)
    # Neither rank may abort under its peer's replay.
    job.group.barrier()

    # vLLM aborts on a thread, which it abandons after 5 s, and whose exception nobody would see.
    threading.excepthook = lambda failure: require(False, f"abort raised {failure.exc_value}")
    threads, start = set(threading.enumerate()), time.monotonic()
    comm.destroy()
    parts.notes.append(f"{time.monotonic() - start:.2f} s")
    require(set(threading.enumerate()) <= threads, "abort waits for the graph")
    del step
    torch.cuda.synchronize()
    data = inputs(COUNTS[1])
    check("all_reduce on another communicator", job.comm.all_reduce(on_gpu(data[RANK])), data.sum(0))


if __name__ == "__main__":
    parts.run(session(), [collectives, uneven, p2p, graph_replay, suspend_resume, abort_with_live_graph])
