"""Trains a model of GPT-2's size from random weights, on the bytes of a text, with DistributedDataParallel over NCCL.

    torchrun --standalone --nproc-per-node 2 examples/train_gpt2_nccl.py

It downloads nothing, and fails unless the loss fell and all ranks, fed different data, end with identical weights.
"""

import argparse
import hashlib
import os
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel, logging

# The loss is judged by its mean over this many steps at each end of the run.
WINDOW = 3


def draw_batches(args: argparse.Namespace) -> Tensor:
    """This rank's passages, by step, batch and position."""
    text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    if len(text) <= args.length:
        sys.exit(f"the text has {len(text)} bytes, but --length is {args.length}")
    passages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, args.length, 1)
    return passages[torch.randint(len(passages), (args.steps, args.batch))].long()


def train(model: torch.nn.Module, batches: Tensor) -> tuple[list[float], list[float]]:
    """Returns each step's loss, averaged over the ranks, and its seconds."""
    device = batches.device
    ddp = DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=3e-4, fused=True)
    losses, seconds = [], []
    for step, tokens in enumerate(batches, 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype=torch.bfloat16):
            loss = ddp(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(ddp.parameters(), 1.0)
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        # `item` waits for the GPU, so the time covers the whole step.
        losses.append(total.item() / dist.get_world_size())
        seconds.append(time.perf_counter() - start)
        say(f"step {step:3}  loss {losses[-1]:7.4f}  {seconds[-1] * 1e3:8.1f} ms")
    return losses, seconds


def sha256_by_rank(tensors: Iterable[Tensor]) -> list[str]:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    hashes = [""] * dist.get_world_size()
    dist.all_gather_object(hashes, digest.hexdigest())
    return hashes


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="nccl", help="any other than nccl trains on the CPU")
    parser.add_argument("--text", type=Path, help="the text to learn (default: Python's reference manual)")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8, help="passages a rank and step")
    parser.add_argument("--length", type=int, default=512, help="bytes a passage")
    args = parser.parse_args()
    if args.steps < 2 * WINDOW or args.batch < 1 or not 2 <= args.length <= 1024:
        parser.error(f"--steps must be at least {2 * WINDOW}, --batch at least 1, and --length from 2 to 1024")
    if args.text and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    if args.backend == "nccl" and not torch.cuda.is_available():
        parser.error("the backend nccl needs a GPU, and PyTorch finds none; try --backend gloo")
    return args


def main() -> None:
    args = parse_arguments()
    logging.set_verbosity_error()
    device = torch.device("cpu")
    if args.backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(args.backend)

    # The first weights differ by rank as well, until DDP broadcasts those of rank 0.
    torch.manual_seed(dist.get_rank())
    batches = draw_batches(args).to(device)
    model = GPT2LMHeadModel(GPT2Config(n_layer=args.layers, use_cache=False)).to(device).train()
    say(f"{model.num_parameters() / 1e6:.0f}M parameters, {dist.get_world_size()} ranks, {args.backend} on {device}")
    losses, seconds = train(model, batches)

    data, weights = sha256_by_rank([batches]), sha256_by_rank(model.parameters())
    first, last = statistics.fmean(losses[:WINDOW]), statistics.fmean(losses[-WINDOW:])
    say(f"loss {first:.4f} -> {last:.4f}, median step {statistics.median(seconds) * 1e3:.1f} ms")
    if len(set(data)) != len(data):
        sys.exit("some ranks had the same data, so equal weights would prove nothing")
    if len(set(weights)) != 1:
        sys.exit(f"the ranks' weights differ: {weights}")
    # Written so that a NaN fails.
    if not last < first:
        sys.exit("the loss did not fall")
    say(f"weights: sha256 {weights[0]} on all {len(weights)} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
