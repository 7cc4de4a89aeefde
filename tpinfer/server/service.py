"""What all requests share: the way to the core and back, and the limits on how much is let in at once."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from tpinfer.engine.client import Client
from tpinfer.engine.generation import StepOutput
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.log import MIB
from tpinfer.options import ServerOptions
from tpinfer.protocol.errors import ApiError
from tpinfer.server import limits
from tpinfer.server.metrics import Metrics
from tpinfer.server.preparing import Preparer


@dataclass
class Mailbox:
    """The outputs for one HTTP request. The engine never waits for them to be read."""

    arrived_at: float
    #: The numbers of its prompts that the core still has.
    unfinished: set[int]
    outputs: asyncio.Queue[StepOutput] = field(default_factory=asyncio.Queue)
    last_token_at: dict[RequestId, float] = field(default_factory=dict)


class Service:
    """It belongs to the event loop's thread."""

    def __init__(self, client: Client, preparer: Preparer, options: ServerOptions, kv_capacity: int) -> None:
        self.engine, self.world, self.detokenizer = client.first_stage, client.world, client.detokenizer
        self.preparer, self.options, self.started_at = preparer, options, int(time.time())
        self.metrics = Metrics(preparer.names[0], self.engine.loads, kv_capacity, lambda: self.num_open)
        #: A thread for each open request, since any of them may be waiting for a URL.
        self.workers = ThreadPoolExecutor(2 * options.max_num_queued_reqs)
        self.mailboxes: dict[int, Mailbox] = {}
        self.call_numbers = itertools.count()
        self.num_open = self.num_body_bytes = 0
        self.is_draining = False
        #: Set when open requests can wait no longer. They then get `last_error`.
        self.has_ended = asyncio.Event()
        self.last_error = ApiError(503, "The server is shutting down.")

    def trouble(self) -> str | None:
        """Why the server is not healthy."""
        if self.is_draining or self.has_ended.is_set():
            return str(self.last_error)
        silent = self.world.watchdog.doubtful_ranks() if self.world.watchdog else []
        return f"There is no sign of life from rank {', '.join(map(str, silent))}." if silent else None

    def end(self, error: ApiError) -> None:
        self.last_error = error
        self.has_ended.set()

    def require_vacancy(self) -> None:
        if self.is_draining or self.has_ended.is_set():
            raise ApiError(503, "The server is shutting down.")
        if self.num_open >= (most := self.options.max_num_queued_reqs):
            raise ApiError(429, f"The queue is full, with {most:,} requests running or waiting.", code="queue_full")

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        self.require_vacancy()
        self.num_open += 1
        try:
            yield
        finally:
            self.num_open -= 1

    @contextmanager
    def body_buffer(self) -> Iterator[bytearray]:
        """It is filled by `add_to_body`."""
        body = bytearray()
        try:
            yield body
        finally:
            self.num_body_bytes -= len(body)

    def add_to_body(self, body: bytearray, more: bytes) -> None:
        self.check_body_size(len(body) + len(more))
        if self.num_body_bytes + len(more) > limits.BODIES_AT_ONCE * self.options.max_body_mib * MIB:
            raise ApiError(429, "Too many large requests are arriving at once.", code="queue_full")
        body += more
        self.num_body_bytes += len(more)

    def check_body_size(self, size: int) -> None:
        if size > self.options.max_body_mib * MIB:
            raise ApiError(413, f"The body is larger than the limit of {self.options.max_body_mib:,} MiB.")

    @contextmanager
    def answering(self, requests: list[Request], arrived_at: float) -> Iterator[Mailbox]:
        """Whatever is unfinished when the block ends gives its pages back at the next step."""
        call = next(self.call_numbers)
        mailbox = self.mailboxes[call] = Mailbox(arrived_at, set(range(len(requests))))
        for number, request in enumerate(requests):
            self.engine.add(RequestId(call, number), request)
        try:
            yield mailbox
        finally:
            del self.mailboxes[call]
            for number in mailbox.unfinished:
                self.engine.abort(RequestId(call, number))

    def deliver(self, outputs: list[StepOutput]) -> None:
        now = time.monotonic()
        for output in outputs:
            if (mailbox := self.mailboxes.get(output.request_id.call)) is None:
                continue
            if output.token:
                self._time_token(mailbox, output.request_id, now)
            if output.is_last:
                mailbox.unfinished.discard(output.request_id.number)
            mailbox.outputs.put_nowait(output)

    def _time_token(self, mailbox: Mailbox, sample_id: RequestId, now: float) -> None:
        self.metrics.generation_tokens.inc()
        if sample_id in mailbox.last_token_at:
            self.metrics.next_token.observe(now - mailbox.last_token_at[sample_id])
        else:
            self.metrics.first_token.observe(now - mailbox.arrived_at)
        mailbox.last_token_at[sample_id] = now
