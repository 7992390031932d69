"""Ranks that disagree, lag, abort or die. Each test breaks a group of its own."""

import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import oxccl
from ranks import on_every_rank


def soon(action):
    threading.Timer(0.2, action).start()


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_a_mismatch_names_both_ranks_and_values(world):
    group = dist.new_group()
    message = "ranks disagree: rank 0 called all_reduce #2 with count 4, but rank 1 with count 5"
    with pytest.raises(oxccl.MismatchError, match=f"^{message}$"):
        dist.all_reduce(torch.ones(4 + world.rank), group=group)
    with pytest.raises(oxccl.MismatchError, match=message):
        dist.barrier(group)


@on_every_rank
def test_a_failure_in_the_backward_pass_keeps_its_message(world):
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    if world.rank == 1:
        group.abort()
    with pytest.raises(RuntimeError, match=r"rank 1.* aborted"):
        model(torch.ones(2)).sum().backward()


def lose_the_last_rank(world):
    dist.barrier()
    if world.rank == world.size - 1:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(oxccl.RemoteError, match=f"rank {world.size - 1}, whose process has ended"):
        dist.all_reduce(torch.ones(1))
    assert time.monotonic() - start < 1.2
    dist.destroy_process_group()


def test_a_killed_rank_is_named(world):
    with pytest.raises(AssertionError) as failure:
        world.run(lose_the_last_rank)
    assert str(failure.value) == f"rank {world.size - 1}: ended with status {-signal.SIGKILL}"


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("by_setting", [False, True])
@on_every_rank
def test_the_timeout_names_the_late_rank(world, by_setting):
    dist.barrier()
    with mock.patch.dict(os.environ, OXCCL_TIMEOUT="1" if by_setting else "1000"):
        group = dist.new_group(timeout=None if by_setting else timedelta(seconds=1))
    if world.rank == 0:
        with pytest.raises(oxccl.TimedOutError, match=r"waited 1\.\d s for rank 1 in barrier"):
            dist.barrier(group)
    dist.barrier()


@on_every_rank
def test_abort_from_another_thread_ends_a_wait(world):
    group = dist.new_group()
    if world.rank == 0:
        soon(group.abort)
        with pytest.raises(oxccl.AbortedError):
            dist.barrier(group)
    dist.barrier()
    if world.rank != 0:
        # If rank 0 did its part in the barrier before it gave up, only the next call misses it.
        with pytest.raises(oxccl.RemoteError, match="rank 0, which aborted"):
            [dist.barrier(group) for _ in range(2)]


@on_every_rank
def test_a_destroyed_group_says_so(world):
    group = dist.new_group()
    if world.rank == 0:
        dist.destroy_process_group(group)
    with pytest.raises(oxccl.Error, match="destroyed"):
        group.barrier().wait()


@on_every_rank
def test_ctrl_c_ends_a_wait(world):
    for wait in (dist.barrier, lambda group: dist.recv(torch.ones(1), 1, group)):
        group = dist.new_group()
        if world.rank == 0:
            soon(press_ctrl_c)
            with pytest.raises(KeyboardInterrupt):
                wait(group)
            with pytest.raises(oxccl.AbortedError):
                dist.barrier(group)
        dist.barrier()
    dist.barrier()


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_ctrl_c_between_calls_leaves_the_group_usable(world):
    dist.barrier()
    if world.rank == 0:
        soon(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            time.sleep(10)
    else:
        time.sleep(1)
    dist.barrier()


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_a_programs_own_handler_does_not_abort(world):
    handled = []
    signal.signal(signal.SIGINT, lambda *_: handled.append(True))
    group = dist.new_group()
    if world.rank == 0:
        soon(press_ctrl_c)
    else:
        time.sleep(1)
    dist.barrier(group)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert len(handled) == (world.rank == 0)
