"""`oxccl.moe` against plain PyTorch in float64, on any device. `test_moe.py` and `on_gpu.py` run it on each rank."""

from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

import oxccl
from scenarios import raises

HIDDEN, INTER, TOPK, MOST_TOKENS = 144, 40, 3, 12


class Problem:
    """What every rank draws alike. Rank 1 has no tokens, expert 0 gets none, and some slots are dropped."""

    def __init__(self, device, dtype=torch.bfloat16, experts=5, group=None):
        torch.manual_seed(0)
        self.counts = [0 if rank == 1 else MOST_TOKENS - rank for rank in range(dist.get_world_size())]
        first, total = sum(self.counts[: dist.get_rank()]), sum(self.counts)
        self.mine = slice(first, first + self.counts[dist.get_rank()])
        self.ids = torch.randint(0, experts, (total, TOPK)).to(device)
        self.ids[self.ids == 0] = -1
        self.x, self.gradient = torch.randn(2, total, HIDDEN).to(device, dtype)
        self.weights = torch.rand(total, TOPK).to(device)
        self.gate_up = (torch.randn(experts, 2 * INTER, HIDDEN) / HIDDEN**0.5).to(device, dtype)
        self.down = (torch.randn(experts, HIDDEN, INTER) / INTER**0.5).to(device, dtype)
        sizes = {"num_max_tokens_per_rank": MOST_TOKENS, "hidden": HIDDEN, "num_experts": experts, "num_topk": TOPK}
        self.buffer = oxccl.moe.Buffer(group, **sizes, dtype=dtype, device=device)
        self.local = slice(self.buffer.local_experts.start, self.buffer.local_experts.stop)
        self.alone = oxccl.moe.Experts(experts, HIDDEN, INTER, max_rows=total * TOPK, dtype=dtype, device=device)

    def inputs(self):
        return [self.x, self.weights, self.gate_up, self.down]

    def own(self, x, weights, gate_up, down):
        return [x[self.mine], weights[self.mine], gate_up[self.local], down[self.local]]

    def arriving(self):
        """The slots that come to this rank, in their order."""
        ids, slots = self.ids.flatten().sort(stable=True)
        return slots[(self.local.start <= ids) & (ids < self.local.stop)]


def plain_layer(x, ids, weights, gate_up, down):
    gate, up = torch.einsum("tkih,th->tki", gate_up[ids], x).chunk(2, -1)
    return torch.einsum("tk,tkhi,tki->th", weights * (ids >= 0), down[ids], silu(gate) * up)


def through_fp8(x):
    def rounded(group):
        largest, most = group.abs().amax(1, keepdim=True), torch.tensor([448.0])
        return (group * (most / largest)).to(torch.float8_e4m3fn).float() * (largest / most)

    return torch.cat([rounded(group) for group in x.cpu().float().split(128, 1)], 1).to(x)


def differentiate(layer, ids, inputs, gradient):
    """The output, and the gradient of each input."""
    x, *rest = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = layer(x, ids, *rest)
    return output.detach(), torch.autograd.grad(output, leaves, gradient.to(output.dtype))


def assert_close(actual, expected, most=1e-2):
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected.double()).norm(), expected.double().norm()
    assert error <= most * size, f"the relative error is {error / size}"


def the_layer_and_its_gradients_match_autograd(device, dtype, experts=5, group=None):
    it, most = Problem(device, dtype, experts, group), 1e-2 if dtype is torch.bfloat16 else 2e-3
    right, gradients = differentiate(plain_layer, it.ids, [each.double() for each in it.inputs()], it.gradient)
    whole, of_whole = differentiate(it.alone, it.ids, it.inputs(), it.gradient)
    layer, (x, *rest) = oxccl.moe.Layer(it.buffer, INTER), it.own(*it.inputs())
    part, of_part = differentiate(layer, it.ids[it.mine], [x, *rest], it.gradient[it.mine])
    for pair in zip([whole, *of_whole, *of_part], [right, *gradients, *it.own(*gradients)], strict=True):
        assert_close(*pair, most)
    assert torch.equal(part, whole[it.mine])
    with torch.autocast(device, torch.bfloat16):
        assert all(
            map(torch.equal, of_part, differentiate(layer, it.ids[it.mine], [x, *rest], it.gradient[it.mine])[1])
        )
    recomputed = partial(checkpoint, layer, use_reentrant=False)
    assert all(
        map(torch.equal, of_part, differentiate(recomputed, it.ids[it.mine], [x, *rest], it.gradient[it.mine])[1])
    )
    assert torch.equal(layer(x, it.ids[it.mine].int(), *rest), part)

    rounded, of_rounded = differentiate(layer, it.ids[it.mine], [through_fp8(x), *rest], it.gradient[it.mine])
    layer.use_fp8 = True
    rough, of_rough = differentiate(layer, it.ids[it.mine], [x, *rest], it.gradient[it.mine])
    for pair in zip([rough, *of_rough], [rounded, *of_rounded], strict=True):
        assert_close(*pair, 2e-3)


def dispatch_delivers_in_order_and_carries_gradients(device):
    it = Problem(device)
    x, weights = (tensor[it.mine].clone().requires_grad_() for tensor in (it.x, it.weights))
    rows, row_weights, handle = it.buffer.dispatch(x, it.ids[it.mine], weights)
    assert torch.equal(rows, it.x[it.arriving() // TOPK])
    assert torch.equal(row_weights, it.weights.flatten()[it.arriving()])
    assert handle.num_recv_tokens_per_expert_list == [int((it.ids == each).sum()) for each in it.buffer.local_experts]

    # A later dispatch leaves the handle good. The weights may be applied beside the experts, too.
    it.buffer.dispatch(x[:1], torch.zeros_like(it.ids[it.mine][:1]))
    again, _, _ = it.buffer.dispatch(it.gradient[it.mine], handle=handle)
    assert torch.equal(again, it.gradient[it.arriving() // TOPK])
    output = it.buffer.combine((rows * row_weights[:, None]).to(rows.dtype), handle)
    expected = (x * (weights * (it.ids[it.mine] >= 0)).sum(1, keepdim=True)).to(x.dtype)
    gradients = (torch.autograd.grad(each, [x, weights], it.gradient[it.mine]) for each in (output, expected))
    for pair in [(output, expected), *zip(*gradients, strict=True)]:
        assert_close(*pair)


def fp8_rows_come_with_their_scales(device):
    it = Problem(device)
    (codes, scales), _, handle = it.buffer.dispatch(it.x[it.mine], it.ids[it.mine], use_fp8=True)
    assert_close(codes.float() * scales.repeat_interleave(128, 1)[:, :HIDDEN], it.x[it.arriving() // TOPK], 0.04)
    given = it.x.to(torch.float8_e4m3fn), it.weights[:, :2]
    (codes, scales), _, _ = it.buffer.dispatch((given[0][it.mine], given[1][it.mine]), handle=handle)
    assert torch.equal(codes.float(), given[0].float()[it.arriving() // TOPK])
    assert torch.equal(scales, given[1][it.arriving() // TOPK])


def the_halves_are_apart_and_carry_gradients(device):
    it = Problem(device)
    layer = oxccl.moe.Layer(it.buffer, INTER)

    def in_halves(x, ids, weights, *experts):
        rows, handle, hook = it.buffer.low_latency_dispatch(x, ids, return_recv_hook=True)
        with raises(oxccl.InvalidArgumentError, "has not been received"):
            it.buffer.dispatch(x, ids)
        with raises(oxccl.InvalidArgumentError, "before the hook"):
            _ = handle.num_recv_tokens_per_expert_list
        hook()
        assert len(rows) == it.buffer.max_rows
        results = layer.experts.grouped(rows, handle.offsets, *experts)
        output, second = it.buffer.low_latency_combine(results, handle, weights, return_recv_hook=True)
        with raises(oxccl.InvalidArgumentError, "called before"):
            hook()
        second()
        return output

    arguments = it.ids[it.mine], it.own(*it.inputs()), it.gradient[it.mine]
    ways = partial(checkpoint, in_halves, use_reentrant=False), layer
    (output, gradients), (expected, others) = (differentiate(way, *arguments) for way in ways)
    assert torch.equal(output, expected)
    for pair in zip(gradients, others, strict=True):
        assert_close(*pair, 1e-3)


def the_layer_replaces_a_mixtral_blocks_experts(device):
    from transformers import MixtralConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    it = Problem(device)
    config = MixtralConfig(hidden_size=HIDDEN, intermediate_size=INTER, num_local_experts=5, num_experts_per_tok=TOPK)
    config._experts_implementation = "eager"
    block = MixtralSparseMoeBlock(config).to(device, torch.bfloat16).eval()
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    experts, layer = block.experts, oxccl.moe.Layer(it.buffer, INTER)
    x = it.x[None, dist.get_rank() :][:, :MOST_TOKENS].clone().requires_grad_()

    def run():
        output = block(x)
        return output, *torch.autograd.grad(output, [x, block.gate.weight], it.gradient[None, : x.shape[1]])

    expected = run()
    experts.forward = lambda *routed: layer(*routed, experts.gate_up_proj[it.local], experts.down_proj[it.local])
    # The block rounds more often than oxccl does.
    for pair, most in zip(zip(run(), expected, strict=True), [1e-2, 2e-2, 2e-2], strict=True):
        assert_close(*pair, most)
