"""Arrays and tensors in registered memory. NumPy and PyTorch are used only for a caller who names their types."""

# Other libraries' arrays, types and streams cannot be named without importing those.
# ruff: noqa: ANN401

import ctypes
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any

from oxccl._errors import InvalidArgumentError
from oxccl._native import Communicator, Memory


class DeviceBytes:
    """A GPU's memory, which `torch.as_tensor` and `cupy.asarray` take with no copy."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.__cuda_array_interface__: dict[str, Any] = {
            "version": 2,
            "shape": (memory.nbytes,),
            "typestr": "|u1",
            "data": (memory.address, False),
        }


def allocate(comm: Communicator, nbytes: int) -> memoryview | DeviceBytes:
    if not 0 < nbytes <= sys.maxsize:
        raise InvalidArgumentError(f"registered memory cannot have {nbytes} bytes")
    memory = comm.allocate(nbytes)
    if comm.gpu is not None:
        return DeviceBytes(memory)
    exporter = (ctypes.c_ubyte * nbytes).from_address(memory.address)
    vars(exporter)["memory"] = memory
    return memoryview(exporter).cast("B")


def empty(comm: Communicator, shape: int | Iterable[int], dtype: Any) -> Any:
    """A tensor for a type of PyTorch's, and else a NumPy array. Every rank calls it."""
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length <= 0 for length in lengths):
        raise InvalidArgumentError(f"empty: shape is {lengths}, but registered memory needs an element")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        memory = allocate(comm, math.prod(lengths) * dtype.itemsize)
        if comm.gpu is None:
            return torch.frombuffer(memory, dtype=dtype).view(lengths)
        return torch.as_tensor(memory, device=f"cuda:{comm.gpu}").view(dtype).view(lengths)
    if comm.gpu is not None:
        raise InvalidArgumentError(f"empty: on a GPU, dtype must be PyTorch's, and is {dtype!r}; see allocate")
    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise InvalidArgumentError("empty: registered memory cannot hold Python objects")
    array: Any = allocate(comm, math.prod(lengths) * dtype.itemsize)
    return numpy.ndarray(lengths, dtype, array)
