"""The all-reduce with RMSNorm on a process group, for which PyTorch has no call."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._torch.group import OxcclGroup
from oxccl._torch.plan import Plan
from oxccl._torch.tensors import check_like

_NAME = "all_reduce_rmsnorm"
_TYPES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}


def all_reduce_rmsnorm(
    data: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    residual_out: Tensor | None = None,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """As `Communicator.all_reduce_rmsnorm`, on a group of the backend "oxccl". Autograd does not see it."""
    own = dist.distributed_c10d._get_default_group() if group is None else group
    if not isinstance(own, OxcclGroup) or (data.is_cuda and own._nccl_group() is not None):
        raise UnsupportedError(f'{_NAME}: the backend of the group is not "oxccl" for tensors on {data.device}')
    if weight.dim() != 1 or data.shape[-1:] != weight.shape or not weight.numel():
        shapes = f"data has the shape {list(data.shape)} and weight {list(weight.shape)}"
        raise InvalidArgumentError(f"{_NAME}: {shapes}, but weight must have data's last dimension, and not 0")
    out, residual_out = data if out is None else out, residual if residual_out is None else residual_out
    plan = Plan(_NAME, [out] if residual_out is None else [out, residual_out])

    def address(name: str, tensor: Tensor | None, dtype: torch.dtype, count: int, *, is_output: bool = False) -> int:
        if tensor is None:
            return 0
        check_like(_NAME, name, tensor, dtype, count)
        return plan.write(tensor) if is_output else plan.read(tensor)

    dtype, count, hidden = data.dtype, data.numel(), weight.numel()
    buffers = (
        plan.read(data),
        address("out", out, out.dtype, count, is_output=True),
        address("residual", residual, dtype, count),
        address("residual_out", residual_out, dtype, count, is_output=True),
        address("weight", weight, dtype, hidden),
        address("scale", scale, torch.float32, 1),
    )
    plan.calls.append((buffers, count // hidden, hidden, float(eps), _type("data", data), _type("out", out)))
    options = AllreduceOptions()
    options.asyncOp = async_op
    work = own._run(plan, options)
    return work if async_op else None


def _type(name: str, tensor: Tensor) -> str:
    if tensor.dtype not in _TYPES:
        raise InvalidArgumentError(f"{_NAME}: {name} has type {tensor.dtype}, which a norm does not take")
    return _TYPES[tensor.dtype]
