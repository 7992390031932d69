"""Two ranks in PyTorch that have both a peer's backend and oxccl's, and a barrier that belongs to neither."""

import os
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from peers import cores
from torch.multiprocessing.spawn import spawn

import oxccl


class Seat:
    def __init__(self, rank: int, board: torch.Tensor) -> None:
        self.rank = rank
        self.arrivals, self.values = board.numpy()

    def join(self, folder: str, peer: str, is_bound: bool) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """Returns the peer's group and ours."""
        if is_bound:
            os.sched_setaffinity(0, cores()[self.rank])
        torch.set_num_threads(1)
        oxccl.register_backend()
        dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=self.rank, world_size=2)
        return dist.new_group(backend=peer), dist.new_group(backend="oxccl")

    def meet(self) -> None:
        self.arrivals[self.rank] += 1
        while self.arrivals[1 - self.rank] < self.arrivals[self.rank]:
            os.sched_yield()

    def gather(self, value: float) -> list[float]:
        self.values[self.rank] = value
        self.meet()
        both = [float(it) for it in self.values]
        self.meet()
        return both

    def report(self, size: int, samples: Mapping[str, list[float]]) -> None:
        if self.rank == 0:
            print(f"bytes={size}", *(f"{name}={statistics.median(it):.4f}" for name, it in samples.items()), flush=True)


def in_turn(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each one's time in each round, after one that is not counted. The order rotates."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(contenders[name]())
    return {name: times[1:] for name, times in samples.items()}


def start(body: Callable[..., None], *arguments: object) -> None:
    """Runs `body(rank, board, *arguments)` in two processes."""
    spawn(body, (torch.zeros(2, 2, dtype=torch.float64).share_memory_(), *arguments), 2)
