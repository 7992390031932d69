"""What one operation on tensors comes to: calls on dense buffers, and the copies that they need."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._torch.tensors import copy, is_dense, plain

# These are as `oxccl._native` takes them.
Call = tuple[str, int, int, int, str, str, int] | tuple[tuple[int, ...], int, int, float, str, str]
Transfer = tuple[bool, int, int, int]


class Plan:
    """Making one checks the arguments, but touches no element and reaches no other rank."""

    __slots__ = (
        "_copies",
        "_error",
        "_keep",
        "_loads",
        "_lock",
        "calls",
        "device",
        "name",
        "results",
        "scale",
        "transfers",
    )

    def __init__(self, name: str, results: list[Tensor]) -> None:
        self.name, self.results = name, results
        self.device: torch.device | None = None
        self.calls: list[Call] = []
        self.transfers: list[Transfer] = []
        self.scale: bytes | int | None = None
        self._keep: list[Tensor] = []
        # The caller's outputs, each with the dense tensor that stands for it.
        self._copies: list[tuple[Tensor, Tensor]] = []
        # The same for inputs, which an earlier call may yet write.
        self._loads: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def move(self, collective: str, send: int, recv: int, nbytes: int, root: int = 0) -> None:
        """Adds a call that does not reduce. It takes bytes, which serves for any type."""
        self.calls.append((collective, send, recv, nbytes, "u8", "sum", root))

    def read(self, tensor: Tensor) -> int:
        """The address of an input's elements."""
        return self._address(tensor, is_read=True, is_written=False)

    def write(self, tensor: Tensor) -> int:
        return self._address(tensor, is_read=False, is_written=True)

    def update(self, tensor: Tensor) -> int:
        return self._address(tensor, is_read=True, is_written=True)

    def read_all(self, tensors: Sequence[Tensor]) -> int:
        """The address of the elements of inputs of one type and size, one after the other."""
        address, parts = self._room_for(tensors)
        self._loads += parts
        return address

    def write_all(self, tensors: Sequence[Tensor]) -> int:
        address, parts = self._room_for(tensors)
        self._copies += parts
        return address

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    def copy_in(self) -> None:
        """Takes the inputs that the calls cannot read in place."""
        for tensor, dense in self._loads:
            copy(dense, tensor)

    def copy_back(self) -> None:
        """Fills the outputs that the calls could not write in place. Any thread may ask, and the first one does it."""
        with self._lock:
            copies, self._copies = self._copies, []
            try:
                for output, dense in copies:
                    copy(output, dense)
            except RuntimeError as error:
                self._error = error
        if self._error is not None:
            raise self._error

    def _address(self, tensor: Tensor, is_read: bool, is_written: bool) -> int:
        dense = tensor = self._admit(tensor)
        if not is_dense(tensor):
            dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            if is_read:
                self._loads.append((tensor, dense))
            if is_written:
                self._copies.append((tensor, dense))
        self._keep.append(dense)
        return dense.data_ptr()

    def _room_for(self, tensors: Sequence[Tensor]) -> tuple[int, list[tuple[Tensor, Tensor]]]:
        tensors = [self._admit(tensor) for tensor in tensors]
        whole = torch.empty(len(tensors), tensors[0].numel(), dtype=tensors[0].dtype, device=self.device)
        self._keep += (whole, *tensors)
        return whole.data_ptr(), [(tensor, row.view(tensor.shape)) for tensor, row in zip(tensors, whole, strict=True)]

    def _admit(self, tensor: Tensor) -> Tensor:
        tensor = plain(self.name, tensor)
        device = tensor.device
        if self.device is None:
            if not (tensor.is_cpu or tensor.is_cuda):
                raise UnsupportedError(
                    f"{self.name}: a tensor is on {device}, and neither on the CPU nor on a CUDA GPU"
                )
            self.device = device
        elif device != self.device:
            raise InvalidArgumentError(f"{self.name}: one tensor is on {self.device}, and another on {device}")
        self._keep.append(tensor)
        return tensor
