"""Collectives on tensors, checked and made ready to run. Nothing here reaches another rank until `Call.run`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._native import Communicator
from oxccl._torch.tensors import check, check_like, copy, readable, room_for, writable

_TYPES = {
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}
_OPERATORS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
}


@dataclass(slots=True)
class Call:
    """One call on dense tensors. By default it moves `count` bytes, which serves for any type."""

    collective: str
    send: Tensor | None
    recv: Tensor | None
    count: int
    dtype: str = "u8"
    op: str = "sum"
    root: int = 0
    # The caller's outputs, each with the part of `recv` that stands for it.
    outputs: Sequence[tuple[Tensor, Tensor]] = ()

    def run(self, comm: Communicator) -> None:
        send = 0 if self.send is None else self.send.data_ptr()
        recv = 0 if self.recv is None else self.recv.data_ptr()
        comm.submit(self.collective, send, recv, self.count, self.dtype, self.op, self.root)
        for output, dense in self.outputs:
            if dense is not output:
                copy(output, dense)


BARRIER = Call("barrier", None, None, 0)


def all_reduce(tensor: Tensor, op: ReduceOp.RedOpType) -> Call:
    check("all_reduce", tensor)
    dtype, operator = _reduction("all_reduce", tensor, op)
    dense = readable(tensor)
    return Call("all_reduce", dense, dense, tensor.numel(), dtype, operator, outputs=[(tensor, dense)])


def reduce(tensor: Tensor, op: ReduceOp.RedOpType, root: int, rank: int, size: int) -> Call:
    check("reduce", tensor)
    _check_root("reduce", root, size)
    dtype, operator = _reduction("reduce", tensor, op)
    dense = readable(tensor)
    if rank != root:
        return Call("reduce", dense, None, tensor.numel(), dtype, operator, root)
    return Call("reduce", dense, dense, tensor.numel(), dtype, operator, root, [(tensor, dense)])


def broadcast(tensor: Tensor, root: int, rank: int, size: int) -> Call:
    check("broadcast", tensor)
    _check_root("broadcast", root, size)
    if rank == root:
        dense = readable(tensor)
        return Call("broadcast", dense, dense, tensor.nbytes, root=root)
    dense = writable(tensor)
    return Call("broadcast", None, dense, tensor.nbytes, root=root, outputs=[(tensor, dense)])


def all_gather(output: Tensor, tensor: Tensor, size: int) -> Call:
    check("all_gather", tensor)
    check_like("all_gather", "the output", output, tensor.dtype, tensor.numel() * size)
    dense = writable(output)
    return Call("all_gather", readable(tensor), dense, tensor.nbytes, outputs=[(output, dense)])


def all_gather_list(outputs: Sequence[Tensor], tensor: Tensor, size: int) -> Call:
    check("all_gather", tensor)
    _check_list("all_gather", "output", outputs, tensor, size)
    whole, parts = room_for(outputs)
    return Call("all_gather", readable(tensor), whole, tensor.nbytes, outputs=list(zip(outputs, parts, strict=True)))


def reduce_scatter(output: Tensor, tensor: Tensor, op: ReduceOp.RedOpType, size: int) -> Call:
    check("reduce_scatter", output)
    check_like("reduce_scatter", "the input", tensor, output.dtype, output.numel() * size)
    dtype, operator = _reduction("reduce_scatter", output, op)
    dense = writable(output)
    return Call("reduce_scatter", readable(tensor), dense, output.numel(), dtype, operator, outputs=[(output, dense)])


def reduce_scatter_list(output: Tensor, tensors: Sequence[Tensor], op: ReduceOp.RedOpType, size: int) -> Call:
    check("reduce_scatter", output)
    _check_list("reduce_scatter", "input", tensors, output, size)
    whole, parts = room_for(tensors)
    for part, tensor in zip(parts, tensors, strict=True):
        copy(part, tensor)
    return reduce_scatter(output, whole, op, size)


def _reduction(collective: str, tensor: Tensor, op: ReduceOp.RedOpType) -> tuple[str, str]:
    dtype, operator = _TYPES.get(tensor.dtype), _OPERATORS.get(op)
    if dtype is None:
        raise UnsupportedError(f"{collective}: {tensor.dtype} can be moved but not reduced; convert it first")
    if operator is None:
        known = ", ".join(each.name for each in _OPERATORS)
        raise UnsupportedError(f"{collective}: operator {op.name} is not one of {known}")
    return dtype, operator


def _check_root(collective: str, root: int, size: int) -> None:
    if not 0 <= root < size:
        raise InvalidArgumentError(f"{collective}: root {root} is out of range for {size} ranks")


def _check_list(collective: str, name: str, tensors: Sequence[Tensor], like: Tensor, size: int) -> None:
    if len(tensors) != size:
        raise InvalidArgumentError(f"{collective}: the {name} list has {len(tensors)} tensors for {size} ranks")
    for index, tensor in enumerate(tensors):
        check_like(collective, f"{name} {index}", tensor, like.dtype, like.numel())
