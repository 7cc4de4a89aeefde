"""Finds the blocks of a model that can be split. Whatever is in none of them is held whole on every rank."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tpinfer.errors import InputError
from tpinfer.model.extra.mtp import language_modules
from tpinfer.model.layers import KINDS
from tpinfer.model.layers.base import CannotCut, ModulePlan
from tpinfer.model.partition import Block

#: For modules that a model's own plan leaves out. Each kind of layer then checks that the cut would be right.
USUAL_PLAN = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj", "in_proj_qkv", "kv_b_proj"), "colwise"),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj", "fc1", "w1", "w3"), "colwise"),
    **dict.fromkeys(("o_proj", "out_proj", "down_proj", "fc2", "w2"), "rowwise"),
}
WITH_SHARED_EXPERT = {"gate", "experts", "shared_expert", "shared_expert_gate"}


def find_blocks(model: PreTrainedModel, given_plan: Mapping[str, str] | None) -> list[Block]:
    """The decoder's blocks, then the embedding and the head. `model` needs no weights.

    A `given_plan` is followed exactly for attention and MLPs, and what it asks for in vain is an error.
    """
    names = {module: name for name, module in model.named_modules()}
    ends = _ends(model)
    blocks = []
    unused = set(given_plan or ())
    for module in language_modules(model):
        linears = [names[child] for child in module.children() if isinstance(child, nn.Linear) and child not in ends]
        unused -= {pattern for pattern in unused if any(_matches(name, pattern) for name in linears)}
        plan = _plan_for(linears, given_plan or model.tp_plan or {})
        if not given_plan:
            plan = _plan_for(linears, USUAL_PLAN) | plan
        kind = next((kind for kind in KINDS.values() if kind.recognises(module, plan)), None)
        if kind:
            with suppress(*() if given_plan and plan else (CannotCut,)):
                blocks.append(kind.cut(names[module], module, plan))
    unused = {pattern for pattern in unused if given_plan and _is_a_cut(given_plan[pattern])}
    if unused:
        raise InputError(
            f"The tp_plan has {min(unused)}, which matches no linear layer of the language model's layers."
        )
    return _sharing_sums(model, blocks) + [KINDS["vocabulary"].cut(names[end], end, {}) for end in ends]


def _sharing_sums(model: PreTrainedModel, blocks: list[Block]) -> list[Block]:
    """Qwen's routed experts and its gated shared expert, if both are split."""
    parents = [block.module.rpartition(".")[0] for block in blocks]
    shared = {
        parent
        for parent, count in Counter(parents).items()
        if count == 2 and {name for name, _ in model.get_submodule(parent).named_children()} == WITH_SHARED_EXPERT
    }
    return [
        replace(block, shares_sum_in=parent) if parent in shared else block for block, parent in zip(blocks, parents)
    ]


def _ends(model: PreTrainedModel) -> tuple[Any, Any]:
    with suppress(NotImplementedError, AttributeError):
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear):
            return embedding, head
    raise InputError(f"tpinfer cannot run {model.config.model_type}: it has no plain embedding and head for tokens.")


def _matches(name: str, pattern: str) -> bool:
    """A pattern may leave out the start of a name, as a config's own plan does."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def _is_a_cut(style: str) -> bool:
    return style in ("colwise", "rowwise")


def _plan_for(linears: list[str], rules: Mapping[str, str]) -> ModulePlan:
    return {
        name.rpartition(".")[2]: style
        for name in linears
        for pattern, style in rules.items()
        if ("colwise" in style or "rowwise" in style) and _matches(name, pattern)
    }
