"""A conversation. Rank 0 reads and prints, and the other ranks join each answer."""

import json
import signal
import threading
from dataclasses import replace
from typing import TextIO

from tpinfer import log
from tpinfer.chat.conversation import HELP, Conversation
from tpinfer.chat.terminal import Pipe, open_input
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, ChatOptions, GeneralOptions, PromptOptions
from tpinfer.cli.printer import Printer, speed_text
from tpinfer.cli.prompts import prompt_text
from tpinfer.cli.start import join_ranks, remark_on_idle_replicas, set_up_job
from tpinfer.distributed import watchdog
from tpinfer.engine.client import Client
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.outputs.results import Delta
from tpinfer.engine.request import Request
from tpinfer.engine.setup import Setup
from tpinfer.errors import EXIT_ROWS_FAILED, Stopped, TpinferError, reading
from tpinfer.families.messages import Turn, media_parts, with_system
from tpinfer.families.visuals import Library
from tpinfer.options import ModelOptions, RequestOptions


class _Host:
    """Rank 0's part: the conversation, the input and the output."""

    def __init__(self, arguments: Arguments, out: TextIO) -> None:
        values = arguments.values
        prompts = PromptOptions.pick(values)
        path = ChatOptions.pick(values).messages
        self.out = out
        self.as_json = GeneralOptions.pick(values).json
        self.library = Library(ModelOptions.pick(values).timeout)
        empty = inputs.Question(with_system([], prompts.system), RequestOptions.pick(values))
        opening = inputs.read_messages(path, values) if path else empty
        turns = opening.turns
        self.options = opening.options
        self.max_num_seqs = opening.max_num_seqs
        self.conversation = Conversation(turns, self.options, self.library)
        self.conversation.attach(arguments.inputs)
        #: The turns that are being answered, or that the command line has already asked.
        self.asked: list[Turn] | None = None
        text = prompt_text(prompts)
        if text:
            self.asked = self.conversation.with_question(text)
        elif turns and (turns[-1].role in ("user", "tool") or self.options.continue_final_message):
            self.asked = turns
        self.input = Pipe()
        self.printer = Printer(out, self.as_json)
        self.has_failed = False

    def require_fit(self, setup: Setup) -> None:
        """Of what is known before the weights load."""
        conversation = self.conversation
        turns = self.asked or [*conversation.turns, Turn("user", (*conversation.attachments, "?"), {})]
        RequestBuilder(setup).build(turns, self.options, self.library)

    def open_input(self) -> None:
        self.input = open_input()
        watchdog.before_exit.append(lambda _: self.input.restore())
        if self.input.is_interactive:
            log.note(HELP)

    def next_request(self, builder: RequestBuilder) -> Request | None:
        """None at the end of the input."""
        while True:
            try:
                self.asked = self.asked or self._read_question()
                if self.asked is None:
                    return None
                with reading("The conversation"):
                    request = builder.build(self.asked, self.options, self.library)
                return replace(request, show_progress=self.input.is_interactive)
            except TpinferError as error:
                self.report(error)

    def _read_question(self) -> list[Turn] | None:
        while (line := self.input.read_line()) is not None:
            if line.strip() and not self.conversation.obey(line):
                return self.conversation.with_question(line)
        return None

    def show(self, delta: Delta) -> None:
        self.printer.show(delta)
        result = delta.result
        if result and self.asked:
            self.conversation.record(self.asked, result.text, result.tool_calls, self.options.continue_final_message)
            self._end_turn()
            if result.token_ids:
                log.detail(speed_text(result))

    def report(self, error: TpinferError) -> None:
        """The turn is left out, and the conversation goes on."""
        lost_media = len(media_parts(self.asked or [])) > len(media_parts(self.conversation.turns))
        log.note(f"error: {error}{' The question and its files are left out.' if lost_media else ''}")
        if self.as_json:
            print(json.dumps({"error": str(error)}, ensure_ascii=False), file=self.out, flush=True)
        self.has_failed = True
        self._end_turn()

    def _end_turn(self) -> None:
        self.asked = None
        self.options = replace(self.options, continue_final_message=False)  # later turns end with the user's message


def main(arguments: Arguments, out: TextIO) -> int:
    world = join_ranks(arguments)
    host = world.together(lambda: _Host(arguments, out) if world.rank == 0 else None)
    max_num_seqs = world.broadcast_object(host.max_num_seqs if host else 0)
    setup = set_up_job(arguments, max_num_seqs)
    remark_on_idle_replicas(setup)
    setup.prepare_for_engine()
    world.together(lambda: host.require_fit(setup) if host else None)
    with Client(setup) as client:
        try:
            if host:
                host.open_input()
            while _answer_next(client, host):
                pass
        except Stopped as stopped:
            if stopped.number != signal.SIGPIPE:
                raise
        finally:
            if host:
                host.input.restore()
    failed = world.broadcast_object(host and host.has_failed and not host.input.is_interactive)
    return EXIT_ROWS_FAILED if failed else 0


def _answer_next(client: Client, host: _Host | None) -> bool:
    """False at the end of the input."""
    world = client.world
    signals.install()  # between answers there is nothing to finish
    request = world.together(lambda: host.next_request(client.builder) if host else None)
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
