"""The experts from PyTorch's grouped matrix product, timed as `oxccl bench moe` times oxccl's."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, grouped_mm, silu

# Reading this much pushes the weights out of the caches, and leaves nothing to write back.
SWEEP_BYTES = {"cuda": 512 << 20, "cpu": 128 << 20}
ROUNDS = {"cuda": 21, "cpu": 3}

# Takes rows, the row of each slot, and the route weights.
Sum = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    hidden: int
    inter: int
    experts: int
    topk: int


def draw_routing(shape: Shape, tokens: int, device: str) -> tuple[Tensor, Tensor]:
    """The route weights have the tokens' type, which spares PyTorch a conversion."""
    scores, ids = torch.rand(tokens, shape.experts, device=device).topk(shape.topk)
    return ids, (scores / scores.sum(1, keepdim=True)).bfloat16()


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def sum_by_bag(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(places.view_as(weights), rows, per_sample_weights=weights, mode="sum")


def sum_by_product(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(weights[:, None], rows.index_select(0, places).view(*weights.shape, -1))[:, 0]


# Neither widens the rows in memory. Which is faster depends on the device and the size.
SUMS: dict[str, Sum] = {"bag": sum_by_bag, "bmm": sum_by_product}


def check(output: Tensor, expected: Tensor) -> None:
    if not (error := (output.float() - expected).norm() / expected.norm()) < 0.015:
        raise RuntimeError(f"PyTorch's result is wrong: the error is {error}")


class Layer:
    def __init__(self, shape: Shape, device: str) -> None:
        hidden, inter, experts, _ = self.shape = shape
        empty = partial(torch.empty, device=device, dtype=torch.bfloat16)
        self.gate_up = empty(experts, 2 * inter, hidden).normal_(std=hidden**-0.5)
        self.down = empty(experts, hidden, inter).normal_(std=inter**-0.5)
        self.experts = torch.arange(experts, device=device)

    def sort(self, tokens: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rows by expert, where each expert's end, and their slots."""
        in_order, slots = ids.flatten().sort()
        ends = torch.searchsorted(in_order, self.experts, right=True, out_int32=True)
        return tokens.index_select(0, slots // self.shape.topk), ends, slots

    def products(self, rows: Tensor, ends: Tensor) -> Tensor:
        gate, up = grouped_mm(rows, self.gate_up.mT, offs=ends).chunk(2, 1)
        return grouped_mm(silu(gate) * up, self.down.mT, offs=ends)

    def forward(self, add: Sum, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows, ends, slots = self.sort(tokens, ids)
        return add(self.products(rows, ends), inverse(slots), weights)

    def in_f32(self, token: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        gate, up = (self.gate_up[ids].float() @ token.float()).chunk(2, 1)
        return weights.float() @ (self.down[ids].float() @ (silu(gate) * up)[..., None])[..., 0]


def stopwatch(call: Callable[[], Tensor], sweep: Tensor) -> Callable[[], tuple[float, Tensor]]:
    """Times `call` after a sweep, in microseconds. On a GPU it is replayed, so that Python's time does not count."""

    def on_cpu() -> tuple[float, Tensor]:
        sweep.sum()
        start, output = time.perf_counter(), call()
        return (time.perf_counter() - start) * 1e6, output

    def on_gpu() -> tuple[float, Tensor]:
        sweep.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000, output

    call()
    if not sweep.is_cuda:
        return on_cpu
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        output = call()
    return on_gpu


def read_bandwidth(device: str) -> float:
    """Gigabytes a second, at best. A GPU reads a little faster than it copies."""
    sweep = torch.ones(SWEEP_BYTES[device] // 4, device=device)
    data = sweep.repeat(16 if sweep.is_cuda else 4)
    timed = stopwatch(data.sum, sweep)
    return data.nbytes / min(timed()[0] for _ in range(5)) / 1000


def with_grouped_mm(shape: Shape, counts: list[int], device: str) -> Iterator[dict[str, float]]:
    """For each count of tokens, the medians of the whole layer, with the better sum, and of its products alone."""
    layer, sweep = Layer(shape, device), torch.ones(SWEEP_BYTES[device] // 4, device=device)
    for count in counts:
        tokens = torch.randn(count, shape.hidden, device=device, dtype=torch.bfloat16)
        ids, weights = draw_routing(shape, count, device)
        rows, ends, _ = layer.sort(tokens, ids)
        ways = {name: partial(layer.forward, add, tokens, ids, weights) for name, add in SUMS.items()}
        ways["products"] = partial(layer.products, rows, ends)
        medians = {}
        for name, way in ways.items():
            timed, times = stopwatch(way, sweep), []
            for _ in range(ROUNDS[device]):
                ids.copy_(draw_routing(shape, count, device)[0])
                ends.copy_(layer.sort(tokens, ids)[1])
                microseconds, output = timed()
                times.append(microseconds)
            if name in SUMS:
                check(output[-1], layer.in_f32(tokens[-1], ids[-1], weights[-1]))
            medians[name] = statistics.median(times)
        yield {"products_us": medians.pop("products"), "pytorch_us": min(medians.values())}
