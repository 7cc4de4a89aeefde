"""A conversation. Rank 0 reads and prints, and the other ranks join each answer."""

import signal
import threading
from dataclasses import replace
from functools import partial
from typing import TextIO

from tpinfer.chat.terminal import Pipe
from tpinfer.cli import signals
from tpinfer.cli.arguments import Arguments
from tpinfer.cli.chat_host import ChatHost
from tpinfer.cli.start import join_ranks, remark_on_idle_replicas, set_up_job
from tpinfer.distributed import watchdog
from tpinfer.engine.client import Client
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.request import Request
from tpinfer.errors import EXIT_ROWS_FAILED, Stopped, TpinferError
from tpinfer.families.visuals import Library
from tpinfer.media import Clip
from tpinfer.messages import MediaPart, Turn
from tpinfer.options import ModelOptions, RequestOptions


def main(arguments: Arguments, out: TextIO) -> int:
    world = join_ranks(arguments)
    library = Library(ModelOptions.pick(arguments.values).timeout)
    host = world.together(lambda: ChatHost(arguments, out, partial(_look_at, library)) if world.rank == 0 else None)
    max_num_seqs = world.broadcast_object(host.max_num_seqs if host else 0)
    setup = set_up_job(arguments, max_num_seqs)
    remark_on_idle_replicas(setup)
    setup.prepare_for_engine()
    world.together(lambda: RequestBuilder(setup).build(host.first_turns, host.options, library) if host else None)
    with Client(setup) as client:
        try:
            if host:
                host.open_input()
                watchdog.before_exit.append(lambda _: host.input.restore())
            while _answer_next(client, host, library):
                pass
        except Stopped as stopped:
            if stopped.number != signal.SIGPIPE:
                raise
        finally:
            if host:
                host.input.restore()
    failed = world.broadcast_object(host and host.has_failed and not host.input.is_interactive)
    return EXIT_ROWS_FAILED if failed else 0


def _look_at(library: Library, part: MediaPart) -> bool:
    library.forget_files()
    media = library(part)
    if isinstance(media, Clip):
        media.stretch(part.options.video_start, part.options.video_end)
    return isinstance(media, Clip)


def _answer_next(client: Client, host: ChatHost | None, library: Library) -> bool:
    """False at the end of the input."""
    world = client.world

    def build(turns: list[Turn], options: RequestOptions) -> Request:
        library.forget_files()
        request = client.builder.build(turns, options, library)
        return replace(request, show_progress=bool(host and host.input.is_interactive))

    signals.install()  # between answers there is nothing to finish
    request = world.together(lambda: host.next_request(build) if host else None)
    if world.broadcast_object(request is None):
        return False
    source = host.input if host else Pipe()
    with signals.stopping_together(world), source.watching(client.abort_all):
        if world.size == 1:  # with more, SIGINT comes from a launcher that is about to kill them
            signal.signal(signal.SIGINT, lambda *_: threading.Thread(target=client.abort_all).start())
        try:
            for delta in client.stream(request):
                try:
                    if host:
                        host.show(delta)
                except BrokenPipeError:
                    world.signals.note(signal.SIGPIPE)
        except TpinferError as error:
            if isinstance(error, Stopped) or not error.shared:
                raise
            if host:
                host.report(error)
    late_signal = max(world.all_gather_object(world.signals.pending))  # one that came with the answer's last token
    if late_signal:
        raise Stopped(late_signal)
    return True
