"""The handle that a collective returns."""

from datetime import timedelta

from torch import Tensor
from torch.distributed import Work
from torch.futures import Future


class FinishedWork(Work):
    """A collective that has succeeded. One that fails raises instead of returning a handle."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        return None

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future()
        future.set_result(self._outputs)
        return future
