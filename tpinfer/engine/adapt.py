"""Points a model's own modules at the engine's cache and kernels. Their forwards stay Transformers' own."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils.import_utils import is_flash_linear_attention_available

from tpinfer import log
from tpinfer.engine.cache import Cache
from tpinfer.errors import InputError
from tpinfer.kernels import Kernels
from tpinfer.kernels.attention import Attending, cpu_multiplies
from tpinfer.parallel import internals
from tpinfer.parallel.blueprint import Blueprint
from tpinfer.parallel.partition import Share

LAYER_TYPES = {"full_attention": "attention", "sliding_attention": "attention", "linear_attention": "recurrent"}
CONVOLUTIONS: dict[type, Callable[..., Tensor]] = {nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}


def check_runnable(blueprint: Blueprint) -> None:
    """Refuse, by name, what the step loop would get wrong."""
    text = blueprint.config.get_text_config()
    kinds = [block.kind for block in blueprint.blocks if block.kind in LAYER_TYPES.values()]
    layer_types = getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers
    unknown = set(layer_types) - LAYER_TYPES.keys()
    modules = [
        blueprint.skeleton.get_submodule(block.module) for block in blueprint.blocks if block.kind == "attention"
    ]
    if unknown or sorted(kinds) != sorted(LAYER_TYPES[kind] for kind in layer_types):
        why = f"layers of type {', '.join(sorted(unknown))}" if unknown else "layers other than causal attention"
    elif "linear_attention" in layer_types and not text.model_type.startswith("qwen3_5"):
        why = "linear attention other than Qwen3.5's"
    elif getattr(text, "num_kv_shared_layers", 0) or not all(module.is_causal for module in modules):
        why = "attention that is not causal, or that shares its cache between layers"
    elif not all("ALL_ATTENTION_FUNCTIONS" in internals.forward_globals(module) for module in modules):
        why = "attention that does not go through Transformers' attention interface"
    else:
        if getattr(text, "attn_logit_softcapping", None) or "sliding_attention" in layer_types:
            log.note_once(
                "Prefill with a sliding window or a soft cap goes block by block, which is slower than fused attention."
            )
        if "linear_attention" in layer_types and not is_flash_linear_attention_available():
            log.note_once("Linear attention's prefill runs in plain torch, which is slower than a fused kernel.")
        return
    raise InputError(f"tpinfer's engine cannot run {blueprint.config.model_type}: it has {why}.")


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: int | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return module.tpinfer_attend(
        q, k, v, Attending(scaling or q.shape[-1] ** -0.5, attention_mask or 0, softcap or 0.0)
    ), None


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for the mask, so that each layer is told its window by the model's own logic."""
    return local_size


def _tower_attention(
    kernels: Kernels, module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    """On CPU. Padded tiles are masked, and go to torch."""
    mask, causal = attention_mask, settings.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if mask is None and not causal and settings.get("position_bias") is None and q.shape[-1] == v.shape[-1]:
        scale = settings.get("scaling") or q.shape[-1] ** -0.5
        return torch.stack([kernels.attend_to_all(*tile, scale) for tile in zip(q, k, v)]), None
    dtype = q.dtype if cpu_multiplies(q.dtype) else torch.float32
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    return sdpa_attention_forward(module, q.to(dtype), k.to(dtype), v.to(dtype), mask, **settings)[0].to(q.dtype), None


def _convolve_wide(module: Any, x: Tensor) -> Tensor:
    """In float32, since torch is many times slower in a dtype that the processor lacks."""
    weights = (module.weight.float(), None if module.bias is None else module.bias.float())
    settings = (module.stride, module.padding, module.dilation, module.groups)
    return CONVOLUTIONS[type(module)](x.float(), *weights, *settings).to(x.dtype)


def _convolve_causal(module: Any, x: Tensor, cache: Cache, layer: int, activation: str, **_: Any) -> Tensor:
    """Linear attention's short convolution, tap by tap. torch's, on CPU, can go channel by channel."""
    window, taps, tokens = cache.update_conv_state(x, layer), module.weight[:, 0].float(), x.shape[-1]
    out = window[..., -tokens:] * taps[:, -1:]
    for back in range(1, taps.shape[1]):
        out.addcmul_(window[..., -tokens - back : -back], taps[:, -1 - back, None])
    return ACT2FN[activation](out).to(x.dtype)


AttentionInterface.register("tpinfer", _attention)
AttentionMaskInterface.register("tpinfer", _window)
AttentionMaskInterface.register("tpinfer_tower", sdpa_mask)


def use_cache(model: Any, shares: Sequence[Share], cache: Cache) -> None:
    internals.set_attention(model.config.get_text_config(), "tpinfer")
    for share in shares:
        module = model.get_submodule(share.block.module)
        if share.block.kind == "attention":
            internals.set_attention(module.config, "tpinfer")
            module.tpinfer_attend = functools.partial(cache.attend, module.layer_idx)
        elif share.block.kind == "recurrent":
            convolve = _convolve_causal if model.device.type == "cpu" else None
            internals.rebind_recurrent(module, functools.partial(cache.advance, module.layer_idx), convolve)


def use_step_kernels(model: Any, kernels: Kernels) -> None:
    """Swap in fused norms and rotations wherever a trial shows that the model's own compute the same."""
    offsets: dict[type, float | None] = {}
    for module in model.get_decoder().modules():
        if type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", torch.empty(())).ndim == 1:
            eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
            if type(module) not in offsets:
                offsets[type(module)] = _norm_offset(module, eps) if eps else None
            if eps and (offset := offsets[type(module)]) is not None:
                module.forward = kernels.rms_norm(module.weight.detach(), eps, offset)
        elif hasattr(module, "is_causal") and _rotates_halves(
            internals.forward_globals(module).get("apply_rotary_pos_emb")
        ):
            internals.rebind_forward(module, {"apply_rotary_pos_emb": kernels.rope})
        elif getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            module.rope_type = "default"  # within the context limit they never change, and checking reads the device
    if model.device.type == "cpu":
        _use_tower_kernels(model, kernels)


def _use_tower_kernels(model: Any, kernels: Kernels) -> None:
    vision = getattr(model.config, "vision_config", None)
    if getattr(vision, "_attn_implementation", None) == "sdpa":
        AttentionInterface.register("tpinfer_tower", functools.partial(_tower_attention, kernels))
        internals.set_attention(vision, "tpinfer_tower")
    for module in model.modules():
        if type(module) in CONVOLUTIONS and module.padding_mode == "zeros" and not cpu_multiplies(module.weight.dtype):
            module.forward = functools.partial(_convolve_wide, module)


def _norm_offset(module: nn.Module, eps: float) -> float | None:
    trial: Any = copy.deepcopy(module).to_empty(device="cpu").float()
    x, gain = torch.randn(2, len(trial.weight), generator=torch.Generator().manual_seed(0))
    trial.weight.data = gain
    return next(
        (
            offset
            for offset in (0.0, 1.0)
            if torch.allclose(trial(x), Kernels().rms_norm(gain, eps, offset)(x), atol=1e-5)
        ),
        None,
    )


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
