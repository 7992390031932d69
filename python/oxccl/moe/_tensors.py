"""From tensors to the addresses that the extension trusts."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._torch.tensors import is_dense, plain

Gradients = tuple[Tensor | None, ...]

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_ALIGNMENT = 16


def type_name(call: str, dtype: torch.dtype) -> str:
    if dtype not in _TYPES:
        raise InvalidArgumentError(f"{call}: dtype is {dtype}, but must be torch.bfloat16 or torch.float16")
    return _TYPES[dtype]


def sizes(call: str, **values: int) -> list[int]:
    for name, value in values.items():
        if not 0 <= operator.index(value) < 1 << 63:
            raise InvalidArgumentError(f"{call}: {name} is {value}, which is out of range")
    return [operator.index(value) for value in values.values()]


def one_device(call: str, device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{call}: oxccl does not serve {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it, and else a copy."""
    if is_dense(tensor) and not tensor.data_ptr() % (_ALIGNMENT if tensor.is_cuda else tensor.itemsize):
        return tensor
    return tensor.resolve_neg().clone(memory_format=torch.contiguous_format)


def stream_of(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def backward_pass(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """It runs outside any autocast, which would change the types of what the library reads."""

    def in_own_types(*arguments: object) -> Gradients:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return backward(*arguments)

    return once_differentiable(in_own_types)


class Fixed:
    """Its public attributes are set once, since tensors are checked against them."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self) and not name.startswith("_"):
            raise AttributeError(f"{name} cannot be changed")
        super().__setattr__(name, value)


@dataclass(frozen=True)
class Arguments:
    """Checks the tensors of one call. In a shape, None stands for any size."""

    call: str
    device: torch.device

    def take(self, name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> Tensor:
        tensor = self._checked(name, tensor, shape)
        if tensor.dtype is not dtype:
            raise InvalidArgumentError(f"{self.call}: {name} has type {tensor.dtype}, but needs {dtype}")
        return dense(tensor)

    def ids(self, name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> Tensor:
        tensor = self._checked(name, tensor, shape)
        if tensor.dtype not in (torch.int64, torch.int32):
            raise InvalidArgumentError(f"{self.call}: {name} has type {tensor.dtype}, but needs {dtype}")
        if tensor.dtype.itemsize > dtype.itemsize:
            tensor = tensor.clamp(-1, torch.iinfo(dtype).max)
        return dense(tensor.to(dtype))

    def floats(self, name: str, tensor: Tensor, *shape: int | None) -> Tensor:
        tensor = self._checked(name, tensor, shape)
        if not tensor.is_floating_point():
            raise InvalidArgumentError(f"{self.call}: {name} has type {tensor.dtype}, but needs floats")
        return dense(tensor.float())

    def _checked(self, name: str, tensor: object, shape: tuple[int | None, ...]) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise InvalidArgumentError(f"{self.call}: {name} is {type(tensor).__name__}, and not a tensor")
        tensor = plain(self.call, tensor)
        if tensor.device != self.device:
            raise InvalidArgumentError(f"{self.call}: {name} is on {tensor.device}, and not on {self.device}")
        if tensor.dim() != len(shape) or any(
            it not in (None, has) for it, has in zip(shape, tensor.shape, strict=True)
        ):
            needed = ", ".join("any" if size is None else str(size) for size in shape)
            raise InvalidArgumentError(f"{self.call}: {name} has the shape {list(tensor.shape)}, but needs [{needed}]")
        return tensor
