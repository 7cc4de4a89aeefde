"""How far bfloat16 and FP8 move the next token's distribution: python -m benchmarks.accuracy"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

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
}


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
    for way, options in WAYS.items():
        with tpinfer.Engine(name, **options) as engine:
            own = forced_logits(engine, messages, tokens).log_softmax(-1)
        divergence = (exact.exp() * (exact - own)).sum(-1).mean()
        same = (own.argmax(-1) == exact.argmax(-1)).float().mean()
        yield [name.partition("/")[2], shown.prompt_tokens, way, f"{divergence:.4f}", f"{same:.1%}"]


with tempfile.TemporaryDirectory() as folder:
    clip = Path(folder, "clip.mp4")
    subprocess.run([sys.executable, ROOT / "examples/draw_clip.py", clip], check=True)
    licence = f"{(ROOT / 'LICENSE').read_text()}\nExplain this licence to a newcomer, clause by clause."
    rows = [*rows_for(GRANITE, oracle.ask(licence)), *rows_for(SMOLVLM, oracle.ask("Describe this at length.", clip))]
table(["model", "prompt tokens", "with", "KL from stock's float32", "same likeliest token"], rows)
