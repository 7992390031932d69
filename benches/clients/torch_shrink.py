"""PyTorch's `shrink_group`, as four ranks of torchrun on GPU 0, of which two are excluded in turn."""

from collections.abc import Iterator
from contextlib import contextmanager

import parts
import torch
import torch.distributed as dist
from parts import COUNTS, RANK, inputs, require
from torch._C._distributed_c10d import Store
from torch.distributed.distributed_c10d import SHRINK_ABORT, _get_default_store
from torch_arrays import DEVICE, check, on_gpu


@contextmanager
def session() -> Iterator[Store]:
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", device_id=DEVICE)
    yield _get_default_store()
    dist.destroy_process_group()


def check_sums(members: list[int]) -> None:
    require((dist.get_rank(), dist.get_world_size()) == (members.index(RANK), len(members)), "the ranks are wrong")
    for count in COUNTS:
        data = inputs(count)
        total = on_gpu(data[RANK])
        dist.all_reduce(total)
        check("all_reduce", total, data[members].sum(0))


def while_a_call_waits(store: Store) -> None:
    """Rank 0 makes no call. It stays until the end, or PyTorch's watchdog would end the others."""
    check_sums([0, 1, 2, 3])
    if RANK == 0:
        store.wait([f"shrunk {rank}" for rank in (1, 2, 3)])
        return
    dist.all_reduce(on_gpu(inputs(COUNTS[1])[RANK]), async_op=True)
    dist.shrink_group([0], shrink_flags=SHRINK_ABORT)
    store.set(f"shrunk {RANK}", "")
    check_sums([1, 2, 3])


def again(_: Store) -> None:
    if RANK in (1, 3):
        dist.shrink_group([1])
        check_sums([1, 3])


if __name__ == "__main__":
    parts.run(session(), [while_a_call_waits, again])
