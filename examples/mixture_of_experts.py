"""Trains a router and its experts, which are spread over the ranks, to imitate a random linear map.

    torchrun --standalone --nproc-per-node 2 examples/mixture_of_experts.py

It runs on GPUs if there are any, which ranks may share, and else on the CPU.
"""

import os

import torch
import torch.distributed as dist

import oxccl

TOKENS, HIDDEN, INTER, EXPERTS, TOPK, STEPS = 128, 64, 128, 8, 2, 100


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.set_default_device("cuda")
    dist.init_process_group("oxccl")
    buffer = oxccl.moe.Buffer(num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, num_experts=EXPERTS, num_topk=TOPK)
    layer, own = oxccl.moe.Layer(buffer, INTER), len(buffer.local_experts)

    def draw(*shape: int) -> torch.Tensor:
        return torch.empty(shape).normal_(std=shape[-1] ** -0.5).requires_grad_()

    # All ranks have the same task and router, and each has its own experts and tokens.
    torch.manual_seed(0)
    task, router = draw(HIDDEN, HIDDEN).detach(), draw(EXPERTS, HIDDEN)
    torch.manual_seed(1 + dist.get_rank())
    gate_up, down = draw(own, 2 * INTER, HIDDEN), draw(own, HIDDEN, INTER)
    optimizer = torch.optim.Adam([router, gate_up, down], lr=0.01)

    for step in range(STEPS + 1):
        x = torch.randn(TOKENS, HIDDEN)
        scores, ids = (x @ router.T).topk(TOPK)
        output = layer(x.bfloat16(), ids, scores.softmax(1), gate_up.bfloat16(), down.bfloat16())
        loss = (output - x @ task).square().mean()
        optimizer.zero_grad()
        loss.backward()
        # The experts' gradients already hold the tokens of all ranks.
        dist.all_reduce(router.grad)
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
