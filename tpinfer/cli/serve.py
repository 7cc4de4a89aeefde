"""The server. Every rank steps the engine on its main thread, and rank 0 speaks HTTP on another."""

import gc
import logging
import resource
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, TextIO

from tpinfer import log
from tpinfer.cli import signals
from tpinfer.cli.arguments import Arguments
from tpinfer.cli.start import join_ranks
from tpinfer.distributed import watchdog
from tpinfer.engine.client import Client
from tpinfer.engine.inputs.requests import RequestBuilder
from tpinfer.engine.setup import Setup, set_up
from tpinfer.errors import Stopped, TpinferError
from tpinfer.options import (
    ConcurrencyOptions,
    EngineOptions,
    ModelOptions,
    ParallelOptions,
    RequestOptions,
    ServerOptions,
)
from tpinfer.planner.case import Case
from tpinfer.planner.serving import LargestRequest, admit, require_server_fit
from tpinfer.server import limits
from tpinfer.server.listener import bind

if TYPE_CHECKING:  # the other ranks have no use for FastAPI
    from tpinfer.server.http import HttpThread

#: An error's traceback keeps its request's temporary files in a cycle, which a quiet process would never collect.
COLLECTION_SECONDS = 3.0


def main(arguments: Arguments, out: TextIO) -> int:
    values, world = arguments.values, join_ranks(arguments)
    options, defaults = ServerOptions.pick(values), RequestOptions.pick(values)
    _allow_many_files()
    listener = world.together(lambda: None if world.rank else bind(options))
    engine_options = EngineOptions.pick(values)
    counts = {**limits.MEDIA_COUNTS, **(engine_options.limit_mm_per_prompt or {})}
    engine_options = replace(engine_options, limit_mm_per_prompt=counts)
    max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs
    setup = set_up(ModelOptions.pick(values), engine_options, ParallelOptions.pick(values), max_num_seqs)
    setup.prepare_for_engine()
    verdict = world.on_first(lambda: _plan(setup, defaults).summary())
    log.note(f"It fits. {verdict}")
    if listener:  # while the weights are read
        threading.Thread(target=import_module, args=("tpinfer.server.http",), daemon=True).start()
    client = Client(setup)
    gc.freeze()  # so that a collection need not walk the model
    with signals.stopping_together(world):
        http = world.together(lambda: _start(client, listener, options, defaults, verdict) if listener else None)
        stopped = _step_until_stopped(client, http)
    if http and not http.thread.is_alive():
        raise TpinferError("The HTTP server has stopped by itself.")
    world.stop_signal = 0
    if http:
        log.note(f"{stopped} Finishing {log.plural(http.service.num_open, 'open request')}.")
        http.drain()
    _step_until_stopped(client, http)
    return 0


def _plan(setup: Setup, defaults: RequestOptions) -> LargestRequest:
    return require_server_fit(Case(setup.family, setup.target, setup.options, defaults, 0, (), setup.max_num_seqs))


def _start(
    client: Client, listener: socket.socket, options: ServerOptions, defaults: RequestOptions, verdict: str
) -> "HttpThread":
    from tpinfer.server.http import HttpThread
    from tpinfer.server.preparing import Preparer
    from tpinfer.server.service import Service

    setup = client.setup
    largest = _plan(setup, defaults)  # again, since a card's free memory has now been measured
    if largest.summary() != verdict:
        log.note(f"With the memory that is free after loading: {largest.summary()}")
    planned = replace(setup.options, max_model_len=largest.context)
    if setup.target.cuda:  # the whole pool at once, so that it never moves and graphs are recorded once
        planned = replace(planned, max_total_tokens=largest.kv_capacity)
    builder = RequestBuilder(replace(setup, options=planned), admit)
    preparer = Preparer(builder, defaults, options.served_model_name or (setup.family.name,))
    if not log.verbose:
        logging.getLogger("uvicorn.error").disabled = True  # it would report every client that hangs up
    service = Service(client, preparer, options, largest.kv_capacity)
    http = HttpThread(service, listener, on_end=lambda: setattr(client.world, "stop_signal", signal.SIGTERM))
    watchdog.before_exit.append(lambda _: http.fail())
    log.note(f"Serving {preparer.names[0]} at {http.url}/v1")
    return http


def _step_until_stopped(client: Client, http: "HttpThread | None") -> Stopped:
    collected_at = time.monotonic()
    try:
        while True:
            client.step(http.deliver if http else None)
            if time.monotonic() > collected_at + COLLECTION_SECONDS:
                gc.collect()
                collected_at = time.monotonic()
    except Stopped as stopped:
        return stopped


def _allow_many_files() -> None:
    """Each client is a socket, and each picture that it sends is a temporary file on every rank."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
