"""Running plans on GPU tensors, by the rules of PyTorch's NCCL backend.

A blocking call is queued on the current stream. Any other goes on the communicator's own stream, after what the current
one holds, and waiting for it makes the then current stream wait. Its tensors are kept until the first stream has waited
or it has finished, so that the caching allocator cannot hand them out again too early.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from itertools import takewhile

import torch
from torch import Tensor
from torch.futures import Future

from oxccl._errors import AbortedError, Error, InvalidArgumentError
from oxccl._native import Communicator
from oxccl._torch.plan import Plan
from oxccl._torch.work import FINISHED, Handle, limit, unfinished

_WATCH_SECONDS = 0.1
# How long a program has to meet a failure in one of its own calls.
_GRACE_SECONDS = 2.0


class Gpu:
    """A communicator on a GPU, and its stream."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.device = comm, device
        self.stream = torch.cuda.Stream(device)
        self.is_watched = True
        # In the order of the stream. Autograd's threads change it too, which is safe for a dictionary.
        self.running: dict[StreamWork, None] = {}
        threading.Thread(target=_watch, args=(weakref.ref(self),), name="oxccl-watchdog", daemon=True).start()

    def run(self, plans: Sequence[Plan], work: "StreamWork | None") -> Handle:
        """Blocks the current stream, unless there is a `work` to fill in."""
        self.check()
        for plan in plans:
            if plan.device != self.device:
                raise InvalidArgumentError(f"{plan.name}: a tensor is on {plan.device}, but the group on {self.device}")
        current = torch.cuda.current_stream(self.device)
        # A captured event cannot be asked, and a capture ends only once it has waited for all its work.
        is_captured = torch.cuda.is_current_stream_capturing()
        if work is None:
            # The communicator puts calls in order, but not their copies.
            if self.running and not is_captured and any(plan.has_loads for plan in plans):
                current.wait_stream(self.stream)
            self._queue(plans, current)
            return FINISHED
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            self._queue(plans, self.stream)
            work.begin(self, plans, current, self.stream.record_event())
        if not is_captured:
            for ended in takewhile(StreamWork.has_ended, list(self.running)):
                self.running.pop(ended, None)
            self.running[work] = None
        return work

    def check(self) -> None:
        """Raises the communicator's failure. The program then knows, so the streams that it holds may go on."""
        try:
            self.comm.check()
        except Error:
            self.abort()
            raise

    def flush(self) -> None:
        try:
            self.comm.flush()
        finally:
            self.check()

    def abort(self) -> None:
        self.is_watched = False
        self.comm.abort()

    def close(self) -> None:
        self.is_watched = False
        self.comm.close()
        # Copies may follow the last call.
        self.stream.synchronize()
        self.running.clear()

    def _queue(self, plans: Sequence[Plan], stream: torch.cuda.Stream) -> None:
        for plan in plans:
            plan.copy_in()
            if plan.calls:
                self.comm.run(plan.calls, (), stream.cuda_stream, plan.scale)
        if transfers := [transfer for plan in plans for transfer in plan.transfers]:
            self.comm.run((), transfers, stream.cuda_stream)
        for plan in plans:
            plan.copy_back()


class StreamWork(Handle):
    """The operations of a batch share one, which begins when the batch ends."""

    def __init__(self) -> None:
        super().__init__()
        self._begun: tuple[Gpu, torch.cuda.Event] | None = None
        self._plans: Sequence[Plan] = ()
        self._results: list[Tensor] = []
        self._name = ""
        self._origin: torch.cuda.Stream | None = None

    def begin(self, gpu: Gpu, plans: Sequence[Plan], origin: torch.cuda.Stream, end: torch.cuda.Event) -> None:
        self._begun, self._plans, self._origin, self._name = (gpu, end), plans, origin, plans[0].name
        self._results = [tensor for plan in plans for tensor in plan.results]

    def has_ended(self) -> bool:
        return self._begun is not None and self._begun[1].query()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a timeout, this thread waits too."""
        gpu, end = self._require_begun()
        gpu.check()
        if timeout := limit(timeout):
            deadline = time.monotonic() + timeout.total_seconds()
            while not end.query():
                gpu.check()
                if time.monotonic() > deadline:
                    raise unfinished(self._name, timeout)
                time.sleep(1e-4)
            gpu.check()
        current = torch.cuda.current_stream(gpu.device)
        current.wait_event(end)
        # The allocator hands memory out again on the stream that it came from.
        if current == self._origin:
            self._plans = ()
            gpu.running.pop(self, None)
        return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.has_ended() or self.exception() is not None

    def exception(self) -> Exception | None:
        try:
            self._require_begun()[0].comm.check()
        except Error as error:
            return error if self._begun else None
        return None

    def result(self) -> list[Tensor]:
        return self._results

    def get_future(self) -> Future[list[Tensor]]:
        """It is complete at once, and makes the streams of its users wait."""
        gpu, _ = self._require_begun()
        future: Future[list[Tensor]] = Future(devices=[gpu.device])
        with torch.cuda.stream(gpu.stream):
            future.set_result(self._results)
        return future

    def _require_begun(self) -> tuple[Gpu, torch.cuda.Event]:
        if self._begun is None:
            raise InvalidArgumentError("this operation has not begun, because its batch has not ended")
        return self._begun


def _watch(reference: "weakref.ref[Gpu]") -> None:
    """A failed call holds its stream, and a program that waits for that would never learn why."""
    failed_at = None
    while (gpu := reference()) is not None and gpu.is_watched:
        try:
            gpu.comm.check()
        except AbortedError:
            return
        except Error as error:
            failed_at = failed_at or time.monotonic()
            if gpu.is_watched and time.monotonic() - failed_at > _GRACE_SECONDS:
                return _handle(gpu, error)
        del gpu
        time.sleep(_WATCH_SECONDS)


def _handle(gpu: Gpu, error: Error) -> None:
    policy = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "").strip()
    if policy == "2":
        gpu.abort()
    elif policy != "0":
        advice = "ending the process, since no call has met this; TORCH_NCCL_ASYNC_ERROR_HANDLING=0 prevents that"
        print(f"oxccl.{type(error).__name__}: {error}\noxccl: {advice}", file=sys.stderr, flush=True)
        os._exit(1)
