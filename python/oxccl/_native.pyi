"""The extension module. It is private, and trusts the addresses that it is given.

Every wait releases the GIL. On the main thread it also runs signal handlers, and raises what they raise. If that cuts a
collective short, the communicator is aborted.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeAlias, final

from oxccl._torch.options import Layout
from oxccl._torch.shortcuts import Tensors

__all__ = ["Communicator", "Exchange", "Experts", "Memory", "Shortcut", "View", "Work", "unique_id"]

# Collective, send, recv, count, type, operator and root, with the names and meanings of the Rust crate's `Call`.
# An address that this rank does not use is 0.
_Call: TypeAlias = tuple[str, int, int, int, str, str, int]
# Of an all-reduce with RMSNorm: the addresses of the input, the output, the old and the new residual, the weight and
# the scale; and tokens, hidden size, epsilon, type and the output's type.
_NormedCall: TypeAlias = tuple[tuple[int, ...], int, int, float, str, str]
# Whether it is a send, address, bytes and peer. Between two ranks, the n-th send goes to the n-th receive.
_Transfer: TypeAlias = tuple[bool, int, int, int]
# What a sum's input is multiplied by: one element's bytes, or its address.
_Scale: TypeAlias = bytes | int | None

def unique_id() -> str: ...

@final
class Communicator:
    """Calls take effect in the order in which they are made, whether they block or not. Tagged messages go beside them.

    A device is "cpu", "cuda", "cuda:N" or "auto". With no timeout, `OXCCL_TIMEOUT` applies.
    """

    def __new__(cls, id: str, rank: int, size: int, timeout: timedelta | None, device: str = "cpu") -> Communicator: ...
    @staticmethod
    def from_env(timeout: timedelta | None, device: str) -> Communicator: ...
    @staticmethod
    def local(size: int, timeout: timedelta | None, device: str) -> list[Communicator]: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def gpu(self) -> int | None: ...
    def submit(
        self, collective: str, send: int, recv: int, count: int, dtype: str, op: str, root: int, stream: int = 0
    ) -> None:
        """One collective, on this thread. On host memory it has finished, and on a GPU's it is queued on `stream`."""

    def run(
        self,
        calls: Sequence[_Call | _NormedCall],
        transfers: Sequence[_Transfer] = ...,
        stream: int = 0,
        scale: _Scale = None,
    ) -> None:
        """As `submit`: the calls in order, then the transfers all at once. If any is refused, none is made."""

    def start(
        self,
        calls: Sequence[_Call | _NormedCall],
        transfers: Sequence[_Transfer],
        keep: object,
        callback: Callable[[Exception | None], object] | None = None,
        scale: _Scale = None,
    ) -> Work:
        """As `run` with no stream, but on the communicator's thread. `keep` lives until the work is done."""

    def open_post(self) -> None:
        """Allows tagged messages, on the CPU. Every rank calls it, once."""

    def isend(self, address: int, nbytes: int, peer: int, tag: int, keep: object) -> Work: ...
    def irecv(self, address: int, nbytes: int, peer: int | None, tag: int, keep: object) -> Work:
        """Takes the first message with `tag` from `peer`, or from any rank. It must have `nbytes`."""

    def flush(self) -> None:
        """Waits for all calls so far, those on a GPU too, but not for tagged messages."""

    def check(self) -> None:
        """Raises the first failure, if there has been one. That is how calls on a GPU report theirs."""

    def route(self, collective: str, send: int, recv: int, count: int, dtype: str) -> str:
        """The algorithm that the call would take: "direct" stages nothing."""

    def allocate(self, nbytes: int) -> Memory:
        """Memory in a symmetric window, which lasts until `release` or `close`. Every rank calls it."""

    def release(self, address: int) -> None: ...
    def split(self, color: int | None, key: int, timeout: timedelta | None = None) -> Communicator | None: ...
    def revoke(self) -> None: ...
    def lost_ranks(self) -> list[int]: ...
    def shrink(self, excluded: Sequence[int]) -> Communicator: ...
    def grow(self, id: str | None, size: int) -> Communicator: ...
    def abort(self) -> None:
        """Fails the communicator and all its work, from any thread."""

    def close(self) -> None:
        """Waits for the calls that were started, cancels the tagged messages that are left, and leaves."""

@final
class Work:
    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the work's error. False means that the time is up, and the work goes on."""

    def done(self) -> bool: ...
    def exception(self) -> Exception | None: ...
    @property
    def source(self) -> int | None:
        """The sender, once a tagged message has been received."""

    def add_done_callback(self, callback: Callable[[Exception | None], object]) -> None:
        """It gets the work's error, on the thread that did the work, or here and now if that is done.

        Later calls of the communicator wait for it, and the calls that it makes itself run at once, ahead of those.
        So add one that makes calls before the next call is made, or ranks may differ in their order. It may wait for
        other work, but not for that work's callbacks.
        """

@final
class Shortcut:
    def __new__(cls, collective: str, tensors: Tensors, options: Layout) -> Shortcut: ...
    def attempt(self, comm: Communicator, arguments: tuple[object, ...]) -> bool:
        """Makes the call that a process group got these arguments for, if it is a blocking one on ordinary tensors."""

@final
class Memory:
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class View:
    """Holds the memory of an object with the buffer protocol, or of a DLPack capsule."""

    @staticmethod
    def of_buffer(object: object) -> View: ...
    @staticmethod
    def of_capsule(capsule: object) -> View: ...
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def is_known_type(self) -> bool: ...
    @property
    def is_read_only(self) -> bool: ...
    @property
    def is_contiguous(self) -> bool: ...
    @property
    def gpu(self) -> int | None: ...

@final
class Experts:
    """Its sizes are experts, hidden, inter and the most rows. `threads` counts on the CPU, and `stream` on a GPU."""

    def __new__(cls, gpu: int | None, dtype: str, sizes: Sequence[int]) -> Experts: ...
    def routed(self, buffers: Sequence[int], sizes: Sequence[int], threads: int, stream: int) -> None:
        """The two weights, the tokens, ids, route weights and output; and tokens and top-k."""

    def grouped(self, buffers: Sequence[int], count: int, threads: int, stream: int) -> None:
        """The two weights, the rows, offsets and output."""

    def check(self) -> None: ...

@final
class Exchange:
    """Its sizes are hidden, experts, top-k and the most tokens. The calls are those of the Rust crate's `Exchange`."""

    def __new__(cls, comm: Communicator, dtype: str, sizes: Sequence[int], max_rows: int | None) -> Exchange: ...
    @property
    def max_rows(self) -> int: ...
    @property
    def routing_bytes(self) -> int: ...
    @property
    def first_experts(self) -> list[int]: ...
    def send_dispatch(self, buffers: Sequence[int], tokens: int, form: Sequence[bool], stream: int) -> None:
        """Input, scales, ids, values and routing; and whether it has rows, values, fp8 and an old routing."""

    def count_rows(self, offsets: int, stream: int) -> None: ...
    def receive_dispatch(self, buffers: Sequence[int], capacity: int, stream: int) -> None:
        """Rows, scales, values and offsets."""

    def send_combine(self, buffers: Sequence[int], sizes: Sequence[int], form: Sequence[bool], stream: int) -> None:
        """Routing, rows, their values, weights, output and values; tokens and capacity; whether it has rows, values."""

    def receive_combine(self, stream: int) -> None: ...
    def fail(self, message: str) -> None:
        """Fails the communicator, so that no peer waits for this rank."""
