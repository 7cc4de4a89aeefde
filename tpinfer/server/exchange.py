"""One completion, from the first byte of its body to the last of its answer."""

import asyncio
import json
import re
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from tpinfer import log
from tpinfer.engine.outputs.detokenizer import Transcripts
from tpinfer.engine.outputs.results import Delta, Result
from tpinfer.errors import OutOfMemory, OutOfResources, explained, shortage_behind
from tpinfer.media.fence import Fence
from tpinfer.protocol.errors import ApiError, is_clients_fault
from tpinfer.protocol.requests import Body, StreamOptions
from tpinfer.protocol.responses import Json, token_counts, usage
from tpinfer.server import limits
from tpinfer.server.preparing import Prepared
from tpinfer.server.service import Mailbox, Service

T = TypeVar("T")
#: nginx's status for a client that left, which only the log sees.
HUNG_UP = 499
#: One may carry a password or a signature, so none is logged.
URL = re.compile(r"\w+://\S+")
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def error_response(error: ApiError) -> Response:
    headers = {"Retry-After": str(limits.RETRY_AFTER_SECONDS)} if error.status in (429, 503) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(error.body(), error.status, headers)


class Exchange(Response):
    """It reads the request too, so that the body's limits hold before it is in memory."""

    def __init__(self, service: Service, shape: type[Body]) -> None:
        super().__init__()
        self.service = service
        self.shape = shape
        self.arrived_at = time.monotonic()
        self.has_begun = False
        self.results: dict[int, Result] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        status = 200
        try:
            await _unless(self._run(), self._server_ended())
        except Exception as failure:
            error = failure if isinstance(failure, ApiError) else _internal(failure)
            status = error.status
            with suppress(ApiError):
                await self._report(error)
        self._log(status)

    async def _run(self) -> None:
        service = self.service
        service.require_vacancy()
        with ExitStack() as stack:
            with service.body_buffer() as body:
                await _within(limits.BODY_SECONDS, self._read(body), ApiError(408, "The body took too long to arrive."))
                stack.enter_context(service.place_in_queue())  # only now, so that a slow upload takes nobody's
                prepared = await _unless(self._prepare(body), self._hung_up())
            del body
            mailbox = stack.enter_context(service.answering(prepared.requests, self.arrived_at))
            answer = (
                self._stream(prepared, prepared.stream, mailbox) if prepared.stream else self._whole(prepared, mailbox)
            )
            await _unless(answer, self._hung_up())
        await self._write({"type": "http.response.body", "body": b""})

    async def _read(self, body: bytearray) -> None:
        headers = Headers(scope=self.scope)
        # A web page may post a form to any address without asking first, but not JSON.
        if "origin" in headers and not headers.get("content-type", "").startswith("application/json"):
            raise ApiError(400, "The Content-Type must be application/json.")
        self.service.check_body_size(int(headers.get("content-length", 0)))
        while True:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ApiError(HUNG_UP, "The client hung up.")
            self.service.add_to_body(body, message.get("body", b""))
            if not message.get("more_body"):
                return

    async def _prepare(self, body: bytearray) -> Prepared:
        service = self.service
        options = service.options
        too_slow = ApiError(400, f"The request and its media were not read in {limits.FETCH_SECONDS:g} s.", "messages")
        with closing(Fence(options.allowed_local_media_path, options.allowed_media_domains)) as fence:
            work = self._on_worker(lambda: service.preparer.prepare(self.shape, body, fence))
            return await _within(limits.FETCH_SECONDS, work, too_slow)

    async def _deltas(self, prepared: Prepared, mailbox: Mailbox) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each delta with the number of its prompt."""
        detokenizer = self.service.client.detokenizer
        transcripts: list[Transcripts] = [{} for _ in prepared.requests]
        while len(self.results) < len(prepared.requests):
            output = await mailbox.outputs.get()
            if output.error and is_clients_fault(output.error):
                raise prepared.wording.error(output.error)
            number = output.request_id.number
            with log.collecting() as notes:
                delta = detokenizer.delta(output, transcripts[number])
            prepared.notes.extend(map(prepared.wording.note, notes))
            if delta.result:
                self.results[number] = delta.result
                self.service.metrics.record(delta.result, time.monotonic() - self.arrived_at)
            yield number, delta

    async def _whole(self, prepared: Prepared, mailbox: Mailbox) -> None:
        async for _ in self._deltas(prepared, mailbox):
            pass
        results = [result for _, result in sorted(self.results.items())]
        content = await self._on_worker(lambda: _encoded(prepared.reply.whole(results) | _take_notes(prepared)))
        await self._begin([(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))])
        await self._write({"type": "http.response.body", "body": content, "more_body": True})

    async def _stream(self, prepared: Prepared, options: StreamOptions, mailbox: Mailbox) -> None:
        """The headers wait for the first token, so that media which proves damaged still gets a 400."""
        num_prompt_tokens = sum(len(request.prompt) for request in prepared.requests)
        num_generated = 0
        async for number, delta in self._deltas(prepared, mailbox):
            num_generated += delta.token_id is not None
            if not self.has_begun:
                await self._begin(STREAM_HEADERS)
            for chunk in prepared.reply.chunks(number, delta):
                if options.include_usage:
                    so_far = token_counts(num_prompt_tokens, num_generated)
                    chunk["usage"] = so_far if options.continuous_usage_stats else None
                await self._event(_encoded(chunk | _take_notes(prepared)))
        if options.include_usage:
            await self._event(_encoded(prepared.reply.chunk([]) | {"usage": usage(list(self.results.values()))}))
        await self._event(b"[DONE]")

    async def _report(self, error: ApiError) -> None:
        if error.status == HUNG_UP:
            return
        if not self.has_begun:
            await error_response(error)(self.scope, self.receive, self._write)
            return
        await self._event(_encoded(error.body()))
        await self._event(b"[DONE]")
        await self._write({"type": "http.response.body", "body": b""})

    def _log(self, status: int) -> None:
        """Counts and times alone: nothing that a client wrote."""
        route = self.scope["route"].path
        self.service.metrics.responses.labels(route, f"{status // 100}xx").inc()
        if self.service.options.disable_uvicorn_access_log:
            return
        counts = usage(list(self.results.values()))
        tokens = (
            f", {counts['prompt_tokens']:,} tokens in and {counts['completion_tokens']:,} out" if self.results else ""
        )
        log.note(f"POST {route} {status} in {time.monotonic() - self.arrived_at:.2f} s{tokens}")

    # Waiting

    async def _hung_up(self) -> ApiError:
        await self.receive()  # the body has been read, so only a disconnect can follow
        return ApiError(HUNG_UP, "The client hung up.")

    async def _server_ended(self) -> ApiError:
        await self.service.has_ended.wait()
        last = self.service.last_error
        return ApiError(last.status, str(last))

    def _on_worker(self, job: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self.service.workers, job)

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_begun = True
        await self._write({"type": "http.response.start", "status": 200, "headers": headers})

    async def _event(self, data: bytes) -> None:
        await self._write({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": True})

    async def _write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(limits.READER_SECONDS):
                await self.send(message)
        except OSError:  # of which a timeout is one
            raise ApiError(HUNG_UP, "The client stopped reading.") from None


async def _unless(work: Coroutine[Any, Any, T], interruption: Coroutine[Any, Any, ApiError]) -> T:
    """The result of `work`. If `interruption` ends first, the work is cancelled and that error is raised."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(interruption)
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise watching.result()
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)


async def _within(seconds: float, work: Awaitable[T], error: ApiError) -> T:
    try:
        return await asyncio.wait_for(work, seconds)
    except TimeoutError:
        raise error from None


def _internal(failure: Exception) -> ApiError:
    if log.verbose:
        traceback.print_exception(failure)
    log.note(f"error: A request failed: {URL.sub('(a URL)', str(explained(failure)))}")
    if isinstance(failure, OutOfMemory | OutOfResources) or shortage_behind(failure):
        return ApiError(503, "The server is short of memory, files or disk. Try again.", code="overloaded")
    return ApiError(500, "The server failed to answer. Its log has the cause.")


def _take_notes(prepared: Prepared) -> Json:
    notes = prepared.notes[:]
    prepared.notes.clear()
    return {"notes": notes} if notes else {}


def _encoded(value: Json) -> bytes:
    # In ASCII, since some clients split a stream at any of Unicode's line ends.
    return json.dumps(value, separators=(",", ":")).encode()
