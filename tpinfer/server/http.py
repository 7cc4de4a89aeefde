"""The thread on which uvicorn runs while the main thread steps the engine."""

import asyncio
import ipaddress
import logging
import signal
import socket
import sys
import threading
from contextlib import suppress

import uvicorn

from tpinfer import log
from tpinfer.distributed import watchdog
from tpinfer.engine.client import Client
from tpinfer.errors import Stopped, TpinferError
from tpinfer.options import ServerOptions
from tpinfer.protocol.errors import ApiError
from tpinfer.server.app import create_app
from tpinfer.server.listener import listen
from tpinfer.server.planning import ServerPlan
from tpinfer.server.preparing import Preparer
from tpinfer.server.service import Service

#: How long errors are given to reach their clients, when the server ends.
FLUSH_SECONDS = 2
#: How long a step waits for a worker that is running Python. A step waits once for each operation, so 5 ms is too long.
SWITCH_SECONDS = 0.0002


class HttpThread:
    """It starts to serve when it is made. When the thread ends, for whatever reason, it stops the engine's steps."""

    def __init__(self, client: Client, plan: ServerPlan, listener: socket.socket, options: ServerOptions) -> None:
        self.signals = client.world.signals
        self.listener = listener
        self.loop = asyncio.new_event_loop()
        names = options.served_model_name or (client.setup.family.name,)
        preparer = Preparer(plan.request_builder(client.setup, client.pool_plan), plan.defaults, names)
        self.service = Service(client, preparer, options, plan.largest.kv_capacity, self.loop)
        if not log.verbose:
            logging.getLogger("uvicorn.error").disabled = True  # it would report every client that hangs up
        settings = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False, "server_header": False}
        self.server = uvicorn.Server(uvicorn.Config(create_app(self.service), **settings))  # type: ignore[arg-type]
        self.loop.call_soon(self.service.drop_expired_uploads)
        self.has_ended = False
        sys.setswitchinterval(SWITCH_SECONDS)
        listen(listener, options)
        url = self._url()
        watchdog.before_exit.append(lambda _: self.fail())
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        log.note(f"Serving {names[0]} at {url}/v1 and its page at {url}")

    def drain(self, stopped: Stopped) -> None:
        """Take no more requests, and end when the open ones have, or when their time is up."""
        if self.has_ended:
            raise TpinferError("The HTTP server has stopped by itself.")
        log.note(f"{stopped} Finishing {log.plural(self.service.num_open, 'open request')}.")
        self.service.is_draining = True
        self.server.should_exit = True
        seconds = self.service.options.shutdown_timeout
        self.loop.call_soon_threadsafe(self.loop.call_later, seconds, self._end, self.service.last_error)

    def fail(self) -> None:
        """Give every open request an error, and wait briefly for those to be sent."""
        error = ApiError(503, "The engine has failed, and the server is shutting down.")
        self.loop.call_soon_threadsafe(self._end, error)
        self.thread.join(FLUSH_SECONDS + 1)

    def _url(self) -> str:
        host, port, *_ = self.listener.getsockname()
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def _end(self, error: ApiError) -> None:
        self.service.end(error)
        self.server.should_exit = True
        self.loop.call_later(FLUSH_SECONDS, self.loop.stop)

    def _run(self) -> None:
        try:
            with suppress(RuntimeError):  # from `loop.stop`, with a client that reads nothing
                self.loop.run_until_complete(self.server.serve([self.listener]))
        finally:
            # In this order, so that either `drain` sees the end or the steps after it see the signal.
            self.has_ended = True
            self.signals.note(signal.SIGTERM)
