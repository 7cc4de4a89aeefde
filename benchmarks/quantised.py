"""Decode and memory with packed weights against bfloat16, at real widths: python -m benchmarks.quantised"""

import tempfile
from pathlib import Path
from statistics import median

import transformers as tf

from benchmarks import real_widths
from benchmarks.common import measure, mib, table, tpinfer
from tests.support import standins
from tests.support.quantise import quantise

TOKENS = 200


def compare(label, folder, config, processor):
    models = {
        "bfloat16": real_widths.write(folder / "bfloat16", config, processor),
        "fp8": folder / "fp8",
        "gptq8": folder / "gptq8",
    }
    for form in ("fp8", "gptq8"):
        quantise(models["bfloat16"], models[form], None, form)
    runs = {form: [] for form in models}
    for _ in range(3):
        for form, model in models.items():
            runs[form].append(
                measure(
                    tpinfer(
                        1,
                        "--model",
                        model,
                        "--prompt",
                        "Hello",
                        "--max-tokens",
                        TOKENS,
                        "--ignore-eos",
                        "--temperature",
                        1,
                    )
                ).result
            )
    speeds = {form: median((TOKENS - 1) / run["seconds"]["decode"] for run in own) for form, own in runs.items()}
    return [
        [
            label,
            form,
            f"{speeds[form]:.1f}",
            f"{speeds[form] / speeds['bfloat16']:.2f}×",
            *map(mib, runs[form][0]["ranks"][0].values()),
        ]
        for form in models
    ]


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
