"""Tensors as the dense host buffers that the library takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oxccl._errors import InvalidArgumentError, UnsupportedError

# PyTorch can store more types than it can copy, so the rest are copied as integers.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def check(collective: str, tensor: Tensor) -> None:
    """Refuses a tensor whose values are not simply the elements in its host memory."""
    if not tensor.is_cpu:
        raise UnsupportedError(f"{collective}: a tensor is on {tensor.device}, but this backend takes CPU tensors only")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        raise UnsupportedError(f"{collective}: a tensor is {kind}, but this backend takes dense tensors only")


def check_like(collective: str, name: str, tensor: Tensor, dtype: torch.dtype, count: int) -> None:
    """As `check`, for a tensor whose type and size follow from another argument."""
    check(collective, tensor)
    if tensor.dtype is not dtype:
        raise InvalidArgumentError(f"{collective}: {name} has type {tensor.dtype}, but needs {dtype}")
    if tensor.numel() != count:
        raise InvalidArgumentError(f"{collective}: {name} has {tensor.numel()} elements, but needs {count}")


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself if it is dense, else a dense copy."""
    dense = writable(tensor)
    if dense is not tensor:
        copy(dense, tensor)
    return dense


def writable(tensor: Tensor) -> Tensor:
    """The tensor itself if it is dense, else room for its elements."""
    # A lazily conjugated or negated tensor's memory does not hold its values.
    if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def room_for(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """One buffer for tensors of equal type and size, and each one's place in it."""
    whole = torch.empty(len(tensors), tensors[0].numel(), dtype=tensors[0].dtype, device="cpu")
    return whole, [row.view(tensor.shape) for row, tensor in zip(whole, tensors, strict=True)]


def copy(target: Tensor, source: Tensor) -> None:
    """Copies unseen by autograd, just as the library's own writes are."""
    # Only this mode may write an inference tensor, and `data` leaves the version counter alone.
    with torch.inference_mode():
        target, source = target.data, source.data
        if not (target.is_complex() or target.is_neg() or source.is_neg()):
            bits = _INTEGER_OF_SIZE[target.itemsize]
            target, source = target.view(bits), source.view(bits)
        target.copy_(source)
