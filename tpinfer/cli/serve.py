"""The server. Every rank steps the engine on its main thread, and rank 0 speaks HTTP on another."""

import gc
import resource
import threading
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, TextIO

from tpinfer.cli import signals
from tpinfer.cli.arguments import Arguments
from tpinfer.cli.start import join_ranks, remark_on_layout_for_many
from tpinfer.engine.client import Client
from tpinfer.engine.setup import set_up
from tpinfer.errors import Stopped
from tpinfer.options import (
    ConcurrencyOptions,
    EngineOptions,
    ModelOptions,
    ParallelOptions,
    RequestOptions,
    ServerOptions,
)
from tpinfer.server import limits
from tpinfer.server.listener import bind
from tpinfer.server.planning import ServerPlan

if TYPE_CHECKING:
    from tpinfer.server.http import HttpThread

#: An error's traceback keeps its request's temporary files in a cycle, which a quiet process would never collect.
COLLECTION_SECONDS = 3.0


def main(arguments: Arguments, out: TextIO) -> int:
    values = arguments.values
    world = join_ranks(arguments)
    options = ServerOptions.pick(values)
    _allow_many_files()
    listener = world.together(lambda: None if world.rank else bind(options))
    engine_options = EngineOptions.pick(values)
    media_counts = {**limits.MEDIA_COUNTS, **(engine_options.limit_mm_per_prompt or {})}
    engine_options = replace(engine_options, limit_mm_per_prompt=media_counts)
    max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs
    setup = set_up(ModelOptions.pick(values), engine_options, ParallelOptions.pick(values), max_num_seqs)
    setup.prepare_for_engine()
    remark_on_layout_for_many(arguments, setup)
    plan = ServerPlan(RequestOptions.pick(values))
    world.on_first(lambda: plan.make_before_loading(setup))
    if listener:  # while the weights are read. The other ranks have no use for FastAPI.
        threading.Thread(target=import_module, args=("tpinfer.server.http",), daemon=True).start()
    client = Client(setup, plan.make_after_loading)
    if setup.target.cuda:  # so that a server that says it is ready has all of its memory
        client.role.runner.take_pool(client.pool_plan.starting_size, not engine_options.enforce_eager)
    gc.freeze()  # so that a collection need not walk the model
    threading.Thread(target=_collect_garbage, daemon=True).start()

    def start_http() -> "HttpThread | None":
        if listener is None:
            return None
        from tpinfer.server.http import HttpThread

        return HttpThread(client, plan, listener, options)

    http = None
    try:
        with signals.stopping_together(world):
            http = world.together(start_http)
            stop_signal = client.serve()
        world.on_first(lambda: http.drain(Stopped(stop_signal)) if http else None)
        client.serve()  # until the HTTP thread has ended
    except Exception:
        if http:
            http.fail()
        raise
    return 0


def _collect_garbage() -> None:
    while True:
        time.sleep(COLLECTION_SECONDS)
        gc.collect()


def _allow_many_files() -> None:
    """Each client is a socket, and what it sends is kept in temporary files on every rank."""
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
