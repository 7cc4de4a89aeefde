"""Routed experts. Every rank takes a slice of every expert, so that all do equal work whichever a token picks."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from tpinfer import log
from tpinfer.kernels import Kernels, Weight
from tpinfer.model import internals
from tpinfer.model.layers.base import LayerKind, ModulePlan, Workload, local_width, refuse_to_cut
from tpinfer.model.partition import Block, Sharding, Share, width_unit


class Experts(LayerKind):
    label = "experts"

    def recognises(self, module: nn.Module, plan: ModulePlan) -> bool:
        return internals.is_experts(module)

    def cut(self, name: str, module: Any, plan: ModulePlan) -> Block:
        if not internals.has_plain_experts(module):
            refuse_to_cut(name, module, "its experts are not plain gated MLPs without bias")
        width = module.down_proj.shape[2]
        unit = width_unit(width)
        shardings = (
            Sharding(f"{name}.gate_up_proj", 1, (("units", unit), ("units", unit))),  # [experts, 2 * width, hidden]
            Sharding(f"{name}.down_proj", 2, (("units", unit),)),  # [experts, hidden, width]
        )
        return Block("experts", name, width // unit, 0, shardings, name)

    def activation_bytes(self, module: Any, share: Share, work: Workload) -> int:
        hidden, top_k = work.text_config.hidden_size, getattr(work.text_config, "num_experts_per_tok", 8)
        routing = len(module.down_proj) * 12
        products = top_k * (local_width(share) + hidden) * work.itemsize if work.cuda else hidden * 8
        return work.tokens * (routing + products)


def use_kernel(module: Any, kernels: Kernels) -> None:
    activation = module.act_fn
    if "SiLU" in type(activation).__name__:
        activation = F.silu
    else:
        log.note_once(f"Experts with {type(activation).__name__} run on the slower torch path.")
    module.forward = kernels.experts(Weight.of(module, "gate_up_proj"), Weight.of(module, "down_proj"), activation)
