"""The all-reduce with RMSNorm, against PyTorch's arithmetic. The Rust tests check its bits."""

import pytest
import torch

import oxccl
from ranks import on_every_rank
from test_communicator import local, on_all

EPS = 1e-5


def draw(seed, dtype, shape=(2, 3, 300)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def check(call, rank, size, dtype, make=torch.clone):
    """`make(values)` gives a tensor of the kind under test with those values."""
    weight, old, own = make(draw(100, dtype, [300])), make(draw(101, dtype)), make(draw(rank, dtype))
    sums = sum(draw(each, dtype).float() for each in range(size))

    def assert_normed(actual, total, factor=1, **tolerance):
        expected = torch.nn.functional.rms_norm(total.float(), [300], weight.float(), EPS) * factor
        torch.testing.assert_close(actual, expected.to(actual.dtype), **tolerance)

    call(data := make(own), weight, EPS, residual=(residual := make(old)))
    torch.testing.assert_close(residual.cpu(), (sums + old.cpu()).to(dtype))
    assert_normed(data, residual)

    call(own, weight, EPS, residual=old, residual_out=(new := make(old * 0)), out=(out := make(old * 0)))
    assert torch.equal(new, residual)
    assert torch.equal(out, data)
    assert torch.equal(own.cpu(), draw(rank, dtype))
    assert torch.equal(old.cpu(), draw(101, dtype))

    codes, scale = make(old.to(torch.float8_e4m3fn)), make(torch.tensor([0.25]))
    call(own, weight, EPS, residual_out=new, out=codes, scale=scale)
    torch.testing.assert_close(new.cpu(), sums.to(dtype))
    assert_normed(codes.float(), new, 4, rtol=1 / 15, atol=2**-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_communicator_normalises(dtype):
    on_all(local(), lambda comm: check(comm.all_reduce_rmsnorm, comm.rank, comm.size, dtype))


@on_every_rank
def test_a_group_normalises(world):
    def later(*arguments, **keywords):
        oxccl.all_reduce_rmsnorm(*arguments, **keywords, async_op=True).wait()

    def strided(values):
        return torch.stack([values, values], -1)[..., 0]

    check(oxccl.all_reduce_rmsnorm, world.rank, world.size, torch.bfloat16)
    check(later, world.rank, world.size, torch.float16, strided)


@on_every_rank
def test_bad_arguments_are_named(world):
    data, weight = torch.ones(2, 4), torch.ones(4)
    for call in (oxccl.all_reduce_rmsnorm, local(1)[0].all_reduce_rmsnorm):
        for changes, text in [
            ({"weight": torch.ones(3)}, "weight"),
            ({"weight": torch.ones(0)}, "weight"),
            ({"weight": weight.half()}, "weight has"),
            ({"data": data.double(), "weight": weight.double()}, "(f|float)64"),
            ({"eps": -1}, "epsilon is -1"),
            ({"residual": torch.ones(4)}, "residual has 4 elements"),
            ({"residual_out": data.half()}, "residual_out has"),
            ({"out": data.half()}, "the output's type is f16"),
            ({"out": data.to(torch.float8_e5m2)}, "needs a residual_out"),
            ({"scale": torch.ones(1)}, "only an fp8 output takes a scale"),
            ({"scale": torch.ones(2)}, "scale has 2 elements"),
            ({"residual": data}, "the output and residual_out"),
        ]:
            with pytest.raises(oxccl.InvalidArgumentError, match=f"all_reduce_rmsnorm: .*{text}"):
                call(**{"data": data, "weight": weight, "eps": EPS, **changes})
