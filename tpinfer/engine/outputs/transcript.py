"""Turns one answer's tokens into reasoning, text and tool calls, and finds its stop text."""

from typing import Any

from tpinfer.engine.outputs.text_stream import CHARACTER_TOKENS, HeldText, TokenDecoder
from tpinfer.engine.outputs.tool_calls import split_tool_calls
from tpinfer.engine.request import Request
from tpinfer.families.prompter import Prompter


class Transcript:
    def __init__(self, prompter: Prompter, request: Request, sample: int = 0) -> None:
        self.prompter = prompter
        self.markers = prompter.markers
        self.request = request
        self.sample = sample
        prompt = request.prompt
        self.is_thinking = prompt.thinking and prompter.think_ids is not None
        self.is_stopped = False
        self.tool_calls: list[dict[str, Any]] = []
        self.num_tokens = 0
        #: Tokens between the reasoning and a structured answer, which are part of neither.
        self.num_to_skip = 0
        #: The stop texts, once the answer is long enough to stop.
        self.stops: tuple[str, ...] = ()

        hidden = prompter.hidden_tokens if request.sampling.skip_special_tokens != "off" else ()
        call_opening = (self.markers.call_opening,) if request.tools else ()
        self.reasoning = HeldText(call_opening)
        self.reasoning_decoder = TokenDecoder(prompter.tokenizer, hidden)
        #: The start of the reasoning while it may yet prove to be the model's label for it, and then None.
        self.possible_label: str | None = None
        keeps_white_space = prompt.is_raw or (request.is_structured and not request.tools)
        joins_prompt = keeps_white_space or (prompt.is_continued and not self.is_thinking)
        self.answer = HeldText(call_opening, strips_start=not joins_prompt, strips_end=not keeps_white_space)
        context = prompt.ids[-CHARACTER_TOKENS:].tolist() if joins_prompt else ()
        self.answer_decoder = TokenDecoder(prompter.tokenizer, hidden, context)

    def add(self, token_id: int | None, last: bool, text: str | None = None) -> tuple[str, str]:
        """Take the next token, and return the new reasoning and the new text. `text` replaces the token's own."""
        sampling = self.request.sampling
        self.num_tokens += 1
        if self.num_tokens == max(1, sampling.min_tokens or 0):
            self.stops = sampling.stop or ()
            self.answer.markers = (*self.answer.markers, *self.stops)
        is_end = token_id in self.prompter.end_tokens and not sampling.ignore_eos
        is_end = is_end or token_id in (sampling.stop_token_ids or ())
        token_ids = [] if is_end or token_id is None else [token_id]

        new_text = ""
        if token_ids and self._opens_or_closes_reasoning(token_ids[0]):
            self._turn_reasoning()
        elif self.is_thinking:
            self._add_reasoning(token_ids, last)
        elif self.num_to_skip:
            self.num_to_skip -= 1
        else:
            new_text = self._add_answer(token_ids, last, text)
        if is_end and not self._has_answer:
            self._take_calls(self.reasoning)  # some models make their call without leaving their reasoning
        return self.reasoning.release(last or self.is_stopped or self._has_answer), new_text

    @property
    def _has_answer(self) -> bool:
        return bool(self.answer.text or self.answer.held or self.tool_calls)

    # Reasoning

    def _opens_or_closes_reasoning(self, token_id: int) -> bool:
        """Once the answer has begun, such a token is only text."""
        if self._has_answer or self.request.prompt.is_raw:
            return False
        opener, closer = self.prompter.think_ids or (None, None)
        return token_id == (closer if self.is_thinking else opener)

    def _turn_reasoning(self) -> None:
        self._add_reasoning([], last=True)
        self.is_thinking = not self.is_thinking
        self.possible_label = "" if self.is_thinking else None
        self.num_to_skip = len(self.prompter.after_thinking) if self.request.is_structured else 0

    def _add_reasoning(self, token_ids: list[int], last: bool) -> None:
        text = self.reasoning_decoder.add(token_ids, last)
        if self.possible_label is not None:
            label = self.markers.reasoning_label
            self.possible_label += text
            if label.startswith(self.possible_label) and not last:
                return
            text = self.possible_label.removeprefix(label)
            self.possible_label = None
        self.reasoning.append(text)

    # The answer

    def _add_answer(self, token_ids: list[int], last: bool, text: str | None) -> str:
        # A special token may be no part of the text, so a stop that names one is matched as a token.
        if self.stops and token_ids and self.prompter.special_tokens.get(token_ids[0]) in self.stops:
            token_ids = []
            self.is_stopped = True
        num_searched = len(self.answer.held)
        self.answer.append(self.answer_decoder.add(token_ids, last or self.is_stopped) if text is None else text)
        self._cut_at_stop(num_searched)
        if self.request.ends_after_call:
            self._cut_after_call(num_searched)
        last = last or self.is_stopped
        if last:
            self._take_calls(self.answer)
        return self.answer.release(last)

    def _take_calls(self, text: HeldText) -> None:
        if self.request.tools:
            seed = (self.request.sampling.seed, len(self.request.prompt), self.sample)
            rest, self.tool_calls = split_tool_calls(text.held, self.markers, self.request.tools, seed)
            text.replace_held(rest if rest.strip() else "")

    def _cut_at_stop(self, num_searched: int) -> None:
        held = self.answer.held
        places = [held.find(stop, max(0, num_searched - len(stop))) for stop in self.stops]
        found = [place for place in places if place >= 0]
        if found:
            self._stop_at(min(found))

    def _cut_after_call(self, num_searched: int) -> None:
        """Stop at a call's closing or, for a model that writes none, where a second call opens."""
        held = self.answer.held
        opening = self.markers.call_opening
        closing = self.markers.call_closing
        ending = closing or opening
        place = held.find(ending, max(0, num_searched - len(ending) + 1))
        if place >= 0 and held.find(opening, 0, place) >= 0:
            self._stop_at(place + len(closing))

    def _stop_at(self, place: int) -> None:
        self.answer.replace_held(self.answer.held[:place])
        self.is_stopped = True
