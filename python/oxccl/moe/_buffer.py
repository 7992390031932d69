"""Dispatch and combine, with DeepEP's names."""

# `Function.apply` has no types.
# mypy: disable-error-code="no-untyped-call"

from typing import TypeAlias, cast

import torch
import torch.distributed as dist
from torch import Tensor

from oxccl import _native
from oxccl._communicator import Communicator
from oxccl._errors import InvalidArgumentError
from oxccl._torch.gpu import Gpu
from oxccl._torch.group import OxcclGroup
from oxccl.moe._exchange import SCALE_GROUP, Combine, Dispatch, Exchange, Fp8, Handle, Hook
from oxccl.moe._tensors import Arguments, Fixed, needs_gradient, one_device, sizes, type_name

# A tensor, or one of e4m3 with a float32 scale for each 128 elements.
Tokens: TypeAlias = Tensor | tuple[Tensor, Tensor]


class Buffer(Fixed):
    """Moves tokens to the ranks that hold their experts, and the results back.

    All ranks make it together, and make the same calls in the same order, with the same arguments needing gradients.
    `group` is a process group of any backend, None for the default one, or a `Communicator`, whose device it then has.
    At most `max_rows` may arrive at one rank; by default that is all slots of all ranks. On a GPU the calls are queued
    on the current stream.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | Communicator | None = None,
        *,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_experts: int,
        num_topk: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        max_rows: int | None = None,
    ) -> None:
        shape = sizes(
            "Buffer",
            hidden=hidden,
            num_experts=num_experts,
            num_topk=num_topk,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
        )
        name, rows = type_name("Buffer", dtype), None if max_rows is None else sizes("Buffer", max_rows=max_rows)[0]
        self.hidden, self.num_experts, self.num_topk, self.num_max_tokens_per_rank = shape
        if device is None:
            device = group.device if isinstance(group, Communicator) else "cuda" if torch.cuda.is_available() else "cpu"
        self.dtype, self.device = dtype, one_device("Buffer", device)
        comm, check = _communicator(group, self.device)
        native = _native.Exchange(comm, name, shape, rows)
        self.rank, self.group_size, self.max_rows = comm.rank, comm.size, native.max_rows
        self._first_experts, like = native.first_experts, torch.empty(0, dtype=dtype, device=self.device)
        self._exchange = Exchange(native, check, like, (self.rank, self.hidden, self.num_topk, len(self.local_experts)))

    @property
    def local_experts(self) -> range:
        """The experts that this rank holds. Of E experts and R ranks, rank r's first is ``r * E // R``."""
        return range(*self._first_experts[self.rank : self.rank + 2])

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        handle: Handle | None = None,
        use_fp8: bool = False,
    ) -> tuple[Tokens, Tensor | None, Handle]:
        """Sends each token to its experts, or the way of an earlier `handle`. An id of -1 drops its slot.

        Returns a row for each slot that names a local expert, ordered by expert, source rank, token and slot; each
        row's weight, if `topk_weights` is given; and the handle. To size them, a new routing waits for the GPU. With
        `use_fp8`, or an `x` that is fp8 already, the rows are e4m3 and come with their scales.
        """
        return self._dispatch(x, topk_idx, topk_weights, handle, "kept" if use_fp8 else "no")

    def combine(self, x: Tensor, handle: Handle, topk_weights: Tensor | None = None) -> Tensor:
        """Brings each row back to its token, and adds them there in float32: in order, each times its slot's weight."""
        return self.low_latency_combine(x, handle, topk_weights)[0]

    def low_latency_dispatch(
        self, x: Tokens, topk_idx: Tensor, *, use_fp8: bool = False, return_recv_hook: bool = False
    ) -> tuple[Tokens, Handle, Hook | None]:
        """As `dispatch`, but it never waits for the GPU and can be captured: there are always `max_rows` rows, of which
        those from ``handle.offsets[-1]`` on are undefined.

        With `return_recv_hook` it only sends. The results are there once the hook has been called, which must be before
        this buffer's next call. Until then the arguments must not change.
        """
        fp8: Fp8 = "kept" if use_fp8 else "no"
        rows, _, handle = self._dispatch(x, topk_idx, None, None, fp8, is_padded=True, has_hook=return_recv_hook)
        return rows, handle, self._exchange.hook()

    def low_latency_combine(
        self, x: Tensor, handle: Handle, topk_weights: Tensor | None = None, *, return_recv_hook: bool = False
    ) -> tuple[Tensor, Hook | None]:
        """As `combine`, which never waits for the GPU either, with a hook as in `low_latency_dispatch`."""
        check = self._arguments("combine", handle)
        x = check.take("x", x, self.dtype, handle._rows, self.hidden)
        if topk_weights is not None:
            topk_weights = check.floats("topk_weights", topk_weights, handle.num_tokens, self.num_topk)
        return cast(Tensor, Combine.apply(handle, x, topk_weights, return_recv_hook)), self._exchange.hook()

    def check(self) -> None:
        """Raises the communicator's failure. That is how a GPU reports an id out of range."""
        self._exchange.check()

    def _dispatch(
        self,
        x: Tokens,
        ids: Tensor | None,
        weights: Tensor | None,
        handle: Handle | None,
        fp8: Fp8,
        *,
        is_padded: bool = False,
        has_hook: bool = False,
    ) -> tuple[Tokens, Tensor | None, Handle]:
        if (ids is None) == (handle is None):
            raise InvalidArgumentError("dispatch: give either topk_idx or handle")
        check = Arguments("dispatch", self.device) if handle is None else self._arguments("dispatch", handle)
        count, scales = None if handle is None else handle.num_tokens, None
        if isinstance(x, tuple):
            codes, fp8 = check.take("x[0]", x[0], torch.float8_e4m3fn, count, self.hidden), "kept"
            x, scales = codes, check.take("x[1]", x[1], torch.float32, len(codes), -(-self.hidden // SCALE_GROUP))
        else:
            x = check.take("x", x, self.dtype, count, self.hidden)
        ids = None if ids is None else check.ids("topk_idx", ids, torch.int64, len(x), self.num_topk)
        weights = None if weights is None else check.floats("topk_weights", weights, len(x), self.num_topk)
        handle = handle or self._exchange.new_handle(len(x), is_padded)
        if fp8 != "kept":
            rows, row_weights = Dispatch.apply(handle, ids, fp8, x, weights, has_hook)
            return rows, row_weights, handle
        if needs_gradient(x, scales, weights):
            raise InvalidArgumentError("dispatch: rows of fp8 carry no gradient; detach the arguments, or use a Layer")
        rows, row_scales, row_weights = self._exchange.dispatch(handle, ids, x, scales, weights, fp8, has_hook)
        return cast(Tokens, (rows, row_scales)), row_weights, handle

    def _arguments(self, call: str, handle: object) -> Arguments:
        if not isinstance(handle, Handle) or handle._exchange is not self._exchange:
            raise InvalidArgumentError(f"{call}: handle is not from a dispatch of this buffer")
        return Arguments(call, self.device)


def _communicator(
    group: dist.ProcessGroup | Communicator | None, device: torch.device
) -> tuple[_native.Communicator, Hook]:
    """The communicator, and what raises its failure."""
    if isinstance(group, Communicator):
        if group.device != str(device):
            raise InvalidArgumentError(f"Buffer: device is {device}, but the communicator is on {group.device}")
        return group._native, group._native.check
    own = dist.distributed_c10d._get_default_group() if group is None else group
    if isinstance(own, OxcclGroup) and device.type == "cpu":
        return own._host.comm, own._host.comm.check
    if isinstance(own, OxcclGroup) and own._nccl_group() is None:
        gpu = own._gpus.of_all(device)
        return gpu.comm, gpu.check
    ids = [_native.unique_id() if own.rank() == 0 else ""]
    dist.broadcast_object_list(ids, group=own, group_src=0)
    comm = _native.Communicator(ids[0], own.rank(), own.size(), None, str(device))
    # On a GPU it gets a group's watchdog, since the program has no other way to abort it.
    return comm, comm.check if device.type == "cpu" else Gpu(comm, device).check
