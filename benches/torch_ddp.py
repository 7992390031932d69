"""Times the communication that a DistributedDataParallel step fails to hide, on a peer and on oxccl. `run` starts it.

python torch_ddp.py FOLDER cpu|cuda STEPS

Three copies of a transformer take each step in turn: on the peer, on oxccl, and with a hook that sends nothing. A
backend's exposed time is its step's less the third's, on the slower rank.
"""

import copy
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import Seat, in_turn, start

VOCABULARY = 8192
# The width, the layers, and a rank's passages and their length. The GPU's model has GPT-2's layers.
SHAPES = {"cpu": (512, 4, (1, 32)), "cuda": (768, 12, (8, 256))}
# DDP settles its buckets in the second step.
WARM_UP = 2


def transformer(width: int, layers: int) -> nn.Module:
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True) for _ in range(layers))
    return nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY))


class Trainer:
    def __init__(self, seat: Seat, model: nn.Module, group: dist.ProcessGroup, batches: torch.Tensor) -> None:
        self.seat, self.batches = seat, iter(batches)
        self.ddp = DistributedDataParallel(copy.deepcopy(model), process_group=group, gradient_as_bucket_view=True)
        self.optimizer = torch.optim.SGD(self.ddp.parameters(), lr=0.01)

    def step(self) -> float:
        """Microseconds on the slower rank."""
        tokens = next(self.batches)
        self.optimizer.zero_grad(set_to_none=False)
        settle(tokens)
        self.seat.meet()
        began = time.perf_counter()
        nn.functional.cross_entropy(self.ddp(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten()).backward()
        self.optimizer.step()
        settle(tokens)
        return max(self.seat.gather(time.perf_counter() - began)) * 1e6

    def weights(self) -> torch.Tensor:
        return nn.utils.parameters_to_vector(self.ddp.parameters()).detach()


def settle(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize()


def main(rank: int, board: torch.Tensor, folder: str, device: str, steps: str) -> None:
    seat, (width, layers, shape) = Seat(rank, board), SHAPES[device]
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    peer, ours = seat.join(folder, "gloo" if device == "cpu" else "nccl", is_bound=False)
    model = transformer(width, layers).to(device)
    torch.manual_seed(rank)
    batches = torch.randint(VOCABULARY, (WARM_UP + int(steps), *shape)).to(device)
    groups = {"peer": peer, "oxccl": ours, "step": ours}
    trainers = {name: Trainer(seat, model, group, batches) for name, group in groups.items()}
    trainers["step"].ddp.register_comm_hook(None, noop_hook)

    samples = in_turn({name: trainer.step for name, trainer in trainers.items()}, WARM_UP - 1 + int(steps))
    alone = samples.pop("step")[WARM_UP - 1 :]
    exposed = {name: [a - b for a, b in zip(it[WARM_UP - 1 :], alone, strict=True)] for name, it in samples.items()}

    # The ranks had different data, so only communication can have kept their weights together.
    theirs, got, apart = (trainer.weights() for trainer in trainers.values())
    if len(set(seat.gather(got.double().sum().item()))) != 1 or not (got - theirs).norm() < (got - apart).norm() / 10:
        sys.exit(f"rank {rank}: oxccl's weights differ between the ranks, or from the peer's")
    seat.report(got.nbytes, {**exposed, "step": alone})
    dist.destroy_process_group()


if __name__ == "__main__":
    start(main, *sys.argv[1:])
