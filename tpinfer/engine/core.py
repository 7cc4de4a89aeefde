"""The engine's core. It outlives any request, and every rank steps it alike."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tpinfer.distributed import machine
from tpinfer.engine.batches import Batch, DecodeBatch, PrefillBatch
from tpinfer.engine.cache_manager import CacheManager
from tpinfer.engine.generation import Generation, StepOutput
from tpinfer.engine.inbox import Abort, Add, Command, Inbox, Reject, Transferred
from tpinfer.engine.requests import Request
from tpinfer.engine.runner import Runner
from tpinfer.engine.scheduler import Scheduler
from tpinfer.engine.sequence import RequestId
from tpinfer.errors import Stopped, TpinferError, explained
from tpinfer.model.load import weight_bytes


class Core:
    """`add`, `reject` and `abort` may be called from any thread, and count on rank 0 alone. One thread steps."""

    def __init__(self, runner: Runner, max_num_batched_tokens: int, safer_dtypes: list[str]) -> None:
        self.runner, self.world, self.safer_dtypes = runner, runner.world, safer_dtypes
        self.scheduler = _new_scheduler(runner, max_num_batched_tokens)
        self.inbox = Inbox(self.world)
        self.outbox: list[StepOutput] = []
        self.generations: dict[RequestId, Generation] = {}
        self.weight_bytes = weight_bytes(runner.model)
        # Qwen3.5's config names the end of a document, and only its tokenizer names the end of a turn.
        configured = np.ravel([runner.model.generation_config.eos_token_id]).tolist()
        self.end_tokens = {*configured, runner.family.prompter.tokenizer.eos_token_id}

    def add(self, request_id: RequestId, request: Request) -> None:
        self.inbox.put(Add(request_id, request))

    def reject(self, request_id: RequestId, error: TpinferError) -> None:
        """Give every rank the error of a request that could not be made."""
        self.inbox.put(Reject(request_id, error))

    def abort(self, request_id: RequestId) -> None:
        self.inbox.put(Abort(request_id))

    def step(self) -> None:
        """Adds to the outbox. Raises `Stopped` on every rank if any has had a signal, and can then go on."""
        for command in self.inbox.take(idle=not self.scheduler.sequences):
            self._apply(command)
        batch = self.scheduler.schedule()
        if batch is None:
            return
        self.runner.update_cache(batch.update)
        self._prefetch_media()
        if isinstance(batch, PrefillBatch):
            batch, logits = self._prefill(batch)
        else:
            logits = self._decode(batch)
        self.scheduler.commit(batch)
        sampled_tokens, stop_signal = self._sample(batch, logits)
        self._emit(batch, sampled_tokens)
        if stop_signal:
            raise Stopped(stop_signal)

    def take_outputs(self) -> list[StepOutput]:
        outputs, self.outbox = self.outbox, []
        return outputs

    def fail_all(self, error: BaseException) -> None:
        """After a step broke off at an unknown point, when nothing in the cache can be trusted."""
        for request_id, generation in self.generations.items():
            generation.close()
            self.outbox.append(StepOutput(request_id, error=explained(error)))
        self.generations.clear()
        self.scheduler = _new_scheduler(self.runner, self.scheduler.max_num_batched_tokens)

    def close(self) -> None:
        for generation in self.generations.values():
            generation.close()
        self.inbox.close()

    # The parts of a step

    def _apply(self, command: Command) -> None:
        request_id = command.request_id
        if isinstance(command, Add):
            generation = self.generations[request_id] = Generation(request_id, command.request, self.runner)
            if not self.inbox.start_transfer(command):
                self.scheduler.add(generation.sequence)
        elif isinstance(command, Reject):
            self._fail(request_id, command.error)
        elif request_id not in self.generations:
            pass  # it has ended since
        elif isinstance(command, Abort):
            self._finish(StepOutput(request_id), "abort")
        elif isinstance(command, Transferred):
            self.scheduler.add(self.generations[request_id].sequence)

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

    def _prefill(self, batch: PrefillBatch) -> tuple[PrefillBatch, Tensor]:
        """Returns the part of the batch that ran, and its logits."""
        batch, features = self._encode_media(batch)
        try:
            logits = self.runner.prefill(batch, features) if batch.chunks else torch.empty(0)
        except TpinferError as error:
            self._blame(batch, error)
            return replace(batch, chunks=()), torch.empty(0)
        for chunk in batch.chunks:
            self.generations[chunk.request_id].end_chunk(chunk)
        return batch, logits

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
        if len(suspects) == 1:
            self._fail(suspects[0], error)
            return
        for request_id in suspects:
            self.scheduler.preempt(self.generations[request_id].sequence, save_state=False)

    def _decode(self, batch: DecodeBatch) -> Tensor:
        use_graphs = all(self.generations[own.request_id].request.graphs for own in self.scheduler.running)
        return self.runner.decode(batch, use_graphs)

    def _sample(self, batch: Batch, logits: Tensor) -> tuple[list[tuple[float, float]], int]:
        """Rank 0 draws. One sum then tells every rank the tokens, whether commands wait, and any rank's signal."""
        world, request_ids = self.world, batch.sampled_ids
        head = [0.0] * (world.size + 1)  # float32 holds any token id exactly
        head[world.rank], head[-1] = world.stop_signal, len(self.inbox)
        step_output = torch.tensor(head + [0.0] * 2 * len(request_ids), device=world.device)
        if world.rank == 0 and request_ids:
            draws = [self.generations[request_id].draw(row) for request_id, row in zip(request_ids, logits)]
            step_output[len(head) :] = torch.cat(draws)
        values = world.wait(world.tp.all_reduce(step_output).tolist)
        *signals, num_commands = values[: len(head)]
        self.inbox.announced = num_commands > 0
        sampled = values[len(head) :]
        return list(zip(sampled[::2], sampled[1::2])), int(max(signals))

    def _emit(self, batch: Batch, sampled_tokens: list[tuple[float, float]]) -> None:
        for request_id, (token, logprob) in zip(batch.sampled_ids, sampled_tokens):
            if not math.isfinite(token + logprob):
                self._fail(request_id, _non_finite(self.safer_dtypes))
                continue
            generation = self.generations[request_id]
            generation.append(int(token), logprob)
            output = StepOutput(request_id, generation.request, int(token), logprob)
            sampling = generation.request.sampling
            if output.token_id in self.end_tokens and not sampling.ignore_eos:
                self._finish(output, "stop")
            elif len(generation.logprobs) == sampling.max_tokens:
                self._finish(output, "length")
            else:
                self.outbox.append(output)

    def _finish(self, output: StepOutput, finish_reason: str) -> None:
        generation = self.generations[output.request_id]
        self._retire(output.request_id, save_state=True)
        memory = {"weight_bytes": self.weight_bytes, "peak_bytes": machine.peak_bytes(self.world.device)}
        completion = generation.completion(finish_reason, self.world.all_gather_object(memory))
        self.outbox.append(replace(output, request=generation.request, completion=completion))

    def _fail(self, request_id: RequestId, error: TpinferError) -> None:
        self._retire(request_id, save_state=False)
        error.shared = True
        self.outbox.append(StepOutput(request_id, error=error))

    def _retire(self, request_id: RequestId, save_state: bool) -> None:
        if request_id in self.scheduler.sequences:
            self.scheduler.remove(request_id, save_state)
        if generation := self.generations.pop(request_id, None):
            generation.close()


def _new_scheduler(runner: Runner, max_num_batched_tokens: int) -> Scheduler:
    spec = runner.cache.spec
    return Scheduler(CacheManager(spec.page_size, spec.max_num_seqs, spec.checkpoint_rows), max_num_batched_tokens)


def _non_finite(safer_dtypes: list[str]) -> TpinferError:
    remedy = f"Try --dtype {' or '.join(safer_dtypes)}, and run" if safer_dtypes else "Run"
    return TpinferError(f"The model gave non-finite logits. {remedy} `tpinfer verify` to find where.")
