"""The mixture of experts on CPU tensors. The Rust tests check its bits."""

import pytest
import torch
import torch.distributed as dist

import moe_checks
import oxccl
from moe_checks import HIDDEN, INTER, MOST_TOKENS, TOPK, Problem
from ranks import on_every_rank
from test_communicator import local, on_all


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on_every_rank
def test_the_layer_and_its_gradients_match_autograd(world, dtype):
    moe_checks.the_layer_and_its_gradients_match_autograd("cpu", dtype)


def test_ranks_may_be_distant_or_have_no_experts(worlds):
    worlds["distant"].run(with_two_experts)


def with_two_experts(world):
    moe_checks.the_layer_and_its_gradients_match_autograd("cpu", torch.bfloat16, experts=2)


@on_every_rank
def test_a_group_may_have_another_backend(world):
    moe_checks.the_layer_and_its_gradients_match_autograd("cpu", torch.bfloat16, group=dist.new_group(backend="gloo"))


@on_every_rank
def test_dispatch_and_combine(world):
    moe_checks.dispatch_delivers_in_order_and_carries_gradients("cpu")
    moe_checks.fp8_rows_come_with_their_scales("cpu")
    moe_checks.the_halves_are_apart_and_carry_gradients("cpu")


def test_the_layer_replaces_a_mixtral_blocks_experts(worlds):
    worlds[2].run(in_a_mixtral_block)


def in_a_mixtral_block(world):
    moe_checks.the_layer_replaces_a_mixtral_blocks_experts("cpu")


def test_a_communicator_serves_and_its_end_is_noticed():
    def run(comm):
        buffer = oxccl.moe.Buffer(comm, num_max_tokens_per_rank=1, hidden=8, num_experts=2, num_topk=1)
        # It is not dense.
        x, ids = torch.full((1, 16), comm.rank + 1.0).bfloat16()[:, ::2], torch.tensor([[1 - comm.rank]])
        assert buffer.dispatch(x, ids)[0].tolist() == [[2 - comm.rank] * 8]
        comm.close()
        with pytest.raises(oxccl.InvalidUsageError, match="has been destroyed"):
            buffer.dispatch(x, ids)

    on_all(local(2), run)


def test_an_exception_within_the_layer_reaches_the_peers():
    def out_of_memory(*_):
        raise MemoryError

    def run(comm):
        buffer = oxccl.moe.Buffer(comm, num_max_tokens_per_rank=1, hidden=8, num_experts=2, num_topk=1)
        layer, ones = oxccl.moe.Layer(buffer, 8), torch.ones(1, 16, 8).bfloat16()
        if comm.rank == 1:
            layer.experts.grouped = out_of_memory
        with pytest.raises(MemoryError) if comm.rank else pytest.raises(oxccl.RemoteError, match="rank 1 raised Mem"):
            layer(ones[:, 0], torch.tensor([[1]]), torch.ones(1, 1), ones, ones[:, :8])

    on_all(local(2), run)


def test_bad_arguments_are_named(worlds):
    worlds[1].run(with_bad_arguments)


def with_bad_arguments(world):
    it, other = Problem("cpu"), Problem("cpu")
    layer, buffer = oxccl.moe.Layer(it.buffer, INTER), it.buffer
    good = {"x": it.x, "topk_idx": it.ids, "topk_weights": it.weights, "gate_up": it.gate_up, "down": it.down}
    doubled = {name: good[name].repeat(2, 1) for name in ("x", "topk_idx", "topk_weights")}
    for call in (layer, it.alone):
        for changes, text in [
            ({"x": it.x.float()}, "x has type torch.float32"),
            ({"x": it.x[:, 1:]}, rf"x has the shape \[12, 143\], but needs \[any, {HIDDEN}\]"),
            ({"x": it.x.to("meta")}, "x is on meta"),
            ({"x": [1.0]}, "x is list"),
            ({"topk_idx": it.ids + 1}, "expert.* 5"),
            ({"topk_idx": it.ids.float()}, "topk_idx has type"),
            ({"topk_idx": it.ids[1:]}, "topk_idx has the shape"),
            ({"topk_weights": it.weights[:, 1:]}, "topk_weights has the shape"),
            ({"gate_up": it.gate_up.mT}, "gate_up has the shape"),
            ({"down": it.down[1:]}, "down has the shape"),
            (doubled, f"{2 * MOST_TOKENS} tokens.* more than"),
        ]:
            with pytest.raises(oxccl.InvalidArgumentError, match=text):
                call(**good | changes)

    rows, _, handle = buffer.dispatch(it.x, it.ids)
    sizes = {"num_max_tokens_per_rank": 1, "hidden": 8, "num_experts": 2, "num_topk": TOPK, "device": "cpu"}
    for call, text in [
        (lambda: buffer.dispatch(it.x), "either topk_idx or handle"),
        (lambda: buffer.dispatch(it.x[1:], handle=handle), "x has the shape"),
        (lambda: buffer.dispatch(it.x.clone().requires_grad_(), it.ids, use_fp8=True), "no gradient"),
        (lambda: buffer.combine(rows[1:], handle), "x has the shape"),
        (lambda: other.buffer.combine(rows, handle), "not from a dispatch of this buffer"),
        (lambda: it.alone.grouped(rows, handle.offsets.long() + (1 << 32), it.gate_up, it.down), "must ascend within"),
        (lambda: oxccl.moe.Buffer(**sizes, dtype=torch.float32), "dtype is torch.float32"),
        (lambda: oxccl.moe.Buffer(**sizes | {"hidden": -8}), "hidden is -8"),
        (lambda: oxccl.moe.Layer(buffer, 0), "inter is 0"),
    ]:
        with pytest.raises(oxccl.InvalidArgumentError, match=text):
            call()
    with pytest.raises(AttributeError, match="cannot be changed"):
        it.alone.num_experts = 2
    assert torch.equal(layer(**good), it.alone(**good))
