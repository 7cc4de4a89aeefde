"""Runs one step of the model: a chunk of one prompt, or one token for each of a batch."""

from collections.abc import Sequence as Many
from typing import Any

import torch
from torch import Tensor

from tpinfer.engine import adapt
from tpinfer.engine.cache import Cache
from tpinfer.engine.graphs import Graphs
from tpinfer.engine.scheduler import Admission, Prefill, Sequence
from tpinfer.engine.stages import stage
from tpinfer.engine.vision import VisionFeed
from tpinfer.families.base import Family
from tpinfer.families.prompt import Prompt
from tpinfer.kernels import Kernels
from tpinfer.parallel.group import Group


class Runner:
    def __init__(self, family: Family, model: Any, group: Group, kernels: Kernels, seats: int) -> None:
        self.family, self.model, self.group, self.kernels = family, model, group, kernels
        shares = family.blueprint.shares(group.size, group.rank)
        self.cache = Cache(model, shares, seats, family.blueprint.dtype, group.device, kernels)
        self.graphs, self.use_graphs = Graphs(group), False
        adapt.use_cache(model, shares, self.cache)

    @property
    def can_replay(self) -> bool:
        """gloo's collectives can be neither captured nor taped."""
        group = self.group
        return self.kernels.static and (group.device.type == "cuda" or group.size == 1 or group.memory is not None)

    @torch.inference_mode()
    def warm_up(self, tokens: int) -> None:
        """A chunk of text, so that cuBLAS, Triton and NCCL take the memory that they keep."""
        with stage("prefill", "--max-num-batched-tokens", self.group):
            self.cache.resize(tokens)
            self.cache.chunk, self.cache.rows = (0, 0), torch.zeros(1, dtype=torch.long, device=self.group.device)
            positions = torch.arange(tokens, device=self.group.device)[None]
            self._forward(positions, input_ids=torch.zeros_like(positions))
            self.cache.resize(0)

    def admit(self, sequence: Sequence, admission: Admission, graphs: bool) -> None:
        cache, donor = self.cache, admission.donor
        self.use_graphs = graphs and self.can_replay
        if admission.capacity != cache.capacity or not self.use_graphs:
            self.graphs.clear()
        with stage("the KV cache", "--max-tokens, --max-model-len or --fps", self.group):
            if admission.capacity != cache.capacity:
                cache.resize(admission.capacity)
            if donor:
                cache.copy_prefix(donor.start, sequence.start, admission.reused)
        cache.start_state(sequence.seat, donor.seat if donor else None)

    @torch.inference_mode()
    def prefill(self, step: Prefill, prompt: Prompt, positions: Tensor, feed: VisionFeed | None) -> Tensor:
        """The logits after the chunk, [1, vocabulary]."""
        sequence, span, device = step.sequence, slice(step.start, step.stop), self.group.device
        with stage("prefill", "--max-num-batched-tokens", self.group):
            ids = torch.from_numpy(prompt.ids[span]).to(device, torch.long)[None]
            inputs = {"input_ids": ids}
            if feed:
                is_media = torch.from_numpy(prompt.is_media[span])
                inputs = self.family.chunk_inputs(
                    self.model, ids, is_media.to(device)[None], feed.take(int(is_media.sum()))
                )
            self.cache.chunk = sequence.start, sequence.start + step.start
            self.cache.rows = torch.tensor([sequence.seat], device=device)
            logits = self._forward(positions[..., span].to(device), **inputs)
        if step.stop == sequence.mark:
            self.cache.save_state(sequence.seat)
        return logits

    @torch.inference_mode()
    def decode(self, sequences: Many[Sequence], tokens: Many[int], positions: Many[int]) -> Tensor:
        """The logits after one more token of each sequence, [batch, vocabulary]."""
        places = zip(*((own.seat, own.start, own.start + own.filled) for own in sequences))
        inputs = torch.tensor([tokens, positions, *places])
        with stage("decoding", "--max-num-seqs", self.group):
            if not self.use_graphs:
                return self.decode_step(inputs.to(self.group.device))
            spare = self.cache.capacity
            return self.graphs.run(
                self.decode_step, inputs, torch.tensor([[0], [0], [2 * self.cache.seats], [spare], [spare]])
            )

    def decode_step(self, inputs: Tensor) -> Tensor:
        """All that varies is in `inputs`, [5, batch]: token, position, seat, first slot and this token's slot."""
        self.cache.chunk, self.cache.rows, self.cache.spans = None, inputs[2], inputs[3:]
        return self._forward(inputs[1, :, None], input_ids=inputs[0, :, None])

    def _forward(self, positions: Tensor, **inputs: Any) -> Tensor:
        model = self.family.language_model(self.model)
        return model(**inputs, position_ids=positions, cache=self.cache, use_cache=True, logits_to_keep=1).logits[:, -1]
