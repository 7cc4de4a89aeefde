"""Turns one answer's tokens into reasoning, text and tool calls, and finds its stop text."""

from collections.abc import Sequence
from typing import Any

from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.outputs import tool_calls
from tpinfer.families.prompter import Prompter


class _Decoder:
    """Decodes a token at a time, and holds back half a character."""

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.window = list(context)  # the last tokens decoded, as context, and then those that are not yet
        self.num_decoded = len(context)

    def add(self, token_ids: list[int], last: bool) -> str:
        self.window += token_ids
        before, after = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self.window[: self.num_decoded], self.window)
        )
        if len(after) <= len(before) or (after.endswith("\ufffd") and not last):
            return ""
        self.window = self.window[self.num_decoded :]
        self.num_decoded = len(self.window)
        return after[len(before) :]


class _Channel:
    """Text that only grows. What could yet turn out to be trailing white space, or a marker, is held back."""

    def __init__(self, markers: Sequence[str] = (), strips_start: bool = True, strips_end: bool = True) -> None:
        self.markers, self.strips_start, self.strips_end = markers, strips_start, strips_end
        self.text = self.held = ""

    def hold(self, text: str) -> None:
        self.held = text.lstrip() if self.strips_start and not self.text else text

    def release(self, last: bool) -> str:
        ready = self.held if last else self.held[: self._first_marker()]
        new = ready.rstrip() if self.strips_end else ready
        self.text, self.held = self.text + new, self.held[len(new) :]
        return new

    def _first_marker(self) -> int:
        """Where one starts, or the start of one that the text's end cuts off."""
        held = self.held
        starts = (
            at for at in range(len(held)) if any(own.startswith(held[at : at + len(own)]) for own in self.markers)
        )
        return next(starts, len(held))


class Transcript:
    def __init__(self, prompter: Prompter, request: Request, sample: int = 0) -> None:
        self.prompter, self.request, self.sample = prompter, request, sample
        prompt = request.prompt
        is_exact = request.grammar is not None or prompt.is_raw
        self.stops = request.sampling.stop or ()
        markers = (*self.stops, *([tool_calls.OPENING] if request.tools else []))
        self.is_thinking = prompt.thinking and prompter.think_ids is not None
        goes_on = prompt.is_continued and not self.is_thinking
        self.reasoning = _Channel()
        self.answer = _Channel(markers, strips_start=not (is_exact or goes_on), strips_end=not is_exact)
        self.reasoning_decoder = _Decoder(prompter.tokenizer)
        self.answer_decoder = _Decoder(prompter.tokenizer, prompt.ids[-4:].tolist() if is_exact or goes_on else ())
        #: Tokens between reasoning and a structured answer, which are part of neither.
        self.num_to_skip = 0
        self.is_stopped = False
        self.tool_calls: list[dict[str, Any]] = []

    def add(self, token_id: int | None, last: bool) -> tuple[str, str]:
        """The new reasoning and the new text."""
        is_end = token_id in self.prompter.end_tokens and not self.request.sampling.ignore_eos
        token_ids = [] if is_end or token_id is None else [token_id]
        if token_ids and self._switches(token_ids[0]):
            self.is_thinking = not self.is_thinking
            self.num_to_skip = len(self.prompter.after_thinking) if self.request.grammar else 0
            return self._reason([], last=True), ""
        if self.is_thinking:
            return self._reason(token_ids, last), ""
        if self.num_to_skip:
            self.num_to_skip -= 1
            return "", ""
        return "", self._answer(token_ids, last)

    def _switches(self, token_id: int) -> bool:
        opener, closer = self.prompter.think_ids or (None, None)
        has_begun = self.answer.text or self.answer.held
        return token_id == (closer if self.is_thinking else opener) and not has_begun and not self.request.prompt.is_raw

    def _reason(self, token_ids: list[int], last: bool) -> str:
        self.reasoning.hold(self.reasoning.held + self.reasoning_decoder.add(token_ids, last))
        return self.reasoning.release(last)

    def _answer(self, token_ids: list[int], last: bool) -> str:
        answer = self.answer
        # A special token is no part of the text, so a stop that names one is matched as a token.
        if self.stops and token_ids and self.prompter.special_tokens.get(token_ids[0]) in self.stops:
            token_ids, self.is_stopped = [], True
        answer.hold(answer.held + self.answer_decoder.add(token_ids, last or self.is_stopped))
        if starts := [at for stop in self.stops if (at := answer.held.find(stop)) >= 0]:
            answer.held, self.is_stopped = answer.held[: min(starts)], True
        if self.request.ends_after_call and (call := tool_calls.BLOCK.search(answer.held)):
            answer.held, self.is_stopped = answer.held[: call.end()], True
        last = last or self.is_stopped
        if last and self.request.tools:
            seed = (self.request.sampling.seed, len(self.request.prompt), self.sample)
            rest, self.tool_calls = tool_calls.split_tool_calls(answer.held, self.request.tools, seed)
            answer.hold(rest if rest.strip() else "")
        return answer.release(last)
