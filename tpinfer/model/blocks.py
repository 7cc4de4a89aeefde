"""Reads a model's own `tp_plan` into blocks, and completes it with the experts, the embedding and the head."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from tpinfer.errors import InputError
from tpinfer.model.layers import KINDS
from tpinfer.model.layers.base import ModulePlan
from tpinfer.model.partition import Block


def find_blocks(model: Any, extra_plan: Mapping[str, str]) -> list[Block]:
    """The decoder's blocks, then the embedding and the head. `model` needs no weights.

    What cannot be split correctly is refused by name.
    """
    names = {module: name for name, module in model.named_modules()}
    rules = {**model.tp_plan, **extra_plan}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    blocks = []
    for module in model.get_decoder().modules():
        linears = [names[child] for child in module.children() if isinstance(child, nn.Linear) and child not in ends]
        plan = _plan_for(linears, rules)
        if kind := next((kind for kind in KINDS.values() if kind.recognises(module, plan)), None):
            blocks.append(kind.cut(names[module], module, plan))
    if not any(block.kind == "attention" for block in blocks):
        raise InputError(f"{type(model).__name__} has no tensor-parallel plan for its attention in Transformers.")
    return blocks + [KINDS["vocabulary"].cut(names[end], end, {}) for end in ends]


def _plan_for(linears: list[str], rules: Mapping[str, str]) -> ModulePlan:
    return {
        name.rpartition(".")[2]: style
        for name in linears
        for pattern, style in rules.items()
        if fnmatchcase(name, pattern) and ("colwise" in style or "rowwise" in style)
    }
