"""ncclCommRegister on tensors in PyTorch's expandable segments, as two ranks on GPU 0 that pretend to be two hosts."""

import ctypes
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import parts
import torch
import torch.distributed as dist
from parts import RANK, inputs, require
from torch_arrays import DEVICE, check, on_gpu, zeros

MIB = 1 << 20
# PyTorch maps large tensors in physical allocations of this size.
SEGMENT = 20 * MIB


@contextmanager
def session() -> Iterator[Path]:
    with tempfile.NamedTemporaryFile() as log:
        os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="REG,GRAPH")
        os.environ["NCCL_DEBUG_FILE"] = log.name
        torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl", device_id=DEVICE)
        yield Path(log.name)
        dist.destroy_process_group()


@contextmanager
def registered(tensor: torch.Tensor) -> Iterator[None]:
    nccl, handle = ctypes.CDLL(os.environ["LD_PRELOAD"]), ctypes.c_void_p()
    # PyTorch's stubs lack much of ProcessGroupNCCL.
    world: Any = dist.group.WORLD
    comm = ctypes.c_void_p(world._get_backend(DEVICE)._comm_ptr())
    start, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    require(nccl.ncclCommRegister(comm, start, size, ctypes.byref(handle)) == 0, "ncclCommRegister failed")
    yield
    torch.cuda.synchronize()
    require(nccl.ncclCommDeregister(comm, handle) == 0, "ncclCommDeregister failed")


def segments(log: Path) -> None:
    whole = zeros(5 * SEGMENT // 4)
    # The first large tensor starts its reservation, so its borders are known.
    for first, end, wanted in [(0, 5 * SEGMENT, 5), (4, MIB, 1), (SEGMENT - 4, SEGMENT + 4, 2), (MIB, 3 * SEGMENT, 3)]:
        part = whole[first // 4 : end // 4]
        data = inputs(len(part))
        with registered(part):
            dist.all_reduce(part.copy_(on_gpu(data[RANK])))
        check(f"bytes {first} to {end}", part, data.sum(0))
        lines = re.findall(
            rf"the {part.nbytes} bytes at {part.data_ptr():#x} lie in ((\d+) segments.*)", log.read_text()
        )
        require([int(count) for _, count in lines] == [wanted], f"bytes {first} to {end}: {lines}, not {wanted}")
        if first == 0:
            parts.notes.extend(line for line, _ in lines)


def topology(log: Path) -> None:
    site = re.search(rf"topology: rank {RANK} (is on GPU \d+ .*)", log.read_text())
    require(site is not None, "the rank's GPU is not among the machine's")
    if site:
        parts.notes.append(site[1])


if __name__ == "__main__":
    parts.run(session(), [topology, segments])
