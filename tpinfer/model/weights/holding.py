"""What a rank holds of one parameter. The planner counts it, and the loader allocates it."""

import math
from dataclasses import dataclass, replace

import torch

from tpinfer.kernels.weights import STORED_DTYPES, Packing
from tpinfer.model.partition import Cut
from tpinfer.model.weights.quantization.scheme import Scheme

TensorSpec = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class Holding:
    #: In elements.
    shape: tuple[int, ...]
    dtype: torch.dtype
    cut: Cut | None
    is_stack: bool
    packing: Packing | None = None
    #: The columns of the stored scales that it needs.
    groups: range = range(0)
    #: What a packed weight has beside its values, by the names that `Weight` has for them.
    companions: tuple[tuple[str, TensorSpec], ...] = ()

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        if not self.packing:
            return {"data": (self.shape, self.dtype)}
        stored = (*self.shape[:-1], self.shape[-1] // self.packing.per_element)
        return {"data": (stored, STORED_DTYPES[self.packing.format]), **dict(self.companions)}

    @property
    def bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors.values())

    def spans(self, dim: int) -> tuple[range, ...]:
        """Of the whole parameter."""
        return self.cut.spans if self.cut and self.cut.dim == dim % len(self.shape) else (range(self.shape[dim]),)


def is_stack(name: str, shape: tuple[int, ...]) -> bool:
    """A matrix for each expert, as against a convolution's weight."""
    return len(shape) == 3 and not name.endswith(".weight")


def in_floats(name: str, whole: tuple[int, ...], dtype: torch.dtype, cut: Cut | None) -> Holding:
    shape = tuple(cut.length if cut and dim == cut.dim else size for dim, size in enumerate(whole))
    return Holding(shape, dtype, cut, is_stack(name, whole))


def packed(floats: Holding, scheme: Scheme, all_columns: int, row_parts: int, adapter_rank: int) -> Holding:
    """`row_parts` is 2 for gate rows above up rows. `adapter_rank` is that of one that has to stay unmerged, or 0."""
    *lead, rows, columns = floats.shape
    [own_columns] = floats.spans(-1)
    packing, groups = scheme.packing(floats.spans(-2), own_columns, all_columns)
    grid = (*lead, rows // packing.row_block, len(groups))
    companions: dict[str, TensorSpec] = {"scales": (grid, packing.scale_dtype)}
    if scheme.format == "fp4":
        companions["row_scales"] = ((*lead, rows, 1), torch.float32)
    if scheme.has_zeros:
        companions["zeros"] = (grid, torch.int8)
    if scheme.is_reordered:
        companions["column_groups"] = ((*lead, row_parts, columns), torch.int32)
    if adapter_rank:
        companions["lora_a"] = ((*lead, adapter_rank, columns), floats.dtype)
        companions["lora_b"] = ((*lead, rows, adapter_rank), floats.dtype)
    return replace(floats, packing=packing, groups=groups, companions=tuple(companions.items()))
