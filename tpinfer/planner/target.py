"""The devices that a job is planned for, and the memory that each rank may use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from tpinfer.distributed import driver, machine
from tpinfer.layout import Layout
from tpinfer.log import GIB, MIB
from tpinfer.options import EngineOptions
from tpinfer.planner.hardware import Hardware

#: What a CUDA context holds before torch allocates anything.
CUDA_CONTEXT_BYTES = 512 * MIB
#: cuBLAS and Triton workspaces and the allocator's rounding; then NCCL's buffers, for each group that a rank is in.
CUDA_WORKSPACE_BYTES, NCCL_BYTES = 512 * MIB, 384 * MIB


@dataclass(frozen=True)
class Target:
    cuda: bool
    limits: tuple[int, ...]
    #: On CPU, what a rank's process holds before it loads weights.
    resident: int = 0
    #: A node's memory, if it is known. Its ranks divide it, so on the CPU more ranks do not bring more.
    host_bytes: int | None = None
    #: On CPU, the most that the options allow one rank.
    rank_cap: int | None = None
    #: Of experts that each rank may keep on the host. With None, each plan takes the least that it needs.
    offload_bytes: int | None = 0
    #: On GPUs, what the limits would be without --gpu-memory-utilization.
    uncapped: tuple[int, ...] = ()
    #: None for tensor parallelism over all the ranks.
    given_layout: Layout | None = None
    #: Each stage's layers, once a job has settled them. Until then they follow from the limits.
    stages: tuple[range, ...] = ()
    #: With equally many ranks on each.
    nodes: int = 1
    #: On GPUs, for estimates of time.
    hardware: Hardware | None = None

    @property
    def ranks(self) -> int:
        return len(self.limits)

    @property
    def ranks_per_node(self) -> int:
        return math.ceil(self.ranks / self.nodes)

    @property
    def layout(self) -> Layout:
        return self.given_layout or Layout(self.ranks)

    @property
    def noun(self) -> str:
        return "GPU" if self.cuda else "rank"

    @property
    def reserve(self) -> int:
        """What each rank holds beside the model, its cache and its activations."""
        if not self.cuda:
            return self.resident
        group_sizes = {self.ranks, self.layout.tp, self.layout.dcp} - {1}
        return CUDA_CONTEXT_BYTES + CUDA_WORKSPACE_BYTES + NCCL_BYTES * len(group_sizes)

    def with_layout(self, layout: Layout) -> "Target":
        """If it has another number of ranks, each is like the smallest of these."""
        target = replace(self, given_layout=layout, stages=())
        ranks = layout.size
        if ranks == self.ranks:
            return target
        limit = min(self.limits)
        if not self.cuda and self.host_bytes:
            share = self.host_bytes // math.ceil(ranks / self.nodes)
            limit = min(share, self.rank_cap or share)
        limits = (limit,) * ranks
        return replace(target, limits=limits, uncapped=(min(self.uncapped),) * ranks if self.uncapped else ())

    def scaled(self, factor: float) -> "Target":
        """With --gpu-memory-utilization so many times as large."""
        return replace(
            self, limits=tuple(min(most, int(own * factor)) for own, most in zip(self.limits, self.uncapped))
        )


def card_target(measure: Callable[[EngineOptions], Sequence[int]], options: EngineOptions) -> Target:
    """`measure` gives each card's limit under the options that it is handed."""
    uncapped = measure(replace(options, gpu_memory_utilization=None)) if options.gpu_memory_utilization else ()
    asked = options.cpu_offload_gb
    offload_bytes = None if isinstance(asked, str) else math.ceil((asked or 0) * GIB)
    return Target(True, tuple(measure(options)), uncapped=tuple(uncapped), offload_bytes=offload_bytes)


def capped(free: int, total: int, options: EngineOptions) -> int:
    """`options` are one rank's."""
    [gibibytes] = options.gpu_memory or [0]
    caps = gibibytes * GIB, (options.gpu_memory_utilization or 0) * total
    return int(min([free, *filter(None, caps)]))


def card_limit(index: int, options: EngineOptions) -> int:
    """What is free now, so that someone else's job is noticed, plus what this process itself holds there."""
    driver.require_match()
    free, total = torch.cuda.mem_get_info(index)
    return capped(min(total, free + CUDA_CONTEXT_BYTES + torch.cuda.memory_reserved(index)), total, options)


def host_memory(running: int) -> tuple[int, int]:
    """Return what this host has for a job, and its total. `running` of the ranks have started and hold some already."""
    free, total = machine.host_memory()
    return free + running * machine.resident_bytes(), total


def host_limit(memory: tuple[int, int], ranks: int, options: EngineOptions) -> int:
    """Return one rank's part of a host's free and total memory."""
    free, total = memory
    return capped(free // ranks, total // ranks, options)


def host_target(limits: tuple[int, ...], resident: int, memory: tuple[int, int], options: EngineOptions) -> Target:
    rank_cap = int(min(options.gpu_memory) * GIB) if options.gpu_memory else None
    usable = host_limit(memory, 1, replace(options, gpu_memory=None))
    return Target(False, limits, resident, host_bytes=usable, rank_cap=rank_cap)
