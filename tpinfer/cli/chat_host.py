"""The side of a chat that faces its user: the conversation, the input and the output. It imports no torch."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import TextIO, TypeVar

from tpinfer import log
from tpinfer.chat.conversation import HELP, Conversation
from tpinfer.chat.terminal import Pipe, open_input
from tpinfer.cli.arguments import Arguments, ChatOptions, GeneralOptions, PromptOptions
from tpinfer.cli.printer import Printer, speed_text
from tpinfer.cli.prompts import Question, prompt_text, read_messages
from tpinfer.engine.outputs.results import Delta
from tpinfer.errors import TpinferError, reading
from tpinfer.messages import MediaPart, Turn, media_parts, with_system
from tpinfer.options import RequestOptions

T = TypeVar("T")


class ChatHost:
    """`look_at` opens a file that is added, and returns whether it is a video."""

    def __init__(self, arguments: Arguments, out: TextIO, look_at: Callable[[MediaPart], bool]) -> None:
        values = arguments.values
        prompts = PromptOptions.pick(values)
        path = ChatOptions.pick(values).messages
        self.out = out
        self.as_json = GeneralOptions.pick(values).json
        empty = Question(with_system([], prompts.system), RequestOptions.pick(values))
        opening = read_messages(path, values) if path else empty
        turns = opening.turns
        self.options = opening.options
        self.max_num_seqs = opening.max_num_seqs
        self.conversation = Conversation(turns, self.options, look_at)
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

    @property
    def first_turns(self) -> list[Turn]:
        """What is known of the first request before the user types."""
        return self.asked or [*self.conversation.turns, Turn("user", (*self.conversation.attachments, "?"), {})]

    def open_input(self) -> None:
        self.input = open_input()
        if self.input.is_interactive:
            log.note(HELP)

    def next_request(self, build: Callable[[list[Turn], RequestOptions], T]) -> T | None:
        """Return what `build` makes of the next question that it does not refuse, or None at the end of the input."""
        while True:
            try:
                self.asked = self.asked or self._read_question()
                if self.asked is None:
                    return None
                with reading("The conversation"):
                    return build(self.asked, self.options)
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
