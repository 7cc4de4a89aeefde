"""Runs one batch through the model."""

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpinfer.distributed.world import World
from tpinfer.engine.batches import CacheUpdate, Chunk, DecodeBatch, PrefillBatch
from tpinfer.engine.graphs import Graphs
from tpinfer.engine.out_of_memory import naming_out_of_memory
from tpinfer.engine.sequence import RequestId
from tpinfer.families.base import Family
from tpinfer.kernels import Kernels
from tpinfer.kernels.attention import Paging
from tpinfer.model.cache import Cache
from tpinfer.model.forward_context import ForwardContext, PrefillLayout, Span
from tpinfer.model.prepare import prepare_model
from tpinfer.model.sharded_layers import all_reduce_shapes


class Runner:
    def __init__(self, family: Family, model: Any, world: World, kernels: Kernels, max_num_seqs: int) -> None:
        self.family, self.model, self.world, self.kernels = family, model, world, kernels
        self.shares = family.blueprint.shares(world.size, world.rank)
        self.cache = Cache(family.blueprint.cache_spec(world.size, world.rank, max_num_seqs), world.device)
        self.page_size = self.cache.spec.page_size
        self.context, self.graphs = ForwardContext(self.cache, kernels), Graphs(world)
        prepare_model(model, self.shares, world.tp, kernels, self.context)

    @property
    def can_replay(self) -> bool:
        """gloo's collectives can be neither captured nor taped."""
        world = self.world
        uses_gloo = world.size > 1 and world.device.type == "cpu" and world.tp.shared_memory is None
        return self.kernels.static and not uses_gloo

    def warm_up(self, tokens: int) -> None:
        """A step of text, so that cuBLAS, Triton and NCCL take the memory that they keep."""
        pages, ids = tuple(range(self.cache.spec.num_pages(tokens))), np.zeros(tokens, np.int64)
        chunk = Chunk(RequestId(0, 0), 0, tokens, ids, ids > 0, np.arange(tokens)[None], pages, row=0)
        batch = PrefillBatch(CacheUpdate(len(pages)), (chunk,))
        self.update_cache(batch.update)
        self.prefill(batch, [])
        self.update_cache(CacheUpdate(0))

    def update_cache(self, update: CacheUpdate) -> None:
        if update.num_pages != self.cache.num_pages:
            self.graphs.clear()
            with naming_out_of_memory("the KV cache", "--max-total-tokens, --max-tokens or --fps", self.world):
                self.cache.resize(update.num_pages)
        for page_copy in update.page_copies:
            self.cache.copy_page(*page_copy)
        for state_copy in update.state_copies:
            self.cache.copy_state(*state_copy)

    @torch.inference_mode()
    def prefill(self, batch: PrefillBatch, features: Sequence[Tensor]) -> Tensor:
        """The logits after each chunk that ends its sequence, [sequences, vocabulary].

        If it fails on any rank, every rank raises that error, and they are still in step.
        """
        ends = np.cumsum([chunk.stop - chunk.start for chunk in batch.chunks]).tolist()
        last_tokens = [end - 1 for end, chunk in zip(ends, batch.chunks) if chunk.is_last]
        logit_tokens = last_tokens or [ends[-1] - 1]  # the model gives at least one row
        failure, all_reduces_before = None, self.world.tp.num_all_reduces
        try:
            with naming_out_of_memory("prefill", "--max-num-batched-tokens", self.world):
                logits = self._prefill(batch.chunks, features, logit_tokens)
        except Exception as error:
            failure = _without_tensors(error)
        if failure:
            shapes = all_reduce_shapes(self.model, self.shares, ends[-1], len(logit_tokens))
            self._keep_in_step(shapes[self.world.tp.num_all_reduces - all_reduces_before :])
        self.world.raise_any(failure, heed_signals=False)
        return logits[: len(last_tokens)]

    def _prefill(self, chunks: Sequence[Chunk], features: Sequence[Tensor], logit_tokens: list[int]) -> Tensor:
        def packed(arrays: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays, axis=-1)).to(self.world.device)

        ids = packed([chunk.token_ids for chunk in chunks])[None]  # [1, tokens]
        positions = packed([chunk.positions for chunk in chunks])  # [axes, tokens]
        self.context.layout = PrefillLayout(self._spans(chunks), packed([self._slots(chunk) for chunk in chunks]))
        inputs = {"input_ids": ids}
        if features:
            is_media = packed([chunk.is_media for chunk in chunks])[None]
            inputs = self.family.encoder.chunk_inputs(self.model, ids, is_media, torch.cat(list(features)))
        positions = positions if len(positions) == 1 else positions[:, None]  # the batch is the next to last axis
        return self._forward(positions, torch.tensor(logit_tokens, device=self.world.device), **inputs)[0]

    def _slots(self, chunk: Chunk) -> np.ndarray:
        page_indices, offsets = np.divmod(np.arange(chunk.start, chunk.stop), self.page_size)
        return np.array(chunk.pages)[page_indices] * self.page_size + offsets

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

    def _keep_in_step(self, shapes: list[tuple[int, int]]) -> None:
        """Join the all-reduces that the other ranks go on to make, with zeros."""
        for shape in shapes if self.world.size > 1 else ():
            self.world.tp.all_reduce(torch.zeros(shape, dtype=self.family.blueprint.dtype, device=self.world.device))

    @torch.inference_mode()
    def decode(self, batch: DecodeBatch, use_graphs: bool) -> Tensor:
        """The logits after one more token of each sequence, [sequences, vocabulary]."""
        columns = []
        for token in batch.tokens:
            self.cache.write_page_table(token.row, token.pages)
            page_index, offset = divmod(token.length - 1, self.page_size)
            slot = token.pages[page_index] * self.page_size + offset
            columns.append((token.token_id, token.position, token.row, token.length, slot))
        inputs = torch.tensor(list(zip(*columns)))
        with naming_out_of_memory("decoding", "--max-num-seqs", self.world):
            if use_graphs and self.can_replay:
                padding = (0, 0, self.cache.spec.padding_row, 1, self.cache.num_pages * self.page_size)
                return self.graphs.run(self.decode_step, inputs, padding)
            self.graphs.clear()  # their memory is not in the plan
            return self.decode_step(inputs.to(self.world.device))

    def decode_step(self, inputs: Tensor) -> Tensor:
        """All that varies is in the page tables and in `inputs`, [5, batch], so that a graph can repeat it."""
        token_ids, positions, rows, lengths, slots = (inputs[field] for field in range(5))
        self.context.layout = Paging(self.cache.page_tables, rows, lengths, slots, self.page_size)
        return self._forward(positions[:, None], 1, input_ids=token_ids[:, None])[:, -1]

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
