"""Turning PyTorch's store into communicators."""

import hashlib
import os
from contextlib import suppress
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

from oxccl._errors import Error
from oxccl._native import Communicator, unique_id

_KEY = "oxccl/id"


def join(store: Store, rank: int, size: int, timeout: timedelta, device: str = "cpu") -> tuple[Communicator, Store]:
    """Also returns a part of the store that only this communicator's ranks have ever used."""
    # The first rank to come sets the id. So none waits in the store, which could not say who is missing.
    # Other hosts find each other through that rank's process, which lasts as long as set-up does.
    agreed = store.compare_set(_KEY, "", unique_id()).decode()
    # PyTorch always passes a timeout, and its default should not hide the user's setting.
    use_setting = timeout == default_pg_timeout and os.environ.get("OXCCL_TIMEOUT", "").strip()
    try:
        comm = Communicator(agreed, rank, size, None if use_setting else timeout, device)
    except Error:
        # Ranks that torchrun starts again must not find this id, whose maker will have gone. The store may be gone too.
        with suppress(RuntimeError):
            store.compare_set(_KEY, agreed, "")
        raise
    # An id serves once, but torchrun's store outlives a group, and a later one may get the same name.
    if rank == 0:
        store.delete_key(_KEY)
    return comm, PrefixStore(hashlib.sha256(agreed.encode()).hexdigest()[:16], store)
