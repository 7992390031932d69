"""A process group apart from its operations: its life, its names, and where its tensors go."""

# mypy: disable-error-code="override"

import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, _allow_inflight_collective_as_graph_input, _register_work
from torch.distributed import ProcessGroup, Work

from oxccl import _memory
from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._native import Communicator
from oxccl._torch.gpus import Gpus
from oxccl._torch.host import Host
from oxccl._torch.plan import Plan
from oxccl._torch.rendezvous import join
from oxccl._torch.work import Several, limit


class Options(Protocol):
    asyncOp: bool
    timeout: timedelta


class BaseGroup(ProcessGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        comm, self._own_store = join(store, rank, size, timeout)
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._host, self._gpus = Host(comm), Gpus(self._own_store, rank, size, timeout)
        self._name = self._description = ""
        self._splits = self._left_in_batch = 0
        self._gpu_backend: str | None = None
        self._nccl: ProcessGroup | None = None
        # The work on CPU tensors since `_start_coalescing`.
        self._coalesced: list[Work] | None = None

    def empty(self, *shape: int, dtype: torch.dtype | None = None, device: torch.device | str = "cpu") -> Tensor:
        """A tensor that collectives reach with no copy. Every rank calls this, and later `release`, alike."""
        comm = self._comm_on(torch.device(device))
        tensor: Tensor = _memory.empty(comm, shape, dtype or torch.get_default_dtype())
        return tensor

    def release(self, tensor: Tensor) -> None:
        """Makes a tensor of `empty` an ordinary one, whose memory is freed with it."""
        self._comm_on(tensor.device).release(tensor.data_ptr())

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> ProcessGroup | None:
        """Every rank calls it. Those that are not among their `ranks` get no group."""
        self._splits += 1
        if self._rank not in ranks:
            return None
        place = f"split/{self._splits}/{min(ranks)}"
        store = PrefixStore(place, self._own_store)
        child = type(self)(store, list(ranks).index(self._rank), len(ranks), timeout or self._timeout)
        child._name = group_name or f"{self._name}/{place}"
        child._description = group_desc or f"{self._description}:split:{self._splits}"
        return child

    def abort(self) -> None:
        self._host.comm.abort()
        for gpu in self._gpus:
            gpu.abort()
        if self._nccl is not None:
            self._nccl.abort()

    def shutdown(self) -> None:
        for gpu in self._gpus:
            gpu.close()
        if self._nccl is not None:
            self._nccl.shutdown()
        self._host.comm.close()

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("an oxccl group keeps the timeout that it was made with", stacklevel=2)

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type == "cpu":
            self._coalesced = []
        elif (nccl := self._nccl_group()) is not None:
            nccl._start_coalescing(device)
        else:
            self._gpus.start_batch()

    def _end_coalescing(self, device: torch.device) -> Work:
        if device.type == "cpu":
            parts, self._coalesced = self._coalesced, None
            return Several(parts or ())
        return self._gpus.end_batch() if (nccl := self._nccl_group()) is None else nccl._end_coalescing(device)

    def _run(self, plan: Plan, opts: Options | None) -> Work:
        self._refuse_open_batch(plan.name)
        is_async = opts is None or opts.asyncOp
        if plan.device is not None and plan.device.type == "cuda":
            work: Work = self._gpus.run(plan, plan.device, is_async)
        else:
            work = self._note(self._host.run(plan, is_async, None if opts is None else limit(opts.timeout)))
        if is_async and _allow_inflight_collective_as_graph_input():
            for tensor in plan.results:
                _register_work(tensor, work)
        return work

    def _refuse_open_batch(self, name: str) -> None:
        """An unannounced batch has only messages on the GPU, so anything else means that it will never end."""
        if self._left_in_batch:
            self._left_in_batch = 0
            self._gpus.drop_batch()
            raise InvalidArgumentError(f"{name}: a batch_isend_irecv on the GPU is unfinished, and is now dropped")

    def _note(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _comm_on(self, device: torch.device) -> Communicator:
        if device.type == "cpu":
            return self._host.comm
        if device.type != "cuda" or self._nccl_group() is not None:
            raise UnsupportedError(f"oxccl does not serve {device} in this group")
        index = torch.cuda.current_device() if device.index is None else device.index
        return self._gpus.of_all(torch.device("cuda", index)).comm

    def _nccl_group(self) -> ProcessGroup | None:
        """Where GPU tensors go under "cpu:oxccl,cuda:nccl". PyTorch drops all other backends for a group in Python."""
        if self._gpu_backend is None:
            config = dist.distributed_c10d._world.pg_backend_config.get(self, "cuda:oxccl")
            self._gpu_backend = dict(pair.split(":") for pair in config.split(",")).get("cuda", "")
        if self._gpu_backend not in ("oxccl", "nccl"):
            choices = 'the backend "oxccl" or "cpu:oxccl,cuda:nccl"'
            raise UnsupportedError(f"a tensor is on a GPU, which needs {choices}, not {dist.get_backend(self)!r}")
        if self._gpu_backend == "nccl" and self._nccl is None:
            store, options = PrefixStore("nccl", self._own_store), dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            backend = dist.ProcessGroupNCCL(store, self._rank, self._size, options)
            self._nccl = ProcessGroup(store, self._rank, self._size)
            self._nccl._set_default_backend(ProcessGroup.BackendType.NCCL)
            self._nccl._register_backend(torch.device("cuda"), ProcessGroup.BackendType.NCCL, backend)
            self._nccl._set_group_name(self._name)  # type: ignore[arg-type]
        return self._nccl

    # The base class asks its C++ backends for all that follows, and this group has none.
    def _get_backend(self, device: torch.device) -> "_Backend":
        return _Backend(self, device)

    get_backend = _get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group, PyTorch takes any device as a sign of a C++ backend to attach its recorder to.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), torch.device("cuda")] if torch.cuda.is_available() else [torch.device("cpu")]

    def get_group_store(self) -> Store:
        return self._store

    def getBackendName(self) -> str:
        return "oxccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


class _Backend:
    """What `torch.distributed` asks of the backend behind a group."""

    supports_splitting = True
    supports_shrinking = supports_time_estimate = _supports_time_estimate = False

    def __init__(self, group: BaseGroup, device: torch.device) -> None:
        self._group = group
        self.supports_coalescing = device.type == "cuda"
        self.options = SimpleNamespace(_timeout=group._timeout)

    def name(self) -> str:
        return "oxccl"

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group.bound_device_id = device

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing from the ranks outside it."""

    def _set_sequence_number_for_group(self) -> None:
        """The communicator numbers its own calls."""


def unannounced_batch() -> int:
    """How many operations `batch_isend_irecv` has, if the caller serves it and it makes them singly. Else 0.

    PyTorch 2.11 tells only its own groups where a batch begins and ends. Made singly, a send and a receive on a GPU
    would wait for each other.
    """
    frame: FrameType | None = sys._getframe(1)
    for _ in range(6):
        if frame is None:
            break
        if frame.f_code.co_name == "batch_isend_irecv" and "reqs" in frame.f_locals:
            return len(frame.f_locals["p2p_op_list"])
        frame = frame.f_back
    return 0
