"""DistributedDataParallel gives Gloo's bits. With two ranks there is only one order to add in."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from ranks import on_every_rank

MODES = ["plain", "bucket_view", "unused", "static_graph", "no_sync", "join", "hook"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 300))
        self.optional = nn.Linear(300, 300)
        self.register_buffer("mask", torch.rand(300) < 0.9)

    def forward(self, images, skip):
        features = self.body(images) * self.mask
        return features if skip else self.optional(features)


@functools.cache
def gloo():
    return dist.new_group(backend="gloo")


def train(rank, group, mode):
    torch.manual_seed(rank)
    model = DistributedDataParallel(
        Model().to(memory_format=torch.channels_last),
        process_group=group,
        bucket_cap_mb=0.1,
        gradient_as_bucket_view=mode == "bucket_view",
        find_unused_parameters=mode == "unused",
        static_graph=mode == "static_graph",
    )
    if mode == "hook":
        model.register_comm_hook(group, fp16_compress_hook)
    if mode == "chained_hook":
        model.register_comm_hook(PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def backward(step):
        skip = mode == "static_graph" or (mode == "unused" and step % (rank + 2) == 0)
        model(torch.randn(4, 3, 8, 8), skip).square().mean().backward()

    with model.join() if mode == "join" else contextlib.nullcontext():
        for step in range(4 + rank if mode == "join" else 4):
            optimizer.zero_grad()
            if mode == "no_sync":
                with model.no_sync():
                    backward(step)
            backward(step)
            optimizer.step()
    return model


def bits(tensors):
    return b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("mode", MODES)
@on_every_rank
def test_weights_and_buffers_equal_gloos(world, mode):
    ours, theirs = (train(world.rank, group, mode) for group in (dist.group.WORLD, gloo()))
    assert bits(ours.state_dict().values()) == bits(theirs.state_dict().values())


@pytest.mark.parametrize("world", [3], indirect=True)
@pytest.mark.parametrize("mode", [*MODES, "chained_hook"])
@on_every_rank
def test_three_ranks_agree(world, mode):
    weights = [None] * world.size
    dist.all_gather_object(weights, bits(train(world.rank, dist.group.WORLD, mode).parameters()))
    assert len(set(weights)) == 1
