"""Qwen3.5's head for multi-token prediction, which its checkpoints have and its Transformers class does not build."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tpinfer.errors import InputError

#: The head's name in a model, and in a checkpoint.
NAME = "mtp"


class MtpHead(nn.Module):
    """From a token's final hidden state and the next token's embedding, a hidden state for the token after that."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        config = copy.deepcopy(decoder.config)
        width = config.hidden_size
        index = config.num_hidden_layers
        config.layer_types = [*config.layer_types, "full_attention"]
        config.num_hidden_layers += 1
        norms = (type(decoder.norm)(width, eps=config.rms_norm_eps) for _ in range(3))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norms
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[0])(config, index)])

    def forward(self, embeddings: Tensor, hidden: Tensor, position_embeddings: Any, cache: Any) -> Tensor:
        both = torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)), dim=-1)
        return self.norm(self.layers[0](self.fc(both), position_embeddings=position_embeddings, cache=cache))


def add_head(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Add the head to a model, without weights."""
    text = model.config.get_text_config()
    if not text.model_type.startswith("qwen3_5") or getattr(text, "mtp_num_hidden_layers", 0) != 1:
        raise InputError("--speculate mtp needs the head that Qwen3.5's checkpoints have. Any model can take ngram.")
    with torch.device("meta"):
        model.add_module(NAME, MtpHead(model.get_decoder()).to(dtype).requires_grad_(False).eval())


def is_in_head(name: str) -> bool:
    return name.startswith(f"{NAME}.")


def _decoder_and_head(model: PreTrainedModel) -> list[Any]:
    return [model.get_decoder(), *(child for child in model.children() if isinstance(child, MtpHead))]


def language_modules(model: PreTrainedModel) -> Iterator[Any]:
    """Yield the decoder's modules, and then those of any drafting head."""
    for root in _decoder_and_head(model):
        yield from root.modules()


def layer_stacks(model: PreTrainedModel) -> list[Any]:
    return [root for root in _decoder_and_head(model) if hasattr(root, "layers") and hasattr(root, "norm")]
