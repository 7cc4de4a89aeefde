"""Stock Transformers on a checkpoint's first layers, on the CPU, with none of the engine's kernels."""

import copy
from typing import Any

import torch

from tpinfer.kernels.weights import COMPANIONS, Weight
from tpinfer.model.blueprint import Blueprint
from tpinfer.model.coupling import internals
from tpinfer.model.load import load_shard
from tpinfer.model.partition import ModelPart


def load_reference(blueprint: Blueprint, dtype: torch.dtype) -> Any:
    if not blueprint.is_packed and not blueprint.adapter:
        config = copy.deepcopy(blueprint.config)
        settings = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
        return type(blueprint.skeleton).from_pretrained(blueprint.files.folder, config=config, dtype=dtype, **settings)
    # Stock code needs further packages for these, or drops their scales. So it is given the whole matrices as floats.
    model = load_shard(blueprint, ModelPart(), torch.device("cpu"))
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if hasattr(module, f"{leaf}_packing"):
            internals.set_parameter(model, name, Weight.of(module, leaf).floats(dtype))
        elif parameter.is_floating_point() and not leaf.endswith(COMPANIONS):
            internals.set_parameter(model, name, parameter.to(dtype if parameter.dtype == blueprint.dtype else None))
        if internals.is_turned(module) and leaf in ("gate_up_proj", "down_proj"):
            internals.set_parameter(model, name, getattr(module, leaf).mT)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    return model
