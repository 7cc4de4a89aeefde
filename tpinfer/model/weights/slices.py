"""Copies slices of safetensors files into tensors that are already in place, in bounded memory."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tpinfer.log import MIB
from tpinfer.model.weights.stored import StoredTensor

#: The most that one copy moves, and the most of a file that stays mapped, for each of the loader's readers.
STEP_BYTES = 8 * MIB
MAPPED_BYTES = 14 * MIB


class SliceReader:
    """Reads through a memory map, since safetensors' other backend reads a whole tensor to give a slice of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.file: Path | None = None
        self.handle: Any = None
        self.mapped = 0
        self.made: Mapping[str, Tensor] = {}
        self.made_by: object = None
        self.stages: Iterator[tuple[Tensor, torch.cuda.Event]] | None = None
        if device.type == "cuda":
            # While one pinned buffer is on its way to the GPU, the next is filled from disk.
            buffers = [torch.empty(STEP_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
            self.stages = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])

    def view(self, stored: StoredTensor, index: tuple[slice, ...] = ()) -> Tensor:
        """`stored[index]`, the way round that the model has it. Nothing is read until it is used."""
        if stored.make:
            if self.made_by is not stored.make:
                self.made = stored.make()
                self.made_by = stored.make
            return self.made[stored.key][index]
        if stored.file != self.file or self.mapped > MAPPED_BYTES:
            # Pages that were touched count as this process's memory until the map is dropped.
            self.file = stored.file
            self.handle = safe_open(stored.file, "pt")
            self.mapped = 0
        whole = self.handle.get_slice(stored.key)[...]
        if whole.ndim > len(stored.shape) > 0:
            whole = whole.flatten(len(stored.shape) - 1)
        part = (whole.mT if stored.transposed else whole)[index]
        self.mapped += (
            1 + sum((size - 1) * step for size, step in zip(part.shape, part.stride()))
        ) * part.element_size()
        return part.view(torch.uint8) if stored.dtype == "F8_E4M3" else part

    def copy(self, target: Tensor, stored: StoredTensor, index: tuple[slice, ...]) -> None:
        """`target[...] = stored[index]`, a run of leading indices at a time. `target` is contiguous."""
        if not target.numel():
            return
        if not index:
            target.copy_(self.view(stored))
            return
        # Sized for float32, the widest that is usual on disk.
        step = max(1, STEP_BYTES // (4 * math.prod(stored.shape[1:])))
        for start in range(0, len(target), step):
            part = target[start : start + step]
            first = index[0].start + start
            with self._staged(part) as host:
                host.copy_(self.view(stored, (slice(first, first + len(part)), *index[1:])))

    @contextmanager
    def _staged(self, target: Tensor) -> Iterator[Tensor]:
        if self.stages is None or not target.is_cuda or target.nbytes > STEP_BYTES:
            yield target
            return
        buffer, sent = next(self.stages)
        sent.synchronize()
        host = buffer[: target.nbytes].view(target.dtype).view(target.shape)
        yield host
        target.copy_(host, non_blocking=True)
        sent.record()
