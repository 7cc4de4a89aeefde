"""Keeps the ranks in step when a prefill fails on one of them.

The other ranks go on to the end of the forward pass, and wait for the failed one in each collective. So the failed rank
has to make those too. It learns what they are from a rehearsal: one short forward pass, when the engine starts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tpinfer.distributed.communicator import Communicator
from tpinfer.model.forward_context import ForwardContext

#: The rehearsal has this many tokens and one row of logits, so a tensor's size shows which of the two it follows.
REHEARSAL_TOKENS = 2


class _Call(NamedTuple):
    make: Callable[[Tensor], Tensor]
    width: int
    dtype: torch.dtype
    is_per_token: bool


class _Gather(NamedTuple):
    """The ranks that divide a KV head gather each sequence's context for this layer."""

    layer: int


class Rehearsal:
    def __init__(self, tp: Communicator, context: ForwardContext, device: torch.device, dtype: torch.dtype) -> None:
        self.tp = tp
        self.context = context
        self.device = device
        self.dtype = dtype
        self.collectives: list[_Call | _Gather] = []

    @property
    def num_made(self) -> int:
        """How many collectives this rank has made since the engine started."""
        return sum(communicator.num_calls for communicator in {self.tp, self.context.dcp})

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Record the collectives of the block, which prefills one sequence of `REHEARSAL_TOKENS` tokens."""
        num_before = self.num_made
        self.tp.on_call = self._note_call
        self.context.on_gather = lambda layer: self.collectives.append(_Gather(layer))
        try:
            yield
        finally:
            self.tp.on_call = None
            self.context.on_gather = None
        assert self.num_made - num_before == len(self.collectives), "The model made a collective of an unknown kind."

    def _note_call(self, make: Callable[[Tensor], Tensor], tensor: Tensor) -> None:
        width = tensor.shape[-1]
        self.collectives.append(_Call(make, width, tensor.dtype, is_per_token=tensor.numel() > width))

    def catch_up(self, num_done: int, num_tokens: int, num_logit_rows: int) -> None:
        """Make the collectives of the context's step that come after its first `num_done`. This rank gives zeros."""
        calls: list[Callable[[], object]] = []
        for collective in self.collectives:
            if isinstance(collective, _Call):
                num_rows = num_tokens if collective.is_per_token else num_logit_rows
                calls.append(partial(self._call_with_zeros, collective, num_rows))
            else:
                spans = self.context.spans_of(collective.layer)
                calls += [partial(self.context.read_context, collective.layer, span, self.dtype) for span in spans]
        for call in calls[num_done:]:
            call()

    def _call_with_zeros(self, collective: _Call, num_rows: int) -> None:
        collective.make(torch.zeros(num_rows, collective.width, dtype=collective.dtype, device=self.device))
