"""Collective communication for PyTorch: ``torch.distributed.init_process_group("oxccl")``."""

import sys

from oxccl._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    MismatchError,
    RemoteError,
    TimedOutError,
    UnsupportedError,
)
from oxccl._torch import register_backend

__all__ = [
    "AbortedError",
    "Error",
    "InvalidArgumentError",
    "MismatchError",
    "RemoteError",
    "TimedOutError",
    "UnsupportedError",
    "register_backend",
]

# A later import of PyTorch finds the entry point, so there is no need to import it here.
if sys.modules.get("torch") is not None:
    register_backend()
