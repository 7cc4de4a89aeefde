"""Which routed experts a rank keeps in the host's memory, and locking that memory so that a card can read it."""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tpinfer import log
from tpinfer.errors import DoesNotFit
from tpinfer.kernels.streamed import STAGING_BUFFERS, STAGING_SLACK
from tpinfer.model.weights.holding import Holding

#: cudaHostRegister's flags for memory that any card's kernels can read.
PORTABLE_AND_MAPPED = 3


@dataclass(frozen=True)
class Offloaded:
    """One rank's modules of experts that are in the host's memory, with their bytes."""

    modules: Mapping[str, int]

    @property
    def bytes(self) -> int:
        return sum(self.modules.values())

    @property
    def staging_bytes(self) -> int:
        return STAGING_BUFFERS * (max(self.modules.values()) + STAGING_SLACK) if self.modules else 0

    def has(self, name: str, holding: Holding) -> bool:
        return holding.is_stack and name.rpartition(".")[0] in self.modules


def expert_bytes(holdings: Mapping[str, Holding], modules: Sequence[str]) -> dict[str, int]:
    """Return the bytes that a rank has of each of those modules, in order."""
    sizes: dict[str, int] = defaultdict(int)
    for name, holding in holdings.items():
        if holding.is_stack:
            sizes[name.rpartition(".")[0]] += holding.bytes
    return {module: sizes[module] for module in modules if sizes[module]}


def choose(sizes: Mapping[str, int], budget: int) -> Offloaded:
    """Take as many whole layers as the budget holds. They are spread out, to give each copy the most time."""
    modules = list(sizes)
    for count in range(len(modules), 0, -1):
        spread = (modules[(index + 1) * len(modules) // count - 1] for index in range(count))
        chosen = Offloaded({module: sizes[module] for module in spread})
        if chosen.bytes <= budget:
            return chosen
    return Offloaded({})


def lock(region: Tensor, owner: object) -> None:
    """Page-lock the region for as long as `owner` lives. `Tensor.pin_memory` would copy it, and round its size up."""
    runtime = torch.cuda.cudart()
    error = runtime.cudaHostRegister(region.data_ptr(), region.nbytes, PORTABLE_AND_MAPPED)
    if int(error):
        raise DoesNotFit(
            f"The host will not lock {log.size_text(region.nbytes)} of memory for this rank's experts "
            f"({runtime.cudaGetErrorString(error)}). Check `ulimit -l` and free memory, or lower --cpu-offload-gb.",
            needed=region.nbytes,
            available=0,
        )
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(region.data_ptr())).atexit = False
