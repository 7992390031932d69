#!/usr/bin/env python3
"""Times an all-reduce of two ranks on one host through torch.distributed, beside Gloo's and the library's own.

The floor is PyTorch's time with a backend that does nothing, and bare is the extension's with no PyTorch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from figures import BUILD, ROOT, numbers, size_name, write_json
from host import cores
from torch.multiprocessing.spawn import spawn

# Each call of a batch doubles the values, which stay exact.
BATCH_CALLS, BATCH_BYTES = 64, 16 << 20
# Gloo's calls take a thousand times as long.
GLOO_CALLS = 8
# Prime, so that a chunk that lands in the wrong place shows.
PERIOD = 4099
MOST_ADDED_US = 10

Times = dict[str, float]


class Idle(dist.ProcessGroup):
    def __init__(self, store: object, rank: int, size: int, timeout: object) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]

    def allreduce(self, tensors: object, opts: object) -> None:  # type: ignore[override]
        pass


class Rank:
    def __init__(self, rank: int, largest: int) -> None:
        inputs = torch.randint(1, 256, (2, PERIOD), generator=torch.Generator().manual_seed(0)) / 16
        periods = largest // 4 // PERIOD + 1
        self.input, self.sum = inputs[rank].repeat(periods), inputs.sum(0).repeat(periods)
        self.gloo = dist.new_group(backend="gloo")
        dist.Backend.register_backend("idle", Idle, devices=["cpu"])
        self.idle = dist.new_group(backend="idle")

    def contenders(self, tensor: torch.Tensor) -> dict[str, Callable[[], object]]:
        submit, address = dist.group.WORLD._host.comm.submit, tensor.data_ptr()  # type: ignore[union-attr]
        return {
            "gloo": partial(dist.all_reduce, tensor, group=self.gloo),
            "oxccl": partial(dist.all_reduce, tensor),
            "floor": partial(dist.all_reduce, tensor, group=self.idle),
            "bare": partial(submit, "all_reduce", address, address, len(tensor), "f32", "sum", 0),
        }

    def time_batch(self, name: str, call: Callable[[], object], tensor: torch.Tensor) -> float:
        """Microseconds a call on the slower rank."""
        calls = min(max(BATCH_BYTES // tensor.nbytes, 2), GLOO_CALLS if name == "gloo" else BATCH_CALLS)
        tensor.copy_(self.input[: len(tensor)])
        # It also lines the ranks up.
        call()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        if name != "floor" and not torch.equal(tensor.mul_(0.5**calls), self.sum[: len(tensor)]):
            sys.exit(f"{name}: wrong result on rank {dist.get_rank()} at {tensor.nbytes} bytes")
        return seconds.item() * 1e6 / calls

    def time_size(self, size: int, rounds: int) -> Times:
        tensor = torch.empty(size // 4)
        order = list(self.contenders(tensor).items())
        samples: dict[str, list[float]] = {name: [] for name, _ in order}
        for _ in range(rounds):
            order.reverse()
            for name, call in order:
                samples[name].append(self.time_batch(name, call, tensor))
        return {name: statistics.median(times) for name, times in samples.items()}


def run(rank: int, folder: Path, sizes: list[int], rounds: int, is_bound: bool) -> None:
    os.sched_setaffinity(0, cores()[rank] if is_bound else cores()[0] | cores()[1])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("oxccl", (folder / "store").as_uri(), rank=rank, world_size=2)
    me = Rank(rank, max(sizes))
    times = [me.time_size(size, rounds) for size in sizes]
    if rank == 0:
        (folder / "times").write_text(json.dumps(times))
    dist.destroy_process_group()


def through_pytorch(sizes: list[int], rounds: int, is_bound: bool) -> list[Times]:
    with tempfile.TemporaryDirectory() as folder:
        spawn(run, (Path(folder), sizes, rounds, is_bound), 2)
        times: list[Times] = json.loads(Path(folder, "times").read_text())
        return times


def in_rust(command: Path, size: int) -> float:
    arguments = f"bench all_reduce -n 2 --device cpu --processes --json -b {size} -e {size}".split()
    runs = (json.loads(subprocess.check_output([command, *arguments])) for _ in range(3))
    return float(statistics.median(run["results"][0]["in_place"]["time_us"] for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [8, 64, *(256 << 2 * i for i in range(10)), 128 << 20]
    parser.add_argument("--sizes", type=numbers, default=sizes, help="default: 8,64,256,1K,...,64M,128M")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    parser.add_argument("--oxccl", type=Path, default=ROOT / "target" / "release" / "oxccl", help="the command")
    parser.add_argument("--json", type=Path, default=BUILD / "torch_host.json")
    args = parser.parse_args()
    if len(cores()) < 2 or not args.oxccl.exists():
        parser.error(f"it needs two cores, and {args.oxccl}, which `cargo build --release` makes")
    if args.rounds < 1 or any(size < 4 or size % 4 for size in args.sizes):
        parser.error("--rounds must be at least 1, and --sizes multiples of 4")

    bound, unbound = (through_pytorch(args.sizes, args.rounds, is_bound) for is_bound in (True, False))
    titles = "Gloo", "oxccl", "speedup", "floor", "bare", "Rust", "added"
    print(f"{'bytes':>6}", *(f"{title:>10}" for title in titles), "  (microseconds)")
    rows, misses = {}, []
    for size, one, other in zip(args.sizes, bound, unbound, strict=True):
        gloo, ours, floor, bare = (min(one[name], other[name]) for name in ("gloo", "oxccl", "floor", "bare"))
        rust = in_rust(args.oxccl, size)
        rows[size] = {"bound": one, "unbound": other, "rust": rust}
        figures = gloo, ours, gloo / ours, floor, bare, rust, ours - rust
        print(f"{size_name(size):>6}", *(f"{figure:10.1f}" for figure in figures))
        if gloo / ours < (10 if size <= 1 << 20 else 3):
            misses.append(f"the speedup at {size_name(size)}")
        if ours - rust >= MOST_ADDED_US:
            misses.append(f"the added time at {size_name(size)}")
    write_json(args.json, {"torch": torch.__version__, "microseconds": rows})
    print(f"missed: {', '.join(misses)}" if misses else "all targets are met")


if __name__ == "__main__":
    main()
