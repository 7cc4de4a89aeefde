"""Puts the vision tower on the fast kernels."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import GELUTanh
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tpinfer.kernels import Kernels, Weight
from tpinfer.kernels.attention import cpu_multiplies
from tpinfer.model.extra.mtp import language_modules
from tpinfer.model.patching import internals, trials

CONVOLUTIONS: dict[type, Callable[..., Tensor]] = {nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}
#: The name under which Transformers finds `_attend`.
IMPLEMENTATION = "tpinfer_tower"
ROPE = "apply_rotary_pos_emb_vision"


def use_tower_kernels(model: Any, kernels: Kernels) -> None:
    vision = getattr(model.config, "vision_config", None)
    if has_own_attention := getattr(vision, "_attn_implementation", None) == "sdpa":
        internals.set_attention(vision, IMPLEMENTATION)
    attending, language = _Attending(kernels), set(language_modules(model))
    for module in (own for own in model.modules() if own not in language):
        if has_own_attention and getattr(module, "config", None) is vision:
            module.attending = attending
            if "ALL_ATTENTION_FUNCTIONS" in internals.forward_globals(module):
                _rebind_attention(module, kernels)
        elif type(module) in CONVOLUTIONS and module.weight.numel():
            _use_product(module, kernels)
        elif type(module) is GELUTanh:
            module.forward = kernels.gelu


def _rebind_attention(module: nn.Module, kernels: Kernels) -> None:
    replacements: dict[str, Any] = {}
    if trials.rotates_halves(internals.forward_globals(module).get(ROPE), in_tower=True):
        replacements[ROPE] = trials.tower_rope(kernels)
    if {"cu_seq_lens_q", "is_flash_attention_requested"} <= internals.names_used(module):
        # It then hands over all its pictures at once. Otherwise each layer reads their lengths back from the device.
        replacements |= {"is_flash_attention_requested": lambda *_: True, "get_max_seqlen": lambda *_, **__: None}
    if replacements:
        internals.rebind_forward(module, replacements)


class _Attending:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        #: The latest tensors of edges, with the length and the count of each run of equal pictures or windows.
        self.known: list[tuple[Tensor, list[tuple[int, int]]]] = []

    def packed(self, q: Tensor, k: Tensor, v: Tensor, scale: float, edges: Tensor) -> Tensor:
        """q, k, v: [rows, heads, tokens, dim], with several pictures in a row."""
        runs, rows = self._runs(edges), len(q)
        sizes = [length * count for length, count in runs]
        outputs = []
        for (length, count), *own in zip(runs, *(x.split(sizes, dim=2) for x in (q, k, v))):
            q, k, v = (x.unflatten(2, (count, length)).transpose(1, 2).flatten(0, 1) for x in own)
            outputs.append(self.kernels.attend_to_all(q, k, v, scale).unflatten(0, (rows, count)).flatten(1, 2))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _runs(self, edges: Tensor) -> list[tuple[int, int]]:
        if (runs := next((runs for own, runs in self.known if own is edges), None)) is None:
            lengths = (stop - start for start, stop in itertools.pairwise(edges.tolist()) if stop > start)
            runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
            self.known = [*self.known[-1:], (edges, runs)]  # some towers alternate between two
        return runs


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    """Padded tiles are masked, and go to torch."""
    mask, causal, scale = attention_mask, settings.get("is_causal"), settings.get("scaling") or q.shape[-1] ** -0.5
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if (edges := settings.get("cu_seq_lens_q")) is not None:
        return module.attending.packed(q, k, v, scale, edges), None
    if mask is None and not causal and settings.get("position_bias") is None and q.shape[-1] == v.shape[-1]:
        return module.attending.kernels.attend_to_all(q, k, v, scale), None
    dtype = q.dtype if _multiplies(q) else torch.float32
    if mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    return sdpa_attention_forward(module, q.to(dtype), k.to(dtype), v.to(dtype), mask, **settings)[0].to(q.dtype), None


def _multiplies(x: Tensor) -> bool:
    """torch is many times slower in a dtype that the processor lacks."""
    return x.is_cuda or cpu_multiplies(x.dtype)


def _use_product(conv: Any, kernels: Kernels) -> None:
    is_unpadded = conv.padding == "valid" or not any(conv.padding)
    if conv.stride == conv.kernel_size and is_unpadded and conv.groups == 1 and set(conv.dilation) == {1}:
        linear = kernels.linear(Weight(conv.weight.detach().flatten(1)), conv.bias)
        conv.forward = partial(_embed_patches, linear, conv.kernel_size)
    elif conv.padding_mode == "zeros" and not _multiplies(conv.weight):
        conv.forward = partial(_convolve_wide, conv)


def _embed_patches(linear: Callable[[Tensor], Tensor], patch: tuple[int, ...], x: Tensor) -> Tensor:
    """A convolution whose patches do not overlap is a plain product. It also leaves each patch's features together."""
    for axis, size in enumerate(patch, 2):
        x = x.unfold(axis, size, size)  # [batch, channels, *grid, *patch]
    features = 1 + len(patch)
    return linear(x.movedim(1, features).flatten(features)).movedim(-1, 1)


def _convolve_wide(conv: Any, x: Tensor) -> Tensor:
    weights = (conv.weight.float(), None if conv.bias is None else conv.bias.float())
    settings = (conv.stride, conv.padding, conv.dilation, conv.groups)
    return CONVOLUTIONS[type(conv)](x.float(), *weights, *settings).to(x.dtype)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
