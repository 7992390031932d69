"""Tensors that are more than a dense array of numbers."""

import warnings

import torch
import torch.distributed as dist

from ranks import on_every_rank

VIEWS = [
    lambda base: base.T,
    lambda base: base[::2, 1::3],
    lambda base: base[:, 2],
    lambda base: base[1:3],
    lambda base: base[2, 2],
    lambda base: base[:0, ::2],
]


def grid(rank):
    return torch.arange(24.0).view(4, 6) + 100 * rank


def check_every_collective(world, make):
    """`make(values)` gives a tensor of the kind under test with those values."""
    rank, size = world.rank, world.size
    stack = torch.stack([grid(each) for each in range(size)])

    dist.all_reduce(tensor := make(grid(rank)))
    assert torch.equal(tensor, stack.sum(0))
    dist.reduce(tensor := make(grid(rank)), 1)
    assert torch.equal(tensor, stack.sum(0) if rank == 1 else grid(rank))
    dist.broadcast(tensor := make(grid(rank)), 1)
    assert torch.equal(tensor, grid(1))
    dist.all_gather(parts := [make(grid(9)) for _ in range(size)], make(grid(rank)))
    assert torch.equal(torch.stack(parts), stack)
    dist.all_gather_into_tensor(tensor := make(stack * 0), make(grid(rank)))
    assert torch.equal(tensor, stack)
    dist.reduce_scatter(tensor := make(grid(9)), [make(part) for part in stack])
    assert torch.equal(tensor, grid(rank) * size)
    dist.reduce_scatter_tensor(tensor := make(grid(9)), make(stack))
    assert torch.equal(tensor, grid(rank) * size)
    dist.gather(make(grid(rank)), parts := [make(grid(9)) for _ in range(size)] if rank == 1 else None, 1)
    dist.scatter(tensor := make(grid(9)), parts, 1)
    assert torch.equal(tensor, grid(rank))
    dist.all_to_all_single(tensor := make(stack * 0), make(stack), async_op=True).wait()
    assert torch.equal(tensor, grid(rank).expand_as(stack))


def transposed(values):
    return values.mT.contiguous().mT


@on_every_rank
def test_ranks_may_have_different_strides(world):
    check_every_collective(world, transposed if world.rank else torch.clone)


@on_every_rank
def test_tensors_that_require_grad(world):
    for layout in (torch.clone, transposed):
        check_every_collective(world, lambda values, layout=layout: layout(values).requires_grad_())


@on_every_rank
def test_inference_tensors(world):
    for layout in (torch.clone, transposed):
        check_every_collective(world, torch.inference_mode()(layout))
        with torch.inference_mode():
            check_every_collective(world, layout)


@on_every_rank
def test_lazy_negation_and_conjugation(world):
    check_every_collective(world, lambda values: torch._neg_view(-values))

    mine = torch.tensor([1j * (world.rank + 1)])
    dist.group.WORLD.broadcast([conjugate := mine.conj()]).wait()
    assert conjugate == -1j


@on_every_rank
def test_a_view_leaves_its_neighbours_alone(world):
    total = sum(grid(rank) for rank in range(world.size))
    for view in VIEWS:
        base, expected = grid(world.rank), grid(world.rank)
        view(expected).copy_(view(total))
        dist.all_reduce(view(base))
        assert torch.equal(base, expected)


@on_every_rank
def test_an_expanded_input(world):
    whole = torch.empty(world.size, 4, dtype=torch.int64)
    dist.all_gather_into_tensor(whole, torch.tensor(world.rank).expand(4))
    assert whole.tolist() == [[rank] * 4 for rank in range(world.size)]


@on_every_rank
def test_any_type_is_moved(world):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in sorted((dtype for dtype in dtypes if not str(dtype).startswith("torch.q")), key=str):
            generator = torch.Generator().manual_seed(0)
            expected = torch.randint(2, (world.size, 4, 32), dtype=torch.uint8, generator=generator)
            gathered = torch.zeros_like(expected)
            dist.all_gather([part.view(dtype).T for part in gathered], expected[world.rank].view(dtype).T)
            assert torch.equal(gathered, expected), dtype

            mine = expected[world.rank].clone()
            dist.broadcast(mine.view(dtype), 1)
            assert torch.equal(mine, expected[1]), dtype
