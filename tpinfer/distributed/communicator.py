"""Collectives on tensors, over one group of ranks."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tpinfer.distributed.shared_memory import SharedMemory
from tpinfer.kernels import native


class Communicator:
    def __init__(self, rank: int, size: int, launch: Callable[..., Any]) -> None:
        """`launch` makes a call where the watchdog can see it."""
        self.rank = rank
        self.size = size
        self.launch = launch
        #: torch's group, or None for its default one.
        self.process_group: Any = None
        self.shared_memory: SharedMemory | None = None
        #: How many sums and gathers this rank has made, which tells how far it got in a forward pass that failed.
        self.num_calls = 0
        #: If set, it is shown each tensor that `all_reduce` is given.
        self.on_sum: Callable[[Tensor], None] | None = None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place if `tensor` is contiguous."""
        if self.size == 1:
            return tensor
        if self.on_sum:
            self.on_sum(tensor)
        return self._sum(tensor.contiguous())

    def _sum(self, tensor: Tensor) -> Tensor:
        if self.shared_memory and tensor.dtype in native.FORMATS:
            self.launch(self.shared_memory.all_reduce, tensor)
        else:
            self.launch(dist.all_reduce, tensor, group=self.process_group)
        self.num_calls += 1
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, [ranks, ...]."""
        if self.size == 1:
            return tensor[None]
        if self.shared_memory:  # it has only sums
            gathered = tensor.new_zeros(self.size, *tensor.shape)
            gathered[self.rank] = tensor
            return self._sum(gathered)
        gathered = tensor.new_empty(self.size, *tensor.shape)
        self.launch(dist.all_gather, list(gathered), tensor.contiguous(), group=self.process_group)
        self.num_calls += 1
        return gathered

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            self.launch(dist.broadcast, tensor, group=self.process_group, group_src=source)
        return tensor
