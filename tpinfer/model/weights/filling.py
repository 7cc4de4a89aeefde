"""Fills a rank's slices of one parameter from the checkpoint, packing them and applying an adapter on the way."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpinfer.model.weights.adapter import LowRank
from tpinfer.model.weights.holding import Holding
from tpinfer.model.weights.quantization import at_load
from tpinfer.model.weights.quantization import tensors as quantised
from tpinfer.model.weights.quantization.scheme import Scheme
from tpinfer.model.weights.slices import SliceReader
from tpinfer.model.weights.stored import Fragment

#: Elements that are widened to float32 at once, to be changed.
STEP_ELEMENTS = {"cpu": 2**19, "cuda": 2**21}


class _Box(NamedTuple):
    """A block of elements that the rank keeps and a piece covers: its index in the rank's tensor, and in the piece."""

    here: tuple[Any, ...]
    there: tuple[slice, ...]


def fill(
    tensors: dict[str, Tensor],
    holding: Holding,
    fragments: Sequence[Fragment],
    change: LowRank | None,
    reader: SliceReader,
) -> None:
    """Fill `tensors`, which were allocated as `holding.tensors` describes."""
    # Small, and so gathered on the host and sent once.
    companions = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in holding.companions}
    for fragment in fragments:
        if fragment.scheme:
            quantised.require_as_declared(fragment, fragment.scheme, reader)
        for box in _boxes(holding, fragment):
            if fragment.scheme:
                _copy_packed(tensors["data"], companions, holding, fragment, fragment.scheme, box, reader)
            elif holding.packing or change:
                is_stack = holding.is_stack and fragment.expert is None
                for rows in _few_rows(box, STEP_ELEMENTS[reader.device.type], is_stack):
                    _compute(tensors["data"], companions, holding, fragment, rows, change, reader)
            else:
                for target, there in _contiguous(tensors["data"][box.here], box.there):
                    reader.copy(target, fragment.values, there)
    if change and "lora_a" in companions:
        companions["lora_a"] = torch.cat([change.a[..., span.start : span.stop] for span in holding.spans(-1)], -1)
        companions["lora_b"] = torch.cat([change.b[..., span.start : span.stop, :] for span in holding.spans(-2)], -2)
    for name, tensor in companions.items():
        tensors[name].copy_(tensor)


def _boxes(holding: Holding, fragment: Fragment) -> Iterator[_Box]:
    lead = () if fragment.expert is None else (fragment.expert,)
    choices = []
    for axis, size in enumerate(fragment.shape):
        origin = fragment.first_row if axis == 0 else 0
        pairs = []
        offset = 0
        for span in holding.spans(axis + len(lead)):
            start = max(span.start, origin)
            stop = min(span.stop, origin + size)
            if start < stop:
                shift = offset - span.start
                pairs.append((slice(start + shift, stop + shift), slice(start - origin, stop - origin)))
            offset += len(span)
        choices.append(pairs)
    for box in itertools.product(*choices):
        yield _Box((*lead, *(here for here, _ in box)), tuple(there for _, there in box))


def _contiguous(target: Tensor, there: tuple[slice, ...]) -> Iterator[tuple[Tensor, tuple[slice, ...]]]:
    """Cut a target into contiguous parts. The gate or up rows of all experts are not, but each expert's are."""
    if target.is_contiguous():
        yield target, there
    else:
        yield from ((expert, (slice(index, index + 1), *there[1:])) for index, expert in enumerate(target.split(1)))


def _divided(span: slice, divisor: int) -> slice:
    return slice(span.start // divisor, span.stop // divisor)


def _copy_packed(
    data: Tensor,
    companions: dict[str, Tensor],
    holding: Holding,
    fragment: Fragment,
    scheme: Scheme,
    box: _Box,
    reader: SliceReader,
) -> None:
    assert holding.packing
    *lead, rows, columns = box.here
    *_, stored_rows, stored_columns = box.there
    for target, there in _contiguous(data[(*lead, rows, _divided(columns, holding.packing.per_element))], box.there):
        quantised.copy_values(target, fragment, scheme, there, reader)
    row_block = holding.packing.row_block
    groups = slice(holding.groups.start, holding.groups.stop)
    blocks = torch.arange(stored_rows.start, stored_rows.stop, row_block) // (scheme.block_rows or fragment.shape[-2])
    place = (*lead, _divided(rows, row_block))
    scales = quantised.read_scales(fragment, reader)[..., groups].index_select(-2, blocks)
    companions["scales"][place] = quantised.scales_as_floats(scales, fragment.scales).to(holding.packing.scale_dtype)
    if "row_scales" in companions:
        companions["row_scales"][(*lead, rows)] = quantised.read_whole_scale(fragment, reader)
    if scheme.has_zeros:
        companions["zeros"][place] = quantised.read_zeros(fragment, scheme, reader)[..., groups].index_select(
            -2, blocks
        )
    if scheme.is_reordered and fragment.column_groups:
        part = fragment.first_row // fragment.shape[0]
        companions["column_groups"][(*lead, part)] = reader.view(fragment.column_groups, (stored_columns,))


def _few_rows(box: _Box, elements: int, is_stack: bool) -> Iterator[_Box]:
    """Cut a box into runs of rows. A stack of experts is taken one expert at a time."""
    if is_stack:
        for expert in range(box.there[0].stop):
            for run in _few_rows(_Box((expert, *box.here[1:]), box.there[1:]), elements, is_stack=False):
                yield _Box(run.here, (slice(expert, expert + 1), *run.there))
        return
    first = len(box.here) - len(box.there)
    here, *rest = box.here[first:]
    there, *rest_there = box.there
    step = max(1, elements // math.prod(span.stop - span.start for span in rest))
    for offset in range(0, here.stop - here.start, step):
        count = min(step, here.stop - here.start - offset)
        rows, stored_rows = (slice(span.start + offset, span.start + offset + count) for span in (here, there))
        yield _Box((*box.here[:first], rows, *rest), (stored_rows, *rest_there))


def _compute(
    data: Tensor,
    companions: dict[str, Tensor],
    holding: Holding,
    fragment: Fragment,
    box: _Box,
    change: LowRank | None,
    reader: SliceReader,
) -> None:
    """Fill a box of floats that an adapter changes or that are packed as they load. It is within one matrix."""
    there = box.there
    packing = holding.packing
    if packing:  # whole groups, which may reach past the rank's own columns
        there = (*there[:-1], slice(holding.groups.start * packing.group, holding.groups.stop * packing.group))
    values = reader.view(fragment.values, there).to(reader.device).float()
    if holding.is_stack and fragment.expert is None:
        values = values[0]
        there = there[1:]
    if change:
        rows = slice(fragment.first_row + there[0].start, fragment.first_row + there[0].stop)
        values = values + change.at(box.here[0] if holding.is_stack else None, rows, there[1:], reader.device)
    if not packing:
        data[box.here] = values.to(data.device, data.dtype)
        return
    stored, found = at_load.pack(values, packing, holding.shape[-1])
    data[box.here[:-1]] = stored.to(data.device)
    for name, tensor in found.items():
        companions[name][box.here[:-1]] = tensor.to("cpu", companions[name].dtype)
