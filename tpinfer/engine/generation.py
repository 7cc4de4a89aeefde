"""One sample of a request inside the core, from its arrival to its last token."""

import time
from functools import cached_property

import torch
from torch import Tensor

from tpinfer import log
from tpinfer.engine.outputs.step_output import Completion, SampledToken
from tpinfer.engine.outputs.transcript import Transcript
from tpinfer.engine.request import Request
from tpinfer.engine.sampling.guide import Guide
from tpinfer.engine.sampling.sampler import Sampler
from tpinfer.engine.scheduling.batches import Chunk
from tpinfer.engine.scheduling.sequence import RequestId, Sequence
from tpinfer.families.prompter import Prompter
from tpinfer.model.cache import CacheSpec


def new_sequences(request_id: RequestId, request: Request, spec: CacheSpec) -> list[Sequence]:
    """Return a sequence for each of the request's samples. The later ones will find the first's prompt in the cache."""
    prompt = request.prompt
    first = Sequence(
        request_id,
        prompt.ids,
        prompt.cache_keys(),
        request.positions,
        request.pool_needs,
        spec.page_size,
        num_pieces=sum(len(visual.pieces) for visual in prompt.visuals),
        keeps_media_whole=spec.keeps_media_whole,
    )
    return [first.fork(sample) for sample in range(request.num_samples)]


class Generation:
    """It is cheap to make, since many may wait. What a sample needs for drawing is made when it is first used."""

    def __init__(self, sequence: Sequence, request: Request, prompter: Prompter, draws: bool) -> None:
        """`draws` is true on the rank that samples."""
        self.sequence = sequence
        self.request = request
        self.prompter = prompter
        self.draws = draws
        self.tokens: list[SampledToken] = []
        self.accepted_drafts = 0
        self.forced_logits: list[Tensor] = []
        self.progress: log.Progress | None = None
        self.started_at = 0.0
        self.first_token_at = 0.0

    @property
    def sample_id(self) -> RequestId:
        return self.sequence.request_id

    @cached_property
    def sampler(self) -> Sampler:
        request = self.request
        budget = request.sampling.thinking_budget
        is_guided = request.matcher is not None or budget is not None
        guide = Guide(self.prompter, request.prompt, request.matcher, budget) if is_guided else None
        return Sampler(request.sampling, request.prompt.ids, self.sample_id.sample, guide, request.logits_processors)

    @cached_property
    def transcript(self) -> Transcript | None:
        """The answer's text is made outside the core. It is needed here only to find where the answer stops."""
        may_stop = self.request.sampling.stop or self.request.ends_after_call
        return Transcript(self.prompter, self.request) if may_stop else None

    def begin(self) -> None:
        """Start the clock and any progress bar, when the sequence is first admitted."""
        if self.started_at:
            return
        self.started_at = time.perf_counter()
        if self.request.show_progress and not self.sample_id.sample:
            num_unread = len(self.sequence) - self.sequence.num_computed_tokens
            self.progress = log.Progress("Reading the prompt", num_unread, "token")

    def show_progress(self, chunk: Chunk) -> None:
        if self.progress:
            self.progress.advance(chunk.stop - chunk.start)
        if chunk.is_last:
            self.close()

    def force(self, logits: Tensor) -> Tensor:
        """Keep the logits, and return [the request's next forced token, a log-probability of 0] in place of a draw."""
        self.forced_logits.append(logits.to("cpu", torch.float32, copy=True))
        return torch.tensor([self.request.forced_token_ids[len(self.tokens)], 0.0], device=logits.device)

    def append(self, token: SampledToken) -> str | None:
        """Add a token to the answer. Returns the finish reason, if the token ends it."""
        self.first_token_at = self.first_token_at or time.perf_counter()
        self.sequence.append(token.token_id)
        self.tokens.append(token)
        if self.draws:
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
        """Set the guesses for the next step. The answer's last token is never computed, so it needs no draft."""
        num_left = (self.request.sampling.max_tokens or 0) - len(self.tokens)
        self.sequence.drafts = drafts[: num_left - 1]

    def completion(self, finish_reason: str) -> Completion:
        now = time.perf_counter()
        started_at = self.started_at or now
        first_token_at = self.first_token_at or now
        return Completion(
            finish_reason=finish_reason,
            cached_tokens=self.sequence.num_cached_tokens or 0,
            tokens=self.tokens,
            seconds={"first_token": first_token_at - started_at, "decode": now - first_token_at},
            accepted_drafts=self.accepted_drafts,
            forced_logits=self.forced_logits,
        )

    def close(self) -> None:
        if self.progress:
            self.progress.close()
        self.progress = None
