"""Every use of something that Transformers does not promise to keep. tests/model/test_internals.py guards them."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import core_model_loading as loading
from transformers import initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations import moe
from transformers.utils import chat_template_utils

from tpinfer.errors import InputError


def build_empty(auto_class: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """The model with its parameters on the meta device and its buffers, such as rotary frequencies, computed."""
    with init_empty_weights(include_buffers=False), initialization.no_init_weights():
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    kept_wide = model._get_dtype_plan(dtype)
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        own = next((wide for pattern, wide in kept_wide.items() if re.search(pattern.replace("*", ".*"), name)), dtype)
        if parameter.is_floating_point() and parameter.dtype != own:
            set_parameter(model, name, parameter.to(own))
    return model.requires_grad_(False).eval()


def set_parameter(model: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    parameter = value if isinstance(value, nn.Parameter) else nn.Parameter(value, requires_grad=False)
    setattr(model.get_submodule(owner), leaf, parameter)


def tied_names(model: Any) -> dict[str, str]:
    """Each tied parameter, and the one that it is a second name for."""
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


@dataclass(frozen=True)
class Destination:
    """Where a checkpoint's tensor belongs."""

    parameter: str
    #: For a tensor of one expert: which expert, and which of how many parts that are stacked by row.
    expert: int | None = None
    part: int = 0
    parts: int = 1
    maybe_transposed: bool = False


def destinations(model: Any, keys: Iterable[str]) -> dict[str, Destination]:
    """Apply Transformers' own table of renamed and merged tensors."""
    table = get_model_conversion_mapping(model)
    renamings = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    state, found = model.state_dict(), {}
    for key in keys:
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is None:
            found[key] = Destination(name)
            continue
        converter = next(entry for entry in converters if pattern in entry.source_patterns)
        steps = [type(step).__name__ for step in converter.operations]
        expert = re.search(r"experts\.(\d+)\.", key)
        if steps == ["Transpose"] and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            found[key] = Destination(name, maybe_transposed=True)
        elif expert and steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            sources = converter.source_patterns
            found[key] = Destination(name, int(expert[1]), sources.index(pattern), len(sources))
        else:
            raise InputError(f"Tensor {key} needs a conversion that tpinfer cannot do in slices: {', '.join(steps)}.")
    return found


def without_ignored(model: Any, unexpected: set[str]) -> set[str]:
    """Drop what the model class declares harmless, such as a speculative-decoding head that it does not build."""
    info = SimpleNamespace(missing_keys=set(), unexpected_keys=unexpected)
    model._adjust_missing_and_unexpected_keys(info)
    return info.unexpected_keys


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate")


def has_plain_experts(module: Any) -> bool:
    unusual = module.is_transposed or module.has_bias or module.has_post_expert_norm
    return (
        type(module)._apply_gate is moe._default_apply_gate
        and module.has_gate
        and module.is_concatenated
        and not unusual
    )


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation_internal = name


def forward_globals(module: nn.Module) -> Mapping[str, Any]:
    """The global names that a module's forward uses."""
    forward = inspect.unwrap(type(module).forward)
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def rebind_forward(module: nn.Module, replacements: Mapping[str, Any]) -> None:
    """Run this one module's own forward with some global names replaced. Other models of its class are untouched."""
    forward = inspect.unwrap(type(module).forward)
    scope = {**forward.__globals__, **replacements}
    rebound = FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__
    module.forward = MethodType(rebound, module)


def control_tokens(tokenizer: Any, template: str) -> tuple[str, ...]:
    """The special tokens, and other added ones that the template writes."""
    return tokenizer._get_control_tokens(template)


def template_variables(template: str) -> frozenset[str]:
    return chat_template_utils._get_template_variables(template)


def encode_piece(tokenizer: Any, text: str, as_text: bool) -> list[int]:
    """From the middle of a prompt, so that SentencePiece adds no space. `as_text` spells out any added token."""
    newline_ids = tokenizer.encode("\n", add_special_tokens=False)
    return chat_template_utils._encode_chat_piece(tokenizer, text, as_text, newline_ids)


def process(processor: Any, kind: str, media: Any, **settings: Any) -> tuple[Any, str]:
    """One image or video through the processor, with its own defaults: the tensors, and its text in the prompt."""
    merged = processor._merge_kwargs(return_tensors="pt")[f"{kind}s_kwargs"] | settings
    inputs, texts = (
        processor._process_images([[media]], **merged)
        if kind == "image"
        else processor._process_videos([media], **merged)
    )
    return inputs, texts[0]
