"""What the core gives out. These go between ranks, and hold token ids and no text."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tpinfer.engine.request import Request
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.errors import TpinferError


class SampledToken(NamedTuple):
    token_id: int
    logprob: float
    #: The likeliest tokens' ids and log-probabilities, if they were asked for.
    top: tuple[tuple[int, float], ...] = ()
    #: For a token that was given and not drawn: its place among all tokens, from 1 for the likeliest.
    rank: int | None = None
    #: Text that stands in for the token's own, since a choice is returned as it was typed.
    text: str | None = None


class Choice(NamedTuple):
    text: str
    #: By choice. They add up to 1.
    shares: dict[str, float]
    #: How likely the model was to say any of the choices.
    probability: float


@dataclass(frozen=True)
class Completion:
    """One finished sample."""

    finish_reason: str
    cached_tokens: int
    tokens: list[SampledToken]
    seconds: dict[str, float]
    accepted_drafts: int = 0
    forced_logits: list[Tensor] = field(default_factory=list)
    choice: Choice | None = None


@dataclass(frozen=True)
class Summary:
    """One finished request."""

    completions: list[Completion]
    #: The memory figures of the ranks that answered it.
    ranks: list[dict[str, int]]
    #: A count for each picture or video.
    damaged_frames: list[int]
    #: The prompt's tokens that were scored.
    scored_tokens: list[SampledToken]


class StepOutput(NamedTuple):
    """What a step did for one sample. A request's last output has its summary, or else its error."""

    request_id: RequestId
    request: Request | None = None
    token: SampledToken | None = None
    ends_sample: bool = False
    summary: Summary | None = None
    error: TpinferError | None = None

    @property
    def is_last(self) -> bool:
        return self.summary is not None or self.error is not None
