"""Checks the backend and `oxccl.Communicator` on GPU tensors. Ranks may share a GPU. `benches/on-gpu` runs it.

torchrun --standalone --nproc-per-node 2 python/tests/on_gpu.py [PART OF A CHECK'S NAME]
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_checks
import oxccl
from scenarios import raises

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
AFTER, BEFORE = (RANK + 1) % SIZE, (RANK - 1) % SIZE
LARGE = 5_000_003


def linger():
    """Keeps the current stream busy for some 50 ms."""
    torch.cuda._sleep(100_000_000)


def every_collective(device, is_async):
    torch.manual_seed(RANK)
    results, works = [], []

    def draw(*shape, dtype=torch.float32):
        return torch.randint(0 if dtype is torch.bool else -3, 2, shape).to(device, dtype)

    def call(outputs, function, *args, **kwargs):
        results.extend(outputs)
        works.append(function(*args, **kwargs, async_op=is_async))

    logical = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    for dtype in (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.complex64):
        for op in [ReduceOp.SUM, ReduceOp.AVG] if dtype in (torch.bfloat16, torch.complex64) else logical:
            for count in (0, 1021, 300_001):
                call([it := draw(count, dtype=dtype)], dist.all_reduce, it, op)
    call([it := draw(5, 7).T], dist.all_reduce, it, dist._make_nccl_premul_sum(0.5 + RANK))
    call([it := draw(9)], dist.all_reduce, it, dist._make_nccl_premul_sum(draw(1)))
    call([it := draw(5, 7).T], dist.reduce, it, 1)
    call([it := draw(5, 7).T], dist.broadcast, it, 1)
    call(parts := [draw(4) for _ in range(SIZE)], dist.all_gather, parts, draw(4))
    call(parts := [draw(rank) for rank in range(SIZE)], dist.all_gather, parts, draw(RANK))
    call([it := draw(SIZE * 4)], dist.all_gather_into_tensor, it, draw(4))
    call([it := draw(4)], dist.reduce_scatter_tensor, it, draw(SIZE * 4))
    call([it := draw(RANK + 1)], dist.reduce_scatter, it, [draw(rank + 1) for rank in range(SIZE)])
    call(parts := [draw(4) for _ in range(SIZE * (RANK == 1))], dist.gather, draw(4), parts, 1)
    call([it := draw(4)], dist.scatter, it, [draw(4) for _ in range(SIZE * (RANK == 1))], 1)
    call([it := draw(SIZE * 3)], dist.all_to_all_single, it, draw(SIZE * 3))
    splits = [RANK + rank for rank in range(SIZE)]
    call([it := draw(sum(splits), 999)], dist.all_to_all_single, it, draw(sum(splits), 999), splits, splits)
    call(parts := [draw(count) for count in splits], dist.all_to_all, parts, [draw(count) for count in splits])
    for work in filter(None, works):
        work.wait()
    results.append(functional.all_reduce(draw(6), "max", dist.group.WORLD) + 0)
    return [result.cpu() for result in results]


def collectives_give_the_cpus_bits():
    expected = every_collective("cpu", False)
    for is_async in (False, True):
        for index, pair in enumerate(zip(expected, every_collective("cuda", is_async), strict=True)):
            assert torch.equal(*pair), index


def work_follows_streams_and_keeps_its_tensors():
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    for way in ("wait", "future", "wait", "future"):
        with torch.cuda.stream(producer):
            gathered, mine = torch.zeros(SIZE, LARGE, device="cuda"), torch.zeros(LARGE, device="cuda")
            linger()
            work = dist.all_gather_into_tensor(gathered, mine.fill_(RANK + 1), async_op=True)
            address = mine.data_ptr()
            del mine
            assert torch.zeros(LARGE, device="cuda").data_ptr() != address
        with torch.cuda.stream(consumer):
            work.wait() if way == "wait" else work.get_future().wait()
            assert gathered.amin(1).tolist() == list(range(1, SIZE + 1)), way
        assert work.is_completed()
    strided = torch.ones(3, 2, device="cuda").T
    linger()
    works = [dist.all_reduce(strided, async_op=is_async) for is_async in (True, True, False)]
    assert strided.eq(SIZE ** len(works)).all()
    linger()
    work = dist.all_reduce(gathered, async_op=True)
    assert not work.is_completed()
    assert work.wait(timedelta(seconds=30))
    assert work.is_completed()


def messages():
    sent, got = torch.arange(LARGE, device="cuda") + RANK, torch.zeros(LARGE, dtype=torch.int64, device="cuda")
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, AFTER), dist.P2POp(dist.irecv, got, BEFORE)]):
        work.wait()
    assert torch.equal(got, sent - RANK + BEFORE)
    if RANK == 1:
        dist.send(sent[::2], 0)
    elif RANK == 0:
        dist.recv(got[::2], 1)
        assert torch.equal(got[::2], sent[::2] + 1)


def a_graph_replays():
    tensor, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert tensor.eq(SIZE**4).all()


def rmsnorm_gives_the_cpus_bits():
    def results(device):
        seeded = [torch.Generator().manual_seed(seed) for seed in (RANK, 100, 101)]
        shapes = [(300, 4096), (300, 4096), (4096,)]
        drawn = [torch.randn(shape, generator=each) for shape, each in zip(shapes, seeded, strict=True)]
        data, residual, weight = (tensor.to(device, torch.bfloat16) for tensor in drawn)
        codes, scale = torch.empty_like(data, dtype=torch.float8_e4m3fn), torch.tensor([0.02], device=device)
        oxccl.all_reduce_rmsnorm(data, weight, 1e-6, residual=residual)
        oxccl.all_reduce_rmsnorm(data, weight, 1e-6, residual=residual, out=codes, scale=scale, async_op=True).wait()
        return [tensor.view(torch.uint8).cpu() for tensor in (data, residual, codes)]

    assert all(map(torch.equal, results("cuda"), results("cpu")))


def registered_tensors():
    tensor = dist.group.WORLD.empty(LARGE, device="cuda")
    dist.all_reduce(tensor.fill_(1))
    assert tensor.eq(SIZE).all()
    dist.group.WORLD.release(tensor)


def training_equals_one_ranks():
    def gradients(wrap, data):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 999), nn.Tanh(), nn.Linear(999, 64)).cuda().double()
        wrap(model)(data).square().mean().backward()
        return [getattr(it.grad, "full_tensor", it.grad.clone)() for it in model.parameters()]

    data = torch.randn(SIZE, 8, 64, generator=torch.Generator().manual_seed(1)).cuda().double()
    mesh = init_device_mesh("cuda", (1, SIZE), mesh_dim_names=("outer", "inner"))["inner"]
    expected, kept = gradients(lambda model: model, data), []

    def ddp(model):
        kept.append(DistributedDataParallel(model, bucket_cap_mb=0.1))
        return kept[0]

    for wrap in (ddp, lambda model: fully_shard(model, mesh=mesh)):
        torch.testing.assert_close(gradients(wrap, data[RANK]), expected)


def nccl_can_take_the_gpu_tensors():
    # NVIDIA's library refuses ranks that share a GPU, so each is alone.
    group = [dist.new_group([rank], backend="cpu:oxccl,cuda:nccl") for rank in range(SIZE)][RANK]
    for device in ("cpu", "cuda"):
        dist.all_reduce(tensor := torch.ones(3, device=device), dist._make_nccl_premul_sum(2.0), group)
        got = torch.zeros_like(tensor)
        dist.all_gather_into_tensor(got, tensor, group, async_op=True).wait()
        assert got.tolist() == [2] * 3
    dist.barrier(group)
    assert group._nccl is not None
    assert not list(group._gpus)


def check_binding(comms):
    """For this process's ranks of a communicator. PyTorch's kernels go between the calls, where no rank waits."""

    def on_all(body):
        with ThreadPoolExecutor(len(comms), initializer=lambda: torch.cuda.set_device(comms[0].device)) as pool:
            return {comm.rank: result for comm, result in zip(comms, pool.map(body, comms), strict=True)}

    def calls(comm):
        rank = comm.rank
        comm.exchange([(small[rank], (rank + 1) % size)], [(got[rank], (rank - 1) % size)])
        comm.all_reduce(small[rank])
        comm.all_reduce(large[rank], stream=streams[rank])
        comm.synchronize()
        address = large[rank].data_ptr()
        return comm._native.route("all_reduce", address, address, large[rank].numel(), "f32")

    size, total = comms[0].size, sum(range(comms[0].size + 1))
    large = on_all(lambda comm: comm.empty((4, 1 << 22), torch.float32))
    small = {rank: torch.zeros(1000, device="cuda", dtype=torch.bfloat16) for rank in large}
    got, streams = {rank: small[rank].clone() for rank in large}, {rank: torch.cuda.Stream() for rank in large}
    # The calls must wait for what the tensors' own stream has yet to write.
    linger()
    for rank in large:
        small[rank].fill_(rank + 1)
        large[rank].fill_(rank + 1)
    assert set(on_all(calls).values()) == {"direct"}
    on_all(lambda comm: (comm.release(large[comm.rank]), comm.close()))
    for rank in large:
        assert large[rank].is_cuda
        assert large[rank].eq(total).all()
        assert small[rank].eq(total).all()
        assert got[rank].eq((rank - 1) % size + 1).all()


def the_binding_between_processes():
    check_binding([oxccl.Communicator.from_env(device=f"cuda:{torch.cuda.current_device()}", timeout=30)])


def the_binding_between_threads():
    if RANK == 0:
        check_binding(oxccl.Communicator.local(2, device=f"cuda:{torch.cuda.current_device()}", timeout=30))


def a_mismatch_is_raised():
    group = dist.new_group()
    try:
        dist.all_reduce(torch.ones(4 + RANK, device="cuda"), group=group, async_op=True).wait(timedelta(seconds=30))
    except oxccl.Error as error:
        message = str(error)
    assert "ranks disagree" in message
    torch.cuda.synchronize()


def a_mixture_of_experts_matches_autograd():
    for dtype, experts in [(torch.bfloat16, 5), (torch.float16, 2)]:
        moe_checks.the_layer_and_its_gradients_match_autograd("cuda", dtype, experts)
    moe_checks.the_layer_and_its_gradients_match_autograd("cuda", torch.bfloat16, group=dist.new_group(backend="gloo"))
    moe_checks.dispatch_delivers_in_order_and_carries_gradients("cuda")
    moe_checks.fp8_rows_come_with_their_scales("cuda")
    moe_checks.the_halves_are_apart_and_carry_gradients("cuda")


def a_mixture_of_experts_replays():
    it, graph = moe_checks.Problem("cuda"), torch.cuda.CUDAGraph()
    layer, (x, *rest) = oxccl.moe.Layer(it.buffer, moe_checks.INTER), it.own(*it.inputs())
    with torch.cuda.graph(graph):
        output = layer(x, it.ids[it.mine], *rest)
    for _ in range(3):
        it.ids.copy_(it.ids.roll(1, 0))
        graph.replay()
        assert torch.equal(output, it.alone(it.x, it.ids, *it.inputs()[1:])[it.mine])


def a_mixture_of_experts_names_a_bad_id():
    it = moe_checks.Problem("cuda", group=dist.new_group())
    it.ids[0, 1] = 5
    it.alone(it.x, it.ids, *it.inputs()[1:])
    torch.cuda.synchronize()
    with raises(oxccl.InvalidArgumentError, "slot 1 of token 0"):
        it.alone.check()
    with raises(oxccl.Error, "rank 0|token 0"):
        it.buffer.dispatch(it.x[it.mine], it.ids[it.mine])
    torch.cuda.synchronize()


def a_mixture_of_experts_between_threads():
    def run(comm):
        with torch.cuda.stream(torch.cuda.Stream()):
            buffer = oxccl.moe.Buffer(comm, num_max_tokens_per_rank=1, hidden=8, num_experts=2, num_topk=1)
            x = torch.ones(1, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            rows, _, handle = buffer.dispatch(x, torch.tensor([[1 - comm.rank]], device="cuda"))
            output = buffer.combine(rows, handle)
            with raises(oxccl.InvalidUsageError, "set_multithreading_enabled"):
                output.backward(x, retain_graph=True)
            with torch.autograd.set_multithreading_enabled(False):
                output.backward(x)
            assert torch.equal(x.grad, x)
            comm.barrier()

    if RANK == 0:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, oxccl.Communicator.local(2, device="cuda", timeout=20)))


def a_mixture_of_experts_replaces_mixtrals():
    moe_checks.the_layer_replaces_a_mixtral_blocks_experts("cuda")


def main():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("oxccl", device_id=device, timeout=timedelta(seconds=60))
    if sys.argv[1:] == ["unheeded"]:
        # Nothing asks the group, so the process must be ended for it.
        dist.all_reduce(tensor := torch.ones(4 + RANK, device="cuda"))
        return print(tensor.tolist())
    for check in (
        collectives_give_the_cpus_bits,
        work_follows_streams_and_keeps_its_tensors,
        messages,
        a_graph_replays,
        rmsnorm_gives_the_cpus_bits,
        registered_tensors,
        training_equals_one_ranks,
        nccl_can_take_the_gpu_tensors,
        the_binding_between_processes,
        the_binding_between_threads,
        a_mixture_of_experts_matches_autograd,
        a_mixture_of_experts_replays,
        a_mixture_of_experts_names_a_bad_id,
        a_mixture_of_experts_replaces_mixtrals,
        a_mixture_of_experts_between_threads,
        a_mismatch_is_raised,
    ):
        if not all(word in check.__name__ for word in sys.argv[1:]):
            continue
        start = time.monotonic()
        check()
        dist.barrier()
        if RANK == 0:
            print(f"{check.__name__}: passed in {time.monotonic() - start:.1f} s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
