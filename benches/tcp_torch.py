"""Times an all-reduce of two ranks through PyTorch, in Gloo and in oxccl in turn. tcp.py starts it.

python tcp_torch.py SIZES ROUNDS bound|unbound
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from figures import numbers
from host import cores
from torch.multiprocessing.spawn import spawn

# A batch hides the clock and the barrier's skew. Gloo's calls are too slow for as many as the C harness makes.
BATCH_CALLS, BATCH_BYTES = 16, 256 << 10
ROUND_BATCHES, ROUND_BYTES = 5, 8 << 20
# Prime, so that a chunk that lands in the wrong place shows.
PERIOD = 4099
PROBE_BYTES = 4 << 20


class Rank:
    def __init__(self, rank: int, board: torch.Tensor, largest: int) -> None:
        self.rank, self.phase = rank, 0
        # Each rank's arrivals and value, in shared memory that belongs to neither library.
        self.arrivals, self.values = board.numpy()
        # Never zero, and with sums that are exact.
        inputs = torch.randint(1, 256, (2, PERIOD), generator=torch.Generator().manual_seed(0)) / 16
        periods = largest // 4 // PERIOD + 2
        self.input, self.sum = inputs[rank].repeat(periods), inputs.sum(0).repeat(periods)
        self.pool = torch.ones(largest // 4)

    def meet(self) -> None:
        self.arrivals[self.rank] += 1
        while self.arrivals[1 - self.rank] < self.arrivals[self.rank]:
            os.sched_yield()

    def largest(self, value: float) -> float:
        self.values[self.rank] = value
        self.meet()
        value = float(self.values.max())
        self.meet()
        return value

    def time_batch(self, group: dist.ProcessGroup, size: int) -> float:
        """Microseconds a call on the slower rank."""
        count, calls = size // 4, min(max(BATCH_BYTES // size, 1), BATCH_CALLS)
        # Each call takes the next phase, so that an earlier result cannot pass for its own.
        self.phase += calls
        slots = [(self.pool[call * count :][:count], (self.phase + call) % PERIOD) for call in range(calls)]
        for slot, phase in slots:
            slot.copy_(self.input[phase:][:count])
        self.meet()
        self.meet()
        start = time.perf_counter()
        for slot, _ in slots:
            dist.all_reduce(slot, group=group)
        seconds = self.largest(time.perf_counter() - start)
        if not all(torch.equal(slot, self.sum[phase:][:count]) for slot, phase in slots):
            sys.exit(f"{dist.get_backend(group)}: wrong result on rank {self.rank} at {size} bytes")
        return seconds * 1e6 / calls

    def time_round(self, group: dist.ProcessGroup, size: int) -> float:
        batches = min(max(ROUND_BYTES // size, 1), ROUND_BATCHES)
        return statistics.median(self.time_batch(group, size) for _ in range(batches))


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split(" lo:")[1].split()[0])


def run(rank: int, board: torch.Tensor, store: str, sizes: list[int], rounds: int, is_bound: bool) -> None:
    os.sched_setaffinity(0, cores()[rank] if is_bound else cores()[0] | cores()[1])
    os.environ["NCCL_HOSTID"] = f"host-{rank}"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    groups = [(name, dist.new_group(backend=name)) for name in ("gloo", "oxccl")]
    me = Rank(rank, board, max(*sizes, PROBE_BYTES))
    for name, group in groups:
        before = loopback_bytes()
        me.time_batch(group, PROBE_BYTES)
        if loopback_bytes() - before < 2 * PROBE_BYTES:
            sys.exit(f"{name}: the data did not go over loopback")
    for size in sizes:
        times: dict[str, list[float]] = {name: [] for name, _ in groups}
        for _, group in groups:
            me.time_batch(group, size)
        for _ in range(rounds):
            groups.reverse()
            for name, group in groups:
                times[name].append(me.time_round(group, size))
        if rank == 0:
            medians = (f"{name}_us={statistics.median(samples):.4f}" for name, samples in times.items())
            print(f"bytes={size}", *medians, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        board = torch.zeros(2, 2, dtype=torch.float64).share_memory_()
        spawn(run, (board, f"{folder}/store", numbers(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "bound"), 2)
