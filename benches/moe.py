#!/usr/bin/env python3
"""Compares `oxccl bench moe` with PyTorch: the experts with its grouped matrix product, and dispatch plus combine with
its indexing and an all-to-all, which is Gloo's on the CPU and NCCL's on a GPU."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from figures import BUILD, ROOT, numbers, write_json
from gpu import NCCL_SETTINGS, unpack
from moe_exchange import with_gloo, with_nccl
from moe_experts import Shape, read_bandwidth, with_grouped_mm

T = TypeVar("T")
Row = dict[str, float]
GPU_SHAPES = [Shape(7168, 256, 257, 9), Shape(7168, 2048, 32, 8), Shape(2880, 2880, 128, 4)]
CPU_SHAPES = [Shape(2048, 768, 32, 4)]


def ours(command: Path, device: str, ranks: int, shape: Shape, tokens: list[int]) -> list[Row]:
    flags = {"ranks": ranks, "device": device, "tokens": ",".join(map(str, tokens)), **shape._asdict()}
    flags |= {"cudagraph": 1} if device == "cuda" else {"iters": 9}
    words = [f"--{name}={value}" for name, value in flags.items()]
    record = json.loads(subprocess.check_output([command.resolve(), "bench", "moe", "--json", *words]))
    return [{**row, "bandwidth_gbps": record["bandwidth_gbps"]} for row in record["results"]]


def apart(peer: Callable[..., T], *arguments: object) -> T:
    """In a process of its own, since NCCL reads its settings once, and oxccl must not inherit them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peer, *arguments).result()


def show(cells: list[str] | list[float]) -> None:
    print(*(f"{cell:13.2f}" if isinstance(cell, float) else f"{cell:>13}" for cell in cells), flush=True)


def compare_experts(arguments: argparse.Namespace) -> list[Row]:
    print("The experts, in microseconds. PyTorch's products are those of its layer, with no sorting and no sum.")
    rows, read_gbps = [], read_bandwidth(arguments.device)
    print(f"PyTorch reads {read_gbps:.1f} GB/s. The bound takes that or `oxccl bench`'s figure, whichever is more.")
    for shape in arguments.shape or (GPU_SHAPES if arguments.device == "cuda" else CPU_SHAPES):
        print(shape)
        show(["tokens", "oxccl", "bound", "of bound", "PyTorch", "products", "speedup"])
        own = ours(arguments.oxccl, arguments.device, 1, shape, arguments.tokens)
        for row, peer in zip(own, with_grouped_mm(shape, arguments.tokens, arguments.device), strict=True):
            factor = min(row["bandwidth_gbps"] / read_gbps, 1)
            row.update(bound_us=row["bound_us"] * factor, of_bound=row["of_bound"] * factor)
            figures = [row[name] for name in ("tokens", "experts_us", "bound_us", "of_bound")]
            show([*figures, peer["pytorch_us"], peer["products_us"], peer["pytorch_us"] / row["experts_us"]])
            rows.append({**shape._asdict(), **row, **peer})
    for title, ratios in {
        "of the bound": [row["of_bound"] for row in rows],
        "PyTorch over oxccl": [row["pytorch_us"] / row["experts_us"] for row in rows],
        "its products alone over oxccl": [row["products_us"] / row["experts_us"] for row in rows],
    }.items():
        print(f"{title}: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    return rows


def compare_exchanges(arguments: argparse.Namespace) -> list[Row]:
    # The experts take no part, so they are as small as can be.
    shape, tokens, rows = Shape(arguments.hidden, 8, 256, 8), arguments.exchange_tokens, list[Row]()
    print(f"Dispatch plus combine, in microseconds: {tokens} tokens a rank, hidden {shape.hidden}, top 8 of 256.")
    nccl = unpack(arguments.nccl) if arguments.device == "cuda" else None
    for ranks in arguments.ranks or ([2, 4, 8] if nccl else [2]):
        own = ours(arguments.oxccl, arguments.device, ranks, shape, [tokens])[0]["exchange_us"]
        ways, copies = (
            apart(with_nccl, nccl, ranks, shape, tokens) if nccl else (apart(with_gloo, ranks, shape, tokens), None)
        )
        row = {"ranks": ranks, "oxccl": own, **ways, "speedup": min(ways.values()) / own}
        row |= {} if copies is None else {"copies": copies, "over copies": copies / own}
        if not rows:
            show(list(row))
        show(list(row.values()))
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", choices=["experts", "exchange"])
    parser.add_argument("--oxccl", type=Path, default=ROOT / "target" / "release" / "oxccl", help="the command")
    parser.add_argument("--nccl", type=Path, help="NCCL's library, which may be packed as .xz, for a GPU's exchange")
    parser.add_argument(
        "--shape", type=lambda text: Shape(*numbers(text)), action="append", metavar="HIDDEN,INTER,EXPERTS,TOPK"
    )
    parser.add_argument("--tokens", type=numbers, default=[1 << i for i in range(9)], help="default: 1,2,4,...,256")
    parser.add_argument("--ranks", type=numbers, help="of the exchange (default: 2, or on a GPU 2,4,8)")
    parser.add_argument("--exchange-tokens", type=int, default=128, help="of each rank (default: 128)")
    parser.add_argument("--hidden", type=int, default=7168, help="of the exchange (default: 7168)")
    parser.add_argument("--json", type=Path, default=BUILD / "moe.json")
    arguments = parser.parse_args()
    if not arguments.oxccl.exists():
        parser.error(f"it needs {arguments.oxccl}, which `cargo build --release` makes")
    if arguments.device == "cuda" and not arguments.nccl and arguments.only != "experts":
        parser.error("on a GPU it needs --nccl, or --only experts")
    BUILD.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = NCCL_SETTINGS["CUDA_DEVICE_MAX_CONNECTIONS"]
    # As a rank of `oxccl bench` has.
    torch.set_num_threads(1)

    parts = {"experts": compare_experts, "exchange": compare_exchanges}
    results = {name: compare(arguments) for name, compare in parts.items() if arguments.only in (None, name)}
    write_json(arguments.json, {"torch": torch.__version__, "device": arguments.device, **results})


if __name__ == "__main__":
    main()
