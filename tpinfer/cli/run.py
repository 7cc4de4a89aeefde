"""One question, with the answer streamed."""

import signal
from dataclasses import replace
from typing import TextIO

from tpinfer import log
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, ConversationOptions, GeneralOptions
from tpinfer.cli.printer import Printer, summarise
from tpinfer.cli.prompts import Question, check_drawing, read_question
from tpinfer.cli.start import join_ranks, remark_on_faster_layout, remark_on_idle_replicas, set_up_job
from tpinfer.distributed.world import World
from tpinfer.engine.client import Client
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.outputs.results import Delta, Result
from tpinfer.engine.request import Request
from tpinfer.errors import Stopped
from tpinfer.families.visuals import Library
from tpinfer.media.drawing import save_drawing
from tpinfer.messages import media_parts
from tpinfer.options import ModelOptions


def main(arguments: Arguments, out: TextIO) -> int:
    values = arguments.values
    world = join_ranks(arguments)
    model_options = ModelOptions.pick(values)
    library = Library(model_options.timeout)

    def read_input() -> Question:  # first, so that a mistyped file name does not wait for the hub
        question = read_question(arguments)
        check_drawing(arguments, question.turns)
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
    setup.prepare_for_engine(has_one_job=True)
    request = world.on_first(make_request)
    world.together(request.require_visible)
    job = replace(setup.empty_case(question.options), prompt=request.prompt) if question else None
    setup.settle_offloading(job)
    if job:
        remark_on_faster_layout(arguments, job, is_busy=False)
    log.lap("Making and planning the request")
    printer = Printer(out, GeneralOptions.pick(values).json)
    with Client(setup, first=request) as client, signals.stopping_together(world):
        try:
            for delta in client.stream(request):
                if world.rank == 0:
                    _show(delta, printer, world)
        except Stopped as stopped:
            if stopped.number != signal.SIGPIPE:  # `| head` has all that it wants, which is no failure
                raise
    drawing = ConversationOptions.pick(values).draw
    if drawing:
        world.together(lambda: _draw(drawing, printer.result, request))
    return 0


def _draw(path: str, result: Result | None, request: Request) -> None:
    """Only rank 0 has a result."""
    if result:
        save_drawing(path, result.boxes, result.media, lambda index: request.prompt.visuals[index].media)


def _show(delta: Delta, printer: Printer, world: World) -> None:
    try:
        printer.show(delta)
    except BrokenPipeError:
        world.signals.note(signal.SIGPIPE)
        return
    if delta.result:
        summarise(delta.result)
