"""Which tensors the library can take as they are, and copies of the rest."""

import torch
from torch import Tensor

from oxccl._errors import InvalidArgumentError, UnsupportedError

# PyTorch can store more types than it can copy, so the rest are copied as integers.
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def plain(collective: str, tensor: Tensor) -> Tensor:
    """Refuses a tensor whose values are not simply the elements in its memory."""
    kind: object = type(tensor).__name__
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
    elif type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        # FSDP frees a storage and keeps its views, whose addresses are then their offsets.
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise InvalidArgumentError(f"{collective}: a tensor's storage has been freed")
        return tensor
    elif kind == "AsyncCollectiveTensor":
        # A functional collective's result, which becomes a plain tensor once it is waited for.
        return plain(collective, tensor.trigger_wait())  # type: ignore[attr-defined]
    raise UnsupportedError(f"{collective}: a tensor is {kind}, but this backend takes plain, dense tensors only")


def is_dense(tensor: Tensor) -> bool:
    # A lazily conjugated or negated tensor's memory does not hold its values.
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def check_like(collective: str, name: str, tensor: Tensor, dtype: torch.dtype, count: int | None = None) -> None:
    """For a tensor whose type, and perhaps size, follows from another argument."""
    if tensor.dtype is not dtype:
        raise InvalidArgumentError(f"{collective}: {name} has type {tensor.dtype}, but needs {dtype}")
    if count is not None and tensor.numel() != count:
        raise InvalidArgumentError(f"{collective}: {name} has {tensor.numel()} elements, but needs {count}")


def copy(target: Tensor, source: Tensor) -> None:
    """Copies unseen by autograd, just as the library's own writes are."""
    # Only this mode may write an inference tensor, and `data` leaves the version counter alone.
    with torch.inference_mode():
        target, source = target.data, source.data
        if not (target.is_complex() or target.is_neg() or source.is_neg()):
            bits = _INTEGER_OF_SIZE[target.itemsize]
            target, source = target.view(bits), source.view(bits)
        target.copy_(source)
