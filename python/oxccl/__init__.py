"""Collective communication: `Communicator`, and for PyTorch ``torch.distributed.init_process_group("oxccl")``."""

import importlib
import sys
from typing import TYPE_CHECKING

from oxccl._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    InvalidUsageError,
    MismatchError,
    RemoteError,
    RevokedError,
    TimedOutError,
    UnsupportedError,
)
from oxccl._paths import get_include, get_library, get_prefix
from oxccl._torch import register_backend

__all__ = [
    "AbortedError",
    "Communicator",
    "Error",
    "InvalidArgumentError",
    "InvalidUsageError",
    "MismatchError",
    "RemoteError",
    "RevokedError",
    "TimedOutError",
    "UnsupportedError",
    "get_include",
    "get_library",
    "get_prefix",
    "register_backend",
    "unique_id",
]

if TYPE_CHECKING:
    from oxccl import moe as moe
    from oxccl._communicator import Communicator, unique_id
    from oxccl._torch.rmsnorm import all_reduce_rmsnorm as all_reduce_rmsnorm
else:

    def __getattr__(name: str) -> object:
        # Every `import torch` runs this file, so the extension is loaded only when it is needed.
        if name in ("Communicator", "unique_id"):
            from oxccl import _communicator

            return getattr(_communicator, name)
        # These need PyTorch, so `import *` leaves them out.
        if name == "all_reduce_rmsnorm":
            from oxccl._torch import rmsnorm

            return rmsnorm.all_reduce_rmsnorm
        if name == "moe":
            return importlib.import_module("oxccl.moe")
        raise AttributeError(f"module 'oxccl' has no attribute {name!r}")


# A later import of PyTorch finds the entry point, so there is no need to import it here.
if sys.modules.get("torch") is not None:
    register_backend()
