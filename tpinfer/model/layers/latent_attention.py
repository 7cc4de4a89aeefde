"""DeepSeek's latent attention. Every rank computes and caches the compressed keys, and expands its own heads."""

import torch
from transformers import PreTrainedConfig

from tpinfer.model.cache import LayerCacheSpec
from tpinfer.model.coupling.layer import Layer
from tpinfer.model.layers.attention import Attention, head_gates, refuse_unknown_parameters
from tpinfer.model.layers.base import ModulePlan, column_parallel, refuse_to_cut
from tpinfer.model.partition import Block, Shard, Sharding

#: They come before the heads part, and are small.
WHOLE = ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm", "indexer")


class LatentAttention(Attention):
    label = "latent attention"
    layer_types = ()

    def recognises(self, module: Layer, plan: ModulePlan) -> bool:
        return bool(plan) and hasattr(module, "kv_b_proj")

    def cut(self, name: str, module: Layer, plan: ModulePlan) -> Block:
        if not hasattr(module, "num_heads") or not hasattr(module, "o_proj"):
            refuse_to_cut(name, module, "it is not laid out as DeepSeek's is")
        heads = module.num_heads
        query = "q_b_proj" if getattr(module, "q_b_proj", None) else "q_proj"
        shardings = []
        for child in (query, "kv_b_proj", *head_gates(module, heads)):
            linear = getattr(module, child)
            shardings += column_parallel(f"{name}.{child}", linear, ("units", linear.out_features // heads))
        shardings.append(Sharding(f"{name}.o_proj.weight", 1, (("units", module.o_proj.in_features // heads),)))
        refuse_unknown_parameters(name, module, shardings, (*WHOLE, "o_proj"))
        return Block("latent_attention", name, heads, heads, tuple(shardings), f"{name}.o_proj")

    def paging_obstacle(self, module: Layer, text_config: PreTrainedConfig) -> str | None:
        return "latent attention"

    def cache_spec(self, module: Layer, shard: Shard, dtype: torch.dtype) -> LayerCacheSpec:
        return LayerCacheSpec(kv_heads=1, head_dim=module.kv_a_proj_with_mqa.out_features // 2)

    def head_dim(self, module: Layer) -> int:
        return int(module.kv_b_proj.out_features // module.num_heads)
