"""What a request returns, and how tokens become its text."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    text: str
    reasoning: str | None
    finish_reason: str  # "stop" at an end token, "length" when cut off
    prompt_tokens: int
    token_ids: list[int]
    logprobs: list[float]
    media: list[dict[str, Any]]
    seconds: dict[str, float]
    ranks: list[dict[str, int]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Delta:
    """What one token adds. The last of a stream has the result."""

    text: str = ""
    reasoning: str = ""
    result: Result | None = None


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

    def add(self, token: int, is_end: bool, last: bool) -> Delta:
        tokens = [] if is_end else [token]
        if token == (self.closer if self.thinking else self.opener) and not self.answer.text:
            self.thinking = not self.thinking
            return Delta(reasoning=self.reasoning.add([], last=True))
        if self.thinking:
            return Delta(reasoning=self.reasoning.add(tokens, last))
        return Delta(text=self.answer.add(tokens, last))
