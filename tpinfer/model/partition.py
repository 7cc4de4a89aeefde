"""What each rank owns. Pure: the loader and the planner both read it, so an estimate cannot drift from a load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tpinfer.errors import InputError

#: Widths are cut at multiples of this, which keeps rows aligned for vector loads and packed words whole.
ALIGNMENT = 16

Kind = Literal["attention", "linear_attention", "mlp", "experts", "vocabulary"]


@dataclass(frozen=True)
class Layout:
    """How one dimension of a parameter is made up: segments in order, each with so many elements for every unit.

    A fused [q, k, v] projection with heads of 128 is (("units", 128), ("groups", 128), ("groups", 128)).
    """

    parameter: str
    dim: int
    segments: tuple[tuple[Literal["units", "groups"], int], ...]


@dataclass(frozen=True)
class Block:
    """Parameters that are split together: by query heads that share KV heads, or by plain slices of a width."""

    kind: Kind
    module: str
    units: int
    groups: int
    layouts: tuple[Layout, ...]
    #: The module whose output is a partial sum.
    output: str

    @property
    def has_heads(self) -> bool:
        return self.groups > 0


@dataclass(frozen=True)
class Cut:
    """A rank keeps these spans of one dimension, joined in order."""

    dim: int
    spans: tuple[range, ...]

    @property
    def length(self) -> int:
        return sum(map(len, self.spans))


@dataclass(frozen=True)
class Share:
    """One rank's part of one block."""

    block: Block
    units: range
    groups: range

    def cuts(self) -> dict[str, Cut]:
        return {layout.parameter: self._cut(layout) for layout in self.block.layouts}

    def _cut(self, layout: Layout) -> Cut:
        spans, offset = [], 0
        for axis, size in layout.segments:
            own = getattr(self, axis)
            spans.append(range(offset + own.start * size, offset + own.stop * size))
            offset += getattr(self.block, axis) * size
        return Cut(layout.dim, tuple(spans))


def split(count: int, ranks: int, rank: int) -> range:
    """Consecutive runs that differ in length by one at most, the longer ones first."""
    each, extra = divmod(count, ranks)
    return range(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def split_heads(heads: int, kv_heads: int, ranks: int, rank: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. Within a rank, every KV head serves equally many query heads."""
    group = heads // kv_heads
    if ranks <= kv_heads:
        own = split(kv_heads, ranks, rank)
        return range(own.start * group, own.stop * group), own
    kv_head, sharers = next((kv, team) for kv in range(kv_heads) if rank in (team := split(ranks, kv_heads, kv)))
    own = split(group, len(sharers), sharers.index(rank))
    return range(kv_head * group + own.start, kv_head * group + own.stop), range(kv_head, kv_head + 1)


def width_unit(width: int) -> int:
    return math.gcd(width, ALIGNMENT)


def most_ranks(blocks: Sequence[Block]) -> int:
    return min(block.units for block in blocks if block.has_heads)


def partition(blocks: Sequence[Block], ranks: int, rank: int) -> list[Share]:
    if ranks > (most := most_ranks(blocks)):
        raise InputError(f"This model has {most} query heads, so it runs on 1 to {most} ranks, not {ranks}.")
    shares, turn = [], 0
    for block in blocks:
        if block.has_heads:
            shares.append(Share(block, *split_heads(block.units, block.groups, ranks, rank)))
        elif block.kind == "vocabulary":
            shares.append(Share(block, split(block.units, ranks, rank), range(0)))
        else:
            # The longer slices go to the ranks in turn, so that over the layers no rank collects them all.
            shares.append(Share(block, split(block.units, ranks, (rank - turn) % ranks), range(0)))
            turn += block.units % ranks
    return shares
