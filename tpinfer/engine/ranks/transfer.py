"""Sends media that only one rank has to other ranks. It runs on a thread of its own, so that steps go on meanwhile."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tpinfer.distributed.channels import Channel
from tpinfer.engine.ranks.inbox import Inbox, Transferred
from tpinfer.engine.request import Request
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.errors import OutOfResources, TpinferError, explained
from tpinfer.media.source import Source, chunks
from tpinfer.media.spool import spool

#: What follows a source's last chunk.
END = b""


class Transfers:
    """Sends each request's media from a stage's first rank to its others, one request after another."""

    def __init__(self, inbox: Inbox) -> None:
        self.inbox = inbox
        self.group = inbox.group
        self.thread = ThreadPoolExecutor(1)
        #: On the first rank, a flag that ends each unfinished transfer.
        self.cancelled: dict[RequestId, threading.Event] = {}

    def start(self, request_id: RequestId, request: Request) -> bool:
        """Start to send or to receive. The inbox gets `Transferred` at the end. False if there is no need."""
        sources = request.sources_to_send
        if not sources or self.group.size == 1:
            return False
        if self.group.rank == 0:
            self.cancelled[request_id] = threading.Event()
            self.thread.submit(self._send, request_id, sources)
        else:
            self.thread.submit(receive_sources, sources, Channel(self.group.world, self.group.ranks[0]))
        return True

    def cancel(self, request_id: RequestId) -> None:
        flag = self.cancelled.get(request_id)
        if flag:
            flag.set()

    def close(self) -> None:
        self.thread.shutdown()

    def _send(self, request_id: RequestId, sources: list[Source]) -> None:
        channels = [Channel(self.group.world, rank) for rank in self.group.ranks[1:]]
        failure = None
        try:
            send_sources(sources, channels, self.cancelled[request_id].is_set)
        except Exception as error:
            failure = explained(error)
        del self.cancelled[request_id]
        self.inbox.put(Transferred(request_id, failure))


def send_sources(
    sources: list[Source], channels: Sequence[Channel], is_cancelled: Callable[[], bool] = lambda: False
) -> None:
    """Send every source on every channel, and return once they have all been received."""
    errors: list[TpinferError | None] = []
    for source in sources:
        try:
            with source.open() as file:
                for chunk in chunks(file):
                    if is_cancelled():
                        break
                    _send_to_all(chunk, channels)
        except (OSError, TpinferError) as error:
            errors.append(OutOfResources(f"{source.name} could not be read again: {error}"))
        _send_to_all(END, channels)
        errors += [channel.receive() for channel in channels]
    for first_error in filter(None, errors):
        raise first_error


def receive_sources(sources: list[Source], channel: Channel) -> None:
    """Keep each source's content on this rank, and tell the sender of any that could not be kept."""
    for source in sources:
        incoming = iter(channel.receive, END)
        error = None
        try:
            if source.spooled is None or source.spooled.size != source.size:  # else another request may be reading it
                source.spooled = spool(incoming)
        except OSError as cause:
            where = f"Rank {channel.world.rank} on {channel.world.host}"
            error = OutOfResources(f"{where} could not keep {source.name} in TMPDIR: {cause.strerror}.")
        for _ in incoming:  # the rest is sent all the same
            pass
        channel.send(error)


def _send_to_all(chunk: bytes, channels: Sequence[Channel]) -> None:
    for channel in channels:
        channel.send(chunk)
