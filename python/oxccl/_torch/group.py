"""PyTorch's process-group interface. The methods' names and arguments are the ones that it calls."""

# The base class's stubs have overloads for the shorthands, which `_operation` deals with.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Protocol, TypeVar, cast

from torch import Tensor, cuda
from torch._C import _distributed_c10d as c10d
from torch._C._distributed_c10d import Store
from torch.distributed import ProcessGroup, ReduceOp, Work

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._torch.base import BaseGroup, Options, unannounced_batch
from oxccl._torch.calls import Calls
from oxccl._torch.plan import Plan
from oxccl._torch.shortcuts import Method, shortcut
from oxccl._torch.work import limit

_T = TypeVar("_T")
_U = TypeVar("_U")

_SUM = ReduceOp(ReduceOp.SUM)


class _Reducing(Options, Protocol):
    reduceOp: ReduceOp


class _Rooted(Options, Protocol):
    rootRank: int


class _RootedReducing(_Rooted, _Reducing, Protocol): ...


def _operation(*kinds: type) -> Callable[[Method], Method]:
    """For a method whose arguments have these types, and are followed by options.

    Any other form is a shorthand, which the base class spells out and passes back. GPU tensors may be NCCL's.
    """

    def decorate(method: Method) -> Method:
        name = method.__name__

        @functools.wraps(method)
        def operation(group: BaseGroup, *args: object, **keywords: object) -> Work:
            target: Callable[..., Work] = method
            options = keywords.get("opts", args[-1] if len(args) > len(kinds) else None)
            if not (
                len(args) >= len(kinds)
                and all(map(isinstance, args, kinds))
                and (options is None or hasattr(options, "asyncOp"))
                and keywords.keys() <= {"opts"}
            ):
                target = getattr(ProcessGroup, name)
            elif _is_on_gpu(args) and (nccl := group._nccl_group()) is not None:
                return cast(Work, getattr(nccl, name)(*args, **keywords))
            return target(group, *args, **keywords)

        return cast(Method, operation)

    return decorate


class OxcclGroup(BaseGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(store, rank, size, timeout)
        self._calls = Calls(rank, size)

    @shortcut("all_reduce", c10d.AllreduceOptions)
    @_operation(list)
    def allreduce(self, tensors: list[Tensor], opts: _Reducing | None = None) -> Work:
        self._calls.all_reduce(plan := Plan("all_reduce", tensors), _only(tensors), _operator(opts))
        return self._run(plan, opts)

    @_operation(list)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: _Reducing | None = None) -> Work:
        plan = Plan("all_reduce", tensors)
        for tensor in tensors:
            self._calls.all_reduce(plan, tensor, _operator(opts))
        return self._run(plan, opts)

    @shortcut("reduce", c10d.ReduceOptions)
    @_operation(list)
    def reduce(self, tensors: list[Tensor], opts: _RootedReducing | None = None) -> Work:
        self._calls.reduce(plan := Plan("reduce", tensors), _only(tensors), _operator(opts), _root(opts))
        return self._run(plan, opts)

    @shortcut("broadcast", c10d.BroadcastOptions)
    @_operation(list)
    def broadcast(self, tensors: list[Tensor], opts: _Rooted | None = None) -> Work:
        self._calls.broadcast(plan := Plan("broadcast", tensors), _only(tensors), _root(opts))
        return self._run(plan, opts)

    @_operation(list, list)
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options | None = None) -> Work:
        self._calls.all_gather_list(plan := Plan("all_gather", _only(outputs)), _only(outputs), _only(inputs))
        return self._run(plan, opts)

    @_operation(list, list)
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options | None = None
    ) -> Work:
        # `outputs` has a list for each rank, and a call needs a list for each input.
        rows = [[output for output, _ in _pairs(row, inputs)] for row in outputs]
        plan = Plan("all_gather", [output for row in rows for output in row])
        for index, tensor in enumerate(inputs):
            self._calls.all_gather_list(plan, [row[index] for row in rows], tensor)
        return self._run(plan, opts)

    @shortcut("all_gather", c10d.AllgatherOptions)
    @_operation(Tensor, Tensor)
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Options | None = None) -> Work:
        self._calls.all_gather(plan := Plan("all_gather", [output]), output, input)
        return self._run(plan, opts)

    @_operation(list, list)
    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options | None = None
    ) -> Work:
        plan = Plan("all_gather", outputs)
        for output, tensor in _pairs(outputs, inputs):
            self._calls.all_gather(plan, output, tensor)
        return self._run(plan, opts)

    @_operation(list, list)
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Reducing | None = None) -> Work:
        plan = Plan("reduce_scatter", outputs)
        self._calls.reduce_scatter_list(plan, _only(outputs), _only(inputs), _operator(opts))
        return self._run(plan, opts)

    @shortcut("reduce_scatter", c10d.ReduceScatterOptions)
    @_operation(Tensor, Tensor)
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: _Reducing | None = None) -> Work:
        self._calls.reduce_scatter(plan := Plan("reduce_scatter", [output]), output, input, _operator(opts))
        return self._run(plan, opts)

    @_operation(list, list)
    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Reducing | None = None
    ) -> Work:
        plan = Plan("reduce_scatter", outputs)
        for output, tensor in _pairs(outputs, inputs):
            self._calls.reduce_scatter(plan, output, tensor, _operator(opts))
        return self._run(plan, opts)

    @_operation(list, list)
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Rooted | None = None) -> Work:
        parts = _only(outputs) if outputs else []
        self._calls.gather_list(plan := Plan("gather", parts), parts, _only(inputs), _root(opts))
        return self._run(plan, opts)

    @_operation(Tensor, Tensor)
    def gather_single(self, output: Tensor, input: Tensor, opts: _Rooted | None = None) -> Work:
        self._calls.gather(plan := Plan("gather", [output]), output, input, _root(opts))
        return self._run(plan, opts)

    @_operation(list, list)
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Rooted | None = None) -> Work:
        parts = _only(inputs) if inputs else []
        self._calls.scatter_list(plan := Plan("scatter", outputs), _only(outputs), parts, _root(opts))
        return self._run(plan, opts)

    @_operation(list, list)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options | None = None) -> Work:
        self._calls.all_to_all_list(plan := Plan("all_to_all", outputs), outputs, inputs)
        return self._run(plan, opts)

    @shortcut("all_to_all", c10d.AllToAllOptions)
    @_operation(Tensor, Tensor, Sequence, Sequence)
    def alltoall_base(
        self, output: Tensor, input: Tensor, takes: list[int], gives: list[int], opts: Options | None = None
    ) -> Work:
        self._calls.all_to_all(plan := Plan("all_to_all_single", [output]), output, input, takes, gives)
        return self._run(plan, opts)

    # Later releases of PyTorch use these names.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
    gather_into_tensor = gather_single

    @_operation()
    def barrier(self, opts: Options | None = None) -> Work:
        """No rank leaves before the group's earlier collectives on every rank's GPU have finished."""
        self._gpus.flush()
        if self._nccl is not None:
            cuda.current_stream().synchronize()
        (plan := Plan("barrier", [])).move("barrier", 0, 0, 0)
        return self._run(plan, opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._host.monitored_barrier(limit(timeout) or self._timeout)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._message("send", _only(tensors), dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._message("recv", _only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._message("recv", _only(tensors), None, tag)

    recvAnysource = recv_anysource

    def _message(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        if not tensor.is_cuda:
            self._refuse_open_batch(name)
            plan, transfer = self._plan_message(name, tensor, peer, tag)
            return self._note(self._host.message(plan, transfer, peer, tag))
        if peer is None:
            raise UnsupportedError("recv: a GPU tensor needs a source")
        left, self._left_in_batch = self._left_in_batch, 0
        if not left and (left := unannounced_batch()):
            self._start_coalescing(tensor.device)
        try:
            if (nccl := self._nccl_group()) is not None:
                work: Work = getattr(nccl, name)([tensor], peer, tag)
            else:
                plan, transfer = self._plan_message(name, tensor, peer, tag)
                work = self._gpus.message(plan, tensor.device, transfer, peer)
        except BaseException:
            self._gpus.drop_batch()
            raise
        self._left_in_batch = max(left - 1, 0)
        return self._end_coalescing(tensor.device) if left == 1 else work

    def _plan_message(
        self, name: str, tensor: Tensor, peer: int | None, tag: int
    ) -> tuple[Plan, tuple[bool, int, int]]:
        plan = Plan(name, [tensor])
        if peer is not None:
            self._calls.check_rank(plan, "peer", peer)
        if not -(1 << 31) <= tag < 1 << 31:
            raise InvalidArgumentError(f"{name}: tag {tag} does not fit in 32 bits")
        return plan, (name == "send", plan.read(tensor) if name == "send" else plan.write(tensor), tensor.nbytes)


def _is_on_gpu(arguments: Sequence[object]) -> bool:
    """Whether the first tensor is, however deep in lists."""
    for argument in arguments:
        while isinstance(argument, list) and argument:
            argument = argument[0]
        if isinstance(argument, Tensor):
            return argument.is_cuda
    return False


def _operator(opts: _Reducing | None) -> ReduceOp:
    return _SUM if opts is None else opts.reduceOp


def _root(opts: _Rooted | None) -> int:
    return 0 if opts is None else opts.rootRank


def _only(items: Sequence[_T]) -> _T:
    if len(items) != 1:
        raise InvalidArgumentError(f"this backend takes a list of one item, not of {len(items)}")
    return items[0]


def _pairs(outputs: Sequence[_T], inputs: Sequence[_U]) -> Iterator[tuple[_T, _U]]:
    if len(outputs) != len(inputs):
        raise InvalidArgumentError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return zip(outputs, inputs, strict=True)
