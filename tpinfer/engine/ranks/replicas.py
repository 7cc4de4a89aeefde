"""Replicas, which step on their own and never wait for each other.

Rank 0 sends each request to one replica's first rank, which sends the outputs back. Rank 0 puts all outputs and
signals in one order and passes them on, so that every rank of the job sees the same.
"""

import threading
from dataclasses import dataclass, replace
from functools import partial

from tpinfer import log
from tpinfer.distributed.channels import Channel, Connection, has_left
from tpinfer.distributed.signals import Signal
from tpinfer.engine.inputs.builder import PREPARED_AHEAD
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.ranks.first_stage import FirstStage, IsWanted
from tpinfer.engine.ranks.inbox import Abort, Add, Reject, Relayed
from tpinfer.engine.ranks.reports import Load, Report, RequestsOnce
from tpinfer.engine.ranks.router import Router
from tpinfer.engine.ranks.transfer import receive_sources, send_sources
from tpinfer.engine.request import Request
from tpinfer.engine.running.executor import Executor
from tpinfer.engine.sampling.guide import GrammarCompiler
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.setup import Setup
from tpinfer.errors import TpinferError


@dataclass(frozen=True)
class _FromReplica:
    """What another replica's first rank tells rank 0 after a step."""

    report: Report
    load: Load
    signal: Signal | None


@dataclass(frozen=True)
class _Left:
    """That rank has closed its connection."""

    rank: int


class _Replica(FirstStage):
    def __init__(self, setup: Setup, executor: Executor, pool_plan: PoolPlan, step_tokens: int, tags: range) -> None:
        super().__init__(setup, executor, pool_plan, step_tokens)
        self.world = setup.world
        self.tag, self.media_tag = tags
        self.sent = RequestsOnce()
        self.received = RequestsOnce()
        #: By replica. Only a replica's first rank has any.
        self.connections: dict[int, Connection] = {}

    def step(self, is_wanted: IsWanted, everywhere: bool) -> Report:
        assert self.world.watchdog
        with self.world.watchdog.watching_itself():
            return super().step(is_wanted, everywhere)

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
        super().close()


class FirstReplica(_Replica):
    """The first stage of the replica that rank 0 is in."""

    def __init__(self, setup: Setup, executor: Executor, pool_plan: PoolPlan, step_tokens: int, tags: range) -> None:
        super().__init__(setup, executor, pool_plan, step_tokens, tags)
        self.router = Router(setup.layout.dp, setup.max_num_seqs + PREPARED_AHEAD)
        #: The replica of each unfinished request.
        self.homes: dict[RequestId, int] = {}
        self.lock = threading.Lock()
        self.other_loads = dict.fromkeys(range(1, setup.layout.dp), Load())
        if self.world.rank == 0:
            for replica in self.other_loads:
                channel = Channel(self.world, setup.layout.stage_ranks(replica, 0).start, self.tag)
                self.connections[replica] = Connection(channel, partial(self._receive, replica, channel.peer))

    def add(self, request_id: RequestId, request: Request) -> None:
        wanted_replica = request.replica
        if request.logits_processors:
            log.note_once("Requests with logits_processors all go to the first replica, whose process has them.")
            wanted_replica = 0
        cache_keys = request.prompt.cache_keys()
        capacity = self.pool_plan.capacity or request.pool_needs.most
        with self.lock:
            replica = self.router.choose(cache_keys, capacity, wanted_replica)
            self.homes[request_id] = replica
            if replica == 0:
                super().add(request_id, request)
                return
            connection = self.connections[replica]
            connection.send(Add(request_id, request))
            connection.send_with(partial(self._send_media, request, connection.peer))

    def abort(self, request_id: RequestId) -> None:
        with self.lock:
            replica = self.homes.get(request_id, 0)
            if replica == 0:
                super().abort(request_id)
            else:
                self.connections[replica].send(Abort(request_id))

    def loads(self) -> list[Load]:
        return [*super().loads(), *self.other_loads.values()]

    def _send_media(self, request: Request, peer: int) -> None:
        if not request.sources_to_send:
            return
        channel = Channel(self.world, peer, self.media_tag)
        try:
            send_sources(request.sources_to_send, [channel])
            channel.send(None)
        except TpinferError as error:
            channel.send(error)

    def _receive(self, replica: int, peer: int, message: _FromReplica | None) -> None:
        """Take a message, on the connection's thread."""
        if message is None:
            self.inbox.put(Relayed(_Left(peer)))
            return
        self.other_loads[replica] = message.load
        self._note_finished(message.report.outputs)
        if self.deliver_early and message.report:
            self.deliver_early(self.received.unpack(message.report).outputs)
            message = replace(message, report=Report())
        if message.report or message.signal:
            self.inbox.put(Relayed(message))

    def _note_finished(self, outputs: tuple[StepOutput, ...]) -> None:
        with self.lock:
            for output in outputs:
                request_id = output.request_id.with_sample(0)
                if output.is_last and request_id in self.homes:
                    self.router.finish(self.homes.pop(request_id))

    def _next_report(self, is_wanted: IsWanted) -> Report:
        """Return this replica's report, joined with what the others have sent."""
        report = super()._next_report(is_wanted)
        self._note_finished(report.outputs)
        outputs = report.outputs
        stop_signal = report.stop_signal
        for message in self.relayed:
            if isinstance(message, _Left):
                raise has_left(message.rank)
            outputs += self.received.unpack(message.report).outputs
            if message.signal and self.world.signals.is_new(message.signal):
                stop_signal = stop_signal or message.signal.number
        self.relayed.clear()
        return Report(outputs, stop_signal)

    def _pass_on(self, report: Report) -> None:
        super()._pass_on(report)
        if report and self.connections:
            packed = self.sent.pack(report)
            for connection in self.connections.values():
                connection.send(packed)


class OtherReplica(_Replica):
    """The first stage of any other replica."""

    def __init__(self, setup: Setup, executor: Executor, pool_plan: PoolPlan, step_tokens: int, tags: range) -> None:
        super().__init__(setup, executor, pool_plan, step_tokens, tags)
        self.grammars = GrammarCompiler(setup.family.prompter)
        self.last_load = Load()
        if setup.stage_group.rank == 0:
            self.connections[0] = Connection(Channel(self.world, 0, self.tag), self._receive)

    def _receive(self, message: Add | Abort | Report | None) -> None:
        """Take a message, on the connection's thread."""
        if isinstance(message, Add):
            self.inbox.put(self._completed(message))
        elif isinstance(message, Abort):
            self.inbox.put(message)
        else:
            self.inbox.put(Relayed(_Left(0) if message is None else message))

    def _completed(self, command: Add) -> Add | Reject:
        """Restore what a request leaves behind when it is pickled: its media and its compiled grammar."""
        request = command.request
        if request.sources_to_send:
            channel = Channel(self.world, 0, self.media_tag)
            receive_sources(request.sources_to_send, channel)
            sending_error = channel.receive()
            if sending_error:
                return Reject(command.request_id, sending_error)
        try:
            form = self.grammars.compile(request.grammar) if request.grammar else None
        except TpinferError as error:
            return Reject(command.request_id, error)
        return Add(command.request_id, replace(request, form=form))

    def _next_report(self, is_wanted: IsWanted) -> Report:
        """Return the next of rank 0's reports, in which this replica's own outputs and signals come back."""
        if not self.relayed:
            self._tell_rank_zero(super()._next_report(is_wanted))
        message = self.relayed.pop(0) if self.relayed else Report()
        if isinstance(message, _Left):
            raise has_left(message.rank)
        return self.received.unpack(message)

    def _tell_rank_zero(self, report: Report) -> None:
        [load] = self.loads()
        if not self.connections or not (report or load != self.last_load):
            return
        signal = Signal(report.stop_signal, self.world.signals.num_stops) if report.stop_signal else None
        self.connections[0].send(_FromReplica(self.sent.pack(Report(report.outputs)), load, signal))
        self.last_load = load
