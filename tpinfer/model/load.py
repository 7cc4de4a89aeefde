"""Builds this rank's share of a model and fills it, reading only that share from disk."""

import itertools
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tpinfer import log
from tpinfer.model import internals
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.filling import fill
from tpinfer.model.holding import Holding
from tpinfer.model.partition import Part
from tpinfer.model.slices import SliceReader
from tpinfer.model.stage import empty_other_layers

#: Of each parameter, in bytes, as CUDA's own allocator gives.
ALIGNMENT = 256


def load_share(blueprint: Blueprint, part: Part, device: torch.device) -> Any:
    """The model with this rank's slices in place of whole parameters. `prepare_model` makes it usable."""
    pieces, reader, model = blueprint.pieces, SliceReader(device), blueprint.build()
    holdings, adapter = blueprint.holdings(part), blueprint.adapter
    progress = log.Progress("Loading weights", sum(holding.bytes for holding in holdings.values()), "B")
    for (name, holding), tensors in zip(holdings.items(), _allocate(list(holdings.values()), device)):
        fill(tensors, holding, pieces[name], adapter.change(name, reader) if adapter else None, reader)
        for role, tensor in tensors.items():
            internals.set_parameter(model, name if role == "data" else f"{name}_{role}", tensor)
        if holding.packing:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), f"{leaf}_packing", holding.packing)
        progress.advance(holding.bytes)
    progress.close()
    # What it lacks is empty, and of as many axes, since the patches tell modules apart by that.
    for name in blueprint.shapes.keys() - holdings.keys():
        shape, dtype = blueprint.shapes[name]
        internals.set_parameter(model, name, torch.empty([0] * max(1, len(shape)), dtype=dtype))
    for second, first in blueprint.tied.items():
        internals.set_parameter(model, second, model.get_parameter(first))
    if part.layers is not None:
        empty_other_layers(model.get_submodule(blueprint.layer_list), part.layers)
    for name, buffer in model.named_buffers():
        if name in pieces:
            buffer.copy_(reader.view(pieces[name][0].values))
    return model.to(device)


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _allocate(holdings: list[Holding], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Each parameter's tensors, all in one region.

    On a GPU that leaves torch's allocator nothing to round, where a tensor for each would lose hundreds of MiB.
    """
    parts = [part for holding in holdings for part in holding.tensors.values()]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
    offsets = [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]
    take = _host_region(offsets[-1]) if device.type == "cpu" else _card_region(offsets[-1], device)
    tensors = (
        take(offset, size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype, device=device)
        for (shape, dtype), offset, size in zip(parts, offsets, sizes)
    )
    return ({role: next(tensors) for role in holding.tensors} for holding in holdings)


def _card_region(size: int, device: torch.device) -> Callable[[int, int], Tensor]:
    region = torch.empty(size, dtype=torch.uint8, device=device)
    return lambda offset, count: region[offset : offset + count]


def _host_region(size: int) -> Callable[[int, int], Tensor]:
    """In huge pages, which fill sooner and stream faster than small ones."""
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel built without them
        region.madvise(mmap.MADV_HUGEPAGE)

    def take(offset: int, count: int) -> Tensor:
        part = torch.frombuffer(region, dtype=torch.uint8, count=count, offset=offset)
        # Zeroed whole, so that each thread faults in pages of its own. In small copies they wait on the same one.
        return part.zero_() if torch.get_num_threads() > 1 else part

    return take
