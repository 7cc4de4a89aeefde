"""Turns a model that holds slices into one that computes the whole answer, by joining the ranks' results."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tpinfer import log
from tpinfer.kernels import Kernels, Weight
from tpinfer.parallel import internals
from tpinfer.parallel.group import Group
from tpinfer.parallel.partition import Share


def use_weight_kernels(model: Any, kernels: Kernels, every_linear: bool) -> None:
    """Experts and packed layers always run on tpinfer's kernels; stock code cannot read the latter."""
    for module in model.modules():
        if internals.is_experts(module):
            activation: Any = module.act_fn
            if "SiLU" in type(activation).__name__:
                activation = F.silu
            else:
                log.note_once(f"Experts with {type(activation).__name__} run on the slower torch path.")
            module.forward = kernels.experts(
                Weight.of(module, "gate_up_proj"), Weight.of(module, "down_proj"), activation
            )
        elif _is_plain_linear(module) and (every_linear or hasattr(module, "weight_packing")):
            module.forward = kernels.linear(Weight.of(module), module.bias)


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear  # a subclass has a forward of its own


def resize_modules(model: nn.Module, shares: Sequence[Share], rank: int) -> None:
    """Bring the sizes that modules remember into line with the slices that they hold."""
    for share in shares:
        module: Any = model.get_submodule(share.block.module)
        heads, kv_heads = len(share.units), len(share.groups)
        if share.block.kind == "attention":
            sizes = {"num_heads": heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
            # A stale ratio goes unnoticed until a mask makes Transformers repeat the KV heads by hand.
            for name, size in {**sizes, "num_key_value_groups": heads // kv_heads}.items():
                if hasattr(module, name):
                    setattr(module, name, size)
            if hasattr(module, "qkv_proj"):  # it finds where q ends from the config
                module.config = copy.copy(module.config)
                module.config.num_attention_heads = heads
        elif share.block.kind == "recurrent":
            module.num_v_heads, module.num_k_heads = heads, kv_heads
            module.value_dim, module.key_dim = heads * module.head_v_dim, kv_heads * module.head_k_dim
            module.conv_dim = channels = 2 * module.key_dim + module.value_dim
            module.conv1d.groups = module.conv1d.in_channels = module.conv1d.out_channels = channels
        bias = getattr(model.get_submodule(share.block.output), "bias", None)
        if rank and bias is not None and share.block.kind != "vocabulary":
            bias.zero_()  # the partial sums are added up, and the bias must count once
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = Weight.of(module).rows, Weight.of(module).columns


def join_ranks(model: Any, shares: Sequence[Share], group: Group) -> None:
    if group.size == 1:
        return
    for share in shares:
        module = model.get_submodule(share.block.output)
        if share.block.kind != "vocabulary":
            module.forward = _summed(module.forward, group)
        elif module is model.get_input_embeddings():
            module.padding_idx = None
            module.forward = _embedding(module.forward, share.units, group)
        else:
            module.forward = _head(module.forward, share.units, share.block.units, group)
    model.generate = _agreeing(model, group)


def _summed(forward: Callable[..., Tensor], group: Group) -> Callable[..., Tensor]:
    return lambda *inputs: group.all_reduce(forward(*inputs))


def _embedding(forward: Callable[[Tensor], Tensor], own: range, group: Group) -> Callable[[Tensor], Tensor]:
    def embed(ids: Tensor) -> Tensor:
        local = ids.clamp(own.start, own.stop - 1)
        return group.all_reduce(forward(local - own.start).masked_fill_((local != ids)[..., None], 0))

    return embed


def _head(forward: Callable[[Tensor], Tensor], own: range, size: int, group: Group) -> Callable[[Tensor], Tensor]:
    # A sum of zero-padded slices, since all-gather needs equal sizes and the vocabulary need not divide.
    return lambda hidden: group.all_reduce(F.pad(forward(hidden), (own.start, size - own.stop)))


class _RankZeroDraws(TorchFunctionMode):
    """Equal seeds are not enough: unlike GPU models turn the same seed into different numbers."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.group.broadcast(result) if func is torch.multinomial else result


def _agreeing(model: Any, group: Group) -> Callable[..., Any]:
    """Stock `generate`, with every rank taking the tokens that rank 0 draws."""
    generate = model.generate

    @functools.wraps(generate)
    def agreeing(*args: Any, **kwargs: Any) -> Any:
        mode = _RankZeroDraws(group)

        def resume(*_: Any) -> None:
            mode.__enter__()

        # The mode sees every torch call, so it steps aside while the model itself runs.
        with (
            mode,
            model.register_forward_pre_hook(lambda *_: mode.__exit__(None, None, None)),
            model.register_forward_hook(resume, always_call=True),
        ):
            return generate(*args, **kwargs)

    return agreeing
