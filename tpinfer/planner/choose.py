"""The model to use when none is named."""

from dataclasses import replace

import torch

from tpinfer import log
from tpinfer.compiler import has_compiler
from tpinfer.families import open_family
from tpinfer.kernels.attention import cpu_multiplies
from tpinfer.model.weights.hub import fetch_settings
from tpinfer.options import EngineOptions, ModelOptions, RequestOptions
from tpinfer.options.engine import CPU_MODEL
from tpinfer.planner.case import Case
from tpinfer.planner.placement import refusal
from tpinfer.planner.target import Target

GPU_MODELS = ("Qwen/Qwen3-VL-30B-A3B-Thinking", "Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen3-VL-2B-Instruct")
#: The GPUs "hold" a model if they do with this context, enough for a long video and the reasoning about it.
#: The job itself plays no part, so that one machine always picks the same model.
CONTEXT = 24_000


def choose_model(options: ModelOptions, target: Target) -> str:
    if options.model:
        return options.model
    name = options.named_model
    if name:
        why = "from TPINFER_MODEL"
    elif not target.cuda:
        name = CPU_MODEL
        why = "the default on CPU"
    else:
        name = next((name for name in GPU_MODELS[:-1] if _holds(name, options, target)), GPU_MODELS[-1])
        why = "the default" if name == GPU_MODELS[0] else f"since {GPU_MODELS[0]} does not fit these GPUs"
    log.note(f"Using {name}, {why}. --model picks another.")
    return name


def with_fastest_dtype(options: ModelOptions, target: Target) -> ModelOptions:
    """The CPU's default model is released in float32. Decoding reads every weight, so bfloat16 is faster."""
    is_default = not (options.named_model or target.cuda)
    has_kernels = options.kernels == "auto" and has_compiler()
    if is_default and options.dtype == "auto" and (has_kernels or cpu_multiplies(torch.bfloat16)):
        return replace(options, dtype="bfloat16")
    return options


def _holds(name: str, options: ModelOptions, target: Target) -> bool:
    family = open_family(fetch_settings(name, replace(options, revision=None, tokenizer=None, lora=None)), options)
    case = Case(family, target, EngineOptions(max_model_len=CONTEXT), RequestOptions(), prompt=0)
    return not refusal(family.blueprint, target.layout) and case.plan().fits
