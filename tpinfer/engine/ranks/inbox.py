"""Commands for a core. Any thread of its first rank posts them, and all its ranks take the same ones at one step."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tpinfer.distributed.channels import Channel
from tpinfer.distributed.group import Group
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.ranks.transfer import receive_sources, send_sources
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.errors import TpinferError, explained

#: How long idle ranks wait for a command before they check for a signal.
IDLE_SECONDS = 0.25


@dataclass(frozen=True)
class Add:
    request_id: RequestId
    request: Request


@dataclass(frozen=True)
class Reject:
    """The request could not be made, or its media could not be sent."""

    request_id: RequestId
    error: TpinferError


@dataclass(frozen=True)
class Abort:
    request_id: RequestId


@dataclass(frozen=True)
class Transferred:
    """Every rank now has the request's media."""

    request_id: RequestId


@dataclass(frozen=True)
class Relayed:
    """From another replica, and not for the core itself."""

    message: Any


Command = Add | Reject | Abort | Transferred | Relayed


class Inbox:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.commands: list[Command] = []
        self.changed = threading.Condition()
        #: Whether the last step's sum said that commands wait. If not, a step spends nothing on the inbox.
        self.announced = False
        self.transfers = ThreadPoolExecutor(1)

    def __len__(self) -> int:
        return len(self.commands)

    def put(self, command: Command) -> None:
        if self.group.rank == 0:
            with self.changed:
                self.commands.append(command)
                self.changed.notify()

    def take(self, idle: bool) -> list[Command]:
        if idle:
            self.group.together(self._wait)
        elif not self.announced and self.group.size > 1:
            return []
        with self.changed:
            commands, self.commands, self.announced = self.commands, [], False
        return self.group.broadcast_object(commands)

    def _wait(self) -> None:
        if self.group.rank == 0:
            with self.changed:
                self.changed.wait_for(lambda: self.commands, IDLE_SECONDS)

    def start_transfer(self, command: Add) -> bool:
        """Send the media that only the first rank has, while steps go on. False if there is none."""
        sources, (first, *others) = command.request.sources_to_send, self.group.ranks
        if not sources or not others:
            return False

        def announce(transfer: Future[None]) -> None:
            error = transfer.exception()
            self.put(Reject(command.request_id, explained(error)) if error else Transferred(command.request_id))

        world = self.group.world
        if self.group.rank == 0:
            transfer = self.transfers.submit(send_sources, sources, [Channel(world, rank) for rank in others])
        else:
            transfer = self.transfers.submit(receive_sources, sources, Channel(world, first))
        transfer.add_done_callback(announce)
        return True

    def close(self) -> None:
        self.transfers.shutdown()
