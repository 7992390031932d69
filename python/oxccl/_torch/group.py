"""PyTorch's process-group interface. The methods' names and arguments are the ones that it calls."""

# The base class's stubs have overloads for convenience, which `torch.distributed` and C++ never use.
# mypy: disable-error-code="override"

from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, Protocol, TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp, Work

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._native import Communicator
from oxccl._torch import calls
from oxccl._torch.work import FinishedWork

_T = TypeVar("_T")
_U = TypeVar("_U")


class _Reducing(Protocol):
    reduceOp: ReduceOp


class _Rooted(Protocol):
    rootRank: int


class _RootedReducing(_Rooted, _Reducing, Protocol): ...


def _unsupported(collective: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f'{collective} is not in this version of oxccl; use a group with backend="gloo" for it')

    return refuse


class OxcclGroup(ProcessGroup):
    """A group whose collectives run on the calling thread, and have finished when they return."""

    def __init__(self, comm: Communicator, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._comm, self._rank, self._size = comm, rank, size
        self._name = self._description = ""

    def allreduce(self, tensors: list[Tensor], opts: _Reducing | None = None) -> Work:
        return self._run(tensors, calls.all_reduce(_only(tensors), _operator(opts)))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: _Reducing | None = None) -> Work:
        return self._run(tensors, *(calls.all_reduce(tensor, _operator(opts)) for tensor in tensors))

    def reduce(self, tensors: list[Tensor], opts: _RootedReducing | None = None) -> Work:
        return self._run(tensors, calls.reduce(_only(tensors), _operator(opts), _root(opts), self._rank, self._size))

    def broadcast(self, tensors: list[Tensor], opts: _Rooted | None = None) -> Work:
        return self._run(tensors, calls.broadcast(_only(tensors), _root(opts), self._rank, self._size))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None) -> Work:
        return self._run(_only(outputs), calls.all_gather_list(_only(outputs), _only(inputs), self._size))

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None) -> Work:
        # `outputs` has a list for each rank, and a call needs a list for each input.
        rows = [[output for output, _ in _pairs(row, inputs)] for row in outputs]
        each = (calls.all_gather_list([row[i] for row in rows], tensor, self._size) for i, tensor in enumerate(inputs))
        return self._run([output for row in rows for output in row], *each)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: object = None) -> Work:
        return self._run([output], calls.all_gather(output, input, self._size))

    def allgather_into_tensor_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> Work:
        return self._run(outputs, *(calls.all_gather(*pair, self._size) for pair in _pairs(outputs, inputs)))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Reducing | None = None) -> Work:
        return self._run(outputs, calls.reduce_scatter_list(_only(outputs), _only(inputs), _operator(opts), self._size))

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: _Reducing | None = None) -> Work:
        return self._run([output], calls.reduce_scatter(output, input, _operator(opts), self._size))

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Reducing | None = None
    ) -> Work:
        op = _operator(opts)
        return self._run(outputs, *(calls.reduce_scatter(*pair, op, self._size) for pair in _pairs(outputs, inputs)))

    def barrier(self, opts: object = None) -> Work:
        return self._run([], calls.BARRIER)

    alltoall = _unsupported("all_to_all")
    alltoall_base = _unsupported("all_to_all_single")
    gather = _unsupported("gather")
    scatter = _unsupported("scatter")
    send = _unsupported("send")
    recv = recv_anysource = _unsupported("recv")
    monitored_barrier = _unsupported("monitored_barrier")

    def abort(self) -> None:
        self._comm.abort()

    def shutdown(self) -> None:
        self._comm.close()

    def getBackendName(self) -> str:
        return "oxccl"

    # The base class keeps its name and description in its C++ backends, and this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _run(self, outputs: list[Tensor], *ready: calls.Call) -> Work:
        """All calls are checked before the first runs, so that a bad argument leaves the ranks in step."""
        for call in ready:
            call.run(self._comm)
        return FinishedWork(outputs)


def _operator(opts: _Reducing | None) -> ReduceOp.RedOpType:
    return ReduceOp.SUM if opts is None else opts.reduceOp.op  # type: ignore[attr-defined]


def _root(opts: _Rooted | None) -> int:
    return 0 if opts is None else opts.rootRank


def _only(items: Sequence[_T]) -> _T:
    if not isinstance(items, list | tuple) or len(items) != 1:
        raise InvalidArgumentError("a process group's method takes each argument as a list of one item")
    item: _T = items[0]
    return item


def _pairs(outputs: Sequence[_T], inputs: Sequence[_U]) -> Iterator[tuple[_T, _U]]:
    if len(outputs) != len(inputs):
        raise InvalidArgumentError(f"a coalesced call has {len(outputs)} outputs for {len(inputs)} inputs")
    return zip(outputs, inputs, strict=True)
