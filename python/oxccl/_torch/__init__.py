"""The PyTorch backend. Every ``import torch`` runs this file, so it loads the rest only when a group is made."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datetime import timedelta

    from torch._C._distributed_c10d import ProcessGroup, Store


def register_backend() -> None:
    """Makes the backend "oxccl" known to PyTorch, which calls this itself unless TORCH_DEVICE_BACKEND_AUTOLOAD=0."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("oxccl", _create_group, devices=["cpu", "cuda"])


def _create_group(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    from oxccl._torch.functional import reach_python_groups
    from oxccl._torch.group import OxcclGroup

    reach_python_groups()
    return OxcclGroup(store, rank, size, timeout)
