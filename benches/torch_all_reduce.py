"""Times torch.distributed.all_reduce of two ranks, in Gloo and in oxccl in turn. `run` starts it.

python torch_all_reduce.py FOLDER SIZES ROUNDS memory|tcp bound|unbound
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from figures import numbers
from torch_ranks import Seat, in_turn, start

# A batch hides the clock and the barrier's skew. Gloo's calls are too slow for as many as the C harness makes.
BATCH_CALLS, BATCH_BYTES = 16, 256 << 10
ROUND_BATCHES, ROUND_BYTES = 5, 8 << 20
# Prime, so that a chunk that lands in the wrong place shows.
PERIOD = 4099
PROBE_BYTES = 4 << 20

Call = Callable[[torch.Tensor], object]


class Idle(dist.ProcessGroup):
    def __init__(self, store: object, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]

    def allreduce(self, tensors: object, opts: object) -> None:  # type: ignore[override]
        pass


class Rank:
    def __init__(self, seat: Seat, largest: int) -> None:
        self.seat, self.phase = seat, 0
        # Never zero, and with sums that are exact.
        inputs = torch.randint(1, 256, (2, PERIOD), generator=torch.Generator().manual_seed(0)) / 16
        periods = largest // 4 // PERIOD + 2
        self.input, self.sum = inputs[seat.rank].repeat(periods), inputs.sum(0).repeat(periods)
        self.pool = torch.ones(largest // 4)

    def time_batch(self, name: str, call: Call, size: int) -> float:
        """Microseconds a call on the slower rank."""
        count, calls = size // 4, min(max(BATCH_BYTES // size, 1), BATCH_CALLS)
        # Each call takes the next phase, so that an earlier result cannot pass for its own.
        self.phase += calls
        slots = [(self.pool[nth * count :][:count], (self.phase + nth) % PERIOD) for nth in range(calls)]
        for slot, phase in slots:
            slot.copy_(self.input[phase:][:count])
        self.seat.meet()
        self.seat.meet()
        began = time.perf_counter()
        for slot, _ in slots:
            call(slot)
        seconds = max(self.seat.gather(time.perf_counter() - began))
        expected = self.input if name == "floor" else self.sum
        if not all(torch.equal(slot, expected[phase:][:count]) for slot, phase in slots):
            sys.exit(f"{name}: wrong result on rank {self.seat.rank} at {size} bytes")
        return seconds * 1e6 / calls

    def time_round(self, name: str, call: Call, size: int) -> float:
        batches = min(max(ROUND_BYTES // size, 1), ROUND_BATCHES)
        return statistics.median(self.time_batch(name, call, size) for _ in range(batches))

    def check_route(self, name: str, call: Call) -> None:
        before = loopback_bytes()
        self.time_batch(name, call, PROBE_BYTES)
        if loopback_bytes() - before < 2 * PROBE_BYTES:
            sys.exit(f"{name}: the data did not go over loopback")


def loopback_bytes() -> int:
    return int(Path("/proc/net/dev").read_text().split(" lo:")[1].split()[0])


def yardsticks(ours: dist.ProcessGroup) -> dict[str, Call]:
    """PyTorch with a backend that does nothing, and the extension module without PyTorch."""
    dist.Backend.register_backend("idle", Idle, devices=["cpu"])
    idle, submit = dist.new_group(backend="idle"), ours._host.comm.submit  # type: ignore[attr-defined]
    return {
        "floor": partial(dist.all_reduce, group=idle),
        "bare": lambda it: submit("all_reduce", it.data_ptr(), it.data_ptr(), it.numel(), "f32", "sum", 0),
    }


def main(rank: int, board: torch.Tensor, folder: str, sizes: str, rounds: str, route: str, binding: str) -> None:
    if route == "tcp":
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    seat = Seat(rank, board)
    gloo, ours = seat.join(folder, "gloo", binding == "bound")
    calls: dict[str, Call] = {
        "gloo": partial(dist.all_reduce, group=gloo),
        "oxccl": partial(dist.all_reduce, group=ours),
    }
    me = Rank(seat, max(*numbers(sizes), PROBE_BYTES))
    for name, call in calls.items() if route == "tcp" else ():
        me.check_route(name, call)
    calls |= yardsticks(ours) if route == "memory" else {}
    for size in numbers(sizes):
        contenders = {name: partial(me.time_round, name, call, size) for name, call in calls.items()}
        seat.report(size, in_turn(contenders, int(rounds)))
    dist.destroy_process_group()


if __name__ == "__main__":
    start(main, *sys.argv[1:])
