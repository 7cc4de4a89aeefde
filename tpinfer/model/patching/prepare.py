"""Every patch that a loaded model gets, in order. The modules' forwards stay Transformers' own."""

import inspect
from collections.abc import Sequence

from transformers import PreTrainedModel

from tpinfer import log
from tpinfer.distributed.communicator import Communicator
from tpinfer.errors import InputError
from tpinfer.kernels import Kernels
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.coupling import internals
from tpinfer.model.forward_context import ForwardContext
from tpinfer.model.layers import KINDS, attention
from tpinfer.model.partition import Shard
from tpinfer.model.patching import fused_layers, fused_step, fused_tower, sharded_layers

#: What cannot be told from a model's signature.
REFUSED = {
    "idefics": "every step needs a picture, for cross-attention",
    "kosmos-2": "every prompt needs a picture, with a mask of its own",
    "shieldgemma2": "it classifies pictures, and generates no text",
    "unlimited_ocr": "its window starts where the first forward pass ends, so a prompt cannot be read in chunks",
    "diffusion_gemma": "it denoises blocks of text, and does not go one token at a time",
}


def prepare_model(
    model: PreTrainedModel,
    shards: Sequence[Shard],
    tp: Communicator,
    kernels: Kernels,
    context: ForwardContext | None,
    is_for_engine: bool,
) -> None:
    """Patch the model. With a `context` it uses the paged cache. Without, it keeps stock attention for `generate`."""
    fuse = is_for_engine and kernels.name != "torch"
    sharded_layers.resize_modules(model, shards)
    sharded_layers.count_biases_once(model, shards, tp.rank)
    fused_layers.use_weight_kernels(model, kernels, every_linear=fuse)
    sharded_layers.join_ranks(model, shards, tp, is_for_engine)  # after the kernels, since it wraps their forwards
    if context is not None:
        internals.set_attention(model.config.get_text_config(), attention.IMPLEMENTATION)
        for shard in shards:
            KINDS[shard.block.kind].use_cache(model.get_submodule(shard.block.module), context)
    if fuse:
        fused_tower.use_tower_kernels(model, kernels)
    if fuse and context is not None:
        fused_layers.use_layer_kernels(model, kernels)
        fused_step.fuse_decode_step(model, kernels, context)


def check_runnable(blueprint: Blueprint, language_model: PreTrainedModel, kv_cache_dtype: str) -> None:
    """Refuse, by name, what the engine would get wrong, and say what it would do slowly."""
    name = blueprint.config.model_type
    text = blueprint.config.get_text_config()
    why = REFUSED.get(name) or _refusal(language_model)
    if why:
        raise InputError(f"tpinfer's engine cannot run {name}: {why}.")
    why = blueprint.paging_obstacle
    if why:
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
        remark = KINDS[kind].remark(text)
        if remark:
            log.note_once(remark)


def _refusal(model: PreTrainedModel) -> str | None:
    taken = inspect.signature(model.forward).parameters
    if not hasattr(model, "generate") or not {"input_ids", "cache"} <= taken.keys():
        return "it does not go on from tokens and a cache, one token at a time"
    if getattr(model.config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        return "its whole prompt attends in both directions, and so cannot be read in chunks"
    needed = [
        name
        for name, argument in taken.items()
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
    ]
    others = sorted(set(needed) - {"input_ids"})
    if others:
        return f"every step needs {', '.join(others)}"
    return None
