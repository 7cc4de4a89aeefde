"""Causal attention, cut at whole heads, with its keys and values in pages."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tpinfer.kernels.attention import BLOCK, Attending, Paging, as_cached, from_cached, read_pages
from tpinfer.model import internals
from tpinfer.model.cache import PAGE_SIZE, LayerCacheSpec
from tpinfer.model.forward_context import ForwardContext, Span
from tpinfer.model.layers.base import (
    LayerKind,
    ModulePlan,
    Workload,
    column_parallel,
    local_width,
    refuse_to_cut,
    row_parallel_child,
)
from tpinfer.model.layers.divided_context import attend_together, whole_context
from tpinfer.model.partition import Block, Sharding, Share

#: The name under which Transformers finds `_attend` and `_window`.
IMPLEMENTATION = "tpinfer"


class Attention(LayerKind):
    label = "attention"
    layer_types = ("full_attention", "sliding_attention")

    def recognises(self, module: nn.Module, plan: ModulePlan) -> bool:
        return bool(plan) and hasattr(module, "is_causal")

    def cut(self, name: str, module: Any, plan: ModulePlan) -> Block:
        out = row_parallel_child(name, module, plan)
        inputs = plan.keys() - {out}
        if inputs not in ({"q_proj", "k_proj", "v_proj"}, {"qkv_proj"}):
            found = ", ".join(sorted(inputs))
            refuse_to_cut(name, module, f"it projects with {found}, not with q_proj, k_proj and v_proj")
        dim = module.head_dim
        for parameter, value in module.named_parameters():
            is_head_norm = value.shape == (dim,) and "norm" in parameter
            if parameter.split(".")[0] not in plan and not is_head_norm:
                refuse_to_cut(name, module, f"{parameter} spans several heads")
        heads = getattr(module, out).in_features // dim
        query, kv = ("units", dim), ("groups", dim)
        if "qkv_proj" in inputs:
            kv_heads = (module.qkv_proj.out_features // dim - heads) // 2
            shardings = column_parallel(f"{name}.qkv_proj", module.qkv_proj, query, kv, kv)
        else:
            kv_heads = module.k_proj.out_features // dim
            if module.v_proj.out_features != kv_heads * dim:
                refuse_to_cut(name, module, "its keys and values differ in size")
            # A query head may be wider than `dim`, where it carries an output gate.
            shardings = column_parallel(f"{name}.q_proj", module.q_proj, ("units", module.q_proj.out_features // heads))
            shardings += column_parallel(f"{name}.k_proj", module.k_proj, kv)
            shardings += column_parallel(f"{name}.v_proj", module.v_proj, kv)
        shardings.append(Sharding(f"{name}.{out}.weight", 1, (("units", dim),)))
        return Block("attention", name, heads, kv_heads, tuple(shardings), f"{name}.{out}")

    def resize(self, module: Any, share: Share) -> None:
        heads, kv_heads = len(share.units), len(share.groups)
        sizes = {
            "num_heads": heads,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            # A stale ratio goes unnoticed until a mask makes Transformers repeat the KV heads by hand.
            "num_key_value_groups": heads // kv_heads,
        }
        for name, size in sizes.items():
            if hasattr(module, name):
                setattr(module, name, size)
        if hasattr(module, "qkv_proj"):  # it finds where q ends from the config
            module.config = copy.copy(module.config)
            module.config.num_attention_heads = heads

    def refusal(self, module: Any, text_config: Any) -> str | None:
        if getattr(text_config, "num_kv_shared_layers", 0) or not module.is_causal:
            return "attention that is not causal, or that shares its cache between layers"
        if "ALL_ATTENTION_FUNCTIONS" not in internals.forward_globals(module):
            return "attention that does not go through Transformers' attention interface"
        return None

    def remark(self, text_config: Any) -> str | None:
        slides = "sliding_attention" in (getattr(text_config, "layer_types", None) or ())
        if slides or getattr(text_config, "attn_logit_softcapping", None):
            return "Prefill with a sliding window or a soft cap goes block by block, more slowly than fused attention."
        return None

    def cache_spec(self, module: Any, share: Share, dtype: torch.dtype) -> LayerCacheSpec:
        return LayerCacheSpec(kv_heads=len(share.groups), head_dim=module.head_dim)

    def use_cache(self, module: Any, context: ForwardContext) -> None:
        internals.set_attention(module.config, IMPLEMENTATION)
        module.forward_context = context

    def activation_bytes(self, module: Any, share: Share, work: Workload) -> int:
        kv_width = len(share.groups) * module.head_dim
        per_feature = 4 * work.itemsize if work.cuda else 3 * work.itemsize + 12  # float32 copies on CPU
        projections = work.tokens * (local_width(share) + kv_width) * per_feature
        gathered_pages = 2 * work.context_copies * work.context_tokens * kv_width * work.itemsize
        window = getattr(work.text_config, "sliding_window", None) or work.context_tokens
        is_masked = window < work.context_tokens or getattr(work.text_config, "attn_logit_softcapping", None)
        scores = 3 * 4 * work.tokens * len(share.units) * max(BLOCK, work.tokens) if is_masked else 0
        return projections + gathered_pages + scores


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: int | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """q, k, v: [batch, heads, tokens, dim]. Returns [batch, tokens, heads, dim]."""
    context: ForwardContext = module.forward_context
    how = Attending(scaling or q.shape[-1] ** -0.5, attention_mask or 0, softcap or 0.0)
    layout, (keys, values) = context.layout, context.cache.kv[module.layer_idx]
    k, v = as_cached(k, keys.dtype), as_cached(v, keys.dtype)
    if isinstance(layout, Paging):
        return _decode(context, q, k, v, keys, values, layout, how), None
    keys.index_copy_(1, layout.slots, k[0])
    values.index_copy_(1, layout.slots, v[0])
    outputs = [
        context.kernels.attend(q[0, :, span.tokens], *_read_context(context, keys, values, span, q.dtype), how)
        for span in layout.spans
    ]
    return torch.cat(outputs)[None], None


def _read_context(
    context: ForwardContext, keys: Tensor, values: Tensor, span: Span, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    length = math.ceil(span.length / context.dcp.size)
    keys, values = (from_cached(read_pages(own, span.pages, length, PAGE_SIZE), dtype) for own in (keys, values))
    if context.dcp.size > 1:
        keys, values = whole_context(keys, values, span.length, context.dcp)
    return keys, values


def _decode(
    context: ForwardContext,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    paging: Paging,
    how: Attending,
) -> Tensor:
    own_how = how._replace(window=how.window // context.dcp.size)

    def attend(queries: Tensor, log_sum_exp: Tensor | None = None) -> Tensor:
        return context.kernels.decode_attention(queries, k, v, keys, values, paging, own_how, log_sum_exp)

    return attend(q) if context.dcp.size == 1 else attend_together(q, context.most_heads, attend, context.dcp)


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for the mask, so that each layer is told its window by the model's own logic."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
