"""Each collective, against values that every rank can work out alone."""

import functools
import operator
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from ranks import on_every_rank

pytestmark = pytest.mark.parametrize("world", [1, 2, 3, "distant"], ids="{}-ranks".format, indirect=True)

OPERATORS = {
    "SUM": lambda stack: stack.sum(0),
    "AVG": lambda stack: stack.sum(0) / len(stack),
    "PRODUCT": lambda stack: stack.prod(0),
    "MIN": lambda stack: stack.amin(0),
    "MAX": lambda stack: stack.amax(0),
}
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(), (0,), (3, 0), (5, 7), (300_001,)]


def values(rank, *shape, low=-4):
    """Small whole numbers, so that the order of a reduction does not matter."""
    return torch.randint(low, 5, shape, generator=torch.Generator().manual_seed(rank)).double()


def everyones(world, *shape, low=-4):
    return torch.stack([values(rank, *shape, low=low) for rank in range(world.size)])


@on_every_rank
def test_all_reduce_of_every_type_and_operator(world):
    for dtype in UNSIGNED + SIGNED + FLOATS:
        stack = everyones(world, 100, low=0 if dtype in UNSIGNED else -4)
        for name, reference in OPERATORS.items():
            tensor = stack[world.rank].to(dtype, copy=True)
            dist.all_reduce(tensor, getattr(ReduceOp, name))
            assert torch.equal(tensor.double(), reference(stack).to(dtype).double()), (dtype, name)


@on_every_rank
def test_bits_and_truth_values(world):
    bitwise = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
    logical = {"SUM": operator.or_, "MAX": operator.or_, "PRODUCT": operator.and_, "MIN": operator.and_, **bitwise}
    numbers = everyones(world, 101)
    for stack, operators in [(numbers > 0, logical), *((numbers.to(dtype), bitwise) for dtype in SIGNED)]:
        for name, combine in operators.items():
            dist.all_reduce(tensor := stack[world.rank].clone(), getattr(ReduceOp, name))
            assert tensor.numpy().tobytes() == functools.reduce(combine, stack).numpy().tobytes(), (stack.dtype, name)


@on_every_rank
def test_complex_numbers(world):
    for dtype in (torch.complex64, torch.complex128):
        stack = torch.view_as_complex(everyones(world, world.size, 5, 2)).to(dtype)
        dist.reduce(tensor := stack[world.rank].clone(), 0)
        assert torch.equal(tensor, stack[world.rank] if world.rank else stack.sum(0))
        dist.reduce_scatter_tensor(part := torch.empty(5, dtype=dtype), stack[world.rank].conj(), ReduceOp.AVG)
        torch.testing.assert_close(part, stack.mean(0)[world.rank].conj())


@on_every_rank
def test_a_pre_multiplied_sum(world):
    expected = sum((rank + 0.5) * values(rank, 9) for rank in range(world.size))
    for factor in (world.rank + 0.5, torch.tensor([world.rank + 0.5], dtype=torch.bfloat16)):
        dist.all_reduce(tensor := values(world.rank, 9).bfloat16(), dist._make_nccl_premul_sum(factor))
        assert torch.equal(tensor.double(), expected)


@on_every_rank
def test_all_reduce(world):
    for shape in SHAPES:
        tensor = values(world.rank, *shape)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, everyones(world, *shape).sum(0))


@on_every_rank
def test_reduce_changes_only_the_root(world):
    for shape in SHAPES:
        stack = everyones(world, *shape)
        for root in range(world.size):
            tensor = values(world.rank, *shape)
            dist.reduce(tensor, root, ReduceOp.MAX)
            assert torch.equal(tensor, stack.amax(0) if world.rank == root else stack[world.rank])


@on_every_rank
def test_broadcast(world):
    for shape in SHAPES:
        for root in range(world.size):
            tensor = values(world.rank, *shape)
            dist.broadcast(tensor, root)
            assert torch.equal(tensor, values(root, *shape))


@on_every_rank
def test_all_gather(world):
    for shape in SHAPES:
        expected, mine = everyones(world, *shape), values(world.rank, *shape)
        parts = [torch.full_like(mine, torch.nan) for _ in range(world.size)]
        dist.all_gather(parts, mine)
        assert torch.equal(torch.stack(parts), expected)

        whole = torch.full_like(expected, torch.nan)
        dist.all_gather_into_tensor(whole, mine)
        assert torch.equal(whole, expected)

        whole.fill_(torch.nan)[world.rank] = mine
        dist.all_gather_into_tensor(whole, whole[world.rank])
        assert torch.equal(whole, expected)


@on_every_rank
def test_reduce_scatter(world):
    for shape in SHAPES:
        mine = values(world.rank, world.size, *shape)
        expected = everyones(world, world.size, *shape).amin(0)[world.rank]
        output = torch.full_like(expected, torch.nan)
        dist.reduce_scatter(output, list(mine), ReduceOp.MIN)
        assert torch.equal(output, expected)

        dist.reduce_scatter_tensor(output.fill_(torch.nan), mine, ReduceOp.MIN)
        assert torch.equal(output, expected)
        assert torch.equal(mine, values(world.rank, world.size, *shape))

        dist.reduce_scatter_tensor(mine[world.rank], mine, ReduceOp.MIN)
        assert torch.equal(mine[world.rank], expected)


@on_every_rank
def test_uneven_lists(world):
    counts = [rank * 50_001 for rank in range(world.size)]
    parts = [torch.empty(count).double() for count in counts]
    dist.all_gather(parts, values(world.rank, counts[world.rank]))
    assert all(torch.equal(part, values(rank, len(part))) for rank, part in enumerate(parts))

    dist.reduce_scatter(parts[world.rank], list(values(world.rank, sum(counts)).split(counts)))
    assert torch.equal(parts[world.rank], everyones(world, sum(counts)).sum(0).split(counts)[world.rank])


@on_every_rank
def test_gather_and_scatter(world):
    for shape in SHAPES:
        stack = everyones(world, *shape)
        for root in range(world.size):
            parts = list(torch.zeros_like(stack)) if world.rank == root else None
            dist.gather(stack[world.rank], parts, root)
            assert parts is None or torch.equal(torch.stack(parts), stack)
            dist.scatter(part := torch.zeros_like(stack[0]), parts, root)
            assert torch.equal(part, stack[world.rank])


@on_every_rank
def test_all_to_all(world):
    for shape in SHAPES:
        stack = everyones(world, world.size, *shape)
        dist.all_to_all_single(output := torch.zeros_like(stack[0]), stack[world.rank])
        assert torch.equal(output, stack[:, world.rank])


@on_every_rank
def test_uneven_all_to_all(world):
    def block(source, target):
        return values(10 * source + target, (2 * source + target) % 4 * 20_001, 3)

    sent = [block(world.rank, peer) for peer in range(world.size)]
    expected = [block(peer, world.rank) for peer in range(world.size)]
    dist.all_to_all(parts := [torch.zeros_like(part.T).T for part in expected], sent)
    assert all(map(torch.equal, parts, expected))

    splits = [[len(part) for part in side] for side in (expected, sent)]
    whole = torch.cat(expected)
    dist.all_to_all_single(output := torch.zeros_like(whole), torch.cat(sent), *splits, async_op=True).wait()
    assert torch.equal(output, whole)
    assert torch.equal(functional.all_to_all_single(torch.cat(sent), *splits, dist.group.WORLD), whole)


@on_every_rank
def test_barrier_waits_for_all(world):
    store = dist.distributed_c10d._get_default_store()
    for turn in range(5):
        store.add(f"arrived-{turn}", 1)
        dist.barrier()
        assert store.add(f"arrived-{turn}", 0) == world.size


@on_every_rank
def test_coalesced_forms(world):
    stacks = [everyones(world, world.size, count) for count in (3, 0, 8)]
    mine = [stack[world.rank] for stack in stacks]

    sums = [tensor.clone() for tensor in mine]
    with dist._coalescing_manager():
        for tensor in sums:
            dist.all_reduce(tensor)
    assert all(torch.equal(got, stack.sum(0)) for got, stack in zip(sums, stacks, strict=True))

    wholes = [torch.zeros_like(stack) for stack in stacks]
    with dist._coalescing_manager():
        for whole, tensor in zip(wholes, mine, strict=True):
            dist.all_gather_into_tensor(whole, tensor)
    assert all(map(torch.equal, wholes, stacks))

    shards = [torch.zeros_like(tensor[0]) for tensor in mine]
    with dist._coalescing_manager():
        for shard, tensor in zip(shards, mine, strict=True):
            dist.reduce_scatter_tensor(shard, tensor, ReduceOp.MAX)
    assert all(torch.equal(got, stack.amax(0)[world.rank]) for got, stack in zip(shards, stacks, strict=True))

    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in (copies := [tensor.clone() for tensor in mine]):
            dist.broadcast(tensor, 0, async_op=True)
    manager.wait()
    assert all(torch.equal(got, stack[0]) for got, stack in zip(copies, stacks, strict=True))

    by_rank = [[torch.zeros_like(tensor) for tensor in mine] for _ in range(world.size)]
    with pytest.warns(FutureWarning):
        dist.all_gather_coalesced(by_rank, mine)
    for rank, row in enumerate(by_rank):
        assert all(torch.equal(got, stack[rank]) for got, stack in zip(row, stacks, strict=True))


@on_every_rank
def test_objects(world):
    gathered = [None] * world.size
    dist.all_gather_object(gathered, {"name": "x" * world.rank})
    assert gathered == [{"name": "x" * rank} for rank in range(world.size)]

    objects = [world.rank, f"from {world.rank}"]
    dist.broadcast_object_list(objects, world.size - 1)
    assert objects == [world.size - 1, f"from {world.size - 1}"]

    gathered = [None] * world.size if world.rank == 0 else None
    dist.gather_object("x" * world.rank, gathered, 0)
    dist.scatter_object_list(back := [None], gathered, 0)
    assert back == ["x" * world.rank]


@on_every_rank
def test_work_and_future(world):
    tensor = torch.ones(3)
    work = dist.all_reduce(tensor, async_op=True)
    assert work.wait()
    assert work.is_completed()
    assert work.result()[0] is tensor
    assert work.get_future().then(lambda done: done.value()[0].sum()).wait() == 3 * world.size
    assert dist.barrier(async_op=True).get_future().wait() == []


@on_every_rank
def test_callers_in_cpp(world):
    group, stack = dist.group.WORLD, everyones(world, world.size, 4)
    mine = stack[world.rank]
    assert torch.equal(functional.all_reduce(mine, "max", group), stack.amax(0))
    assert torch.equal(functional.all_gather_tensor(mine, 0, group), stack.flatten(0, 1))
    assert torch.equal(functional.reduce_scatter_tensor(mine, "sum", 0, group)[0], stack.sum(0)[world.rank])
    assert torch.equal(functional.broadcast(mine, 0, group), stack[0])
    assert all(torch.equal(got, stack.sum(0)) for got in functional.all_reduce_coalesced([mine, mine], "sum", group))

    # `torch.compile` emits this one.
    operators, out = torch.ops._c10d_functional, torch.zeros_like(stack)
    operators.wait_tensor(operators.all_gather_into_tensor_out(mine, world.size, group.group_name, out=out))
    assert torch.equal(out, stack)

    dist.all_reduce(pending := functional.all_reduce(mine, "sum", group))
    assert torch.equal(pending, stack.sum(0) * world.size)


@on_every_rank
def test_shorthands(world):
    group, tensor = dist.group.WORLD, torch.tensor([world.rank + 1])
    group.allreduce(tensor, ReduceOp.MAX).wait()
    group.allreduce([tensor], op=ReduceOp.SUM).wait()
    group.broadcast(tensor, root=0).wait()
    group.allgather(parts := [torch.tensor([0]) for _ in range(world.size)], tensor).wait()
    group.barrier().wait()
    assert parts == [world.size**2] * world.size


@on_every_rank
def test_registered_tensors_take_no_copy(world):
    group = dist.group.WORLD
    tensor = group.empty(1000, 1000, dtype=torch.float64)
    dist.all_reduce(tensor.copy_(values(world.rank, 1000, 1000)))
    assert torch.equal(tensor, everyones(world, 1000, 1000).sum(0))

    def route():
        return group._host.comm.route("all_reduce", tensor.data_ptr(), tensor.data_ptr(), tensor.numel(), "f64")

    assert route() == "direct" or world.size == 1 or "NCCL_HOSTID" in os.environ
    group.release(tensor)
    assert route() != "direct" or world.size == 1


@on_every_rank
def test_split(world):
    members = list(reversed(range(world.rank % 2, world.size, 2)))
    group = dist.group.WORLD.split_group(members)
    group.allgather([parts := [torch.tensor(0) for _ in members]], [torch.tensor(world.rank)]).wait()
    assert parts == members
    group.shutdown()
    assert dist.group.WORLD.split_group([]) is None


@on_every_rank
def test_subgroup(world):
    members = sorted({0, world.size - 1})
    group = dist.new_group(members, group_desc="ends")
    if world.rank in members:
        assert (group.name(), group.group_desc, dist.get_backend(group)) == ("oxccl", "ends", "oxccl")
        tensor = torch.tensor(world.rank)
        dist.broadcast(tensor, members[-1], group)
        dist.all_reduce(tensor, group=group)
        assert tensor == members[-1] * len(members)
        dist.destroy_process_group(group)
