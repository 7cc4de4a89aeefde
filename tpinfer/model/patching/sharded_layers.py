"""Turns a model that holds slices into one that computes the whole answer, by joining the ranks' results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from tpinfer.distributed.communicator import Communicator
from tpinfer.kernels import Weight
from tpinfer.model.layers import KINDS
from tpinfer.model.partition import Shard, split


def resize_modules(model: PreTrainedModel, shards: Sequence[Shard]) -> None:
    """Bring the sizes that modules remember into line with the slices that they hold."""
    for shard in shards:
        KINDS[shard.block.kind].resize(model.get_submodule(shard.block.module), shard)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.out_features = Weight.of(module).rows
            module.in_features = Weight.of(module).columns


def count_biases_once(model: PreTrainedModel, shards: Sequence[Shard], rank: int) -> None:
    """A block's partial sums are added up, so only rank 0 keeps the bias of its last projection."""
    for shard in shards:
        output = model.get_submodule(shard.block.output)
        bias = getattr(output, "down_proj_bias" if shard.block.kind == "experts" else "bias", None)
        if rank and bias is not None and shard.block.kind != "vocabulary":
            bias.zero_()


def join_ranks(model: PreTrainedModel, shards: Sequence[Shard], tp: Communicator, is_for_engine: bool) -> None:
    """End each block in one all-reduce, which it may share with its neighbour.

    The engine samples on rank 0, so only that rank gets the logits. Stock `generate` needs them on every rank.
    """
    if tp.size == 1:
        return
    for shard in shards:
        KINDS[shard.block.kind].join_ranks(model.get_submodule(shard.block.module), shard, tp)
    for name, shard in {shard.block.summed_after: shard for shard in shards}.items():
        module = model.get_submodule(name)
        if shard.block.kind != "vocabulary":
            module.forward = _summed(module.forward, tp)
        elif module is model.get_input_embeddings():
            module.padding_idx = None
            module.forward = _embedding(module.forward, shard.units, tp)
        else:
            module.forward = _head(module.forward, shard.block.units, tp, everywhere=not is_for_engine)
    model.generate = _agreeing(model, tp)


def _summed(forward: Callable[..., Tensor], tp: Communicator) -> Callable[..., Tensor]:
    return lambda *inputs, **named: tp.all_reduce(forward(*inputs, **named))


def _embedding(forward: Callable[[Tensor], Tensor], held_ids: range, tp: Communicator) -> Callable[[Tensor], Tensor]:
    def embed(ids: Tensor) -> Tensor:
        local = ids.clamp(held_ids.start, held_ids.stop - 1)
        return tp.all_reduce(forward(local - held_ids.start).masked_fill_((local != ids)[..., None], 0))

    return embed


def _head(
    forward: Callable[[Tensor], Tensor], vocab_size: int, tp: Communicator, everywhere: bool
) -> Callable[[Tensor], Tensor]:
    widths = [len(split(vocab_size, tp.size, rank)) for rank in range(tp.size)]
    return lambda hidden: tp.join_columns(forward(hidden), widths, everywhere)


class _RankZeroDraws(TorchFunctionMode):
    """Equal seeds are not enough: unlike GPU models turn the same seed into different numbers."""

    def __init__(self, tp: Communicator) -> None:
        super().__init__()
        self.tp = tp

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self.tp.broadcast(result) if func is torch.multinomial else result


def _agreeing(model: PreTrainedModel, tp: Communicator) -> Callable[..., Any]:
    """Return stock `generate`, with every rank taking the tokens that rank 0 draws."""
    generate = model.generate

    @functools.wraps(generate)
    def agreeing(*args: Any, **kwargs: Any) -> Any:
        mode = _RankZeroDraws(tp)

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
