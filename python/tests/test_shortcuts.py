"""Blocking collectives on ordinary CPU tensors make no plan, and do what a plan would."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import oxccl
from oxccl._torch.options import find_layout
from ranks import on_every_rank


def six_collectives(world, is_async):
    torch.manual_seed(world.rank)
    results = []

    def draw(rows):
        results.append(torch.randn(rows, 3))
        return results[-1]

    for function, *args in [
        (dist.all_reduce, draw(2)),
        (dist.all_reduce, draw(2), ReduceOp.MAX),
        (dist.reduce, draw(2), 1, ReduceOp.AVG),
        (dist.broadcast, draw(2), 1),
        (dist.all_gather_into_tensor, draw(2 * world.size), draw(2)),
        (dist.reduce_scatter_tensor, draw(2), draw(2 * world.size), ReduceOp.MIN),
        (dist.all_to_all_single, draw(2 * world.size), draw(2 * world.size)),
    ]:
        if work := function(*args, async_op=is_async):
            work.wait()
    return torch.cat(results)


@on_every_rank
def test_they_make_no_plan_and_meet_ranks_that_do(world):
    planned = six_collectives(world, is_async=True)
    with mock.patch("oxccl._torch.group.Plan", None):
        assert torch.equal(six_collectives(world, is_async=False), planned)
    for odd_one in range(2):
        assert torch.equal(six_collectives(world, is_async=world.rank == odd_one), planned)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_a_timeout_in_the_options_is_kept(world):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.asyncOp, options.timeout = False, timedelta(milliseconds=50)
    if world.rank == 0:
        with pytest.raises(oxccl.TimedOutError, match="all_reduce has not finished"):
            group.allreduce([torch.ones(1)], options)
    dist.barrier()


def test_options_that_are_kept_in_another_way_have_no_layout():
    class InPython:
        asyncOp, timeout = False, timedelta(0)

    class InSlots:
        __slots__ = ("asyncOp", "timeout")

    assert find_layout(dist.ReduceOptions)
    assert [find_layout(kind) for kind in (InPython, InSlots, object, float)] == [None] * 4
