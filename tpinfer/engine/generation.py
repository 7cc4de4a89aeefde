"""One sample of a request inside the core, from its arrival to its last token."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tpinfer import log
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.outputs.transcript import Transcript
from tpinfer.engine.running.pixels import PixelFeed
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.running.vision import VisionFeed, no_features
from tpinfer.engine.sampling.guide import Guide
from tpinfer.engine.sampling.sampler import Sampler
from tpinfer.engine.scheduling.batches import Chunk
from tpinfer.engine.scheduling.sequence import RequestId, Sequence
from tpinfer.errors import Stopped, TpinferError


class SampledToken(NamedTuple):
    token_id: int
    logprob: float
    #: The likeliest tokens' ids and log-probabilities, if they were asked for.
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Completion:
    finish_reason: str
    cached_tokens: int
    tokens: list[SampledToken]
    seconds: dict[str, float]
    ranks: list[dict[str, int]]
    #: For each picture or video.
    damaged_frames: list[int]
    accepted_drafts: int = 0
    forced_logits: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class StepOutput:
    """What a step did for one sample. A request's last output has every sample's completion, or else an error."""

    request_id: RequestId
    request: Request | None = None
    token: SampledToken | None = None
    ends_sample: bool = False
    completions: tuple[Completion, ...] = ()
    error: TpinferError | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.completions) or self.error is not None


class Generation:
    def __init__(self, request_id: RequestId, request: Request, runner: Runner) -> None:
        self.request, self.runner, prompt = request, runner, request.prompt
        self.sequence = Sequence(
            request_id,
            prompt.ids,
            prompt.cache_keys(),
            request.positions,
            request.num_slots,
            request.kv_capacity,
            runner.page_size,
            runner.cache.spec.keeps_media_whole,
        )
        self.prompter, self.sample = runner.family.prompter, request_id.sample
        #: Text is made elsewhere. It is needed here only to find a stop.
        may_stop = request.sampling.stop or request.ends_after_call
        self.transcript = Transcript(self.prompter, request) if may_stop else None
        self.tokens: list[SampledToken] = []
        self.accepted_drafts = 0
        self.forced_logits: list[Tensor] = []
        self.feed: VisionFeed | None = None
        self.considered_for_prefetch = False
        self.progress: log.Progress | None = None
        self.started_at = self.first_token_at = 0.0

    def adopt(self, pixels: PixelFeed) -> None:
        """A feed for the same prompt, which began before the weights were loaded. Its media note any damaged frames."""
        self.request, runner = replace(self.request, prompt=pixels.prompt), self.runner
        self.feed = VisionFeed(runner.family, runner.model, runner.group, pixels, 0)

    def prefetch(self) -> None:
        """Start to decode its first frames, while it waits."""
        self._feed_from(0)

    def begin_chunk(self, chunk: Chunk) -> Tensor | None:
        """The features for the chunk's placeholders, [placeholders, depth, hidden], or None without media."""
        if not self.started_at:
            self.started_at = time.perf_counter()
            if self.request.show_progress and not self.sample:
                self.progress = log.Progress("Reading the prompt", len(self.sequence) - chunk.start, "token")
        media = self.sequence.media
        if not media or chunk.start >= self.sequence.num_prompt_tokens:
            return None
        if chunk.start >= media.stop:
            self._close_feed()
            return no_features(self.runner.family, self.runner.model)  # the text may hold markers that go with media
        num_before = int(np.count_nonzero(self.request.prompt.is_media[: chunk.start]))
        try:
            features = self._feed_from(num_before).take(int(chunk.is_media.sum()))
        except Stopped:
            self._close_feed()  # it has lost its place, and a server goes on to finish this request
            raise
        if chunk.stop >= media.stop:
            self._close_feed()
        return features

    def end_chunk(self, chunk: Chunk) -> None:
        if self.progress:
            self.progress.advance(chunk.stop - chunk.start)
        if chunk.is_last:
            self.close()

    def _feed_from(self, num_taken: int) -> VisionFeed:
        if self.feed is None or self.feed.num_taken != num_taken:
            self._close_feed()
            runner = self.runner
            pixels = PixelFeed(runner.family.encoder, runner.group, self.request.prompt, num_taken)
            self.feed = VisionFeed(runner.family, runner.model, runner.group, pixels, num_taken)
        return self.feed

    @cached_property
    def sampler(self) -> Sampler:
        """On the rank that samples."""
        request, budget = self.request, self.request.sampling.thinking_budget
        is_guided = request.matcher is not None or budget is not None
        guide = Guide(self.prompter, request.prompt, request.matcher, budget) if is_guided else None
        return Sampler(request.sampling, request.prompt.ids, self.sample, guide, request.logits_processors)

    def force(self, logits: Tensor) -> Tensor:
        """In place of a draw: [token, a log-probability of 0]."""
        self.forced_logits.append(logits.to("cpu", torch.float32, copy=True))
        return torch.tensor([self.request.forced_token_ids[len(self.tokens)], 0.0], device=logits.device)

    def append(self, token: SampledToken) -> str | None:
        """Returns the finish reason, if this token ends the answer."""
        self.first_token_at = self.first_token_at or time.perf_counter()
        self.sequence.append(token.token_id)
        self.tokens.append(token)
        if self.runner.group.rank == 0:
            self.sampler.append(token.token_id)
        sampling = self.request.sampling
        is_full = len(self.tokens) == sampling.max_tokens
        if token.token_id in self.prompter.end_tokens and not sampling.ignore_eos:
            return "stop"
        if self.transcript:
            self.transcript.add(token.token_id, last=is_full)
            if self.transcript.is_stopped:
                return "stop"
        return "length" if is_full else None

    def propose(self, drafts: list[int]) -> None:
        """The answer's last token is never computed, so it needs no draft."""
        self.sequence.drafts = drafts[: (self.request.sampling.max_tokens or 0) - len(self.tokens) - 1]

    def completion(self, finish_reason: str, ranks: list[dict[str, int]], damaged_frames: list[int]) -> Completion:
        now = time.perf_counter()
        started_at, first_token_at = self.started_at or now, self.first_token_at or now
        return Completion(
            finish_reason=finish_reason,
            cached_tokens=self.sequence.num_cached_tokens or 0,
            tokens=self.tokens,
            seconds={"first_token": first_token_at - started_at, "decode": now - first_token_at},
            ranks=ranks,
            damaged_frames=damaged_frames,
            accepted_drafts=self.accepted_drafts,
            forced_logits=self.forced_logits,
        )

    def close(self) -> None:
        self._close_feed()
        if self.progress:
            self.progress.close()
        self.progress = None

    def _close_feed(self) -> None:
        if self.feed:
            self.feed.close()
        self.feed = None
