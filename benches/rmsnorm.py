#!/usr/bin/env python3
"""Compares oxccl's all-reduce with RMSNorm with NCCL's all-reduce followed by PyTorch's norm, on one GPU."""

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Barrier

import torch
from figures import BUILD, RELEASE_LIBRARY, numbers, write_json
from gpu import NCCL_SETTINGS, unpack
from torch import Tensor

EPSILON = 1e-6
NCCL_BFLOAT16, NCCL_SUM = 9, 0
# A graph has as many calls as fit, each on tensors of its own.
GRAPH_BYTES, MOST_CALLS = 64 << 20, 100
REPLAYS = 9

# Takes a rank, its activations, its residual and the weight, and returns the normalised tokens.
Way = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


class Ranks:
    """The ranks of one communicator, each with a thread and a stream."""

    def __init__(self, path: Path, streams: list[torch.cuda.Stream]) -> None:
        self.library = ctypes.CDLL(str(path.resolve()))
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        self.streams, self.comms = streams, [ctypes.c_void_p() for _ in streams]
        size, name = len(streams), UniqueId()
        self.call("ncclGetUniqueId", ctypes.byref(name))
        on_each(streams, lambda rank: self.call("ncclCommInitRank", ctypes.byref(self.comms[rank]), size, name, rank))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}: {self.library.ncclGetLastError(None)!r}")

    def ends(self, rank: int) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
        return self.comms[rank], ctypes.c_void_p(self.streams[rank].cuda_stream)

    def all_reduce(self, rank: int, data: Tensor) -> Tensor:
        at, count = address(data), ctypes.c_size_t(data.numel())
        self.call("ncclAllReduce", at, at, count, NCCL_BFLOAT16, NCCL_SUM, *self.ends(rank))
        return data

    def unfused(self, norm: Way, rank: int, data: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        return norm(rank, self.all_reduce(rank, data), residual, weight)

    def fused(self, rank: int, data: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        buffers = [*map(address, [data, data, residual, residual, weight]), None]
        shape = [*map(ctypes.c_size_t, data.shape), ctypes.c_float(EPSILON), NCCL_BFLOAT16, NCCL_BFLOAT16]
        self.call("oxcclAllReduceRmsNorm", *buffers, *shape, *self.ends(rank))
        return data


def address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def on_each(streams: list[torch.cuda.Stream], work: Callable[[int], object]) -> None:
    def on_own(rank: int) -> None:
        with torch.cuda.stream(streams[rank]):
            streams[rank].synchronize()
            work(rank)

    with ThreadPoolExecutor(len(streams)) as threads:
        list(threads.map(on_own, range(len(streams))))


def add_and_norm(data: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(residual.add_(data), weight.shape, weight, EPSILON)


def measure(way: Way, streams: list[torch.cuda.Stream], shape: tuple[int, int], *, sums: bool = True) -> float:
    """The median microseconds of a call, by the ranks' mean. Every replay's results are checked."""
    size, calls = len(streams), max(1, min(MOST_CALLS, GRAPH_BYTES // (4 * shape[0] * shape[1])))
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    inputs, old, weight = draw(size, calls, *shape), draw(calls, *shape), draw(shape[1])
    data, residuals = torch.empty_like(inputs), torch.empty_like(inputs)
    totals = old.float() + (inputs.float().sum(0, keepdim=True) if sums else inputs.float())
    expected = torch.nn.functional.rms_norm(totals, weight.shape, weight.float(), EPSILON).expand(data.shape)
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in streams], []
    # Detached, they are no views to the compiler.
    slots = [[(d.detach(), r.detach()) for d, r in zip(*own, strict=True)] for own in zip(data, residuals, strict=True)]
    torch.cuda.synchronize()
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=streams[rank], capture_error_mode="relaxed"):
            outputs.append([way(rank, *slot, weight) for slot in slots[rank]])

    events, together = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in streams], Barrier(size)

    def replay(rank: int) -> None:
        together.wait()
        # Python starts the threads far apart, so the GPU holds each until both have been queued.
        streams[rank].wait_event(go)
        events[rank][0].record()
        graphs[rank].replay()
        events[rank][1].record()

    times = []
    for _ in range(1 + REPLAYS):
        data.copy_(inputs)
        residuals.copy_(old.expand_as(residuals))
        torch.cuda._sleep(4_000_000)
        go = torch.cuda.current_stream().record_event()
        on_each(streams, replay)
        torch.cuda.synchronize()
        times.append(statistics.mean(start.elapsed_time(end) for start, end in events) * 1000 / calls)
        error = (torch.stack([torch.stack(own) for own in outputs]) - expected).norm() / expected.norm()
        if not error < 0.01:
            raise RuntimeError(f"wrong results at {shape}: the error is {error}")
    return float(statistics.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, help="NCCL's library, which may be packed as .xz (default: none)")
    parser.add_argument("--library", type=Path, default=RELEASE_LIBRARY, help="default: target/release/libnccl.so")
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    parser.add_argument("--hidden", type=numbers, default=[4096, 8192], help="default: 4096,8192")
    parser.add_argument("--tokens", type=numbers, default=[1 << i for i in range(13)], help="default: 1,2,4,...,4096")
    parser.add_argument("--json", type=Path, default=BUILD / "rmsnorm.json")
    arguments = parser.parse_args()
    BUILD.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = NCCL_SETTINGS["CUDA_DEVICE_MAX_CONNECTIONS"]
    streams = [torch.cuda.Stream() for _ in range(arguments.ranks)]

    compiled = torch.compile(add_and_norm, dynamic=False)
    torch._dynamo.config.recompile_limit = 64
    norms: dict[str, Way] = {"eager": lambda _, *it: add_and_norm(*it), "compiled": lambda _, *it: compiled(*it)}
    ours = Ranks(arguments.library, streams)
    ways: dict[str, Way] = {"fused": ours.fused, "oxccl+compiled": partial(ours.unfused, norms["compiled"])}
    if arguments.nccl:
        # The kernels of all ranks must be resident at once.
        os.environ.update(NCCL_SETTINGS, NCCL_MAX_CTAS=str(min(128 // arguments.ranks, 64)), NCCL_GRAPH_REGISTER="0")
        nccl = Ranks(unpack(arguments.nccl), streams)
        # It connects its ranks in the first call of each algorithm, which a capture would keep from ending.
        for count in (8, 1 << 18, 1 << 26):
            zeros = torch.zeros(arguments.ranks, count, device="cuda", dtype=torch.bfloat16)
            torch.cuda.synchronize()
            on_each(streams, lambda rank, zeros=zeros: nccl.all_reduce(rank, zeros[rank]))  # type: ignore[misc]
            torch.cuda.synchronize()
        ways |= {f"nccl+{name}": partial(nccl.unfused, norm) for name, norm in norms.items()}

    print("Microseconds a call. The last two columns are PyTorch's norm alone.")
    print(*(f"{name:>14}" for name in ["hidden", "tokens", *ways, *norms]))
    rows = []
    for hidden in arguments.hidden:
        for tokens in arguments.tokens:
            # Compiling and loading kernels cannot be captured. One compilation serves all but a lone token.
            sample = [torch.ones(it, device="cuda", dtype=torch.bfloat16) for it in [(tokens, hidden)] * 2 + [hidden]]
            for tensor in sample[: 2 * (tokens > 1)]:
                torch._dynamo.mark_dynamic(tensor, 0)
            for norm in norms.values():
                norm(0, *sample)
            row = {name: measure(way, streams, (tokens, hidden)) for name, way in ways.items()}
            row |= {name: measure(norm, streams, (tokens, hidden), sums=False) for name, norm in norms.items()}
            print(f"{hidden:14} {tokens:14}", *(f"{time:14.2f}" for time in row.values()), flush=True)
            rows.append({"hidden": hidden, "tokens": tokens, **row})
    for name in list(ways)[1:]:
        ratios = [row[name] / row["fused"] for row in rows]
        print(f"{name} over fused: geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    write_json(arguments.json, {"ranks": arguments.ranks, "microseconds": rows})


if __name__ == "__main__":
    main()
