"""What all requests share: the way to the engine and back, and the limits on how much is let in at once."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tpinfer.engine.client import Client
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.request import Request
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.log import MIB
from tpinfer.media.fence import Fence
from tpinfer.options import ServerOptions
from tpinfer.protocol.errors import ApiError
from tpinfer.server import limits
from tpinfer.server.metrics import Metrics
from tpinfer.server.preparing import Preparer
from tpinfer.server.uploads import Uploads

T = TypeVar("T")
EXPIRY_SECONDS = 60


@dataclass
class Mailbox:
    """The outputs for one HTTP request. The engine never waits for them to be read."""

    arrived_at: float
    outputs: asyncio.Queue[StepOutput] = field(default_factory=asyncio.Queue)
    last_token_at: dict[RequestId, float] = field(default_factory=dict)


class Service:
    """It belongs to the event loop's thread."""

    def __init__(
        self,
        client: Client,
        preparer: Preparer,
        options: ServerOptions,
        kv_capacity: int,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.client = client
        self.preparer = preparer
        self.options = options
        self.loop = loop
        self.started_at = int(time.time())
        self.metrics = Metrics(preparer.names[0], client.loads, kv_capacity, lambda: self.num_open)
        #: A thread for each open request, since any of them may be waiting for a URL.
        self.workers = ThreadPoolExecutor(2 * options.max_num_queued_reqs)
        #: Outputs that the engine's threads have left for the event loop.
        self.arrived: deque[tuple[Mailbox, StepOutput]] = deque()
        self.is_wakeup_due = False
        self.uploads = Uploads(options)
        self.task_places = threading.Semaphore(limits.TASKS_AT_ONCE)
        self.num_open = 0
        self.num_body_bytes = 0
        self.is_draining = False
        #: Set when open requests can wait no longer. They then get `last_error`.
        self.has_ended = asyncio.Event()
        self.last_error = ApiError(503, "The server is shutting down.")

    def on_worker(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        return self.loop.run_in_executor(self.workers, job)

    def new_fence(self) -> Fence:
        return Fence(self.options.allowed_local_media_path, self.options.allowed_media_domains, self.uploads.source)

    def drop_expired_uploads(self) -> None:
        self.uploads.drop_expired()
        self.loop.call_later(EXPIRY_SECONDS, self.drop_expired_uploads)

    def trouble(self) -> str | None:
        """Why the server is not healthy."""
        if self.is_draining or self.has_ended.is_set():
            return str(self.last_error)
        watchdog = self.client.world.watchdog
        silent = watchdog.doubtful_ranks() if watchdog else []
        return f"There is no sign of life from rank {', '.join(map(str, silent))}." if silent else None

    def end(self, error: ApiError) -> None:
        self.last_error = error
        self.has_ended.set()

    def require_vacancy(self) -> None:
        if self.is_draining or self.has_ended.is_set():
            raise ApiError(503, "The server is shutting down.")
        most = self.options.max_num_queued_reqs
        if self.num_open >= most:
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
            remedy = "Upload large media to /v1/files, or start the server with a larger --max-body-mib."
            raise ApiError(413, f"The body is larger than the limit of {self.options.max_body_mib:,} MiB. {remedy}")

    @contextmanager
    def answering(self, requests: list[Request], arrived_at: float) -> Iterator[Mailbox]:
        """Submit the requests. Whatever is unfinished when the block ends gives its pages back at the next step."""
        mailbox = Mailbox(arrived_at)
        with closing(self.client.open_call(wants_tokens=True, on_output=partial(self._take, mailbox))) as call:
            for number, request in enumerate(requests):
                call.submit(number, request)
            yield mailbox

    def _take(self, mailbox: Mailbox, output: StepOutput) -> None:
        """Take an output on one of the engine's threads. The event loop is woken once for a whole step's."""
        self.arrived.append((mailbox, output))
        if not self.is_wakeup_due:
            self.is_wakeup_due = True
            self.loop.call_soon_threadsafe(self._hand_out)

    def _hand_out(self) -> None:
        self.is_wakeup_due = False
        now = time.monotonic()
        while self.arrived:
            mailbox, output = self.arrived.popleft()
            if output.token:
                self._time_token(mailbox, output.request_id, now)
            mailbox.outputs.put_nowait(output)

    def _time_token(self, mailbox: Mailbox, sample_id: RequestId, now: float) -> None:
        self.metrics.generation_tokens.inc()
        if sample_id in mailbox.last_token_at:
            self.metrics.next_token.observe(now - mailbox.last_token_at[sample_id])
        else:
            self.metrics.first_token.observe(now - mailbox.arrived_at)
        mailbox.last_token_at[sample_id] = now
