"""News for a core. Any thread of any of its ranks posts it, and all its ranks take the same news at the same step."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpinfer.distributed.group import Group
from tpinfer.engine.request import Request
from tpinfer.engine.running.vision import Decoded
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.errors import TpinferError


@dataclass(frozen=True)
class Add:
    request_id: RequestId
    request: Request


@dataclass(frozen=True)
class Reject:
    """The request could not be made."""

    request_id: RequestId
    error: TpinferError


@dataclass(frozen=True)
class Abort:
    request_id: RequestId


@dataclass(frozen=True)
class Transferred:
    """Every rank now has the request's media, or else there is an error."""

    request_id: RequestId
    error: TpinferError | None


@dataclass(frozen=True)
class Relayed:
    """A message from another replica, which is not for the core itself."""

    message: Any


Command = Add | Reject | Abort | Transferred | Relayed


class News(NamedTuple):
    commands: list[Command]
    decoded: list[Decoded]
    #: A signal that any of the ranks has had, or 0.
    stop_signal: int


class Inbox:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.signals = group.world.signals
        self.changed = threading.Condition()
        self.commands: list[Command] = []
        self.decoded: list[Decoded] = []
        #: Whether the latest step's all-reduce said that no rank has news.
        self.is_quiet = False

    def put(self, command: Command) -> None:
        """Post a command. Only the first rank's count."""
        if self.group.rank == 0:
            with self.changed:
                self.commands.append(command)
                self.changed.notify()

    def put_decoded(self, news: Decoded) -> None:
        with self.changed:
            self.decoded.append(news)
            self.changed.notify()

    def has_news(self) -> bool:
        return bool(self.commands or self.decoded or self.signals.pending)

    def announce(self, any_rank_has_news: bool) -> None:
        self.is_quiet = not any_rank_has_news

    def take(self, wait_seconds: float) -> News:
        """Return every rank's news. All call this together, and the first may wait that long for some."""
        if self.is_quiet:
            self.is_quiet = False
            return News([], [], 0)
        with self.changed:
            if wait_seconds and self.group.rank == 0:
                self.changed.wait_for(self.has_news, wait_seconds)
            commands = self.commands
            decoded = self.decoded
            self.commands = []
            self.decoded = []
        # Requests are large and a gather pads every rank's part to the largest, so they are broadcast apart.
        has_commands, decoded_by_rank, signals = zip(
            *self.group.all_gather_object((bool(commands), decoded, self.signals.pending))
        )
        if any(has_commands):
            commands = self.group.broadcast_object(commands)
        return News(commands, [news for of_rank in decoded_by_rank for news in of_rank], max(signals))
