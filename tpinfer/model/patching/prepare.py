"""Every patch that a loaded model gets, in order. The modules' forwards stay Transformers' own."""

import inspect
from collections.abc import Sequence
from typing import Any

from tpinfer import log
from tpinfer.distributed.communicator import Communicator
from tpinfer.errors import InputError
from tpinfer.kernels import Kernels
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.forward_context import ForwardContext
from tpinfer.model.layers import KINDS, attention
from tpinfer.model.partition import Share
from tpinfer.model.patching import fused_layers, fused_step, fused_tower, internals, sharded_layers

#: What cannot be told from a model's signature.
REFUSED = {
    "idefics": "every step needs a picture, for cross-attention",
    "kosmos-2": "every prompt needs a picture, with a mask of its own",
    "shieldgemma2": "it classifies pictures, and generates no text",
    "unlimited_ocr": "its window starts where the first forward pass ends, so a prompt cannot be read in chunks",
    "diffusion_gemma": "it denoises blocks of text, and does not go one token at a time",
}


def prepare_model(
    model: Any,
    shares: Sequence[Share],
    tp: Communicator,
    kernels: Kernels,
    context: ForwardContext | None,
    is_for_engine: bool,
) -> None:
    """With a `context` it uses the paged cache. Without one it keeps stock attention, as stock `generate` needs."""
    fuse = is_for_engine and kernels.name != "torch"
    sharded_layers.resize_modules(model, shares)
    sharded_layers.count_biases_once(model, shares, tp.rank)
    fused_layers.use_weight_kernels(model, kernels, every_linear=fuse)
    sharded_layers.join_ranks(model, shares, tp)  # after the kernels, since it wraps their forwards
    if context is not None:
        internals.set_attention(model.config.get_text_config(), attention.IMPLEMENTATION)
        for share in shares:
            KINDS[share.block.kind].use_cache(model.get_submodule(share.block.module), context)
    if fuse:
        fused_tower.use_tower_kernels(model, kernels)
    if fuse and context is not None:
        fused_layers.use_layer_kernels(model, kernels)
        fused_step.fuse_decode_step(model, kernels, context)


def check_runnable(blueprint: Blueprint, language_model: Any, kv_cache_dtype: str) -> None:
    """Refuse, by name, what the engine would get wrong, and say what it would do slowly."""
    name, text = blueprint.config.model_type, blueprint.config.get_text_config()
    if why := REFUSED.get(name) or _refusal(language_model):
        raise InputError(f"tpinfer's engine cannot run {name}: {why}.")
    if why := blueprint.paging_obstacle:
        if kv_cache_dtype != "auto":
            raise InputError(f"{name} has {why}, so it keeps Transformers' own cache, which cannot be in FP8.")
        if blueprint.options.speculate != "off":
            raise InputError(f"{name} has {why}, so it keeps Transformers' own cache, and has no --speculate.")
        log.note_once(
            f"{name} has {why}, so it keeps Transformers' own cache and attention. "
            "That is slower: requests take turns within a step, and there are no graphs and no reuse of prefixes."
        )
        return
    for kind in dict.fromkeys(block.kind for block in blueprint.blocks):
        if remark := KINDS[kind].remark(text):
            log.note_once(remark)


def _refusal(model: Any) -> str | None:
    taken = inspect.signature(model.forward).parameters
    if not hasattr(model, "generate") or not {"input_ids", "cache"} <= taken.keys():
        return "it does not go on from tokens and a cache, one token at a time"
    if getattr(model.config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        return "its whole prompt attends in both directions, and so cannot be read in chunks"
    needed = [name for name, own in taken.items() if own.default is own.empty and own.kind is own.POSITIONAL_OR_KEYWORD]
    if others := sorted(set(needed) - {"input_ids"}):
        return f"every step needs {', '.join(others)}"
    return None
