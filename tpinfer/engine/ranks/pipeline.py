"""Batches go round a ring of stages, and come back to the first, which has the head and samples.

Each rank talks only to its counterparts in the stages before and after. Messages pass through host memory: a send
then never waits for its receiver, where two GPUs that send to each other through NCCL can deadlock.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tpinfer.distributed.channels import Channel, Connection
from tpinfer.distributed.group import Group
from tpinfer.engine.generation import StepOutput
from tpinfer.engine.ranks.reports import Report, RequestsOnce
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.scheduling.batches import Batch, CacheUpdate, DecodeBatch, PrefillBatch
from tpinfer.engine.setup import Setup
from tpinfer.errors import TpinferError


@dataclass(frozen=True)
class Slice:
    """Every rank of a stage has the whole of a tensor, so each sends a slice, and the next stage gathers them."""

    shape: tuple[int, ...]
    content: bytearray

    @classmethod
    def of(cls, tensor: Tensor, group: Group) -> "Slice":
        padded = F.pad(tensor.flatten(), (0, -tensor.numel() % group.size))
        own = group.wait(padded.view(group.size, len(padded) // group.size)[group.rank].cpu)
        return cls(tuple(tensor.shape), bytearray(own.view(torch.uint8).numpy()))

    def gathered(self, group: Group, dtype: torch.dtype) -> Tensor:
        if not self.content:
            return torch.empty(self.shape, dtype=dtype, device=group.device)
        own = torch.frombuffer(self.content, dtype=dtype).to(group.device)
        return group.communicator.all_gather(own).flatten()[: math.prod(self.shape)].view(self.shape)


@dataclass(frozen=True)
class Work:
    """One batch on its way round. With no batch, it only collects signals."""

    updates: tuple[CacheUpdate, ...] = ()
    batch: Batch | None = None
    use_graphs: bool = False
    hidden: Slice | None = None
    #: For as far as there are layers that add them.
    features: Slice | None = None
    #: Of a stage's prefill. The stages after it then run nothing.
    error: TpinferError | None = None
    stop_signal: int = 0
    #: Each stage adds its own, but not after a decode step, which adds little to a peak and is kept quick.
    memory: tuple[dict[str, int], ...] = ()


class _Ring:
    """One rank's place in it."""

    def __init__(self, setup: Setup, runner: Runner, tags: range) -> None:
        """`tags` has one for the messages that each stage sends."""
        self.runner, self.world, self.group = runner, setup.world, setup.stage_group
        layout, position = setup.layout, setup.position
        before, after = ((position.stage + step) % layout.pp for step in (-1, 1))

        def connect(stage: int, tag: int) -> Connection:
            return Connection(Channel(self.world, layout.rank(position._replace(stage=stage)), tag))

        self.previous, self.next = connect(before, tags[before]), connect(after, tags[position.stage])
        self.is_last = after == 0
        self.passes_features = not self.is_last and setup.family.encoder.reaches(setup.target.stages[after].start)
        self.requests = RequestsOnce()
        #: By row. A sequence's pages are sent only when they have changed.
        self.page_tables: dict[int, tuple[int, ...]] = {}

    def close(self) -> None:
        self.next.close()
        self.previous.close()

    def _gathered(self, part: Slice | None) -> Tensor:
        assert part
        return part.gathered(self.group, self.runner.blueprint.dtype)


class Pipeline(_Ring):
    """The later stages, as the first stage's core sees them. Batches come back in the order in which they left."""

    def __init__(self, setup: Setup, runner: Runner, tags: range) -> None:
        super().__init__(setup, runner, tags)
        self.num_stages = setup.layout.pp
        #: They go with the next batch, since one that fails here is never sent.
        self.updates: list[CacheUpdate] = []
        self.num_away = 0
        #: Of those, the batches that left before the latest stop. Any signal that they bring has been obeyed.
        self.num_stale = 0
        #: Of this rank's counterpart in each later stage.
        self.later_memory: tuple[dict[str, int], ...] = ()

    def send(self, batch: Batch, hidden: Tensor, features: Sequence[Tensor], use_graphs: bool) -> None:
        passed = Slice.of(torch.cat(list(features)), self.group) if features and self.passes_features else None
        self.next.send(
            Work(tuple(self.updates), self._thinned(batch), use_graphs, Slice.of(hidden, self.group), passed)
        )
        self.updates.clear()
        self.num_away += 1

    def receive(self) -> Tensor | TpinferError:
        """The head's input for the oldest batch."""
        work = self._receive()
        return work.error or self._gathered(work.hidden)

    def collect_signals(self) -> None:
        """While no batch is away. It also shows the later stages that this one is alive."""
        self.next.send(Work())
        self.num_away += 1
        self._receive()

    def announce(self, report: Report) -> None:
        if report:
            self.next.send(self.requests.pack(report))
        if report.stop_signal:
            self.num_stale = self.num_away

    def _receive(self) -> Work:
        work: Work = self.previous.receive()
        if work.stop_signal and not self.num_stale:
            self.world.stop_signal = work.stop_signal
        self.later_memory = work.memory or self.later_memory
        self.num_away, self.num_stale = self.num_away - 1, max(0, self.num_stale - 1)
        return work

    def _thinned(self, batch: Batch) -> Batch:
        if isinstance(batch, PrefillBatch):
            return batch
        tokens = [own._replace(pages=()) if self.page_tables.get(own.row) is own.pages else own for own in batch.tokens]
        self.page_tables |= {token.row: token.pages for token in batch.tokens}
        return replace(batch, tokens=tuple(tokens))


class LaterStage(_Ring):
    """It decides nothing: it runs the batches that reach it, and hears of the outputs from the first stage."""

    def step(self, is_wanted: Callable[[StepOutput], bool], everywhere: bool) -> Report:
        message = self.previous.receive()
        if isinstance(message, Work):
            self.next.send(self._passed_on(message))
            return Report()
        if not self.is_last:
            self.next.send(message)
        return self.requests.unpack(message)

    def _passed_on(self, work: Work) -> Work:
        for update in work.updates:
            self.runner.update_cache(update)
        if work.batch and not work.error:
            work = self._run(work, work.batch)
        stop_signal = work.stop_signal or self.world.stop_signal
        memory = () if isinstance(work.batch, DecodeBatch) else (*work.memory, self.runner.memory())
        if self.is_last:
            return Work(hidden=work.hidden, error=work.error, stop_signal=stop_signal, memory=memory)
        features = work.features if self.passes_features else None
        return replace(work, features=features, stop_signal=stop_signal, memory=memory)

    @torch.inference_mode()
    def _run(self, work: Work, batch: Batch) -> Work:
        hidden = self._gathered(work.hidden)
        if isinstance(batch, DecodeBatch):
            hidden = self.runner.decode(self._with_pages(batch), work.use_graphs, hidden)
        else:
            features = [self._gathered(work.features)] if work.features else []
            try:
                hidden = self.runner.prefill(batch, features, hidden)
            except TpinferError as error:
                return replace(work, hidden=None, error=error)
        return replace(work, hidden=Slice.of(hidden, self.group))

    def _with_pages(self, batch: DecodeBatch) -> DecodeBatch:
        self.page_tables |= {token.row: token.pages for token in batch.tokens if token.pages}
        return replace(batch, tokens=tuple(own._replace(pages=self.page_tables[own.row]) for own in batch.tokens))
