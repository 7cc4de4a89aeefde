"""The devices that a job is planned for, and the memory that each rank may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from tpinfer.distributed import driver, machine
from tpinfer.log import GIB, MIB
from tpinfer.options import EngineOptions

#: What a CUDA context holds before torch allocates anything.
CUDA_CONTEXT_BYTES = 512 * MIB


@dataclass(frozen=True)
class Target:
    cuda: bool
    limits: tuple[int, ...]
    #: On CPU, what a rank's process holds before it loads weights.
    resident: int = 0
    #: On CPU, memory that the ranks divide between them: more ranks do not bring more of it.
    pooled: int = 0
    #: On GPUs, what the limits would be without --gpu-memory-utilization.
    uncapped: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.limits)

    def with_ranks(self, ranks: int) -> "Target":
        limits = (self.pooled // ranks if self.pooled else min(self.limits),) * ranks
        return replace(self, limits=limits, uncapped=(min(self.uncapped),) * ranks if self.uncapped else ())

    def scaled(self, factor: float) -> "Target":
        """With --gpu-memory-utilization so many times as large."""
        return replace(
            self, limits=tuple(min(most, int(own * factor)) for own, most in zip(self.limits, self.uncapped))
        )


def card_target(measure: Callable[[EngineOptions], Sequence[int]], options: EngineOptions) -> Target:
    """`measure` gives each card's limit under the options that it is handed."""
    uncapped = measure(replace(options, gpu_memory_utilization=None)) if options.gpu_memory_utilization else ()
    return Target(True, tuple(measure(options)), uncapped=tuple(uncapped))


def capped(free: int, total: int, options: EngineOptions) -> int:
    caps = (options.gpu_memory or 0) * GIB, (options.gpu_memory_utilization or 0) * total
    return int(min([free, *filter(None, caps)]))


def card_limit(index: int, options: EngineOptions) -> int:
    """What is free now, so that someone else's job is noticed, plus what this process itself holds there."""
    driver.require_match()
    free, total = torch.cuda.mem_get_info(index)
    return capped(min(total, free + CUDA_CONTEXT_BYTES + torch.cuda.memory_reserved(index)), total, options)


def host_limit(ranks: int, running: int, options: EngineOptions) -> int:
    """One rank's part of this host's memory. `running` of the ranks have started and hold some already."""
    free, total = machine.host_memory()
    return capped((free + running * machine.resident_bytes()) // ranks, total // ranks, options)


def host_target(limits: tuple[int, ...], resident: int, options: EngineOptions) -> Target:
    return Target(False, limits, resident, pooled=0 if options.gpu_memory else sum(limits))
