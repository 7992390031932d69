"""Sends and receives between CPU tensors."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import oxccl
from ranks import on_every_rank

pytestmark = pytest.mark.parametrize("world", [3, "distant"], ids="{}-ranks".format, indirect=True)

LARGE = 1_000_003


def message(source, tag, count):
    return torch.arange(count) * 100 + 10 * tag + source


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


@on_every_rank
def test_tags_are_received_in_any_order(world):
    after, before = neighbours(world)
    counts = {1: LARGE, 2: 0, -3: 5, 4: LARGE}
    sends = [dist.isend(message(world.rank, tag, count), after, tag=tag) for tag, count in counts.items()]
    for tag, count in reversed(counts.items()):
        assert dist.recv(got := torch.empty(count, dtype=torch.int64), before, tag=tag) == before
        assert torch.equal(got, message(before, tag, count))
    assert all(send.wait() for send in sends)


@on_every_rank
def test_one_tag_keeps_its_order_and_passes_collectives(world):
    after, before = neighbours(world)
    got = torch.zeros(4, 3, dtype=torch.int64)
    receives = [dist.irecv(column, before) for column in got.T]
    dist.all_to_all(list(torch.empty(world.size, 4)), list(torch.ones(world.size, 4)))
    assert not any(receive.is_completed() for receive in receives)
    dist.barrier()
    sent = torch.arange(12).view(4, 3)
    for column in sent.T:
        dist.send(column, after)
    assert torch.equal(receives[0].get_future().wait()[0], sent[:, 0])
    assert all(receive.wait() for receive in receives)
    assert torch.equal(got, sent)


@on_every_rank
def test_any_source(world):
    if world.rank == 0:
        got = torch.empty(2, 4, dtype=torch.int64)
        sources = [dist.recv(row, tag=7) for row in got]
        assert sorted(sources) == [1, 2]
        assert all(torch.equal(row, message(source, 7, 4)) for row, source in zip(got, sources, strict=True))
    else:
        dist.send(message(world.rank, 7, 4), 0, tag=7)


@on_every_rank
def test_a_batch_goes_both_ways_round_a_ring(world):
    got = {peer: torch.empty(LARGE, dtype=torch.int64) for peer in neighbours(world)}
    sends = [dist.P2POp(dist.isend, message(world.rank, 0, LARGE), peer) for peer in got]
    for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, got[peer], peer) for peer in got]):
        work.wait()
    assert all(torch.equal(got[peer], message(peer, 0, LARGE)) for peer in got)


@on_every_rank
def test_objects(world):
    objects = [{"from": world.rank}, "x" * world.rank]
    if world.rank == 2:
        dist.send_object_list(objects, 0)
    elif world.rank == 0:
        assert dist.recv_object_list(objects, 2) == 2
        assert objects == [{"from": 2}, "xx"]


@on_every_rank
def test_a_monitored_barrier_names_who_is_late_to_all(world):
    group = dist.group.WORLD
    group.monitored_barrier(timedelta(seconds=60))
    if world.rank == 2:
        dist.barrier()
    # Only rank 0's timeout decides.
    with pytest.raises(oxccl.TimedOutError, match="rank 2 did not come"):
        group.monitored_barrier(timedelta(seconds=60 if world.rank else 0.2))
    if world.rank != 2:
        dist.barrier()
    group.monitored_barrier(timedelta(seconds=60))
