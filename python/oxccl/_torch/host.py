"""Running plans on CPU tensors."""

import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor
from torch.futures import Future

from oxccl import _native
from oxccl._errors import Error, TimedOutError
from oxccl._torch.plan import Plan
from oxccl._torch.work import FINISHED, Handle, limit, unfinished

# PyTorch's tags have 32 bits.
_FIRST_OWN_TAG = 1 << 32


class Host:
    def __init__(self, comm: _native.Communicator) -> None:
        self.comm = comm
        self._next_tag = _FIRST_OWN_TAG
        comm.open_post()
        # No rank may go on to another group of this name while the store still has this one's id.
        comm.submit("barrier", 0, 0, 0, "u8", "sum", 0)

    def run(self, plan: Plan, is_async: bool, timeout: timedelta | None) -> Handle:
        if not is_async and timeout is None:
            if plan.has_loads:
                # Even with no calls, this waits for its turn.
                self.comm.run(())
                plan.copy_in()
            self.comm.run(plan.calls, plan.transfers, 0, plan.scale)
            plan.copy_back()
            return FINISHED
        if plan.has_loads:
            self.comm.start((), (), plan, lambda _: plan.copy_in())
        callback = partial(_copy_back, plan) if plan.has_copies else None
        work = HostWork(
            self.comm, self.comm.start(plan.calls, plan.transfers, plan, callback, plan.scale), plan, timeout
        )
        if not is_async:
            try:
                work.wait()
            except TimedOutError:
                # The caller has no handle, and takes its tensors back.
                self.comm.abort()
                raise
        return work

    def message(self, plan: Plan, transfer: tuple[bool, int, int], peer: int | None, tag: int) -> Handle:
        is_send, address, nbytes = transfer
        plan.copy_in()
        if is_send and peer is not None:
            work = self.comm.isend(address, nbytes, peer, tag, plan)
        else:
            work = self.comm.irecv(address, nbytes, peer, tag, plan)
        if plan.has_copies:
            work.add_done_callback(partial(_copy_back, plan))
        return HostWork(self.comm, work, plan, None)

    def monitored_barrier(self, timeout: timedelta) -> None:
        """All report to rank 0, which tells them who did not in time. As these are messages, nothing else fails."""
        comm, tag = self.comm, self._next_tag
        self._next_tag += 1
        late = torch.zeros(comm.size, dtype=torch.bool, device="cpu")
        if comm.rank == 0:
            deadline = time.monotonic() + timeout.total_seconds()
            reports = [(peer, comm.irecv(0, 0, peer, tag, None)) for peer in range(1, comm.size)]
            for peer, report in reports:
                late[peer] = not report.wait(timedelta(seconds=max(deadline - time.monotonic(), 0)))
            for answer in [comm.isend(late.data_ptr(), comm.size, peer, tag, late) for peer, _ in reports]:
                # A rank that is late may have ended since.
                with suppress(Error):
                    answer.wait(timedelta(0) if late.any() else timeout)
        else:
            comm.isend(0, 0, 0, tag, None)
            # Rank 0 may come a whole timeout later, and then wait for as long again.
            if not comm.irecv(late.data_ptr(), comm.size, 0, tag, late).wait(2 * timeout):
                late = torch.tensor([True], device="cpu")
        if ranks := [f"rank {rank}" for rank, is_late in enumerate(late.tolist()) if is_late]:
            raise TimedOutError(
                f"monitored_barrier: {', '.join(ranks)} did not come within {timeout.total_seconds():g} s"
            )


class HostWork(Handle):
    def __init__(self, comm: _native.Communicator, work: _native.Work, plan: Plan, timeout: timedelta | None) -> None:
        super().__init__()
        self._comm, self._work, self._plan, self._timeout = comm, work, plan, timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        timeout = limit(timeout) or self._timeout
        try:
            has_finished = self._work.wait(timeout)
        except Error:
            raise
        except BaseException:
            # A signal's handler has raised. The caller may have no handle, and the work would write its tensors later.
            if not self._work.done():
                self._comm.abort()
            raise
        if not has_finished:
            raise unfinished(self._plan.name, timeout or timedelta(0))
        self._plan.copy_back()
        return True

    def is_completed(self) -> bool:
        if not self._work.done():
            return False
        _copy_back(self._plan, self._work.exception())
        return True

    def exception(self) -> Exception | None:
        return self._work.exception()

    def result(self) -> list[Tensor]:
        return self._plan.results

    def source_rank(self) -> int:
        return -1 if self._work.source is None else self._work.source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        # C++ takes what `set_exception` stores for a value. Only a callback that raises makes a future fail there.
        outcome: Future[list[Exception | None]] = Future()
        future = outcome.then(partial(_results, self._plan))
        self._work.add_done_callback(lambda error: outcome.set_result([error]))
        return future


def _results(plan: Plan, outcome: Future[list[Exception | None]]) -> list[Tensor]:
    [error] = outcome.value()
    if error is not None:
        raise error
    plan.copy_back()
    return plan.results


def _copy_back(plan: Plan, error: Exception | None) -> None:
    # The plan keeps a failure for whoever waits.
    with suppress(RuntimeError):
        if error is None:
            plan.copy_back()
