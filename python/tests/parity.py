"""Trains with each of PyTorch's ways to parallelise, on oxccl and on Gloo, and fails unless the bits are equal.

    torchrun --standalone --nproc-per-node 2 python/tests/parity.py FOLDER

There are two ranks, so that there is only one order to add in.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, debug, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH = 14


def block(hidden=22):
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


def model_of(blocks=2, hidden=22, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(block(hidden) for _ in range(blocks)))


def whole(tensors):
    return [(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach() for tensor in tensors]


def train(model, seed, clips=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    before = [tensor.clone() for tensor in whole(model.parameters())]
    torch.manual_seed(seed)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 6, WIDTH)).float().square().mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    assert not any(map(torch.equal, before, whole(model.parameters())))
    return optimizer


def ddp(mesh, _):
    model = DistributedDataParallel(model_of(), process_group=mesh["inner"].get_group(), bucket_cap_mb=0.001)
    train(model, dist.get_rank())
    return model.parameters()


def sharded(model, mesh, **options):
    for part in [*model, model]:
        fully_shard(part, mesh=mesh, **options)
    return model


def fsdp2(mesh, _):
    # An odd width needs padding.
    model = sharded(model_of(hidden=21), mesh["inner"])
    train(model, dist.get_rank(), clips=True)
    return model.parameters()


def hybrid_fsdp2_in_bf16(mesh, _):
    model = sharded(model_of(), mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model, dist.get_rank())
    return model.parameters()


def tensor_parallel(mesh, _):
    model = model_of()
    parallelize_module(model[0], mesh["inner"], {"1": ColwiseParallel(), "3": RowwiseParallel(output_layouts=Shard(1))})
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel()}
    parallelize_module(model[1], mesh["inner"], plan)
    train(sharded(model, mesh["outer"]), mesh["outer"].get_local_rank())
    return model.parameters()


def redistribution(mesh, _):
    torch.manual_seed(dist.get_rank())
    tensor = distribute_tensor(torch.randn(7, 5), mesh, [Replicate(), Shard(0)])
    moved = tensor.redistribute(mesh, [Shard(0), Shard(1)])
    return [moved.to_local(), moved.T @ moved]


def pipeline(schedule, chunks):
    def run(mesh, _):
        group, count = mesh["inner"].get_group(), 2 * chunks
        blocks, cpu = model_of(count), torch.device("cpu")
        own = range(group.rank(), count, 2)
        stages = [pipelining.PipelineStage(blocks[index], index, count, cpu, group=group) for index in own]
        steps, losses = schedule(stages if chunks > 1 else stages[0], 4, loss_fn=nn.functional.mse_loss), []
        for _ in range(2):
            data, target = torch.randn(2, 8, WIDTH)
            steps.step(data) if group.rank() == 0 else steps.step(target=target, losses=losses)
        return [*losses, *(parameter.grad for index in own for parameter in blocks[index].parameters())]

    return run


def checkpoints(mesh, folder):
    """Saved in shards, at once and in the background, and loaded into other shards and from one rank."""
    model = sharded(model_of(), mesh["inner"])
    weights, moments = get_state_dict(model, train(model, mesh["inner"].get_local_rank()))
    dcp.save({"weights": weights, "moments": moments}, checkpoint_id=folder / "now")
    dcp.async_save({"weights": weights}, checkpoint_id=folder / "later").result()
    expected, loaded = whole(weights.values()), []
    for name in ("now", "later"):
        other = model_of(seed=1)
        for part in other:
            parallelize_module(part, mesh["inner"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
        dcp.load({"weights": other.state_dict()}, checkpoint_id=folder / name)
        loaded += whole(other.state_dict().values())
    other = sharded(model_of(seed=1), mesh["inner"])
    full = dict(zip(weights, expected, strict=True)) if dist.get_rank() == 0 else {}
    set_model_state_dict(other, full, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    loaded += whole(other.state_dict().values())
    assert bits(loaded) == bits(expected * 3)
    return loaded


WAYS = {
    **{way.__name__: way for way in (ddp, fsdp2, hybrid_fsdp2_in_bf16, tensor_parallel, redistribution, checkpoints)},
    "gpipe": pipeline(pipelining.ScheduleGPipe, 1),
    "1f1b": pipeline(pipelining.Schedule1F1B, 1),
    "interleaved_1f1b": pipeline(pipelining.ScheduleInterleaved1F1B, 2),
    "zero_bubble": pipeline(pipelining.ScheduleInterleavedZeroBubble, 2),
}


def bits(tensors):
    return [tensor.numpy().tobytes() for tensor in whole(tensors)]


def main(folder):
    torch.set_num_threads(1)
    store, rank, size = next(dist.rendezvous("env://"))
    results = {}
    for backend in ("oxccl", "gloo"):
        dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=size)
        # PyTorch caches by mesh, and takes meshes of one shape and names for the same, whatever their groups.
        debug._clear_sharding_prop_cache()
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
        assert {dist.get_backend(group) for group in mesh.get_all_groups()} == {backend}
        results[backend] = {name: bits(way(mesh, folder / backend)) for name, way in WAYS.items()}
        dist.barrier()
        dist.destroy_process_group()
    for name in WAYS:
        assert results["oxccl"][name], name
        assert results["oxccl"][name] == results["gloo"][name], f"{name} differs on rank {rank}"
    if rank == 0:
        print(f"PyTorch {torch.__version__} on {size} ranks gives Gloo's bits: {', '.join(WAYS)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
