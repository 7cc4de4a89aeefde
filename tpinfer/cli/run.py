"""One question, with the answer streamed."""

import signal
from contextlib import closing
from dataclasses import replace
from typing import TextIO

from tpinfer import log
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, GeneralOptions
from tpinfer.cli.printer import Printer, speed_text
from tpinfer.cli.start import join_ranks, remark_on_idle_replicas, set_up_job
from tpinfer.engine.client import Client
from tpinfer.engine.inputs.requests import Request, RequestBuilder, require_visible
from tpinfer.engine.outputs.results import Result
from tpinfer.errors import Stopped
from tpinfer.families.messages import media_parts
from tpinfer.families.visuals import Library
from tpinfer.options import ModelOptions


def main(arguments: Arguments, out: TextIO) -> int:
    values, world = arguments.values, join_ranks(arguments)
    model_options = ModelOptions.pick(values)
    library = Library(model_options.timeout)

    def read_input() -> inputs.Question:  # first, so that a mistyped file name does not wait for the hub
        question = inputs.question(arguments)
        for part in media_parts(question.turns):
            library(part)
        return question

    def make_request() -> Request:  # before the weights, so that a job which does not fit is refused at once
        assert question
        request = RequestBuilder(setup).build(question.turns, question.options, library)
        inputs.save_frames(arguments, setup.family, request.prompt)
        return replace(request, show_progress=True)

    question = world.together(lambda: None if world.rank else read_input())
    max_num_seqs = world.broadcast_object(question.max_num_seqs if question else 0)
    setup = set_up_job(arguments, max_num_seqs)
    remark_on_idle_replicas(setup)
    setup.prepare_for_engine()
    request = world.on_first(make_request)
    world.together(lambda: require_visible(request))
    log.lap("Making and planning the request")
    printer = Printer(out, GeneralOptions.pick(values).json)
    with closing(Client(setup, request)) as client, signals.stopping_together(world):
        try:
            for delta in client.stream(request):
                try:
                    if world.rank == 0 and not world.stop_signal:
                        printer.show(delta)
                except BrokenPipeError:
                    world.stop_signal = signal.SIGPIPE
                if delta.result and not world.stop_signal:
                    _summarise(delta.result)
        except Stopped as stopped:
            if stopped.number != signal.SIGPIPE:  # `| head` has all that it wants, which is no failure
                raise
    return 0


def _summarise(result: Result) -> None:
    log.note(f"Load {result.seconds['load']:.1f} s. {speed_text(result)}")
    for memory in result.ranks:
        weights, peak = log.size_text(memory["weight_bytes"]), log.size_text(memory["peak_bytes"])
        log.note(f"Rank {memory['rank']}: weights {weights}, peak {peak}")
