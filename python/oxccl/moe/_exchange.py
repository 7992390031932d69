"""Dispatch and combine on tensors that have been checked, and their gradients, each of which is made of the other."""

# Autograd's contexts have whatever attributes they are given.
# ruff: noqa: ANN401

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from oxccl import _native
from oxccl._errors import Error, InvalidArgumentError, InvalidUsageError
from oxccl.moe._tensors import Gradients, addresses, backward_pass, dense, stream_of

SCALE_GROUP = 128
Hook = Callable[[], None]
# Whether tokens travel as fp8, and what arrives then.
Fp8 = Literal["no", "kept", "widened"]


@dataclass(eq=False)
class Handle:
    """The way that a dispatch's slots took, for its combine and for later dispatches. Any number may be kept."""

    offsets: Tensor
    """Local expert e has the rows from ``offsets[e]`` up to ``offsets[e + 1]``. They are int32, on the device."""
    num_tokens: int
    _exchange: Exchange = field(repr=False)
    _routing: Tensor = field(repr=False)
    # The length of the tensors that arrive, once that is known, and whether they may have rows to spare.
    _rows: int | None = None
    _is_padded: bool = False

    @property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        """The rows of each local expert. On a GPU this waits for the dispatch."""
        return [end - start for start, end in pairwise(self._exchange.read(self.offsets))]


@dataclass
class _Receive:
    """The second half of a call, which takes a stream, and the tensors that must live until then."""

    call: Callable[[int], None]
    tensors: list[Tensor | None]
    offsets: Tensor | None


_live: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()


class Exchange:
    def __init__(self, native: _native.Exchange, check: Hook, like: Tensor, sizes: tuple[int, int, int, int]) -> None:
        """`like` has the tokens' type and device, and `sizes` are the rank, hidden, top-k and the local experts."""
        self.native, self.check, self.like = native, check, like
        self.rank, self.hidden, self.topk, self.local_experts = sizes
        self._thread, _live[id(self)] = threading.get_ident(), self
        self._pending: _Receive | None = None

    def new_handle(self, tokens: int, is_padded: bool) -> Handle:
        offsets = self.like.new_empty(self.local_experts + 1, dtype=torch.int32)
        routing = self.like.new_empty(self.native.routing_bytes, dtype=torch.uint8)
        return Handle(offsets, tokens, self, routing, self.native.max_rows if is_padded else None, is_padded)

    def dispatch(
        self,
        handle: Handle,
        ids: Tensor | None,
        x: Tensor | None,
        scales: Tensor | None,
        values: Tensor | None,
        fp8: Fp8,
        has_hook: bool = False,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Gives the rows, scales and values, which the hook writes if there is one. No `ids` means the handle's way."""
        sent = x, scales, ids, values, handle._routing
        form = x is not None, values is not None, fp8 != "no", ids is None
        self._queue(partial(self.native.send_dispatch, addresses(*sent), handle.num_tokens, form))
        with self.awaited():
            offsets = None if ids is None else handle.offsets
            if handle._rows is None:
                self._queue(partial(self.native.count_rows, handle.offsets.data_ptr()))
                handle._rows, offsets = self.read(handle.offsets)[-1], None
            count, is_kept, new = handle._rows, fp8 == "kept", self.like.new_empty
            arrived = (
                None if x is None else new(count, self.hidden, dtype=torch.float8_e4m3fn if is_kept else None),
                new(count, -(-self.hidden // SCALE_GROUP), dtype=torch.float32) if is_kept else None,
                None if values is None else new(count, dtype=torch.float32),
            )
        receive = partial(self.native.receive_dispatch, addresses(*arrived, offsets), count)
        self._finish(_Receive(receive, [*sent, *arrived], offsets), has_hook)
        return arrived

    def combine(
        self,
        handle: Handle,
        rows: Tensor | None,
        row_values: Tensor | None,
        weights: Tensor | None,
        has_hook: bool = False,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Gives the sums and the slots' values, which the hook writes if there is one."""
        tokens, new = handle.num_tokens, self.like.new_empty
        with self.awaited():
            output = None if rows is None else new(tokens, self.hidden)
            values = None if row_values is None else new(tokens, self.topk, dtype=torch.float32)
        tensors = handle._routing, rows, row_values, weights, output, values
        form = rows is not None, values is not None
        self._queue(partial(self.native.send_combine, addresses(*tensors), (tokens, handle._rows or 0), form))
        self._finish(_Receive(self.native.receive_combine, list(tensors), None), has_hook)
        return output, values

    def hook(self) -> Hook | None:
        """The receive of the last call, if that has only sent."""
        return None if self._pending is None else partial(self._receive, self._pending)

    def read(self, offsets: Tensor) -> list[int]:
        if self._pending is not None and self._pending.offsets is offsets:
            raise InvalidArgumentError("dispatch: the counts are not known before the hook has been called")
        self.wait()
        return offsets.tolist()

    def wait(self) -> None:
        """For the current stream. A failed call holds that, so a plain wait would never end."""
        if self.like.is_cuda:
            reached = torch.cuda.current_stream(self.like.device).record_event()
            while not reached.query():
                self.check()
            self.check()

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """For work after which the other ranks wait for this one. An exception in it fails the communicator."""
        try:
            yield
        except BaseException as error:
            self.native.fail(f"rank {self.rank} raised {type(error).__name__} in a mixture of experts")
            with suppress(Error):
                self.check()
            raise

    def refuse_autograds_thread(self) -> None:
        """It has one for each GPU, on which a rank would wait for a sibling that is queued behind it."""
        others = (it for it in list(_live.values()) if it.rank != self.rank and it._thread != self._thread)
        is_shared = self.like.is_cuda and any(it.like.device == self.like.device for it in others)
        if is_shared and torch.autograd.is_multithreading_enabled():
            advice = "each must call torch.autograd.set_multithreading_enabled(False)"
            raise InvalidUsageError(f"ranks are threads on one GPU, so for a backward pass {advice}")

    def _finish(self, receive: _Receive, has_hook: bool) -> None:
        # Not after autograd has saved its tensors: there a checkpoint's second run may end.
        self._pending = receive
        if not has_hook:
            self._receive(receive)

    def _receive(self, receive: _Receive) -> None:
        if receive is not self._pending:
            raise InvalidArgumentError("this hook has been called before")
        self._pending = None
        self._queue(receive.call)
        if self.like.is_cuda:
            # They may be from another stream, which would else get their memory back too early.
            stream = torch.cuda.current_stream(self.like.device)
            for tensor in (it for it in [*receive.tensors, receive.offsets] if it is not None):
                tensor.record_stream(stream)
        receive.tensors.clear()

    def _queue(self, call: Callable[[int], None]) -> None:
        try:
            call(stream_of(self.like.device))
        except Error:
            # If the communicator has failed, this tells its group that the program knows.
            self.check()
            raise


class Dispatch(torch.autograd.Function):
    """The gradient passes through fp8 as if nothing had been rounded."""

    @staticmethod
    def forward(
        ctx: Any, handle: Handle, ids: Tensor | None, fp8: Fp8, x: Tensor, values: Tensor | None, has_hook: bool
    ) -> Any:
        ctx.handle = handle
        rows, _, row_values = handle._exchange.dispatch(handle, ids, x, None, values, fp8, has_hook)
        return rows, row_values

    @staticmethod
    @backward_pass
    def backward(ctx: Any, of_rows: Tensor, of_values: Tensor | None) -> Gradients:
        exchange: Exchange = ctx.handle._exchange
        exchange.refuse_autograds_thread()
        rows = dense(of_rows) if ctx.needs_input_grad[3] else None
        values = dense(of_values) if of_values is not None and ctx.needs_input_grad[4] else None
        return None, None, None, *exchange.combine(ctx.handle, rows, values, None), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Handle, rows: Tensor, weights: Tensor | None, has_hook: bool) -> Any:
        ctx.handle = handle
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, weights)
        return handle._exchange.combine(handle, rows, None, weights, has_hook)[0]

    @staticmethod
    @backward_pass
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        handle, exchange, of_weights = ctx.handle, ctx.handle._exchange, None
        exchange.refuse_autograds_thread()
        earlier, (rows, weights) = exchange.hook(), ctx.saved_tensors
        # For those a checkpoint runs the forward pass again, and stops it short of the hook.
        if earlier is None and (hook := exchange.hook()) is not None:
            hook()
        of_rows, _, row_weights = exchange.dispatch(handle, None, dense(gradient), None, weights, "no")
        if rows is not None:
            of_weights = exchange.combine(handle, None, torch.linalg.vecdot(of_rows.float(), rows.float()), None)[1]
        if row_weights is not None:
            of_rows *= row_weights[:, None]
        if handle._is_padded:
            is_spare = torch.arange(len(of_rows), device=of_rows.device) >= handle.offsets[-1]
            of_rows.masked_fill_(is_spare[:, None], 0)
        return None, of_rows, of_weights, None
