"""The whole expert-parallel layer."""

from typing import cast

from torch import Tensor

from oxccl.moe._buffer import Buffer
from oxccl.moe._exchange import Fp8
from oxccl.moe._experts import Experts
from oxccl.moe._tensors import Arguments, needs_gradient


class Layer:
    """Dispatch, the experts, and combine. It holds no weights, so the layers of a model can share it.

    Its output has the bits that `Experts` gives with all the experts on one device, unless with `use_fp8` the tokens
    travel as fp8. If no gradient is needed, a call never waits for the GPU and can be captured.
    """

    def __init__(self, buffer: Buffer, inter: int, *, use_fp8: bool = False) -> None:
        self.buffer, self.use_fp8, count = buffer, use_fp8, len(buffer.local_experts)
        self.experts = Experts(
            count, buffer.hidden, inter, max_rows=buffer.max_rows, dtype=buffer.dtype, device=buffer.device
        )
        self.experts._wait = buffer._exchange.wait

    def __call__(self, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """As `Experts`, with ids among the experts of all ranks, and the weights of ``buffer.local_experts``."""
        # All is checked first: once it has dispatched, the other ranks wait for this one.
        buffer, check = self.buffer, Arguments("layer", self.buffer.device)
        x, weights = check.take("x", x, buffer.dtype, None, buffer.hidden), self.experts._weights(check, gate_up, down)
        topk_weights = check.floats("topk_weights", topk_weights, len(x), buffer.num_topk)
        # Autograd would keep the rows to spare too.
        is_padded = x.is_cuda and not needs_gradient(x, topk_weights, *weights)
        fp8: Fp8 = "widened" if self.use_fp8 else "no"
        rows, _, handle = buffer._dispatch(x, topk_idx, None, None, fp8, is_padded=is_padded)
        with buffer._exchange.awaited():
            results = self.experts.grouped(cast(Tensor, rows), handle.offsets, *weights)
        return buffer.combine(results, handle, topk_weights)
