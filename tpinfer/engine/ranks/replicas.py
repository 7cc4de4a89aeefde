"""Replicas step on their own, and never wait for each other.

Rank 0 sends each request to one replica's first rank, which sends the outputs back. Rank 0 puts all outputs and
signals in one order and passes them on, so that every rank of the job sees the same.
"""

import threading
from collections import deque
from dataclasses import dataclass, replace
from functools import partial

from tpinfer import log
from tpinfer.distributed.channels import Channel, Connection, has_left
from tpinfer.engine.core import Core
from tpinfer.engine.inputs.requests import PREPARED_AHEAD, Request
from tpinfer.engine.ranks.first_stage import FirstStage, IsWanted
from tpinfer.engine.ranks.inbox import Abort, Add, Reject, Relayed
from tpinfer.engine.ranks.reports import Load, Report, RequestsOnce
from tpinfer.engine.ranks.router import Router
from tpinfer.engine.ranks.transfer import receive_sources, send_sources
from tpinfer.engine.sampling.guide import GrammarCompiler
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.setup import Setup
from tpinfer.errors import TpinferError


@dataclass(frozen=True)
class _FromReplica:
    report: Report
    load: Load
    #: The stops that it had been told of. Its signal is old news if there has been another since.
    num_stops: int


@dataclass(frozen=True)
class _Left:
    rank: int


class _Replica(FirstStage):
    def __init__(self, core: Core, setup: Setup, tags: range) -> None:
        super().__init__(core)
        self.world, self.leads = setup.world, setup.stage_group.rank == 0
        self.tag, self.media_tag = tags
        self.sent, self.received = RequestsOnce(), RequestsOnce()
        self.connections: dict[int, Connection] = {}
        self.num_stops = 0

    def step(self, is_wanted: IsWanted, everywhere: bool) -> Report:
        assert self.world.watchdog
        with self.world.watchdog.watching_itself():
            report = super().step(is_wanted, everywhere)
        self.num_stops += bool(report.stop_signal)
        return report

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
        super().close()


class FirstReplica(_Replica):
    def __init__(self, core: Core, setup: Setup, tags: range) -> None:
        super().__init__(core, setup, tags)
        self.router, self.lock = Router(setup.layout.dp, setup.max_num_seqs + PREPARED_AHEAD), threading.Lock()
        self.homes: dict[RequestId, int] = {}
        self.other_loads = dict.fromkeys(range(1, setup.layout.dp), Load())
        for replica in self.other_loads if self.leads else ():
            channel = Channel(self.world, setup.layout.stage_ranks(replica, 0).start, self.tag)
            self.connections[replica] = Connection(channel, partial(self._receive, replica, channel.peer))

    def add(self, request_id: RequestId, request: Request) -> None:
        if request.logits_processors:
            log.note_once("Requests with logits_processors all go to the first replica, whose process has them.")
        cache_keys, wanted = request.prompt.cache_keys(), 0 if request.logits_processors else request.replica
        with self.lock:
            replica = self.homes[request_id] = self.router.choose(cache_keys, request.kv_capacity, wanted)
            if connection := self.connections.get(replica):
                connection.send(Add(request_id, request))
                connection.send_with(partial(self._send_media, request, connection.peer))
            else:
                super().add(request_id, request)

    def abort(self, request_id: RequestId) -> None:
        with self.lock:
            if connection := self.connections.get(self.homes.get(request_id, 0)):
                connection.send(Abort(request_id))
            else:
                super().abort(request_id)

    def loads(self) -> list[Load]:
        return [*super().loads(), *self.other_loads.values()]

    def _send_media(self, request: Request, peer: int) -> None:
        if sources := request.sources_to_send:
            channel = Channel(self.world, peer, self.media_tag)
            try:
                send_sources(sources, [channel])
                channel.send(None)
            except TpinferError as error:
                channel.send(error)

    def _receive(self, replica: int, peer: int, message: _FromReplica | None) -> None:
        """On the connection's thread."""
        if message is None:
            self.core.inbox.put(Relayed(_Left(peer)))
            return
        self.other_loads[replica] = message.load
        self._note_finished(message.report)
        if self.deliver_early and message.report.outputs:
            self.deliver_early(list(self.received.unpack(message.report).outputs))
            message = replace(message, report=Report((), message.report.stop_signal))
        if message.report:
            self.core.inbox.put(Relayed(message))

    def _note_finished(self, report: Report) -> None:
        with self.lock:
            for output in report.outputs:
                key = output.request_id._replace(sample=0)
                if output.is_last and key in self.homes:
                    self.router.finish(self.homes.pop(key))

    def _next_report(self, is_wanted: IsWanted) -> Report:
        own = super()._next_report(is_wanted)
        self._note_finished(own)
        outputs, stop_signal = own.outputs, own.stop_signal
        for message in self.core.take_relayed():
            if isinstance(message, _Left):
                raise has_left(message.rank)
            outputs += self.received.unpack(message.report).outputs
            if message.num_stops == self.num_stops:
                stop_signal = stop_signal or message.report.stop_signal
        return Report(outputs, stop_signal)

    def _pass_on(self, report: Report) -> None:
        super()._pass_on(report)
        if report and self.connections:
            packed = self.sent.pack(report)
            for connection in self.connections.values():
                connection.send(packed)


class OtherReplica(_Replica):
    def __init__(self, core: Core, setup: Setup, tags: range) -> None:
        super().__init__(core, setup, tags)
        self.grammars = GrammarCompiler(setup.family.prompter)
        self.from_first: deque[Report | _Left] = deque()
        self.last_load = Load()
        if self.leads:
            self.connections[0] = Connection(Channel(self.world, 0, self.tag), self._receive)

    def _receive(self, message: Add | Abort | Report | None) -> None:
        """On the connection's thread."""
        if isinstance(message, Add):
            self.core.inbox.put(self._completed(message))
        elif isinstance(message, Abort):
            self.core.inbox.put(message)
        else:
            self.core.inbox.put(Relayed(_Left(0) if message is None else message))

    def _completed(self, command: Add) -> Add | Reject:
        """With what a request leaves behind when it is pickled."""
        request_id, request = command.request_id, command.request
        if sources := request.sources_to_send:
            channel = Channel(self.world, 0, self.media_tag)
            receive_sources(sources, channel)
            if error := channel.receive():
                return Reject(request_id, error)
        try:
            matcher = self.grammars.compile(request.grammar) if request.grammar else None
        except TpinferError as error:
            return Reject(request_id, error)
        return Add(request_id, replace(request, matcher=matcher))

    def _next_report(self, is_wanted: IsWanted) -> Report:
        """One of rank 0's reports, in which this replica's own outputs come back."""
        if not self.from_first:
            self._tell_first(super()._next_report(is_wanted))
            self.from_first += self.core.take_relayed()
        message = self.from_first.popleft() if self.from_first else Report()
        if isinstance(message, _Left):
            raise has_left(message.rank)
        return self.received.unpack(message)

    def _tell_first(self, report: Report) -> None:
        if report.stop_signal:
            self.world.stop_signal = 0  # it steps on, until rank 0 says where all are to stop
        [load] = self.loads()
        if self.leads and (report or load != self.last_load):
            self.connections[0].send(_FromReplica(self.sent.pack(report), load, self.num_stops))
            self.last_load = load
