"""One rank's experts. The forward pass is oxccl's, and the backward pass is made of PyTorch's products."""

# `Function.apply` has no types.
# mypy: disable-error-code="no-untyped-call"

# Autograd's contexts have whatever attributes they are given.
# ruff: noqa: ANN401

from collections.abc import Callable
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from oxccl import _native
from oxccl._errors import InvalidArgumentError
from oxccl.moe._tensors import (
    Arguments,
    Fixed,
    Gradients,
    addresses,
    backward_pass,
    one_device,
    sizes,
    stream_of,
    type_name,
)


class Experts(Fixed):
    """Computes ``down(silu(gate(x)) * up(x))`` for each of `num_experts`, and needs no process group.

    It holds kernels and scratch memory but no weights, so the layers of a model can share it.
    `gate_up` is ``[num_experts, 2 * inter, hidden]`` with the gate's rows first, and `down` is
    ``[num_experts, hidden, inter]``. A call may have `max_rows` rows, or as many tokens times their slots.
    """

    def __init__(
        self,
        num_experts: int,
        hidden: int,
        inter: int,
        *,
        max_rows: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
    ) -> None:
        shape = sizes("experts", num_experts=num_experts, hidden=hidden, inter=inter, max_rows=max_rows)
        self.num_experts, self.hidden, self.inter, self.max_rows = shape
        self.dtype, self.device, name = dtype, one_device("experts", device), type_name("experts", dtype)
        # With fewer experts than ranks some have none, and must still take part in the backward pass.
        self._native = _native.Experts(self.device.index, name, shape) if num_experts else None
        # In a layer, a wait for the stream that ends if the exchange fails.
        self._wait: Callable[[], None] = lambda: None

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """Gives each token the weighted sum of its experts' results. An id of -1 drops its slot."""
        if self._native is None:
            raise InvalidArgumentError("experts: num_experts is 0")
        check = Arguments("experts", self.device)
        x = check.take("x", x, self.dtype, None, self.hidden)
        ids = check.ids("topk_idx", topk_idx, torch.int64, len(x), None)
        weights = check.floats("topk_weights", topk_weights, *ids.shape)
        return cast(Tensor, _Routed.apply(self, ids, x, weights, *self._weights(check, gate_up, down)))

    def grouped(self, rows: Tensor, offsets: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """Expert e takes ``rows[offsets[e]:offsets[e + 1]]``, as a dispatch delivers them. Other rows are undefined."""
        check = Arguments("experts", self.device)
        rows = check.take("rows", rows, self.dtype, None, self.hidden)
        offsets = check.ids("offsets", offsets, torch.int32, self.num_experts + 1)
        return cast(Tensor, _Grouped.apply(self, offsets, rows, *self._weights(check, gate_up, down)))

    def check(self) -> None:
        """Raises, once, for an id or an offset that a GPU has found to be out of range. So would the next call."""
        if self._native is not None:
            self._native.check()

    def _weights(self, check: Arguments, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        return (
            check.take("gate_up", gate_up, self.dtype, self.num_experts, 2 * self.inter, self.hidden),
            check.take("down", down, self.dtype, self.num_experts, self.hidden, self.inter),
        )


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: Experts, *tensors: Tensor) -> Tensor:
        ids, x, weights, gate_up, down = tensors
        buffers = addresses(gate_up, down, x, ids, weights, output := torch.empty_like(x))
        assert experts._native is not None
        experts._native.routed(buffers, ids.shape, torch.get_num_threads(), stream_of(x.device))
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    @backward_pass
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        ids, x, weights, gate_up, down = ctx.saved_tensors
        in_order, slots = ids.flatten().sort(stable=True)
        # Dropped slots come first, and belong to no expert.
        offsets = torch.searchsorted(in_order, torch.arange(len(down) + 1, device=ids.device))
        tokens, wanted = slots // ids.shape[1], ctx.needs_input_grad[4:]
        rows, factors = x[tokens], weights.flatten()[slots]
        of_rows, of_factors, *of_weights = _backward(offsets, rows, factors, gate_up, down, gradient[tokens], wanted)
        # A sum over the slots has one order, which an `index_add_` has not.
        places = slots.argsort().view_as(ids)
        return None, None, of_rows[places].sum(1), of_factors[places], *of_weights


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: Experts, *tensors: Tensor) -> Tensor:
        offsets, rows, gate_up, down = tensors
        buffers = addresses(gate_up, down, rows, offsets, output := torch.empty_like(rows))
        if experts._native is not None:
            experts._native.grouped(buffers, len(rows), torch.get_num_threads(), stream_of(rows.device))
        ctx.wait = experts._wait
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    @backward_pass
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        offsets, rows, gate_up, down = ctx.saved_tensors
        ctx.wait()
        of_rows, _, *of_weights = _backward(offsets, rows, None, gate_up, down, gradient, ctx.needs_input_grad[3:])
        return None, None, of_rows, *of_weights


def _backward(
    offsets: Tensor,
    rows: Tensor,
    factors: Tensor | None,
    gate_up: Tensor,
    down: Tensor,
    gradient: Tensor,
    wanted: tuple[bool, bool],
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of the rows, of the factors of their results, and of those weights that are `wanted`.

    It computes each expert's middle again, so the forward pass keeps nothing but its input.
    """
    of_rows, of_factors = torch.zeros_like(rows), rows.new_zeros(len(rows), dtype=torch.float32)
    of_gate_up = torch.zeros_like(gate_up) if wanted[0] else None
    of_down = torch.zeros_like(down) if wanted[1] else None
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start == end:
            continue
        x, of_result = rows[start:end], gradient[start:end]
        gate, up = (x @ gate_up[expert].T).float().chunk(2, 1)
        sigmoid = gate.sigmoid()
        middle, of_middle = gate * sigmoid * up, (of_result @ down[expert]).float()
        if factors is not None:
            of_factors[start:end] = (middle * of_middle).sum(1)
            middle, of_middle = middle * factors[start:end, None], of_middle * factors[start:end, None]
        of_gate = of_middle * up * sigmoid * (1 + gate * (1 - sigmoid))
        of_both = torch.cat([of_gate, of_middle * gate * sigmoid], 1).to(x.dtype)
        torch.mm(of_both, gate_up[expert], out=of_rows[start:end])
        if of_gate_up is not None:
            torch.mm(of_both.T, x, out=of_gate_up[expert])
        if of_down is not None:
            torch.mm(of_result.T, middle.to(x.dtype), out=of_down[expert])
    return of_rows, of_factors, of_gate_up, of_down
