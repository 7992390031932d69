"""Work that goes on while its caller does."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import oxccl
from ranks import on_every_rank

pytestmark = pytest.mark.parametrize("world", [2], ids="{}ranks".format, indirect=True)


def in_turn(world, first, second):
    """Rank 1 does its part only once rank 0's has returned, which a blocking collective would not."""
    if world.rank == 1:
        dist.recv(torch.empty(0), 0)
        return second()
    result = first()
    dist.send(torch.empty(0), 1)
    return result


@on_every_rank
def test_a_call_returns_before_its_peer_comes(world):
    tensors = [torch.ones(300_000), torch.ones(3, 2).T]

    def start():
        return [dist.all_reduce(tensor, async_op=True) for tensor in tensors]

    def start_alone():
        works = start()
        assert not any(work.is_completed() or work.get_future().done() for work in works)
        with pytest.raises(oxccl.TimedOutError, match=r"all_reduce has not finished within 0\.01 s"):
            works[0].wait(timedelta(milliseconds=10))
        return works

    works = in_turn(world, start_alone, start)
    # A later call finishes the earlier ones, though nobody waits for them.
    dist.barrier()
    assert all(tensor.eq(2).all() for tensor in tensors)
    assert all(work.is_success() and work.wait() for work in works)


@on_every_rank
def test_a_future_completes_by_itself_and_its_callback_may_communicate(world):
    tensor, done = torch.ones(3), threading.Event()

    def again(future):
        dist.all_reduce(future.value()[0], async_op=True).wait()
        done.set()

    def start():
        return dist.all_reduce(tensor, async_op=True).get_future().then(again)

    future = in_turn(world, start, start)
    assert done.wait(30)
    future.wait()
    assert tensor.tolist() == [4] * 3


@on_every_rank
def test_a_strided_input_is_read_in_its_turn(world):
    tensor = torch.ones(3, 2).T

    def start():
        return [dist.all_reduce(tensor, async_op=True) for _ in range(3)]

    in_turn(world, start, start)
    dist.all_reduce(tensor)
    assert tensor.eq(16).all()


@on_every_rank
def test_tensors_and_handles_may_be_dropped(world):
    def start():
        dist.all_gather_into_tensor(gathered, torch.full((100_000,), 1.0 + world.rank), async_op=True)
        return [torch.zeros(100_000) for _ in range(4)]

    gathered = torch.empty(2, 100_000)
    in_turn(world, start, start)
    dist.barrier()
    assert gathered.mean(1).tolist() == [1, 2]


@on_every_rank
def test_ddp_goes_on_with_the_backward_pass(world):
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(3)))
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.1)
    # The buckets settle in the second step.
    for _ in range(2):
        parallel(torch.ones(300)).sum().backward()
    loss = parallel(data := torch.full((300,), 1.0 + world.rank, requires_grad=True)).sum()
    if world.rank == 0:
        # This runs at the end of the pass, when the later layers' buckets still lack rank 1.
        data.register_hook(lambda _: dist.send(torch.empty(0), 1))
    else:
        dist.recv(torch.empty(0), 0)
    loss.backward()
    dist.all_gather_into_tensor(both := torch.empty(2, 300, 300), model[0].weight.grad)
    assert torch.equal(both[0], both[1])


@on_every_rank
def test_a_failure_reaches_the_handle_and_the_future(world):
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(4 + world.rank), group=group, async_op=True)
    message = "ranks disagree: rank 0 called all_reduce #2 with count 4, but rank 1 with count 5"
    with pytest.raises(RuntimeError, match=f"MismatchError: {message}"):
        work.get_future().wait()
    with pytest.raises(oxccl.MismatchError, match=f"^{message}$"):
        work.wait()
    assert (work.is_completed(), work.is_success(), str(work.exception())) == (True, False, message)


@on_every_rank
def test_a_blocking_call_that_outlasts_its_own_timeout_aborts_the_group(world):
    group, options = dist.new_group(), dist.BarrierOptions()
    options.asyncOp, options.timeout = False, timedelta(milliseconds=50)
    if world.rank == 0:
        with pytest.raises(oxccl.TimedOutError, match="barrier has not finished"):
            group.barrier(options)
        with pytest.raises(oxccl.AbortedError):
            dist.barrier(group)
    dist.barrier()
