"""Turns one answer's tokens into reasoning, text and tool calls, and finds its stop text."""

from typing import Any

from tpinfer.engine.outputs import tool_calls
from tpinfer.engine.outputs.text_stream import CHARACTER_TOKENS, HeldText, TokenDecoder
from tpinfer.engine.request import Request
from tpinfer.families.prompter import Prompter


class Transcript:
    def __init__(self, prompter: Prompter, request: Request, sample: int = 0) -> None:
        self.prompter = prompter
        self.request = request
        self.sample = sample
        prompt = request.prompt
        self.stops = request.sampling.stop or ()
        self.is_thinking = prompt.thinking and prompter.think_ids is not None
        self.is_stopped = False
        self.tool_calls: list[dict[str, Any]] = []
        #: Tokens between the reasoning and a structured answer, which are part of neither.
        self.num_to_skip = 0

        self.reasoning = HeldText()
        self.reasoning_decoder = TokenDecoder(prompter.tokenizer, prompter.special_tokens)
        keeps_white_space = request.grammar is not None or prompt.is_raw
        joins_prompt = keeps_white_space or (prompt.is_continued and not self.is_thinking)
        markers = (*self.stops, tool_calls.OPENING) if request.tools else self.stops
        self.answer = HeldText(markers, strips_start=not joins_prompt, strips_end=not keeps_white_space)
        context = prompt.ids[-CHARACTER_TOKENS:].tolist() if joins_prompt else ()
        self.answer_decoder = TokenDecoder(prompter.tokenizer, prompter.special_tokens, context)

    def add(self, token_id: int | None, last: bool) -> tuple[str, str]:
        """Take the next token. Returns the new reasoning and the new text."""
        is_end = token_id in self.prompter.end_tokens and not self.request.sampling.ignore_eos
        token_ids = [] if is_end or token_id is None else [token_id]
        if token_ids and self._opens_or_closes_reasoning(token_ids[0]):
            self.is_thinking = not self.is_thinking
            self.num_to_skip = len(self.prompter.after_thinking) if self.request.grammar else 0
            return self._add_reasoning([], last=True), ""
        if self.is_thinking:
            return self._add_reasoning(token_ids, last), ""
        if self.num_to_skip:
            self.num_to_skip -= 1
            return "", ""
        return "", self._add_answer(token_ids, last)

    def _opens_or_closes_reasoning(self, token_id: int) -> bool:
        """Once the answer has begun, such a token is only text."""
        if self.answer.text or self.answer.held or self.request.prompt.is_raw:
            return False
        opener, closer = self.prompter.think_ids or (None, None)
        return token_id == (closer if self.is_thinking else opener)

    def _add_reasoning(self, token_ids: list[int], last: bool) -> str:
        self.reasoning.append(self.reasoning_decoder.add(token_ids, last))
        return self.reasoning.release(last)

    def _add_answer(self, token_ids: list[int], last: bool) -> str:
        # A special token is no part of the text, so a stop that names one is matched as a token.
        if self.stops and token_ids and self.prompter.special_tokens.get(token_ids[0]) in self.stops:
            token_ids = []
            self.is_stopped = True
        num_searched = len(self.answer.held)
        self.answer.append(self.answer_decoder.add(token_ids, last or self.is_stopped))
        self._cut_at_stop(num_searched)
        if self.request.ends_after_call:
            self._cut_after_call(num_searched)
        last = last or self.is_stopped
        if last and self.request.tools:
            seed = (self.request.sampling.seed, len(self.request.prompt), self.sample)
            rest, self.tool_calls = tool_calls.split_tool_calls(self.answer.held, self.request.tools, seed)
            self.answer.replace_held(rest if rest.strip() else "")
        return self.answer.release(last)

    def _cut_at_stop(self, num_searched: int) -> None:
        held = self.answer.held
        places = [held.find(stop, max(0, num_searched - len(stop))) for stop in self.stops]
        found = [place for place in places if place >= 0]
        if found:
            self._stop_at(min(found))

    def _cut_after_call(self, num_searched: int) -> None:
        held = self.answer.held
        closing = held.find(tool_calls.CLOSING, max(0, num_searched - len(tool_calls.CLOSING)))
        if closing >= 0 and held.find(tool_calls.OPENING, 0, closing) >= 0:
            self._stop_at(closing + len(tool_calls.CLOSING))

    def _stop_at(self, place: int) -> None:
        self.answer.replace_held(self.answer.held[:place])
        self.is_stopped = True
