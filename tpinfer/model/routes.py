"""Decides which cache a model runs on.

tpinfer's paged cache takes layers that it knows in full. Any other model keeps Transformers' cache and attention,
one cache for each sequence. That is slower, and right by construction.
"""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from tpinfer.model.cache import LayerCacheSpec
from tpinfer.model.coupling import internals
from tpinfer.model.layers import KINDS
from tpinfer.model.partition import Block


def paging_obstacle(model: PreTrainedModel, blocks: Sequence[Block], takes_media: bool) -> str | None:
    """What the model has that the paged cache would get wrong."""
    text = model.config.get_text_config()
    if takes_media and internals.picture_mask_argument(model):
        return "pictures that attend in both directions"
    for block in blocks:
        why = KINDS[block.kind].paging_obstacle(model.get_submodule(block.module), text)
        if why:
            return why
    if getattr(text, "cross_attention_layers", None):
        return "cross-attention"
    if "is_initialized" in internals.names_used(model.base_model):
        return "a mask that depends on what is cached"
    layer_types = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    kind_of = {layer_type: name for name, kind in KINDS.items() for layer_type in kind.layer_types}
    unknown = set(layer_types) - kind_of.keys()
    if unknown:
        return f"layers of type {', '.join(sorted(unknown))}"
    if sorted(kind_of[layer_type] for layer_type in layer_types) != sorted(
        block.kind for block in blocks if block.has_heads
    ):
        return "attention that is not split"
    windows = set(internals.windows(text).values())
    if len(windows) > 1 or (windows and any(KINDS[block.kind].is_recurrent for block in blocks)):
        return "windows of several sizes, or beside recurrent layers"
    decoder = model.get_decoder()
    inner = decoder.get_decoder() if isinstance(decoder, PreTrainedModel) else decoder  # BLIP-2's has a head around it
    known = {decoder, inner, *(model.get_submodule(block.module) for block in blocks)}
    for module in decoder.modules():
        if module not in known and internals.keeps_state(module):
            return f"a state in {type(module).__name__}"
    if any(".experts." in block.module for block in blocks):
        return "experts that are called one by one"
    return None


def whole_attention(model: PreTrainedModel, blocks: Sequence[Block]) -> dict[str, LayerCacheSpec]:
    """By module, an estimate of the cache of each attention that is not split."""
    split = {block.module for block in blocks}
    decoder = set(model.get_decoder().modules())
    specs = {}
    for name, module in model.named_modules():
        if module in decoder and name not in split and type(module).__name__.endswith("Attention"):
            keys = getattr(module, "k_proj", None)
            width = (
                keys.out_features if isinstance(keys, torch.nn.Linear) else model.config.get_text_config().hidden_size
            )
            specs[name] = LayerCacheSpec(kv_heads=1, head_dim=width)
    return specs
