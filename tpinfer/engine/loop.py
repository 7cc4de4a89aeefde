"""The step loop: admit a request, prefill a chunk or decode a token, and agree on what came of it."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpinfer import log
from tpinfer.engine.results import Delta, Result, Transcript
from tpinfer.engine.runner import Runner
from tpinfer.engine.sampling import Sampler
from tpinfer.engine.scheduler import Prefill, Scheduler, Sequence
from tpinfer.engine.session import Request
from tpinfer.engine.vision import VisionFeed
from tpinfer.errors import Stopped, TpinferError
from tpinfer.families.prompt import Prompt
from tpinfer.parallel import machine
from tpinfer.parallel.load import weight_bytes

#: A request's number, and what its latest token added or why it has failed.
Event = tuple[int, Delta | TpinferError]
#: Gives every rank the next request, or None if it is not ready, or raises its error on all.
#: Its argument says whether the ranks have nothing else to do.
Fetch = Callable[[bool], Request | None]
#: In a prompt without media, recurrent state is saved at the last multiple of this.
MARK_STEP = 256


@dataclass
class _Active:
    number: int
    request: Request
    sampler: Sampler
    transcript: Transcript
    positions: Tensor
    next_position: int
    started: float = 0.0
    feed: VisionFeed | None = None
    progress: log.Progress | None = None
    first_token: float = 0.0
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def end_prefill(self) -> None:
        if self.feed:
            self.feed.close()
        if self.progress:
            self.progress.close()
        self.feed = self.progress = None


class Loop:
    def __init__(
        self, runner: Runner, chunk: int, load_seconds: float, show_prefill: bool, safer_dtypes: list[str]
    ) -> None:
        self.safer_dtypes = safer_dtypes
        self.runner, self.group, self.family = runner, runner.group, runner.family
        self.scheduler = Scheduler(runner.cache.seats, chunk, bool(runner.cache.recurrent), runner.cache.capacity)
        self.load_seconds, self.show_prefill, self.weight_bytes = load_seconds, show_prefill, weight_bytes(runner.model)
        self.active: dict[Sequence, _Active] = {}
        self.generation, tokenizer = runner.model.generation_config, self.family.tokenizer
        # Qwen3.5's config names the end of a document, and only its tokenizer names the end of a turn.
        self.end_tokens = {*np.ravel([self.generation.eos_token_id]).tolist(), tokenizer.eos_token_id}
        added = tokenizer.get_added_vocab()
        self.think_ids = added.get("<think>"), added.get("</think>")

    def run(self, count: int, fetch: Fetch) -> Generator[Event]:
        """Answer `count` requests. One is fetched ahead, so that its first frames decode while the model runs."""
        scheduler, fetched, waiting = self.scheduler, 0, None
        try:
            while fetched < count or waiting or scheduler.running:
                if not waiting and fetched < count:
                    try:
                        if request := fetch(not scheduler.running):
                            waiting, fetched = self._sequence(fetched, request), fetched + 1
                    except TpinferError as error:
                        yield fetched, _one_requests(error)
                        fetched += 1
                        continue
                if waiting and scheduler.has_vacancy and self._admit(waiting, count - fetched):
                    waiting = None
                    continue
                if step := scheduler.next_prefill():
                    yield from self._prefill(step)
                elif scheduler.running:
                    yield from self._decode(scheduler.running)
        finally:
            for active in self.active.values():
                active.end_prefill()

    def _sequence(self, number: int, request: Request) -> Sequence:
        prompt = request.prompt
        mark = (
            int(np.flatnonzero(prompt.is_media)[-1]) + 1
            if prompt.visuals
            else (len(prompt) - 1) // MARK_STEP * MARK_STEP
        )
        # A lone request takes all that was planned, so that a stated context is really held.
        need = request.slots if self.scheduler.seats == 1 else len(prompt) + (request.sampling.max_tokens or 0)
        sequence, positions = Sequence(prompt.keys(), need, request.room, mark), self.family.positions(prompt)
        sampler = Sampler(
            request.sampling, self.generation, torch.from_numpy(prompt.ids).to(self.group.device, torch.long)
        )
        transcript = Transcript(
            self.family.tokenizer, self.think_ids, prompt.thinking and self.think_ids[1] is not None
        )
        self.active[sequence] = _Active(number, request, sampler, transcript, positions, int(positions.max()) + 1)
        # Media that a resident sequence has read will most likely be reused, and never decoded.
        if prompt.visuals and not any(prompt.visuals[0].key() in old.keys for old in self.scheduler.resident):
            self.active[sequence].feed = self._feed(prompt, 0)
        return sequence

    def _feed(self, prompt: Prompt, reused: int) -> VisionFeed:
        return VisionFeed(self.family, self.runner.model, self.group, prompt, reused)

    def _admit(self, sequence: Sequence, still_to_come: int) -> bool:
        admission = self.scheduler.admit(sequence, still_to_come)
        if admission is None:
            return False
        active = self.active[sequence]
        active.started, prompt = time.perf_counter(), active.request.prompt
        self.runner.admit(sequence, admission, active.request.graphs)
        if prompt.visuals and (active.feed is None or prompt.is_media[: admission.reused].any()):
            active.end_prefill()
            active.feed = self._feed(prompt, admission.reused)
        if self.show_prefill:
            active.progress = log.Progress("Reading the prompt", len(sequence.keys) - admission.reused, "token")
        return True

    def _prefill(self, step: Prefill) -> Iterator[Event]:
        sequence, active = step.sequence, self.active[step.sequence]
        try:
            logits = self.runner.prefill(step, active.request.prompt, active.positions, active.feed)
        except TpinferError as error:
            failure = _one_requests(error)
            self._retire(sequence)
            yield active.number, failure
            return
        sequence.filled = step.stop
        if active.progress:
            active.progress.advance(step.stop - step.start)
        if step.stop == len(sequence.keys):
            active.end_prefill()
        yield from self._advance([sequence] if step.stop == len(sequence.keys) else [], logits)

    def _decode(self, sequences: list[Sequence]) -> Iterator[Event]:
        actives = [self.active[sequence] for sequence in sequences]
        positions = [active.next_position + len(active.tokens) - 1 for active in actives]
        logits = self.runner.decode(sequences, [active.tokens[-1] for active in actives], positions)
        for sequence in sequences:
            sequence.filled += 1
        yield from self._advance(sequences, logits)

    def _advance(self, sequences: list[Sequence], logits: Tensor) -> Iterator[Event]:
        """Rank 0 draws. One sum then carries its tokens, and any rank's signal, to all."""
        group = self.group
        news = torch.zeros(group.size + 2 * len(sequences), device=group.device)  # float32 holds any token id exactly
        if group.stop_signal:
            news[group.rank] = group.stop_signal
        if group.rank == 0 and sequences:
            news[group.size :] = torch.cat([self.active[own].sampler.draw(row) for own, row in zip(sequences, logits)])
        values = group.wait(group.all_reduce(news).tolist)
        signals, drawn = values[: group.size], values[group.size :]
        if not all(map(math.isfinite, drawn)):
            raise _non_finite(self.safer_dtypes)
        for sequence, token, logprob in zip(sequences, drawn[::2], drawn[1::2]):
            yield self.active[sequence].number, self._append(sequence, int(token), logprob)
        if any(signals):
            raise Stopped(int(max(signals)))

    def _append(self, sequence: Sequence, token: int, logprob: float) -> Delta:
        active, now = self.active[sequence], time.perf_counter()
        sampling, prompt = active.request.sampling, active.request.prompt
        active.first_token = active.first_token or now
        active.tokens.append(token)
        active.logprobs.append(logprob)
        stops = token in self.end_tokens and not sampling.ignore_eos
        last = stops or len(active.tokens) == sampling.max_tokens
        delta = active.transcript.add(token, stops, last)
        if not last:
            return delta
        self._retire(sequence)
        memory: dict[str, Any] = {
            "weight_bytes": self.weight_bytes,
            "peak_bytes": machine.peak_bytes(self.group.device),
        }
        result = Result(
            text=active.transcript.answer.text,
            reasoning=active.transcript.reasoning.text or None,
            finish_reason="stop" if stops else "length",
            prompt_tokens=len(prompt),
            token_ids=active.tokens,
            logprobs=active.logprobs,
            media=[visual.summary() for visual in prompt.visuals],
            seconds={
                "load": self.load_seconds,
                "first_token": active.first_token - active.started,
                "decode": now - active.first_token,
            },
            ranks=self.group.gather(memory),
        )
        return Delta(delta.text, delta.reasoning, result)

    def _retire(self, sequence: Sequence) -> None:
        sequence.running = False
        self.active.pop(sequence).end_prefill()


def _one_requests(error: TpinferError) -> TpinferError:
    """The error, if it concerns one request and every rank has it. Any other ends the loop."""
    if isinstance(error, Stopped) or not error.shared:
        raise error
    return error


def _non_finite(safer_dtypes: list[str]) -> TpinferError:
    remedy = f"Try --dtype {' or '.join(safer_dtypes)}, and run" if safer_dtypes else "Run"
    error = TpinferError(f"The model gave non-finite logits. {remedy} `tpinfer verify` to find where.")
    error.shared = True
    return error
