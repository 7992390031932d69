"""Trains a small model in each of PyTorch's parallel styles, and compares its weights with one CPU process's."""

import torch
from parts import RANK, RANKS
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_arrays import DEVICE, check

STEPS, BATCH, WIDTH, HIDDEN = 3, 16 * RANKS, 256, 2048
WHOLE_BATCH, OWN_SHARE = slice(None), slice(RANK, None, RANKS)


def new_model(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))


def train(model: nn.Module, rows: slice, device: torch.device) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for given, target in torch.randn(STEPS, 2, BATCH, WIDTH, generator=torch.Generator().manual_seed(1)).to(device):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(given[rows].contiguous()), target[rows]).backward()
        optimizer.step()


def compare_with_one_process(model: nn.Module) -> None:
    initial, reference = new_model().state_dict(), new_model()
    train(reference, WHOLE_BATCH, torch.device("cpu"))
    trained: dict[str, Tensor] = dict(model.named_parameters())
    for name, want in reference.state_dict().items():
        got = trained[name]
        # Measured against what was learnt, since the weights themselves hardly move.
        tolerance = 2e-3 * float((want - initial[name]).abs().max())
        check(name, got.full_tensor() if isinstance(got, DTensor) else got, want.numpy(), tolerance)


def ddp(_: DeviceMesh) -> None:
    # The first weights differ by rank, until DDP broadcasts those of rank 0.
    model = new_model(RANK).to(DEVICE)
    train(DistributedDataParallel(model, bucket_cap_mb=1), OWN_SHARE, DEVICE)
    compare_with_one_process(model)


def fsdp2(mesh: DeviceMesh) -> None:
    model = new_model().to(DEVICE)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    train(model, OWN_SHARE, DEVICE)
    compare_with_one_process(model)


def tensor_parallel(mesh: DeviceMesh) -> None:
    model = parallelize_module(new_model(RANK).to(DEVICE), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(model, WHOLE_BATCH, DEVICE)
    compare_with_one_process(model)
