"""Every patch that a loaded model gets, in order. The modules' forwards stay Transformers' own."""

from collections.abc import Sequence
from typing import Any

from tpinfer import log
from tpinfer.distributed.communicator import Communicator
from tpinfer.errors import InputError
from tpinfer.kernels import Kernels
from tpinfer.model import fused_layers, internals, sharded_layers
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.forward_context import ForwardContext
from tpinfer.model.layers import KINDS, attention
from tpinfer.model.partition import Share


def prepare_model(
    model: Any, shares: Sequence[Share], tp: Communicator, kernels: Kernels, context: ForwardContext | None
) -> None:
    """With a `context` the model is for the engine. Without one it keeps stock attention, for stock `generate`."""
    fuse = context is not None and kernels.name != "torch"
    sharded_layers.resize_modules(model, shares)
    sharded_layers.count_biases_once(model, shares, tp.rank)
    fused_layers.use_weight_kernels(model, kernels, every_linear=fuse)
    sharded_layers.join_ranks(model, shares, tp)  # after the kernels, since it wraps their forwards
    if fuse:
        fused_layers.use_step_kernels(model, kernels)
    if fuse and model.device.type == "cpu":
        fused_layers.use_tower_kernels(model, kernels)
    if context is not None:
        internals.set_attention(model.config.get_text_config(), attention.IMPLEMENTATION)
        for share in shares:
            KINDS[share.block.kind].use_cache(model.get_submodule(share.block.module), context)


def check_runnable(blueprint: Blueprint) -> None:
    """Refuse, by name, what the engine would get wrong, and say what it would do slowly."""
    if why := _refusal(blueprint):
        raise InputError(f"tpinfer's engine cannot run {blueprint.config.model_type}: it has {why}.")
    for kind in dict.fromkeys(block.kind for block in blueprint.blocks):
        if remark := KINDS[kind].remark(blueprint.config.get_text_config()):
            log.note_once(remark)


def _refusal(blueprint: Blueprint) -> str | None:
    text = blueprint.config.get_text_config()
    layer_types = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    kind_of = {layer_type: name for name, kind in KINDS.items() for layer_type in kind.layer_types}
    if unknown := set(layer_types) - kind_of.keys():
        return f"layers of type {', '.join(sorted(unknown))}"
    declared = sorted(kind_of[layer_type] for layer_type in layer_types)
    if declared != sorted(block.kind for block in blueprint.blocks if block.has_heads):
        return "layers other than causal attention"
    for block in blueprint.blocks:
        if why := KINDS[block.kind].refusal(blueprint.module(block.module), text):
            return why
    return None
