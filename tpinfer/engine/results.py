"""What a request returns, and how tokens become its text."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from tpinfer.engine.generation import Completion, StepOutput
from tpinfer.engine.requests import Request


@dataclass(frozen=True)
class Result:
    text: str
    reasoning: str | None
    finish_reason: str  # "stop" at an end token, "length" when cut off, "abort" when ended by the user
    prompt_tokens: int
    token_ids: list[int]
    logprobs: list[float]
    media: list[dict[str, Any]]
    seconds: dict[str, float]
    ranks: list[dict[str, int]]
    #: Of the prompt's tokens, those that were found in the cache and not computed again.
    cached_tokens: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Delta:
    """What one token adds. The last of a stream has the result."""

    text: str = ""
    reasoning: str = ""
    result: Result | None = None
    token_id: int | None = None
    logprob: float | None = None


class _Channel:
    """Text that only grows. It holds back half a character, and white space until something follows it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.text, self.held = tokenizer, "", ""
        self.window: list[int] = []  # the last tokens shown, as context, and then those not yet shown
        self.shown = 0

    def add(self, tokens: list[int], last: bool) -> str:
        self.window += tokens
        before, after = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self.window[: self.shown], self.window)
        )
        if len(after) <= len(before) or (after.endswith("\ufffd") and not last):
            return ""
        self.window = self.window[self.shown :]
        self.shown = len(self.window)
        fresh = self.held + after[len(before) :]
        fresh = fresh if self.text else fresh.lstrip()
        new = fresh.rstrip()
        self.text, self.held = self.text + new, fresh[len(new) :]
        return new


class Transcript:
    """Sorts generated tokens into reasoning and answer."""

    def __init__(self, tokenizer: Any, think_ids: tuple[int | None, int | None], thinking: bool) -> None:
        self.answer, self.reasoning = _Channel(tokenizer), _Channel(tokenizer)
        (self.opener, self.closer), self.thinking = think_ids, thinking

    def add(self, token: int | None, is_end: bool, last: bool) -> Delta:
        tokens = [] if is_end or token is None else [token]
        if tokens and token == (self.closer if self.thinking else self.opener) and not self.answer.text:
            self.thinking = not self.thinking
            return Delta(reasoning=self.reasoning.add([], last=True))
        if self.thinking:
            return Delta(reasoning=self.reasoning.add(tokens, last))
        return Delta(text=self.answer.add(tokens, last))


class Detokenizer:
    """Turns the core's outputs into deltas and results, on the front end's side."""

    def __init__(self, tokenizer: Any, load_seconds: float) -> None:
        self.tokenizer, self.load_seconds = tokenizer, load_seconds
        added = tokenizer.get_added_vocab()
        self.think_ids = added.get("<think>"), added.get("</think>")

    def deltas(self, outputs: Iterable[StepOutput]) -> Iterator[Delta]:
        """For all the outputs of one request. Raises its error, if it has one."""
        transcript = None
        for output in outputs:
            request, completion = _request_of(output), output.completion
            transcript = transcript or self._transcript(request)
            is_end = completion is not None and completion.finish_reason == "stop"
            delta = transcript.add(output.token_id, is_end, output.is_last)
            result = self._result(request, completion, transcript) if completion else None
            yield replace(delta, token_id=output.token_id, logprob=output.logprob, result=result)

    def result(self, last_output: StepOutput) -> Result:
        request, completion = _request_of(last_output), last_output.completion
        assert completion
        transcript = self._transcript(request)
        for count, token in enumerate(completion.token_ids, 1):
            is_last = count == len(completion.token_ids)
            transcript.add(token, is_last and completion.finish_reason == "stop", is_last)
        return self._result(request, completion, transcript)

    def _transcript(self, request: Request) -> Transcript:
        return Transcript(self.tokenizer, self.think_ids, request.prompt.thinking and self.think_ids[1] is not None)

    def _result(self, request: Request, completion: Completion, transcript: Transcript) -> Result:
        return Result(
            text=transcript.answer.text,
            reasoning=transcript.reasoning.text or None,
            finish_reason=completion.finish_reason,
            prompt_tokens=len(request.prompt),
            token_ids=completion.token_ids,
            logprobs=completion.logprobs,
            media=[visual.summary() for visual in request.prompt.visuals],
            seconds={"load": self.load_seconds, **completion.seconds},
            ranks=completion.ranks,
            cached_tokens=completion.cached_tokens,
        )


def _request_of(output: StepOutput) -> Request:
    if output.error:
        raise output.error
    assert output.request
    return output.request
