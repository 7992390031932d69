"""Dispatch plus combine from PyTorch's indexing and an all-to-all, timed as `oxccl bench moe` times oxccl's.

Ranks gather each other's ids, from which each works out its own indices. A token travels either once for each slot,
or once to each rank that needs it, which takes more indexing. Results travel for each slot.
"""

import ctypes
import json
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path
from threading import Barrier
from typing import Protocol

import torch
import torch.distributed as dist
from gpu import NCCL_SETTINGS
from moe_experts import SUMS, Shape, check, draw_routing, inverse
from rmsnorm import Ranks, address, on_each
from torch import Tensor
from torch.multiprocessing.spawn import spawn

BATCH, ROUNDS = 8, 9
NCCL_UINT8 = 1
WAYS = [f"{travel}+{add}" for travel, add in product(["slots", "once"], SUMS)]


class Wire(Protocol):
    def all_gather(self, output: Tensor, own: Tensor) -> None: ...

    def all_to_all(self, output: Tensor, rows: Tensor, received: list[int], sent: list[int]) -> None: ...


@dataclass
class Counts:
    """From each rank to each. The host needs them for the all-to-all."""

    slots: list[list[int]]
    tokens: list[list[int]]

    @classmethod
    def of(cls, all_ids: Tensor, experts: int) -> "Counts":
        goes = torch.nn.functional.one_hot(all_ids // (experts // len(all_ids)), len(all_ids))
        return cls(goes.sum((1, 2)).tolist(), goes.amax(2).sum(1).tolist())


@dataclass
class Rank:
    rank: int
    size: int
    experts: int
    wire: Wire

    def exchange(self, way: str, tokens: Tensor, ids: Tensor, weights: Tensor, counts: Counts | None) -> Tensor:
        """Known `counts` spare it a wait for the GPU, which no real exchange of this kind could do without."""
        (travel, add), topk = way.split("+"), ids.shape[1]
        all_ids = ids.new_empty(self.size, *ids.shape)
        self.wire.all_gather(all_ids, ids)
        counts = counts or Counts.of(all_ids, self.experts)
        owners = all_ids // (self.experts // self.size)
        sent, received = self.ends(counts.slots)
        is_mine, leaving = owners == self.rank, owners[self.rank].flatten().argsort(stable=True)
        arriving = is_mine.flatten().nonzero_static(size=sum(received))[:, 0]
        by_expert = all_ids.flatten()[arriving].argsort(stable=True)

        if travel == "slots":
            rows = self.move(tokens.index_select(0, leaving // topk), received, sent).index_select(0, by_expert)
        else:
            sent_once, received_once = self.ends(counts.tokens)
            needs = is_mine.new_zeros(self.size, len(tokens)).scatter_(0, owners[self.rank].T, True)
            once = tokens.index_select(0, needs.nonzero_static(size=sum(sent_once))[:, 1])
            places = is_mine.any(2).flatten().cumsum(0) - 1
            rows = self.move(once, received_once, sent_once).index_select(0, places[arriving[by_expert] // topk])
        # Here the experts would work on the rows.
        results = self.move(rows.index_select(0, inverse(by_expert)), sent, received)
        return SUMS[add](results, inverse(leaving), weights)

    def ends(self, counts: list[list[int]]) -> tuple[list[int], list[int]]:
        return counts[self.rank], [row[self.rank] for row in counts]

    def move(self, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
        output = rows.new_empty(sum(received), rows.shape[1])
        self.wire.all_to_all(output, rows, received, sent)
        return output


def check_output(output: Tensor, tokens: Tensor, weights: Tensor) -> None:
    check(output, tokens.float() * weights.float().sum(1, keepdim=True))


class Gloo:
    def all_gather(self, output: Tensor, own: Tensor) -> None:
        dist.all_gather_into_tensor(output.flatten(0, 1), own)

    def all_to_all(self, output: Tensor, rows: Tensor, received: list[int], sent: list[int]) -> None:
        dist.all_to_all_single(output, rows, received, sent)


def gloo_rank(rank: int, size: int, shape: Shape, count: int, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
    me, tokens = Rank(rank, size, shape.experts, Gloo()), torch.randn(count, shape.hidden).bfloat16()
    times = torch.empty(ROUNDS, len(WAYS))
    for nth, (column, way) in product(range(ROUNDS), enumerate(WAYS)):
        routings = [draw_routing(shape, count, "cpu") for _ in range(BATCH)]
        dist.barrier()
        start = time.perf_counter()
        for ids, weights in routings:
            output = me.exchange(way, tokens, ids, weights, None)
        times[nth, column] = (time.perf_counter() - start) * 1e6 / BATCH
        check_output(output, tokens, weights)
    dist.all_reduce(medians := times.median(0).values / size)
    if rank == 0:
        (folder / "times").write_text(json.dumps(medians.tolist()))
    dist.destroy_process_group()


def with_gloo(size: int, shape: Shape, count: int) -> dict[str, float]:
    """The median microseconds of each way, by the ranks' mean."""
    # Otherwise each large tensor is mapped afresh, and pays for its pages.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 32))
    with tempfile.TemporaryDirectory() as folder:
        spawn(gloo_rank, (size, shape, count, Path(folder)), size)
        return dict(zip(WAYS, json.loads(Path(folder, "times").read_text()), strict=True))


@dataclass
class Nccl:
    """The calls that PyTorch's backend makes. That cannot serve ranks that share a GPU."""

    ranks: Ranks
    rank: int

    def all_gather(self, output: Tensor, own: Tensor) -> None:
        nbytes, ends = ctypes.c_size_t(own.nbytes), self.ranks.ends(self.rank)
        self.ranks.call("ncclAllGather", address(own), address(output), nbytes, NCCL_UINT8, *ends)

    def all_to_all(self, output: Tensor, rows: Tensor, received: list[int], sent: list[int]) -> None:
        self.ranks.call("ncclGroupStart")
        for name, tensor, counts in [("ncclSend", rows, sent), ("ncclRecv", output, received)]:
            for peer, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
                part = tensor[end - count : end]
                nbytes = ctypes.c_size_t(part.nbytes)
                self.ranks.call(name, address(part), nbytes, NCCL_UINT8, peer, *self.ranks.ends(self.rank))
        self.ranks.call("ncclGroupEnd")


@dataclass
class Copies:
    """Moves as many bytes within the rank, and waits for nobody, which no all-to-all beats. Its results are wrong."""

    all_ids: Tensor

    def all_gather(self, output: Tensor, own: Tensor) -> None:
        output.copy_(self.all_ids)

    def all_to_all(self, output: Tensor, rows: Tensor, received: list[int], sent: list[int]) -> None:
        count = min(len(output), len(rows))
        output[:count] = rows[:count]


def replay(graphs: Sequence[torch.cuda.CUDAGraph], streams: list[torch.cuda.Stream]) -> float:
    """The ranks' mean milliseconds."""
    events, together = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in streams], Barrier(len(graphs))

    def launch(rank: int) -> None:
        together.wait()
        # Python starts the threads far apart, so the GPU holds each until all have been queued.
        streams[rank].wait_event(go)
        events[rank][0].record()
        graphs[rank].replay()
        events[rank][1].record()

    torch.cuda._sleep(20_000_000)
    go = torch.cuda.current_stream().record_event()
    on_each(streams, launch)
    torch.cuda.synchronize()
    return float(statistics.mean(start.elapsed_time(end) for start, end in events))


def with_nccl(library: Path, size: int, shape: Shape, count: int) -> tuple[dict[str, float], float]:
    """As `with_gloo`, with threads that share a GPU and replay graphs, so that Python's time does not count.

    NCCL gives such ranks' messages few blocks, so it also returns the best way's time with `Copies` in NCCL's place.
    """
    streams = [torch.cuda.Stream() for _ in range(size)]
    # The kernels of all ranks must be resident at once.
    os.environ.update(NCCL_SETTINGS, NCCL_GRAPH_REGISTER="0", NCCL_MAX_CTAS=str(blocks := min(128 // size, 64)))
    os.environ.update(NCCL_MIN_CTAS=str(blocks), NCCL_MIN_P2P_NCHANNELS=str(blocks))
    ranks = Ranks(library, streams)
    wires = [Nccl(ranks, rank) for rank in range(size)]
    tokens = torch.randn(size, count, shape.hidden, device="cuda", dtype=torch.bfloat16)
    ids, weights = (it.view(BATCH, size, count, -1) for it in draw_routing(shape, BATCH * size * count, "cuda"))
    counts = [Counts.of(all_ids, shape.experts) for all_ids in ids]
    # It connects its ranks in their first calls, which a capture would keep from ending.
    parts, gathered = [count * shape.topk] * size, ids.new_empty(size, *ids.shape[1:])
    first = tokens.new_zeros(2, size, sum(parts), shape.hidden)
    torch.cuda.synchronize()
    on_each(streams, lambda rank: wires[rank].all_gather(gathered[rank], ids[0, rank]))
    on_each(streams, lambda rank: wires[rank].all_to_all(first[0, rank], first[1, rank], parts, parts))
    torch.cuda.synchronize()

    def batch(way: str, rank: int, has_wire: bool) -> Tensor:
        for nth in range(BATCH):
            me = Rank(rank, size, shape.experts, wires[rank] if has_wire else Copies(ids[nth]))
            output = me.exchange(way, tokens[rank], ids[nth, rank], weights[nth, rank], counts[nth])
        return output

    def measure(way: str, has_wire: bool) -> float:
        graphs, outputs = [torch.cuda.CUDAGraph() for _ in streams], []
        for rank, graph in enumerate(graphs):
            # This loads PyTorch's kernels, which cannot be captured.
            with torch.cuda.stream(streams[rank]):
                batch(way, rank, has_wire=False)
            with torch.cuda.graph(graph, stream=streams[rank], capture_error_mode="relaxed"):
                outputs.append(batch(way, rank, has_wire))
        median = statistics.median(replay(graphs, streams) for _ in range(ROUNDS)) * 1000 / BATCH
        for rank in range(size if has_wire else 0):
            check_output(outputs[rank], tokens[rank], weights[-1, rank])
        return median

    return {way: measure(way, True) for way in WAYS}, min(measure(way, False) for way in WAYS)
