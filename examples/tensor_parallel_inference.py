"""Generates text with a small Llama model that is split over CPU ranks, on Gloo and on oxccl, and compares the speeds.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_inference.py

Each rank holds a share of every layer's attention heads and feed-forward units, and of the vocabulary. A token costs
two all-reduces a layer and one all-gather. The backends take turns in the same processes, and must give equal tokens.
"""

import argparse
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, logging


def share(count: int) -> range:
    """This rank's part of `count` things, which the ranks need not divide."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return range(count * rank // size, count * (rank + 1) // size)


def rows(weight: Tensor, units: range, width: int = 1) -> Tensor:
    return weight[units.start * width : units.stop * width]


class Layer:
    """This rank's share of one layer. Its two halves each give a partial sum."""

    def __init__(self, weights: dict[str, Tensor], heads: int, groups: int, epsilon: float) -> None:
        query, key, value, out = (weights[f"self_attn.{name}_proj.weight"] for name in "qkvo")
        gate, up, down = (weights[f"mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        self.width, self.epsilon = len(query) // heads, epsilon
        own, units = share(heads), share(len(gate))
        # Heads share keys and values in groups, and a group that two ranks have heads of is on both.
        group_of = [head // (heads // groups) for head in own]
        needed = range(group_of[0], group_of[-1] + 1)
        self.group_of, self.counts = torch.tensor(group_of) - needed.start, [len(own), len(needed), len(needed)]
        self.into = torch.cat([rows(query, own, self.width), *(rows(it, needed, self.width) for it in (key, value))])
        self.out = rows(out.T, own, self.width).T.contiguous()
        self.up, self.down = torch.cat([rows(gate, units), rows(up, units)]), rows(down.T, units).T.contiguous()
        self.norms = weights["input_layernorm.weight"], weights["post_attention_layernorm.weight"]
        self.keys = self.values = torch.empty(0)

    def attend(self, states: Tensor, start: int, turn: tuple[Tensor, Tensor]) -> Tensor:
        """From position 0 it takes a whole prompt, and later one token."""
        mixed = linear(rms_norm(states, states.shape[1:], self.norms[0], self.epsilon), self.into)
        queries, keys, values = mixed.unflatten(1, (-1, self.width)).transpose(0, 1).split(self.counts)
        queries, keys = (it * turn[0] + it.roll(self.width // 2, -1) * turn[1] for it in (queries, keys))
        keys, values = keys[self.group_of], values[self.group_of]
        if start > 0:
            keys, values = torch.cat([self.keys, keys], 1), torch.cat([self.values, values], 1)
        self.keys, self.values = keys, values
        seen = scaled_dot_product_attention(queries[None], keys[None], values[None], is_causal=start == 0)[0]
        return linear(seen.transpose(0, 1).flatten(1), self.out)

    def feed_forward(self, states: Tensor) -> Tensor:
        gate, up = linear(rms_norm(states, states.shape[1:], self.norms[1], self.epsilon), self.up).chunk(2, 1)
        return linear(silu(gate) * up, self.down)


class Model:
    def __init__(self, whole: PreTrainedModel) -> None:
        config, body = whole.config, whole.model
        heads, groups, self.epsilon = config.num_attention_heads, config.num_key_value_heads, config.rms_norm_eps
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
            sys.exit("--model must be a Llama model with no biases")
        if heads < dist.get_world_size():
            sys.exit(f"the model has {heads} heads, which is too few for {dist.get_world_size()} ranks")
        self.layers = [Layer(layer.state_dict(), heads, groups, self.epsilon) for layer in body.layers]
        self.embeddings, self.norm, self.rotary = body.embed_tokens, body.norm, body.rotary_emb
        self.words = share(config.vocab_size)
        self.head = rows(whole.lm_head.weight, self.words).clone()

    def next_token(self, tokens: list[int], start: int, group: dist.ProcessGroup) -> int:
        states = self.embeddings(torch.tensor(tokens))
        cos, sin = (it[0] for it in self.rotary(states, torch.arange(start, start + len(tokens))[None]))
        sin[:, : sin.shape[1] // 2].neg_()
        for layer in self.layers:
            dist.all_reduce(part := layer.attend(states, start, (cos, sin)), group=group)
            states += part
            dist.all_reduce(part := layer.feed_forward(states), group=group)
            states += part
        score, word = linear(self.norm(states[-1]), self.head).max(0)
        bests = [torch.empty(2) for _ in range(group.size())]
        dist.all_gather(bests, torch.stack([score, word + self.words.start]), group)
        return int(max(bests, key=lambda best: best[0].item())[1])

    def generate(self, prompt: list[int], count: int, group: dist.ProcessGroup) -> tuple[list[int], float]:
        """The likeliest tokens, and how many a second came after the first."""
        tokens = [self.next_token(prompt, 0, group)]
        start = time.perf_counter()
        while len(tokens) < count:
            tokens.append(self.next_token(tokens[-1:], len(prompt) + len(tokens) - 1, group))
        return tokens, (count - 1) / (time.perf_counter() - start)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="default: 48")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--check", action="store_true", help="also compare with the whole model in `transformers`")
    args = parser.parse_args()
    if args.tokens < 2 or args.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    return args


@torch.inference_mode()
def main() -> None:
    args = parse_arguments()
    dist.init_process_group("oxccl")
    groups = {name: dist.new_group(backend=name) for name in ("gloo", "oxccl")}
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    whole = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    model, texts = Model(whole), set()
    if args.check:
        whole.generation_config.eos_token_id = None
        expected = whole.generate(torch.tensor([prompt]), max_new_tokens=args.tokens, do_sample=False)
        texts.add(tuple(expected[0, len(prompt) :].tolist()))
    del whole

    rates: dict[str, list[float]] = {name: [] for name in groups}
    for group in groups.values():
        model.generate(prompt, 2, group)
    for _ in range(args.rounds):
        for name, group in groups.items():
            tokens, rate = model.generate(prompt, args.tokens, group)
            texts.add(tuple(tokens))
            rates[name].append(rate)

    if len(texts) > 1:
        sys.exit("the tokens differ:\n" + "\n".join(repr(tokenizer.decode(list(text))) for text in texts))
    if dist.get_rank() == 0:
        gloo, oxccl = (statistics.median(rates[name]) for name in groups)
        print(f"{tokenizer.decode(tokens)}\n\nAll runs gave these {len(tokens)} tokens, on {group.size()} ranks.")
        print(f"Tokens a second: {gloo:.1f} on Gloo, {oxccl:.1f} on oxccl ({oxccl / gloo:.2f}x)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
