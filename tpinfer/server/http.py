"""The thread on which uvicorn runs while the main thread steps the engine."""

import asyncio
import ipaddress
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from tpinfer.engine.generation import StepOutput
from tpinfer.protocol.errors import ApiError
from tpinfer.server.app import create_app
from tpinfer.server.listener import listen
from tpinfer.server.service import Service

#: How long errors are given to reach their clients, when the server ends.
FLUSH_SECONDS = 2


class HttpThread:
    """Its methods are for other threads."""

    def __init__(self, service: Service, listener: socket.socket, on_end: Callable[[], None]) -> None:
        listen(listener, service.options)
        self.service, self.listener, self.on_end = service, listener, on_end
        self.loop = asyncio.new_event_loop()
        config = uvicorn.Config(
            create_app(service), lifespan="off", ws="none", log_config=None, access_log=False, server_header=False
        )
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @property
    def url(self) -> str:
        host, port, *_ = self.listener.getsockname()
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def deliver(self, outputs: list[StepOutput]) -> None:
        self.loop.call_soon_threadsafe(self.service.deliver, outputs)

    def drain(self) -> None:
        """Take no more requests, and end when the open ones have, or when their time is up."""
        self.service.is_draining = self.server.should_exit = True
        seconds, error = self.service.options.shutdown_timeout, self.service.last_error
        self.loop.call_soon_threadsafe(self.loop.call_later, seconds, self._end, error)

    def fail(self) -> None:
        """Give every open request an error, and wait briefly for those to be sent."""
        error = ApiError(503, "The engine has failed, and the server is shutting down.")
        self.loop.call_soon_threadsafe(self._end, error)
        self.thread.join(FLUSH_SECONDS + 1)

    def _end(self, error: ApiError) -> None:
        self.service.end(error)
        self.server.should_exit = True
        self.loop.call_later(FLUSH_SECONDS, self.loop.stop)

    def _run(self) -> None:
        try:
            with suppress(RuntimeError):  # from `loop.stop`, with a client that reads nothing
                self.loop.run_until_complete(self.server.serve([self.listener]))
        finally:
            self.on_end()
