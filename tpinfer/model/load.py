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
from tpinfer.errors import InputError
from tpinfer.model import internals
from tpinfer.model.blueprint import Blueprint, Holding
from tpinfer.model.checkpoint import Piece
from tpinfer.model.partition import Part
from tpinfer.model.slices import SliceReader
from tpinfer.model.stage import empty_other_layers

#: GPTQ writers store a symmetric zero point as 7 or as 8, eight to a word. Both mean that 8 stands for zero.
SYMMETRIC_ZEROS = (0x77777777, 0x88888888 - 2**32)
#: Of each parameter, in bytes, as CUDA's own allocator gives.
ALIGNMENT = 256


def load_share(blueprint: Blueprint, part: Part, device: torch.device) -> Any:
    """The model with this rank's slices in place of whole parameters. `prepare_model` makes it usable."""
    pieces, reader, model = blueprint.pieces, SliceReader(device), blueprint.build()
    holdings = blueprint.holdings(part)
    progress = log.Progress("Loading weights", sum(holding.bytes for holding in holdings.values()), "B")
    for (name, holding), (values, own_scales) in zip(holdings.items(), _allocate(list(holdings.values()), device)):
        scales = torch.empty(holding.scale_shape, dtype=torch.float32)
        for piece in pieces[name]:
            _fill(values, scales, holding, piece, blueprint, reader)
        internals.set_parameter(model, name, values)
        if holding.packing:
            if holding.packing.format == "int4":
                values ^= SYMMETRIC_ZEROS[1]  # q - 8 in two's complement, which saves the kernels a subtraction
            owner, _, leaf = name.rpartition(".")
            internals.set_parameter(model, f"{name}_scale", own_scales.copy_(scales))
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


def _allocate(holdings: list[Holding], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter's values and scales, all in one region.

    On a GPU that leaves torch's allocator nothing to round, where a tensor for each would lose hundreds of MiB.
    """
    parts = [part for own in holdings for part in ((own.shape, own.dtype), (own.scale_shape, torch.float32))]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
    offsets = [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]
    take = _host_region(offsets[-1]) if device.type == "cpu" else _card_region(offsets[-1], device)
    tensors = (
        take(offset, size).view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype, device=device)
        for (shape, dtype), offset, size in zip(parts, offsets, sizes)
    )
    return zip(tensors, tensors)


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


def _fill(
    values: Tensor, scales: Tensor, holding: Holding, piece: Piece, blueprint: Blueprint, reader: SliceReader
) -> None:
    if piece.zeros:
        _check_gptq(piece, holding, reader)
    for here, there in _overlaps(holding, piece):
        target = values[here]
        if target.is_contiguous():
            reader.copy(target, piece.values, there)
        else:  # gate or up rows of every expert: each expert's are contiguous
            for index, expert in enumerate(target.split(1)):
                reader.copy(expert, piece.values, (slice(index, index + 1), *there[1:]))
        if holding.packing and piece.scales and blueprint.quantization:
            step, rows = holding.packing.row_block, here[-2]
            blocks = torch.arange(there[-2].start, there[-2].stop, step) // blueprint.quantization.block_rows
            stored = reader.view(piece.scales)[..., holding.groups.start : holding.groups.stop]
            scales[(*here[:-2], slice(rows.start // step, rows.stop // step))] = stored.index_select(-2, blocks).float()


def _overlaps(holding: Holding, piece: Piece) -> Iterator[tuple[tuple[Any, ...], tuple[slice, ...]]]:
    """For each span that the rank keeps and the piece covers: its index in the rank's tensor, and in the piece."""
    lead = () if piece.expert is None else (piece.expert,)
    shape = piece.values.shape
    choices = []
    for axis, size in enumerate(shape):
        origin = piece.first_row if axis == 0 else 0
        spans: tuple[range, ...] = (range(holding.shape[axis + len(lead)]),)
        if holding.cut and holding.cut.dim == axis + len(lead):
            packed = holding.packing.per_element if holding.packing and axis == len(shape) - 1 else 1
            spans = tuple(range(span.start // packed, span.stop // packed) for span in holding.cut.spans)
        pairs, offset = [], 0
        for span in spans:
            start, stop = max(span.start, origin), min(span.stop, origin + size)
            if start < stop:
                shift = offset - span.start
                pairs.append((slice(start + shift, stop + shift), slice(start - origin, stop - origin)))
            offset += len(span)
        choices.append(pairs)
    for box in itertools.product(*choices):
        yield (*lead, *(here for here, _ in box)), tuple(there for _, there in box)


def _check_gptq(piece: Piece, holding: Holding, reader: SliceReader) -> None:
    assert piece.zeros and holding.packing
    zeros = reader.view(piece.zeros)
    if not any(bool((zeros == word).all()) for word in SYMMETRIC_ZEROS):
        raise InputError(f"Tensor {piece.zeros.key} holds asymmetric zero points. tpinfer reads symmetric GPTQ.")
    if piece.column_groups:
        groups = reader.view(piece.column_groups)
        if not bool((groups == torch.arange(len(groups)) // holding.packing.group).all()):
            raise InputError(
                f"Tensor {piece.column_groups.key} reorders columns (desc_act), which tpinfer does not read."
            )
