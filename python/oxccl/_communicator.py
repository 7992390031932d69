"""Collectives on arrays and tensors of any library."""

# Other libraries' arrays, types and streams cannot be named without importing those.
# ruff: noqa: ANN401

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from oxccl import _memory, _native
from oxccl._buffers import Arguments, Array, Stream, length
from oxccl._errors import InvalidArgumentError, MismatchError, RemoteError, TimedOutError
from oxccl._rmsnorm import normed_call

if TYPE_CHECKING:
    from oxccl._native import View

Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"]
Timeout: TypeAlias = float | timedelta | None
_Transfer: TypeAlias = tuple[bool, int, int, int]


def unique_id() -> str:
    """A new secret, with which ranks find each other. This process must live until they have."""
    return _native.unique_id()


class Communicator:
    """One rank of a set of ranks, which all make the same calls in the same order.

    A call takes anything with DLPack or the buffer protocol, makes no copy, and releases the GIL. It has finished when
    it returns, unless it is given a `stream`, on which it is then queued.
    """

    def __init__(self, id: str, rank: int, size: int, *, device: str = "auto", timeout: Timeout = None) -> None:
        """Becomes `rank` of the `size` ranks that hold `id`, and waits until all have come."""
        place = _natural("rank", rank), _natural("size", size)
        self._native = _native.Communicator(id, *place, _duration(timeout), str(device))

    @classmethod
    def from_env(cls, *, device: str = "auto", timeout: Timeout = None) -> Communicator:
        """Joins the other processes that `oxccl run`, torchrun, mpirun or srun started."""
        return cls._around(_native.Communicator.from_env(_duration(timeout), str(device)))

    @classmethod
    def local(cls, size: int, *, device: str = "auto", timeout: Timeout = None) -> list[Communicator]:
        """All the ranks of a new communicator, for threads of this process."""
        ranks = _native.Communicator.local(_natural("size", size), _duration(timeout), str(device))
        return [cls._around(rank) for rank in ranks]

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def device(self) -> str:
        """Where its calls run: "cpu" or "cuda:N"."""
        return "cpu" if self._native.gpu is None else f"cuda:{self._native.gpu}"

    def all_reduce(self, data: Array, op: Op = "sum", *, out: Array | None = None, stream: Stream = None) -> None:
        """Gives every rank the reduction of all ranks' `data`, in `out` or else in place."""
        call = self._begin("all_reduce", stream)
        send, recv = _in_place_or_out(call, data, out)
        self._submit(call, send, recv, call.reduced(send, op), op)

    def all_reduce_rmsnorm(
        self,
        data: Array,
        weight: Array,
        eps: float,
        *,
        residual: Array | None = None,
        residual_out: Array | None = None,
        out: Array | None = None,
        scale: Array | None = None,
        stream: Stream = None,
    ) -> None:
        """Adds all ranks' `data` and one `residual`, and gives every rank the RMSNorm of each token, times `weight`.

        The total goes to `residual_out` or else `residual`, and its norm to `out` or else `data`. An `out` of fp8 is
        first divided by `scale`. All ranks must pass the same residual, weight and scale.
        """
        call = self._begin("all_reduce_rmsnorm", stream)
        normed = normed_call(
            call, data, weight, eps, residual=residual, residual_out=residual_out, out=out, scale=scale
        )
        self._native.run([normed], (), call.stream or 0)
        self._end(call)

    def reduce(
        self, data: Array, root: int, op: Op = "sum", *, out: Array | None = None, stream: Stream = None
    ) -> None:
        """As `all_reduce`, but only `root` gets the result."""
        call = self._begin("reduce", stream)
        send, recv = _in_place_or_out(call, data, out) if self.rank == root else (call.read("data", data), None)
        self._submit(call, send, recv, call.reduced(send, op), op, root)

    def reduce_scatter(self, data: Array, out: Array, op: Op = "sum", *, stream: Stream = None) -> None:
        """Gives rank r the r-th part of the reduction of all ranks' `data`."""
        call = self._begin("reduce_scatter", stream)
        send, recv = _pair(call, data, out, (self.size, 1))
        self._submit(call, send, recv, call.reduced(recv, op), op)

    def broadcast(self, data: Array, root: int, *, stream: Stream = None) -> None:
        """Replaces `data` on every rank with that of `root`."""
        call = self._begin("broadcast", stream)
        view = call.read("data", data) if self.rank == root else call.write("data", data)
        self._submit(call, view, view, (view.nbytes, "u8"), root=root)

    def all_gather(self, data: Array, out: Array, *, stream: Stream = None) -> None:
        """Fills `out` with all ranks' `data`, in rank order."""
        call = self._begin("all_gather", stream)
        send, recv = _pair(call, data, out, (1, self.size))
        self._submit(call, send, recv, (send.nbytes, "u8"))

    def gather(self, data: Array, out: Array | None, root: int, *, stream: Stream = None) -> None:
        """As `all_gather`, but only `root` needs an `out`."""
        call = self._begin("gather", stream)
        send, recv = _pair(call, data, out, (1, self.size)) if self.rank == root else (call.read("data", data), None)
        self._submit(call, send, recv, (send.nbytes, "u8"), root=root)

    def scatter(self, data: Array | None, out: Array, root: int, *, stream: Stream = None) -> None:
        """Gives rank r the r-th part of `root`'s `data`. The other ranks need none."""
        call = self._begin("scatter", stream)
        send, recv = _pair(call, data, out, (self.size, 1)) if self.rank == root else (None, call.write("out", out))
        self._submit(call, send, recv, (recv.nbytes, "u8"), root=root)

    def all_to_all(self, data: Array, out: Array, *, stream: Stream = None) -> None:
        """Gives rank r the r-th part of every rank's `data`, in rank order."""
        call = self._begin("all_to_all", stream)
        send, recv = _pair(call, data, out, (1, 1))
        if length(send) % self.size:
            raise call.invalid(f"data has {length(send)} elements, for {self.size} ranks")
        self._submit(call, send, recv, (send.nbytes // self.size, "u8"))

    def all_to_all_v(
        self, data: Array, send_counts: Sequence[int], out: Array, recv_counts: Sequence[int], *, stream: Stream = None
    ) -> None:
        """As `all_to_all`, with parts of these numbers of elements, which follow each other in `data` and `out`."""
        call = self._begin("all_to_all_v", stream)
        send, recv = _pair(call, data, out, None)
        self._transfer(call, self._parts(call, True, send, send_counts) + self._parts(call, False, recv, recv_counts))

    def barrier(self, *, stream: Stream = None) -> None:
        """Nothing after it goes on until every rank has reached its own."""
        self._submit(self._begin("barrier", stream), None, None, (0, "u8"))

    def send(self, data: Array, peer: int, *, stream: Stream = None) -> None:
        """`peer`'s next receive from this rank must have as many bytes. Above 4 KiB it may wait for that."""
        call = self._begin("send", stream)
        self._transfer(call, [_message(True, call.read("data", data), peer)])

    def recv(self, out: Array, peer: int, *, stream: Stream = None) -> None:
        """Fills `out` with the next message from `peer`."""
        call = self._begin("recv", stream)
        self._transfer(call, [_message(False, call.write("out", out), peer)])

    def exchange(
        self, sends: Iterable[tuple[Array, int]], recvs: Iterable[tuple[Array, int]], *, stream: Stream = None
    ) -> None:
        """Makes sends and receives, each an array and a peer, all at once, so that their order cannot deadlock."""
        call = self._begin("exchange", stream)
        ours = [_message(True, call.read(f"sends[{i}]", data), peer) for i, (data, peer) in enumerate(sends)]
        theirs = [_message(False, call.write(f"recvs[{i}]", out), peer) for i, (out, peer) in enumerate(recvs)]
        self._transfer(call, ours + theirs)

    def synchronize(self) -> None:
        """Waits for the calls that are queued on streams, and raises the error of any."""
        try:
            self._native.flush()
        except (MismatchError, RemoteError, TimedOutError):
            # A call that has failed holds its stream until it is given up.
            if self._native.gpu is not None:
                self.revoke()
            raise

    def empty(self, shape: int | Iterable[int], dtype: Any) -> Any:
        """A tensor, or for a type of NumPy's an array, in registered memory. Every rank calls it.

        Peers read such memory directly, so large collectives on it stage nothing.
        """
        return _memory.empty(self._native, shape, dtype)

    def allocate(self, nbytes: int) -> memoryview | _memory.DeviceBytes:
        """As `empty`, for any other library. A GPU's memory has `__cuda_array_interface__`."""
        return _memory.allocate(self._native, nbytes)

    def release(self, array: Array | _memory.DeviceBytes) -> None:
        """Ends the registration of what `empty` or `allocate` gave, on every rank. It stays valid while it is used."""
        if isinstance(array, _memory.DeviceBytes):
            self._native.release(array.__cuda_array_interface__["data"][0])
        else:
            self._native.release(self._begin("release", None).read("array", array).address)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """A new communicator for each `color`, ordered by `key` and then by rank. Every rank calls it."""
        if not -(1 << 63) <= key < 1 << 63:
            raise InvalidArgumentError(f"key {key} is out of range")
        child = self._native.split(None if color is None else _natural("color", color), key)
        return None if child is None else self._around(child)

    def revoke(self) -> None:
        """Gives up on all calls, from any thread. The rank stays, and can still shrink and grow."""
        self._native.revoke()

    def lost_ranks(self) -> list[int]:
        """The ranks that have ended, aborted or left. All others call it, and all get the same list."""
        return self._native.lost_ranks()

    def shrink(self, excluded: Iterable[int]) -> Communicator:
        """A new communicator of all ranks but the `excluded`, in the same order. Those ranks call it."""
        return self._around(self._native.shrink([_natural("an excluded rank", rank) for rank in excluded]))

    def grow(self, size: int, id: str | None = None) -> Communicator:
        """A new communicator of `size` ranks. All these call it, one at least with the `id` that newcomers join."""
        return self._around(self._native.grow(id, _natural("size", size)))

    def abort(self) -> None:
        """Fails the communicator for good, from any thread. To the others this rank is then lost."""
        self._native.abort()

    def close(self) -> None:
        """Waits for queued calls, and leaves."""
        self._native.close()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        self.close()

    def __repr__(self) -> str:
        return f"<oxccl.Communicator: rank {self.rank} of {self.size} on {self.device}>"

    @classmethod
    def _around(cls, native: _native.Communicator) -> Communicator:
        comm = cls.__new__(cls)
        comm._native = native
        return comm

    def _begin(self, name: str, stream: Stream) -> Arguments:
        return Arguments(name, self._native.gpu, stream)

    def _submit(
        self,
        call: Arguments,
        send: View | None,
        recv: View | None,
        elements: tuple[int, str],
        op: str = "sum",
        root: int = 0,
    ) -> None:
        addresses = send.address if send else 0, recv.address if recv else 0
        self._native.submit(call.name, *addresses, *elements, op, _natural("root", root), call.stream or 0)
        self._end(call)

    def _transfer(self, call: Arguments, transfers: list[_Transfer]) -> None:
        self._native.run([], transfers, call.stream or 0)
        self._end(call)

    def _end(self, call: Arguments) -> None:
        # Pinned host memory is queued too.
        if call.gpu is not None and call.stream is None:
            self.synchronize()

    def _parts(self, call: Arguments, is_send: bool, view: View, counts: Sequence[int]) -> list[_Transfer]:
        name, argument = ("send_counts", "data") if is_send else ("recv_counts", "out")
        counts = [operator.index(count) for count in counts]
        if len(counts) != self.size or min(counts) < 0 or sum(counts) != length(view):
            raise call.invalid(f"{name} is {counts}, for {self.size} ranks and {length(view)} elements of {argument}")
        transfers, address = [], view.address
        for peer, count in enumerate(counts):
            transfers.append((is_send, address, count * view.itemsize, peer))
            address += count * view.itemsize
        return transfers


def _pair(call: Arguments, data: object, out: object, parts: tuple[int, int] | None) -> tuple[View, View]:
    send, recv = call.read("data", data), call.write("out", out)
    call.match(send, recv, parts)
    return send, recv


def _in_place_or_out(call: Arguments, data: object, out: object) -> tuple[View, View]:
    if out is not None:
        return _pair(call, data, out, (1, 1))
    view = call.write("data", data)
    return view, view


def _message(is_send: bool, view: View, peer: int) -> _Transfer:
    return is_send, view.address, view.nbytes, _natural("peer", peer)


def _natural(name: str, value: int) -> int:
    if not 0 <= operator.index(value) < 1 << 32:
        raise InvalidArgumentError(f"{name} {value} is out of range")
    return value


def _duration(timeout: Timeout) -> timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not 0 < seconds < timedelta.max.total_seconds():
        raise InvalidArgumentError(f"timeout is {timeout!r}, and not a positive number of seconds")
    return None if seconds is None else timedelta(seconds=seconds)
