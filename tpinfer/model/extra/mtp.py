"""Qwen3.5's head for multi-token prediction, which its checkpoints have and its Transformers class does not build."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tpinfer.errors import InputError

#: The head's name in a model, and in a checkpoint.
NAME = "mtp"


class MtpHead(nn.Module):
    """From a token's final hidden state and the next token's embedding, a hidden state for the token after that."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        config = copy.deepcopy(decoder.config)
        width, index = config.hidden_size, config.num_hidden_layers
        config.layer_types = [*config.layer_types, "full_attention"]
        config.num_hidden_layers += 1
        norms = (type(decoder.norm)(width, eps=config.rms_norm_eps) for _ in range(3))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norms
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[0])(config, index)])

    def forward(self, embeddings: Tensor, hidden: Tensor, position_embeddings: Any, cache: Any) -> Tensor:
        both = torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)), dim=-1)
        return self.norm(self.layers[0](self.fc(both), position_embeddings=position_embeddings, cache=cache))


def add_head(model: Any, dtype: torch.dtype) -> None:
    """Without weights."""
    text = model.config.get_text_config()
    if not text.model_type.startswith("qwen3_5") or getattr(text, "mtp_num_hidden_layers", 0) != 1:
        raise InputError("--speculate mtp needs the head that Qwen3.5's checkpoints have. Any model can take ngram.")
    with torch.device("meta"):
        model.add_module(NAME, MtpHead(model.get_decoder()).to(dtype).requires_grad_(False).eval())


def is_in_head(name: str) -> bool:
    return name.startswith(f"{NAME}.")


def _decoder_and_head(model: Any) -> list[Any]:
    return [model.get_decoder(), *(own for own in model.children() if isinstance(own, MtpHead))]


def language_modules(model: Any) -> Iterator[Any]:
    """The decoder's, and then any head's."""
    for root in _decoder_and_head(model):
        yield from root.modules()


def layer_stacks(model: Any) -> list[Any]:
    return [own for own in _decoder_and_head(model) if hasattr(own, "layers") and hasattr(own, "norm")]
