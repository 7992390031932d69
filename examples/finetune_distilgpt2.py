"""Fine-tunes distilgpt2 with DistributedDataParallel on the CPU, and times the communication.

    torchrun --standalone --nproc-per-node 2 examples/finetune_distilgpt2.py --backend oxccl

Both backends communicate on background threads during the backward pass, so timing DDP's own calls would compare
nothing. After two steps of warm-up, the run therefore has two halves, the same on both backends:

1. Plain DDP, where a backend may overlap as it can. This gives the time of a whole step.
2. Each bucket of gradients gets a barrier and then a blocking all-reduce. The barrier's time is waiting for the slower
   rank. The all-reduce's is moving data: all ranks start it together, and no computation competes for the cores.
"""

import argparse
import hashlib
import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

MODEL = "distilbert/distilgpt2"
# DDP settles its buckets in the second step.
WARM_UP = 2


@dataclass
class Stopwatch:
    """The seconds that one step has spent in communication."""

    waiting: float = 0.0
    moving: float = 0.0


def timed_all_reduce(watch: Stopwatch, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    gradients = bucket.buffer().div_(dist.get_world_size())
    arrived = time.perf_counter()
    dist.barrier()
    started = time.perf_counter()
    dist.all_reduce(gradients)
    watch.moving += time.perf_counter() - started
    watch.waiting += started - arrived
    future: Future[Tensor] = Future()
    future.set_result(gradients)
    return future


def draw_batches(args: argparse.Namespace) -> Tensor:
    """This rank's passages, by step, batch and position, with two more batches to evaluate on."""
    text = args.text.read_text(encoding="utf-8", errors="replace") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        sys.exit(f"the text has {len(tokens)} tokens, but --length is {args.length}")
    passages = tokens.unfold(0, args.length, 1)
    return passages[torch.randint(len(passages), (args.steps + 2, args.batch))]


def mean_over_ranks(value: float) -> float:
    total = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


@torch.no_grad()
def evaluate(model: torch.nn.Module, tokens: Tensor) -> float:
    return mean_over_ranks(model.eval()(input_ids=tokens, labels=tokens, use_cache=False).loss.item())


def train(model: torch.nn.Module, batches: Tensor) -> dict[str, float]:
    """Returns seconds a step: each rank's median, averaged over the ranks."""
    ddp = DistributedDataParallel(model.train(), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=5e-5, fused=True)
    first_timed = (WARM_UP + len(batches)) // 2
    watch = Stopwatch()
    seconds: dict[str, list[float]] = {"step": [], "moving": [], "waiting": []}
    for step, tokens in enumerate(batches):
        if step == first_timed:
            ddp.register_comm_hook(watch, timed_all_reduce)
        watch.waiting = watch.moving = 0.0
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = ddp(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        if step >= first_timed:
            seconds["moving"].append(watch.moving)
            seconds["waiting"].append(watch.waiting)
        elif step >= WARM_UP:
            seconds["step"].append(time.perf_counter() - start)
        say(f"step {step + 1:3}  loss {mean_over_ranks(loss.item()):.4f}")
    return {name: mean_over_ranks(statistics.median(values)) for name, values in seconds.items()}


def common_sha256(model: torch.nn.Module) -> str:
    """The hash of the weights, which must be the same on all ranks."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().contiguous().numpy().data)
    hashes = [""] * dist.get_world_size()
    dist.all_gather_object(hashes, digest.hexdigest())
    if len(set(hashes)) != 1:
        sys.exit(f"the ranks' weights differ: {hashes}")
    return hashes[0]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=["oxccl", "gloo"], default="oxccl")
    parser.add_argument("--text", type=Path, help="the text to learn (default: Python's reference manual)")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch", type=int, default=1, help="passages a rank and step")
    parser.add_argument("--length", type=int, default=64, help="tokens a passage")
    parser.add_argument("--json", type=Path, help="also write the hash and the times to this file")
    args = parser.parse_args()
    if args.steps < WARM_UP + 2 or args.batch < 1 or not 2 <= args.length <= 1024:
        parser.error(f"--steps must be at least {WARM_UP + 2}, --batch at least 1, and --length from 2 to 1024")
    if args.text and not args.text.is_file():
        parser.error(f"--text: {args.text} is not a file")
    return args


def main() -> None:
    args = parse_arguments()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    dist.init_process_group(args.backend)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # Passages and dropout differ between ranks, and not between runs.
    torch.manual_seed(dist.get_rank())
    batches = draw_batches(args)
    sample = batches[args.steps :].flatten(0, 1)

    before = evaluate(model, sample)
    seconds = train(model, batches[: args.steps])
    say(f"loss on a fixed sample of the text: {before:.4f} -> {evaluate(model, sample):.4f}")
    sha256 = common_sha256(model)
    mebibytes = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    say(f"weights: sha256 {sha256} on all {dist.get_world_size()} ranks")
    say(
        f"{args.backend}: {seconds['moving'] * 1e3:.1f} ms a step moving {mebibytes:.0f} MiB of gradients, "
        f"{seconds['waiting'] * 1e3:.1f} ms waiting for the slower rank; a plain DDP step takes {seconds['step']:.2f} s"
    )
    if args.json and dist.get_rank() == 0:
        args.json.write_text(json.dumps({"sha256": sha256, "seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
