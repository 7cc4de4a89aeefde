"""Runs one batch through this rank's part of the model."""

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpinfer.distributed import machine
from tpinfer.engine.running.graphs import CudaRecorder, Graphs, Step
from tpinfer.engine.running.mtp_runner import MtpRunner
from tpinfer.engine.running.out_of_memory import naming_out_of_memory
from tpinfer.engine.scheduling.batches import CacheUpdate, Chunk, DecodeBatch, DecodeToken, PrefillBatch
from tpinfer.engine.scheduling.sequence import RequestId
from tpinfer.engine.setup import Setup
from tpinfer.kernels import Kernels
from tpinfer.kernels.attention import Paging
from tpinfer.model.cache import PAGE_SIZE, Cache
from tpinfer.model.forward_context import ForwardContext, PrefillLayout, Span
from tpinfer.model.partition import one_for_each_sum
from tpinfer.model.patching.prepare import prepare_model
from tpinfer.model.patching.stage import StageForward
from tpinfer.model.weights.load import weight_bytes


class Runner:
    """With the whole model, a batch gives logits. A pipeline stage gives hidden states for the next, [tokens, width].

    The last stage's are the head's input, and go back to the first, whose `head` turns them into logits.
    """

    def __init__(self, setup: Setup, model: Any, kernels: Kernels) -> None:
        self.family, self.model, self.kernels = setup.family, model, kernels
        self.world, self.group, self.dcp_group = setup.world, setup.stage_group, setup.dcp_group
        self.blueprint, self.part = blueprint, part = setup.blueprint, setup.part
        self.shares, self.weight_bytes = blueprint.shares(part), weight_bytes(model)
        self.cache = Cache(setup.cache_spec, self.world.device)
        self.page_size = self.cache.spec.page_size
        most_heads = math.ceil(
            max([0, *(own.units for own in blueprint.blocks if own.kind == "attention")]) / part.tp_size
        )
        self.context = ForwardContext(self.cache, kernels, self.dcp_group.communicator, most_heads)
        self.graphs, self.head_graphs, self.draft_graphs = (Graphs(self.group) for _ in range(3))
        context = self.context if self.cache.spec.is_paged else None
        prepare_model(model, self.shares, self.group.communicator, kernels, context, is_for_engine=True)
        most_tokens = max(self.cache.spec.most_decoded_tokens, *CudaRecorder.sizes)
        if blueprint.options.speculate == "mtp":
            self.mtp = MtpRunner(model, self.context, self._zeros(most_tokens, blueprint.hidden_size))
        self.stage: StageForward | None = None
        if part.layers is not None:
            self.stage = StageForward(model, model.get_submodule(blueprint.layer_list), part.layers)
            width = model.get_output_embeddings().in_features if part.has_ends else blueprint.hidden_size
            #: Hidden states from another stage, at an address that a graph can keep.
            self.received = self._zeros(most_tokens, width)

    @property
    def can_replay(self) -> bool:
        """gloo's collectives can be neither captured nor taped."""
        return self.kernels.static and not self.group.uses_gloo and not self.dcp_group.uses_gloo

    def memory(self) -> dict[str, int]:
        """As a result shows it."""
        peak_bytes = machine.peak_bytes(self.world.device)
        return {"rank": self.world.rank, "weight_bytes": self.weight_bytes, "peak_bytes": peak_bytes}

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.blueprint.dtype, device=self.world.device)

    def warm_up(self, tokens: int) -> None:
        """A step of text, so that cuBLAS, Triton and NCCL take the memory that they keep."""
        pages, ids = tuple(range(self.cache.spec.num_pages(tokens))), np.zeros(tokens, np.int64)
        chunk = Chunk(RequestId(0, 0), 0, tokens, ids, ids > 0, np.arange(tokens)[None], pages, row=0)
        batch = PrefillBatch(CacheUpdate(len(pages)), (chunk,))
        self.update_cache(batch.update)
        self.prefill(batch, [], None if self.part.has_ends else self._zeros(tokens, self.blueprint.hidden_size))
        self.update_cache(CacheUpdate(0, freed_rows=(0,)))

    def update_cache(self, update: CacheUpdate) -> None:
        if update.num_pages != self.cache.num_pages:
            self.graphs.clear()
            self.draft_graphs.clear()
            with naming_out_of_memory("the KV cache", "--max-total-tokens, --max-tokens or --fps", self.world):
                self.cache.resize(update.num_pages)
        self.cache.lend_window_pages(update.window_loans)
        for page_copy in update.page_copies:
            self.cache.copy_page(*page_copy)
        for state_copy in update.state_copies:
            self.cache.copy_state(*state_copy)

    # Prefill

    @torch.inference_mode()
    def prefill(self, batch: PrefillBatch, features: Sequence[Tensor], hidden: Tensor | None = None) -> Tensor:
        """After the last layer, there is a row for each chunk that ends its sequence.

        If it fails on any rank of the stage, all of them raise that error, and they are still in step.
        """
        ends = np.cumsum([chunk.stop - chunk.start for chunk in batch.chunks]).tolist()
        last_tokens = [end - 1 for end, chunk in zip(ends, batch.chunks) if chunk.is_last]
        logit_tokens = last_tokens or [ends[-1] - 1]  # the model gives at least one row
        failure, calls_before = None, self._num_collectives()
        try:
            with naming_out_of_memory("prefill", "--max-num-batched-tokens", self.world):
                output = self._prefill(batch.chunks, features, logit_tokens, hidden)
        except Exception as error:
            failure = _without_tensors(error)
        if failure:  # join the collectives that the other ranks go on to make, with zeros
            collectives = list(self._collectives(batch.chunks, ends[-1], len(logit_tokens)))
            for collective, shape in collectives[self._num_collectives() - calls_before :]:
                collective(self._zeros(*shape))
        self.group.raise_any(failure, heed_signals=False)
        has_last_layer = self.part.layers is None or self.part.layers.stop == self.blueprint.layers
        return output[: len(last_tokens)] if has_last_layer else output

    def _prefill(
        self, chunks: Sequence[Chunk], features: Sequence[Tensor], logit_tokens: list[int], hidden: Tensor | None
    ) -> Tensor:
        def packed(arrays: list[Any]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays, axis=-1)).to(self.world.device)

        ids = packed([chunk.token_ids for chunk in chunks])[None]  # [1, tokens]
        positions = packed([chunk.positions for chunk in chunks])  # [axes, tokens]
        slots = [[self.cache.slot(own.pages, token) for token in range(own.start, own.stop)] for own in chunks]
        self.context.begin(PrefillLayout(self._spans(chunks), packed(slots)))
        inputs = {"input_ids": ids}
        if features:
            is_media = packed([chunk.is_media for chunk in chunks])[None]
            inputs = self.family.encoder.chunk_inputs(self.model, ids, is_media, torch.cat(list(features)))
        positions = positions if len(positions) == 1 else positions[:, None]  # the batch is the next to last axis
        forward = partial(self._forward, positions, torch.tensor(logit_tokens, device=self.world.device), **inputs)
        return (self.stage.run(forward, self.stage.own, hidden) if self.stage else forward())[0]

    def _spans(self, chunks: Sequence[Chunk]) -> tuple[Span, ...]:
        spans, offset = [], 0
        for chunk in chunks:
            own = chunk.pages[: self.cache.spec.num_pages(chunk.stop)]
            run = range(own[0], own[0] + len(own))
            pages = slice(run.start, run.stop) if own == tuple(run) else torch.tensor(own, device=self.world.device)
            tokens = slice(offset, offset + chunk.stop - chunk.start)
            spans.append(Span(tokens, pages, chunk.stop, chunk.row, chunk.checkpoint_row))
            offset = tokens.stop
        return tuple(spans)

    def _num_collectives(self) -> int:
        return sum(group.communicator.num_calls for group in {self.group, self.dcp_group})

    def _collectives(
        self, chunks: Sequence[Chunk], tokens: int, logit_rows: int
    ) -> Iterator[tuple[Callable[[Tensor], Tensor], tuple[int, ...]]]:
        """Those of a prefill step in order, each with its shape."""
        tp, dcp, spec = self.group.communicator, self.dcp_group.communicator, self.cache.spec
        if tp.size == 1:
            return
        if self.part.has_ends:
            yield tp.all_reduce, (tokens, self.model.get_input_embeddings().weight.shape[1])
        for block in one_for_each_sum(share.block for share in self.shares if share.block.kind != "vocabulary"):
            if block.kind == "attention" and dcp.size > 1:
                layer = spec.layers[self.blueprint.module(block.module).layer_idx]
                for chunk in chunks:
                    skipped = spec.pages_before_window(chunk.start) * spec.page_size if layer.window else 0
                    yield dcp.all_gather, (2, 1, math.ceil((chunk.stop - skipped) / dcp.size), layer.head_dim)
            yield tp.all_reduce, (tokens, self.blueprint.hidden_size)
        if not self.stage:
            yield tp.all_reduce, (logit_rows, self.blueprint.blocks[-1].units)

    # Decoding

    @torch.inference_mode()
    def decode(self, batch: DecodeBatch, use_graphs: bool, hidden: Tensor | None = None) -> Tensor:
        """One more token of each sequence, with any drafts, and a row for each."""
        if hidden is not None:
            self.received[: len(hidden)] = hidden
        inputs = torch.tensor(list(zip(*map(self._fields, batch.tokens))))
        return self._repeat(self.graphs, self.decode_step, inputs, self._padding(), use_graphs)

    def _fields(self, token: DecodeToken) -> tuple[int, ...]:
        """Its id and its position, and then its part of a `Paging`."""
        self.cache.write_page_table(token.row, token.pages)
        length, slot = self.cache.spec.num_own(token.length), self.cache.slot(token.pages, token.length - 1)
        return token.token_id, token.position, token.row, length, slot, token.state_row, token.depth

    def _padding(self) -> tuple[int, ...]:
        row = self.cache.spec.padding_row
        return 0, 0, row, 1, self.cache.padding_slot, row, 0

    def _begin_decoding(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        token_ids, positions, rows, lengths, slots, state_rows, depths = (inputs[field] for field in range(7))
        self.context.begin(Paging(self.cache.page_tables, rows, lengths, slots, state_rows, depths, PAGE_SIZE))
        return token_ids, positions

    def decode_step(self, inputs: Tensor) -> Tensor:
        """All that varies is in the page tables and in `inputs`, [fields, batch], so that a graph can repeat it."""
        token_ids, positions = self._begin_decoding(inputs)
        forward = partial(self._forward, positions[:, None], 1, input_ids=token_ids[:, None])
        if not self.stage:
            return forward()[:, -1]
        hidden = None if self.part.has_ends else self.received[: len(token_ids)]
        return self.stage.run(forward, self.stage.own, hidden)[:, -1]

    @torch.inference_mode()
    def draft(self, tokens: list[DecodeToken], logit_rows: list[int], use_graphs: bool) -> list[int]:
        """The drafting head's guess at what follows each token, which came of that row of the latest logits."""
        inputs = torch.tensor([*zip(*map(self._fields, tokens)), logit_rows])
        drafts = self._repeat(self.draft_graphs, self._draft_step, inputs, (*self._padding(), 0), use_graphs)
        return self.group.wait(drafts.tolist)

    def _draft_step(self, inputs: Tensor) -> Tensor:
        return self.mtp.step(*self._begin_decoding(inputs), inputs[-1])

    @torch.inference_mode()
    def head(self, hidden: Tensor, use_graphs: bool) -> Tensor:
        """On a pipeline's first stage: the logits for what the last stage gave."""
        self.received[: len(hidden)] = hidden
        positions = torch.zeros(1, len(hidden), dtype=torch.long)
        return self._repeat(self.head_graphs, self._head_step, positions, (0,), use_graphs)

    def _head_step(self, positions: Tensor) -> Tensor:
        """Through the model's forward with no layer running, since that may scale or cap the logits."""
        assert self.stage
        positions = positions[0, :, None]
        forward = partial(self._forward, positions, 1, inputs_embeds=self.stage.no_embeddings(positions))
        return self.stage.run(forward, self.stage.head, self.received[: len(positions)])[:, -1]

    def _repeat(self, graphs: Graphs, step: Step, inputs: Tensor, padding: tuple[int, ...], use_graphs: bool) -> Tensor:
        with naming_out_of_memory("decoding", "--max-num-seqs", self.world):
            if use_graphs and self.can_replay:
                return graphs.run(step, inputs, padding)
            graphs.clear()  # their memory is not in the plan
            return step(inputs.to(self.world.device))

    def _forward(self, positions: Tensor, logits_to_keep: Tensor | int, **inputs: Any) -> Tensor:
        model = self.family.encoder.language_model(self.model)
        settings = {"cache": self.context, "use_cache": True, "logits_to_keep": logits_to_keep}
        return model(**inputs, position_ids=positions, **settings).logits


def _without_tensors(error: Exception) -> Exception:
    """A traceback's frames hold the activations, and after running out of memory those must go."""
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    return error
