"""Commands for the core. Any thread of rank 0 posts them, and every rank takes the same ones at the same step."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tpinfer.distributed.world import World
from tpinfer.engine.requests import Request
from tpinfer.engine.sequence import RequestId
from tpinfer.engine.transfer import receive_sources, send_sources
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


Command = Add | Reject | Abort | Transferred


class Inbox:
    def __init__(self, world: World) -> None:
        self.world = world
        self.commands: list[Command] = []
        self.changed = threading.Condition()
        #: Whether the last step's sum said that commands wait. If not, a step spends nothing on the inbox.
        self.announced = False
        self.transfers = ThreadPoolExecutor(1)

    def __len__(self) -> int:
        return len(self.commands)

    def put(self, command: Command) -> None:
        if self.world.rank == 0:
            with self.changed:
                self.commands.append(command)
                self.changed.notify()

    def take(self, idle: bool) -> list[Command]:
        if idle:
            self.world.together(self._wait)
        elif not self.announced and self.world.size > 1:
            return []
        with self.changed:
            commands, self.commands, self.announced = self.commands, [], False
        return self.world.broadcast_object(commands)

    def _wait(self) -> None:
        if self.world.rank == 0:
            with self.changed:
                self.changed.wait_for(lambda: self.commands, IDLE_SECONDS)

    def start_transfer(self, command: Add) -> bool:
        """Send any downloads and in-memory media, which only rank 0 has, while steps go on. False if there are none."""
        sources = [source for source in command.request.sources if source.path is None]
        if not sources or self.world.size == 1:
            return False

        def announce(transfer: Future[None]) -> None:
            error = transfer.exception()
            self.put(Reject(command.request_id, explained(error)) if error else Transferred(command.request_id))

        job = send_sources if self.world.rank == 0 else receive_sources
        self.transfers.submit(job, sources, self.world).add_done_callback(announce)
        return True

    def close(self) -> None:
        self.transfers.shutdown()
