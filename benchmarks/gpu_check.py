"""The GPU tests, and then a full-size Qwen3-VL-30B-A3B against stock on one 80 GB card, with random weights.

python -m benchmarks.gpu_check [--layers 48] [--device cuda]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median
from unittest.mock import patch

import torch
from accelerate.utils import release_memory

import tpinfer
from benchmarks import real_widths
from benchmarks.ceilings import ceilings, work_for_one_token
from benchmarks.common import table
from benchmarks.peers import Clock
from tests.support import standins
from tests.support.engines import family_of, prompt_of
from tpinfer.parallel import internals

PROMPT, TOKENS = "The quick brown fox jumps over the lazy dog. " * 45, 64


def random_model(blueprint, ranks, rank, device):
    """Takes the place of `load_share`."""
    model = blueprint.build()
    for name, holding in blueprint.holdings(ranks, rank).items():
        internals.set_parameter(model, name, torch.empty(holding.shape, dtype=holding.dtype, device=device))
    standins.randomise(model.named_parameters())
    return model.to(device)


def timed(generate):
    """Medians of the time to the first token and of the decode rate, after a run to warm up."""
    runs = [generate() for _ in range(4)][1:]
    return median(first for first, _ in runs), (TOKENS - 1) / median(decode for _, decode in runs)


def time_stock(family, ids, device):
    model = random_model(family.blueprint, 1, 0, device)

    def generate():
        clock, started = Clock(), time.time()
        model.generate(ids.to(device), max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False, streamer=clock)
        return clock.times[1] - started, clock.times[-1] - clock.times[1]

    return timed(generate)


def time_tpinfer(folder, device):
    with (
        patch("tpinfer.engine.session.load_share", random_model),
        patch("tpinfer.parallel.hub.fetch_weights"),
        tpinfer.Engine(folder, dtype="bfloat16", device=device) as engine,
    ):

        def generate():
            seconds = engine.generate(PROMPT, max_tokens=TOKENS, ignore_eos=True, temperature=0).seconds
            return seconds["first_token"], seconds["decode"]

        return timed(generate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="fewer, for a smaller card")
    parser.add_argument("--device", default="cuda", help="cpu tries out this script itself")
    options, started = parser.parse_args(), time.time()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch sees none.")
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/test_cuda.py"]).returncode
    bandwidth, rate = ceilings(options.device)
    release_memory()
    with tempfile.TemporaryDirectory() as folder:
        for part in real_widths.qwen3_vl_30b(options.layers):
            part.save_pretrained(folder)
        family = family_of(folder, dtype="bfloat16")
        ids = torch.from_numpy(prompt_of(family, PROMPT).ids).long()[None]
        own, stock = time_tpinfer(folder, options.device), time_stock(family, ids, options.device)
    size, operations = work_for_one_token(family.blueprint.skeleton, ids.shape[1])
    card = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(
        f"{card}: {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.1f} TFLOP/s. "
        f"{options.layers} layers, {ids.shape[1]} tokens in."
    )
    prefill, stock_prefill = ids.shape[1] / own[0], ids.shape[1] / stock[0]
    rows = [
        [
            "decode",
            f"{own[1]:.1f}",
            f"{stock[1]:.1f}",
            f"{own[1] / stock[1]:.2f}× (5×)",
            f"{own[1] * size / bandwidth:.0%} (50%)",
        ],
        [
            "prefill",
            f"{prefill:.0f}",
            f"{stock_prefill:.0f}",
            f"{prefill / stock_prefill:.2f}× (1.5×)",
            f"{prefill * operations / rate:.0%}",
        ],
    ]
    table(["tokens/s", "tpinfer", "stock", "ratio (target)", "of the ceiling (target)"], rows)
    print(f"{time.time() - started:.0f} s in all.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
