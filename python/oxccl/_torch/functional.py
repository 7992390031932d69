"""Functional collectives call a group from C++, and older PyTorch passes one of them to no group written in Python."""

import functools

import torch
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group
from torch.distributed import ProcessGroup


@functools.cache
def reach_python_groups() -> "torch.library.Library | None":
    """Gives that one, which `torch.compile` emits, a kernel in Python. The cache keeps it registered."""
    if hasattr(ProcessGroup, "all_gather_single"):
        return None
    from oxccl._torch.group import OxcclGroup

    name = "all_gather_into_tensor_out"
    original = torch.library.get_kernel(f"_c10d_functional::{name}", "CPU")

    def kernel(keys: torch.DispatchKeySet, input: Tensor, size: int, group_name: str, *, out: Tensor) -> Tensor:
        group = _resolve_process_group(group_name) if isinstance(group_name, str) else group_name  # type: ignore[arg-type]
        if isinstance(group, OxcclGroup):
            _register_work(out, group._allgather_base(out, input))
        else:
            original.call_boxed(keys, input, size, group_name, out=out)
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl(name, kernel, device, with_keyset=True)
    return library
