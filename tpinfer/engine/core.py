"""The engine's core. It outlives any request, and every rank of a replica's first stage steps it alike."""

import math
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpinfer.engine.generation import Completion, Generation, SampledToken, StepOutput
from tpinfer.engine.inputs.requests import Request
from tpinfer.engine.ranks.inbox import Abort, Add, Command, Inbox, Reject, Relayed, Transferred
from tpinfer.engine.ranks.pipeline import Pipeline
from tpinfer.engine.running.pixels import PixelFeed
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.running.vision import DamagedFrames, count_damaged
from tpinfer.engine.sampling import drafting
from tpinfer.engine.sampling.sampler import sample
from tpinfer.engine.scheduling.batches import Batch, PrefillBatch
from tpinfer.engine.scheduling.cache_manager import CacheManager
from tpinfer.engine.scheduling.scheduler import Scheduler
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.scheduling.window_pages import WindowPages
from tpinfer.errors import InputError, Stopped, TpinferError, explained


class _Launched(NamedTuple):
    batch: Batch
    #: None while the batch is on the later stages.
    logits: Tensor | None


class Core:
    """Commands come through its inbox. One thread steps."""

    def __init__(
        self, runner: Runner, pipeline: Pipeline | None, max_num_batched_tokens: int, safer_dtypes: list[str]
    ) -> None:
        self.runner, self.group, self.pipeline, self.safer_dtypes = runner, runner.group, pipeline, safer_dtypes
        self.scheduler = _new_scheduler(runner, max_num_batched_tokens, pipeline.num_stages if pipeline else 1)
        self.inbox = Inbox(self.group)
        self.outbox: list[StepOutput] = []
        self.relayed: list[Any] = []
        self.launched: deque[_Launched] = deque()
        self.generations: dict[RequestId, Generation] = {}
        #: By unfinished request, a place for each of its samples.
        self.completions: dict[RequestId, list[Completion | None]] = {}
        self.damaged_frames = DamagedFrames()
        #: For the next request, if its frames are already being decoded.
        self.early_pixels: PixelFeed | None = None

    def step(self) -> None:
        """Adds to the outbox. Raises `Stopped` on every rank if any has had a signal, and can then go on."""
        for command in self.inbox.take(idle=not self.scheduler.sequences and not self.launched):
            self._apply(command)
        if batch := self.scheduler.schedule():
            self._launch(batch)
        if self.launched and (batch is None or len(self.launched) == self.scheduler.num_stages):
            self._complete(*self.launched.popleft())
        elif self.pipeline and not self.launched:
            self.pipeline.collect_signals()

    def take_relayed(self) -> list[Any]:
        messages, self.relayed = self.relayed, []
        return messages

    def take_outputs(self) -> list[StepOutput]:
        outputs, self.outbox = self.outbox, []
        return outputs

    def fail_all(self, error: BaseException) -> None:
        """After a step broke off at an unknown point, when nothing in the cache can be trusted."""
        for generation in self.generations.values():
            generation.close()
        self.outbox += [StepOutput(request_id, error=explained(error)) for request_id in self.completions]
        self.generations.clear()
        self.completions.clear()
        self.launched.clear()
        self.scheduler = _new_scheduler(self.runner, self.scheduler.max_num_batched_tokens, self.scheduler.num_stages)

    def close(self) -> None:
        for generation in self.generations.values():
            generation.close()
        self.inbox.close()
        if self.pipeline:
            self.pipeline.close()

    # The parts of a step

    def _apply(self, command: Command) -> None:
        if isinstance(command, Relayed):
            self.relayed.append(command.message)
            return
        request_id = command.request_id
        if isinstance(command, Add):
            self._start(request_id, command.request)
            if not self.inbox.start_transfer(command):
                self._enqueue(request_id)
        elif isinstance(command, Reject):
            self._fail(request_id, command.error)
        elif isinstance(command, Abort):
            for sample_id in self._unfinished_samples(request_id):
                self._finish(sample_id, None, "abort")
        elif isinstance(command, Transferred):
            self._enqueue(request_id)

    def _start(self, request_id: RequestId, request: Request) -> None:
        """Each sample is a sequence of its own. The later ones find the first one's prompt in the cache."""
        count = request.sampling.n or 1
        self.completions[request_id] = [None] * count
        for number in range(count):
            sample_id = request_id._replace(sample=number)
            self.generations[sample_id] = Generation(sample_id, request, self.runner)
        if self.early_pixels:
            self.generations[request_id].adopt(self.early_pixels)
            self.early_pixels = None

    def _enqueue(self, request_id: RequestId) -> None:
        for sample_id in self._unfinished_samples(request_id):
            self.scheduler.add(self.generations[sample_id].sequence)

    def _unfinished_samples(self, request_id: RequestId) -> list[RequestId]:
        places = enumerate(self.completions.get(request_id, ()))
        return [request_id._replace(sample=number) for number, completion in places if completion is None]

    def _prefetch_media(self) -> None:
        """For the next sequence in line, unless it is likely to find its first picture or video in the cache."""
        if not self.scheduler.waiting:
            return
        sequence = self.scheduler.waiting[0]
        generation = self.generations[sequence.request_id]
        if sequence.media and not generation.considered_for_prefetch:
            generation.considered_for_prefetch = True
            shared = [sequence.common_prefix(other) for other in self.scheduler.running]
            if max([self.scheduler.cache.find_prefix(sequence).num_tokens, *shared]) <= sequence.media.start:
                generation.prefetch()

    def _launch(self, batch: Batch) -> None:
        self.runner.update_cache(batch.update)
        if self.pipeline:
            self.pipeline.updates.append(batch.update)
        self._prefetch_media()
        if isinstance(batch, PrefillBatch):
            batch, features = self._encode_media(batch)
            batch, output = self._prefill(batch, features)
            has_run = bool(batch.chunks)
        else:
            features, output, has_run = [], self.runner.decode(batch, self._may_use_graphs()), True
        self.scheduler.commit(batch)
        if self.pipeline and has_run:
            self.pipeline.send(batch, output, features, self._may_use_graphs())
            self.launched.append(_Launched(batch, None))
        else:
            self.launched.append(_Launched(batch, output))

    def _complete(self, batch: Batch, logits: Tensor | None) -> None:
        if logits is None:
            batch, logits = self._finish_forward(batch)
        # A sequence can have ended while its batch was on the later stages.
        sample_ids = {row: own for row, own in batch.sampled_ids.items() if own in self.generations}
        sampled_rows: dict[RequestId, list[int]] = defaultdict(list)
        stop_signal = 0
        while True:
            own_logits = _take_rows(logits, list(sample_ids))
            sampled_tokens, signal = self._sample(list(sample_ids.values()), own_logits)
            self._emit(list(sample_ids.values()), sampled_tokens)
            stop_signal = stop_signal or signal
            for row, sample_id in sample_ids.items():
                sampled_rows[sample_id].append(row)
            if not (sample_ids := self.scheduler.accept_drafts(batch, sample_ids)):
                break
            for sample_id in sample_ids.values():
                self.generations[sample_id].accepted_drafts += 1
        self.scheduler.release_drafts(batch)
        self._draft(sampled_rows)
        if stop_signal:
            raise Stopped(stop_signal)

    def _draft(self, sampled_rows: dict[RequestId, list[int]]) -> None:
        """For the sequences that go on, given the rows of the logits from which they have just drawn."""
        method = self.runner.blueprint.options.speculate
        if method == "off":
            return
        generations = [self.generations[own] for own in sampled_rows if own in self.generations]
        rows = {own.sequence: sampled_rows[own.sequence.request_id] for own in generations if own.sequence.is_decoding}
        if method == "mtp":
            drafts = drafting.from_head(rows, partial(self.runner.draft, use_graphs=self._may_use_graphs()))
        else:
            drafts = {sequence: drafting.from_ngrams(sequence) for sequence in rows}
        for generation in generations:
            generation.propose(drafts.get(generation.sequence, []))

    def _finish_forward(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Waits for the batch to come round. Returns the part of it that ran, and its logits."""
        assert self.pipeline
        hidden = self.pipeline.receive()
        if isinstance(hidden, Tensor):
            return batch, self.runner.head(hidden, self._may_use_graphs()) if len(hidden) else hidden
        assert isinstance(batch, PrefillBatch)
        # The batches behind it, and any prefix in the cache, may rest on what it failed to compute.
        while self.launched:
            if self.launched.popleft().logits is None:
                self.pipeline.receive()
        self.scheduler.restart()
        self._blame(batch, hidden)
        return replace(batch, chunks=()), torch.empty(0)

    def _prefill(self, batch: PrefillBatch, features: list[Tensor]) -> tuple[PrefillBatch, Tensor]:
        """Returns the part of the batch that ran, and the runner's output."""
        try:
            output = self.runner.prefill(batch, features) if batch.chunks else torch.empty(0)
        except TpinferError as error:
            if not error.shared:
                raise
            self._blame(batch, error)
            return replace(batch, chunks=()), torch.empty(0)
        for chunk in batch.chunks:
            self.generations[chunk.request_id].end_chunk(chunk)
        return batch, output

    @torch.inference_mode()
    def _encode_media(self, batch: PrefillBatch) -> tuple[PrefillBatch, list[Tensor]]:
        """A request whose media cannot be read leaves the batch."""
        features = {}
        for index, chunk in enumerate(batch.chunks):
            try:
                if generation := self.generations.get(chunk.request_id):
                    features[index] = generation.begin_chunk(chunk)
            except TpinferError as error:
                if isinstance(error, Stopped) or not error.shared:
                    raise
                self._fail(chunk.request_id, error)
        kept = [index for index, chunk in enumerate(batch.chunks) if chunk.request_id in self.generations]
        batch = replace(batch, chunks=tuple(batch.chunks[index] for index in kept))
        return batch, [own for index in kept if (own := features[index]) is not None]

    def _blame(self, batch: PrefillBatch, error: TpinferError) -> None:
        """A prefill step has failed. If several requests shared it, each tries again in a step of its own."""
        suspects = list(dict.fromkeys(chunk.request_id for chunk in batch.chunks))
        if len(suspects) == 1 and suspects[0] in self.generations:
            self._fail(suspects[0], error)
            return
        for sequence in [own for own in self.scheduler.running if own.request_id in suspects]:
            self.scheduler.preempt(sequence, save_state=False)

    def _may_use_graphs(self) -> bool:
        return all(self.generations[own.request_id].request.graphs for own in self.scheduler.running)

    def _sample(self, sample_ids: list[RequestId], logits: Tensor) -> tuple[list[SampledToken | None], int]:
        """The first rank draws. One sum then tells all the tokens, whether commands wait, and any rank's signal."""
        group, generations = self.group, [self.generations[sample_id] for sample_id in sample_ids]
        top_counts = [generation.request.sampling.top_logprobs or 0 for generation in generations]
        num_top = max(top_counts, default=0)
        width = 2 + 2 * num_top
        if group.rank == 0 and generations:
            drawn = _draw(generations, logits, num_top).flatten()  # float32 holds any token id exactly
        else:
            drawn = torch.zeros(len(generations) * width, device=group.device)
        head = [0.0] * (group.size + 1)
        head[group.rank], head[-1] = group.world.stop_signal, len(self.inbox)
        step_output = torch.cat((torch.tensor(head).to(group.device, non_blocking=True), drawn))
        values = group.wait(group.communicator.all_reduce(step_output).tolist)
        *signals, num_commands = values[: len(head)]
        self.inbox.announced = num_commands > 0
        rows = [values[start : start + width] for start in range(len(head), len(values), width)]
        return list(map(_sampled_token, rows, top_counts)), int(max(signals))

    def _emit(self, sample_ids: list[RequestId], sampled_tokens: list[SampledToken | None]) -> None:
        for sample_id, token in zip(sample_ids, sampled_tokens):
            if (generation := self.generations.get(sample_id)) is None:
                pass  # another sample of its request has failed
            elif token is None or not math.isfinite(token.logprob):
                self._fail(sample_id, self._why_no_token(generation, has_finite_logits=token is None))
            elif finish_reason := generation.append(token):
                self._finish(sample_id, token, finish_reason)
            else:
                self.outbox.append(StepOutput(sample_id, generation.request, token))

    def _why_no_token(self, generation: Generation, has_finite_logits: bool) -> TpinferError:
        if error := self.group.broadcast_object(None if self.group.rank else generation.sampler.error):
            return error
        if has_finite_logits:
            return InputError("No token is left to draw, after the penalties, any processors and the answer's form.")
        return _non_finite(self.safer_dtypes)

    def _finish(self, sample_id: RequestId, token: SampledToken | None, finish_reason: str) -> None:
        generation, request_id = self.generations[sample_id], sample_id._replace(sample=0)
        self._retire(sample_id, save_state=True)
        visuals = generation.request.prompt.visuals
        memory = [self.runner.memory(), *(self.pipeline.later_memory if self.pipeline else ())]
        for other in self.generations.values():  # one that is still running may have decoded its frames
            self.damaged_frames.note(other.request.prompt.visuals)
        found = [self.damaged_frames.found_in(visual) for visual in visuals]
        lanes, damage = zip(*self.group.all_gather_object((memory, found)))
        ranks = [own for stage in zip(*lanes) for own in stage]
        completions = self.completions[request_id]
        counts = list(map(count_damaged, visuals, zip(*damage)))
        completions[sample_id.sample] = generation.completion(finish_reason, ranks, counts)
        every = tuple(filter(None, self.completions.pop(request_id))) if all(completions) else ()
        self.outbox.append(StepOutput(sample_id, generation.request, token, ends_sample=True, completions=every))

    def _fail(self, sample_id: RequestId, error: TpinferError) -> None:
        """The whole request, with any other samples."""
        request_id = sample_id._replace(sample=0)
        for other in self._unfinished_samples(request_id):
            self._retire(other, save_state=False)
        self.completions.pop(request_id, None)
        error.shared = True
        self.outbox.append(StepOutput(request_id, error=error))

    def _retire(self, request_id: RequestId, save_state: bool) -> None:
        if request_id in self.scheduler.sequences:
            self.scheduler.remove(request_id, save_state)
        if generation := self.generations.pop(request_id, None):
            self.damaged_frames.note(generation.request.prompt.visuals)
            generation.close()


def _take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    if len(rows) == len(logits):
        return logits
    return logits[torch.tensor(rows, dtype=torch.long).to(logits.device, non_blocking=True)]


@torch.inference_mode()
def _draw(generations: list[Generation], logits: Tensor, num_top: int) -> Tensor:
    drawn = sample(logits, [generation.sampler for generation in generations], num_top)
    for row, generation in enumerate(generations):
        if generation.request.forced_token_ids:
            drawn[row, :2] = generation.force(logits[row])
    return drawn


def _sampled_token(row: list[float], num_top: int) -> SampledToken | None:
    """From a row as `sample` gives it. None if the logits were finite, and yet no token could be drawn."""
    token_id, logprob, *top = row
    if not math.isfinite(logprob):
        return SampledToken(0, logprob)
    if math.isnan(token_id):
        return None
    top_ids, top_logprobs = top[: len(top) // 2], top[len(top) // 2 :]
    return SampledToken(int(token_id), logprob, tuple(zip(map(int, top_ids[:num_top]), top_logprobs)))


def _new_scheduler(runner: Runner, max_num_batched_tokens: int, num_stages: int) -> Scheduler:
    spec = runner.cache.spec
    windows = WindowPages(spec.window, spec.page_size, spec.most_window_pages) if spec.window else None
    cache = CacheManager(
        spec.page_size, spec.max_num_seqs, spec.checkpoint_rows, spec.is_paged, windows, spec.draft_rows
    )
    return Scheduler(cache, max_num_batched_tokens, num_stages)


def _non_finite(safer_dtypes: list[str]) -> TpinferError:
    remedy = f"Try --dtype {' or '.join(safer_dtypes)}, and run" if safer_dtypes else "Run"
    return TpinferError(f"The model gave non-finite logits. {remedy} `tpinfer verify` to find where.")
