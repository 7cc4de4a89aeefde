"""How far bfloat16, FP8 and Int4 move the next token's distribution: python -m benchmarks.accuracy"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import tpinfer
from benchmarks.common import GRANITE, SMOLVLM, table
from tests.support import oracle
from tests.support.engines import forced_logits
from tests.support.ranks import ROOT

TOKENS = 192
WAYS = {
    "bfloat16": {"dtype": "bfloat16"},
    "FP8 cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
    "FP8 weights": {"dtype": "bfloat16", "quantization": "fp8"},
    "Int4 weights": {"dtype": "bfloat16", "quantization": "int4"},
}
#: llama.cpp's Q4_0 rounds every large matrix. The second row rounds only those that `-q int4` does.
Q4_0 = {"Q4_0 in stock": r"self_attn\.._proj\.weight|experts", "Q4_0 on the experts alone": "experts"}


def q4_0(weight):
    """The floats that llama.cpp's Q4_0 stands for: each 32 are scaled so that the largest in size is level -8."""
    groups = weight.unflatten(-1, (-1, 32))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    return ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales.half()).flatten(-2)


def q4_0_logprobs(name, messages, tokens, pattern):
    processor = oracle.load(name)[1]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    for parameter_name, parameter in model.named_parameters():
        if re.search(pattern, parameter_name):
            parameter.copy_(q4_0(parameter))
    ids = torch.cat((oracle.inputs_for(processor, messages, []).input_ids, torch.tensor([tokens[:-1]])), dim=1)
    return model(ids).logits[0, -len(tokens) :].log_softmax(-1)


def stock_answer(name, messages, media):
    """Sampled, since a small model's greedy answer soon loops and is then too easy. Its tokens and their logits."""
    model, processor = oracle.load(name)
    torch.manual_seed(0)
    settings = {"do_sample": True, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**oracle.inputs_for(processor, messages, media), max_new_tokens=TOKENS, **settings)
    return output.sequences[0, -TOKENS:].tolist(), torch.cat(output.logits).log_softmax(-1)


def rows_for(name, messages):
    with tpinfer.Engine(name) as engine:
        shown = engine.generate(messages, max_tokens=1)
    tokens, exact = stock_answer(name, messages, shown.media)
    found = {}
    for way, options in WAYS.items():
        with tpinfer.Engine(name, **options) as engine:
            found[way] = forced_logits(engine, messages, tokens).log_softmax(-1)
    if name == GRANITE:
        found |= {way: q4_0_logprobs(name, messages, tokens, pattern) for way, pattern in Q4_0.items()}
    for way, own in found.items():
        divergence = (exact.exp() * (exact - own)).sum(-1).mean()
        same = (own.argmax(-1) == exact.argmax(-1)).float().mean()
        yield [name.partition("/")[2], shown.prompt_tokens, way, f"{divergence:.4f}", f"{same:.1%}"]


with tempfile.TemporaryDirectory() as folder:
    clip = Path(folder, "clip.mp4")
    subprocess.run([sys.executable, ROOT / "examples/draw_clip.py", clip], check=True)
    licence = f"{(ROOT / 'LICENSE').read_text()}\nExplain this licence to a newcomer, clause by clause."
    rows = [*rows_for(GRANITE, oracle.ask(licence)), *rows_for(SMOLVLM, oracle.ask("Describe this at length.", clip))]
table(["model", "prompt tokens", "with", "KL from stock's float32", "same likeliest token"], rows)
