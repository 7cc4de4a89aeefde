"""Decode steps recorded once and replayed, all-reduces included: CUDA graphs on a GPU, and a tape on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpinfer import log
from tpinfer.distributed.group import Group
from tpinfer.engine.running.tape import Tape
from tpinfer.errors import first_line
from tpinfer.planner.memory import GRAPH_POOL_BYTES

Step = Callable[[Tensor], Tensor]


class CudaRecorder:
    """Records steps into one memory pool, which they can share since only one runs at a time."""

    name = "CUDA graphs"
    #: A batch is padded to the next of these. A larger one runs eagerly, since launches are a small part of its time.
    sizes = (1, 2, 4, 8, 16, 32, 64)

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.used = 0

    def warm_up(self, step: Step, inputs: Tensor) -> Tensor:
        return step(inputs)

    def record(self, step: Step, inputs: Tensor) -> Callable[[], Tensor]:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < GRAPH_POOL_BYTES - self.used:
            raise MemoryError("the card has too little free memory")
        graph = torch.cuda.CUDAGraph()
        before = torch.cuda.memory_reserved()
        stream = torch.cuda.current_stream()
        try:
            # Thread-local, or NCCL's watchdog thread would break the capture by querying its events.
            with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
                logits = step(inputs)
        finally:
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
        used = self.used + torch.cuda.memory_reserved() - before
        if used > GRAPH_POOL_BYTES:
            raise MemoryError(f"they need more than their {log.size_text(GRAPH_POOL_BYTES)}")
        self.used = used

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


class Graphs:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.kind: Any = CudaRecorder if group.device.type == "cuda" else Tape
        self.failed_sizes: set[int] = set()
        group.world.graphs.add(self)
        self.clear()

    def clear(self) -> None:
        """Graphs hold addresses, so they go when the cache moves."""
        self.recorder: Any = None
        self.recorded: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def run(self, step: Step, inputs: Tensor, padding: tuple[int, ...]) -> Tensor:
        """`step(inputs)`, for `inputs` [fields, batch] on the host. `padding` has the fields of a harmless sequence."""
        batch = inputs.shape[1]
        size = self._size_for(batch)
        if size is None:
            return step(inputs.to(self.group.device))
        if size > batch:
            inputs = torch.cat((inputs, torch.tensor(padding)[:, None].expand(-1, size - batch)), dim=1)
        if size not in self.recorded:
            return self._record(step, inputs.to(self.group.device), size)[:batch]
        fixed, replay = self.recorded[size]
        fixed.copy_(inputs)
        return self.group.launch(replay)[:batch]  # the all-reduces inside pass no Python, so the whole is watched

    def _size_for(self, batch: int) -> int | None:
        """A size that could not be recorded gives way to a larger one that has been."""
        size = next((size for size in self.kind.sizes if size >= batch), None)
        if size in self.failed_sizes:
            return min((size for size in self.recorded if size >= batch), default=None)
        return size

    def _record(self, step: Step, fixed: Tensor, size: int) -> Tensor:
        # The first step at a size runs eagerly, which is also the warm-up. Recording then executes nothing, so
        # recurrent state advances once, and a rank that fails to record leaves no other in a collective.
        self.recorder = self.recorder or self.kind()
        logits = self.recorder.warm_up(step, fixed)
        cause = None
        try:
            self.recorded[size] = fixed, self.recorder.record(step, fixed)
        except (RuntimeError, MemoryError) as error:
            cause = f"on rank {self.group.world.rank}, {first_line(error)}"
        cause = next(filter(None, self.group.all_gather_object(cause)), None)
        if cause:
            sequences = log.plural(size, "sequence")
            if self.group.rank == 0:  # of whichever stage or replica
                log.say(f"Decoding {sequences} goes on without {self.kind.name}, more slowly: {cause}.")
            self.failed_sizes.add(size)
            self.recorded.pop(size, None)
            if not self.recorded:
                self.clear()  # torch cannot use a pool again once its last graph has gone
        else:
            log.detail(f"Recorded {self.kind.name} for {log.plural(size, 'sequence')}.")
        return logits
