"""A group's communicators on its GPU. Each is made by the first operation that needs it."""

from collections.abc import Iterator
from datetime import timedelta

import torch
from torch._C._distributed_c10d import PrefixStore, Store

from oxccl._torch.gpu import Gpu, StreamWork
from oxccl._torch.plan import Plan
from oxccl._torch.rendezvous import join
from oxccl._torch.work import FINISHED, Handle


class Gpus:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        # By peer, for messages outside batches: the other ranks take no part in those. `None` has all ranks.
        self._made: dict[int | None, Gpu] = {}
        self._batch: tuple[list[Plan], StreamWork] | None = None

    def __iter__(self) -> Iterator[Gpu]:
        return iter(list(self._made.values()))

    def of_all(self, device: torch.device) -> Gpu:
        return self._made.get(None) or self._make(None, "all", self._rank, self._size, device)

    def run(self, plan: Plan, device: torch.device, is_async: bool) -> Handle:
        if self._batch is None:
            return self.of_all(device).run([plan], StreamWork() if is_async else None)
        self._batch[0].append(plan)
        return self._batch[1] if is_async else FINISHED

    def message(self, plan: Plan, device: torch.device, transfer: tuple[bool, int, int], peer: int) -> Handle:
        if self._batch is not None or peer == self._rank:
            plan.transfers.append((*transfer, peer))
            return self.run(plan, device, is_async=True)
        low, high = sorted((self._rank, peer))
        gpu = self._made.get(peer) or self._make(peer, f"{low}-{high}", int(self._rank == high), 2, device)
        plan.transfers.append((*transfer, int(peer == high)))
        return gpu.run([plan], StreamWork())

    def flush(self) -> None:
        """Waits for the collectives. A message's peer may be yet to make its part."""
        for peer, gpu in list(self._made.items()):
            gpu.flush() if peer is None else gpu.check()

    def start_batch(self) -> None:
        self._batch = ([], StreamWork())

    def drop_batch(self) -> None:
        self._batch = None

    def end_batch(self) -> Handle:
        batch, self._batch = self._batch, None
        if batch is None or not batch[0] or (device := batch[0][0].device) is None:
            return FINISHED
        return self.of_all(device).run(*batch)

    def _make(self, peer: int | None, name: str, rank: int, size: int, device: torch.device) -> Gpu:
        with torch.cuda.device(device):
            comm, _ = join(PrefixStore(f"gpu/{name}", self._store), rank, size, self._timeout, f"cuda:{device.index}")
            self._made[peer] = gpu = Gpu(comm, device)
        return gpu
