"""A mixture of experts on PyTorch's tensors, with gradients: dispatch and combine, the experts, and the whole layer."""

from oxccl.moe._buffer import Buffer
from oxccl.moe._exchange import Handle
from oxccl.moe._experts import Experts
from oxccl.moe._layer import Layer

__all__ = ["Buffer", "Experts", "Handle", "Layer"]
