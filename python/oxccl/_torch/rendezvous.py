"""From PyTorch's store to a communicator."""

import os
from datetime import timedelta

from torch._C._distributed_c10d import Store
from torch.distributed.constants import default_pg_timeout

from oxccl._native import Communicator, unique_id
from oxccl._torch.calls import BARRIER

_KEY = "oxccl/id"


def join(store: Store, rank: int, size: int, timeout: timedelta) -> Communicator:
    # The first rank to come sets the id. So none waits in the store, which could not say who is missing.
    agreed = store.compare_set(_KEY, "", unique_id()).decode()
    # PyTorch always passes a timeout, and its default should not hide the user's setting.
    use_setting = timeout == default_pg_timeout and os.environ.get("OXCCL_TIMEOUT", "").strip()
    comm = Communicator(agreed, rank, size, None if use_setting else timeout)
    # An id serves once, but torchrun's store outlives a group, and a later one may get the same name.
    if rank == 0:
        store.delete_key(_KEY)
    BARRIER.run(comm)
    return comm
