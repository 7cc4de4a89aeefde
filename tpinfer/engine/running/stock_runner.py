"""Runs a model that keeps Transformers' own cache and attention. A batch's sequences go through it one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from tpinfer.distributed.out_of_memory import naming_out_of_memory
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.scheduling.batches import CacheUpdate, Chunk, DecodeBatch
from tpinfer.engine.setup import Setup
from tpinfer.families.encoder import Encoder
from tpinfer.kernels import Kernels
from tpinfer.kernels.attention import without_cudnn
from tpinfer.model.coupling import internals


@dataclass
class _History:
    """What one sequence has read."""

    #: The model makes its own, at the first chunk.
    cache: Cache | None = None
    is_media: list[np.ndarray] = field(default_factory=list)


class StockRunner(Runner):
    """The scheduler's pages hold nothing here. They only keep the running sequences within the plan."""

    def __init__(self, setup: Setup, model: PreTrainedModel, kernels: Kernels) -> None:
        super().__init__(setup, model, kernels)
        #: By row.
        self.histories: dict[int, _History] = {}

    @property
    def can_replay(self) -> bool:
        return False

    def update_cache(self, update: CacheUpdate) -> None:
        for row in update.freed_rows:
            self.histories.pop(row, None)

    def _catch_up(self, chunks: Sequence[Chunk], num_done: int, failure: Exception) -> None:
        """End the job. Such a model's collectives can depend on its input, so it is not known which ones are left."""
        raise failure

    @torch.inference_mode()
    def _prefill(self, chunks: Sequence[Chunk], features: Sequence[Tensor], hidden: Tensor | None) -> Tensor:
        counts = [int(chunk.is_media.sum()) for chunk in chunks]
        features_by_chunk = torch.cat(list(features)).split(counts) if features else [None] * len(chunks)
        return torch.cat(list(map(self._prefill_chunk, chunks, features_by_chunk)))

    def _prefill_chunk(self, chunk: Chunk, features: Tensor | None) -> Tensor:
        if not chunk.start:
            self.histories[chunk.row] = _History()
        history = self.histories[chunk.row]
        history.is_media.append(chunk.is_media)
        token_ids = self._packed([chunk.token_ids])[None]
        positions = self._packed([chunk.positions])
        is_media = np.concatenate(history.is_media)
        with given_media(self.family.encoder, self.model, token_ids, is_media, features) as inputs:
            return self._step(
                history, positions if len(positions) == 1 else positions[:, None], inputs, chunk.num_logits
            )

    @torch.inference_mode()
    def decode(self, batch: DecodeBatch, use_graphs: bool, hidden: Tensor | None = None) -> Tensor:
        rows = []
        with naming_out_of_memory("decoding", "--max-num-seqs", self.world):
            for token in batch.tokens:
                ids, positions = torch.tensor([[[token.token_id]], [[token.position]]], device=self.world.device)
                rows.append(self._step(self.histories[token.row], positions, {"input_ids": ids}, num_logits=1))
        return torch.cat(rows)

    def _step(self, history: _History, positions: Tensor, inputs: dict[str, Any], num_logits: int) -> Tensor:
        model = self.family.encoder.language_model(self.model)
        if hasattr(model.base_model, "get_rope_index"):  # otherwise the model counts them, from wherever it starts
            inputs["position_ids"] = positions
        with without_cudnn():
            output = model(**inputs, cache=history.cache, use_cache=True, logits_to_keep=max(1, num_logits))
        history.cache = output.cache
        return output.logits[0, output.logits.shape[1] - num_logits :]


@contextmanager
def given_media(
    encoder: Encoder, model: PreTrainedModel, ids: Tensor, all_is_media: np.ndarray, features: Tensor | None
) -> Iterator[dict[str, Any]]:
    """Yield the model's arguments for `ids`, [1, tokens]. `all_is_media` covers those and every token before them.

    The model is given ids and no embeddings, since some look up more than one embedding for each token.
    """
    so_far = torch.from_numpy(all_is_media[None]).to(ids.device)
    is_media = so_far[:, -ids.shape[1] :]
    inputs = {"input_ids": ids}
    if features is None or not len(features):
        yield inputs
        return
    argument = internals.picture_mask_argument(model)
    if argument:
        inputs[argument] = so_far.long()
    if encoder.depth > 1:
        yield inputs | encoder.chunk_inputs(model, ids, is_media, features)
        return

    def place(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
        return embeddings.index_put((is_media,), features[:, 0])

    with model.get_input_embeddings().register_forward_hook(place):
        yield inputs
