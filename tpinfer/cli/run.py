"""One question, with the answer streamed."""

import json
import signal
import sys
from typing import TextIO

from tpinfer import log
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, GeneralOptions
from tpinfer.cli.start import join_ranks
from tpinfer.engine.engine import Engine
from tpinfer.engine.results import Delta, Result
from tpinfer.engine.session import Request, Session
from tpinfer.errors import Stopped
from tpinfer.families.compose import Library
from tpinfer.families.messages import Turn, media_parts
from tpinfer.options import EngineOptions, ModelOptions, Sampling


def main(arguments: Arguments, out: TextIO) -> int:
    values, group = arguments.values, join_ranks(arguments)
    model_options, turns = ModelOptions.pick(values), list[Turn]()
    library = Library(model_options.timeout)

    def read_input() -> None:  # first, so that a mistyped file name does not wait for the hub
        turns.extend(inputs.conversation(arguments))
        for part in media_parts(turns):
            library(part)

    def make_request() -> Request:
        request = session.request(turns, Sampling.pick(values), library)
        inputs.save_frames(arguments, session.family, request.prompt)
        return request

    group.on_first(read_input)
    session = Session(model_options, EngineOptions.pick(values))
    session.prepare_for_engine()
    request = session.receive(make_request)
    printer = _Printer(out, GeneralOptions.pick(values).json)
    with Engine.from_session(session) as engine, signals.stopping_together(group):
        try:
            for delta in engine.answer(request, show_prefill=True):
                try:
                    if group.rank == 0 and not group.stop_signal:
                        printer.show(delta)
                except BrokenPipeError:
                    group.stop_signal = signal.SIGPIPE
        except Stopped as stopped:
            if stopped.number != signal.SIGPIPE:  # `| head` has all that it wants, which is no failure
                raise
    return 0


class _Printer:
    def __init__(self, out: TextIO, as_json: bool) -> None:
        self.out, self.as_json, self.in_reasoning = out, as_json, False

    def show(self, delta: Delta) -> None:
        if delta.reasoning and not self.as_json:
            if not self.in_reasoning:
                log.note("Reasoning:")
            self.in_reasoning = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if self.in_reasoning and (delta.text or delta.result):
            self.in_reasoning = False
            print("\n", file=sys.stderr, flush=True)
        if not self.as_json:
            print(delta.text, end="\n" if delta.result else "", file=self.out, flush=True)
        elif delta.result:
            print(json.dumps(delta.result.to_dict(), ensure_ascii=False), file=self.out, flush=True)
        if delta.result:
            _summarise(delta.result)


def _summarise(result: Result) -> None:
    count, seconds = len(result.token_ids), result.seconds
    if result.finish_reason == "length":
        what = (
            "reasoning was cut off, before any answer,"
            if result.reasoning and not result.text
            else "answer was cut off"
        )
        log.note(f"The {what} at {log.plural(count, 'token')}. Raise --max-tokens for more, if the context has room.")
    rate = f" at {(count - 1) / seconds['decode']:.1f} tokens/s" if count > 1 else ""
    log.note(
        f"Load {seconds['load']:.1f} s. "
        f"Prompt {log.plural(result.prompt_tokens, 'token')} in {seconds['first_token']:.1f} s "
        f"({result.prompt_tokens / seconds['first_token']:.0f} tokens/s). Answer {log.plural(count, 'token')}{rate}."
    )
    for rank, memory in enumerate(result.ranks):
        log.note(
            f"Rank {rank}: weights {log.size_text(memory['weight_bytes'])}, peak {log.size_text(memory['peak_bytes'])}"
        )
