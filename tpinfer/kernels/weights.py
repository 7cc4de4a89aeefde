"""A weight matrix as the kernels see it: plain floats, or packed values with their scales."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

Format = Literal["fp8", "int4"]
INT4_PER_WORD = 8


@dataclass(frozen=True)
class Packing:
    """Element (row, column) is its stored value times `scales[row // row_block, (column + phase) // group]`.

    `fp8` stores E4M3 bytes as uint8. `int4` stores eight signed values in an int32, lowest bits first.
    A rank's columns may begin inside a group; `phase` says how far inside.
    """

    format: Format
    row_block: int
    group: int
    phase: int = 0

    @property
    def per_element(self) -> int:
        return INT4_PER_WORD if self.format == "int4" else 1


@dataclass(frozen=True)
class Weight:
    data: Tensor  # [rows, stored columns] or [experts, rows, stored columns], contiguous
    scales: Tensor | None = None  # float32
    packing: Packing | None = None

    @classmethod
    def of(cls, module: nn.Module, name: str = "weight") -> "Weight":
        packing = getattr(module, f"{name}_packing", None)
        return cls(getattr(module, name).detach(), packing and getattr(module, f"{name}_scale").detach(), packing)

    @property
    def rows(self) -> int:
        return self.data.shape[-2]

    @property
    def columns(self) -> int:
        return self.data.shape[-1] * (self.packing.per_element if self.packing else 1)

    def floats(self, dtype: torch.dtype, expert: int | None = None) -> Tensor:
        """The matrix, or one expert's, expanded."""
        index = ... if expert is None else expert
        data = self.data[index]
        if self.packing is None or self.scales is None:
            return data.to(dtype)
        if self.packing.format == "fp8":
            values = data.view(torch.float8_e4m3fn).float()
        else:
            shifts = torch.arange(0, 32, 4, device=data.device, dtype=torch.int32)
            values = (data[..., None] << 28 - shifts >> 28).flatten(-2).float()
        groups = (torch.arange(self.columns, device=data.device) + self.packing.phase) // self.packing.group
        scales = self.scales[index][..., groups].repeat_interleave(self.packing.row_block, dim=-2)
        return values.mul_(scales).to(dtype)
