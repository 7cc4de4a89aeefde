"""Runs a model that keeps Transformers' own cache and attention. A batch's sequences go through it one at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tpinfer.engine.running.out_of_memory import naming_out_of_memory
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.scheduling.batches import CacheUpdate, Chunk, DecodeBatch, PrefillBatch
from tpinfer.engine.setup import Setup
from tpinfer.families.encoder import Encoder
from tpinfer.kernels import Kernels
from tpinfer.model.patching import internals


@dataclass
class _History:
    #: The model makes its own, at the first chunk.
    cache: Any = None
    is_media: list[np.ndarray] = field(default_factory=list)


class StockRunner(Runner):
    """The scheduler's pages hold nothing here. They only keep the running sequences within the plan."""

    def __init__(self, setup: Setup, model: Any, kernels: Kernels) -> None:
        super().__init__(setup, model, kernels)
        #: By row.
        self.histories: dict[int, _History] = {}

    @property
    def can_replay(self) -> bool:
        return False

    def update_cache(self, update: CacheUpdate) -> None:
        for row in update.freed_rows:
            self.histories.pop(row, None)

    @torch.inference_mode()
    def prefill(self, batch: PrefillBatch, features: Sequence[Tensor], hidden: Tensor | None = None) -> Tensor:
        """On several ranks a failure ends the job, since it is not known which sums the others go on to make."""
        counts = [int(chunk.is_media.sum()) for chunk in batch.chunks]
        by_chunk = torch.cat(list(features)).split(counts) if features else [None] * len(counts)
        failure, rows = None, []
        try:
            with naming_out_of_memory("prefill", "--max-num-batched-tokens", self.world):
                rows = [self._prefill_chunk(chunk, own) for chunk, own in zip(batch.chunks, by_chunk)]
        except Exception as error:
            if self.group.size > 1:
                raise
            failure = error
        self.group.raise_any(failure, heed_signals=False)
        return torch.cat(rows)[[index for index, chunk in enumerate(batch.chunks) if chunk.is_last]]

    def _prefill_chunk(self, chunk: Chunk, features: Tensor | None) -> Tensor:
        if not chunk.start:
            self.histories[chunk.row] = _History()
        history, device = self.histories[chunk.row], self.world.device
        history.is_media.append(chunk.is_media)
        ids, positions = (torch.from_numpy(own).to(device) for own in (chunk.token_ids[None], chunk.positions))
        with given_media(self.family.encoder, self.model, ids, np.concatenate(history.is_media), features) as inputs:
            return self._step(history, positions if len(positions) == 1 else positions[:, None], inputs)

    @torch.inference_mode()
    def decode(self, batch: DecodeBatch, use_graphs: bool, hidden: Tensor | None = None) -> Tensor:
        rows = []
        with naming_out_of_memory("decoding", "--max-num-seqs", self.world):
            for token in batch.tokens:
                ids, positions = torch.tensor([[[token.token_id]], [[token.position]]], device=self.world.device)
                rows.append(self._step(self.histories[token.row], positions, {"input_ids": ids}))
        return torch.cat(rows)

    def _step(self, history: _History, positions: Tensor, inputs: dict[str, Any]) -> Tensor:
        model = self.family.encoder.language_model(self.model)
        if hasattr(model.base_model, "get_rope_index"):  # otherwise the model counts them, from wherever it starts
            inputs["position_ids"] = positions
        output = model(**inputs, cache=history.cache, use_cache=True, logits_to_keep=1)
        history.cache = output.cache
        return output.logits[:, -1]


@contextmanager
def given_media(
    encoder: Encoder, model: Any, ids: Tensor, all_is_media: np.ndarray, features: Tensor | None
) -> Iterator[dict[str, Any]]:
    """The model's arguments for `ids`, [1, tokens]. `all_is_media` covers those and every token before them.

    The model is given ids and no embeddings, since some look up more than one embedding for each token.
    """
    so_far = torch.from_numpy(all_is_media[None]).to(ids.device)
    is_media, inputs = so_far[:, -ids.shape[1] :], {"input_ids": ids}
    if features is None or not len(features):
        yield inputs
        return
    if argument := internals.picture_mask_argument(model):
        inputs[argument] = so_far.long()
    if encoder.depth > 1:
        yield inputs | encoder.chunk_inputs(model, ids, is_media, features)
        return

    def place(_module: Any, _ids: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_put((is_media,), features[:, 0])

    with model.get_input_embeddings().register_forward_hook(place):
        yield inputs
