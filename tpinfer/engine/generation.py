"""One request inside the core, from its arrival to its last token."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tpinfer import log
from tpinfer.engine.batches import Chunk
from tpinfer.engine.requests import Request
from tpinfer.engine.runner import Runner
from tpinfer.engine.sampling import Sampler
from tpinfer.engine.sequence import RequestId, Sequence
from tpinfer.engine.vision import VisionFeed, no_features
from tpinfer.errors import TpinferError


@dataclass(frozen=True)
class Completion:
    finish_reason: str
    cached_tokens: int
    token_ids: list[int]
    logprobs: list[float]
    seconds: dict[str, float]
    ranks: list[dict[str, int]]
    forced_logits: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class StepOutput:
    """What a step did for one request. Its last output has the completion, or else an error."""

    request_id: RequestId
    request: Request | None = None
    token_id: int | None = None
    logprob: float | None = None
    completion: Completion | None = None
    error: TpinferError | None = None

    @property
    def is_last(self) -> bool:
        return self.completion is not None or self.error is not None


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
        )
        self.sampler = Sampler(request.sampling, runner.model.generation_config, torch.from_numpy(prompt.ids))
        self.logprobs: list[float] = []
        self.forced_logits: list[Tensor] = []
        self.feed: VisionFeed | None = None
        self.considered_for_prefetch = False
        self.progress: log.Progress | None = None
        self.started_at = self.first_token_at = 0.0

    def prefetch(self) -> None:
        """Start to decode its first frames, while it waits."""
        self._feed_from(0)

    def begin_chunk(self, chunk: Chunk) -> Tensor | None:
        """The features for the chunk's placeholders, [placeholders, depth, hidden], or None without media."""
        if not self.started_at:
            self.started_at = time.perf_counter()
            if self.request.show_progress:
                self.progress = log.Progress("Reading the prompt", len(self.sequence) - chunk.start, "token")
        media = self.sequence.media
        if not media or chunk.start >= self.sequence.num_prompt_tokens:
            return None
        if chunk.start >= media.stop:
            self._close_feed()
            return no_features(self.runner.family, self.runner.model)  # the text may hold markers that go with media
        num_before = int(np.count_nonzero(self.request.prompt.is_media[: chunk.start]))
        features = self._feed_from(num_before).take(int(chunk.is_media.sum()))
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
            self.feed = VisionFeed(runner.family, runner.model, runner.world, self.request.prompt, num_taken)
        return self.feed

    def draw(self, logits: Tensor) -> Tensor:
        """On rank 0: [token, its log-probability]."""
        if forced := self.request.forced_token_ids:
            self.forced_logits.append(logits.to("cpu", torch.float32, copy=True))
            return torch.tensor([forced[len(self.logprobs)], 0.0], device=logits.device)
        return self.sampler.draw(logits)

    def append(self, token_id: int, logprob: float) -> None:
        self.first_token_at = self.first_token_at or time.perf_counter()
        self.sequence.append(token_id)
        self.logprobs.append(logprob)

    def completion(self, finish_reason: str, ranks: list[dict[str, int]]) -> Completion:
        now = time.perf_counter()
        started_at, first_token_at = self.started_at or now, self.first_token_at or now
        return Completion(
            finish_reason=finish_reason,
            cached_tokens=self.sequence.num_cached_tokens or 0,
            token_ids=self.sequence.token_ids[self.sequence.num_prompt_tokens :].tolist(),
            logprobs=self.logprobs,
            seconds={"first_token": first_token_at - started_at, "decode": now - first_token_at},
            ranks=ranks,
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
