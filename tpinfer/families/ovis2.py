"""Ovis2: tiles, between marker tokens whose embeddings come from the visual vocabulary."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tpinfer.families.base import Family
from tpinfer.families.encoder import Encoder
from tpinfer.families.prompter import Prompter


class Ovis2Prompter(Prompter):
    tiled = True


class Ovis2Encoder(Encoder):
    def chunk_inputs(self, model: PreTrainedModel, ids: Tensor, is_media: Tensor, features: Tensor) -> dict[str, Any]:
        inputs = super().chunk_inputs(model, ids, is_media, features)
        table = model.base_model.visual_embeddings_table
        markers = self.config.visual_indicator_token_ids
        rows = table(torch.arange(len(table.weight) - len(markers), len(table.weight), device=ids.device))
        for marker, row in zip(markers, rows):
            inputs["inputs_embeds"][ids == marker] = row
        return inputs


class Ovis2(Family):
    prompter_type = Ovis2Prompter
    encoder_type = Ovis2Encoder
