"""A bad call raises a typed exception that names the fault, and leaves the group usable."""

import pytest
import torch
import torch.distributed as dist
from torch import ones
from torch.distributed import ReduceOp

import oxccl
from ranks import on_every_rank

pytestmark = pytest.mark.parametrize("world", [2], ids="{}ranks".format, indirect=True)


def freed_view():
    view = ones(8)[2:]
    view.untyped_storage().resize_(0)
    return view


INVALID = {
    "all_reduce: a tensor's storage has been freed": lambda: dist.all_reduce(freed_view()),
    "broadcast: a tensor's storage has been freed": lambda: dist.broadcast(freed_view(), 0, async_op=True),
    "root 2 is out of range": lambda: dist.broadcast(ones(1), 2),
    "root -1 is out of range": lambda: dist.reduce(ones(1), -1),
    "the output has 5 elements, but needs 4": lambda: dist.all_gather_into_tensor(ones(5), ones(2)),
    "the output has type torch.int32": lambda: dist.all_gather_into_tensor(ones(4).int(), ones(2)),
    "the output list has 3 tensors for 2 ranks": lambda: dist.all_gather([ones(2)] * 3, ones(2)),
    "output 0 has 3 elements": lambda: dist.all_gather([ones(3), ones(2)], ones(2)),
    "output 1 has 3 elements": lambda: dist.gather(ones(2), [ones(2), ones(3)], 0),
    "input 1 has 3 elements": lambda: dist.scatter(ones(2), [ones(2), ones(3)], 0),
    "3 rows, which 2 ranks cannot share": lambda: dist.all_to_all_single(ones(3, 2), ones(3, 2)),
    "input split sizes .1, 1. do not share 3 rows": lambda: dist.all_to_all_single(ones(2), ones(3), [1, 1], [1, 1]),
    "output split sizes .3, -1.": lambda: dist.all_to_all_single(ones(2), ones(2), [3, -1], [1, 1]),
    "gives itself 4 bytes, but takes 8": lambda: dist.all_to_all([ones(2), ones(1)], [ones(1), ones(1)]),
    "peer 2 is out of range": lambda: dist.group.WORLD.send([ones(1)], 2, 0),
    "tag 4294967296": lambda: dist.isend(ones(1), 1, tag=1 << 32),
    "operator xor is not defined for f32": lambda: dist.all_reduce(ones(1), ReduceOp.BXOR),
    "operator avg is not defined for bool": lambda: dist.all_reduce(ones(1).bool(), ReduceOp.AVG),
    "and another on meta": lambda: dist.all_gather_into_tensor(ones(2, device="meta"), ones(1)),
    "the input has 3 elements, but needs 4": lambda: dist.reduce_scatter_tensor(ones(2), ones(3)),
    "the input list has 1 tensors": lambda: dist.reduce_scatter(ones(2), [ones(2)]),
    "overlap": lambda: dist.all_gather_into_tensor(whole := ones(4), whole[1:3]),
    "a list of one item": lambda: dist.group.WORLD.allreduce([ones(1), ones(1)]),
    "1 outputs for 2 inputs": lambda: dist.group.WORLD.allgather_into_tensor_coalesced([ones(2)], [ones(1)] * 2),
}
UNSUPPORTED = {
    "float8_e4m3fnuz can be moved": lambda: dist.all_reduce(ones(1).to(torch.float8_e4m3fnuz)),
    "torch.complex64": lambda: dist.reduce(ones(1).cfloat(), 0, ReduceOp.PRODUCT),
    "pre-multiplied sum takes floats": lambda: dist.all_reduce(ones(1).int(), dist._make_nccl_premul_sum(2.0)),
    "on meta": lambda: dist.broadcast(ones(1, device="meta"), 0),
    "sparse": lambda: dist.all_reduce(ones(1).to_sparse()),
    "nested": lambda: dist.all_reduce(torch.nested.nested_tensor([ones(1), ones(2)])),
    "quantized": lambda: dist.broadcast(torch.quantize_per_tensor(ones(1), 1.0, 0, torch.qint8), 0),
}


def refused_on_one_rank(world, call, exception, message):
    if world.rank == 0:
        with pytest.raises(exception, match=message):
            call()
    dist.all_reduce(tensor := ones(1))
    assert tensor == world.size


@pytest.mark.parametrize("message", INVALID)
@on_every_rank
def test_invalid(world, message):
    refused_on_one_rank(world, INVALID[message], oxccl.InvalidArgumentError, message)


@pytest.mark.parametrize("message", UNSUPPORTED)
@on_every_rank
def test_unsupported(world, message):
    refused_on_one_rank(world, UNSUPPORTED[message], oxccl.UnsupportedError, message)


@on_every_rank
def test_a_coalesced_call_is_refused_whole(world):
    tensors = [ones(5), ones(1).to_sparse()]
    refused_on_one_rank(world, lambda: dist.group.WORLD.allreduce_coalesced(tensors), oxccl.UnsupportedError, "sparse")
