"""Collectives on tensors, over the ranks that share a model's layers."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tpinfer.distributed.shared_memory import SharedMemory
from tpinfer.kernels import native


class Communicator:
    def __init__(self, rank: int, size: int, launch: Callable[..., Any]) -> None:
        """`launch` makes a call where the watchdog can see it."""
        self.rank, self.size, self.launch = rank, size, launch
        self.shared_memory: SharedMemory | None = None
        #: How many all-reduces this rank has made, which tells how far it got in a forward pass that failed.
        self.num_all_reduces = 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place if `tensor` is contiguous."""
        if self.size == 1:
            return tensor
        tensor = tensor.contiguous()
        if self.shared_memory and tensor.dtype in native.FORMATS:
            self.launch(self.shared_memory.all_reduce, tensor)
        else:
            self.launch(dist.all_reduce, tensor)
        self.num_all_reduces += 1
        return tensor

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            self.launch(dist.broadcast, tensor, source)
        return tensor
