"""Each collective, as what it adds to a plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor
from torch.distributed import ReduceOp

from oxccl._errors import InvalidArgumentError
from oxccl._torch import reductions
from oxccl._torch.plan import Plan
from oxccl._torch.tensors import check_like


@dataclass(frozen=True, slots=True)
class Calls:
    rank: int
    size: int

    def all_reduce(self, plan: Plan, tensor: Tensor, op: ReduceOp) -> None:
        address = plan.update(tensor)
        reductions.add(plan, "all_reduce", (address, address), tensor, op)

    def reduce(self, plan: Plan, tensor: Tensor, op: ReduceOp, root: int) -> None:
        self.check_rank(plan, "root", root)
        buffers = (address := plan.update(tensor), address) if self.rank == root else (plan.read(tensor), 0)
        reductions.add(plan, "reduce", buffers, tensor, op, root)

    def broadcast(self, plan: Plan, tensor: Tensor, root: int) -> None:
        self.check_rank(plan, "root", root)
        send, recv = (address := plan.read(tensor), address) if self.rank == root else (0, plan.write(tensor))
        plan.move("broadcast", send, recv, tensor.nbytes, root)

    def all_gather(self, plan: Plan, output: Tensor, tensor: Tensor) -> None:
        check_like(plan.name, "the output", output, tensor.dtype, tensor.numel() * self.size)
        plan.move("all_gather", plan.read(tensor), plan.write(output), tensor.nbytes)

    def all_gather_list(self, plan: Plan, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        is_even, send = self._check_list(plan, "output", outputs, tensor), plan.read(tensor)
        if is_even:
            return plan.move("all_gather", send, plan.write_all(outputs), tensor.nbytes)
        for root, output in enumerate(outputs):
            plan.move("broadcast", send if root == self.rank else 0, plan.write(output), output.nbytes, root)

    def reduce_scatter(self, plan: Plan, output: Tensor, tensor: Tensor, op: ReduceOp) -> None:
        check_like(plan.name, "the input", tensor, output.dtype, output.numel() * self.size)
        reductions.add(plan, "reduce_scatter", (plan.read(tensor), plan.write(output)), output, op)

    def reduce_scatter_list(self, plan: Plan, output: Tensor, tensors: Sequence[Tensor], op: ReduceOp) -> None:
        is_even, recv = self._check_list(plan, "input", tensors, output), plan.write(output)
        if is_even:
            return reductions.add(plan, "reduce_scatter", (plan.read_all(tensors), recv), output, op)
        for root, tensor in enumerate(tensors):
            reductions.add(plan, "reduce", (plan.read(tensor), recv if root == self.rank else 0), tensor, op, root)

    def gather(self, plan: Plan, output: Tensor, tensor: Tensor, root: int) -> None:
        self.check_rank(plan, "root", root)
        if self.rank == root:
            check_like(plan.name, "the output", output, tensor.dtype, tensor.numel() * self.size)
        plan.move("gather", plan.read(tensor), plan.write(output) if self.rank == root else 0, tensor.nbytes, root)

    def gather_list(self, plan: Plan, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        recv = plan.write_all(outputs) if self._check_rooted(plan, "output", outputs, tensor, root) else 0
        plan.move("gather", plan.read(tensor), recv, tensor.nbytes, root)

    def scatter_list(self, plan: Plan, output: Tensor, tensors: Sequence[Tensor], root: int) -> None:
        send = plan.read_all(tensors) if self._check_rooted(plan, "input", tensors, output, root) else 0
        plan.move("scatter", send, plan.write(output), output.nbytes, root)

    def all_to_all(
        self, plan: Plan, output: Tensor, tensor: Tensor, takes: Sequence[int], gives: Sequence[int]
    ) -> None:
        """`takes` and `gives` have each rank's share of the first dimension, or nothing for equal shares."""
        check_like(plan.name, "the output", output, tensor.dtype, None if takes or gives else tensor.numel())
        send, recv = plan.read(tensor), plan.write(output)
        sent, received = self._shares(plan, "input", tensor, gives), self._shares(plan, "output", output, takes)
        if not (takes or gives):
            return plan.move("all_to_all", send, recv, sent[0])
        starts = (list(accumulate(sent, initial=send)), list(accumulate(received, initial=recv)))
        self._exchange(plan, list(zip(starts[0], sent, strict=False)), list(zip(starts[1], received, strict=False)))

    def all_to_all_list(self, plan: Plan, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        self._check_length(plan, "input", tensors)
        self._check_length(plan, "output", outputs)
        sends = [(plan.read(tensor), tensor.nbytes) for tensor in tensors]
        self._exchange(plan, sends, [(plan.write(output), output.nbytes) for output in outputs])

    def check_rank(self, plan: Plan, name: str, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise InvalidArgumentError(f"{plan.name}: {name} {rank} is out of range for {self.size} ranks")

    def _exchange(self, plan: Plan, sends: Sequence[tuple[int, int]], recvs: Sequence[tuple[int, int]]) -> None:
        """Each has an address and a length for every rank."""
        given, taken = sends[self.rank][1], recvs[self.rank][1]
        if given != taken:
            raise InvalidArgumentError(f"{plan.name}: rank {self.rank} gives itself {given} bytes, but takes {taken}")
        for peer, (send, recv) in enumerate(zip(sends, recvs, strict=True)):
            plan.transfers += ((True, *send, peer), (False, *recv, peer))

    def _shares(self, plan: Plan, name: str, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """Each rank's bytes."""
        rows = len(tensor) if tensor.dim() else 1
        if not splits and rows % self.size:
            raise InvalidArgumentError(f"{plan.name}: the {name} has {rows} rows, which {self.size} ranks cannot share")
        splits = splits or [rows // self.size] * self.size
        if len(splits) != self.size or sum(splits) != rows or min(splits) < 0:
            wish = f"share {rows} rows among {self.size} ranks"
            raise InvalidArgumentError(f"{plan.name}: the {name} split sizes {list(splits)} do not {wish}")
        return [share * (tensor.nbytes // max(rows, 1)) for share in splits]

    def _check_length(self, plan: Plan, name: str, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self.size:
            raise InvalidArgumentError(f"{plan.name}: the {name} list has {len(tensors)} tensors for {self.size} ranks")

    def _check_list(self, plan: Plan, name: str, tensors: Sequence[Tensor], own: Tensor) -> bool:
        """Returns whether all have one size."""
        self._check_length(plan, name, tensors)
        for rank, tensor in enumerate(tensors):
            check_like(plan.name, f"{name} {rank}", tensor, own.dtype, own.numel() if rank == self.rank else None)
        return all(tensor.numel() == own.numel() for tensor in tensors)

    def _check_rooted(self, plan: Plan, name: str, tensors: Sequence[Tensor], own: Tensor, root: int) -> bool:
        """Returns whether this is the root, which alone has the list. So the others could not know of unequal sizes."""
        self.check_rank(plan, "root", root)
        if self.rank == root:
            self._check_length(plan, name, tensors)
            for rank, tensor in enumerate(tensors):
                check_like(plan.name, f"{name} {rank}", tensor, own.dtype, own.numel())
        return self.rank == root
