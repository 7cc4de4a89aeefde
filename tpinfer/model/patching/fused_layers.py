"""Swaps a model's own operations for tpinfer's kernels, one for one."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn
from transformers import PreTrainedModel

from tpinfer.kernels import Kernels, Weight
from tpinfer.model.coupling import internals, trials
from tpinfer.model.extra.mtp import language_modules
from tpinfer.model.layers import experts


def use_weight_kernels(model: PreTrainedModel, kernels: Kernels, every_linear: bool) -> None:
    """Put the experts and the packed layers, which stock code cannot read, on the kernels. Other layers may follow."""
    experts.use_kernels([module for module in model.modules() if experts.is_experts(module)], kernels, model.device)
    for module in model.modules():
        is_plain_linear = type(module) is nn.Linear  # a subclass has a forward of its own
        if is_plain_linear and (every_linear or hasattr(module, "weight_packing")):
            module.forward = _linear(Weight.of(module), module.bias, kernels)


def _linear(weight: Weight, bias: Tensor | None, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    base = kernels.linear(replace(weight, lora_a=None, lora_b=None), bias)
    if weight.lora_a is None or weight.lora_b is None:
        return base
    narrow = kernels.linear(Weight(weight.lora_a), None)
    widen = kernels.linear(Weight(weight.lora_b), None)
    return lambda x: base(x) + widen(narrow(x))


def use_layer_kernels(model: PreTrainedModel, kernels: Kernels) -> None:
    """Put the language model's norms, rotations and routers on the kernels."""
    router_forms: dict[type, bool | None] = {}
    for module in language_modules(model):
        offset = trials.norm_offset(module)
        if offset is not None:
            module.forward = kernels.rms_norm(module.weight.detach(), trials.norm_epsilon(module), offset)
        elif hasattr(module, "is_causal"):
            if trials.rotates_halves(internals.forward_globals(module).get("apply_rotary_pos_emb")):
                internals.rebind_forward(module, {"apply_rotary_pos_emb": kernels.rope})
        elif getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"  # within the context limit they never change, and checking reads the device
        elif type(module).__name__.endswith("Router"):
            if type(module) not in router_forms:
                router_forms[type(module)] = trials.routing_sums_to_one(module)
            sums_to_one = router_forms[type(module)]
            if sums_to_one is not None and module.weight.dtype == model.get_input_embeddings().weight.dtype:
                module.forward = _router(Weight.of(module), module.top_k, sums_to_one, kernels)


def _router(weight: Weight, top_k: int, sums_to_one: bool, kernels: Kernels) -> Callable[[Tensor], tuple[Tensor, ...]]:
    linear = kernels.linear(weight, None)

    def route(x: Tensor) -> tuple[Tensor, ...]:
        logits = linear(x.flatten(0, -2))
        return logits, *kernels.route(logits, top_k, sums_to_one)

    return route
