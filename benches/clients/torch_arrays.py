"""Moves the checks' NumPy arrays to and from PyTorch's tensors on GPU 0."""

import torch
from parts import Array, expect
from torch import Tensor

DEVICE = torch.device("cuda", 0)


def on_gpu(array: Array) -> Tensor:
    return torch.tensor(array, device=DEVICE)


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, device=DEVICE)


def check(what: str, got: Tensor, want: Array, tolerance: float = 0) -> None:
    expect(what, got.detach().cpu().float().numpy(), want, tolerance)
