"""Reads a model's own `tp_plan` into blocks, and completes it with the experts, the embedding and the head."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from torch import nn

from tpinfer.errors import InputError
from tpinfer.parallel import internals
from tpinfer.parallel.partition import Block, Layout, width_unit


def find_blocks(model: Any, extra_plan: Mapping[str, str]) -> list[Block]:
    """`model` needs no weights. What cannot be split correctly is refused by name."""
    names = {module: name for name, module in model.named_modules()}
    plan = {**model.tp_plan, **extra_plan}
    decoder, blocks = model.get_decoder(), []
    planned: dict[str, dict[str, str]] = defaultdict(dict)  # parent module: {child: style}
    for module in decoder.modules():
        name = names[module]
        if internals.is_experts(module):
            blocks.append(_experts(name, module))
        elif isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            parent, _, child = name.rpartition(".")
            for pattern, style in plan.items():
                if fnmatchcase(name, pattern) and ("colwise" in style or "rowwise" in style):
                    planned[parent][child] = style
    for name, styles in planned.items():
        module = model.get_submodule(name)
        if hasattr(module, "in_proj_qkv"):
            blocks.append(_gated_delta_net(name, module))
        elif hasattr(module, "is_causal"):
            blocks.append(_attention(name, module, styles))
        else:
            blocks.append(_mlp(name, module, styles))
    if not any(block.kind == "attention" for block in blocks):
        raise InputError(f"{type(model).__name__} has no tensor-parallel plan for its attention in Transformers.")
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        layouts = _outputs(names[end], end, ("units", 1))
        blocks.append(Block("vocabulary", names[end], len(end.weight), 0, tuple(layouts), names[end]))
    return blocks


def _refuse(name: str, module: nn.Module, why: str) -> NoReturn:
    raise InputError(f"tpinfer cannot split {type(module).__name__} ({name}): {why}.")


def _outputs(name: str, module: nn.Module, *segments: Any) -> list[Layout]:
    """A layer split by output features: its weight's rows, and its bias."""
    return [Layout(f"{name}.{parameter}", 0, segments) for parameter, _ in module.named_parameters()]


def _only_rowwise(name: str, module: nn.Module, styles: Mapping[str, str]) -> str:
    rowwise = [child for child, style in styles.items() if "rowwise" in style]
    if len(rowwise) != 1 or len(styles) == 1:
        _refuse(name, module, "its plan is not column-wise layers followed by one row-wise layer")
    return rowwise[0]


def _attention(name: str, module: Any, styles: Mapping[str, str]) -> Block:
    out = _only_rowwise(name, module, styles)
    inputs = styles.keys() - {out}
    if inputs not in ({"q_proj", "k_proj", "v_proj"}, {"qkv_proj"}):
        _refuse(name, module, f"it projects with {', '.join(sorted(inputs))}, not with q_proj, k_proj and v_proj")
    dim = module.head_dim
    for parameter, value in module.named_parameters():
        if parameter.split(".")[0] not in styles and (value.shape != (dim,) or "norm" not in parameter):
            _refuse(name, module, f"{parameter} spans several heads")
    heads = getattr(module, out).in_features // dim
    if "qkv_proj" in inputs:
        kv_heads = (module.qkv_proj.out_features // dim - heads) // 2
        layouts = _outputs(f"{name}.qkv_proj", module.qkv_proj, ("units", dim), ("groups", dim), ("groups", dim))
    else:
        kv_heads = module.k_proj.out_features // dim
        if module.v_proj.out_features != kv_heads * dim:
            _refuse(name, module, "its keys and values differ in size")
        # A query head may be wider than `dim`, where it carries an output gate.
        layouts = _outputs(f"{name}.q_proj", module.q_proj, ("units", module.q_proj.out_features // heads))
        for child in ("k_proj", "v_proj"):
            layouts += _outputs(f"{name}.{child}", getattr(module, child), ("groups", dim))
    layouts.append(Layout(f"{name}.{out}.weight", 1, (("units", dim),)))
    return Block("attention", name, heads, kv_heads, tuple(layouts), f"{name}.{out}")


def _gated_delta_net(name: str, module: Any) -> Block:
    """Value heads share key heads as query heads share KV heads, so the same split serves, state included."""
    key, value = ("groups", module.head_k_dim), ("units", module.head_v_dim)
    layouts = [Layout(f"{name}.{parameter}", 0, (("units", 1),)) for parameter in ("A_log", "dt_bias")]
    layouts.append(Layout(f"{name}.out_proj.weight", 1, (("units", module.head_v_dim),)))
    for child, segments in {
        "in_proj_qkv": (key, key, value),
        "conv1d": (key, key, value),
        "in_proj_z": (value,),
        "in_proj_a": (("units", 1),),
        "in_proj_b": (("units", 1),),
    }.items():
        layouts += _outputs(f"{name}.{child}", getattr(module, child), *segments)
    return Block("recurrent", name, module.num_v_heads, module.num_k_heads, tuple(layouts), f"{name}.out_proj")


def _mlp(name: str, module: nn.Module, styles: Mapping[str, str]) -> Block:
    out = _only_rowwise(name, module, styles)
    down = getattr(module, out)
    width, unit = down.in_features, width_unit(down.in_features)
    for parameter, value in module.named_parameters():
        if parameter.split(".")[0] not in styles and value.shape == (width,) != (down.out_features,):
            _refuse(name, module, f"{parameter} spans its whole width")
    layouts = [Layout(f"{name}.{out}.weight", 1, (("units", unit),))]
    for child in sorted(styles.keys() - {out}):
        halves = 2 if child == "gate_up_proj" else 1
        if getattr(module, child).out_features != halves * width:
            _refuse(name, module, f"{child} is not as wide as {out} expects")
        layouts += _outputs(f"{name}.{child}", getattr(module, child), *[("units", unit)] * halves)
    return Block("mlp", name, width // unit, 0, tuple(layouts), f"{name}.{out}")


def _experts(name: str, module: Any) -> Block:
    """Every rank takes a slice of every expert, so that all do equal work whichever experts a token picks."""
    if not internals.has_plain_experts(module):
        _refuse(name, module, "its experts are not plain gated MLPs without bias")
    width = module.down_proj.shape[2]
    unit = width_unit(width)
    layouts = (
        Layout(f"{name}.gate_up_proj", 1, (("units", unit), ("units", unit))),  # [experts, 2 * width, hidden]
        Layout(f"{name}.down_proj", 2, (("units", unit),)),  # [experts, hidden, width]
    )
    return Block("experts", name, width // unit, 0, layouts, name)
