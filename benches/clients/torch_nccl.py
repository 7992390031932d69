"""PyTorch's backend "nccl", as two ranks of torchrun on GPU 0."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import parts
import torch
import torch.distributed as dist
from parts import COUNTS, RANK, RANKS, inputs, require
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch_arrays import DEVICE, check, on_gpu, zeros
from torch_training import ddp, fsdp2, tensor_parallel

PEER = 1 - RANK


@contextmanager
def session() -> Iterator[DeviceMesh]:
    # Unless CUDA has started, a device mesh moves each rank to a GPU of its own.
    torch.cuda.init()
    torch.cuda.set_device(DEVICE)
    # With a device, the communicator is made at once, and groups are split from it.
    dist.init_process_group("nccl", device_id=DEVICE)
    yield init_device_mesh(DEVICE.type, (RANKS,))
    dist.barrier()
    dist.destroy_process_group()


def backend(mesh: DeviceMesh) -> Any:  # noqa: ANN401 - PyTorch's stubs lack much of ProcessGroupNCCL.
    return mesh.get_group()._get_backend(DEVICE)


def p2p(_: DeviceMesh) -> None:
    for count in COUNTS:
        data = inputs(2, count)
        sent, received = on_gpu(data[RANK]), zeros(2, count)
        # Both ranks receive first, which ends only if the batch is one group.
        batch = [dist.P2POp(dist.irecv, it, PEER) for it in received] + [
            dist.P2POp(dist.isend, it, PEER) for it in sent
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        check("batch_isend_irecv", received, data[PEER])

        received.zero_()
        for sender in range(RANKS):
            if sender == RANK:
                dist.send(sent, PEER)
            else:
                dist.recv(received, PEER)
        check("recv", received, data[PEER])


def all_to_all(_: DeviceMesh) -> None:
    for count in COUNTS:
        data, received = inputs(RANKS, count), zeros(RANKS, count)
        dist.all_to_all_single(received, on_gpu(data[RANK]))
        check("even", received, data[:, RANK])

        # By sender and receiver.
        lengths = np.array([[0, count], [count - 2, 3]])
        sent = np.concatenate([data[RANK, to, : lengths[RANK, to]] for to in range(RANKS)])
        want = np.concatenate([data[by, RANK, : lengths[by, RANK]] for by in range(RANKS)])
        received = zeros(len(want))
        dist.all_to_all_single(received, on_gpu(sent), lengths[:, RANK].tolist(), lengths[RANK].tolist())
        check("uneven", received, want)


def gather_scatter(_: DeviceMesh) -> None:
    for root, count in enumerate(COUNTS):
        data, gathered, scattered = inputs(count), zeros(RANKS, count), zeros(count)
        dist.gather(on_gpu(data[RANK]), list(gathered) if root == RANK else None, dst=root)
        check("gather", gathered, data * (root == RANK))
        dist.scatter(scattered, list(on_gpu(data)) if root == RANK else None, src=root)
        check("scatter", scattered, data[RANK])


def premul_sum(_: DeviceMesh) -> None:
    factors = np.array([[0.5], [3]], np.float32)
    for count in COUNTS:
        data = inputs(count)
        scalars: dict[str, Any] = {"host scalar": float(factors[RANK, 0]), "device scalar": on_gpu(factors[RANK])}
        for name, scalar in scalars.items():
            total = on_gpu(data[RANK])
            dist.all_reduce(total, dist._make_nccl_premul_sum(scalar))  # type: ignore[attr-defined]
            check(name, total, (data * factors).sum(0))


def graphs(_: DeviceMesh) -> None:
    for count in COUNTS:
        replay_and_check(count)


def replay_and_check(count: int) -> None:
    given, total, exchanged, gathered = (zeros(RANKS, count) for _ in range(4))
    share, received = zeros(count), zeros(count)

    def step() -> None:
        dist.all_reduce(total.copy_(given))
        dist.reduce_scatter_tensor(share, given.view(-1))
        dist.all_gather_into_tensor(gathered.view(-1), share)
        dist.all_to_all_single(exchanged, given)
        # Uneven, so PyTorch makes it of a send and a receive.
        lengths = [count * (rank == PEER) for rank in range(RANKS)]
        dist.all_to_all_single(received, given[0], lengths, lengths)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for seed, launch in enumerate([graph.replay, graph.replay, step, graph.replay]):
        data = inputs(RANKS, count, seed=seed)
        given.copy_(on_gpu(data[RANK]))
        launch()
        check(f"all_reduce {seed}", total, data.sum(0))
        check(f"reduce_scatter and all_gather {seed}", gathered, data.sum(0))
        check(f"all_to_all {seed}", exchanged, data[:, RANK])
        check(f"send and recv {seed}", received, data[PEER, 0])


@functools.cache
def plugged_allocator() -> torch.cuda.CUDAPluggableAllocator:
    """Kept for good, since it must outlive every block of its pool."""
    return torch.cuda.CUDAPluggableAllocator(os.environ["POOL_ALLOCATOR"], "pool_allocate", "pool_free")


def symmetric_pool(mesh: DeviceMesh) -> None:
    nccl = backend(mesh)
    if nccl.supports_tensor_alloc(DEVICE):
        allocator = nccl.mem_allocator
    else:
        parts.notes.append("mem_allocator skipped: PyTorch wants multicast for it; ncclMemAlloc was plugged in")
        allocator = plugged_allocator().allocator()
    pool, count = torch.cuda.MemPool(allocator), 1 << 20
    with torch.cuda.use_mem_pool(pool):
        whole, share = zeros(RANKS, count), zeros(count)
    torch.cuda.synchronize()
    nccl.register_mem_pool(pool, symm=True)

    data = inputs(RANKS, count)
    dist.all_reduce(whole.copy_(on_gpu(data[RANK])))
    check("all_reduce", whole, data.sum(0))
    dist.reduce_scatter_tensor(share, whole.copy_(on_gpu(data[RANK])).view(-1))
    check("reduce_scatter", share, data.sum(0)[RANK])
    dist.all_gather_into_tensor(whole.view(-1), share)
    check("all_gather", whole, data.sum(0))

    nccl.deregister_mem_pool(pool)
    # The tensors go first, so that the pool frees its memory.
    del whole, share
    del pool


def groups(mesh: DeviceMesh) -> None:
    data, splits = inputs(COUNTS[0]), backend(mesh).comm_split_count()
    made = [
        ("split_group of both", dist.split_group(split_ranks=[[0, 1]]), [0, 1]),
        ("split_group of each", dist.split_group(split_ranks=[[0], [1]]), [RANK]),
        ("new_group of both", dist.new_group([0, 1], device_id=DEVICE), [0, 1]),
        ("new_group of rank 1", dist.new_group([1], device_id=DEVICE), [1]),
    ]
    for name, group, members in made:
        if RANK in members:
            total = on_gpu(data[RANK])
            dist.all_reduce(total, group=group)
            check(name, total, data[members].sum(0))
            dist.destroy_process_group(group)
    require(backend(mesh).comm_split_count() > splits, "PyTorch made the groups without ncclCommSplit")


if __name__ == "__main__":
    training = [ddp, fsdp2, tensor_parallel]
    parts.run(session(), [*training, p2p, all_to_all, gather_scatter, premul_sum, graphs, symmetric_pool, groups])
