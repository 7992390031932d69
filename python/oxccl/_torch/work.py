"""What the handles of all operations have in common."""

from collections.abc import Sequence
from datetime import timedelta

from torch import Tensor
from torch.distributed import Work
from torch.futures import Future, collect_all

from oxccl._errors import TimedOutError


class Handle(Work):
    """By itself, that of an operation that has succeeded."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return []

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self.result())
        return future


# For all blocking calls, since PyTorch only waits on their handles, and a new one costs more than a small call.
FINISHED = Handle()


class Several(Handle):
    def __init__(self, parts: Sequence[Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        for part in self._parts:
            part.wait(timeout or timedelta(0))
        return True

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> Exception | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def result(self) -> list[Tensor]:
        return [tensor for part in self._parts for tensor in part.result()]

    def get_future(self) -> Future[list[Tensor]]:
        every = collect_all([part.get_future() for part in self._parts])
        return every.then(lambda done: [tensor for part in done.value() for tensor in part.value()])


def limit(timeout: timedelta | None) -> timedelta | None:
    """PyTorch says "no timeout" with zero or less."""
    return timeout if timeout is not None and timeout > timedelta(0) else None


def unfinished(name: str, timeout: timedelta) -> TimedOutError:
    return TimedOutError(f"{name} has not finished within {timeout.total_seconds():g} s")
