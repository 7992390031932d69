"""From a caller's array to an address, with no copy."""

# Other libraries' arrays, types and streams cannot be named without importing those.
# ruff: noqa: ANN401

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._native import View

if TYPE_CHECKING:
    from typing_extensions import Buffer


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class SupportsCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchStream(Protocol):
    cuda_stream: int


Array: TypeAlias = "Buffer | SupportsDLPack"
Stream: TypeAlias = int | SupportsCudaStream | TorchStream | None

# DLPack's number for the null stream, by its types of GPU: CUDA, ROCm and CUDA's managed memory.
_NULL_STREAMS = {2: 1, 10: 0, 13: 1}
_COMPLEX_PARTS = {"complex32": "f16", "complex64": "f32", "complex128": "f64"}


class Arguments:
    """One call's buffers, which it holds in place, and its stream."""

    __slots__ = ("gpu", "name", "stream", "views")

    def __init__(self, name: str, gpu: int | None, stream: Stream) -> None:
        self.name, self.gpu = name, gpu
        self.stream = None if stream is None else self._handle(stream)
        self.views: list[View] = []

    def read(self, argument: str, array: object) -> View:
        view = self._view(argument, array)
        if not view.is_contiguous:
            raise self.invalid(f"{argument} is not contiguous in C order; pass a copy that is")
        if view.gpu is not None and view.gpu != self.gpu:
            own = "the CPU" if self.gpu is None else f"cuda:{self.gpu}"
            raise self.invalid(f"{argument} is on cuda:{view.gpu}, but the communicator's device is {own}")
        self.views.append(view)
        return view

    def write(self, argument: str, array: object) -> View:
        view = self.read(argument, array)
        if view.is_read_only:
            raise self.invalid(f"{argument} is read-only")
        return view

    def match(self, data: View, out: View, parts: tuple[int, int] | None = (1, 1)) -> None:
        """Their types must be the same, and their lengths in the ratio of `parts`."""
        if data.dtype != out.dtype:
            raise self.invalid(f"data has type {data.dtype}, but out has type {out.dtype}")
        if parts is not None and data.nbytes * parts[1] != out.nbytes * parts[0]:
            rule = "they must have equally many" if parts[0] == parts[1] else f"the ratio must be {parts[0]}:{parts[1]}"
            raise self.invalid(f"data has {length(data)} elements and out has {length(out)}, but {rule}")

    def reduced(self, view: View, op: str) -> tuple[int, str]:
        """The count and type with which `view` is reduced."""
        if view.is_known_type:
            return length(view), view.dtype
        if view.dtype not in _COMPLEX_PARTS:
            raise UnsupportedError(f"{self.name}: elements of {view.dtype} can be moved but not reduced")
        if op not in ("sum", "avg"):
            raise UnsupportedError(f"{self.name}: complex numbers take sum and avg, but not {op}")
        return 2 * length(view), _COMPLEX_PARTS[view.dtype]

    def invalid(self, why: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name}: {why}")

    def _view(self, argument: str, array: Any) -> View:
        try:
            try:
                return View.of_buffer(array)
            except TypeError:
                if not hasattr(array, "__dlpack_device__"):
                    raise BufferError(f"{type(array).__name__} has neither DLPack nor the buffer protocol") from None
            except (BufferError, ValueError):
                if not hasattr(array, "__dlpack_device__"):
                    raise
            return self._borrow(array)
        except (BufferError, ValueError) as refusal:
            raise self.invalid(f"{argument} cannot be used: {refusal}") from None

    def _borrow(self, array: Any) -> View:
        # PyTorch exports such a view as if it were not negated.
        if hasattr(array, "is_neg") and array.is_neg():
            raise BufferError("it has the negative bit set")
        null_stream = _NULL_STREAMS.get(array.__dlpack_device__()[0])
        stream = None if null_stream is None else self.stream or null_stream
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
        return View.of_capsule(capsule)

    def _handle(self, stream: Any) -> int:
        if hasattr(stream, "__cuda_stream__"):
            stream = stream.__cuda_stream__()[1]
        handle = getattr(stream, "cuda_stream", stream)
        if not isinstance(handle, int) or not 0 <= handle < 1 << 64:
            raise self.invalid(f"stream is {stream!r}, and not a CUDA stream or its handle")
        return handle


def length(view: View) -> int:
    return view.nbytes // max(view.itemsize, 1)
