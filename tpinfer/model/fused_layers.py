"""Swaps a model's own operations for tpinfer's kernels, where they compute the same."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tpinfer.kernels import Kernels, Weight
from tpinfer.kernels.attention import cpu_multiplies
from tpinfer.model import internals
from tpinfer.model.layers import experts

CONVOLUTIONS: dict[type, Callable[..., Tensor]] = {nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}
TOWER_ATTENTION = "tpinfer_tower"


def use_weight_kernels(model: Any, kernels: Kernels, every_linear: bool) -> None:
    """Experts and packed layers always run on tpinfer's kernels; stock code cannot read the latter."""
    for module in model.modules():
        is_plain_linear = type(module) is nn.Linear  # a subclass has a forward of its own
        if experts.is_experts(module):
            experts.use_kernel(module, kernels)
        elif is_plain_linear and (every_linear or hasattr(module, "weight_packing")):
            module.forward = _linear(Weight.of(module), module.bias, kernels)


def _linear(weight: Weight, bias: Tensor | None, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    base = kernels.linear(replace(weight, lora_a=None, lora_b=None), bias)
    if weight.lora_a is None or weight.lora_b is None:
        return base
    narrow, widen = kernels.linear(Weight(weight.lora_a), None), kernels.linear(Weight(weight.lora_b), None)
    return lambda x: base(x) + widen(narrow(x))


def use_step_kernels(model: Any, kernels: Kernels) -> None:
    """Fused norms and rotations, wherever a trial shows that the model's own compute the same."""
    offsets: dict[type, float | None] = {}
    for module in model.get_decoder().modules():
        if eps := _rms_norm_epsilon(module):
            if type(module) not in offsets:
                offsets[type(module)] = _norm_offset(module, eps)
            if (offset := offsets[type(module)]) is not None:
                module.forward = kernels.rms_norm(module.weight.detach(), eps, offset)
        elif hasattr(module, "is_causal"):
            if _rotates_halves(internals.forward_globals(module).get("apply_rotary_pos_emb")):
                internals.rebind_forward(module, {"apply_rotary_pos_emb": kernels.rope})
        elif getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"  # within the context limit they never change, and checking reads the device


def use_tower_kernels(model: Any, kernels: Kernels) -> None:
    """For the vision tower on CPU."""
    vision = getattr(model.config, "vision_config", None)
    if getattr(vision, "_attn_implementation", None) == "sdpa":
        internals.set_attention(vision, TOWER_ATTENTION)
    for module in model.modules():
        if getattr(module, "config", None) is vision:
            module.tower_kernels = kernels
        if type(module) in CONVOLUTIONS and module.padding_mode == "zeros" and not cpu_multiplies(module.weight.dtype):
            module.forward = functools.partial(_convolve_wide, module)


def _rms_norm_epsilon(module: nn.Module) -> float | None:
    if not type(module).__name__.endswith("RMSNorm") or getattr(module, "weight", torch.empty(())).ndim != 1:
        return None
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def _norm_offset(module: nn.Module, eps: float) -> float | None:
    """What the norm adds to its weight, or None if it is not an RMS norm of either usual form."""
    trial: Any = copy.deepcopy(module).to_empty(device="cpu").float()
    x, gain = torch.randn(2, len(trial.weight), generator=torch.Generator().manual_seed(0))
    trial.weight.data = gain
    for offset in (0.0, 1.0):
        if torch.allclose(trial(x), Kernels().rms_norm(gain, eps, offset)(x), atol=1e-5):
            return offset
    return None


@functools.cache
def _rotates_halves(apply: Any) -> bool:
    if apply is None:
        return False
    q, k, cos, sin = torch.randn(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    try:
        own = apply(q.clone(), k.clone(), cos[:, 0], sin[:, 0])
    except (TypeError, RuntimeError):
        return False
    return all(torch.allclose(a, b, atol=1e-5) for a, b in zip(own, Kernels().rope(q, k, cos[:, 0], sin[:, 0])))


def _tower_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    """Padded tiles are masked, and go to torch."""
    mask, causal = attention_mask, settings.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if mask is None and not causal and settings.get("position_bias") is None and q.shape[-1] == v.shape[-1]:
        scale = settings.get("scaling") or q.shape[-1] ** -0.5
        return torch.stack([module.tower_kernels.attend_to_all(*tile, scale) for tile in zip(q, k, v)]), None
    dtype = q.dtype if cpu_multiplies(q.dtype) else torch.float32
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    return sdpa_attention_forward(module, q.to(dtype), k.to(dtype), v.to(dtype), mask, **settings)[0].to(q.dtype), None


def _convolve_wide(module: Any, x: Tensor) -> Tensor:
    """In float32, since torch is many times slower in a dtype that the processor lacks."""
    weights = (module.weight.float(), None if module.bias is None else module.bias.float())
    settings = (module.stride, module.padding, module.dilation, module.groups)
    return CONVOLUTIONS[type(module)](x.float(), *weights, *settings).to(x.dtype)


AttentionInterface.register(TOWER_ATTENTION, _tower_attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
