"""What a request returns."""

from dataclasses import asdict, dataclass, fields
from typing import Any

#: The likeliest tokens at one position, each with `token_id`, `token` and `logprob`.
TopLogprobs = list[dict[str, Any]]


@dataclass(frozen=True)
class Answer:
    """One of several samples. Its fields mean what a result's do."""

    text: str
    reasoning: str | None
    finish_reason: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs] | None
    tool_calls: list[dict[str, Any]] | None
    choice_probabilities: dict[str, float] | None = None
    boxes: list[dict[str, Any]] | None = None
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Score:
    """How likely the model is to give an answer that was written for it."""

    #: The sum of `logprobs`.
    logprob: float
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Result:
    text: str
    reasoning: str | None
    #: "stop" at an end token or a stop text, "tool_calls", "length" when cut off, or "abort" when ended by the user.
    finish_reason: str
    prompt_tokens: int
    token_ids: list[int]
    logprobs: list[float]
    media: list[dict[str, Any]]
    seconds: dict[str, float]
    ranks: list[dict[str, int]]
    #: Of the prompt's tokens, those that were found in the cache and not computed again.
    cached_tokens: int = 0
    top_logprobs: list[TopLogprobs] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    #: Every sample, if `n` was given. The fields above are then the first one's.
    samples: list[Answer] | None = None
    #: Of the answer's tokens, those that --speculate guessed, and so took no step of their own.
    accepted_drafts: int = 0
    #: With `choice`, each choice's share of the probability that the model gave to all of them.
    choice_probabilities: dict[str, float] | None = None
    #: If asked for, each prompt token's `token_id`, `token`, `logprob`, `rank` and `top_logprobs`. The first has None.
    prompt_logprobs: list[dict[str, Any] | None] | None = None
    #: The boxes and points in the text, in the pixels of their `media`. None if the model's way of writing is unknown.
    boxes: list[dict[str, Any]] | None = None
    #: Of the answer's tokens, those up to the end of its reasoning.
    reasoning_tokens: int = 0

    @property
    def answers(self) -> list[Answer]:
        """Its samples, or its one answer."""
        return self.samples or [Answer(**{field.name: getattr(self, field.name) for field in fields(Answer)})]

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
    top_logprobs: TopLogprobs | None = None
    #: Which of `n` samples the token belongs to.
    sample: int = 0
