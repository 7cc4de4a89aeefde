"""Weights that a rank on the CPU uses where they lie in the checkpoint's files, with no copy."""

import functools
import json
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tpinfer.model.weights.holding import Holding
from tpinfer.model.weights.stored import Fragment

STORED_AS = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


class MappedFiles:
    def __init__(self) -> None:
        self._open = functools.cache(_open)

    def view(self, holding: Holding, fragments: Sequence[Fragment]) -> Tensor | None:
        """Return the parameter, if one tensor on disk is just what the rank holds. Writing to it spares the file."""
        stored = fragments[0].values
        is_as_held = (stored.shape, stored.dtype) == (holding.shape, STORED_AS.get(holding.dtype))
        if not is_as_held or holding.packing or len(fragments) > 1 or stored.transposed or stored.make:
            return None
        content, starts = self._open(stored.file)
        start = starts[stored.key]
        if start % holding.dtype.itemsize:
            return None
        return content[start : start + holding.bytes].view(holding.dtype).view(holding.shape)


def page_in(tensor: Tensor) -> None:
    """Read it from disk now, in order, and not a page at a time during the first answer."""
    tensor.flatten().view(torch.uint8)[:: mmap.PAGESIZE].max()


def _open(path: Path) -> tuple[Tensor, dict[str, int]]:
    """Return the file's bytes, and where each tensor starts. One view of the whole lets neighbours be read as one."""
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    [header_bytes] = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + header_bytes])
    header.pop("__metadata__", None)
    starts = {key: 8 + header_bytes + entry["data_offsets"][0] for key, entry in header.items()}
    return torch.frombuffer(content, dtype=torch.uint8), starts
