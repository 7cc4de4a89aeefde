"""Decode and memory with packed weights against bfloat16, at real widths: python -m benchmarks.quantised"""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import transformers as tf

from benchmarks import real_widths
from benchmarks.common import measure, mib, table, tpinfer
from tests.support import quantisers, standins
from tests.support.quantise import quantise
from tpinfer import Engine

SETTINGS = {"max_tokens": 64, "ignore_eos": True, "temperature": 1, "seed": 0}


def compare(label, folder, config, processor):
    models = {
        "bfloat16": real_widths.write(folder / "bfloat16", config, processor),
        "FP8": folder / "fp8",
        "Int4": folder / "int4",
    }
    for name, form in (("FP8", "fp8"), ("Int4", "gptq8")):
        quantise(models["bfloat16"], models[name], None, form)
    for name in ("NVFP4", "MXFP4"):
        models[name] = folder / name
        quantisers.write(models["bfloat16"], models[name], None, *quantisers.TOOLS[f"compressed {name.lower()}"]())
    with ExitStack() as stack:
        engines = {form: stack.enter_context(Engine(model)) for form, model in models.items()}
        runs = [
            {form: engine.generate("Hello", **SETTINGS).seconds["decode"] for form, engine in engines.items()}
            for _ in range(7)
        ]
    speeds, rows = {form: (SETTINGS["max_tokens"] - 1) / median(run[form] for run in runs) for form in models}, []
    for form, model in models.items():
        [memory] = measure(tpinfer(1, "--model", model, "--prompt", "Hello", "--max-tokens", 2)).result["ranks"]
        rows.append(
            [
                label,
                form,
                f"{speeds[form]:.1f}",
                f"{speeds[form] / speeds['bfloat16']:.2f}×",
                mib(memory["weight_bytes"]),
                mib(memory["peak_bytes"]),
            ]
        )
    return rows


# The vocabulary shrinks with the layers, so that the head keeps its real share of a step. Fewer experts to choose
# from change nothing that a step reads.
with tempfile.TemporaryDirectory() as temporary:
    rows = compare(
        "Qwen3.5-35B-A3B", Path(temporary, "a"), *real_widths.qwen3_5_35b(4, vocabulary=24_832, num_experts=48)
    )
    # Qwen3-VL-30B-A3B's language model, as the text-only class whose checkpoints store experts one by one.
    sizes = {
        "hidden_size": 2048,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 32,
        "num_experts_per_tok": 8,
    }
    rows += compare(
        "Qwen3-30B-A3B",
        Path(temporary, "b"),
        *standins.causal(tf.Qwen3MoeConfig, 32, 4, num_hidden_layers=4, vocab_size=12_661, **sizes),
    )
    table(["widths of", "weights", "decode, tokens/s", "over bfloat16", "weights, MiB", "peak, MiB"], rows)
